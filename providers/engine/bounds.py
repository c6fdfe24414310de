"""The sampling values that the engine can hold. vLLM lets others through, and then dies of them."""

import msgspec
from vllm.sampling_params import SamplingParams

from ...core.errors import RequestError

_INT32, _INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
# Logits are float32, and are divided by the penalty and then by a temperature as low as 0.01.
_RANGES: dict[str, tuple[float, float]] = {
    "repetition_penalty": (1e-6, 1e6),
    "top_p": (1e-30, 1),
    "seed": _INT64,
    "top_k": _INT64,
    "thinking_token_budget": _INT32,
    "stream_interval": _INT32,
    "routed_experts_prompt_start": (0, _INT32[1]),
}
_MOST_ENTRIES = {"logit_bias": 1024, "allowed_token_ids": 1024}
_MOST_STOP_IDS_WITH_MIN_TOKENS = 100  # The engine has room for 128, and adds the model's own.


def check_bounds(params: SamplingParams, most_choices: int) -> None:
    if params.n > most_choices:
        raise RequestError(f"n is {params.n}, and --max-num-seqs is {most_choices}.", "sampling.n")
    for name, (least, most) in _RANGES.items():
        value = getattr(params, name)
        if value is not None and not least <= value <= most:
            raise _wrong(name, f"must be from {least} to {most}")
    sizes = _MOST_ENTRIES
    if params.min_tokens:
        sizes = sizes | {"stop_token_ids": _MOST_STOP_IDS_WITH_MIN_TOKENS}
    for name, most in sizes.items():
        if (size := len(getattr(params, name) or ())) > most:
            raise _wrong(name, f"has {size} tokens, and the limit is {most}")
    if not all(-100 <= bias <= 100 for bias in (params.logit_bias or {}).values()):
        raise _wrong("logit_bias", "must be from -100 to 100")
    try:
        msgspec.msgpack.encode(params, enc_hook=str)  # As vLLM does on the way into the engine.
    except OverflowError:
        raise RequestError("A sampling value does not fit 64 bits.", "sampling") from None


def _wrong(name: str, how: str) -> RequestError:
    return RequestError(f"{name} {how}.", f"sampling.{name}")
