"""`tokenside render`: shows what saved requests become."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from ..core.errors import printable
from .connect import add_connect_flags, sidecar
from .saved import Saved, read_saved

if TYPE_CHECKING:
    from tokenside.v1.prompt_pb2 import RenderedPrompt

    from ..client import CallError, RenderClient

SUMMARY = "render saved requests and show their tokens"
USAGE = "[FILE] (--model MODEL [vLLM's flags] | --server ADDRESS) [--json]"
DESCRIPTION = """\
Shows each prompt with its token boundaries and image spans. FILE holds OpenAI-style chat or
completion requests, as JSON or JSON Lines. Exits with 1 if any request is refused."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="(default: stdin)")
    add_connect_flags(parser)
    parser.add_argument(
        "--json", action="store_true", default=None, help="print a line of JSON for each prompt"
    )


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    requests = read_saved(args.file)
    from rich.console import Console

    from ..client import CallError
    from .show import show

    console, refused = Console(highlight=False, soft_wrap=True), False
    with sidecar(args, vllm_args) as client:
        # A saved request names the model as its server did. --model says which one is meant.
        name = client.model_info().served_names[0] if args.model else ""
        for number, request in enumerate(requests, 1):
            try:
                prompts = render(client, request, model=name, return_text=bool(args.json))
            except CallError as error:
                if not is_refusal(error):
                    raise
                refused = True
                print(printable(f"{request.where}: {error}"), file=sys.stderr)
                if args.json:
                    print(json.dumps({"request": number, "error": str(error)}))
                continue
            for prompt in prompts:
                if args.json:
                    print(json.dumps({"request": number, **_plain(prompt)}))
                else:
                    pieces = client.detokenize(
                        prompt.token_ids, pieces=True, model=prompt.model
                    ).pieces
                    show(console, request.where, prompt, pieces)
    return int(refused)


def render(client: "RenderClient", request: Saved, **options: object) -> "list[RenderedPrompt]":
    if request.api == "chat":
        return [client.chat(request.body, **options)]
    return client.completion(request.body, **options)


def is_refusal(error: "CallError") -> bool:
    """Whether it is about this one request, so that the next may still work."""
    return error.code.name not in ("UNAVAILABLE", "UNAUTHENTICATED", "UNIMPLEMENTED")


def _plain(prompt: "RenderedPrompt") -> dict[str, object]:
    from google.protobuf.json_format import MessageToDict

    plain = MessageToDict(
        prompt, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    for feature in plain["features"]:
        del feature["tensors"], feature["metadata"], feature["source"]
    return plain
