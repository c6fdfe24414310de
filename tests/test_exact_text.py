"""Chats and completions with no media, against stock vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenside.client import CallError
from tokenside.core.samples import TEXT

from .support.bodies import calls, chat, prose, result, text, tool, user
from .support.pair import ROUTES
from .support.setups import TEXT_MODELS, on

everywhere = on(*TEXT_MODELS)
with_parser = on("qwen2.5", "qwen3", "qwen2.5-vl", "llama3.1", "mistral")
with_fastokens = on(*(name for name in TEXT_MODELS if name != "mistral"))


@on(*TEXT_MODELS, "awkward", "no-fast-paths")
def test_plain_requests_cold_and_warm(pair):
    system = {"role": "system", "content": "Be brief."}
    answer = {"role": "assistant", "content": "Hello."}
    for _ in range(2):
        pair.renders(chat(TEXT))
        pair.renders(chat(system, "Hi", answer, user(TEXT) | {"name": "ada"}))
        pair.renders({"prompt": TEXT})
        continued = chat("Hi", answer, add_generation_prompt=False, continue_final_message=True)
        pair.renders(continued, aside={} if pair.name == "mistral" else {"template": "request"})
        pair.renders(chat("Hi", add_generation_prompt=False))
        late_system = chat({"role": "developer", "content": "Rules."}, "Hi", system, "More")
        pair.renders_if(pair.name != "awkward", late_system)


@with_fastokens
def test_text_takes_every_text_fast_path(pair):
    for body in (chat(TEXT), {"prompt": TEXT}):
        used, reasons = pair.paths(body)
        assert {"inline", "tokenizer", "reply"} <= used
        assert ("template" in used) == ("messages" in body)
        assert not reasons


@on("mistral")
def test_a_tokenizer_that_fastokens_lacks_is_reported(pair):
    paths = {path.name: path for path in pair.client.model_info().fast_paths}
    assert not paths["tokenizer"].enabled
    assert "MistralTokenizer" in paths["tokenizer"].reason
    assert {"inline", "reply"} <= pair.paths(chat("Hi"))[0]


@on("no-fast-paths")
def test_fast_paths_can_be_switched_off(pair):
    assert {path.reason for path in pair.client.model_info().fast_paths} == {"--no-fast-paths"}
    assert pair.paths(chat("Hi")) == (set(), set())


@on("smollm2")
def test_the_tokenizer_steps_aside_for_a_byte_with_no_token(pair):
    pair.renders(chat("end\x04of text"), aside={"tokenizer": "text"})


@with_parser
def test_key_order_of_a_schema_is_kept(pair):
    a, b = ("a", {"type": "string"}), ("b", {"type": "integer"})
    ids = [
        pair.renders(chat("Hi", tools=[tool(parameters={"properties": dict(order)})]))["token_ids"]
        for order in ((a, b), (b, a), (a, b))
    ]
    assert ids[0] == ids[2]
    assert ids[0] != ids[1] or pair.name == "qwen2.5-vl"  # Its template leaves tools out.


@with_parser
def test_numbers_keep_their_form(pair):
    numbers = [12, 3.0, 2**60 + 1, 2**70 + 1, -0.0, 1e-7, 1e22]
    schema = {"type": "object", "properties": {"n": {"enum": numbers}}}
    reply = pair.renders(chat("Hi", tools=[tool(parameters=schema)], seed=2**60 + 1))
    assert reply["sampling_params"]["seed"] == 2**60 + 1


@with_parser
def test_two_calls_and_their_replies(pair):
    replies = [result(0, name="weather"), result(1, '{"rain": true}', name="weather")]
    body = chat("Hi", calls('{"city": "Oslo"}', '{"city": "Rome"}'), *replies, tools=[tool()])
    pair.renders_if(pair.name != "llama3.1", body)  # Its template refuses two at once.


@with_parser
@pytest.mark.parametrize(
    "arguments", ['{"city": "Besançon 漢"}', '{"city": "\\u00e9"}', "", "{}", '{"city": "Os', "[1]"]
)
def test_past_arguments(pair, arguments):
    for _ in range(2):
        pair.renders(chat("Hi", calls(arguments), result(0), tools=[tool()]))


@with_parser
def test_optional_fields_of_a_tool(pair):
    bare = {"type": "function", "function": {"name": "weather"}}
    for one in (
        bare,
        tool(description=None),
        tool(description=""),
        tool(strict=True),
        tool(strict=False),
    ):
        pair.renders(chat("Hi", tools=[one]))


@everywhere
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_reasoning(pair, field):
    thought = {"role": "assistant", "content": "Four.", field: "Two and two."}
    pair.renders_if(pair.name != "mistral", chat("Sum?", thought, "Sure?"))
    open_turn = chat("Sum?", thought, add_generation_prompt=False)
    pair.renders_if(pair.name != "mistral", open_turn)
    if pair.name == "qwen3":
        assert "Two and two." in pair.client.chat(open_turn, return_text=True).text


@on(*TEXT_MODELS, "awkward", "qwen2-vl")
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_shapes_of_content(pair, role):
    shapes = [None, "", [], [text("One")], [text("One"), text("Two")], [text("")], ["bare"]]
    before = ["Hi"] if role == "assistant" else []
    after = [] if role == "user" else ["Go on"]
    turns = [{"role": role}, *({"role": role, "content": shape} for shape in shapes)]
    replies = [pair.same(chat(*before, turn, *after), typed=False) for turn in turns]
    assert replies[4]  # One part of text. Templates differ in which of the others they refuse.
    assert sum(map(bool, replies)) >= 2


@on("llama3.1", "mistral", "smollm2")
def test_special_tokens_on_off_on(pair):
    prompt = pair.client.chat(chat("Hello"), return_text=True).text
    for special in (True, False, True):
        pair.renders(chat("Hello", add_special_tokens=special))
        pair.renders({"prompt": prompt, "add_special_tokens": special})
        pair.renders({"prompt": "Hello", "add_special_tokens": special})


@on("mistral")
def test_mistral_control_tokens_are_not_spelled_out(pair):
    ids = pair.renders(chat("Hi", calls('{"city": "Oslo"}'), result(0), tools=[tool()]))[
        "token_ids"
    ]
    assert {5, 6, 7, 8, 9} <= set(ids)  # The brackets of tools, results and calls.


@on("qwen3")
def test_default_template_options_and_their_override(pair):
    default = pair.renders(chat("Hi"))
    thinking = pair.renders(chat("Hi", chat_template_kwargs={"enable_thinking": True}))
    assert len(default["token_ids"]) > len(thinking["token_ids"])
    assert default["reasoning_ended"] != thinking["reasoning_ended"]
    assert pair.renders(chat("Hi")) == default
    pair.renders(chat("Hi", reasoning_effort="high", include_reasoning=False))


NAMED = {"type": "function", "function": {"name": "weather"}}


@everywhere
@pytest.mark.parametrize("choice", ["none", "auto", "required", NAMED], ids=str)
def test_tool_choice(pair, choice):
    body = chat("Hi", tools=[tool(), tool("time", strict=True)], tool_choice=choice)
    has_parser = pair.name not in ("smollm2", "smolvlm")
    pair.renders_if(has_parser or choice == "none", body)
    if not has_parser and choice != "none":
        with pytest.raises(CallError, match="--tool-call-parser"):
            pair.client.chat(body)


@on("qwen2.5")
def test_model_names(pair):
    ids = pair.renders(chat("Hi", model="main"))["token_ids"]
    assert pair.renders(chat("Hi", model="alias"))["token_ids"] == ids
    adapted = pair.client.chat(chat("Hi", model="sql"))
    assert (adapted.token_ids, adapted.model) == (ids, "sql")
    pair.refuses(chat("Hi", model="other"))
    pair.refuses({"prompt": "Hi", "model": "other"})
    assert pair.client.chat(chat("Hi", model="other"), model="alias").model == "alias"


@everywhere
def test_several_prompts_token_ids_and_a_salt(pair):
    replies = pair.renders({"prompt": ["One", "Two two", TEXT], "cache_salt": "tenant"})
    assert [reply["cache_salt"] for reply in replies] == ["tenant"] * 3
    assert pair.renders({"prompt": [1001, 1002]})[0]["token_ids"] == [1001, 1002]
    assert len(pair.renders({"prompt": [[1001, 1002], [1003]], "truncate_prompt_tokens": 1})) == 2
    assert pair.renders(chat("Hi", cache_salt="tenant"))["cache_salt"] == "tenant"


@on("awkward")
def test_special_tokens_that_overlap_or_strip(pair):
    marks = ["<|a|>", "<|a|><|b|>", "<|b|>", "<|left|>", "<|right|>", "<|only_in_config|>"]
    prompts = [
        f"x{gap}{a}{gap}{b}{gap}y" for a in marks for b in marks for gap in ("", " ", "  \n")
    ]
    for order in (prompts, prompts[::-1]):
        pair.renders({"prompt": order})
    assert "tokenizer" in pair.paths({"prompt": prompts})[0]
    assert len(pair.client.tokenize("<|only_in_config|>", add_special_tokens=False)) == 1


@on("awkward", "qwen2.5", "llama3.1", "mistral")  # The first runs on one CPU.
def test_300_kb_of_text(pair):
    assert len(pair.renders(chat(prose()[:300_000]))["token_ids"]) > 50_000
    pair.renders({"prompt": "naïveté" * 20_000 + " " * 5000 + "漢字" * 10_000})


@everywhere
def test_truncation(pair):
    long = prose()[:900]
    for limit in (0, 1, 20, -1, 8000):
        for fields in (
            {},
            {"truncation_side": "left"},
            {"truncation_side": "right"},
            {"echo": True},
        ):
            fields["truncate_prompt_tokens"] = limit
            aside = {"tokenizer": "echo"} if "echo" in fields else {}
            pair.renders_if(limit != 0, chat(long, **fields), aside=aside)
            if pair.name == "llama3.1" and limit == 1 and len(fields) == 1:
                aside = {"tokenizer": "truncation"}  # Its BOS leaves no room for text.
            pair.renders_if(limit != 0, {"prompt": long, **fields}, aside=aside)


@on("qwen2.5", "llama3.1")
def test_concurrent_requests_keep_their_own_truncation(pair):
    bodies = [{"prompt": prose()[:3000], "truncate_prompt_tokens": 5 + n} for n in range(40)]
    expected = [pair.stock.post("/v1/completions/render", body)[1][0] for body in bodies]
    with ThreadPoolExecutor(16) as threads:
        ours = list(threads.map(pair.client.completion, bodies))
    assert [one.token_ids for (one,) in ours] == [one["token_ids"] for one in expected]


@on("smollm2", "no-fast-paths")
def test_the_edge_of_the_context(pair):
    for count in (8191, 8192, 8193, 20_000):
        body = {"prompt": " a" * count, "max_tokens": 1, "add_special_tokens": False}
        pair.renders_if(count < 8192, body)
        pair.renders(body | {"truncate_prompt_tokens": -1})


@on("qwen2.5")
def test_requests_are_not_trusted_by_default(pair):
    for fields, flag in (
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"mm_processor_kwargs": {"a": 1}}, "--trust-request-mm-kwargs"),
    ):
        pair.refuses(chat("Hi", **fields))
        with pytest.raises(CallError, match=flag):
            pair.client.chat(chat("Hi", **fields))


@on("qwen2.5")
def test_json_as_python_reads_it(pair):
    plain = json.dumps(chat("é", tools=[tool(parameters={"maximum": 1})]), ensure_ascii=False)
    for body in (
        b"\xef\xbb\xbf" + plain.encode(),
        plain.replace('": 1}', '": 1, "a": 2, "maximum": 1E2}').encode(),
        plain.replace('": 1}', '": -0}').encode(),
        plain.replace('": 1}', '": Infinity}').encode(),
        plain.replace('": 1}', '": 1e999}').encode(),
        b'{"messages": [{"role": "user", "content": "old"}], ' + plain[1:].encode(),
    ):
        pair.renders(body, typed=False, may_step_aside=["history", "reply"])
    for body in (b'{"messages": ', b'["messages"]', b'{"messages": []}', b'{"messages": null}'):
        pair.refuses(body)


@on("qwen2.5")
def test_a_value_that_a_repeated_key_replaces_must_be_valid_too(pair):
    rest = json.dumps(chat("Hi", user="a"))[1:].encode()
    openings = b'{"messages": [%s], ', b'{"user": {"a": %s}, ', b'{"more": {"a": %s, "a": 1}, '
    for opening in openings:
        pair.renders(opening % b'"a"' + rest, typed=False)
        for value in (b'"\xff"', b"1" * 5000):
            for server in (pair.stock, pair.sidecar):
                assert server.post(ROUTES["chat"], opening % value + rest)[0] == 400
