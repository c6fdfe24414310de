"""Prints a rendered prompt with its token boundaries and media spans."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...core.errors import printable
from .target import Target


def show(console: Console, title: str, prompt: RenderedPrompt, target: Target) -> None:
    facts = [f"{title}: {len(prompt.token_ids)} tokens"]
    if adapter := target.adapter_of(prompt):
        facts.append(f"adapter {adapter}")
    if prompt.cache_salt:
        facts.append(f"salt {prompt.cache_salt}")
    console.print(Text(printable(", ".join(facts)), "bold"))
    pieces = target.client.detokenize(prompt.token_ids, pieces=True, model=prompt.model).pieces
    text, position = Text(), 0
    for feature in prompt.features:
        _add_tokens(text, pieces[position : feature.offset])
        text.append(f"[{feature.modality}: {feature.length} tokens]", "bold magenta")
        text.append("│", "dim")
        position = max(position, feature.offset + feature.length)
    _add_tokens(text, pieces[position:])
    text.rstrip()
    console.print(text)
    for feature in prompt.features:
        span = f"tokens {feature.offset} to {feature.offset + feature.length - 1}"
        embedded = f" ({sum(feature.is_embed)} embedded)" if feature.is_embed else ""
        line = f"{feature.modality}: {span}{embedded}, hash {printable(feature.hash)}"
        console.print(Text(line, "magenta"))
    console.print()


def _add_tokens(text: Text, pieces: Sequence[str]) -> None:
    for piece in pieces:
        text.append(printable(piece))
        text.append("│\n" if piece.endswith("\n") else "│", "dim")
