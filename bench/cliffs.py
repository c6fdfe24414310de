"""`make bench-cliffs`: requests that might cost Tokenside many times what ordinary ones do."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tokenside.client import CallError

from .contenders import Contender, encoded, tokenside
from .conversations import Conversations
from .forms import as_plain_responses
from .render import progress
from .report import table
from .workloads import WORKLOADS

_ROUNDS, _ROUND_TURNS = 8, 10
_CONTEXT = 32_768
Call = Callable[[], object]
Turns = Callable[[int], list[Call]]
"""Gives that many next turns of a conversation."""


def cpu_ms(server: Contender, kinds: dict[str, Turns], round_turns: int) -> dict[str, float]:
    """The kinds take turns. The first round, in which each conversation is new, does not count."""
    spent: dict[str, float] = defaultdict(float)
    for number in range(_ROUNDS + 1):
        for name, turns in kinds.items():
            calls = turns(round_turns)
            server.connect()
            before = sum(server.cpu())
            for call in calls:
                call()
            spent[name] += (sum(server.cpu()) - before) * bool(number)
    return {name: seconds * 1e3 / (_ROUNDS * round_turns) for name, seconds in spent.items()}


def forms(server: Contender, source: Conversations) -> dict[str, float]:
    """Each round is one whole conversation of `agent`."""
    names = "typed", "http", "anthropic", "tool_search", "responses", "codex", "hashes"
    workloads = {name: WORKLOADS[name] for name in ("agent", *(f"agent_{one}" for one in names))}
    plain = replace(WORKLOADS["agent_responses"], rewrite=as_plain_responses)
    workloads["agent_responses, with plain messages"] = plain

    def turns(name: str, count: int) -> list[Call]:
        return server.calls(workloads[name], source.chats("agent", 4 * count)[::4])

    return cpu_ms(server, {name: partial(turns, name) for name in workloads}, 40)


def growing(server: Contender, chats: Iterator[dict], may_refuse: bool = False, **options) -> Turns:
    def send(body: bytes) -> None:
        with suppress(*[CallError] * may_refuse):
            server.server.client.chat(body, **options)
            assert not may_refuse, "it fits the context"

    return lambda count: [partial(send, encoded(next(chats))) for _ in range(count)]


def main() -> None:
    source, rows = Conversations(), []

    def compare(server: Contender, what: str, usual: Turns, other: Turns) -> None:
        progress(f"Running {what}")
        ms = cpu_ms(server, {"usual": usual, "other": other}, _ROUND_TURNS)
        rows.append([what, ms["other"], ms["usual"], f"{ms['other'] / ms['usual']:.1f}×"])

    short_context = "--max-model-len", str(_CONTEXT)
    with (server := tokenside("gemma4")).server:
        few, many = (growing(server, source.short_turns(count)) for count in (90, 900))
        compare(server, "900 short messages on Gemma 4, against 90", few, many)
    with (server := tokenside("gpt-oss", more_flags=short_context)).server:
        fits = growing(server, source.short_turns(30, words=400))
        over = growing(server, source.short_turns(60, words=400), may_refuse=True)
        compare(
            server, "A refusal past the context on gpt-oss, against a turn that fits", fits, over
        )
    with (server := tokenside("qwen2.5")).server:
        within, past = (
            growing(server, source.short_turns(8000, words), omit_token_ids=True)
            for words in (1, 12)
        )
        compare(
            server, "A count of 8,000 messages past the context, against one within", within, past
        )
        progress("Running the forms")
        ms = forms(server, source)
    plain = ms.pop("agent")
    rows += [[f"`{name}`", own, plain, f"{own / plain:.2f}×"] for name, own in ms.items()]
    table(["Request", "Its CPU ms", "The other's", "Ratio"], rows)


if __name__ == "__main__":
    main()
