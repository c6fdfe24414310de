"""Asks a server through OpenAI's and Anthropic's own clients, for all that they make of a reply."""

import re
from concurrent.futures import ThreadPoolExecutor
from math import inf

import anthropic
import openai

_VARYING = {"created", "created_at", "completed_at", "signature"}
_RANDOM_ID = re.compile(r"(?<=[-_])([0-9a-f]{16,32}|[0-9a-f-]{36})\b")  # Envoy's is a UUID.


def openai_client(server, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="none"):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}", api_key=key, max_retries=0
    )


def ask_for(server, api, body, **how):
    """The client's reply, or its stream. Any field goes, even one that the client lacks."""
    needed = {"model": body.get("model"), "stream": body.get("stream", False)}
    if api == "messages":
        create = anthropic_client(server).messages.create
        needed |= {"messages": [], "max_tokens": 1}
    elif api == "chat":
        create = openai_client(server).chat.completions.create
        needed |= {"messages": []}
    elif api == "completion":
        create = openai_client(server).completions.create
        needed |= {"prompt": ""}
    else:
        create = openai_client(server).responses.create
    return create(**needed, extra_body=body, **how)


def outcome(server, api, body, **how):
    """Every field of the reply or its events, but for IDs and times. Or a refusal's status."""
    try:
        reply = ask_for(server, api, body, **how)
        parts = list(reply) if body.get("stream") else [reply]
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        return error.status_code
    events = [_steady(part.to_dict(mode="json", warnings=False)) for part in parts]
    # How the events of several choices interleave is a matter of timing.
    return sorted(events, key=lambda one: (one.get("choices") or [{"index": inf}])[0]["index"])


def _steady(value):
    if isinstance(value, dict):
        return {key: key if key in _VARYING else _steady(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_steady, value))
    if isinstance(value, float):
        return round(value, 3)
    return _RANDOM_ID.sub("ID", value) if isinstance(value, str) else value


def same_outcome(servers, api, body, **how):
    """Asserts that each server gives the last one's, and gives that.

    A busy vLLM merges tokens into one event, and batches choices differently, so it may ask again.
    """
    for at_once in (len(servers), len(servers), 1, 1):
        with ThreadPoolExecutor(at_once) as pool:
            *ours, stock = pool.map(lambda server: outcome(server, api, body, **how), servers)
        if ours == [stock] * len(ours):
            break
    assert ours == [stock] * len(ours)
    return stock
