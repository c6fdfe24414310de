"""Tells from a request's body which API it is for."""

from collections.abc import Iterator
from typing import Any, Literal

# As in `core`, which is not installed with the client alone.
Api = Literal["chat", "completion", "messages", "responses"]
Json = dict[str, Any]

_ANTHROPIC_KEYS = ("system", "stop_sequences", "anthropic_version", "output_config")
_ANTHROPIC_PARTS = ("tool_use", "tool_result", "redacted_thinking", "document")
_CHAT_KEYS = ("max_completion_tokens", "response_format", "stop", "n", "stream_options")
_CHAT_PARTS = ("image_url", "input_audio", "audio_url", "video_url")


class NoRequest(ValueError):
    pass


class UnclearApi(ValueError):
    pass


def api_of(body: Json, if_unclear: Api | None = None) -> Api:
    """`if_unclear` decides between the two chat APIs, where the body's fields do not."""
    given = {key for key, value in body.items() if value is not None}
    if "messages" not in given:
        if "input" in given:
            return "responses"
        if "prompt" in given or "prompt_embeds" in given:
            return "completion"
        raise NoRequest('a request is an object with "messages", "prompt" or "input"')
    anthropic, chat = next(_anthropic_signs(body), None), next(_chat_signs(body), None)
    if bool(anthropic) != bool(chat):
        return "messages" if anthropic else "chat"
    if if_unclear in ("chat", "messages"):
        return if_unclear
    if anthropic:
        raise UnclearApi(f"it has Anthropic's {anthropic} and OpenAI's {chat}")
    # Some of OpenAI's imitators have `thinking` too, so it counts only where nothing else does.
    has_system_turn = any(one.get("role") == "system" for one in _objects(body["messages"]))
    return "messages" if given >= {"thinking", "max_tokens"} and not has_system_turn else "chat"


def _anthropic_signs(body: Json) -> Iterator[str]:
    yield from (f'"{key}"' for key in _ANTHROPIC_KEYS if body.get(key))
    if any("input_schema" in tool for tool in _objects(body.get("tools"))):
        yield '"input_schema"'
    for part in _parts(body):
        if part.get("type") in _ANTHROPIC_PARTS or "source" in part or "signature" in part:
            yield f'"{part.get("type")}" block'


def _chat_signs(body: Json) -> Iterator[str]:
    """A system turn among the messages is none: Anthropic's clients send those too."""
    yield from (f'"{key}"' for key in _CHAT_KEYS if body.get(key))
    if any("function" in tool for tool in _objects(body.get("tools"))):
        yield '"function" tool'
    for message in _objects(body["messages"]):
        if message.get("tool_calls"):
            yield '"tool_calls"'
        if message.get("role") in ("tool", "developer"):
            yield f'"{message["role"]}" role'
    yield from (
        f'"{part["type"]}" part' for part in _parts(body) if part.get("type") in _CHAT_PARTS
    )


def _parts(body: Json) -> Iterator[Json]:
    for message in _objects(body["messages"]):
        yield from _objects(message.get("content"))


def _objects(value: Any) -> list[Json]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []
