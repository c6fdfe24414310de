"""`tokenside verify`: holds a sidecar against a live vLLM server."""

import argparse
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from ..core.errors import FatalError, printable
from ..core.samples import image_sample, text_samples
from .connect import add_connect_flags, sidecar
from .render import is_refusal, render
from .saved import Saved, read_saved

if TYPE_CHECKING:
    from ..client import RenderClient
    from .reference import Reference

SUMMARY = "compare a sidecar with a live vLLM server"
USAGE = "[FILE] --vllm URL (--server ADDRESS | --model MODEL [vLLM's flags])"
DESCRIPTION = """\
Sends the requests in FILE, or a built-in set, to both. Shows the first token that differs and the
setting that is likely at fault, and then exits with 1, as it does if their versions of vLLM differ.
It generates nothing."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="?", help="JSON or JSON Lines; - for stdin")
    parser.add_argument("--vllm", metavar="URL", help="the engine, such as http://localhost:8000")
    parser.add_argument("--vllm-api-key", metavar="KEY", help="its key")
    add_connect_flags(parser)


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    from .reference import NotComparable, Reference

    if not args.vllm:
        raise FatalError("give the vLLM server's address as --vllm URL")
    requests = read_saved(args.file) if args.file else []
    reference = Reference(args.vllm, args.vllm_api_key, args.tls_ca)
    if not reference.renders:
        print("vLLM runs without --enable-scale-out, so only its /tokenize is compared: no hashes.")
    counts = Counter[str]()
    with sidecar(args, vllm_args) as client:
        info = client.model_info()
        if several := len(info.models) > 1:
            if not (same := [one for one in info.models if reference.name in one.served_names]):
                raise FatalError(f"the sidecar has no model {reference.name}, which vLLM serves")
            info = same[0]
            requests = [Saved(one.where, {"model": reference.name} | one.body) for one in requests]
        versions_differ = _compare_versions(info.vllm_version, reference.version)
        if not requests:
            bodies = text_samples() + [image_sample()] * ("image" in info.modalities)
            bodies = [body | {"model": reference.name} for body in bodies] if several else bodies
            requests = [Saved(f"built-in request {n}", body) for n, body in enumerate(bodies, 1)]
        for request in requests:
            try:
                outcome, lines = _compare(request, client, reference)
            except NotComparable:
                outcome, lines = "not comparable", []
            counts[outcome] += 1
            if lines:
                print("\n  ".join(map(printable, [f"{request.where}:", *lines])), end="\n\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    if not counts["same"] + counts["different"]:
        raise FatalError("no request was rendered by both, so nothing is verified")
    return int(versions_differ or bool(counts["different"]))


def _compare_versions(ours: str, theirs: str | None) -> bool:
    """Prints a difference, and tells whether there is one. A build's tag, as in +cu129, is none."""
    if theirs is None:
        print("vLLM does not answer at /version, so the versions are not compared.")
        return False
    if ours.partition("+")[0] == theirs.partition("+")[0]:
        return False
    print(
        printable(f"The sidecar runs vLLM {ours}, and the engine {theirs}. "),
        "Tokens and hashes change between versions: give both the same one.",
        sep="",
        end="\n\n",
    )
    return True


def _decode(client: "RenderClient", model: str, ids: list[int]) -> str:
    return client.detokenize(ids, model=model).text


def _compare(
    request: Saved, client: "RenderClient", reference: "Reference"
) -> tuple[str, list[str]]:
    from ..client import CallError
    from .drift import explain
    from .reference import NotComparable, Prompt

    theirs = reference.render(request)
    flags = "likely cause: --served-model-name, --max-model-len, or a parser or --trust flag"
    try:
        prompts = render(client, request)
    except CallError as error:
        if not is_refusal(error):
            raise
        if isinstance(theirs, str):
            return "refused by both", []
        if not reference.renders:  # /tokenize makes few of the engine's checks.
            raise NotComparable from None
        return "different", [f"only the sidecar refuses it: {error.message}", flags]
    if isinstance(theirs, str):
        return "different", [f"only vLLM refuses it: {theirs}", flags]
    for prompt, other in zip(prompts, theirs, strict=True):
        features = prompt.features if reference.renders else []
        ours = Prompt(
            prompt.token_ids[:],
            [(feature.offset, feature.length) for feature in features],
            [feature.hash for feature in features],
            other.masks and [feature.is_embed[:] for feature in features],
        )
        if ours != other:
            decoders = (partial(_decode, client, prompt.model), reference.decode)
            return "different", explain(request, (ours, other), decoders, reference.model)
    return "same", []
