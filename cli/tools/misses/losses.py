"""Adds up the tokens that each cause loses."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from ....core.requests import Json
from ..saved import Place, Saved
from .causes import find_cause, lineage_cause
from .changes import Change, changes_by_key, first_difference
from .excerpts import Excerpt, excerpts
from .kinds import Cause, cause_of
from .prompts import Lineage, Prompt, Prompts
from .stamps import stamp_between

Kinds = tuple[str, ...]
_EXAMINED_OF_A_PATTERN = 25
"""Finding a cause takes several renders. Later pairs that differ alike get the commonest answer."""


@dataclass(frozen=True, slots=True)
class Side:
    place: Place
    custom_id: object
    excerpt: Excerpt


@dataclass(slots=True)
class Loss:
    cause: Cause
    """That of the example."""
    example: tuple[Side, Side]
    example_tokens: int
    tokens: int = 0
    requests: int = 0
    last_request: int = 0


class Losses:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._by_group: dict[Hashable, Loss] = {}
        self._groups_by_pattern = defaultdict[Hashable, Counter[Hashable]](Counter)

    def ranked(self) -> list[Loss]:
        return sorted(self._by_group.values(), key=lambda loss: -loss.tokens)

    def add(
        self, old: Saved, old_lineage: Lineage, new: Prompt, tokens: int, unless: Kinds = ()
    ) -> None:
        """After its miss, `new` has about that many `tokens` of earlier text, chiefly of `old`."""
        groups = self._groups_by_pattern[_pattern(old, old_lineage, new), unless]
        if groups.total() < _EXAMINED_OF_A_PATTERN:
            groups[group := self._examine(old, new, tokens, unless)] += 1
        else:
            group = groups.most_common(1)[0][0]
        if loss := self._by_group.get(group):
            loss.tokens += tokens
            loss.requests += loss.last_request != new.request.number
            loss.last_request = new.request.number

    def _examine(self, request: Saved, new: Prompt, tokens: int, unless: Kinds) -> Hashable:
        if isinstance(rendered := self._prompts.of(request), str):
            return None
        old = rendered[0]
        if (cause := find_cause(old, new, self._prompts)) is None or cause.kind in unless:
            return None
        group = cause.path if cause.kind == "setting" else cause.explanation
        loss = self._by_group.get(group)
        if loss is None or tokens > loss.example_tokens:
            first, second = excerpts(old, new, self._prompts.target)
            example = _side(old.request, first), _side(new.request, second)
            totals = (loss.tokens, loss.requests, loss.last_request) if loss else ()
            self._by_group[group] = Loss(cause, example, tokens, *totals)
        return group


def _pattern(old: Saved, old_lineage: Lineage, new: Prompt) -> Hashable:
    """How the first part that differs under each key does so."""
    if cause := lineage_cause(old_lineage, new.lineage):
        return cause.kind
    pattern: list[Hashable] = [new.model, old.api, new.request.api]
    for changes in changes_by_key(old.body, new.request.body):
        for change in changes:
            pattern.append(_shape(change, old.body, new.request.body))
            if change.field is None:  # That of a whole part follows those of its fields.
                break
    return tuple(pattern)


def _shape(change: Change, old_body: Json, new_body: Json) -> Hashable:
    if change.is_growth:
        return "growth"
    cause = cause_of(change, old_body, new_body)
    path, old, new = first_difference(*change.values) or ("", None, None)
    stamp = isinstance(old, str) and isinstance(new, str) and stamp_between(old, new)
    media = tuple(word in path for word in ("image", "source", "video", "audio"))
    return cause.key, cause.explanation, stamp, media


def _side(request: Saved, excerpt: Excerpt) -> Side:
    return Side(request.place, request.custom_id, excerpt)
