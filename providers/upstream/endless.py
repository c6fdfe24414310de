"""vLLM's serving classes for a model whose context has no end, to count a prompt of any length."""

import copy

from vllm.entrypoints.scale_out.render.serving import ServingRender

_NO_END = 1 << 30


def without_context_limit(stock: ServingRender) -> ServingRender:
    """`stock` stays as it is."""
    serving, config = copy.copy(stock), copy.copy(stock.model_config)
    config.max_model_len = _NO_END
    serving.online_renderer = copy.copy(stock.online_renderer)
    serving.model_config = serving.online_renderer.model_config = config
    return serving
