"""Decides each sampling value: the call's, else the client's, else the operator's or model's."""

from pydantic import TypeAdapter
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.sampling_params import RequestOutputKind, SamplingParams

from ...core.errors import RequestError
from ...core.generation import GenerationRequest
from ..upstream.generation.requests import DEFAULTED_SAMPLING_KEYS
from ..upstream.stock.validators import failing_fast
from .bounds import check_bounds
from .model import EngineModel

_validate = failing_fast(TypeAdapter(SamplingParams).validator)
_validate_ids = failing_fast(TypeAdapter(list[int], config={"title": "stop_token_ids"}).validator)
# A sidecar fills these in from its own defaults, which must give way to this server's.
_DEFAULTED = DEFAULTED_SAMPLING_KEYS | {"max_tokens", "stop_token_ids", "skip_special_tokens"}


def sampling_params(model: EngineModel, request: GenerationRequest) -> SamplingParams:
    # vLLM has already laid --override-generation-config over the model's own.
    defaults = model.serving.default_sampling_params
    unset = set(_DEFAULTED).difference(request.set_by_client)
    if request.rendered_sampling.get("skip_special_tokens") is False:
        unset.discard("skip_special_tokens")  # A parser needs its tags, whoever asked.
    values = {key: value for key, value in request.rendered_sampling.items() if key not in unset}
    values |= {key: defaults[key] for key in unset - {"max_tokens"} if key in defaults}
    values |= request.sampling
    if len(request.token_ids) >= model.info.max_model_len:
        raise RequestError(
            f"The prompt's {len(request.token_ids)} tokens leave no room for an answer in the "
            f"context of {model.info.max_model_len}.",
            "prompt.token_ids",
        )
    values["max_tokens"] = get_max_tokens(
        model.info.max_model_len,
        values.get("max_tokens"),
        len(request.token_ids),
        defaults,
        model.serving.override_max_tokens,
    )
    stops = _validate_ids(values.get("stop_token_ids") or []) + defaults.get("stop_token_ids", [])
    values["stop_token_ids"] = list(dict.fromkeys(stops))
    values["output_kind"] = RequestOutputKind.DELTA
    values["detokenize"] = True
    params = _validate(values)
    check_bounds(params, model.config.scheduler_config.max_num_seqs)
    return params
