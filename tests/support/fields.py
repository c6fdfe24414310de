"""For each field of vLLM's request models, a request that sets it, on SmolLM2."""

import base64
import io

import torch

from .bodies import chat, tool

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_JSON = {"name": "a", "schema": SCHEMA}
_WARM = {"temperature": 1, "seed": 3}
_BEGUN = chat("Count.", {"role": "assistant", "content": "One, two,"}, add_generation_prompt=False)
_ENDS_AT_ONCE = {"logit_bias": {"2": 100}}


def _embeddings():
    torch.save(torch.zeros(2, 576), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


# A field: its value, and perhaps the other fields with which it shows.
_COMMON = {
    "allowed_token_ids": [[500, 600]],
    "add_generation_prompt": [False],
    "add_special_tokens": [True],
    "bad_words": [["The", " Paris"]],
    "cache_salt": ["tenant"],
    "chat_template": ["{{ messages }}"],
    "chat_template_kwargs": [{"a": 1}],
    "continue_final_message": [True, _BEGUN],
    "documents": [[{"title": "a", "text": "b"}]],
    "ec_transfer_params": [{"a": 1}],
    "frequency_penalty": [2],
    "ignore_eos": [True, _ENDS_AT_ONCE],
    "include_reasoning": [False],
    "include_stop_str_in_output": [True, {"stop": ["a"]}],
    "kv_transfer_params": [{"do_remote_decode": True}],
    "length_penalty": [2.0],
    "logit_bias": [{"500": 100}],
    "logprob_token_ids": [[500, 600], {"logprobs": True}],
    "max_tokens": [1],
    "max_completion_tokens": [1],
    "media_io_kwargs": [{"image": {"image_mode": "L"}}],
    "metadata": [{"user_id": "a"}],
    "min_p": [0.9, _WARM],
    "min_tokens": [2, _ENDS_AT_ONCE],
    "mm_payload": ["none"],
    "mm_processor_kwargs": [{"a": 1}],
    "model": ["other"],
    "n": [2, _WARM],
    "parallel_tool_calls": [False],
    "presence_penalty": [2],
    "priority": [1],
    "prompt_logprobs": [1],
    "reasoning_effort": ["low"],
    "repetition_detection": [{"max_pattern_size": 1, "min_count": 2}, {"logit_bias": {"500": 100}}],
    "repetition_penalty": [2],
    "request_id": ["mine"],
    "response_format": [{"type": "json_schema", "json_schema": _JSON}],
    "return_mm_kwargs": [False],
    "return_prompt_text": [True],
    "return_token_ids": [True],
    "return_token_offsets": [True],
    "return_tokens_as_token_ids": [True, {"logprobs": True}],
    "return_weight_versions": [True],
    "routed_experts_prompt_start": [1],
    "seed": [4, {"temperature": 1}],
    "session_id": ["a"],
    "skip_special_tokens": [False, {"logit_bias": {"1": 100}}],
    "spaces_between_special_tokens": [False],
    "stop": [["a"]],
    "stop_token_ids": [[500], {"logit_bias": {"500": 100}}],
    "stream": [True],
    "stream_interval": [2, {"stream": True}],
    "stream_options": [{"include_usage": True, "continuous_usage_stats": True}, {"stream": True}],
    "structured_outputs": [{"choice": ["Oslo"]}],
    "temperature": [1.5, {"seed": 3}],
    "thinking_token_budget": [1],
    "top_k": [2, _WARM],
    "top_p": [0.5, _WARM],
    "truncate_prompt_tokens": [3],
    "truncation_side": ["right", {"truncate_prompt_tokens": 3}],
    "use_beam_search": [True],
    "user": ["a"],
    "vllm_xargs": [{"a": 1}],
    "watermarking": [False],
}
_WEATHER = {"name": "weather", "description": "Looks it up"}
FIELDS = {
    "chat": _COMMON
    | {
        "messages": [chat("Hello")["messages"]],
        "echo": [True, _BEGUN | {"continue_final_message": True}],
        "logprobs": [True],
        "top_logprobs": [2, {"logprobs": True}],
        "tools": [[tool()]],
        "tool_choice": ["none", {"tools": [tool()]}],
    },
    "completion": _COMMON
    | {
        "prompt": [[[9, 10], [11]]],
        "echo": [True, {"logprobs": 1, "truncate_prompt_tokens": 3}],
        "logprobs": [2],
        "logprob_token_ids": [[500, 600], {"logprobs": 0}],
        "return_tokens_as_token_ids": [True, {"logprobs": 1}],
        "suffix": ["a"],
        "prompt_embeds": [_embeddings()],
    },
    "messages": _COMMON
    | {
        "messages": [chat("Hello")["messages"]],
        "min_p": [0.9],
        "output_config": [{"format": {"type": "json_schema", "schema": SCHEMA}}],
        "stop_sequences": [["a"]],
        "system": ["Answer in French."],
        "temperature": [0.001],
        "thinking": [{"type": "disabled"}],
        "tools": [[_WEATHER | {"input_schema": SCHEMA}]],
        "tool_choice": [{"type": "none"}, {"tools": [_WEATHER | {"input_schema": SCHEMA}]}],
        "top_k": [1, {"temperature": 1}],
        "top_p": [0.01, {"temperature": 1}],
    },
    "responses": _COMMON
    | {
        "background": [True],
        "enable_response_messages": [True],
        "include": [["message.output_text.logprobs"]],
        "input": [chat("Hello")["messages"]],
        "instructions": ["Answer in French."],
        "max_output_tokens": [1],
        "max_tool_calls": [1],
        "previous_input_messages": [[{"role": "user", "content": "Hi"}]],
        "previous_response_id": ["resp_a"],
        "prompt": [{"id": "a"}],
        "prompt_cache_key": ["a"],
        "prompt_cache_options": [{}],
        "prompt_cache_retention": ["24h"],
        "reasoning": [{"effort": "low"}],
        "safety_identifier": ["a"],
        "service_tier": ["flex"],
        "store": [True],
        "text": [{"format": {"type": "json_schema", **_JSON}}],
        "tools": [[_WEATHER | {"type": "function", "parameters": SCHEMA}]],
        "tool_choice": ["none"],
        "top_logprobs": [2, {"include": ["message.output_text.logprobs"]}],
        "truncation": ["auto"],
    },
}
REFUSED = {
    ("chat", "return_prompt_text"),
    ("chat", "use_beam_search"),
    ("completion", "use_beam_search"),
    ("responses", "background"),
    ("responses", "enable_response_messages"),
    ("responses", "previous_response_id"),
    ("responses", "store"),
}
"""By the gateway, and not by stock vLLM, or not alike."""


def setting(api, field):
    value, *others = FIELDS[api][field]
    return (others[0] if others else {}) | {field: value}
