"""Requests of one output token, which show the prompt that an engine makes on each real route.

`/tokenize` would not do: it has no `tool_choice`, and converts no Messages or Responses body.
"""

from collections.abc import Iterator
from typing import Any

from ...core.requests import Api, Json
from ...core.samples import TEXT, text_samples

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ASKING_FOR_THE_PROMPT: dict[Api, Json] = {
    "chat": {"max_tokens": 1, "return_token_ids": True},
    "completion": {"max_tokens": 1, "return_token_ids": True},
    "messages": {"max_tokens": 1},
    "responses": {"max_output_tokens": 1, "enable_response_messages": True, "store": False},
}
_HELLO = [{"role": "user", "content": "Hello"}]
_TOOL = {"name": "get_weather", "description": "Météo for a city"}
_SCHEMA = {"type": "object", "properties": {"days": {"type": "integer", "maximum": 12}}}


def probes(model: str) -> Iterator[tuple[Api, Json]]:
    chats = [body for body in text_samples() if "messages" in body]
    chats += [{"messages": _HELLO, "reasoning_effort": effort} for effort in _EFFORTS]
    chats.append({"messages": [{"role": "developer", "content": "Be brief."}, *_HELLO]})
    bodies: dict[Api, list[Json]] = {
        "chat": chats,
        "completion": [body for body in text_samples() if "prompt" in body],
        "messages": _anthropic_bodies(),
        "responses": _responses_bodies(),
    }
    for api, some in bodies.items():
        yield from ((api, {"model": model} | body | _ASKING_FOR_THE_PROMPT[api]) for body in some)


def prompt_in(api: Api, reply: Any) -> tuple[int, list[int] | None]:
    """The prompt's length, and its IDs if the reply has them. Anthropic's never has.

    Raises `LookupError` or `TypeError` for a reply of another shape.
    """
    usage = reply["usage"]
    if api == "messages":
        return sum(count or 0 for key, count in usage.items() if key.endswith("input_tokens")), None
    if api == "responses":
        first, *_ = reply.get("input_messages") or [{}]
        return usage["input_tokens"], first.get("tokens")
    holder = reply if api == "chat" else reply["choices"][0]
    return usage["prompt_tokens"], holder["prompt_token_ids"]


def _anthropic_bodies() -> list[Json]:
    use = {"type": "tool_use", "id": "call00001", "name": _TOOL["name"], "input": {"days": 3.0}}
    result = {"type": "tool_result", "tool_use_id": "call00001", "content": TEXT}
    turns = [
        *_HELLO,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    with_tools = {"system": "Be brief.", "tools": [_TOOL | {"input_schema": _SCHEMA}]}
    answer, reminder = {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "So."}
    return [
        {"messages": [*_HELLO, answer, reminder, *_HELLO], "thinking": {"type": "disabled"}},
        with_tools | {"messages": turns, "tool_choice": {"type": "none"}},
        with_tools | {"messages": _HELLO},
    ]


def _responses_bodies() -> list[Json]:
    call = {"type": "function_call", "call_id": "call00001", "name": _TOOL["name"]}
    output = {"type": "function_call_output", "call_id": "call00001", "output": TEXT}
    items = [*_HELLO, call | {"arguments": '{"days": 3.0}'}, output]
    tools = [_TOOL | {"type": "function", "parameters": _SCHEMA}]
    with_tools = {"instructions": "Be brief.", "tools": tools}
    return [
        {"input": "Hello"},
        with_tools | {"input": items, "tool_choice": "none"},
        with_tools | {"input": _HELLO},
    ]
