"""Predicted cache hits and `verify --kv-events`, against stock vLLM's engine on the CPU."""

import json
import random
import sys
import time

import pytest

from .support.bodies import chat
from .support.engines import ONE_TILE, KvEvents, make_adapter, stock_engine, together
from .support.folders import ROOT, SMOLLM, SMOLVLM
from .support.misses import as_lines, passage, stamped, with_more
from .support.processes import Process, Sidecar, free_port, http_call, tokenside, wait_for

pytestmark = pytest.mark.engine
HASHING = ("--block-size", "32", "--prefix-caching-hash-algo", "sha256_cbor")
ON_THE_CPU = ("--dtype", "float32", "--enforce-eager", "--max-model-len", "1000")
SMALL_CACHE_BLOCKS = 36
CHAT = "/v1/chat/completions"


def engine_of(model, folder, *flags):
    events = KvEvents(folder)
    engine = stock_engine(
        model, *ON_THE_CPU, "--enable-prompt-tokens-details", *events.flags, *flags
    )
    engine.url, engine.events = f"http://127.0.0.1:{engine.port}", events.endpoint
    return engine


def with_adapter(path):
    return "--enable-lora", "--lora-target-modules", "o_proj", "--lora-modules", f"noise={path}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    flags = *HASHING, *with_adapter(make_adapter(tmp_path_factory.mktemp("lora") / "noise"))
    sizes = (), ("--num-gpu-blocks-override", str(SMALL_CACHE_BLOCKS))
    engines = [engine_of(SMOLLM, tmp_path_factory.mktemp("kv"), *flags, *one) for one in sizes]
    with together(Sidecar(SMOLLM, *flags), *engines) as servers:
        yield servers


def conversation(topic, turns, **fields):
    body = chat(
        {"role": "system", "content": passage(10 * topic, 300)}, "Hello", max_tokens=1, **fields
    )
    for turn in range(turns):
        question = {"role": "user", "content": passage(10 * topic + turn + 1, 200)}
        body = with_more(body, {"role": "assistant", "content": "I see."}, question)
    return body


def cached_tokens(reply):
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens") or 0


def verify(sidecar, engine, events=None):
    servers = "--server", sidecar.address, "--vllm", engine.url
    return tokenside("verify", *servers, "--kv-events", events or engine.events)


def faults(out):
    return [line.split()[0].rstrip(":,") for line in out.partition("KV events:\n")[2].splitlines()]


def test_the_example_router_predicts_each_engines_hits(fleet):
    sidecar, *engines = fleet
    port, script = free_port(), ROOT / "examples/router.py"
    command = [sys.executable, script, "--sidecar", sidecar.address, "--port", port]
    command += [part for one in engines for part in ("--engine", one.url, one.events)]
    router, homes, hits = Process(command, port), {}, []
    try:
        wait_for(lambda: "Routing" in router.log)
        for turns in (0, 1, 2, 2):
            for topic, fields in enumerate(({}, {"cache_salt": "tenant"}, {"model": "noise"})):
                time.sleep(0.3)  # Events travel apart from replies.
                _, data, headers = http_call(port, CHAT, conversation(topic, turns, **fields))
                hits.append(cached_tokens(json.loads(data)))
                assert int(headers["X-Predicted-Hits"]) == hits[-1]
                assert homes.setdefault(topic, headers["X-Engine"]) == headers["X-Engine"]
        assert [bool(one) for one in hits] == [False] * 3 + [True] * 9
        assert set(homes.values()) == {one.url for one in engines}
        assert http_call(port, CHAT, chat("Hi", max_tokens=2, stream=True))[1].endswith(
            b"[DONE]\n\n"
        )
        assert http_call(port, CHAT, chat("Hi", model="unknown"))[0] == 404
    finally:
        router.stop()
    assert len(script.read_text().splitlines()) < 100


def test_reuse_predicts_the_engines_hits(fleet):
    sidecar, engine, _ = fleet
    log = [conversation(topic, turns) for turns in (0, 1, 2, 2) for topic in (5, 6)]
    log += [stamped(conversation(5, 1), f"9:1{minute}") for minute in range(2)]
    log += [conversation(5, 1, **one) for one in [{"cache_salt": "a"}, {"model": "noise"}] * 2]
    log += [{"prompt": list(range(100, 164)), "max_tokens": 1}] * 2
    replies = [engine.post("/v1/completions" if "prompt" in one else CHAT, one)[1] for one in log]
    _, out, err = tokenside(
        "reuse", "-", "--server", sidecar.address, "--json", stdin=as_lines(log)
    )
    found = json.loads(out)
    assert found["tokens"] == sum(reply["usage"]["prompt_tokens"] for reply in replies)
    assert found["reused_tokens"] == sum(map(cached_tokens, replies)) > 500
    assert {one["kind"] for one in found["causes"]} >= {"timestamp", "salt", "adapter"}
    assert err == ""


def test_reuse_predicts_the_hits_of_an_engine_that_evicts(fleet):
    sidecar, _, engine = fleet
    choose, turns, log = random.Random(0).randrange, [0] * 8, []
    for _ in range(28):
        topic = choose(len(turns))
        log.append(conversation(7 + topic, turns[topic]))
        turns[topic] += 1
    hits = [cached_tokens(engine.post(CHAT, one)[1]) for one in log]
    flags = "--server", sidecar.address, "--json", "--cache-tokens", SMALL_CACHE_BLOCKS * 32
    found = json.loads(tokenside("reuse", "-", *flags, stdin=as_lines(log))[1])
    assert 0 < found["reused_tokens"] == sum(hits) < found["cache_sizes"][-1]["reused_tokens"]


def test_verify_passes_on_the_engines_flags(fleet):
    status, out, err = verify(*fleet[:2])
    assert (status, out.splitlines()[-1]) == (
        0,
        "Block hashes equal the engine's KV events, on 3 prompts.",
    ), err
    assert "no engine publishes at" in verify(*fleet[:2], f"127.0.0.1:{free_port()}")[2]
    assert "the very engine" in verify(*fleet[:2], fleet[2].events)[2]


def test_verify_names_each_wrong_setting(fleet):
    draft = json.dumps({"method": "eagle", "model": SMOLLM, "num_speculative_tokens": 2})
    flags = "--block-size", "16", "--speculative-config", draft, "--lora-modules", "noise=/other"
    sidecars = (
        Sidecar(SMOLLM, *flags),
        Sidecar(SMOLLM, *HASHING, env={"PYTHONHASHSEED": "1"}),
        Sidecar(SMOLLM, *HASHING[2:]),
    )
    with together(*sidecars):
        (status, out, _), seeded, bare = (verify(one, fleet[1]) for one in sidecars)
    assert (status, faults(out)) == (
        1,
        ["--block-size", "--prefix-caching-hash-algo", "--speculative-config", "--lora-modules"],
    )
    assert "the engine has 32, and the sidecar 16" in out
    assert "at another path" in out
    assert (seeded[0], faults(seeded[1])) == (1, ["PYTHONHASHSEED"])
    assert "callers must set block_size=32" in bare[1]
    assert "lacks the engine's adapter noise" in bare[1]


@pytest.mark.xdist_group("routing-images")
def test_verify_names_the_settings_of_images(tmp_path):
    adapter = make_adapter(tmp_path / "noise", "model.text_model")
    flags = *ONE_TILE, *with_adapter(adapter)
    # Only its blocks are compared, and the real vision tower takes seconds for each image.
    thin = "--load-format", "dummy", "--hf-overrides", '{"vision_config": {"num_hidden_layers": 1}}'
    servers = (
        engine_of(SMOLVLM, tmp_path, *flags, *thin),
        Sidecar(SMOLVLM, *flags),
        Sidecar(SMOLVLM, *flags, "--enable-tower-connector-lora"),
        Sidecar(SMOLVLM, *flags, "--hash-model", "/models/smolvlm"),
    )
    with together(*servers) as (engine, *sidecars):
        right, tower, renamed = (verify(one, engine) for one in sidecars)
    assert (right[0], "on 5 prompts" in right[1]) == (0, True), right
    assert (tower[0], faults(tower[1])[1:]) == (1, ["--enable-tower-connector-lora"])
    assert (renamed[0], faults(renamed[1])[1:]) == (1, ["--hash-model"])
