"""Refuses a request that has too much of something, before that costs much."""

import codecs
import json
from collections.abc import Iterable, Iterator
from typing import Any

from .errors import Reason, RequestError
from .requests import Json
from .settings import MIB, Limits


def past_limit(what: str, flag: str, field: str | None = None) -> RequestError:
    return RequestError(f"{what}. Send less, or raise {flag}.", field, Reason.LIMIT_EXCEEDED)


def check_counts(body: Json, limits: Limits) -> Json:
    messages, count = body.get("messages") or body.get("input"), list_length(body.get("tools"))
    if isinstance(messages, list):
        check_message_count(len(messages), limits)
        count += sum(map(parts_in, messages))
    check_part_count(count, limits)
    return body


def parts_in(message: object) -> int:
    if type(message) is not dict:
        return 0
    return list_length(message.get("content")) + list_length(message.get("tool_calls"))


def list_length(value: object) -> int:
    return len(value) if type(value) is list else 0


def check_message_count(count: int, limits: Limits) -> None:
    if count > limits.max_messages:
        what = f"messages has {count} entries, and the limit is {limits.max_messages}"
        raise past_limit(what, "--max-messages", "messages")


def check_part_count(count: int, limits: Limits) -> None:
    if count > limits.max_parts:
        what = f"The request has {count} content parts, tool calls and tools"
        raise past_limit(f"{what}, and the limit is {limits.max_parts}", "--max-parts")


def most_tokens_of_a_count(context: int) -> int:
    """A prompt that is only counted may exceed the context. This bounds its images and hashes."""
    return max(8 * context, 1 << 20)


def check_reply_size(size: float, limits: Limits) -> None:
    if size > limits.max_reply_mb * MIB:
        what = (
            f"The reply would take {size / MIB:.0f} MiB, and the limit is {limits.max_reply_mb:g}"
        )
        raise past_limit(what, "--max-reply-mb")


def check_value_count(count: int, limits: Limits) -> None:
    if count > limits.max_json_values:
        what = f"The request has more than {limits.max_json_values} values, such as token IDs"
        raise past_limit(what, "--max-json-values")


def may_have_too_many_values(text: bytes, limits: Limits) -> bool:
    """Quick, since it counts inside strings too."""
    most = limits.max_json_values
    return len(text) > most and sum(map(text.count, b",[{")) > most


def check_json_values(texts: Iterable[bytes], limits: Limits) -> None:
    """Parsed, a value takes up to fifty times the bytes of its JSON."""
    count = 0
    for text in texts:
        chunks = (text[at : at + MIB] for at in range(0, len(text), MIB))
        in_string, open_escape = False, ""
        for piece in codecs.iterdecode(chunks, json.detect_encoding(text), "replace"):
            piece = (open_escape + piece).replace("\\\\", "__")
            open_escape = "\\" if piece.endswith("\\") else ""
            parts = piece.replace('\\"', "").split('"')
            count += max(sum(map("".join(parts[in_string::2]).count, ",[{")), len(parts) // 4)
            check_value_count(count, limits)
            in_string ^= len(parts) % 2 == 0


def check_arguments(arguments: Iterable[str], limits: Limits) -> None:
    """Limits the JSON in tool calls' arguments, which vLLM parses too."""
    check_json_values((text.encode(errors="replace") for text in arguments), limits)


def arguments_in(body: Json) -> Iterator[str]:
    items: Any = body.get("messages") or body.get("input")
    for item in _objects(items):
        functions = [call.get("function") for call in _objects(item.get("tool_calls"))]
        for holder in _objects([item, *functions]):
            if type(holder.get("arguments")) is str:
                yield holder["arguments"]


def _objects(items: object) -> list[Json]:
    return [one for one in items if type(one) is dict] if type(items) is list else []
