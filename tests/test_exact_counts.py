"""`omit_token_ids` and `token_count`, against a stock server with room for the whole prompt."""

import pytest

from bench.forms import as_anthropic, as_responses
from tokenside.client import CallError, batch_item

from .support.bodies import chat, look, picture, prose
from .support.misses import agent
from .support.pair import ROUTES
from .support.processes import Sidecar
from .support.setups import NO_VIDEO, SETUPS, Repeat, on
from .support.stock import Stock

CONTEXT = 300


@on("qwen2.5")
def test_a_small_reply_has_all_but_the_ids(pair):
    how = {"block_hashes": {"block_size": 16}}
    whole, small = (
        pair.client.chat(agent(), **how),
        pair.client.chat(agent(), omit_token_ids=True, **how),
    )
    assert whole.token_count == len(pair.renders(agent())["token_ids"])
    whole.ClearField("token_ids")
    assert small == whole


@on("qwen2.5-vl", "mistral", "gpt-oss")
def test_a_count_is_exact_past_the_context(pair):
    body = agent(model=pair.served_name, max_tokens=2 * CONTEXT)
    requests = [("chat", chat(prose()[:size])) for size in (100, 5_000, 100_000)]
    requests += [("chat", chat("Hi", max_tokens=2 * CONTEXT))]
    requests += [
        ("completion", {"prompt": one}) for one in (prose()[:9000], [9] * 999, [9] * CONTEXT)
    ]
    requests += [("chat", chat(prose()[:900], min_tokens=CONTEXT - 1))]
    requests += [("chat", body), ("messages", as_anthropic(body, reminders=False))]
    if pair.name != "mistral":  # vLLM refuses it there.
        requests.append(("responses", as_responses(body, only_functions=True)))
    if pair.name == "qwen2.5-vl":
        requests.append(("chat", look(picture((900, 900)), picture((300, 200), kind="gif"))))
    flags = *SETUPS[pair.name][1], "--max-model-len", str(CONTEXT)
    how, compared = {"block_hashes": {"block_size": 16}}, 0
    with Sidecar(pair.model, *flags) as short:
        for api, body in requests:
            status, reply = pair.stock.post(ROUTES[api], body)
            if status == 404:  # An older vLLM lacks the route.
                continue
            assert status == 200, reply
            expected = (reply[0] if isinstance(reply, list) else reply)["token_ids"]
            item = batch_item(body, api, omit_token_ids=True, **how)
            (counted,), (roomy,) = short.client.batch([item]), pair.client.batch([item])
            assert (counted.error.message, counted.prompts[0].token_count) == ("", len(expected))
            assert counted.prompts[0].block_hashes == roomy.prompts[0].block_hashes
            assert counted.prompts[0].features == roomy.prompts[0].features
            compared += 1
        assert compared >= 9
        assert "ERROR" not in short.log

        long = chat(prose()[:5000])
        assert short.client.chat(long, omit_token_ids=True).token_count > CONTEXT
        for options in ({}, {"omit_token_ids": True, "return_generation": True}):
            with pytest.raises(CallError, match="INVALID_ARGUMENT"):
                short.client.chat(long, **options)


@on("qwen2.5-vl", Repeat("mistral"), "gpt-oss", Repeat("no-fast-paths"))
@pytest.mark.same_encoder
def test_a_count_of_megabytes(pair):
    text = prose() + "0123456789" * 30_000 + "漢字、かな。<|im_end|>" * 12_000 + prose()
    flags = *SETUPS[pair.name][1], "--max-model-len", "4000000", *NO_VIDEO
    with Stock(pair.model, *flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as roomy:
        expected = roomy.post(ROUTES["chat"], chat(text))[1]["token_ids"]
    assert len(expected) > 3 * pair.client.model_info().max_model_len
    assert len(text.encode()) > 1 << 20
    assert pair.client.chat(chat(text), omit_token_ids=True).token_count == len(expected)

    how = {"omit_token_ids": True, "block_hashes": {"block_size": 512}}
    if len(expected) < 1 << 20:
        hashes = pair.client.completion({"prompt": expected}, **how)[0].block_hashes
        assert pair.client.chat(chat(text), **how).block_hashes == hashes
    with pytest.raises(CallError, match="no end of a word"):
        pair.client.chat(chat("a" * 30_000_000), omit_token_ids=True)
    with pytest.raises(CallError, match="Block hashes are asked for a prompt of over"):
        pair.client.chat(chat(text * 9), **how)


@on("qwen2.5", "mistral", "gpt-oss")
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(pair):
    system = {"role": "system", "content": prose() * 20}
    many = [
        {"role": ("user", "assistant")[n % 2], "content": f"{n} {prose()[:99_000]}"}
        for n in range(21)
    ]
    for body in (chat(prose() * 20), chat("a" * 30_000_000), chat(*many), chat(system, "Hi")):
        with pytest.raises(CallError, match=r"has far more|at least"):
            pair.client.chat(body)


@on("qwen2.5", "mistral", "gpt-oss", "deepseek-v4.1")
def test_a_conversation_past_the_context_is_resumed_whether_counted_or_refused(pair):
    def refuse(body):
        with pytest.raises(CallError, match="context length"):
            pair.client.chat(body)

    def count(body):
        assert pair.client.chat(body, omit_token_ids=True).token_count > 131_072

    cache = "segments" if pair.name == "qwen2.5" else "template"
    for send in (count, refuse):
        turns = [
            {"role": ("user", "assistant")[n % 2], "content": f"{send} {n} {prose()[:7000]}"}
            for n in range(125)
        ]
        for length in (119, 121, 123):  # A refusal ends once it is sure, and the next goes on.
            send(chat(*turns[:length]))
        counts = pair.lookups(lambda: send(chat(*turns)))  # noqa: B023
        assert counts["messages"] == (123, 2)
        assert counts[cache][0] > 8 * counts[cache][1] > 0


@on("qwen2.5")
def test_a_count_that_is_truncated_gets_the_real_context(pair):
    long = prose() * 2
    for api, body in (
        ("chat", chat(long, truncate_prompt_tokens=-1)),
        ("responses", {"input": long, "truncation": "auto"}),
        ("responses", {"input": long, "truncation": None}),
    ):
        expected = len(pair.stock.post(ROUTES[api], body)[1]["token_ids"])
        assert (
            getattr(pair.client, api)(body, omit_token_ids=True).token_count == expected < 131_073
        )


@on("gpt-oss")
def test_reasoning_that_is_dropped_may_pass_the_context(pair):
    thought = {"role": "assistant", "content": "So.", "reasoning": prose() * 6}
    assert len(pair.renders(chat("Hi", thought, "And?"))["token_ids"]) < 200


@on("gpt-oss")
def test_a_text_on_which_the_encoder_panics_is_refused(pair):
    with pytest.raises(CallError, match=r"INVALID_ARGUMENT.*endless word"):
        pair.client.chat(chat("a" * 1_000_000), omit_token_ids=True)
    pair.renders(chat("Hi"))
