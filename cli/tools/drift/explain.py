"""Explains a difference between a sidecar's prompt and vLLM's."""

from collections.abc import Callable
from itertools import zip_longest

from ..saved import Saved
from .reference import Prompt

Decode = Callable[[list[int]], str]
_CONTEXT = 8


def explain(
    request: Saved, prompts: tuple[Prompt, Prompt], decoders: tuple[Decode, Decode], model: str
) -> list[str]:
    """Each pair is the sidecar's and then vLLM's. `model` is vLLM's MODEL as launched."""
    ours, theirs = prompts
    if ours.token_ids == theirs.token_ids:
        if (ours.spans, ours.masks) != (theirs.spans, theirs.masks):
            return ["the tokens agree, and the media spans differ", "likely cause: vLLM's version"]
        mine, other = next(
            (a, b) for a, b in zip(ours.hashes, theirs.hashes, strict=True) if a != b
        )
        return [
            "the tokens agree, and a media hash differs",
            f"sidecar: {mine}",
            f"vLLM:    {other}",
            f"likely cause: the model string (try --hash-model {model}), "
            "else --mm-hasher-algorithm or --media-io-kwargs",
        ]
    pairs = enumerate(zip_longest(ours.token_ids, theirs.token_ids))
    at = next(index for index, (mine, other) in pairs if mine != other)
    lines = [f"token {at} differs, of {len(ours.token_ids)} here and {len(theirs.token_ids)} there"]
    for name, prompt, decode in zip(("sidecar:", "vLLM:   "), prompts, decoders, strict=True):
        ids = prompt.token_ids
        before, after = ids[max(0, at - _CONTEXT) : at], ids[at + 1 : at + 1 + _CONTEXT]
        token = f"{ids[at]} {decode([ids[at]])}" if at < len(ids) else "the end"
        lines.append(f"{name} {decode(before)}⟦{token}⟧{decode(after)}")
    texts = [decode(prompt.token_ids) for prompt, decode in zip(prompts, decoders, strict=True)]
    return [*lines, f"likely cause: {_cause(request, prompts, at, *texts)}"]


def _cause(request: Saved, prompts: tuple[Prompt, Prompt], at: int, ours: str, theirs: str) -> str:
    if ours == theirs or request.api == "completion":
        return "the tokenizer (--tokenizer, --tokenizer-mode, --revision)"
    if any(start < at <= start + size for one in prompts for start, size in one.spans):
        return "the image processor's options (--mm-processor-kwargs)"
    if ours.count("think>") != theirs.count("think>"):
        return "the template's options (--default-chat-template-kwargs)"
    if request.body.get("tools") and request.body.get("tool_choice") == "none":
        return "--exclude-tools-when-tool-choice-none, else --chat-template"
    if "".join(ours.split()) == "".join(theirs.split()) or ("'type':" in ours) != (
        "'type':" in theirs
    ):
        return "--chat-template-content-format, else --chat-template"
    return "the template (--chat-template, --revision) or --default-chat-template-kwargs"
