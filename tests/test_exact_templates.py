"""The resuming of Jinja templates, against stock vLLM's own way to apply one, in this process."""

import json
from functools import cache

import pytest

from .support import folders
from .support.bodies import user
from .support.conversations import Conversations
from .support.vocabularies import template, trl_templates

ORDINARY = ["qwen2_5", "qwen3", "qwen3_6", "qwen3_coder", "glm5", "glm4moe", "llama3_1", "gemma4"]
REFUSE_THESE_CONVERSATIONS = ["gemma", "llava_next", "mistral_v3"]
_LAST_QUESTION = (
    "{% set s = namespace(q=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set s.q = loop.index0 %}{% endif %}{% endfor %}{% set q = s.q %}"
    "{% macro shown() %}{{ q }}{% endmacro %}{% macro is_after(i) %}{{ i > s.q }}{% endmacro %}"
)
_STEP = "{{ i }}{% set s.done = messages[i].role == 'user' %}"
# Each reads something that a later request changes, in another way.
TRICKY = [
    "{% for m in messages %}{{ loop.length }}{{ loop.revindex }}{% endfor %}",
    "{% for m in messages %}{{ messages[-1].content }}{% endfor %}",
    "{% for m in messages %}{{ messages[loop.index0 + 7] is defined }}{% endfor %}",
    "{% for m in messages %}{{ loop.index0 < messages|length - 8 }}{% endfor %}",
    "{% for m in messages %}{{ loop.index == messages|length }}{{ loop.last }}{% endfor %}",
    "{% for m in messages %}{{ (loop.nextitem or {}).role }}"
    "{{ loop.previtem is defined }}{% endfor %}",
    "{% for m in messages %}{{ messages[loop.index:]|length }}{% endfor %}",
    "{% set n = messages|length %}{% for m in messages %}{{ n }}{% endfor %}",
    "{% set all = [messages] %}{% for m in messages %}{{ all[0]|length }}{% endfor %}",
    "{% macro n() %}{{ messages|length }}{% endmacro %}{% for m in messages %}{{ n() }}"
    "{% endfor %}",
    "{% macro n() %}{{ messages|length }}{% endmacro %}{% set f = n %}"
    "{% for m in messages %}{{ f() }}{% endfor %}",
    "{% macro n(x) %}{{ x[-1].role }}{% endmacro %}"
    "{% for m in messages %}{{ n(messages) }}{% endfor %}",
    "{% set s = namespace(t='') %}{% for m in messages %}{% set s.t = s.t ~ m.role[0] %}"
    "{% endfor %}"
    "{{ s.t }}",
    "{% set s = namespace(i=namespace(n=0)) %}{% for m in messages %}{% set i = s.i %}"
    "{% set i.n = i.n + 1 %}{% endfor %}{{ s.i.n }}",
    "{% set s = namespace(i=0) %}{% for m in messages %}{% if loop.first %}"
    "{% set s.i = namespace(n=0) %}{% endif %}{% set i = s.i %}{% set i.n = i.n + 1 %}{% endfor %}"
    "{{ s.i.n }}",
    "{% set c = cycler('a', 'b', 'c') %}{% for m in messages %}{{ c.next() }}"
    "{% endfor %}{{ c.next() }}",
    "{% set j = joiner() %}{% for m in messages %}{{ j() }}{{ m.role }}{% endfor %}{{ j() }}",
    "{% for m in messages %}{{ loop.changed(m.role) }}{{ loop.cycle(1, 2, 3) }}{% endfor %}",
    "{% for m in messages %}{% if m.role == 'tool' %}{% break %}{% endif %}{{ m.role }}"
    "{% endfor %}",
    "{% for m in messages %}{% if m.role == 'tool' %}{% continue %}"
    "{% endif %}{{ loop.index }}{% endfor %}",
    "{% for m in messages if m.role == 'tool' %}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for m in messages %}{% for x in range(loop.index % 3) if loop.last %}{{ loop.index }}"
    "{% else %}{{ loop.length }}{% endfor %}{% endfor %}",
    "{% for m in messages|selectattr('role', 'eq', 'user') %}{{ loop.last }}{% endfor %}",
    "{% for i in range(messages|length) %}{{ messages[i].content }}{% endfor %}",
    "{% for m in messages %}{{ m.tool_calls|default([])|tojson }}"
    "{{ tools|tojson|length }}{% endfor %}",
    # Bounds: some that may move, and some that only look like one.
    *(
        _LAST_QUESTION + "{% for m in messages %}" + body + "{% endfor %}{{ s.q }}"
        for body in (
            *(f"{{{{ loop.index0 {order} s.q }}}}" for order in ("<", "<=", "==", "!=", ">", ">=")),
            "{{ loop.index0 + 3 > s.q }}{{ 9 - loop.index < s.q }}{{ 2.5 < s.q }}",
            "{{ loop.index0 > q }}{{ m.role == q }}",
            "{{ loop.index0 > s.q }}{{ s.q }}",
            "{{ loop.index0 > s.q }}{{ s['q'] }}",
            "{{ loop.index0 > s.q }}{% if m.role == 'tool' %}{% set s.q = 3 %}{% endif %}",
            "{{ loop.index0 > s.q }}{% set t = s %}{{ t.q }}",
            "{{ loop.index0 > q }}{% for q in [1] %}{{ 0 < q }}{% endfor %}{{ shown() }}",
            "{{ is_after(loop.index0) }}",
        )
    ),
    # Searches: some that are over once a flag is set, and some that are not.
    *(
        "{% for m in messages %}{% set s = namespace(done=false) %}"
        + ("{% for i in " + indexes + " %}" + body + "{% endfor %}{% endfor %}")
        for indexes in ("range(loop.index, messages|length)", "range(loop.index0, -1, -1)")
        for body in (
            "{% if not s.done %}" + _STEP + "{% endif %}",
            "{% if s.done %}{% else %}" + _STEP + "{% endif %}",
            "{% if not s.done and i % 2 %}" + _STEP + "{{ loop.length }}{% endif %}",
            "{% if not s.done or i % 5 == 0 %}" + _STEP + "{% endif %}",
            "{% if not s.done %}" + _STEP + "{% else %}.{% endif %}",
            "{% if not s.done %}" + _STEP + "{% endif %},",
        )
    ),
]


@cache
def stock():
    from transformers import AutoTokenizer
    from vllm.renderers.hf import safe_apply_chat_template

    tokenizer = AutoTokenizer.from_pretrained(folders.SMOLLM)

    def apply(source, turns, tools):
        options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
        return safe_apply_chat_template(None, tokenizer, turns, tools=tools, **options)

    return apply, tokenizer.special_tokens_map


def resumed_pieces(source, count, histories=1, **traits):
    """Compares each request. Gives, for each rendered one, the share of pieces that it reused."""
    from vllm.exceptions import VLLMValidationError

    from tokenside.providers.render.fast.templates.resumable import ResumableTemplate
    from tokenside.providers.upstream.encoders.jinja import as_template_sees

    apply, special_tokens = stock()
    resumable, loops, pieces, shares = ResumableTemplate(source), {}, [], []
    for body in Conversations(len(source), **traits).chats(count, histories):
        turns, tools = list(map(_as_turn, body["messages"])), body.get("tools")
        variables = special_tokens | {"add_generation_prompt": True, "documents": None}
        variables |= {"tools": tools, "messages": as_template_sees(turns)}
        try:
            expected = apply(source, turns, tools)
        except VLLMValidationError:
            with pytest.raises(Exception):  # noqa: B017  Then the stock path refuses it.
                resumable.render(variables, loops)
            continue
        earlier = pieces
        pieces, loops, _ = resumable.render(variables, loops)
        assert "".join(pieces) == expected
        shares.append(len(set(map(id, pieces)) & set(map(id, earlier))) / max(len(pieces), 1))
    return shares


def _as_turn(message):
    if isinstance(message["content"], list):
        message["content"] = message["content"][0]["text"]
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if "reasoning" in message:
        message["reasoning_content"] = message["reasoning"]
    return message | {"content": message["content"] or ""}


@pytest.mark.parametrize("name", trl_templates())
def test_trls_templates(name):
    source = template(name)
    shares = resumed_pieces(source, 14, histories=2, parallel_calls=False)
    shares = shares or resumed_pieces(source, 14, histories=2, calls=False)
    assert shares or name in REFUSE_THESE_CONVERSATIONS


@pytest.mark.parametrize("name", ORDINARY)
def test_the_common_templates_skip_most_passes(name):
    shares = resumed_pieces(template(name), 30, parallel_calls=False)
    assert sum(share > 0.6 for share in shares) >= 4


@pytest.mark.parametrize("source", TRICKY, ids=range(len(TRICKY)))
def test_templates_that_look_ahead_or_keep_state(source):
    assert len(resumed_pieces(source, 40)) == 40


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "glm5_3", "qwen3", "qwen3_6"])
def test_the_work_on_a_turn_does_not_grow_with_the_conversation(name):
    """It counts how often the template asks a message for a field."""
    from tokenside.providers.render.fast.templates.resumable import ResumableTemplate

    class Watched(dict):
        reads = 0

        def __getitem__(self, key):
            Watched.reads += 1
            return super().__getitem__(key)

    call = {"id": "a", "function": {"name": "a", "arguments": {}}}
    step = [user("Why?"), {"role": "assistant", "content": "", "tool_calls": [call] * 9}]
    step += [{"role": "tool", "tool_call_id": "a", "content": "So."}] * 9
    resumable, reads = ResumableTemplate(template(name)), []
    for count in (3, 30):
        turns = list(map(Watched, step * (count + 1)))
        _, loops, _ = resumable.render({"messages": turns[: -len(step)]}, {})
        Watched.reads = 0
        resumable.render({"messages": turns}, loops)
        reads.append(Watched.reads)
    assert 0 < reads[0] == reads[1]


def test_a_loop_that_reads_the_clock_is_never_skipped():
    from tokenside.providers.render.fast.templates.resumable import ResumableTemplate

    resumable = ResumableTemplate("{% for m in messages %}{{ strftime_now('%s %f') }}{% endfor %}")
    variables = {"messages": [user("Hi")] * 3}
    first, loops, _ = resumable.render(variables, {})
    assert not set(first) & set(resumable.render(variables, loops)[0])


def test_a_template_that_could_change_a_remembered_message_is_not_resumed():
    from tokenside.core.fast_paths import StepAside
    from tokenside.providers.render.fast.templates.resumable import ResumableTemplate

    with pytest.raises(StepAside, match="change the messages"):
        ResumableTemplate("{% for m in messages %}{% set m.content %}a{% endset %}{% endfor %}")
