"""LiteLLM's two logs: the standard logging payload of its callbacks, and its spend log."""

import json
import re

from ....core.errors import shorten
from ....core.requests import Api, Json
from .record import (
    FAILED,
    FROM_THE_GATEWAYS_CACHE,
    REQUEST_KEYS,
    BadRecord,
    Record,
    as_object,
    has_a_request,
)

_API_OF_CALL: dict[str, Api] = {
    "completion": "chat",
    "acompletion": "chat",
    "text_completion": "completion",
    "atext_completion": "completion",
    "responses": "responses",
    "aresponses": "responses",
    "anthropic_messages": "messages",
}
_IN_THE_PROMPT = {*REQUEST_KEYS, "system", "instructions", "tools", "functions", "documents"}
_IN_THE_PROMPT |= {"chat_template", "chat_template_kwargs", "cache_salt", "response_format"}
_WAY_OUT_BY_MARK = {
    r"\(litellm_truncated\D{1,12}\d": (
        "LiteLLM has cut its texts. To keep them whole, raise MAX_STRING_LENGTH_PROMPT_IN_DB "
        "in LiteLLM's environment"
    ),
    r";base64,\[base64_data truncated": (
        "LiteLLM has cut its media. To keep them whole, set MAX_BASE64_LENGTH_FOR_LOGGING=0 "
        "in LiteLLM's environment"
    ),
    r'truncated by litellm, this logger does not support large content"': (
        "LiteLLM has cut its messages for this logger. Log to another, such as S3 or a file"
    ),
    r'(?<!\\)"redacted-by-litellm"': (
        "LiteLLM has redacted its messages. To keep them, set turn_off_message_logging to false"
    ),
    r'(?<!\\)"REDACTED_BY_LITELM"': (
        "LiteLLM has masked a value whose name looks like a credential's. Its standard logging "
        "payload keeps those of tools"
    ),
}


def is_from_litellm(record: Json) -> bool:
    has_its_fields = not record.keys().isdisjoint(("model_parameters", "spend"))
    return "proxy_server_request" in record or ("call_type" in record and has_its_fields)


def read(record: Json) -> Record:
    call = str(record.get("call_type") or "")  # A failed call may have none.
    if call and call not in _API_OF_CALL:
        raise BadRecord(f"LiteLLM's {shorten(call, 50)} calls are not supported")
    api = _API_OF_CALL.get(call)
    is_standard = "model_parameters" in record
    given = _of_standard_payload(record, api) if is_standard else _of_spend_log(record)
    given = given | as_object(given.get("extra_body") or {}, "extra_body")
    body = {key: value for key, value in given.items() if not _is_litellms_own(key)}
    names = record.get("model"), record.get("model_group"), body.get("model")
    if isinstance(name := record.get("model"), str) and name:
        provider = record.get("custom_llm_provider")
        body["model"] = name.removeprefix(f"{provider}/")  # As the engine got it.
        if provider == "hosted_vllm" and api == "chat" and isinstance(body.get("tools"), list):
            body["tools"] = list(map(_without_strict, body["tools"]))
    tokens = record.get("prompt_tokens")
    left_out = FROM_THE_GATEWAYS_CACHE if record.get("cache_hit") in (True, "True") else ""
    left_out = FAILED if record.get("status") == "failure" else left_out
    return Record(body, api, names, tokens if isinstance(tokens, int) else 0, left_out)


def may_be_cut(text: str) -> bool:
    """A quick look at a record, in any format: its body may have been copied out of such a log."""
    return "litellm" in text or "LITELM" in text or "[base64_data" in text


def check_is_whole(body: Json) -> None:
    text = json.dumps({key: value for key, value in body.items() if key in _IN_THE_PROMPT})
    for mark, way_out in _WAY_OUT_BY_MARK.items():
        if re.search(mark, text):
            raise BadRecord(way_out)


def _of_spend_log(record: Json) -> Json:
    request = as_object(record.get("proxy_server_request") or {}, "proxy_server_request")
    if not has_a_request(request) and "body" in request:  # With its URL and headers.
        request = as_object(request["body"], "body")
    if not has_a_request(request):
        raise BadRecord(
            "this spend log has no request bodies. Set store_prompts_in_spend_logs to true in "
            "LiteLLM's general_settings"
        )
    return request


def _of_standard_payload(record: Json, api: Api | None) -> Json:
    """It keeps every API's input as `messages`, and the other fields apart."""
    fields = as_object(record["model_parameters"] or {}, "model_parameters")
    given = record.get("messages")
    if isinstance(given, str) and api in ("completion", "responses"):
        given = [{"role": "user", "content": given}]
    if not (isinstance(given, list) and given and all(isinstance(one, dict) for one in given)):
        check_is_whole({"messages": given})
        raise BadRecord("its messages are missing, or are not a list of objects")
    if api == "completion":
        prompts = [one.get("content") for one in given]
        return fields | {"prompt": prompts if len(prompts) > 1 else prompts[0]}
    if api == "responses":
        return fields | {"input": given}
    if api != "messages":
        return fields | {"messages": given}
    if given[0].get("role") != "system":
        raise BadRecord(
            "LiteLLM's standard payload may leave out the system prompt of a call to /v1/messages. "
            "Its spend log has the whole request"
        )
    return fields | {"system": given[0].get("content"), "messages": given[1:]}


def _is_litellms_own(key: str) -> bool:
    return key in ("metadata", "extra_body", "proxy_server_request") or key.startswith("litellm_")


def _without_strict(tool: object) -> object:
    """LiteLLM takes that key out for vLLM, but its spend log still shows it."""
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    return tool | {"function": {key: value for key, value in function.items() if key != "strict"}}
