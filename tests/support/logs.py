"""Requests as gateways and browsers log them. test_litellm.py reads a real LiteLLM's logs."""

import json

ALIAS, PROVIDER = "team-chat", "hosted_vllm"


def _of_litellm(name, call, fields):
    model = {"model": f"{PROVIDER}/{name}", "model_group": ALIAS, "custom_llm_provider": PROVIDER}
    return {"call_type": call, "api_base": "http://engine/v1", "cache_hit": None} | model | fields


def standard_payload(body, name="main", call="acompletion", **fields):
    parameters = {key: value for key, value in body.items() if key not in ("messages", "model")}
    own = {"id": "a", "messages": body["messages"], "model_parameters": parameters}
    return _of_litellm(name, call, own | {"metadata": {"user_api_key_alias": None}} | fields)


def spend_log(body, name="main", call="acompletion", **fields):
    sent = body and body | {"model": ALIAS, "metadata": {"headers": {}}, "litellm_call_id": "a"}
    own = {"request_id": "a", "spend": 0.0, "messages": "{}", "response": "{}"}
    return _of_litellm(name, call, own | {"proxy_server_request": json.dumps(sent)} | fields)


def cut(text):
    return f"{text[:9]}... (litellm_truncated skipped {len(text) - 18} chars. Why) ...{text[-9:]}"


def har_entry(body, second=0, url="https://gateway/v1/chat/completions", method="POST"):
    request = {"method": method, "url": url, "headers": [], "headersSize": -1, "bodySize": -1}
    if body is not None:
        request["postData"] = {"mimeType": "application/json", "text": json.dumps(body)}
    reply = {"status": 200, "content": {"size": 0}}
    time = f"2026-01-02T10:00:{second:02}.000Z"
    return {"startedDateTime": time, "request": request, "response": reply}


def har(*entries):
    return {"log": {"version": "1.2", "creator": {"name": "a"}, "entries": list(entries)}}
