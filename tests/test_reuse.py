"""`tokenside reuse`."""

import json
import os
import pty
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenside.cli.tools.misses.cache_sizes import RecentBlocks
from tokenside.cli.tools.misses.prefix_cache import PrefixCache

from .support.bodies import calls, chat, result
from .support.misses import (
    KINDS,
    agent,
    as_lines,
    edited,
    passage,
    planted,
    shared_length,
    stamped,
    with_more,
)
from .support.processes import BIN, tokenside
from .support.setups import on

SYSTEM = "messages", 0, "content"


def reuse(pair, bodies, *flags):
    stdin = bodies if isinstance(bodies, bytes) else as_lines(bodies)
    status, out, err = tokenside(
        "reuse", "-", "--server", pair.sidecar.address, *flags, stdin=stdin
    )
    return status, json.loads(out) if "--json" in flags else out, err


def unrelated(topic):
    return chat(passage(10 * topic + 9))


@on(*KINDS)
def test_each_planted_cause_is_found_with_its_lines(pair):
    cases = {kind: planted(topic)[kind] for topic, kind in enumerate(KINDS[pair.name], 1)}
    log = [one[0] for one in cases.values()] + [unrelated(1)] + [one[1] for one in cases.values()]
    status, found, _ = reuse(pair, log, "--json")
    assert (status, found["requests"]) == (0, len(log))
    causes = {
        (one["kind"], one["cause"], *(side["line"] for side in one["example"]))
        for one in found["causes"]
    }
    assert causes >= {
        (kind, path, line, line + len(cases) + 1)
        for line, (kind, (_, _, path)) in enumerate(cases.items(), 1)
    }
    lost = [one["lost_tokens"] for one in found["causes"]]
    assert lost == sorted(lost, reverse=True)


@on("qwen2.5")
@pytest.mark.parametrize(
    ("requests_a_tick", "tenants"), [(1, 1), (6, 1), (1, 2)], ids=["seconds", "minutes", "tenants"]
)
def test_a_loss_is_about_what_a_fix_gains(pair, requests_a_tick, tenants):
    """There are more pairs than are examined one by one."""
    turns = [
        edited(
            agent(topic, steps, cache_salt=str(topic % tenants)), *SYSTEM, to=lambda _: passage(200)
        )
        for steps in range(8)
        for topic in range(6)
    ]
    _, fixed, _ = reuse(pair, [stamped(one, "10:00") for one in turns], "--json")
    assert [one["kind"] for one in fixed["causes"]] == ["salt"] * (tenants - 1)
    log = [stamped(one, f"10:{n // requests_a_tick:02}") for n, one in enumerate(turns)]
    _, broken, _ = reuse(pair, log, "--json")
    cause, gain = broken["causes"][0], fixed["reused_tokens"] - broken["reused_tokens"]
    assert cause["kind"] == "timestamp"
    assert 0.9 < cause["lost_tokens"] / gain < 1.1


@on("qwen2.5")
def test_text_that_two_conversations_happen_to_read_is_no_loss(pair):
    first, second = (with_more(agent(topic), calls("{}")) for topic in (1, 2))
    second["tools"] = second["tools"][::-1]
    log = [
        agent(1),
        agent(2) | {"tools": second["tools"]},
        *(with_more(one, result(0, passage(99, 400))) for one in (first, second)),
    ]
    causes = reuse(pair, log, "--json")[1]["causes"]
    assert [one for one in causes if one["example"][1]["line"] == 4] == []


@on("qwen2.5")
def test_the_totals_are_those_of_stock_vllms_tokens(pair):
    log = [agent(1), agent(2), agent(1, 3), agent(1), {"prompt": list(range(100, 164))}] * 2
    log.append({"prompt": [passage(1), passage(1) + passage(2)]})
    prompts = []
    for body in log:
        reply = pair.renders(body)
        prompts += [one["token_ids"] for one in (reply if isinstance(reply, list) else [reply])]
    reused = 0
    for number, ids in enumerate(prompts):
        shared = [shared_length(ids[:-1], other) for other in prompts[:number]]
        reused += max(shared, default=0) // 32 * 32
    lines = as_lines(log[:3]) + b'{"messages": [{"ro\n' + as_lines([{"prompt": []}, *log[3:]])
    status, found, err = reuse(pair, lines, "--json", "--block-size", "32")
    assert (status, found["requests"], found["skipped"]) == (1, len(log), 2)
    assert (found["tokens"], found["reused_tokens"]) == (sum(map(len, prompts)), reused)
    assert ("line 4: cut short" in err, "line 5: " in err) == (True, True)


@on("qwen2.5")
def test_a_terminal_gets_progress_and_a_chart_and_none_of_a_prompts_codes(pair, tmp_path):
    log = [stamped(agent(), f"\x1b]0;owned\x07[red]9:{minute}") for minute in (10, 11, 12)]
    (tmp_path / "log").write_bytes(as_lines(log))
    ours, theirs = pty.openpty()
    command = [BIN / "tokenside", "reuse", tmp_path / "log", "--server", pair.sidecar.address]
    subprocess.run(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}, timeout=120
    )
    screen = os.read(ours, 1 << 16).decode()
    for descriptor in (ours, theirs):
        os.close(descriptor)
    for words in (
        "Replaying",
        "3 requests",
        "█",
        "from a cache of",
        "a timestamp changes in the system prompt",
    ):
        assert words in screen
    assert "\\x07[red]9:1" in screen
    assert "\x07" not in screen
    assert "\x1b]" not in screen


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=25))
def test_the_cache_agrees_with_a_comparison_of_all_prompts(prompts):
    cache = PrefixCache()
    for number, blocks in enumerate(prompts):
        # These hashes differ only in their last bytes, so that parts of them are equal.
        hashes = [
            int("".join(map(str, [1, *blocks[: end + 1]])), 3) << 40 for end in range(len(blocks))
        ]
        shared = [shared_length(blocks, other) for other in prompts[:number]]
        assert cache.add("model", hashes) == max(shared, default=0)
        has_it = [cache.has_the_last_hit(other) for other in range(number)]
        assert has_it == [one == max(shared) for one in shared]
    assert cache.add("another model", hashes if prompts else []) == 0


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=25), st.sampled_from([0, 500]))
def test_the_ranks_of_blocks_agree_with_a_plain_list_by_last_use(prompts, prompts_before):
    recent, newest_first = RecentBlocks(), []
    for blocks in [[]] * prompts_before + prompts:
        hashes = [
            int("".join(map(str, [1, *blocks[: end + 1]])), 3) << 40 for end in range(len(blocks))
        ]
        expected = [newest_first.index(one) for one in hashes if one in newest_first]
        assert [rank for some in recent.add(hashes) for rank in some] == expected
        newest_first = hashes + [one for one in newest_first if one not in hashes]


@on("qwen2.5")
def test_a_cache_serves_a_round_of_conversations_only_if_it_holds_them_all(pair):
    log = [{"prompt": list(range(100 * n, 100 * n + 65))} for n in range(1, 11)] * 2
    how = "--json", "--block-size", "16"
    found = reuse(pair, log, *how)[1]
    assert found["reused_tokens"] == 10 * 64
    assert [(one["cache_tokens"], one["reused_tokens"]) for one in found["cache_sizes"]] == [
        (512, 0),
        (1024, 640),
    ]
    assert reuse(pair, log, *how, "--cache-tokens", "640")[1]["reused_tokens"] == 10 * 32
    assert "640 from a cache of 1,000 tokens" in reuse(pair, log, "--cache-tokens=1,000")[1]
