"""No request kills or freezes the generation service, and its engine never outlives it."""

import json
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenside.client import CallError
from tokenside.v1.prompt_pb2 import RenderedPrompt

from .support.engines import Generator
from .support.examples import examples
from .support.folders import SMOLLM
from .support.processes import wait_for

pytestmark = pytest.mark.engine

ENDLESS = {"max_tokens": 900, "logit_bias": {2: -100}, "temperature": 1}
FLOATS = [0, 1e-320, 1e-46, 1e-38, 1e-30, 1e-6, 0.5, 1, 2, 1e6, 3e38, 1e39, inf, nan, -2, -1e39]
INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 49151, 49152, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64]
ID_LISTS = [[], [2], [2, 2], [-1], [2**31], [2**63], [*range(129)]]
EXTREMES = {
    **dict.fromkeys(
        "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty".split(),  # noqa: SIM905
        FLOATS,
    ),
    **dict.fromkeys(
        """n top_k seed min_tokens logprobs prompt_logprobs prompt_logprob_start stream_interval
        thinking_token_budget routed_experts_prompt_start output_text_buffer_length output_kind
        _eos_token_id""".split(),  # noqa: SIM905
        INTEGERS,
    ),
    **dict.fromkeys(
        """stop_token_ids allowed_token_ids logprob_token_ids trace_decode_token_ids
        _all_stop_token_ids""".split(),  # noqa: SIM905
        ID_LISTS,
    ),
    **dict.fromkeys(
        "ignore_eos flat_logprobs watermarking skip_clone skip_reading_prefix_cache".split(),  # noqa: SIM905
        (True, False),
    ),
    "logit_bias": [{"5": value} for value in FLOATS] + [{str(key): 1} for key in INTEGERS],
    "bad_words": [["a"], ["\0"], [" "], ["<|im_end|>"], ["word " * 2000]],
    "_bad_words_token_ids": [[ids] for ids in ID_LISTS],
    "prompt_logprob_token_ids": [[ids] for ids in ID_LISTS],
    "repetition_detection": [{"max_pattern_size": one, "min_count": one} for one in INTEGERS],
    "extra_args": [{"kv_transfer_params": one} for one in (5, [], "a", {"a": 2**63})],
    "structured_outputs": [{"regex": one} for one in ("", r"[^\s\S]", "a")] + [{"choice": [""]}],
}


@pytest.fixture(scope="module")
def service():
    flags = "--max-model-len 1000 --max-num-seqs 8 --max-num-queued-reqs 6 --max-choices 8"
    with Generator(SMOLLM, *flags.split()) as server:
        yield server


def run(service, **params):
    """As if a client had set them in its request."""
    generation = {"sampling_params_json": json.dumps(params), "set_by_client": [*params]}
    prompt = RenderedPrompt(token_ids=[504, 3575, 3575], generation=generation)
    return list(service.client.generate(prompt, max_tokens=2))


def is_served(service, params):
    try:
        return bool(run(service, **params))
    except CallError as error:
        assert error.code.name == "INVALID_ARGUMENT", (params, error, service.log[-3000:])
        return False


@pytest.mark.parametrize("name", EXTREMES)
def test_each_sampling_value_at_its_extremes(service, name):
    outcomes = [is_served(service, {name: value}) for value in EXTREMES[name]]
    assert len(outcomes) > 1
    assert run(service)


def test_extremes_together(service):
    served = {
        name: [value for value in values if name != "n" or value == 2]
        for name, values in EXTREMES.items()
    }
    served |= {
        "temperature": [0, 1e-6, 2],
        "repetition_penalty": [1e-6, 1e6],
        "top_p": [1e-30, 1],
        "min_tokens": [2],
        "allowed_token_ids": [[2], [5]],
        "stop_token_ids": [[5]],
        "bad_words": [["<|im_end|>"]],
        "logprobs": [1],
        "min_p": [1],
        "top_k": [1],
    }
    names = [name for name, values in served.items() if len(values) <= 4]
    choices = st.sampled_from([(name, value) for name in names for value in served[name]])
    outcomes = []

    @settings(max_examples=examples(40))
    @given(st.lists(choices, min_size=3, max_size=8))
    def fuzz(chosen):
        outcomes.append(is_served(service, dict(chosen)))

    fuzz()
    assert sum(outcomes) > 20


def test_an_impossible_grammar_is_the_requests_fault(service):
    with pytest.raises(CallError, match="INVALID_ARGUMENT"):
        run(service, structured_outputs={"regex": r"[^\s\S]"})


def test_too_many_choices_and_a_busy_engine_are_worth_a_retry(service):
    prompt = RenderedPrompt(token_ids=[504])
    stream = service.client.generate(prompt, n=6, **ENDLESS)
    next(stream)
    for count, reason, code in (
        (3, "OVERLOADED", "RESOURCE_EX"),
        (1, "ENGINE_BUSY", "UNAVAILABLE"),
    ):
        with pytest.raises(CallError, match=code) as caught:
            list(service.client.generate(prompt, n=count, **ENDLESS))
        assert caught.value.reason == reason
    stream.close()
    wait_for(lambda: not service.client.model_info().open_calls)
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda _: run(service, n=3), range(2)))


def test_a_grammars_text_stays_out_of_the_log(service):
    schema = {"type": "json_schema", "json_schema": {"$ref": "x\x1b[31m\nforged"}}
    tag = json.dumps({"type": "structural_tag", "format": schema})
    is_served(service, {"structured_outputs": {"structural_tag": tag}})
    wait_for(lambda: "A library wrote text" in service.log)
    assert "forged" not in service.log
    assert "Engine: " in service.log  # Its own account of its start.


def test_the_engine_dies_with_the_service(service):
    """Last, since it kills the shared service."""
    assert service.cores()
    family = service.processes()
    service.popen.kill()
    service.popen.wait()
    wait_for(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family))
