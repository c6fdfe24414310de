"""`tokenside render`: shows what saved requests become."""

import argparse
import json
from typing import TYPE_CHECKING

from ..options import Flags, pick
from .connect import add_connect_flags, sidecar
from .file_args import add_reading_flags, split_files
from .problems import Problems
from .saved import Reading, Saved, SavedFile

if TYPE_CHECKING:
    from tokenside.v1.prompt_pb2 import RenderedPrompt

SUMMARY = "render saved requests and show their tokens"
USAGE = "[FILE] (--model MODEL [vLLM's flags] | --server ADDRESS) [--json]"
DESCRIPTION = """\
Shows each prompt with its token boundaries, media spans, salt and adapter. FILE, or standard input,
holds chat, completion, Anthropic or Responses requests, as JSON or JSON Lines. Exits with 1 if any
is unreadable or refused."""


def add_flags(flags: Flags) -> None:
    add_connect_flags(flags)
    add_reading_flags(flags)
    flags.add("--json", None, "print a line of JSON for each prompt")


def run(args: argparse.Namespace, rest: list[str]) -> int:
    files, vllm_args = split_files(rest, 0, 1)
    requests = SavedFile(files[0] if files else "-", pick(Reading, args))
    from ..console import Output
    from .show import show
    from .target import Target

    console, any_failed = Output(), False
    with sidecar(args, vllm_args) as client, Problems() as problems:
        target = Target(client, takes_any_name=bool(args.model))
        for request in requests:
            head: dict[str, object] = {"request": request.number}
            if request.custom_id is not None:
                head["custom_id"] = request.custom_id
            prompts = (
                target.render_or_refusal(request, return_text=bool(args.json))
                if isinstance(request, Saved)
                else request.problem
            )
            if isinstance(prompts, str):
                any_failed = True
                problems.add(request.place, prompts)
                if args.json:
                    print(json.dumps(head | {"error": prompts}))
                continue
            for prompt in prompts:
                if args.json:
                    print(json.dumps(head | _plain(prompt)))
                else:
                    show(console, str(request.place), prompt, target)
    return int(any_failed)


def _plain(prompt: "RenderedPrompt") -> dict[str, object]:
    from google.protobuf.json_format import MessageToDict

    plain = MessageToDict(
        prompt, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    for feature in plain["features"]:
        del feature["tensors"], feature["metadata"], feature["source"]
    return plain
