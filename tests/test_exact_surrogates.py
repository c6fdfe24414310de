"""Half of a surrogate pair, as a client makes by cutting an emoji: rendered where vLLM renders."""

import pytest

from tokenside.client import CallError

from .support.bodies import calls, chat, image, picture, prose, result, tool
from .support.setups import on

HALF = "Cut \ud83d"
ANY_PATH = ("history", "reply", "template", "tokenizer")


@on("smollm2", "qwen3", "llama3.1", "gpt-oss", "mistral")
@pytest.mark.parametrize("opening", ["Hi", prose()[:5000]], ids=["short", "remembered"])
def test_where_no_prompt_or_reply_has_it_every_fast_path_stays(pair, opening):
    for fields in ({"user": HALF}, {"metadata": {"a": HALF}}):
        pair.renders(chat(opening, **fields), typed=None)
        pair.renders({"prompt": opening} | fields, typed=None)


@on("qwen3")
def test_in_reasoning_that_the_template_drops(pair):
    turns = [prose()[:5000], {"role": "assistant", "content": "Yes.", "reasoning": HALF}, "And?"]
    pair.renders(chat(*turns), typed=None)
    longer = chat(*turns, {"role": "assistant", "content": "No."}, "So?")
    assert pair.lookups(lambda: pair.client.chat(longer))["messages"] == (3, 2)
    pair.renders(longer, typed=None)


@on("smollm2", "qwen2.5", "llama3.1")
def test_in_the_prompt(pair):
    for body in (chat(HALF), chat(prose()[:5000] + HALF), {"prompt": "\udc00"}):
        pair.refuses(body, typed=None)
    with pytest.raises(CallError, match=r"INVALID_ARGUMENT.*surrogate"):
        pair.client.chat(chat(HALF))
    pair.renders(chat("\U0001f600"))


@on("mistral")
def test_mistrals_tokenizer_takes_it(pair):
    for body in (chat(HALF), chat(prose()[:5000] + HALF), {"prompt": HALF}):
        pair.renders(body, typed=None)


@on("qwen2.5", "qwen2.5-vl", "gpt-oss", "deepseek-v4", "mistral")
def test_anywhere_else_the_answer_is_vllms(pair):
    name = {"model": pair.served_name, "max_tokens": 9}
    bodies = [
        chat(HALF),
        chat("Hi", calls('{"city": "\\ud83d"}'), result(0)),
        chat("Hi", calls("{}"), result(0, HALF)),
        chat("Hi", tools=[tool(description=HALF)]),
        chat([image(picture(), uuid=HALF)], mm_payload="none"),
        *(chat("Hi", **{key: HALF}) for key in ("stop", "cache_salt", "unknown")),
        chat("Hi", chat_template_kwargs={"unused": HALF}),
        chat("Hi", kv_transfer_params={"a": HALF}),
    ]
    rendered = [pair.same(body, typed=None, may_step_aside=ANY_PATH) for body in bodies]
    for api, body in (
        ("messages", chat("Hi", metadata={"user_id": HALF}) | name),
        ("messages", chat("Hi", system=HALF) | name),
        ("responses", {"input": "Hi", "user": HALF, "request_id": "a"}),
    ):
        rendered.append(pair.same(body, api=api, may_step_aside=ANY_PATH))
    assert any(rendered) and not all(rendered)
