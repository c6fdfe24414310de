"""Requests that a small model can answer, in each of the four APIs."""

import pytest

from tokenside.core.routes import PATH_OF_API

from .bodies import chat, tool
from .fields import SCHEMA
from .folders import SMOLLM

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
QUESTION = "What is the capital of France?"


def question(api, most_tokens, content=QUESTION, model=SMOLLM):
    length = "max_output_tokens" if api == "responses" else "max_tokens"
    body = {"model": model, "temperature": 0, length: most_tokens}
    if api == "completion":
        return body | {"prompt": content}
    return body | ({"input": chat(content)["messages"]} if api == "responses" else chat(content))


WEATHER = {"name": "weather", "description": "Looks it up", "strict": True}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
# A name: the API, its body, and what the reply must hold.
BODIES = {
    **{
        api: (api, question(api, 12), "choices" if api == "completion" else "Paris")
        for api in PATH_OF_API
    },
    "a chat's named tool": (
        "chat",
        question("chat", 64, "Weather in Oslo?")
        | {"tools": [tool(strict=True, parameters=SCHEMA)]}
        | {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        "'name': 'weather'",
    ),
    "Anthropic's named tool": (
        "messages",
        question("messages", 64, "Weather in Oslo?")
        | {"tools": [WEATHER | {"input_schema": SCHEMA}]}
        | {"tool_choice": {"type": "tool", "name": "weather"}},
        "'type': 'tool_use'",
    ),
    "a response's named tool": (
        "responses",
        question("responses", 64, "Weather in Oslo?")
        | {"tools": [WEATHER | {"type": "function", "parameters": SCHEMA}]}
        | {"tool_choice": {"type": "function", "name": "weather"}},
        "'type': 'function_call'",
    ),
    "Anthropic's tool result": (
        "messages",
        question("messages", 4)
        | chat(
            "Weather?",
            {"role": "assistant", "content": [USE]},
            [{"type": "tool_result", "tool_use_id": "a", "content": "Snow"}],
        ),
        "output_tokens",
    ),
    "a response's history": (
        "responses",
        question("responses", 4)
        | {"store": False}
        | {"input": [CALL, {"type": "function_call_output", "call_id": "a", "output": "Snow"}]},
        "output_tokens",
    ),
    "stop and logprobs": (
        "chat",
        question("chat", 12) | {"stop": [" is"], "logprobs": True, "top_logprobs": 2},
        "'stop_reason': ' is'",
    ),
    "two seeded choices": (
        "chat",
        question("chat", 4) | {"n": 2, "temperature": 1, "seed": 4},
        "'index': 1",
    ),
    "several prompts": (
        "completion",
        question("completion", 4, ["The capital of France is", "One, two,"]) | {"logprobs": 1},
        "'index': 1",
    ),
}
