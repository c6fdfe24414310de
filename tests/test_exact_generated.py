"""Generated conversations, on the models' own templates and on trl's, against stock vLLM."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from .support.bodies import calls, chat, result, text, tool, user
from .support.examples import examples
from .support.setups import TEXT_MODELS, on
from .support.vocabularies import template, trl_templates

MARKS = ["<|im_end|>", "<think>", "</think>", "<tool_response>", "</tool_response>", "<|eot_id|>"]
texts = st.lists(
    st.text(max_size=12)
    | st.sampled_from([*MARKS, " ", "\n", "\n\n", "'s", "e\u0301", "{{", "1234"]),
    max_size=5,
).map("".join)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
contents = texts | st.lists(texts.map(text), min_size=1, max_size=2)
arguments = st.dictionaries(st.sampled_from(["city", "days", "é"]), values).map(json.dumps)
properties = st.fixed_dictionaries(
    {"type": st.sampled_from(["string", "integer", "array"])},
    optional={"description": texts, "default": values},
)
schemas = st.dictionaries(st.sampled_from(["b", "a", "city"]), properties).map(
    lambda fields: {"type": "object", "properties": fields, "required": list(fields)[:1]}
)


@st.composite
def conversations(draw):
    messages = [{"role": "system", "content": draw(contents)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(0, 2))):
        messages.append(user(draw(contents)))
        thought = draw(st.fixed_dictionaries({}, optional={"reasoning": texts}))
        if made := draw(st.lists(arguments, max_size=2)):
            messages.append(calls(*made, **thought))
            messages += [result(number, draw(texts)) for number in range(len(made))]
        messages.append({"role": "assistant", "content": draw(contents), **thought})
    body = chat(*messages, user(draw(contents)))
    if described := draw(st.lists(schemas, max_size=2)):
        body["tools"] = [tool(f"tool_{n}", parameters=one) for n, one in enumerate(described)]
    options = {
        "add_generation_prompt": st.booleans(),
        "add_special_tokens": st.booleans(),
        "chat_template_kwargs": st.fixed_dictionaries({"enable_thinking": st.booleans()}),
    }
    return body | draw(st.fixed_dictionaries({}, optional=options))


def slow_bytes(pair):
    """The SmolLM vocabulary has no token for some bytes."""
    return ["tokenizer"] if pair.name.startswith("smol") else []


@on(*TEXT_MODELS)
def test_on_the_models_own_template(pair):
    rendered = []

    @settings(max_examples=examples(25))
    @given(conversations())
    def compare(body):
        rendered.append(pair.same(body | {"tool_choice": "none"}, may_step_aside=slow_bytes(pair)))
        if pair.name == "mistral":  # It refuses most of them, for their options and reasoning.
            turns = [
                {key: one[key] for key in one if key != "reasoning"} for one in body["messages"]
            ]
            rendered.append(pair.same(chat(*turns)))

    compare()
    assert sum(map(bool, rendered)) >= 10


@on("qwen3")
@pytest.mark.parametrize("name", trl_templates()[::5])
def test_trls_templates_as_a_requests_own(pair, name):
    """test_exact_templates.py has them all, as the server's own."""
    source, rendered = template(name), []

    @settings(max_examples=examples(2))
    @given(body=conversations())
    @example(body=chat("Hi", calls('{"city": "Oslo"}', content=""), result(0), tools=[tool()]))
    @example(body=chat("Hi"))
    def compare(body):
        variables = body.get("chat_template_kwargs", {}) | {"bos_token": "<|endoftext|>"}
        fields = {"chat_template": source, "chat_template_kwargs": variables}
        rendered.append(pair.same(body | fields, may_step_aside=["template"]))

    compare()
    assert any(rendered)


@on("qwen2.5", "llama3.1", "smollm2")
@settings(max_examples=examples(15))
@given(prompts=st.lists(st.text() | texts, min_size=10, max_size=30))
def test_any_unicode(pair, prompts):
    pair.renders({"prompt": [one + "." for one in prompts]}, may_step_aside=slow_bytes(pair))
