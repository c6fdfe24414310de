"""The service's surface: information, options, errors, health and reflection."""

import asyncio
import json
import time
from importlib.metadata import version

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tokenside.client import AsyncRenderClient, CallError
from tokenside.core.fast_paths import LAYOUT_PATHS
from tokenside.v1 import render_pb2
from tokenside.v1.request_pb2 import Chat, Completion, ContentPart, Media, Message, Tool

from .support.bodies import chat, look, picture, text
from .support.processes import http_call, wait_for
from .support.setups import on

HI = Message(role="user", content="Hi")


def parts(*content):
    return Chat(messages=[Message(role="user", parts=content)])


@on("qwen2.5")
def test_model_info(pair):
    info = pair.client.model_info()
    assert info.served_names == ["main", "alias"]
    assert [(lora.name, lora.path) for lora in info.loras] == [("sql", "/adapters/sql")]
    assert (info.max_model_len, info.modalities, info.vllm_version) == (
        131072,
        ["text"],
        version("vllm"),
    )
    assert [path.name for path in info.fast_paths if not path.enabled] == [*LAYOUT_PATHS.values()]
    assert pair.client.chat(chat("Hi")).fingerprint == info.fingerprint
    assert (info.fingerprint.dtype, info.fingerprint.hash_model) == ("bfloat16", "")


@on("qwen2.5-vl")
def test_a_vision_models_info(pair):
    info = pair.client.model_info()
    assert info.modalities == ["text", "image", "video"]
    assert len(info.fingerprint.ListFields()) == 5


@on("qwen2.5")
def test_the_model_list_is_vllms_with_the_adapters_added(pair):
    def cards(server):
        listed = server.post("/v1/models", None)[1]["data"]
        for card in listed:
            del card["created"], card["permission"][0]["id"], card["permission"][0]["created"]
        return listed

    *base, adapter = cards(pair.sidecar)
    assert base == cards(pair.stock)
    assert (adapter["id"], adapter["root"], adapter["parent"]) == ("sql", "/adapters/sql", "main")


@on("qwen2.5-vl")
def test_only_what_was_asked_for_is_returned(pair):
    body = look(picture(), mm_payload="tensors")
    plain = pair.client.chat(body)
    assert {field.name for field, _ in plain.ListFields()} == {
        "token_count",
        "token_ids",
        "features",
        "fingerprint",
    }
    assert not plain.features[0].tensors + plain.features[0].metadata + plain.features[0].source
    shown = pair.client.chat(body, return_text=True).text
    assert shown.count("<|image_pad|>") == plain.features[0].length
    assert pair.client.tokenize(shown) == plain.token_ids


@on("qwen2.5-vl")
def test_the_older_name_of_mm_payload(pair):
    body = look(picture())
    del body["mm_payload"]
    for fields in ({}, {"return_mm_kwargs": False}, {"return_mm_kwargs": True}):
        _, reply = pair.sidecar.post("/v1/chat/completions/render", body | fields)
        _, expected = pair.stock.post("/v1/chat/completions/render", body | fields)
        assert bool(reply["features"]["kwargs_data"]) == bool(expected["features"]["kwargs_data"])


@on("qwen2.5-vl")
@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (Chat(messages=[Message(role="user", content="", parts=[{"text": "b"}])]), "messages[0]"),
        (Chat(messages=[HI, Message(content="Hi")]), "messages[1].role"),
        (parts(ContentPart(media=Media(uuid="a"))), "messages[0].parts[0].media"),
        (parts(ContentPart(media=Media(data=b""))), "messages[0].parts[0].media"),
        (
            parts({"media": Media(modality="smell", data=b"a")}),
            "messages[0].parts[0].media.modality",
        ),
        (parts(ContentPart()), "messages[0].parts[0]"),
        (
            Chat(messages=[HI], tools=[Tool(name="a", parameters_json="{")]),
            "tools[0].parameters_json",
        ),
        (Chat(messages=[HI], chat_template_kwargs_json="[]"), "chat_template_kwargs_json"),
        (Chat(messages=[HI], cache_salt="a", extra_json='{"cache_salt": "b"}'), "extra_json"),
        (Chat(messages=[HI], tool_choice={"mode": "always"}), "tool_choice"),
        (Chat(messages=[HI], truncation_side=7), "truncation_side"),
        (Completion(), "completion"),
        (Completion(texts=["a"], token_lists=[{"token_ids": [1]}]), "completion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_typed_request_names_its_field(pair, request_, field):
    call = pair.client.chat if isinstance(request_, Chat) else pair.client.completion
    with pytest.raises(CallError) as caught:
        call(request_)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert (caught.value.reason, caught.value.field) == ("INVALID_REQUEST", field)
    assert pair.client.chat(Chat(messages=[HI])).token_ids


@on("qwen2.5")
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (chat("Hi", temperature="hot"), "temperature: Input should be a valid number"),
        (chat({"role": "user", "content": 5}), "messages.0.content"),
        (chat([{"type": "text"}]), "text: Field required"),
        (chat("Hi", tools=[{"function": {}}]), "tools.0.function.name"),
        ({}, "messages: Field required"),
        (b"", "not valid JSON"),
    ],
)
def test_a_bad_body_gets_a_short_message(pair, body, words):
    with pytest.raises(CallError) as caught:
        pair.client.chat(body)
    assert words in caught.value.message
    assert len(caught.value.message) < 200


@on("qwen2.5")
def test_messages_that_are_empty_or_not_protobuf(pair):
    call = pair.client.channel.unary_unary("/tokenside.v1.RenderService/RenderChat")
    unknown = render_pb2.RenderChatRequest(openai_json=b"{}", options={"media_payload": 99})
    for data in (b"", b"\xff\xff", b"\x0a\x03\x0a\x01\xff", unknown.SerializeToString()):
        with pytest.raises(grpc.RpcError) as caught:
            call(data, timeout=30)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@on("qwen2.5")
def test_an_error_never_echoes_a_huge_prompt(pair):
    huge = "漢\x1b\n" * 200_000
    for body in (
        chat("Hi", tools=[{"function": {"name": "a"}}], tool_choice=huge),
        chat([{"type": huge}]),
        chat("Hi", logit_bias={huge: "x"}),
        chat([text("a")], model=huge),
    ):
        with pytest.raises(CallError) as caught:
            pair.client.chat(body)
        assert caught.value.reason in ("INVALID_REQUEST", "MODEL_NOT_FOUND")
        assert caught.value.message.isprintable()
        assert len(http_call(pair.sidecar.port, "/v1/chat/completions/render", body)[1]) < 3000


@on("qwen2.5")
def test_http_errors_have_vllms_shape(pair):
    route, body = "/v1/chat/completions/render", json.dumps(chat("Hi")).encode()
    for path, data, headers, status in (
        (route, body, {"Content-Type": "text/plain"}, 400),
        (route, None, {}, 405),
        ("/v1/chat/completions", body, {}, 404),
    ):
        got, reply = pair.sidecar.post(path, data, headers)
        assert (got, reply["error"]["code"]) == (status, status)
        assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert (
        pair.sidecar.post(route, body, {"Content-Type": "application/json; charset=utf-8"})[0]
        == 200
    )


@on("qwen2.5")
def test_calls_of_unusual_shapes(pair):
    channel, path = pair.client.channel, "/tokenside.v1.RenderService/RenderChat"
    request = render_pb2.RenderChatRequest(chat=Chat(messages=[HI])).SerializeToString()
    expected = pair.client.chat(chat("Hi")).token_ids

    def late():
        time.sleep(0.1)
        yield request

    call = channel.stream_unary(path, None, render_pb2.RenderChatResponse.FromString)
    headers = [("trace-bin", b"\xff\x00"), ("twice", "a"), ("twice", "b")]
    for messages in (late(), iter([request, b"not read"])):
        assert call(messages, timeout=10, metadata=headers).prompt.token_ids == expected
    with pytest.raises(grpc.RpcError, match="The call has no message"):
        call(iter([]), timeout=10)
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        channel.unary_unary(f"{path}s")(request, timeout=10)
    for _ in range(200):
        channel.unary_unary(path).future(request).cancel()
    assert call(iter([request])).prompt.token_ids == expected  # With no deadline.
    wait_for(lambda: pair.sidecar.metrics()["tokenside_queue_bytes"] == 0)


@on("qwen2.5")
def test_health_and_reflection(pair):
    health = health_pb2_grpc.HealthStub(pair.client.channel)
    for service in ("", "tokenside.v1.RenderService"):
        reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=5)
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(pair.client.channel)
    assert "tokenside.v1.RenderService" in database.get_services()
    assert database.FindFileContainingSymbol("tokenside.v1.RenderedPrompt").name.endswith(
        "prompt.proto"
    )


@on("qwen2.5")
def test_the_async_client(pair):
    async def calls():
        async with AsyncRenderClient(pair.sidecar.address) as client:
            ids = await client.tokenize("Hi")
            with pytest.raises(CallError) as caught:
                await client.chat(chat("Hi", model="other"))
            assert caught.value.reason == "MODEL_NOT_FOUND"
            assert (await client.detokenize(ids)).text == "Hi"
            assert (await client.completion({"prompt": "Hi"}))[0].token_ids == ids
            assert await client.model_info() == pair.client.model_info()
            return await client.chat(chat("Hi"))

    assert asyncio.run(calls()) == pair.client.chat(chat("Hi"))
