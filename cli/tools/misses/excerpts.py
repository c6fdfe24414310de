"""Shows the place where two prompts part."""

from dataclasses import dataclass

from rich.text import Text

from ....core.errors import printable
from ..target import Target
from .prompts import Prompt, common_length

_TOKENS_AROUND = 48
_MOST_CHARACTERS = 36


@dataclass(frozen=True, slots=True)
class Excerpt:
    shared: str
    own: str

    def styled(self) -> Text:
        """The bar marks the place where there is no colour."""
        return Text.assemble(
            (printable(self.shared), "dim"), ("┃", "bold"), (printable(self.own), "bold red")
        )


def excerpts(old: Prompt, new: Prompt, target: Target) -> tuple[Excerpt, Excerpt]:
    if old.lineage != new.lineage:
        return _lineage(old, new), _lineage(new, old)
    texts = texts_around(common_length(old.tokens(), new.tokens()), old, new, target)
    # A token may end inside a character, so the texts are cut, and not the IDs.
    cut = common_length(*texts)
    shared = texts[0][:cut][-_MOST_CHARACTERS:]
    first, second = (Excerpt(shared, text[cut : cut + _MOST_CHARACTERS]) for text in texts)
    return first, second


def texts_around(at: int, old: Prompt, new: Prompt, target: Target) -> tuple[str, str]:
    start, end = max(at - _TOKENS_AROUND, 0), at + _TOKENS_AROUND
    return _text(old, start, end, target), _text(new, start, end, target)


def _lineage(prompt: Prompt, other: Prompt) -> Excerpt:
    fields = zip(("model", "adapter", "salt"), prompt.lineage, other.lineage, strict=True)
    name, value = next((name, value) for name, value, theirs in fields if value != theirs)
    return Excerpt(f"{name} ", value[:200] or "(none)")


def _text(prompt: Prompt, start: int, end: int, target: Target) -> str:
    text = ""
    for feature in prompt.rendered.features:
        if feature.offset < end and feature.offset + feature.length > start:
            text += target.decode(prompt.rendered, start, feature.offset)
            text += f"[{feature.modality} {feature.hash[-8:]}]"
            start = feature.offset + feature.length
    return text + target.decode(prompt.rendered, start, end)
