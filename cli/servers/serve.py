"""`tokenside serve`: the render sidecar."""

import argparse
import os
import sys
from collections.abc import Callable

from ...core.cpus import usable_cpus
from ...core.errors import FatalError
from ...core.logs import configure_logs
from ...core.model_files import ModelFile, read_folder, take_config
from ...core.output import capturing_output
from ...core.settings import Limits, LogSettings, QueueSettings, RenderSettings
from ..options import Flags, bounded, pick
from .config_access import held_to
from .server_flags import add_server_flags, server_settings

SUMMARY = "run the render sidecar"
USAGE = "(MODEL | --config FILE | --models DIR) [flags] [vLLM's flags]"
DESCRIPTION = """\
Turns chat and completion requests into the token IDs that a vLLM engine would make of them.
MODEL is a hub name or a folder. Paste the engine's own flags after it (--served-model-name,
--chat-template, --enable-auto-tool-choice, --tool-call-parser, --lora-modules...): those that
affect rendering are honoured or refused, and the others are listed in the log.
Each flag below but --port can also be set as TOKENSIDE_<FLAG>."""
_MAX_DEFAULT_WORKERS = 8


def add_flags(flags: Flags) -> None:
    count, size = bounded(int, 1), bounded(float, 0.001)
    add = flags.section("rendering", RenderSettings)
    add("--models", "DIR", "serve a model for each of vLLM's --config files in it, and follow them")
    add("--workers", "N", "processes (default: the usable CPUs, at most 8)", type=count)
    add("--no-fast-paths", None, "render everything with stock vLLM")
    add("--hash-model", "NAME", "the engine's MODEL, if it differs: image hashes cover it")
    add(
        "--default-mm-payload",
        "{tensors,metadata,none}",
        "for HTTP requests with no mm_payload",
        choices=("tensors", "metadata", "none"),
    )
    add("--cache-mb", "MIB", "one budget for all workers' caches", type=bounded(float, 0))

    add = flags.section("limits on a request", Limits)
    add("--max-json-depth", "N", "levels of nesting", type=count)
    add("--max-json-values", "N", "values in its JSON, such as token IDs", type=count)
    add("--max-messages", "N", "messages in a chat", type=count)
    add("--max-parts", "N", "content parts, tool calls and tools together", type=count)
    add("--max-batch", "N", "requests in a batch", type=count)
    add("--max-settings-mb", "MIB", "its tools and settings, times its prompts", type=size)
    add("--max-slow-text-mb", "MIB", "text to truncate with the stock tokenizer", type=size)
    add("--max-reply-mb", "MIB", "its reply", type=size)
    add("--max-image-pixels", "N", "pixels in an image; or set VLLM_MAX_IMAGE_PIXELS", type=count)
    add("--max-decoded-pixels", "N", "pixels in an image to decode, or in a frame", type=count)
    add("--max-clip-seconds", "SECONDS", "a clip's length", type=size)
    add("--max-clip-frames", "N", "a clip's frames", type=count)
    add("--max-media-mb", "MIB", "bytes downloaded from its media URLs", type=size)
    add("--media-timeout", "SECONDS", "time for a download", type=size)
    add(
        "--allow-private-media-hosts",
        "HOST",
        "hosts that media URLs may name although their addresses are not public",
        nargs="+",
        action="extend",
        type=lambda host: host.lower().strip("[]"),
    )

    add = flags.section("load", QueueSettings)
    add("--max-queue", "N", "requests that may wait for a worker", type=count)
    add("--render-timeout", "SECONDS", "then the render ends, with its worker", type=size)
    add("--audit-every", "N", "check one request in N against stock vLLM", type=bounded(int, 0))

    add = flags.section("adapters", QueueSettings)
    add("--lora-from", "URL", "follow those that this vLLM server lists", action="append")
    add("--lora-api-key", "KEY", "its key (default: the first --api-key)")
    add_server_flags(flags, grpc="127.0.0.1:50051", http="127.0.0.1:8000")


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    logs = pick(LogSettings, args)
    configure_logs(logs)
    listeners = server_settings(args)
    args.max_image_pixels = args.max_image_pixels or _pixel_limit_of_vllm()

    def read_models() -> tuple[ModelFile, ...]:
        return tuple(held_to(listeners, file) for file in read_folder(args.models))

    flags, files = _flags_and_files(args.models, vllm_args, read_models)
    args.lora_api_key = args.lora_api_key or next(iter(listeners.api_key), None)
    settings = pick(
        RenderSettings,
        args,
        vllm_args=flags,
        workers=args.workers or min(usable_cpus(), _MAX_DEFAULT_WORKERS),
        fast_paths=not args.no_fast_paths,
        limits=pick(Limits, args),
        logs=logs,
    )
    import uvloop

    from ...sidecar.front.service import serve

    with capturing_output():
        uvloop.run(serve(listeners, settings, files, read_models, pick(QueueSettings, args)))
    return 0


def _flags_and_files(
    folder: str | None, vllm_args: list[str], read_models: Callable[[], tuple[ModelFile, ...]]
) -> tuple[tuple[str, ...], tuple[ModelFile, ...]]:
    """Finds the mistakes that need no vLLM, which takes a while to import."""
    flags, config = take_config(vllm_args)
    files = read_models() if folder else (config,)
    if folder and (config.name or (flags and not flags[0].startswith("-"))):
        raise FatalError("give only one of MODEL, --config FILE and --models DIR")
    if not files:
        raise FatalError(f"{folder} holds no .yaml file")
    for file in files:
        file.model(flags)
    return flags, files


def _pixel_limit_of_vllm() -> int | None:
    if not (text := os.environ.get("VLLM_MAX_IMAGE_PIXELS")):
        return None
    try:
        return int(text) if int(text) > 0 else sys.maxsize
    except ValueError:
        raise FatalError("VLLM_MAX_IMAGE_PIXELS is not a number") from None
