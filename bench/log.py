"""`make bench-log LOG=file`: the three servers on a saved log, in the order of its lines.

The log is as for `tokenside reuse`. Flags that are not listed here go to both Python servers.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from tokenside.cli.tools.saved import Reading, Saved, SavedFile
from tokenside.client import CallError

from .contenders import CONTENDERS, OURS, RUST, STOCK, Contender, Refused, cpu_seconds, encoded
from .conversations import MODEL_NAME, Conversations
from .render import measure, progress
from .report import table
from .workloads import MODELS, WORKLOADS, Model

_ROUND_REQUESTS = 50  # The servers take turns, so that a slow minute falls on all alike.


class Outcome(NamedTuple):
    cpu_ms: float
    token_ids: list[int]


def send(server: Contender, requests: dict[int, Saved]) -> dict[int, Outcome]:
    """The outcomes of those that the server does not refuse."""
    fields = {"model": MODEL_NAME, "mm_payload": "none"}
    bodies = {number: encoded(one.body | fields) for number, one in requests.items()}
    pids, replies = [process.pid for process in server.server.processes()], {}
    server.connect()
    spent = sum(map(cpu_seconds, pids))
    for number, body in bodies.items():
        try:
            reply = server.send(requests[number].api, body)
        except (CallError, Refused):
            reply = None
        before, spent = spent, sum(map(cpu_seconds, pids))
        if reply:
            replies[number] = (spent - before) * 1e3, reply
    return {n: Outcome(ms, server.answer(reply)[0]) for n, (ms, reply) in replies.items()}


def race(servers: dict[str, Contender], requests: list[Saved]) -> dict[str, dict[int, Outcome]]:
    """The others get only the requests that stock vLLM renders."""
    outcomes: dict[str, dict[int, Outcome]] = {name: {} for name in servers}
    for first in range(0, len(requests), _ROUND_REQUESTS):
        some = dict(enumerate(requests[first : first + _ROUND_REQUESTS], first))
        for name, server in servers.items():
            outcomes[name] |= send(server, some)
            some = {number: one for number, one in some.items() if number in outcomes[STOCK]}
    return outcomes


def row(name: str, numbers: list[int], outcomes: dict[str, dict[int, Outcome]]) -> list:
    """Each peer is compared on the requests that it takes."""
    ours, stock = outcomes[OURS], outcomes[STOCK]
    cells = [f"`{name}`", len(numbers), f"{mean(len(stock[n].token_ids) for n in numbers):,.0f}"]
    cells.append(mean(ours[number].cpu_ms for number in numbers))
    for peer in (stock, outcomes.get(RUST, {})):
        if not (taken := [number for number in numbers if number in peer]):
            cells.append("")
            continue
        theirs, own = (mean(one[number].cpu_ms for number in taken) for one in (peer, ours))
        other = sum(peer[number].token_ids != stock[number].token_ids for number in taken)
        notes = f", {len(numbers) - len(taken)} refused" * (len(taken) < len(numbers))
        cells.append(
            f"{theirs:.3g} ({theirs / own:.2f}×){notes}" + f", {other} other" * bool(other)
        )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("log")
    parser.add_argument(
        "--model", default="qwen3", help=f"a path, a hub name, or {', '.join(MODELS)}"
    )
    parser.add_argument("--tool-call-parser", default="hermes", help="for a path or a hub name")
    parser.add_argument("--groups", nargs="+", default=[""], help="beginnings of `custom_id`s")
    args, flags = parser.parse_known_args()
    requests = [one for one in SavedFile(args.log, Reading("chat")) if isinstance(one, Saved)]
    model = MODELS.get(args.model, Model(args.tool_call_parser))
    MODELS[args.model] = replace(model, more_flags=tuple(flags))
    with ExitStack() as stack:
        progress(f"Starting the servers on {args.model}")
        servers = {name: one for name, start in CONTENDERS.items() if (one := start(args.model))}
        for server in servers.values():
            stack.callback(server.server.stop)
        for name, server in list(servers.items()):
            try:
                server.server.wait_ready()
            except AssertionError:
                if name != RUST:
                    raise
                progress(f"{RUST} does not start on this model")
                del servers[name]
        measure(servers, WORKLOADS["short"], Conversations().chats("short", 200))  # Warms them up.
        outcomes = race(servers, requests)
    ours, stock = outcomes[OURS], outcomes[STOCK]
    wrong = [n for n in stock if n not in ours or ours[n].token_ids != stock[n].token_ids]
    if wrong:
        sys.exit(f"Tokenside differs from stock vLLM on {len(wrong)}: {requests[wrong[0]].place}")
    groups = {
        start or "all": [n for n in stock if str(requests[n].custom_id or "").startswith(start)]
        for start in args.groups
    }
    rows = [row(name, numbers, outcomes) for name, numbers in groups.items() if numbers]
    table(["Group", "Requests", "Tokens", OURS, STOCK, RUST], rows)
    print(f"Stock vLLM refused {len(requests) - len(stock)} of {len(requests)} requests.")


if __name__ == "__main__":
    main()
