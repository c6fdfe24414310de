"""`tokenside verify`: holds a sidecar against a live vLLM server."""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ...core.engine_match import RenderFingerprint, differences, same_version
from ...core.errors import FatalError, printable
from ...core.routes import FINGERPRINT_PATH
from ...core.samples import image_sample, text_samples
from ..options import Flags, pick
from .connect import add_connect_flags, sidecar
from .file_args import add_reading_flags, split_files
from .problems import Problems
from .saved import Place, Reading, Saved, SavedFile, Unreadable

if TYPE_CHECKING:
    from tokenside.v1.render_pb2 import GetModelInfoResponse

    from ...client import RenderClient
    from .drift.reference import Reference
    from .target import Target

SUMMARY = "compare a sidecar with a live vLLM server"
USAGE = "[FILE] --vllm URL (--server ADDRESS | --model MODEL [vLLM's flags]) [--kv-events ADDRESS]"
DESCRIPTION = """\
Sends the requests in FILE (- for standard input), or a built-in set, to both. Shows the first token
that differs and the setting that is likely at fault, and then exits with 1. So it does if their
versions of vLLM or their render fingerprints differ, or if a request of FILE is unreadable or
refused by both. It generates nothing, but for a few single tokens under --kv-events."""


def add_flags(flags: Flags) -> None:
    flags.add("--vllm", "URL", "the engine, such as http://localhost:8000")
    flags.add("--vllm-api-key", "KEY", "its key")
    flags.add("--kv-events", "ADDRESS", "check block hashes too, against its events here")
    add_connect_flags(flags)
    add_reading_flags(flags)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    from .drift.reference import Reference
    from .target import Target

    files, vllm_args = split_files(rest, 0, 1)
    if not args.vllm:
        raise FatalError("give the vLLM server's address as --vllm URL")
    given = SavedFile(files[0], pick(Reading, args)) if files else None
    reference = Reference(args.vllm, args.vllm_api_key, args.tls_ca)
    if not reference.renders:
        print(
            "vLLM runs without --enable-scale-out, so its /tokenize is compared: no media hashes."
        )
    with sidecar(args, vllm_args) as client:
        target = Target(client)
        model = _model_of(reference, target)
        failed = _compare_versions(model.vllm_version, reference.version)
        failed = failed or _compare_fingerprints(client, model, reference)
        with Problems() as problems:
            # Built-in requests may be refused, with no message: not every model takes tools.
            requests = given or _built_in(model)
            counts = _compare_all(requests, target, reference, problems if given else Problems())
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        if args.kv_events:
            failed |= _compare_hashes(args.kv_events, target, model, reference)
    if not counts["same"] + counts["different"]:
        raise FatalError("no request was rendered by both, so nothing is verified")
    unverified = counts["unreadable"] + counts["refused by both"] if given else 0
    return int(failed or bool(counts["different"] + unverified))


def _model_of(reference: "Reference", target: "Target") -> "GetModelInfoResponse":
    model = target.model_of(reference.name)
    if len(target.info.models) > 1 and reference.name not in model.served_names:
        raise FatalError(f"the sidecar has no model {reference.name}, which vLLM serves")
    return model


def _built_in(model: "GetModelInfoResponse") -> Iterator[Saved]:
    from ...client.api_shapes import api_of

    bodies = text_samples() + [image_sample()] * ("image" in model.modalities)
    for number, body in enumerate(bodies, 1):
        yield Saved(Place("built-in", number, unit="request"), body, api_of(body))


def _compare_all(
    requests: Iterable[Saved | Unreadable],
    target: "Target",
    reference: "Reference",
    problems: Problems,
) -> Counter[str]:
    from .drift.reference import NotComparable

    counts = Counter[str]()
    for request in requests:
        if isinstance(request, Unreadable):
            counts["unreadable"] += 1
            problems.add(request.place, request.problem)
            continue
        if len(target.info.models) > 1:
            request = request.with_body({"model": reference.name} | request.body)
        try:
            outcome, lines = _compare(request, target, reference)
        except NotComparable:
            outcome, lines = "not comparable", []
        counts[outcome] += 1
        if outcome == "different":
            print("\n  ".join(map(printable, [f"{request.place}:", *lines])), end="\n\n")
        elif lines:
            problems.add(request.place, lines[0])
    return counts


def _compare_hashes(
    address: str, target: "Target", model: "GetModelInfoResponse", reference: "Reference"
) -> bool:
    """Prints what is wrong, and tells whether anything is."""
    from .drift.hash_check import HashCheck
    from .drift.kv_events import listening

    with listening(address) as events:
        check = HashCheck(target, model, reference, events)
        findings = list(check.findings())
    failed = any(finding.is_fault for finding in findings)
    agreed = f"Block hashes equal the engine's KV events, on {check.probes} prompts."
    print("Block hashes differ from the engine's KV events:" if failed else agreed)
    for finding in findings:
        print(f"  {printable(finding.text)}")
    return failed


def _compare_versions(ours: str, theirs: str | None) -> bool:
    """Prints a difference, and tells whether there is one."""
    if theirs is None:
        print("vLLM does not answer at /version, so the versions are not compared.")
        return False
    if same_version(ours, theirs):
        return False
    print(
        printable(f"The sidecar runs vLLM {ours}, and the engine {theirs}. "),
        "Tokens and hashes change between versions: give both the same one.",
        sep="",
        end="\n\n",
    )
    return True


def _compare_fingerprints(
    client: "RenderClient", model: "GetModelInfoResponse", reference: "Reference"
) -> bool:
    """Prints a difference, and tells whether there is one."""
    from ...client import CallError

    if reference.fingerprint is None:
        return False
    try:
        reply = client.call_route(FINGERPRINT_PATH, {"model": model.served_names[0]})
    except CallError as error:
        print(printable(f"The render fingerprints are not compared: {error.message}"))
        return False
    ours = msgspec.json.decode(reply, type=RenderFingerprint)
    if differing := ", ".join(differences(ours, reference.fingerprint)):
        print(printable(f"The render fingerprints differ in {differing}."), end="\n\n")
    return bool(differing)


def _decode(client: "RenderClient", model: str, ids: list[int]) -> str:
    return client.detokenize(ids, model=model).text


def _compare(request: Saved, target: "Target", reference: "Reference") -> tuple[str, list[str]]:
    from .drift.explain import explain
    from .drift.reference import NotComparable, Prompt

    theirs = reference.render(request)
    flags = "likely cause: --served-model-name, --max-model-len, or a parser or --trust flag"
    if isinstance(prompts := target.render_or_refusal(request), str):
        if isinstance(theirs, str):
            return "refused by both", [f"refused by both: {theirs}{target.hint_for(request)}"]
        if not reference.renders:  # /tokenize makes few of the engine's checks.
            raise NotComparable
        return "different", [f"only the sidecar refuses it: {prompts}", flags]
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
            decoders = (partial(_decode, target.client, prompt.model), reference.decode)
            return "different", explain(request, (ours, other), decoders, reference.model)
    return "same", []
