"""Turns the typed gRPC requests into the bodies that the same client would have sent as JSON."""

from collections.abc import Iterator
from itertools import count

from tokenside.v1 import request_pb2 as pb

from ...core.errors import RequestError
from ...core.json_text import read_object
from ...core.limits import check_arguments, check_message_count, check_part_count, check_value_count
from ...core.requests import PART_TYPES, Json
from ...core.settings import Limits

_ATTACHMENT_NUMBERS = count()
_SIDES = {pb.TRUNCATION_SIDE_LEFT: "left", pb.TRUNCATION_SIDE_RIGHT: "right"}


class TypedChat:
    """A chat that came in typed fields. Calling it builds the whole body anew."""

    def __init__(self, chat: pb.Chat, attachments: dict[str, bytes], limits: Limits) -> None:
        """Building the whole body fills `attachments` with the files that came as bytes."""
        self._chat, self._attachments, self._limits = chat, attachments, limits

    def __call__(self) -> Json:
        chat = self._chat
        check_message_count(len(chat.messages), self._limits)
        parts = sum(len(message.parts) + len(message.tool_calls) for message in chat.messages)
        check_part_count(len(chat.tools) + parts, self._limits)
        calls = (call for message in chat.messages for call in message.tool_calls)
        check_arguments((call.arguments for call in calls), self._limits)
        self._attachments.clear()
        messages = [
            _message(message, f"messages[{index}]", self._attachments)
            for index, message in enumerate(chat.messages)
        ]
        return self.settings() | {"messages": messages}

    def message_bytes(self) -> list[bytes]:
        """Equal bytes mean equal messages."""
        check_message_count(len(self._chat.messages), self._limits)
        return [message.SerializeToString() for message in self._chat.messages]

    def message(self, index: int) -> tuple[Json, dict[str, bytes]]:
        """One message, and its attached files under URLs that no other message gets."""
        message, attachments = self._chat.messages[index], dict[str, bytes]()
        check_part_count(len(message.parts) + len(message.tool_calls), self._limits)
        return _message(message, f"messages[{index}]", attachments), attachments

    def settings_bytes(self) -> bytes:
        rest = pb.Chat()
        rest.CopyFrom(self._chat)
        rest.ClearField("messages")
        return rest.SerializeToString()

    def settings(self) -> Json:
        chat, limits = self._chat, self._limits
        check_part_count(len(chat.tools), limits)
        body: Json = _scalars(chat, limits) | {"messages": []}
        if chat.tools:
            body["tools"] = [_tool(tool, index, limits) for index, tool in enumerate(chat.tools)]
        match chat.tool_choice.WhichOneof("choice"):
            case "mode":
                body["tool_choice"] = chat.tool_choice.mode
            case "function":
                named = {"name": chat.tool_choice.function}
                body["tool_choice"] = {"type": "function", "function": named}
        return _with_extra(body)

    def model_name(self) -> object:
        return self._chat.model or self.settings().get("model")

    def salt(self) -> bytes:
        salt, extra = self._chat.cache_salt, self._chat.extra_json
        if not salt and ("cache_salt" in extra or "\\u" in extra):
            salt = str(read_object(extra, "extra_json", self._limits).get("cache_salt") or "")
        return salt.encode(errors="surrogatepass")


def completion_body(completion: pb.Completion, limits: Limits) -> Json:
    if bool(completion.texts) == bool(completion.token_lists):
        raise RequestError("Set exactly one of texts and token_lists.", "completion")
    check_value_count(sum(len(one.token_ids) for one in completion.token_lists), limits)
    body = _scalars(completion, limits)
    body["prompt"] = completion.texts[:] or [one.token_ids[:] for one in completion.token_lists]
    return _with_extra(body)


def _scalars(request: pb.Chat | pb.Completion, limits: Limits) -> Json:
    """The plain fields that are set. Each has the name of its JSON key, less any `_json`."""
    body: Json = {}
    for field, value in request.ListFields():
        if field.name.endswith("_json"):
            body[field.name.removesuffix("_json")] = read_object(value, field.name, limits)
        elif field.name == "truncation_side":
            body[field.name] = _SIDES.get(value, value)
        elif isinstance(value, str | int):
            body[field.name] = value
    return body


def _with_extra(body: Json) -> Json:
    extra = body.pop("extra", {})
    if repeated := extra.keys() & body.keys():
        raise RequestError(
            f"extra_json repeats {', '.join(sorted(repeated))}. Set each in one place.",
            "extra_json",
        )
    return body | extra


def _message(message: pb.Message, where: str, attachments: dict[str, bytes]) -> Json:
    turn: Json = {field.name: value for field, value in message.ListFields()}
    if "role" not in turn:
        raise RequestError(f'{where} has no role. Set one, such as "user".', f"{where}.role")
    if turn.pop("parts", None):
        if "content" in turn:
            raise RequestError(f"{where} has both content and parts. Set one of them.", where)
        turn["content"] = list(_parts(message, where, attachments))
    if "tool_calls" in turn:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    return turn


def _parts(message: pb.Message, where: str, attachments: dict[str, bytes]) -> Iterator[Json]:
    for index, part in enumerate(message.parts):
        field = f"{where}.parts[{index}]"
        match part.WhichOneof("part"):
            case "text":
                yield {"type": "text", "text": part.text}
            case "media":
                yield _media(part.media, f"{field}.media", attachments)
            case _:
                raise RequestError(f"{field} is empty. Set text or media.", field)


def _media(media: pb.Media, field: str, attachments: dict[str, bytes]) -> Json:
    if media.modality and media.modality not in PART_TYPES:
        raise RequestError(
            f'{field}.modality is {media.modality!r}. It must be "image", "video" or "audio".',
            f"{field}.modality",
        )
    url = media.url
    if data := media.data:
        url = f"attachment:{next(_ATTACHMENT_NUMBERS)}"
        attachments[url] = data
    if not url:
        raise RequestError(f"{field} has no source. Set url or data.", field)
    kind = PART_TYPES[media.modality or "image"]
    part: Json = {"type": kind, kind: {"url": url}}
    if media.detail:
        part[kind]["detail"] = media.detail
    if media.HasField("uuid"):
        part["uuid"] = media.uuid
    return part


def _tool(tool: pb.Tool, index: int, limits: Limits) -> Json:
    function: Json = {field.name: value for field, value in tool.ListFields()}
    if text := function.pop("parameters_json", None):
        function["parameters"] = read_object(text, f"tools[{index}].parameters_json", limits)
    return {"type": "function", "function": function}
