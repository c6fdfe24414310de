"""Pairs of requests with one planted cause of a cache miss."""

import json
from copy import deepcopy
from itertools import takewhile

from .bodies import calls, chat, image, picture, prose, result, text, tool, user


def passage(number, size=700):
    return prose()[number * 2000 :][:size]


def agent(topic=0, steps=2, reasoning=False, **fields):
    """Conversations on two topics share no text but their tools."""
    turns = [{"role": "system", "content": passage(10 * topic)}, passage(10 * topic + 1)]
    for step in range(steps):
        thought = {"reasoning": f"Step {step} needs the weather."} if reasoning else {}
        turns += calls('{"city": "Oslo"}', **thought), result(0, passage(10 * topic + 2 + step))
    return chat(*turns, tools=[tool(name) for name in ("weather", "news", "time", "map")], **fields)


def edited(body, *path, to):
    """`to` makes the new value of the old."""
    *parents, last = path
    body = place = deepcopy(body)
    for step in parents:
        place = place[step]
    place[last] = to(place[last])
    return body


def stamped(body, stamp):
    return edited(body, "messages", 0, "content", to=lambda old: f"It is {stamp}. {old}")


def with_more(body, *turns):
    return body | {"messages": [*body["messages"], *turns]}


def answered(body):
    return with_more(body, {"role": "assistant", "content": "Done."}, user("Thanks. And now?"))


def planted(topic=0):
    """By kind: the earlier request, the later one, and the path of the cause."""
    body, thinking = agent(topic), agent(topic, reasoning=True)

    def showing(seed):
        return chat("Look.", [image(picture(seed=topic + seed)), text(passage(10 * topic))])

    return {
        "timestamp": (
            stamped(body, "2026-03-01T09:15:02Z"),
            stamped(body, "2026-03-01T09:15:47Z"),
            "messages[0]",
        ),
        "random_id": (
            stamped(body, "run 5f0c2a1e-8d3b-4c77-9e21-aa10f3b6d904"),
            stamped(body, "run c91d77b0-1f4e-4a02-b6c3-0e5d2f8a7c11"),
            "messages[0]",
        ),
        "tool_order": (body, edited(body, "tools", to=lambda t: [*t[:2], t[3], t[2]]), "tools[2]"),
        "tool": (
            body,
            edited(body, "tools", 1, "function", "description", to=str.upper),
            "tools[1]",
        ),
        "key_order": (
            body,
            edited(
                body, "tools", 3, "function", "parameters", to=lambda p: dict(reversed(p.items()))
            ),
            "tools[3]",
        ),
        "message": (
            body,
            edited(body, "messages", 3, "content", to="So: {}".format),
            "messages[3]",
        ),
        "dropped_turns": (
            with_more(body, user("One"), user(passage(10 * topic + 8))),
            with_more(body, user(passage(10 * topic + 8))),
            "messages[6]",
        ),
        "salt": (body, body | {"cache_salt": "tenant"}, "cache_salt"),
        "adapter": (body, body | {"model": "sql"}, "model"),
        "reasoning": (thinking, agent(topic, steps=3), "messages[2]"),
        "template_drops_reasoning": (thinking, answered(thinking), "messages[2]"),
        "image": (showing(100), showing(200), "messages[1]"),
    }


KINDS = {
    "qwen2.5": (
        "timestamp",
        "random_id",
        "tool_order",
        "tool",
        "key_order",
        "message",
        "dropped_turns",
        "salt",
        "adapter",
    ),
    "qwen3": ("reasoning", "template_drops_reasoning"),
    "qwen2.5-vl": ("image",),
}
"""Those that each setup can show."""


def shared_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def as_lines(bodies):
    return "".join(json.dumps(body) + "\n" for body in bodies).encode()
