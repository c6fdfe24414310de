"""Finds the request in a record, and never takes a part of one for the whole."""

from collections.abc import Iterator

from ....core.errors import shorten
from ....core.requests import Json
from . import har, litellm
from .record import REQUEST_KEYS, BadRecord, Record, as_object, has_a_request, parsed
from .routes import api_at, generates_no_text

WRAPPER_KEYS = ("body", "params", "request", "proxy_server_request", "log")
_LIST_AND_OBJECT_FIELDS = {*REQUEST_KEYS, "tools", "functions", "system", "documents"}
_LIST_AND_OBJECT_FIELDS |= {"chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"}
_OTHER_FIELDS = {"system", "instructions", "tools", "tool_choice", "reasoning_effort", "cache_salt"}
_OTHER_FIELDS |= {"add_generation_prompt", "continue_final_message", "chat_template"}
# In these fields of the APIs, any key may stand.
_FREE_FORM = _LIST_AND_OBJECT_FIELDS | {"tool_choice", "response_format", "structured_outputs"}
_FREE_FORM |= {"text", "output_config", "output_format", "guided_json", "vllm_xargs", "prediction"}
_DEEPEST_SEARCH = 4


def unwrap(record: Json) -> Record:
    """Raises `BadRecord`."""
    if litellm.is_from_litellm(record):
        return litellm.read(record)
    if "params" in record and "custom_id" in record:
        return Record(as_object(record["params"], "body"), "messages")
    if record.keys() >= {"url", "method", "headersSize"} or "postData" in record:
        if (body := har.body_of(record)) is None:
            raise BadRecord("the archive lacks its body. Export the HAR file with its content")
        return _sent_to(record.get("url"), body)
    if "body" in record and ("url" in record or not has_a_request(record)):
        return _sent_to(record.get("url"), record["body"])
    if isinstance(inner := parsed(record.get("request")), dict) and (
        has_a_request(inner) or not has_a_request(record)
    ):
        found = unwrap(inner)
        return found._replace(api=found.api or _sent_to(record.get("url"), {}).api)
    _check_is_bare(record)
    return Record(record)


def values_at(value: object, path: list[str]) -> Iterator[object]:
    """What `--body-path` leads to. A list gives each of its items, unless a number follows."""
    value, key = parsed(value), path[0] if path else ""
    if isinstance(value, list) and key.isdecimal():
        value = {str(index): item for index, item in enumerate(value)}
    if isinstance(value, list):
        for item in value:
            yield from values_at(item, path)
    elif not path:
        yield value
    elif not isinstance(value, dict):
        yield None
    else:  # A key may have dots in it, as OpenTelemetry's attributes do.
        keys = (".".join(path[:count]) for count in range(1, len(path) + 1))
        key = next((one for one in keys if one in value), key)
        yield from values_at(value.get(key), path[key.count(".") + 1 :])


def _sent_to(url: object, body: object) -> Record:
    if generates_no_text(url := str(url)):
        raise BadRecord(
            f"{shorten(url, 100)} is no route that generates text, and is not supported"
        )
    return Record(as_object(body, "body"), api_at(url))


def _check_is_bare(record: Json) -> None:
    """vLLM ignores the fields that it does not know, whatever they hold."""
    for key, value in record.items():
        if key in _FREE_FORM and not (key == "input" and isinstance(value, dict)):
            continue
        for path, field in _request_fields(value, [key], record):
            where = shorten(".".join(path), 100)
            if field in REQUEST_KEYS:
                raise BadRecord(f'it has "{field}" under "{where}". Give --body-path {where}')
            raise BadRecord(
                f'it is no bare request: its "{field}" under "{where}" would be ignored. Move that '
                "to the top, or give --body-path . if the engine got it so"
            )


def _request_fields(value: object, path: list[str], top: Json) -> Iterator[tuple[list[str], str]]:
    """Those in `value` that would change the prompt, if they stood in `top`."""
    value = parsed(value) if isinstance(value, str) and value.startswith("{") else value
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or len(path) > _DEEPEST_SEARCH:
        return
    for key in sorted(value, key=lambda key: key not in REQUEST_KEYS):
        inner = value[key]
        if inner in (None, "", [], {}, "auto", top.get(key)):
            continue
        if isinstance(inner, list | dict):
            is_field = key in _LIST_AND_OBJECT_FIELDS
        elif has_a_request(top):  # The APIs' own `metadata` holds strings under any name.
            is_field = key in _OTHER_FIELDS and path != ["metadata"]
        else:
            is_field = key in REQUEST_KEYS and isinstance(inner, str)
        if is_field:
            yield path, key
        yield from _request_fields(inner, [*path, key], top)
