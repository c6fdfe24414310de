"""Conversations whose own items add or remove tools, against stock vLLM."""

import random

import pytest

from tokenside.providers.upstream.version import at_least

from .support.examples import examples
from .support.setups import on

SCHEMA = {"type": "object", "properties": {"b": {"type": "number"}, "a": {"enum": [1.0]}}}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def searched(call_id, *tools):
    search = {"type": "tool_search_call", "call_id": call_id, "arguments": {"query": "a"}}
    return [search, {"type": "tool_search_output", "call_id": call_id, "tools": list(tools)}]


def added(*tools):
    return [{"type": "additional_tools", "role": "developer", "tools": list(tools)}]


def comes_back_known(pair, api, body):
    pair.renders(body, api=api)
    getattr(pair.client, api)(body)
    counts = pair.lookups(lambda: getattr(pair.client, api)(body))
    assert (counts["messages"][1], counts["settings"]) == (0, (1, 0))


@pytest.mark.skipif(not at_least(0, 35), reason="new in 0.35")
@on("qwen3", "qwen3.6", "glm5", "gpt-oss")
def test_responses(pair):
    call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"}
    steps = [
        added(function("a"), function("b", description="Other")),
        added(function("b")),
        [{"role": "assistant", "content": "So."}],
        [{"role": "user", "content": "Why?"}],
        [
            call,
            *added(function("c")),
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
    ]
    if pair.name != "gpt-oss":
        steps += searched("s", function("d"), function("e")), searched("t", function("f"))
    chance = random.Random(0)
    for _ in range(examples(4)):
        items = [*chance.choice(steps[:2]), *steps[3]]
        body = {"model": pair.served_name, "request_id": "a", "instructions": "Be brief."}
        body |= chance.choice([{}, {"tools": [function("f", defer_loading=True)]}])
        for _ in range(5):
            items += chance.choice(steps)
            comes_back_known(pair, "responses", body | {"input": items})
    pair.refuses(body | {"input": [*items, *added(5)]}, api="responses")
    if pair.name != "gpt-oss":  # Only vLLM can pair a search and its output without their IDs.
        unnamed = [one | {"id": "x"} for one in searched(None, function("d"))]
        how = {"aside": {"history": "tool_changes"}, "may_step_aside": ["reply"]}
        pair.renders(body | {"input": items + unnamed}, api="responses", **how)


@on("qwen3", "glm5")
def test_anthropic_messages(pair):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": name == "b"} for name in "ab"]
    use = {"type": "tool_use", "id": "c", "name": "a", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "b"}]
    outcome = {"type": "tool_result", "tool_use_id": "c", "content": found}
    body = {"model": pair.served_name, "max_tokens": 9, "tools": tools}
    messages = [{"role": "user", "content": "Hi"}]
    for step in (
        change("addition", type="tool_reference", name="b"),
        change("addition", type="tool_definition", definition=tools[0] | {"name": "c"}),
        change("removal", type="tool_reference", name="a"),
    ):
        messages += step, {"role": "assistant", "content": [use]}
        messages.append({"role": "user", "content": [outcome]})
        comes_back_known(pair, "messages", body | {"messages": messages})
    unknown = change("removal", type="tool_reference", name="z")
    pair.refuses(body | {"messages": [messages[0], unknown, *messages[2:]]}, api="messages")
