"""Conversations that come back longer, edited, reordered or branched, against stock vLLM."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenside.client import CallError
from tokenside.providers.upstream.version import at_least

from .support.bodies import calls, chat, image, picture, prose, result, text, tool, user
from .support.examples import examples
from .support.setups import TEXT_MODELS, on

OPENING = user(prose()[:4200])  # A short chat is not remembered.
TOOLS = {"tools": [tool()], "tool_choice": "none"}
LOOP_OVER_PARTS = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}"


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def remembered(pair, body):
    """Asserts stock's reply, and that a second call finds every message."""
    reply, key = pair.renders(body), ("tokenside_cache_lookups_total", "messages", "miss")
    misses = pair.sidecar.metrics()[key]
    assert "history" in pair.paths(body)[0]
    assert pair.sidecar.metrics()[key] == misses
    return reply


ALIKE = "The same beginning and end. " * 8
TURNS = [
    OPENING,
    user("Go on"),
    user([text("One"), text("Two")]),
    user(ALIKE + "A" + ALIKE),
    user(ALIKE + "B" + ALIKE),
    answer("Yes.", reasoning_content="Because."),
    answer("<think>Hm.</think>No."),
    calls('{"city": "Oslo", "days": 3.0}'),
    calls('{"city": "Os', content="Wait."),
    result(0),
    result(0, name="weather"),
    answer("Maybe.", name="ada"),
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "Rules."},
]
FIELDS = [
    {},
    TOOLS,
    {"add_generation_prompt": False},
    {"chat_template_kwargs": {"enable_thinking": True}},
]
FIELDS += [{"add_generation_prompt": False, "continue_final_message": True}]


@on(*TEXT_MODELS)
def test_remembered_messages_in_any_order(pair):
    rendered = []

    @settings(max_examples=examples(30))
    @given(st.lists(st.sampled_from(TURNS), max_size=6), st.sampled_from(FIELDS))
    def compare(turns, fields):
        body = chat(OPENING, answer("Read."), *turns, **fields)
        continues = "continue_final_message" in fields and pair.name != "mistral"
        aside = {"template": "request"} if continues else {}
        rendered.append(pair.same(body, typed=False, aside=aside))
        if pair.name == "mistral":  # It refuses most orders, and most of the options.
            questions = [turn for turn in turns if turn["role"] == "user"]
            rendered.append(pair.same(chat(OPENING, answer("Read."), *questions, "So?")))

    compare()
    assert sum(map(bool, rendered)) >= 10


@on("smollm2", "qwen3", "llama3.1", "qwen2.5-vl")
def test_a_tool_loop_that_grows_is_edited_and_branches(pair):
    messages = [OPENING]
    for step in range(3):
        messages += [
            calls(json.dumps({"step": step}), content="", reasoning="Next."),
            result(0, f"Result {step}"),
        ]
        reply = remembered(pair, chat(*messages, **TOOLS))
    assert reply["parse_context"]["history_tool_call_cnt"] == 3
    remembered(pair, chat(*messages[:2], result(0, "Edited"), *messages[3:], **TOOLS))
    remembered(pair, chat(*messages[:3], answer("Done."), "A branch"))
    for layout in ({"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}):
        pair.renders(json.dumps(chat(*messages, **TOOLS), **layout).encode(), typed=False)


@on("qwen2.5-vl")
def test_continuing_a_message_leaves_no_mark_on_it(pair):
    """transformers adds a tag to its text, in some versions without copying it first."""
    body = chat(OPENING, answer([text("It is")]), add_generation_prompt=False)
    pair.renders(body | {"continue_final_message": True}, aside={"template": "request"})
    pair.renders(body)


@on("qwen3")
def test_requests_that_change_how_messages_are_read(pair):
    body = chat(OPENING, answer("Read."), [text("One"), text("Two")])
    remembered(pair, body)
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }}|{% endfor %}{% endfor %}"
    for fields in ({"chat_template": parts}, {"chat_template_kwargs": {"chat_template": parts}}):
        pair.renders(body | fields, aside={"template": "request"})
    twice = json.dumps(body)[:-1] + ', "messages": [{"role": "user", "content": "Last wins"}]}'
    pair.renders(twice.encode(), typed=False)
    with pytest.raises(CallError, match=r"messages\.3\.content"):
        pair.client.chat(chat(*body["messages"], user(5)))


@on("qwen3")
@pytest.mark.parametrize("opening", ["", LOOP_OVER_PARTS], ids=["string", "openai"])
def test_a_name_on_each_kind_of_message(pair, opening):
    """The template prints the turns whole, so the order of their keys shows too."""
    kinds = [{"role": "system", "content": "Hi"}, user("Hi"), answer("Hi"), calls("{}"), result(0)]
    for name in ("ada", "", None):
        turns = [kind | {"name": name} for kind in kinds]
        turns += [dict(reversed(turn.items())) for turn in turns]
        body = chat(*turns, chat_template=opening + "{{ messages }}")
        pair.renders_if(name is not None, body, typed=None, aside={"template": "request"})


@on("qwen3")
def test_a_developers_message_that_joins_a_remembered_conversation(pair):
    turns = [OPENING, answer("Read."), user("Go on")]
    for more in ([], [{"role": "developer", "content": "Rules."}], [user("And?")]):
        turns += more
        remembered(pair, chat(*turns))


@on("qwen2.5-vl", "smolvlm", "gemma3", "llava", "qwen2-vl")
def test_images_that_come_back(pair):
    files = [picture((200, 60), seed=11), picture((90, 120), "RGBA", "png", seed=12)]
    first, second = (user([image(file), text("Look.")]) for file in files)
    for turns in (
        [first],
        [first, answer("So."), second],
        [second, answer("So."), first, answer("So."), first],
    ):
        body = chat(OPENING, answer("Read."), *turns, mm_payload="none")
        remembered(pair, body)
    sources = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE").features
    assert [feature.source for feature in sources] == [files[1], files[0], files[0]]
    on_black = body | {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    pair.renders(on_black)
    if pair.name != "smolvlm":  # Its tensors take seconds.
        pair.renders(body | {"mm_payload": "tensors"})


@on("qwen2.5", "qwen3", "llama3.1")
def test_tool_lists_that_come_back(pair):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", 1.0]}}}
    shared = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": city}}
    plain, strict = tool(), tool(name="time", strict=True, parameters=city)
    named = {"type": "function", "function": {"name": "weather"}}
    turns = chat(OPENING, answer("Read."), "Go on")
    seeds = itertools.count()
    for tools in ([plain, strict], [strict, plain], [plain], [tool(parameters=shared)], [], None):
        for choice in ("auto", "auto", "required", named, "none", None, "auto"):
            body = turns | {"tools": tools, "tool_choice": choice, "seed": next(seeds)}
            if tools or (at_least(0, 35) and choice in ("auto", "none", None)):
                pair.renders(body, typed=False)
            else:
                pair.same(body, typed=False)  # The versions of vLLM differ in which they refuse.
        before_messages = {"tools": tools} | turns
        pair.renders_if(tools != [] or at_least(0, 34), before_messages, typed=False)
    pair.renders(turns | {"tools": [plain]})


@on("qwen2.5")
def test_tools_among_the_templates_options(pair):
    for tools in (["x"], "abc", {"a": 1}, [tool()]):
        pair.renders_if(tools == [tool()], chat("Hi", chat_template_kwargs={"tools": tools}))


@on("smollm2")
def test_remembered_parts_count_towards_the_limit(pair):
    many = user([text("")] * 6000)
    with pytest.raises(CallError, match="--max-parts"):
        for count in (1, 9):
            pair.client.chat(
                chat(*[many] * count, answer("Read."), "Go on", truncate_prompt_tokens=9)
            )
