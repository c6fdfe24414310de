"""`tokenside generate`: the generation service."""

import argparse

from ...core.generation import Chunking
from ...core.logs import configure_logs
from ...core.model_files import take_config
from ...core.output import capturing_output
from ...core.settings import GenerationSettings, LogSettings
from ..options import Flags, bounded, pick
from .server_flags import add_server_flags, server_settings, shutdown_flag

SUMMARY = "run the generation service"
USAGE = "MODEL [flags] [vLLM's flags]"
DESCRIPTION = """\
Streams answers to rendered prompts, from vLLM's engine, which takes its own flags after MODEL
(--tensor-parallel-size, --gpu-memory-utilization, --max-model-len, --tool-call-parser...).
With no GPU it runs on the CPU, which is for trying out and testing.
Each flag below but --port can also be set as TOKENSIDE_<FLAG>."""


def add_flags(flags: Flags) -> None:
    count = bounded(int, 1)
    add = flags.section("generating", GenerationSettings)
    add("--require-gpu", None, "fail at start if there is no GPU")
    add("--max-concurrency", "N", "calls that may be open at once", type=count)
    add("--max-decoded-pixels", "N", "pixels in an image's source, or in a frame", type=count)
    add("--max-choices", "N", "choices that all open calls may have", type=count)
    add(
        "--idle-unload",
        "SECONDS",
        "load on first use, and unload when idle",
        type=bounded(float, 0),
    )
    add("--hash-model", "NAME", "the sidecar's model string, if it differs from MODEL")
    add = flags.section("chunks (the first token always leaves at once)", Chunking)
    add("--chunk-min", "TOKENS", "the size of the second reply", type=count)
    add("--chunk-factor", "X", "how fast replies grow", type=bounded(float, 1))
    add("--chunk-max", "TOKENS", "the size at which they stop", type=count)
    add_server_flags(flags, grpc="127.0.0.1:50052", http="127.0.0.1:8001", max_body_mb=512)


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    logs = pick(LogSettings, args)
    configure_logs(logs)
    listeners = server_settings(args)
    flags, config = take_config(vllm_args)
    config.model(flags)
    settings = pick(
        GenerationSettings,
        args,
        vllm_args=(*flags, *shutdown_flag(args)),
        config=config,
        chunking=pick(Chunking, args),
        logs=logs,
    )
    import uvloop

    from ...generation.service import serve

    with capturing_output():
        uvloop.run(serve(listeners, settings))
    return 0
