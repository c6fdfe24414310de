"""One conversation as the clients of each API send it."""

import json
import random

_EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
_REMINDER_EVERY = 8
_LIST_OUTPUT_EVERY = 4


def as_anthropic(chat: dict, reminders: bool = True) -> dict:
    """As a coding agent does: its first line and its cache marks move, and it adds reminders."""
    system, *turns = chat["messages"]
    messages = []
    for number, turn in enumerate(turns):
        if turn["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": turn["tool_call_id"]}
            messages.append({"role": "user", "content": [result | {"content": turn["content"]}]})
            if reminders and number % (2 * _REMINDER_EVERY) == 0 and turn is not turns[-1]:
                messages.append({"role": "system", "content": f"Reminder {number}: be careful."})
            continue
        blocks = [{"type": "text", "text": turn["content"]}] if turn.get("content") else []
        if "reasoning" in turn:
            blocks.insert(0, {"type": "thinking", "thinking": turn["reasoning"], "signature": "a"})
        for call in turn.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        messages.append({"role": turn["role"], "content": blocks})
    for message in [one for one in messages if one["role"] == "user"][-2:]:
        message["content"][-1] |= _EPHEMERAL
    header = f"x-anthropic-billing-header: cch={random.getrandbits(20):05x};"
    lines = [{"type": "text", "text": header}, {"type": "text", "text": system["content"]}]
    lines[-1] |= _EPHEMERAL
    tools = [
        {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]}
        for one in (tool["function"] for tool in chat["tools"])
    ]
    return _settings(chat) | {"messages": messages, "system": lines, "tools": tools}


def as_responses(chat: dict, only_functions: bool = False) -> dict:
    """Its items are replayed with no `id` or `status`. Harmony takes `only_functions`."""
    system, *turns = chat["messages"]
    items = []
    for number, turn in enumerate(turns):
        if turn["role"] == "tool":
            output = turn["content"]
            if number % (2 * _LIST_OUTPUT_EVERY) == 0 and not only_functions:
                output = [{"type": "input_text", "text": output}]
            answer = {"type": "function_call_output", "call_id": turn["tool_call_id"]}
            items.append(answer | {"output": output})
            continue
        if "reasoning" in turn:
            thought = [{"type": "reasoning_text", "text": turn["reasoning"]}]
            items.append({"type": "reasoning", "summary": [], "content": thought})
        if turn.get("content"):
            kind = "input_text" if turn["role"] == "user" else "output_text"
            content = [{"type": kind, "text": turn["content"]}]
            items.append({"type": "message", "role": turn["role"], "content": content})
        for call in turn.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **tool["function"]} for tool in chat["tools"]]
    if not only_functions:
        tools.append({"type": "custom", "name": "apply_patch", "description": "Edits files"})
    settings = _settings(chat) | {"store": False}
    settings["max_output_tokens"] = settings.pop("max_tokens", None)
    return settings | {"instructions": system["content"], "input": items, "tools": tools}


def as_plain_responses(chat: dict) -> dict:
    """Responses, whose messages have a role and a text, and no type."""
    body = as_responses(chat)
    for index, item in enumerate(body["input"]):
        if item["type"] == "message":
            body["input"][index] = {"role": item["role"], "content": item["content"][0]["text"]}
    return body


def as_codex(chat: dict) -> dict:
    """Responses, with the tools in the first item."""
    body = as_responses(chat)
    added = {"type": "additional_tools", "role": "developer", "tools": body.pop("tools")}
    return body | {"input": [added, *body["input"]]}


def with_tool_search(chat: dict) -> dict:
    """Messages, whose last tool is deferred until a search early in the conversation finds it."""
    body = as_anthropic(chat)
    body["tools"][-1]["defer_loading"] = True
    found = {"type": "tool_reference", "name": body["tools"][-1]["name"]}
    addition = {"role": "system", "content": [{"type": "tool_addition", "tool": found}]}
    return body | {"messages": [body["messages"][0], addition, *body["messages"][1:]]}


def for_mistral(chat: dict) -> dict:
    """Its tokenizer allows no text beside a call."""
    turns = [one | {"content": None} if "tool_calls" in one else one for one in chat["messages"]]
    return chat | {"messages": turns}


def _settings(chat: dict) -> dict:
    return {key: value for key, value in chat.items() if key not in ("messages", "tools")}
