"""Says a JSON request again in typed fields, as a gateway would, and the other way round."""

import base64
import json

from google.protobuf.json_format import MessageToDict

from tokenside.v1 import request_pb2 as pb

from .bodies import image, text

_PLAIN = (
    "model",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "truncate_prompt_tokens",
    "cache_salt",
)
_AS_JSON = ("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs")


def to_typed(body):
    """None if the typed form cannot say it, as with a value of the wrong type."""
    try:
        return _chat(dict(body)) if "messages" in body else _completion(dict(body))
    except (TypeError, ValueError, KeyError, AttributeError, IndexError):
        return None


def _shared(kind, body):
    names = kind.DESCRIPTOR.fields_by_name
    fields = {key: body.pop(key) for key in _PLAIN if key in names and body.get(key, "") != ""}
    if "truncation_side" in body:
        fields["truncation_side"] = f"TRUNCATION_SIDE_{body.pop('truncation_side').upper()}"
    for key in _AS_JSON:
        if key in body and f"{key}_json" in names:
            fields[f"{key}_json"] = json.dumps(body.pop(key))
    return fields | {"extra_json": json.dumps(body) if body else ""}


def _completion(body):
    prompt = body.pop("prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    if isinstance(prompts[0], str):
        return pb.Completion(texts=prompts, **_shared(pb.Completion, body))
    lists = [pb.TokenList(token_ids=ids) for ids in prompts]
    return pb.Completion(token_lists=lists, **_shared(pb.Completion, body))


def _chat(body):
    if body.get("tool_choice", "") is None or body.get("tools") == []:
        raise ValueError("in some versions of vLLM these differ from an absent field")
    messages = [_message(dict(message)) for message in body.pop("messages")]
    tools = [_tool(dict(tool["function"])) for tool in body.pop("tools", [])]
    choice = body.pop("tool_choice", None)
    if choice is not None:
        named = isinstance(choice, dict)
        choice = {"function": choice["function"]["name"]} if named else {"mode": choice}
    return pb.Chat(messages=messages, tools=tools, tool_choice=choice, **_shared(pb.Chat, body))


def _tool(function):
    if (schema := function.pop("parameters", None)) is not None:
        function["parameters_json"] = json.dumps(schema)
    return pb.Tool(**function)


def _message(message):
    if message.get("content", "") is None and message["role"] != "assistant":
        raise ValueError("only an assistant's null content means the same as none")
    if "reasoning_content" in message:
        message["reasoning"] = message.pop("reasoning_content")
    if isinstance(message.get("content"), list):
        message["content"][0]  # An empty list cannot be told from none.
        message["parts"] = [_part(part) for part in message.pop("content")]
    calls = message.pop("tool_calls", [])
    return pb.Message(tool_calls=[{"id": c["id"], **c["function"]} for c in calls], **message)


def _part(part):
    if part["type"] == "text":
        return pb.ContentPart(text=part["text"])
    modality = {"image_url": "", "video_url": "video", "audio_url": "audio"}[part["type"]]
    item = part[part["type"]]
    source = {"url": item["url"]}
    if ";base64," in item["url"] and not item["url"].startswith("data:video/jpeg"):
        mime_type, data = item["url"].removeprefix("data:").split(";base64,")
        source = {"data": base64.b64decode(data, validate=True), "mime_type": mime_type}
    fields = {"modality": modality, "detail": item.get("detail"), "uuid": part.get("uuid")}
    return pb.ContentPart(media=pb.Media(**fields, **source))


def from_typed(request):
    """The JSON body that the protos' comments promise for a request that the sidecar accepts."""
    body = {}
    for field, value in request.ListFields():
        if field.name == "extra_json":
            body |= json.loads(value)
        elif field.name.endswith("_json"):
            body[field.name.removesuffix("_json")] = json.loads(value)
        elif field.name in _PLAIN:
            body[field.name] = value
    if request.truncation_side:
        body["truncation_side"] = ["left", "right"][request.truncation_side - 1]
    if isinstance(request, pb.Completion):
        return body | {"prompt": request.texts[:] or [t.token_ids[:] for t in request.token_lists]}
    if request.tools:
        body["tools"] = [{"type": "function", "function": _function(t)} for t in request.tools]
    if kind := request.tool_choice.WhichOneof("choice"):
        named = {"type": "function", "function": {"name": request.tool_choice.function}}
        body["tool_choice"] = request.tool_choice.mode if kind == "mode" else named
    return body | {"messages": list(map(_json_message, request.messages))}


def _function(tool):
    function = MessageToDict(tool, preserving_proto_field_name=True)
    if schema := function.pop("parameters_json", None):
        function["parameters"] = json.loads(schema)
    return function


def _json_message(message):
    turn = MessageToDict(message, preserving_proto_field_name=True)
    if turn.pop("parts", None):
        turn["content"] = list(map(_json_part, message.parts))
    for call, one in zip(turn.get("tool_calls", ()), message.tool_calls, strict=True):
        call.clear()
        function = {"name": one.name, "arguments": one.arguments}
        call.update(id=one.id, type="function", function=function)
    return turn


def _json_part(part):
    if part.HasField("text"):
        return text(part.text)
    media = part.media
    made = image(media.data or media.url, **{"uuid": media.uuid} if media.HasField("uuid") else {})
    made["image_url"] |= {"detail": media.detail} if media.detail else {}
    return made
