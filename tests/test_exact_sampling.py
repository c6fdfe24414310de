"""A request's settings for generation, against stock vLLM."""

import json

from tokenside.providers.upstream.version import at_least

from .support.bodies import chat
from .support.setups import TEXT_MODELS, on

SETTINGS = [
    {"max_tokens": 7, "temperature": 0, "stop": ["END"], "stop_token_ids": [5], "n": 1},
    {"max_completion_tokens": 9, "max_tokens": 3, "top_p": 0.5, "top_k": 4, "min_p": 0.1},
    {"logit_bias": {"5": -3}, "presence_penalty": 1, "repetition_penalty": 1.1, "priority": 3},
    {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True},
    {"response_format": {"type": "json_object"}},
    {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": {"type": "object"}},
        }
    },
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"kv_transfer_params": {"do_remote_decode": True}, "vllm_xargs": {"a": 1}},
    {"kv_transfer_params": {"prompt_token_ids": [1001, 1002]}},
    {"return_token_offsets": True},
    {"logprobs": True, "top_logprobs": 2, "echo": True},
    {"unknown_field": 1},
]
REFUSED = [
    {"use_beam_search": True},
    {"max_tokens": 0, "echo": False},
    {"max_tokens": 10**9},
    {"temperature": -1},
    {"temperature": "hot"},
    {"stream_options": {"include_usage": True}},
    {"cache_salt": "a/b"},
    {"request_id": 5},
    {"structured_outputs": 5},
    {"vllm_xargs": {"kv_transfer_params": "x"}},
]


@on(*TEXT_MODELS, "no-fast-paths")
def test_generation_settings(pair):
    for fields in SETTINGS:
        aside = {"tokenizer": "offsets"} if "return_token_offsets" in fields else {}
        brings_ids = "prompt_token_ids" in fields.get("kv_transfer_params", ())
        pair.renders(chat("Hi", **fields), aside={"history": "token_ids"} if brings_ids else aside)
        only_for_chats = "logprobs" in fields and at_least(0, 35)
        pair.renders_if(not only_for_chats, {"prompt": "Hi", **fields}, aside=aside)
    for fields in REFUSED:
        pair.refuses(chat("Hi", **fields))
        pair.refuses({"prompt": "Hi", **fields})


@on("qwen2.5")
def test_what_the_client_set_is_marked(pair):
    body = chat("Hi", temperature=0.7, max_completion_tokens=5, seed=None, user="ada")
    generation = pair.client.chat(body, return_generation=True).generation
    assert generation.set_by_client == ["max_tokens", "temperature"]
    assert json.loads(generation.sampling_params_json)["top_k"] == 20  # The model's default.
