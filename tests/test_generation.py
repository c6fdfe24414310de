"""The generation service on vLLM's real engine, with SmolLM2."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tokenside.client import CallError
from tokenside.v1.generation_pb2 import GenerateRequest
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .support import faulty_parser, folders
from .support.bodies import chat, prose, tool
from .support.engines import Generator, KvEvents, ids_of, make_adapter, text_of, together
from .support.folders import SMOLLM
from .support.processes import Sidecar, http_call, tokenside, wait_for
from .support.setups import HERMES

pytestmark = pytest.mark.engine
QUESTIONS = ["What is the capital of France?", "Count from one to ten.", prose()[:900]]
ENDLESS = {"max_tokens": 2000, "logit_bias": {2: -100}}
REFERENCE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, questions = json.load(sys.stdin)
torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
answers = []
for question in questions:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=16)
    answers.append(output[0, inputs["input_ids"].shape[1] :].tolist())
print(json.dumps(answers))
"""


class Rig:
    def __init__(self, sidecar, service, events, expected):
        self.sidecar, self.service, self.events, self.expected = sidecar, service, events, expected
        self.client = service.client

    def render(self, body, **options):
        body = chat(body) if isinstance(body, str) else body
        return self.sidecar.client.chat(body, return_generation=True, **options)

    def run(self, body, **sampling):
        prompt = self.render(body) if isinstance(body, str | dict) else body
        return list(self.client.generate(prompt, **sampling))

    def forced(self, text, **sampling):
        """Makes the model say `text`."""
        return self.run("Hi", structured_output={"regex": text}, max_tokens=60, **sampling)

    def idle(self):
        wait_for(lambda: not self.service.running() and not self.client.model_info().open_calls, 15)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    order = json.dumps([SMOLLM, QUESTIONS])
    expected = json.loads(
        subprocess.check_output([sys.executable, "-c", REFERENCE], input=order, text=True)
    )
    events, adapter = KvEvents(folder), make_adapter(folder / "noise")
    shared = *HERMES, "--lora-modules", f"noise={adapter}"
    own = ["--enable-lora", "--lora-target-modules", "o_proj", "--max-concurrency", "4"]
    own += ["--max-model-len", "2400", "--max-num-batched-tokens", "200", "--max-num-seqs", "8"]
    own += ["--override-generation-config", '{"temperature": 0}', *events.flags]
    own += ["--prefix-caching-hash-algo", "sha256_cbor", *faulty_parser.FLAGS]
    with together(Sidecar(SMOLLM, *shared), Generator(SMOLLM, *shared, *own)) as servers:
        yield Rig(*servers, events, expected)


def test_greedy_output_equals_transformers_alone_and_at_once(rig):
    def answer(question):
        return ids_of(rig.run(question, temperature=0, max_tokens=16))

    assert answer(QUESTIONS[0]) == rig.expected[0]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(answer, QUESTIONS)) == rig.expected
    assert "for trying out and testing" in rig.service.log


def test_the_engines_own_account_of_its_start_is_in_the_log(rig):
    assert "KV cache size" in rig.service.log


def test_a_gpu_can_be_required():
    listeners = "--grpc", "127.0.0.1:0", "--http", "off"
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
    status, _, err = tokenside("generate", SMOLLM, "--require-gpu", *listeners, env=hidden)
    assert status == 1
    assert "torch finds no GPU" in err


def test_token_ids_alone_and_the_closing_figures(rig):
    prompt = RenderedPrompt(token_ids=rig.render(QUESTIONS[2]).token_ids)
    for _ in range(2):
        *earlier, last = replies = rig.run(prompt, max_tokens=3, logprobs=2)
    assert ids_of(replies) == rig.expected[2][:3]
    assert [choice.finish_reason for reply in replies for choice in reply.choices][-2:] == [
        "",
        "length",
    ]
    assert not any(reply.HasField("usage") for reply in earlier)
    size = len(prompt.token_ids)
    usage = last.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (
        size,
        3,
        (size - 1) // 128 * 128,
    )
    assert last.time_to_first_token_seconds > 0
    best, second = replies[0].choices[0].logprobs[0].tokens
    assert best.token_id == rig.expected[2][0]
    assert 0 > best.logprob > second.logprob


def test_the_call_wins_over_the_client_and_the_client_over_the_operator(rig):
    greedy, hot = rig.expected[1][:6], chat(QUESTIONS[1], temperature=2, seed=1, max_tokens=6)
    assert ids_of(rig.run(chat(QUESTIONS[1], max_tokens=6))) == greedy  # The operator's.
    sampled = ids_of(rig.run(hot))
    assert ids_of(rig.run(hot)) == sampled != greedy
    assert ids_of(rig.run(hot, temperature=0, max_tokens=2)) == greedy[:2]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert ids_of(rig.run(hot, max_tokens=2, **narrow)) == greedy[:2]


def test_bias_penalties_and_stop_ids(rig):
    assert ids_of(rig.run("Hi", logit_bias={500: 100}, max_tokens=3)) == [500] * 3
    stopped = rig.run("Hi", logit_bias={500: 100}, stop_token_ids=[500], max_tokens=3)
    assert (ids_of(stopped), stopped[-1].choices[0].finish_reason) == ([500], "stop")
    prompt = RenderedPrompt(token_ids=rig.sidecar.client.tokenize(" cat" * 20))
    assert len(set(ids_of(rig.run(prompt, max_tokens=2)))) == 1  # Two line breaks.
    for penalty in ({"repetition_penalty": 2}, {"frequency_penalty": 2, "presence_penalty": 2}):
        assert len(set(ids_of(rig.run(prompt, max_tokens=2, **penalty)))) == 2


def test_the_manuals_example(rig, capsys):
    page = (Path(__file__).parent.parent / "docs/generation.md").read_text()
    program = page.split("```python")[1].split("```")[0]
    program = program.replace("127.0.0.1:50051", rig.sidecar.address)
    exec(program.replace("127.0.0.1:50052", rig.service.address), {})
    assert "Paris" in capsys.readouterr().out


def test_two_choices(rig):
    replies = rig.run(
        "Tell a story.", n=2, temperature=1.5, seed=3, max_tokens=6, logit_bias={2: -100}
    )
    assert ids_of(replies, 0) != ids_of(replies, 1)
    assert [len(ids_of(replies, index)) for index in (0, 1)] == [6, 6]
    assert sorted(c.index for reply in replies for c in reply.choices if c.finish_reason) == [0, 1]
    assert replies[-1].usage.completion_tokens == 12


def test_chunks_grow(rig):
    chunking = {"min_tokens": 2, "factor": 2, "max_tokens": 6}
    request = GenerateRequest(prompt=rig.render("Hi"), chunking=chunking)
    replies = rig.run(request, max_tokens=21, logit_bias={2: -100})
    assert [len(reply.choices[0].token_ids) for reply in replies] == [1, 2, 4, 6, 6, 2]


def test_rare_characters_join_to_the_one_shot_text(rig):
    text = "𠮷野 👩‍👩‍👧"
    replies = rig.forced(text)
    assert text_of(replies) == text
    assert any(not choice.text for reply in replies[:-1] for choice in reply.choices)


def test_a_stop_string_that_spans_tokens_does_not_leak(rig):
    assert len(rig.sidecar.client.tokenize("o thr")) > 1
    replies = rig.forced("one two three", stop=["o thr"])
    assert (text_of(replies), replies[-1].choices[0].finish_reason) == ("one tw", "stop")


def test_tool_calls_are_parsed_in_a_stream_and_whole(rig):
    said = '<tool_call>\\n\\{"name": "weather", "arguments": \\{"city": "Oslo"\\}\\}\\n</tool_call>'
    prompt = rig.render(chat("Weather?", tools=[tool()]))
    for whole in (False, True):
        request = GenerateRequest(prompt=prompt, whole=whole)
        replies = rig.run(request, structured_output={"regex": said}, max_tokens=99)
        parts = [
            call for reply in replies for choice in reply.choices for call in choice.tool_calls
        ]
        assert (parts[0].name, bool(parts[0].id)) == ("weather", True)
        assert json.loads("".join(part.arguments for part in parts)) == {"city": "Oslo"}
        assert (text_of(replies, field="content"), replies[-1].choices[0].finish_reason) == (
            "",
            "tool_calls",
        )
        assert (len(replies) == 1) == whole


@pytest.mark.parametrize("whole", [False, True])
def test_a_parser_that_raises_is_not_the_requests_fault(rig, whole):
    logged = len(rig.service.log)
    request = GenerateRequest(prompt=rig.render(chat("Weather?", tools=[tool()])), whole=whole)
    with pytest.raises(CallError, match="INTERNAL"):
        rig.run(
            request, structured_output={"regex": f"Say {faulty_parser.WORD} now"}, max_tokens=20
        )
    log = rig.service.log[logged:]
    assert "ERROR   A call failed" in log
    assert "faulty_parser.py" in log
    assert faulty_parser.WORD not in log
    rig.idle()
    assert rig.run("Hi", max_tokens=1)


def test_an_adapter_is_chosen_by_the_prompt_or_the_call(rig):
    adapted = ids_of(rig.run(chat(QUESTIONS[0], model="noise"), max_tokens=4))
    assert (
        ids_of(rig.run(QUESTIONS[0], lora="noise", max_tokens=4)) == adapted != rig.expected[0][:4]
    )
    assert (
        ids_of(rig.run(chat(QUESTIONS[0], model="noise"), lora="", max_tokens=4))
        == rig.expected[0][:4]
    )
    with pytest.raises(CallError, match="NOT_FOUND"):
        rig.run("Hi", lora="other")


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "tenant"}, {"model": "noise"}], ids=str)
def test_block_hashes_are_the_engines(rig, fields):
    """The engine of the image tests has the default algorithm."""
    how = rig.client.model_info().model.block_hashes
    assert (how.block_size, how.algorithm) == (128, "sha256_cbor")
    prompt = rig.render(chat(prose()[2000:3200], **fields), block_hashes=how)
    assert len(prompt.block_hashes.low_bits) == 2
    rig.run(prompt, max_tokens=1)
    rig.events.wait_for(prompt.block_hashes.low_bits)


def test_cancelling_frees_the_engine(rig):
    stream = rig.client.generate(rig.render("Hi"), **ENDLESS)
    for _ in range(3):
        next(stream)
    assert rig.service.running() == 1
    stream.close()
    rig.idle()
    call = rig.client.channel.unary_stream("/tokenside.v1.GenerationService/Generate")
    request = GenerateRequest(
        prompt=rig.render(prose()[9000:10500]), sampling=ENDLESS | {"max_tokens": 1500}
    )
    early = call(request.SerializeToString())
    wait_for(lambda: rig.client.model_info().open_calls)
    early.cancel()
    rig.idle()
    rig.run("Hi", max_tokens=2)  # The engine's count is that of its last step.
    assert rig.service.running() == 0


def test_abort_and_the_concurrency_limit(rig):
    def begin(name):
        stream = rig.client.generate(
            GenerateRequest(prompt=rig.render("Hi"), request_id=name), **ENDLESS
        )
        assert next(stream).request_id == name
        return stream

    streams = {name: begin(name) for name in "abc"}
    with pytest.raises(CallError, match="ALREADY_EXISTS"):
        begin("a")
    streams["d"] = begin("d")
    with pytest.raises(CallError, match=r"RESOURCE_EXHAUSTED.*--max-concurrency"):
        begin("e")
    for name, stream in streams.items():
        rig.client.abort(name)
        assert list(stream)[-1].choices[0].finish_reason == "abort"
    rig.idle()
    with pytest.raises(CallError, match="NOT_FOUND"):
        rig.client.abort("a")


def test_only_the_parts_of_a_fingerprint_that_matter_must_match(rig):
    prompt = rig.render("Hi")
    assert prompt.fingerprint.dtype != rig.client.model_info().model.fingerprint.dtype
    prompt.fingerprint.template = "other"
    assert rig.run(prompt, max_tokens=1)
    prompt.fingerprint.vocabulary = "other"
    with pytest.raises(CallError, match=r"FAILED_PRECONDITION.*vocabulary"):
        rig.run(prompt)


IDS = {"token_ids": [1, 2, 3]}


def rendered(**params):
    return IDS | {"generation": {"sampling_params_json": json.dumps(params)}}


@pytest.mark.parametrize(
    ("prompt", "sampling", "words"),
    [
        ({}, {}, "empty"),
        ({"token_ids": [1, 49152]}, {}, "out of vocabulary"),
        ({"token_ids": [1] * 2400}, {}, "no room"),
        (
            IDS | {"features": [{"modality": "image", "hash": "a", "length": 1, "source": b"a"}]},
            {},
            "only text",
        ),
        (IDS | {"generation": {"sampling_params_json": "["}}, {}, "not valid JSON"),
        (IDS | {"generation": {"sampling_params_json": '{"seed": 100000000000000000000}'}}, {}, ""),
        (IDS | {"generation": {"request_json": '{"priority": "high"}'}}, {}, "priority"),
        (IDS | {"generation": {"parse_context_json": '{"tools": 5}'}}, {}, "tools"),
        (IDS, {"temperature": -1}, "temperature"),
        (IDS, {"max_tokens": 0}, "max_tokens"),
        (IDS, {"n": 9, "temperature": 1}, "--max-num-seqs"),
        (IDS, {"logit_bias": {10**6: 1}}, "logit_bias"),
        (IDS, {"logit_bias": {5: float("nan")}}, "logit_bias"),
        (IDS, {"logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
        (rendered(allowed_token_ids=[*range(2000)]), {}, "allowed_token_ids"),
        (rendered(min_tokens="some"), {}, "min_tokens"),
        (rendered(bad_words=5), {}, "bad_words"),
        (rendered(min_tokens=1), {"stop_token_ids": range(200), "max_tokens": 2}, "stop_token_ids"),
        (IDS, {"stop_token_ids": [10**6]}, "stop_token_ids"),
        (IDS, {"logprobs": 1000}, "logprobs"),
        (IDS, {"structured_output": {"regex": "("}}, ""),
        (IDS, {"structured_output": {}}, ""),
        (IDS, {"cache_salt": "a/b"}, "cache_salt"),
    ],
    ids=range(23),
)
def test_bad_requests_are_refused(rig, prompt, sampling, words):
    with pytest.raises(CallError, match=f"(?s)INVALID_ARGUMENT.*{words}"):
        rig.run(RenderedPrompt(**prompt), **sampling)
    assert rig.run(RenderedPrompt(**IDS), max_tokens=1)


def test_a_dead_engine_fails_its_streams_and_its_health(rig):
    """After the others that use the engine."""
    stream = rig.client.generate(rig.render("Hi"), **ENDLESS)
    next(stream)
    (core,) = rig.service.cores()
    core.kill()
    with pytest.raises(CallError, match="UNAVAILABLE"):
        list(stream)
    wait_for(lambda: rig.service.health() == 503)
    assert http_call(rig.service.port, "/live")[0] == 503
    with pytest.raises(CallError, match=r"UNAVAILABLE.*died"):
        rig.run("Hi")


def test_a_model_that_the_cpu_cannot_run_is_refused():
    listeners = ("--grpc", "127.0.0.1:0", "--http", "off")
    status, _, err = tokenside(
        "generate", folders.model("qwen2.5-vl"), *listeners, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert status == 1
    assert "cannot run multimodal rotary positions" in err
    assert "Traceback" not in err


def test_the_plugin_leaves_other_processes_alone():
    code = "from vllm.platforms import current_platform as p; print(type(p).__module__)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        .split()[-1]
        .startswith("vllm.")
    )


def test_idle_unload():
    with Generator(SMOLLM, "--idle-unload", "2") as service:
        prompt, answers = RenderedPrompt(token_ids=[504, 3575, 282, 4649, 314]), []
        for _ in range(2):
            assert not service.client.model_info().loaded
            answers.append(
                text_of(list(service.client.generate(prompt, temperature=0, max_tokens=1)))
            )
            wait_for(lambda: not service.client.model_info().loaded)
            wait_for(lambda: not service.cores())
            assert service.health() == 200
        assert answers == [" Paris"] * 2
        family = service.processes()
        service.popen.terminate()
        assert service.popen.wait(30) == 0
        wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
