"""Tells the sampling settings that a client chose from those that are defaults."""

from pydantic import BaseModel
from vllm.sampling_params import SamplingParams

_SAME_NAME = frozenset(SamplingParams.__struct_fields__)
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "response_format": "structured_outputs",
    "vllm_xargs": "extra_args",
}


def set_by_client(request: BaseModel) -> list[str]:
    """Keys of `SamplingParams`. What a parser set for the client's tools counts as the client's."""
    values = vars(request)
    keys = {
        _RENAMED.get(key, key) for key in request.model_fields_set if values.get(key) is not None
    }
    if values.get("max_tokens") is not None:
        keys.add("max_tokens")  # A completion's default of 16 belongs to its API, not to a server.
    return sorted(keys & _SAME_NAME)
