"""Anthropic Messages and Responses bodies against stock vLLM, and batches."""

import json
import random

import pytest

from tokenside.client import CallError
from tokenside.providers.upstream.version import at_least
from tokenside.v1.render_pb2 import BatchItem

from .support.bodies import chat, image, look, picture
from .support.media_host import MediaHost
from .support.pair import ROUTES
from .support.setups import on

SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"maximum": 3.0}}}
USE = {"type": "tool_use", "id": "call00001", "name": "weather", "input": {"b": "Tromsø"}}
RESULT = {"type": "tool_result", "tool_use_id": "call00001", "content": "Snow"}
CALL = {
    "type": "function_call",
    "call_id": "call00001",
    "name": "weather",
    "arguments": '{"b": "é"}',
}
OUTPUT = {"type": "function_call_output", "call_id": "call00001", "output": "Snow"}


def named(pair):
    return {"model": pair.client.model_info().served_names[0]}


@on("qwen2.5", "qwen3", "mistral", "qwen2.5-vl")
def test_anthropic_messages(pair):
    base = named(pair) | {"max_tokens": 9}
    tools = [{"name": "weather", "description": "Looks it up", "input_schema": SCHEMA}]
    turns = chat("Weather?", {"role": "assistant", "content": [USE]}, [RESULT])
    for body in (
        chat(
            "Hi", system="Be brief.", temperature=0.2, stop_sequences=["END"], cache_salt="tenant"
        ),
        turns | {"tools": tools},
        chat("Hi", tools=tools, tool_choice={"type": "tool", "name": "weather"}),
    ):
        pair.renders(base | body, api="messages")
    no_thinking = base | chat("Hi", thinking={"type": "disabled"})
    pair.renders_if(pair.name != "mistral" or not at_least(0, 34), no_thinking, api="messages")
    for body in (chat("Hi"), base | chat("Hi", model="other"), base | {"messages": [5]}):
        pair.refuses(body, api="messages")


@on("qwen2.5", "qwen3.6", "glm5")
def test_anthropic_blocks_at_the_edge_of_the_plain_ones(pair):
    def said(words):
        return {"type": "text", "text": words}

    header = "x-anthropic-billing-header: a"
    odd_values = (
        None,
        "",
        1,
        "true",
        header,
        [],
        {},
        [said("a")],
        [said("a"), said("b")],
        [said("")],
    )
    blocks = [USE, RESULT, said("Hi"), said(""), said(header), "Hi"]
    for plain, more in ((USE, ()), (RESULT, ("is_error",)), (said("Hi"), ("id", "citations"))):
        blocks += [plain | {key: value} for key in (*plain, *more) for value in odd_values]
        blocks += [{key: plain[key] for key in plain.keys() - {gone}} for gone in plain]
    chance, base = random.Random(5), named(pair) | {"max_tokens": 9}
    for block in blocks if pair.name == "qwen2.5" else chance.sample(blocks, 20):
        content = [block, *chance.choice([[], [], [USE], [RESULT], [said("More")]])]
        role = "assistant" if USE["id"] in str(block) and "tool_use_id" not in block else "user"
        body = base | chat("So?", {"role": role, "content": content}, "And?")
        if "text" in block and chance.random() < 0.5:
            body["system"] = [said("Be brief."), block]
        accepted = pair.stock.post(ROUTES["messages"], body)[0] == 200
        if accepted and "'type': 'tool_use'" in str(block) and not block.get("id"):
            continue  # vLLM makes an ID of the time.
        pair.renders_if(accepted, body, api="messages")


@on("qwen2.5", "qwen3", "mistral", "qwen2.5-vl")
def test_responses(pair):
    base = named(pair) | {"request_id": "fixed"}
    tools = [{"type": "function", "name": "weather", "description": "Looks", "parameters": SCHEMA}]
    for body in (
        {
            "input": "Hi",
            "instructions": "Be brief.",
            "max_output_tokens": 9,
            "cache_salt": "tenant",
        },
        {"input": [{"role": "user", "content": "Weather?"}, CALL, OUTPUT], "tools": tools},
    ):
        pair.renders(base | body, api="responses")
    for body in ({}, {"input": "Hi", "previous_response_id": "earlier"}, {"input": 5}):
        pair.refuses(base | body, api="responses")


@on("qwen2.5", "qwen3.6", "mistral")
def test_responses_items_at_the_edge_of_the_plain_ones(pair):
    def variants(plain, *more):
        odd_values = None, "", 1, "completed", "incomplete", "\ud83d", [], [{}]
        yield from (plain | {key: value} for key in (*plain, *more) for value in odd_values)
        yield from ({key: plain[key] for key in plain if key != gone} for gone in plain)

    text = {"type": "output_text", "text": "Looking."}
    said = {"type": "message", "role": "assistant", "content": [text]}
    words = {"type": "input_text", "text": "And now?"}
    asked = {"type": "message", "role": "user", "content": "And now?"}
    items = [
        *variants(asked, "id", "status", "phase"),
        *(asked | {"content": [words, part]} for part in variants(words, "annotations")),
        *(
            asked | {"role": role, "content": content}
            for role in ("system", "developer")
            for content in ("Be brief.", [words])
        ),
        *variants(said, "id", "status", "phase"),
        *(said | {"content": [part]} for part in variants(text, "annotations", "logprobs")),
        *variants(CALL, "id", "status", "namespace"),
        *variants(OUTPUT, "id", "status"),
    ]
    chance, question = random.Random(5), {"role": "user", "content": "Weather?"}
    thought = {"type": "reasoning", "id": "a", "summary": [{"type": "summary_text", "text": "Hm."}]}
    neighbours = [[], [said], [CALL], [CALL, OUTPUT], [said, question], [thought]]
    for item in items if pair.name == "qwen2.5" else chance.sample(items, 20):
        given = [question, *chance.choice(neighbours), item, *chance.choice(neighbours)]
        body = named(pair) | {"request_id": "fixed", "input": given}
        accepted = pair.stock.post(ROUTES["responses"], body)[0] == 200
        continues = given[-1].get("status") == "incomplete"
        aside = ["history", "reply", "template"] * continues
        pair.renders_if(accepted, body, api="responses", may_step_aside=aside)


@on("qwen2.5-vl", "pixtral")
def test_images_in_both(pair):
    file = picture((200, 60))
    inline = image(file)["image_url"]["url"]
    base = named(pair) | {"mm_payload": "none"}
    with MediaHost() as host:
        for url, source in (
            (inline, {"type": "base64", "media_type": "image/jpeg", "data": inline.split(",")[1]}),
            (host.url(file), {"type": "url", "url": host.url(file)}),
        ):
            body = base | chat([{"type": "image", "source": source}], max_tokens=9)
            aside = {} if url is inline else {"history": "download"}
            assert pair.renders(body, api="messages", aside=aside)["features"]
            part = {"type": "input_image", "image_url": url, "detail": "auto"}
            body = base | {"input": [{"role": "user", "content": [part]}], "request_id": "fixed"}
            reply = pair.renders_if(pair.name != "pixtral", body, api="responses", aside=aside)
            assert reply is None or reply["features"]


@on("qwen2.5-vl")
def test_a_batch_has_a_result_or_an_error_for_each_item(pair):
    client = pair.client
    anthropic = named(pair) | chat("Hi", max_tokens=9)
    results = client.batch(
        [
            chat("One"),
            chat("Two", model="other"),
            look(picture()),
            b"{",
            BatchItem(completion={"completion": {"texts": ["a", "b"]}}),
            BatchItem(messages={"anthropic_json": json.dumps(anthropic).encode()}),
            BatchItem(),
            chat("One"),
        ]
    )
    one, none = [client.chat(chat("One"))], []
    assert [result.prompts[:] for result in results] == [
        *(one, none, [client.chat(look(picture()))], none),
        *(client.completion({"prompt": ["a", "b"]}), [client.messages(anthropic)], none, one),
    ]
    assert [result.error.code for result in results] == [0, 5, 0, 3, 0, 0, 3, 0]
    assert (results[1].error.reason, results[1].error.field) == ("MODEL_NOT_FOUND", "model")
    assert client.batch([]) == []


@on("qwen2.5")
def test_the_refusal_of_an_unknown_block_or_item_names_its_place_and_its_type(pair):
    blocks = [{"type": "text", "text": "Read it."}, {"type": "hologram", "source": {}}]
    anthropic = {"model": "main", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    for api, body, place in (
        ("messages", anthropic | {"messages": [{"role": "user", "content": blocks}]}, "content.1"),
        ("messages", anthropic | {"system": blocks}, "system.1"),
        ("responses", {"input": [{"type": "hologram"}]}, "input.0"),
    ):
        pair.refuses(body, api=api)
        with pytest.raises(CallError, match=f"{place}.type: vLLM does not take 'hologram'"):
            getattr(pair.client, api)(body)
