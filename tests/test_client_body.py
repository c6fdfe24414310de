"""What the gateway does to a client's bytes, held against Python's own parser, which vLLM uses."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenside.core.errors import RequestError
from tokenside.gateway.forwarding.client_body import ClientBody
from tokenside.gateway.forwarding.json_object import JsonObject
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .support.examples import examples

PROMPT = RenderedPrompt(token_ids=[7, 8])
spaces = st.sampled_from(["", "", " ", "\r\n\t"])
keys = st.sampled_from(
    ["kv_transfer_params", r"kv_transfer\u005Fparams", "prompt_token_ids", "a", r"\"}", "é"]
)
scalars = st.sampled_from(["1.0e0", "NaN", "null", "[5, 6]", r'"\ud83d\\"', '"},{"', "2" * 30])


def objects(values):
    member = st.builds('{}"{}"{}:{}{}{}'.format, spaces, keys, spaces, spaces, values, spaces)
    return st.builds(lambda some, end: f"{{{','.join(some)}{end}}}", st.lists(member), spaces)


bodies = st.builds("{}{}{}".format, spaces, objects(scalars | objects(scalars)), spaces)


def pairs(text):
    """With every member, in order, and each number as it is spelled."""
    return json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_constant=str)


@settings(max_examples=examples(300))
@given(bodies, st.integers(0, 60), st.sampled_from(["", *'",:{}] \\\x0c']), st.integers(0, 1))
def test_it_reads_just_the_objects_that_python_reads(body, at, inserted, removed):
    text = body[:at] + inserted + body[at + removed :]
    try:
        is_an_object = type(json.loads(text)) is dict
    except ValueError:
        is_an_object = False
    if is_an_object:
        assert str(JsonObject(text)) == text
    else:
        with pytest.raises(ValueError):
            JsonObject(text)
    assert str(JsonObject(body)) == body


@settings(max_examples=examples(300))
@given(bodies, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
def test_the_clients_ids_go_and_nothing_else(text, encoding):
    def without_ids(key, value):
        if key == "kv_transfer_params" and type(value) is tuple:
            return key, tuple(pair for pair in value if pair[0] != "prompt_token_ids")
        return key, value

    sent = text.encode(encoding)
    left, expected = ClientBody(sent).without_ids, tuple(without_ids(*one) for one in pairs(text))
    assert pairs(left.decode(encoding)) == expected
    assert left is sent or expected != pairs(text)


@pytest.mark.parametrize(
    ("api", "sent", "expected"),
    [
        ("chat", '{"a":1 }', '{"a":1,"kv_transfer_params":{"prompt_token_ids":[7,8]} }'),
        (
            "chat",
            '{"kv_transfer_params": null}',
            '{"kv_transfer_params": {"prompt_token_ids":[7,8]}}',
        ),
        (
            "messages",
            '{"kv_transfer_params": {"prompt_token_ids": [1], "b": 2.50}, "a": 1}',
            '{"kv_transfer_params": { "b": 2.50,"prompt_token_ids":[7,8]}, "a": 1}',
        ),
        ("completion", '{"prompt": "a" , "n": 1}', '{"prompt": [7,8] , "n": 1}'),
        ("completion", '{"prompt": ["a"]}', '{"prompt": [[7,8]]}'),
    ],
)
def test_where_the_ids_go(api, sent, expected):
    assert ClientBody(sent.encode()).with_ids(api, [PROMPT]).decode() == expected


@pytest.mark.parametrize(
    "filler",
    [
        '"a":' + "[" * 5000 + "]" * 5000,
        '"a":[' + "0," * 2_000_000 + "0]",
        '"a":0,' * 10_000 + '"a":0',
    ],
    ids=["deep", "long", "wide"],
)
def test_a_body_that_is_too_much_to_read_passes_only_if_it_names_no_ids(filler):
    sent = f"{{{filler}}}".encode()
    assert ClientBody(sent).without_ids is sent
    with pytest.raises(RequestError, match="prompt_token_ids"):
        ClientBody(sent[:-1] + rb',"kv_transfer_params":{"prompt\u005Ftoken_ids":[1]}}')


@pytest.mark.parametrize("wrong", [b'"a":1} {"b":2', b'"a":' + b"1" * 5000], ids=["two", "digits"])
def test_a_body_that_only_another_parser_reads_is_refused_if_it_names_ids(wrong):
    with pytest.raises(RequestError, match="not a JSON object"):
        ClientBody(b'{"kv_transfer_params":{"prompt_token_ids":[1]},%s}' % wrong)


def test_a_body_with_a_byte_that_is_not_utf8_loses_its_ids_too():
    sent = b'{"a":"\xff","kv_transfer_params":{"prompt_token_ids":[1]}}'
    assert ClientBody(sent).without_ids == b'{"a":"\xff","kv_transfer_params":{}}'


def test_a_body_that_names_no_ids_is_not_parsed_on_its_way_to_the_sidecar():
    sent = '{"a":"%s😀"}'.encode() % (b"a" * 20_000_000)
    tracemalloc.start()
    body, (_, peak) = ClientBody(sent), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (body.without_ids is sent, peak < 1_000_000) == (True, True)
