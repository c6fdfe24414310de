"""`tokenside diff`."""

import json
import re

import pytest

from bench.forms import as_anthropic, as_responses, for_mistral
from tokenside.cli.tools.misses.stamps import stamp_between

from .support.bodies import calls, chat, image, picture, result, text, tool, user
from .support.clips import asking, clip, part, sound
from .support.misses import (
    KINDS,
    agent,
    answered,
    edited,
    planted,
    shared_length,
    stamped,
    with_more,
)
from .support.pair import ROUTES
from .support.processes import tokenside
from .support.setups import on


@pytest.fixture
def diff(pair, tmp_path):
    def diff(*bodies, flags=("--json",)):
        for name, body in zip("ab", bodies, strict=True):
            (tmp_path / name).write_text(json.dumps(body, indent=2))
        server = "--server", pair.sidecar.address
        status, out, err = tokenside("diff", tmp_path / "a", tmp_path / "b", *server, *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out

    return diff


def cause(found):
    return found["kind"], found["cause"]


@on(*KINDS)
def test_each_planted_cause_is_found(pair, diff):
    for kind in KINDS[pair.name]:
        old, new, path = planted()[kind]
        found = diff(old, new | {"max_tokens": 5, "user": "someone"})
        assert cause(found) == (kind, path)
        replies = [pair.stock.post(ROUTES["chat"], one | {"model": None})[1] for one in (old, new)]
        shared = shared_length(*(reply["token_ids"] for reply in replies))
        if kind == "image":
            shared = replies[0]["features"]["mm_placeholders"]["image"][0]["offset"]
        shared *= kind not in ("salt", "adapter")
        assert (found["shared_tokens"], found["shared_blocks"]) == (shared, shared // 16)


@on("qwen2.5")
def test_the_cause_is_the_first_difference_in_the_prompt_and_not_in_the_body(diff):
    body = agent()
    # Qwen's template puts the system prompt before the tools, and prints no call's ID.
    reordered = edited(stamped(body, "9:16"), "tools", to=lambda tools: tools[::-1])
    assert cause(diff(stamped(body, "9:15"), reordered)) == ("timestamp", "messages[0]")
    other = edited(body, "messages", 2, "tool_calls", 0, "id", to=str.upper)
    assert cause(diff(body, other)) == (None, None)
    other = edited(other, "messages", 5, "content", to=str.upper)
    assert cause(diff(body, other)) == ("message", "messages[5]")
    assert cause(diff(body, body | {"tools": [*body["tools"], tool("new")]})) == (
        "tool",
        "tools[4]",
    )
    assert cause(diff(body, with_more(body, user("More")))) == ("message", "messages[6]")
    for pair_of_bodies in ((body, answered(body)), (answered(body), body)):
        assert diff(*pair_of_bodies)["cause"] is None
    assert diff(body, body | {"model": "alias"})["cause"] is None


@on("qwen3")
def test_settings_and_the_other_apis(pair, diff):
    body = agent(reasoning=True, model=pair.served_name, max_tokens=9)
    thinking = body | {"chat_template_kwargs": {"enable_thinking": True}}
    assert cause(diff(thinking, body)) == (None, None)  # The default adds to the prompt's end.
    closed = body | {"add_generation_prompt": False, "add_special_tokens": True}
    assert diff(body, closed)["cause"] is None
    cut = body | {"truncate_prompt_tokens": 50, "truncation_side": "left"}
    assert cause(diff(body, cut)) == ("setting", "truncate_prompt_tokens")

    early, late = stamped(body, "Monday, March 2"), stamped(body, "Tuesday, March 3")
    for form, system, turn in (
        (as_anthropic, "system[1]", "messages[1]"),
        (as_responses, "instructions", "input[1]"),
    ):
        assert cause(diff(form(early), form(late))) == ("timestamp", system)
        assert cause(diff(form(body), form(answered(body)))) == ("template_drops_reasoning", turn)
        forgetful = agent(model=pair.served_name, max_tokens=9)
        assert cause(diff(form(body), form(forgetful))) == ("reasoning", turn)
    assert cause(diff(chat("One", "Two"), {"input": [user("One"), user("2")]})) == (
        "api",
        "input[1]",
    )
    assert cause(diff({"prompt": "At 9:15 we"}, {"prompt": "At 9:16 we"})) == (
        "timestamp",
        "prompt",
    )


@on("qwen3")
def test_a_difference_that_enters_no_prompt_does_not_name_the_kind(pair, diff):
    def answer(content, **fields):
        return chat("Hi", {"role": "assistant", "content": content, **fields}, "More")

    assert cause(diff(answer("A", reasoning="Hm"), answer("B"))) == ("message", "messages[1]")
    ids = [result(0, word, tool_call_id=word * 16) for word in "ab"]
    assert cause(diff(*(chat("Hi", calls("{}"), one) for one in ids))) == ("message", "messages[2]")
    arguments = [chat("Hi", calls(one), result(0)) for one in ('{"a":1,"b":2}', '{"b":2,"a":1}')]
    assert cause(diff(*arguments)) == ("key_order", "messages[1]")
    assert cause(diff(chat([text("At 9:15")]), chat("At 9:16"))) == ("timestamp", "messages[0]")

    body = agent(steps=3, reasoning=True, model=pair.served_name, max_tokens=9)
    trimmed = edited(body, "messages", to=lambda turns: turns[:2] + turns[4:])
    assert cause(diff(body, trimmed)) == ("dropped_turns", "messages[2]")
    for form in (as_anthropic, as_responses):
        assert diff(form(body), form(trimmed))["kind"] == "dropped_turns"
    plain = chat("Hi", model=pair.served_name, max_tokens=9)
    assert cause(diff(plain, plain | {"system": "Be brief."})) == ("message", "system")
    as_chat = chat({"role": "system", "content": "At 9:15"}, "Hi")
    assert cause(diff(as_chat, plain | {"system": "At 9:16"})) == ("timestamp", "system")


@on("qwen2.5-vl")
def test_an_image_that_was_cleared_and_text_before_one(diff):
    shown = image(picture())
    assert diff(chat([text("See"), shown], "More"), chat("See", "More"))["kind"] == "image"
    assert diff(chat([text("See"), shown]), chat([text("Look"), shown]))["kind"] == "message"


@on("omni")
def test_another_clip_or_sound_is_the_cause_and_render_lists_both(pair, diff, tmp_path):
    def body(seed=0, pitch=440):
        return asking(part("video", clip(seed=seed)), part("audio", sound(1, pitch)))

    assert diff(body(), body(seed=1))["kind"] == "video"
    assert diff(body(), body(pitch=220))["kind"] == "audio"
    status, out, err = tokenside("render", tmp_path / "a", "--server", pair.sidecar.address)
    assert status == 0, err
    for feature in pair.client.chat(body()).features:
        assert feature.hash[:8] in out
        assert feature.modality in out


@on("mistral")
def test_a_template_that_moves_the_system_prompt_to_the_last_question(diff):
    body = for_mistral(agent())
    assert cause(diff(body, answered(body))) == ("template", "messages[0]")


@on("qwen2.5")
def test_the_report_shows_the_place_and_no_terminal_codes(diff):
    old, new = chat("Go \x1b[2J [red]north"), chat("Go \x1b[2J [red]\x1b]0;south\x07")
    out = diff(old, new, flags=("--block-size", "8"))
    assert re.search(r"(\d+) of \d+ tokens are shared: 4 blocks of 8\n", out)
    assert "messages[0]: a message differs" in out
    assert "Go \\x1b[2J [red]┃north<|im_end|>" in out
    assert "\x1b" not in out
    assert "salt ┃(none)" in diff(old, old | {"cache_salt": "a"}, flags=())


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Today is 2026-03-01.", "Today is 2026-03-02.", "timestamp"),
        ("Today is 31/01/2026.", "Today is 01/02/2026.", "timestamp"),
        ("Today is Sunday, 1 March 2026", "Today is Monday, 2 March 2026", "timestamp"),
        ("Today is Feb 28, 2026", "Today is Mar 1, 2026", "timestamp"),
        ("now=1772356502.25 s", "now=1772356509.5 s", "timestamp"),
        ("at 2026-03-01 09:15:02.120394", "at 2026-03-01 09:15:02.998301", "timestamp"),
        ("今天是2026年3月1日", "今天是2026年3月2日", "timestamp"),
        ("trace 4bf92f3577b34da6", "trace 00f067aa0ba902b7", "random_id"),
        ("On 2026-03-01 we met Ann", "On 2026-03-01 we met Bob", "message"),
        ("On 2026-03-01, we met", "On 2026-03-01. We met", "message"),
        ("Order 1234567890123", "Order 1234567999123", "message"),
        ("Add 12 and 30", "Add 12 and 31", "message"),
    ],
)
def test_what_counts_as_a_timestamp(old, new, kind):
    assert (stamp_between(old, new) or "message") == kind
