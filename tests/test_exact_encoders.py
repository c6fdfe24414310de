"""Models that bring an encoder or a tokenizer class of their own, against stock vLLM."""

import random

import pytest

from tokenside.client import CallError
from tokenside.providers.upstream.version import at_least

from .support.bodies import calls, chat, prose, result, text, tool, user
from .support.conversations import conversations
from .support.examples import examples
from .support.setups import PIECEWISE, on

FOUND = [{"type": "tool_reference", "name": "weather"}]
STEPS = [
    [user("Why?")],
    [user([text("One"), text("<｜User｜>two</think>")])],
    [{"role": "assistant", "content": "So. <｜ref｜>", "reasoning": "Hm."}],
    [{"role": "assistant", "content": "Yes.", "reasoning": "Well."}, user("And?")],
    [calls('{"city": "<think>"}', reasoning="First."), result(0)],
    [calls("{}", '{"days": 3.0}', content="Wait."), result(1, "Rain"), result(0)],
    [calls("{}"), result(0, FOUND)],
    [{"role": "system", "content": "Be brief."}],
    [{"role": "developer", "content": "Rules."}],
    [{"role": "developer", "content": "More.", "tools": [tool("time")]}],
]
OPTIONS = [
    {},
    {"add_generation_prompt": False},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"reasoning_effort": "high"},
    {"truncate_prompt_tokens": 20},
]


@on("deepseek-v4", "deepseek-v3.2", "deepseek-v4.1")
def test_deepseeks_exchanges_in_any_order(pair):
    chance, rendered = random.Random(0), 0
    before = pair.sidecar.path_counts()
    for _ in range(examples(30)):
        thinking = {"thinking": chance.random() < 0.8, "drop_thinking": chance.random() < 0.8}
        fields = {"chat_template_kwargs": thinking} | chance.choice([{}, {}, {"tools": [tool()]}])
        turns = list(chance.choice([STEPS[0], STEPS[7] + STEPS[0], STEPS[8]]))
        for _ in range(4):
            turns += chance.choice(STEPS) + chance.choice(STEPS[:6])
            body = chat(*turns, **fields, **chance.choice([{}, *OPTIONS]))
            rendered += bool(pair.same(body, typed=None, may_step_aside=["template"]))
    resumed = (pair.sidecar.path_counts() - before)["template"] / 2
    assert resumed > 0.9 * rendered > examples(30)


@on("deepseek-v4.1")
def test_keys_of_a_message_that_only_v4_1_reads(pair):
    turns = [*STEPS[0], *STEPS[3], *STEPS[3]]
    own_tools = {"role": "system", "content": "Be brief.", "tools": [tool()]}
    pair.renders(chat(own_tools, *turns), typed=None, aside={"template": "request"})
    pair.renders(chat(*turns, STEPS[3][0] | {"tokenside_placeholder": 1}, "So?"), typed=None)


@on("deepseek-v4.1", "kimi-k3", "kimi-k2")
def test_a_prompt_far_past_the_context_is_refused_early(pair):
    roles = ("user", "assistant")
    many = [{"role": roles[n % 2], "content": f"<think>{n}{prose()[:99_000]}"} for n in range(41)]
    for body in (chat(*many), chat(prose() * 20)):
        with pytest.raises(CallError, match=r"has far more|at least|characters"):
            pair.client.chat(body)


@on("deepseek-v4.1")
def test_a_special_token_in_a_message_is_resumed_too(pair):
    turns = [user("<｜Assistant｜>" + prose()[:9000]), *STEPS[3] * 5]
    pair.renders(chat(*turns))
    longer = chat(*turns, *STEPS[3])
    assert pair.lookups(lambda: pair.client.chat(longer))["template"] == (4, 2)
    pair.renders(longer)


@on(*PIECEWISE, "cohere")
def test_conversations_on_an_encoder_that_takes_the_whole_chat(pair):
    if not at_least(0, 36):
        pytest.skip("new in 0.36")
    for body in conversations(pair, 1).chats(16):
        pair.renders(body)
    assert {"history", "tokenizer" if pair.name == "cohere" else "template"} <= pair.paths_on
    turns = [user(prose()[:5000])]
    for number in range(12):
        turns += {"role": "assistant", "content": f"{number}."}, user(prose()[number * 999 :][:999])
    pair.client.chat(chat(*turns[:-2]))
    counts = pair.lookups(lambda: pair.client.chat(chat(*turns)))
    hits, misses = counts["segments" if pair.name == "cohere" else "template"]
    assert counts["messages"][1] == 2 and misses <= 3 <= hits


@on("kimi-k2")
def test_a_python_class_makes_its_own_cuts_and_takes_its_own_step(pair):
    plain = prose()[:450_000].replace("<", " ")
    for content in ("ab" * 13_000 + " " * 26_000, "So. " + plain, "a" + plain):
        body = chat("Hi", {"role": "assistant", "content": "Yes?"}, content)
        expected = pair.stock.post("/tokenize", body)[1]["tokens"]
        assert pair.client.chat(body, omit_token_ids=True).token_count == len(expected)
    with_thought = chat("Hi", tools=[tool()])
    without = with_thought | {"chat_template_kwargs": {"thinking": False}}
    assert len(pair.renders(with_thought)["token_ids"]) > len(pair.renders(without)["token_ids"])


@on("kimi-k2")
def test_a_python_class_counts_no_more_text_at_once_than_the_limit(pair):
    plain = prose()[:450_000].replace("<", " ")
    with pytest.raises(CallError, match="--max-slow-text-mb"):
        pair.client.chat(chat(plain * 8), omit_token_ids=True)
    pair.renders(chat("Hi"))


@on("kimi")
def test_a_model_with_vision_chunks_resumes_its_text(pair):
    assert {"template", "history"} <= pair.paths_on
    pair.renders(chat("Hi", *STEPS[3]))
