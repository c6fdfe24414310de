"""Finds the request in a record."""

from collections.abc import Iterator

from ....core.errors import shorten
from ....core.requests import Api, Json
from . import har, litellm
from .record import FAILED, BadRecord, Record, as_object, has_a_request, parsed
from .routes import api_at, generates_no_text
from .stray_fields import check_is_bare, check_none_beside

WRAPPER_KEYS = ("body", "params", "request", "proxy_server_request", "log")


def unwrap(record: Json, path: list[str]) -> Record:
    """`path` has led to `record`, and is for messages. Raises `BadRecord`."""
    if litellm.is_from_litellm(record):
        return litellm.read(record)
    if "params" in record and "custom_id" in record:
        return Record(as_object(record["params"], "body"), "messages")
    if record.keys() >= {"url", "method", "headersSize"} or "postData" in record:
        if (body := har.body_of(record)) is None:
            raise BadRecord("the archive lacks its body. Export the HAR file with its content")
        return Record(as_object(body, "body"), _api_of(record))
    if not (key := _wrapping_key(record)):
        check_is_bare(record, path)
        return Record(record)
    api, inner = _api_of(record), as_object(record[key], key)
    # What was sent to a known route is just what an engine got.
    found = Record(inner) if api and key == "body" else unwrap(inner, [*path, key])
    check_none_beside(record, found.body, [*path, key])
    found = found._replace(api=found.api or api)
    return found._replace(left_out=FAILED) if har.has_failed(record) else found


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


def _wrapping_key(record: Json) -> str | None:
    if "body" in record and ("url" in record or not has_a_request(record)):
        return "body"
    if not isinstance(inner := parsed(record.get("request")), dict):
        return None
    is_itself_a_chat = isinstance(record.get("messages"), list) and "messages" not in inner
    return None if is_itself_a_chat or has_a_request(record) > has_a_request(inner) else "request"


def _api_of(wrapper: Json) -> Api | None:
    if generates_no_text(url := str(wrapper.get("url") or wrapper.get("path"))):
        raise BadRecord(f"{shorten(url, 100)} is no route that generates text: it is not supported")
    return api_at(url)
