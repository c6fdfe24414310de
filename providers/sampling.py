"""Tells the sampling settings that a client chose from those that are defaults."""

from pydantic import BaseModel
from vllm.sampling_params import SamplingParams

_SAME_NAME = frozenset(SamplingParams.__struct_fields__)
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "response_format": "structured_outputs",
    "vllm_xargs": "extra_args",
}


def set_by_client(request: BaseModel) -> list[str]:
    """Keys of `SamplingParams`. What a parser set for the client's tools counts as the client's."""
    values = vars(request)
    keys = {
        _RENAMED.get(key, key) for key in request.model_fields_set if values.get(key) is not None
    }
    return sorted(keys & _SAME_NAME)
