"""Conversations that a worker resumes, in every form and on every family, against stock vLLM."""

import json
import random

import pytest

from bench.forms import as_anthropic, as_responses
from tokenside.client import RenderClient

from .support import engine_hashes, folders
from .support.bodies import calls, chat, image, picture, prose, result, text, tool, user
from .support.conversations import Conversations, conversations
from .support.pair import ROUTES
from .support.setups import GIVING_IDS, on
from .support.typed import to_typed

FAMILIES = ("qwen2.5", "qwen3", "qwen3.6", "glm5", "llama3.1", "mistral", "deepseek-v4", "gpt-oss")
FAMILIES += ("gemma4-text", "llama2", "kimi-k2", "deepseek-v3.2", "deepseek-v4.1")


def as_text(body):
    """The other forms take each message's content as one text."""
    for message in body["messages"]:
        if isinstance(message["content"], list):
            message["content"] = message["content"][0]["text"]
    return {"tools": []} | body


def system(content):
    return {"role": "system", "content": content}


def agent(number, steps, **fields):
    words = prose()[number * 9000 :]
    messages = [user(f"{number} {words[:3000]}")]
    for step in range(steps):
        call = calls(json.dumps({"step": step}))
        messages += call, result(0, f"{number} {step} {words[3000 + step * 500 :][:500]}")
    return chat(*messages, tools=[tool()], **fields)


@on(*FAMILIES)
def test_every_fast_path_for_text_is_on(pair):
    wanted = {"inline", "reply", "template", "history", "block_hashes"}
    assert pair.paths_on - {"tokenizer"} == wanted
    assert "tokenizer" in pair.paths_on or pair.name == "mistral"


@on(*FAMILIES)
def test_responses_with_one_text_for_input(pair):
    for text_ in ("Hi", 'A "quote"\n' + prose()[:9000]):
        body = {"model": pair.served_name, "request_id": "a", "input": text_}
        for more in ({}, {"instructions": "Be brief."}):
            pair.renders(more | body, api="responses")


@on(*FAMILIES)
def test_chats_in_json_and_typed(pair):
    for body in conversations(pair, 1).chats(30):
        pair.renders(body)


@on(*FAMILIES)
def test_anthropic_messages(pair):
    for body in conversations(pair, 2).chats(16):
        sent = as_anthropic(as_text(body), reminders=pair.name != "mistral")
        pair.renders(sent | {"model": pair.served_name}, api="messages")


def responses_for(pair, body):
    """vLLM's Mistral and Harmony code take less than the others."""
    sent = as_responses(body, only_functions=pair.name in ("gpt-oss", "mistral"))
    for item in sent["input"] if pair.name == "mistral" else ():
        if item.get("role") == "user":
            item["content"] = item["content"][0]["text"]
    return sent


@on(*FAMILIES)
def test_responses(pair):
    for body in conversations(pair, 3).chats(16):
        sent = responses_for(pair, as_text(body))
        pair.renders(sent | {"model": pair.served_name, "request_id": "a"}, api="responses")


@on(*FAMILIES)
@pytest.mark.parametrize("form", ["json", "typed", "messages", "responses"])
def test_a_turn_costs_what_is_new_in_it(pair, form):
    seed = ["json", "typed", "messages", "responses"].index(form)

    def send(steps):
        body = agent(seed, steps, model=pair.served_name, max_tokens=9)
        body["messages"].insert(0, system("Be brief."))
        if form == "messages":
            return pair.client.messages(as_anthropic(body, reminders=False))
        if form == "responses":
            return pair.client.responses(responses_for(pair, body))
        return pair.client.chat(to_typed(body) if form == "typed" else body)

    send(8)
    counts = pair.lookups(lambda: send(9))
    assert counts["messages"][1] == (3 if form == "messages" else 2)  # One has lost its cache mark.
    assert counts["settings"] == (1, 0)
    # Qwen3's templates first look back for the last question, which is this chat's first message.
    looking_back = 19 * pair.name.startswith("qwen3")
    assert counts["template"][0] > counts["template"][1] - looking_back
    if pair.name not in GIVING_IDS:
        hits, misses = counts["segments"]
        assert misses <= 4 < hits


@on("qwen3", "glm5", "gemma4-text")
def test_a_new_question_costs_the_template_only_the_passes_since_the_last_one(pair):
    turns = [user("Question"), {"role": "assistant", "content": "Answer", "reasoning": "Hm."}] * 60
    pair.client.chat(chat(*turns, "First"))
    body = chat(*turns, "First", turns[1], "Second")
    hits, misses = pair.lookups(lambda: pair.client.chat(body))["template"]
    assert hits >= 120 and misses <= 8
    pair.renders(body)


@on(*FAMILIES)
def test_a_first_turn_with_one_document_and_the_turn_after_it(pair):
    document = f'A "quote", ø and 漢字\\\n{prose()[:20_000]}\\'
    settings = {"seed": 2**62, "temperature": 1e-3, "stop": ["\n\n"]}
    for turns in ([document], [system("Be brief."), [text(document), text("Why?")]]):
        pair.renders(chat(*turns))
        pair.renders(settings | chat(*turns, cache_salt="a"))
        pair.renders(chat(*turns, {"role": "assistant", "content": "So."}, "And?"))
    pair.refuses(chat(document, temperature=-1))


@on("qwen2.5")
@pytest.mark.parametrize("form", ["json", "typed", "messages", "responses"])
def test_first_turns_are_remembered_whatever_their_shape(pair, form):
    def send(body):
        if form == "messages":
            tools = [{"name": "a", "input_schema": {"type": "object"}}] if "tools" in body else None
            return pair.client.messages(body | {"model": pair.served_name, "tools": tools})
        if form == "responses":
            tools = [{"type": "function", "name": "a", "parameters": {}}] if "tools" in body else []
            given = {"input": body["messages"], "tools": tools, "cache_salt": body["cache_salt"]}
            return pair.client.responses(given)
        return pair.client.chat(to_typed(body) if form == "typed" else body)

    def known_messages(body):
        body |= {"max_tokens": 9, "cache_salt": next(salts)}
        send(body)
        counts = pair.lookups(lambda: send(body))
        assert counts["settings"] == (1, 0)
        return counts["messages"][0]

    long, salts = prose()[:20_000], (f"first turn {number}" for number in range(99))
    assert known_messages(chat("Hi", {"role": "assistant", "content": "Yes?"}, "Why?")) == 3
    assert known_messages(chat(long)) == 1
    assert known_messages(chat(system("Be brief."), {"content": long, "role": "user"})) == 2
    assert known_messages(chat(system(long), "Why?")) == 2
    assert known_messages(chat({"content": long, "role": "system"}, "Why?")) == 2
    assert known_messages(chat(system(long), long)) == 2
    assert known_messages(chat(long, tools=[tool(f"a{n}") for n in range(40)])) == 1
    assert known_messages(chat("Hi", {"role": "assistant", "content": "Yes?"}, long)) == 3


@on("qwen2.5")
def test_a_conversation_that_grew_by_four_messages_is_found_after_both_of_its_ends_changed(pair):
    turns = [user(f"Turn {number} of one that grows by four") for number in range(10)]
    for count in (6, 10):
        pair.client.chat(chat(*turns[:count], cache_salt="four"))
    changed = chat("Another start", *turns[1:9], "Another end", cache_salt="four", seed=1)
    assert pair.lookups(lambda: pair.client.chat(changed))["messages"] == (8, 2)


@on("qwen2.5")
def test_a_late_edit_and_a_changed_first_line_cost_only_themselves(pair):
    body = agent(5, 12)
    pair.client.chat(body)
    for at in (-5, 0):
        body["messages"][at]["content"] = "Changed. " + body["messages"][at]["content"]
        counts = pair.lookups(lambda: pair.client.chat(body))
        assert (counts["messages"][1], counts["segments"][1]) == (1, 1)
        pair.renders(body)


@on("qwen2.5")
@pytest.mark.parametrize("where", ["first", "middle", "last", "typed", "extra_json", "prompt"])
def test_nothing_is_shared_between_cache_salts(pair, where):
    def send(salt):
        body, salted = agent(6, 4), {"cache_salt": f"{salt}-{where}"} if salt else {}
        body["tools"][0]["function"]["description"] = where + prose()[:3000]
        body["messages"][0]["content"] += where
        if where == "prompt":
            return pair.client.completion(
                {"prompt": "<|im_end|>".join([prose()[:5000]] * 3)} | salted
            )
        if where in ("typed", "extra_json"):
            message = to_typed(body | (salted if where == "typed" else {}))
            message.extra_json = json.dumps(salted if where == "extra_json" else {})
            return pair.client.chat(message)
        keys = {"first": 0, "middle": 1, "last": 2}
        fields = list(body.items())
        fields[keys[where] : keys[where]] = salted.items()
        return pair.client.chat(dict(fields))

    send("")
    for salt in "ab":
        assert not any(hits for hits, _ in pair.lookups(lambda s=salt: send(s)).values())
    assert pair.lookups(lambda: send("a"))["segments"][1] == 0


@on("qwen2.5")
def test_bytes_that_only_look_like_a_known_conversation(pair):
    """The first messages are skipped unread, on a guess of where the list begins."""
    body = agent(7, 4)
    known, other = json.dumps(body["messages"]), json.dumps([user("Other")])
    pair.client.chat(body)
    for sent in (
        f'{{"metadata": {{"messages": {known}}}, "messages": {other}}}',
        f'{{"messages": {known}, "messages": {other}}}',
        f'{{"messages": {other}, "messages": {known}}}',
        f'{{"messages"\n:\n{known[:-1]}\n,\n{other[1:]}}}',
    ):
        pair.renders(sent.encode(), typed=False)
    for sent in (f'{{"messages": {known[:-1]}, 5]}}', f'{{"messages": {known[:-1]}', known):
        pair.refuses(sent.encode(), api="chat")


@on("qwen2.5")
def test_each_reply_has_its_own_id_and_its_own_room_for_an_answer(pair):
    named = RenderClient(pair.sidecar.address, metadata={"x-request-id": "mine"})
    with named:
        named.chat(agent(8, 1, seed=8), return_generation=True)
    replies = [pair.sidecar.post(ROUTES["chat"], agent(8, n, seed=8))[1] for n in (1, 1, 2)]
    assert len({"chatcmpl-mine", *(reply["request_id"] for reply in replies)}) == 4
    for steps in (1, 2):
        pair.renders(agent(8, steps, seed=8))
    too_long = agent(8, 2, seed=8, min_tokens=131_072 - len(replies[0]["token_ids"]))
    pair.renders(too_long | {"messages": too_long["messages"][:3]})
    pair.refuses(too_long)


@on("qwen2.5-vl")
def test_block_hashes_go_on_from_where_the_prompts_part(pair):
    chance, files = random.Random(4), [picture((90, 90), seed=n) for n in range(3)]
    options = {"block_size": 16, "algorithm": "sha256", "lookahead_tokens": 0}
    for body in Conversations(4).chats(50):
        if chance.random() < 0.5:  # These differ only in their hashes, and not in their tokens.
            at = chance.choice([1, len(body["messages"])])
            body["messages"].insert(at, user([image(chance.choice(files)), text("Look.")]))
        if chance.random() < 0.25:
            options["lookahead_tokens"] = chance.choice([0, 0, 1, 3])
            options["algorithm"] = chance.choice(["sha256", "sha256_cbor"])
        adapter = ("sql", "/adapters/sql") if chance.random() < 0.2 else None
        asked = {"body": body, "adapter": adapter, "tower_lora": False, **options}
        ours = pair.client.chat(body, block_hashes=options, model=adapter[0] if adapter else "")
        expected = pair.stock.post(engine_hashes.ROUTE, asked)[1]
        assert [digest.hex() for digest in ours.block_hashes.digests] == expected
        assert ours.block_hashes.low_bits == [int(digest[-16:], 16) for digest in expected]
    assert "block_hashes" in pair.paths(body, block_hashes=options)[0]


@on("qwen2.5", "llama3.1", "awkward", "llama2", "kimi-k2")
def test_completions_that_grow_and_change(pair):
    chance, prompt = random.Random(5), ""
    marks = ["<|im_start|>", "<|eot_id|>", "<|a|>", "<|a|><|b|>", "<|b|>", "<|left|>", "<|right|>"]
    for _ in range(25):
        prompt = prompt[: len(prompt) - chance.choice([0, 0, 3, 5000])]
        for _ in range(40):
            start = chance.randrange(400_000)
            prompt += chance.choice(["", " ", "\n ", prose()[start : start + 200]])
            prompt += chance.choice(marks)
        pair.renders({"prompt": prompt, "add_special_tokens": chance.random() < 0.5})
    prompt += "<|im_start|><|eot_id|>" * 600
    pair.client.completion({"prompt": prompt})
    assert pair.lookups(lambda: pair.client.completion({"prompt": prompt + "."}))["segments"][0]


@on("smollm2")
def test_a_byte_with_no_token_is_slow_once_and_alone(pair):
    turns = [user(f"end\x04of text {prose()[:3000]}"), {"role": "assistant", "content": "Yes."}]
    assert pair.paths(chat(*turns, "More")) == (pair.paths_on - _NOT_FOR_TEXT, {"text"})
    longer = chat(*turns, "More", turns[1], "And more")
    assert pair.paths(longer)[1] == set()
    pair.renders(longer, may_step_aside=["tokenizer"])


_NOT_FOR_TEXT = {"image_layout", "block_hashes"}


@on("qwen2.5-vl")
def test_images_in_the_first_and_the_last_turn(pair):
    def showing(seed):
        return user([image(picture((900, 900), kind="png", seed=seed)), text(prose()[:70_000])])

    body = chat(showing(1), {"role": "assistant", "content": "So."}, showing(2), mm_payload="none")
    pair.renders(body)
    assert pair.lookups(lambda: pair.client.chat(body))["messages"] == (3, 0)


@pytest.mark.xdist_group("test_exact_templates")  # Those import vLLM into their process too.
@pytest.mark.families
def test_the_parser_that_adjusts_a_mistral_request_has_no_special_tokens_to_compile():
    from vllm.tokenizers.mistral import MistralTokenizer
    from vllm.utils.mistral import is_mistral_tokenizer

    from tokenside.providers.upstream.calls.mistral_parser import without_special_tokens

    tokenizer = MistralTokenizer.from_pretrained(folders.model("mistral"))
    twin = without_special_tokens(tokenizer)
    assert (len(tokenizer.all_special_tokens), len(twin.all_special_tokens)) == (1000, 0)
    assert is_mistral_tokenizer(twin)
