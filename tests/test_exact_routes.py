"""The sidecar's routes beside the render ones, against stock vLLM."""

import json

import openai
import pytest

from bench.forms import as_anthropic
from tokenside.client import CallError
from tokenside.core.samples import TEXT
from tokenside.providers.upstream.version import at_least

from .support.bodies import calls, chat, image, look, picture, prose, result, tool, user
from .support.conversations import Conversations, conversations
from .support.misses import agent
from .support.official_clients import openai_client
from .support.pair import ROUTES
from .support.processes import http_call
from .support.setups import on

COUNT = "/v1/messages/count_tokens"
ENCODERS = ("qwen2.5", "qwen3", "mistral", "deepseek-v4", "gpt-oss")


def same(pair, path, body, paths=()):
    """Asserts stock's reply or refusal, over HTTP and by `CallRoute`, and on these fast paths."""
    status, expected = pair.stock.post(path, body)
    before = pair.sidecar.path_counts()
    our_status, ours = pair.sidecar.post(path, body)
    if status != 200:
        assert our_status == (400 if status == 500 else status), (ours, expected)
        with pytest.raises(CallError):
            pair.client.call_route(path, body or b"[]")
        return None
    assert steady(ours) == steady(expected)
    assert steady(json.loads(pair.client.call_route(path, body or b""))) == steady(expected)
    counts = pair.sidecar.path_counts() - before
    assert [key for key in counts if isinstance(key, tuple) and key[1] == "error"] == []
    assert {path for path in pair.paths_on.intersection(paths) if counts[path] != 2} == set()
    return expected


def steady(reply):
    """Without times and random IDs."""
    if isinstance(reply, list):
        return list(map(steady, reply))
    if not isinstance(reply, dict):
        return reply
    varying = {"created", "last_tool_call_ids", *(["id"] if "function" in reply else [])}
    return {key: steady(value) for key, value in reply.items() if key not in varying}


@on(*ENCODERS, "no-fast-paths")
def test_tokenize_a_text_and_detokenize(pair):
    for more in ({}, {"add_special_tokens": False}, {"return_token_strs": True}):
        reply = same(pair, "/tokenize", {"prompt": TEXT} | more, ["tokenizer"])
    assert same(pair, "/detokenize", {"tokens": reply["tokens"]})["prompt"]
    for body in ({"prompt": ""}, chat("Hi", prompt="Ho"), chat("Hi", prompt=None)):
        assert same(pair, "/tokenize", body)
    assert same(pair, "/tokenize", {"prompt": 'The "messages"', "cache_salt": []})
    for body in ({"a": 1}, {"prompt": ["a"]}, {"prompt": "a", "model": "other"}, b"{"):
        assert not same(pair, "/tokenize", body)
    for body in ({"tokens": [-1]}, {"tokens": "a"}, {"tokens": [1], "model": "other"}):
        assert not same(pair, "/detokenize", body)


@on(*ENCODERS)
def test_tokenize_resumes_conversations(pair):
    # On Mistral's tokenizer, that route of vLLM's refuses most earlier calls of tools.
    source = Conversations(4, reasoning=False, calls=False) if pair.name == "mistral" else None
    bodies = list((source or conversations(pair, 4)).chats(14))
    assert all(same(pair, "/tokenize", body, ["history", "template"]) for body in bodies)
    thought = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    for body in (
        chat("Hi", thought, "And?", return_token_strs=True),
        chat("Hi", calls("{}", content=None), result(0), tools=[tool(prompt="a")]),
        chat("Hi", thought, add_generation_prompt=False, continue_final_message=True),
        chat("Hi", add_special_tokens=True, chat_template_kwargs={"enable_thinking": True}),
        chat("Hi", add_generation_prompt=True, continue_final_message=True),
        chat({"role": "user", "content": 5}),
        chat(),
        chat("Hi", kv_transfer_params={"prompt_token_ids": [5, 6, 7]}),
        {"prompt": "a", "continue_final_message": True, "add_generation_prompt": True},
    ):
        same(pair, "/tokenize", body)


@on("qwen2.5", "mistral", "gpt-oss")
def test_tokenize_past_the_context(pair):
    context = pair.client.model_info().max_model_len
    for body in ({"prompt": " 7" * (context // 2 + 9)}, chat(" 7" * (context // 2 + 9))):
        assert same(pair, "/tokenize", body)["count"] > context
    for body in ({"prompt": prose() * 4}, chat(prose() * 4)):
        assert bool(same(pair, "/tokenize", body)) != at_least(0, 35)  # --max-tokenize-tokens


@on("qwen2.5-vl", "no-fast-paths")
def test_tokenize_expands_images(pair):
    body = look(picture((300, 200)), picture(kind="png"))
    assert same(pair, "/tokenize", body, ["history", "image_layout"])["count"] > 70
    if pair.name == "qwen2.5-vl":  # The limit is on the text alone.
        body = look(*[picture((3584, 3584), "L", "png")] * 2, picture())
        body["messages"].append(user(" 7" * 50_000))
        assert same(pair, "/tokenize", body, ["image_layout"])["count"] > 131072


@on("no-fast-paths")
def test_the_stock_tokenizer_takes_all_that_is_within_the_limit(pair):
    assert same(pair, "/tokenize", {"prompt": " information" * 100_000})["count"] == 100_000


@on(*ENCODERS, "no-fast-paths")
def test_count_tokens(pair):
    """The stock render server lacks this route. The gateway's tests hold it to `vllm serve`."""
    bodies = [chat("Hi", system="Be brief.", max_tokens=9)]
    if pair.name != "no-fast-paths":
        bodies.append(as_anthropic(agent(max_tokens=9), reminders=False))
    for body in bodies:
        body["model"] = pair.served_name
        count = len(pair.stock.post(ROUTES["messages"], body)[1]["token_ids"])
        del body["max_tokens"]
        before = pair.sidecar.path_counts()
        status, reply = pair.sidecar.post(COUNT, body)
        assert (status, reply["input_tokens"]) == (200, count)
        assert (pair.sidecar.path_counts() - before)["history"] == ("history" in pair.paths_on)
    status, reply = pair.sidecar.post(COUNT, chat("Hi", model="other"))
    assert (status, reply["type"], reply["error"]["type"]) == (404, "error", "not_found_error")


def generated(ids, finish_reason="stop"):
    choice = {"index": 0, "token_ids": ids, "finish_reason": finish_reason}
    return {"request_id": "a", "choices": [choice]}


@on("qwen3", "smollm2")
def test_derender_whole_and_streamed(pair):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
    ids = pair.client.tokenize(f"<think>Hm, 漢字.</think>So.{call}", add_special_tokens=False)
    asked = chat("Hi", chat_template_kwargs={"enable_thinking": True})
    asked |= {"tools": [tool()]} if pair.name == "qwen3" else {}
    prompt = {"model": pair.served_name, "prompt_token_ids": pair.client.chat(asked).token_ids[:]}
    for_chat = prompt | {"chat_request": asked}
    for_completion = {"model": pair.served_name}

    path = "/v1/chat/completions/derender"
    message = same(pair, path, for_chat | {"generate_response": generated(ids)})
    message = message["choices"][0]["message"]
    assert message["tool_calls"] if pair.name == "qwen3" else "Tromsø" in message["content"]
    assert not same(pair, path, for_chat | {"generate_response": {"choices": 5}})
    assert not same(pair, path, for_chat | {"generate_response": generated(ids), "model": "other"})
    whole = for_completion | {"generate_responses": [generated(ids), generated(ids[:3], "length")]}
    assert len(same(pair, "/v1/completions/derender", whole)["choices"]) == 2

    for route, body in ((path, for_chat), ("/v1/completions/derender", for_completion)):
        state = None
        for at in range(0, len(ids), 3):
            chunk = generated(ids[at : at + 3], None if at + 3 < len(ids) else "stop")
            step = body | {"stream": True, "generate_chunk": chunk, "stream_state": state}
            state = same(pair, route, step)["stream_state"]


@on("qwen3", "smollm2")
def test_version_ping_and_tokenizer_info(pair):
    assert same(pair, "/version", None)["version"]
    assert [http_call(pair.sidecar.port, "/ping", body)[0] for body in (None, b"")] == [200, 200]
    if pair.name == "qwen3":
        assert same(pair, "/tokenizer_info", None)["tokenizer_class"]
    else:
        status, reply = pair.sidecar.post("/tokenizer_info", None)
        assert status == pair.stock.post("/tokenizer_info", None)[0] == 404
        assert "--enable-tokenizer-info-endpoint" in reply["error"]["message"]
    with pytest.raises(CallError, match=r"UNIMPLEMENTED.*/tokenize"):
        pair.client.call_route("/metrics")


@on("qwen2.5", "gpt-oss", "qwen2.5-vl", "no-fast-paths")
def test_openais_count_is_that_of_stocks_render(pair):
    count = openai_client(pair.sidecar).responses.input_tokens.count
    function = tool()["function"] | {"type": "function"}
    bodies = [
        {"input": TEXT},
        {"input": [user("Hi")], "instructions": "Be brief.", "tools": [function]},
    ]
    if "image" in pair.client.model_info().modalities:
        part = {
            "type": "input_image",
            "detail": "auto",
            "image_url": image(picture())["image_url"]["url"],
        }
        bodies.append({"input": [user([part])]})
    for body in bodies:
        expected = len(pair.stock.post(ROUTES["responses"], body)[1]["token_ids"])
        assert count(**body).to_dict() == {
            "object": "response.input_tokens",
            "input_tokens": expected,
        }
    context = pair.client.model_info().max_model_len
    assert count(input="a " * context).input_tokens > context
    assert count(input="a " * context, truncation="auto").input_tokens <= context
    for field in ("conversation", "previous_response_id"):
        with pytest.raises(openai.BadRequestError, match=field):
            count(input="Hi", **{field: "a"})
