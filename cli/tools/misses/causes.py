"""Finds which part of a request makes its prompt leave another's, by trying changes on a sidecar.

Bodies differ in much that enters no prompt, and templates move parts about. So only a render can
tell which difference is the first to count.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from ....client.api_shapes import api_of
from ....core.requests import Json
from ..saved import Saved
from .changes import CONVERSATION_KEYS, changes_by_key
from .excerpts import texts_around
from .kinds import Cause, Kind, cause_of, reasoning_in, role_of
from .prompts import Lineage, Prompt, Prompts, common_length
from .stamps import stamp_between

Render = Callable[[Saved], list[Prompt] | str]
_MARK = "~"
_MOST_OPENING_TOKENS = 4
_KIND_OF_MODALITY: dict[str, Kind] = {"video": "video", "audio": "audio"}
_TEXT_KEYS = ("content", "text", "output")


def lineage_cause(old: Lineage, new: Lineage) -> Cause | None:
    causes = Cause("model", "model"), Cause("adapter", "model"), Cause("salt", "cache_salt")
    return next((cause for cause, a, b in zip(causes, old, new, strict=True) if a != b), None)


def find_cause(old: Prompt, new: Prompt, prompts: Prompts) -> Cause | None:
    """None if one prompt starts with all of the other."""
    if cause := lineage_cause(old.lineage, new.lineage):
        return cause
    at = common_length(old.tokens(), new.tokens())
    if at == min(len(old.rendered.token_ids), len(new.rendered.token_ids)):
        return None
    cause = _changed_part(at, _as_anthropics(old, new), _as_anthropics(new, old), prompts.of)
    if cause.kind in ("message", "tool", "template", "api"):
        if (media := _media_at(at, old)) != (new_media := _media_at(at, new)):
            modality, _ = new_media or media or ("", "")
            return replace(cause, kind=_KIND_OF_MODALITY.get(modality, "image"))
        if stamp := stamp_between(*texts_around(at, old, new, prompts.target)):
            return replace(cause, kind=stamp)
    return cause


def _changed_part(at: int, old: Prompt, new: Prompt, render: Render) -> Cause:
    """Undoes the changes one after another, until the prompts agree past token `at`."""
    if old.request.api != new.request.api:
        return _cause_at(at, "api", new, render)
    old_body, new_body, old_tokens = old.request.body, new.request.body, old.tokens()
    body = new_body
    refused: Cause | None = None
    """The first change whose undoing left the request invalid, and so could not be ruled out."""
    for change in chain.from_iterable(changes_by_key(old_body, new_body)):
        if change.is_growth:
            shorter, longer = (old, new) if change.old is None else (new, old)
            return refused or _rewritten_turn(at, shorter, longer, render)
        body = change.undone(old_body, body)
        if isinstance(prompts := render(new.request.with_body(body)), str):
            refused = refused or cause_of(change, old_body, new_body)
            continue
        tokens = prompts[0].tokens()
        if common_length(old_tokens, tokens) > at or old_tokens[: len(tokens)] == tokens:
            return refused or cause_of(change, old_body, new_body)
        refused = None
    # The bodies are equal, so a URL has given another file, or the template prints the time.
    return _cause_at(at, "template", new, render)


def _as_anthropics(prompt: Prompt, other: Prompt) -> Prompt:
    """A body that would suit both chat APIs was read as a chat."""
    request = prompt.request
    if (request.api, other.request.api) != ("chat", "messages") or "max_tokens" not in request.body:
        return prompt
    request = replace(request, api=api_of(request.body, if_unclear="messages"))
    return replace(prompt, request=request)


def _media_at(at: int, prompt: Prompt) -> tuple[str, str] | None:
    """The modality and hash of the item whose span, or whose opening tokens, hold that token."""
    for feature in prompt.rendered.features:
        if feature.offset - _MOST_OPENING_TOKENS <= at < feature.offset + feature.length:
            return feature.modality, feature.hash
    return None


def _cause_at(at: int, kind: Kind, prompt: Prompt, render: Render) -> Cause:
    key, index = _place_of(at, prompt, render)
    body = prompt.request.body
    if index is None:
        return Cause(kind, key)
    for system in ("system", "instructions") if index == 0 else ():
        marked = _marked(body.get(system))
        if marked and _ends_past(at, prompt, {system: marked}, render):
            return Cause(kind, system)
    return Cause(kind, f"{key}[{index}]", role_of(body[key][index]))


def _rewritten_turn(at: int, shorter: Prompt, longer: Prompt, render: Render) -> Cause:
    """All the messages of `shorter` are in `longer`, and yet their tokens differ at `at`."""
    key, index = _place_of(at, shorter, render)
    items, count = longer.request.body[key], len(shorter.request.body[key])
    index = count if index is None else index
    role = role_of(items[index])
    if index == count:  # The template had opened the assistant's turn here.
        is_answer = role == "assistant" or not role
        return Cause("template" if is_answer else "message", f"{key}[{index}]", role)
    # A turn of the Responses API is several items, of which only some have a text to mark.
    while index and not role_of(items[index - 1]) and not _marked(items[index - 1]):
        index -= 1
    for near in range(max(index - 1, 0), index + 1):
        if reasoning_in(items[near]):
            return Cause("template_drops_reasoning", f"{key}[{near}]", "assistant")
    return Cause("template", f"{key}[{index}]", role)


def _place_of(at: int, prompt: Prompt, render: Render) -> tuple[str, int | None]:
    """The first message whose text ends past token `at`."""
    body = prompt.request.body
    key = next((key for key in CONVERSATION_KEYS if key in body), "prompt")
    if not isinstance(items := body.get(key), list) or key == "prompt":
        return key, None

    def ends_past(index: int) -> bool:
        marked = [*items[:index], _marked(items[index]), *items[index + 1 :]]
        return _ends_past(at, prompt, {key: marked}, render)

    markable = [index for index, item in enumerate(items) if _marked(item)]
    found = bisect_left(markable, True, key=ends_past)
    return key, markable[found] if found < len(markable) else None


def _ends_past(at: int, prompt: Prompt, marked_fields: Json, render: Render) -> bool:
    """A mark after a text changes the prompt just where that text ends."""
    if isinstance(prompts := render(prompt.request.with_fields(**marked_fields)), str):
        return False
    return at < common_length(prompt.tokens(), prompts[0].tokens()) < len(prompt.rendered.token_ids)


def _marked(value: Any) -> Any:
    """`value` with a mark after its last text, or None if it can have none."""
    if isinstance(value, str):
        return value + _MARK
    if isinstance(value, list) and value:
        last = _marked(value[-1])
        return [*value[:-1], last] if last else [*value, {"type": "text", "text": _MARK}]
    if not isinstance(value, dict) or value.get("type") == "reasoning":
        return None
    for key in _TEXT_KEYS:
        if marked := _marked(value.get(key)):
            return value | {key: marked}
    return value | {"content": _MARK} if "role" in value else None
