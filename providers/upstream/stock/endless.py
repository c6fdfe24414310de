"""vLLM's serving classes for a model whose context has no end, to count a prompt of any length."""

import copy

from vllm.config import ModelConfig
from vllm.entrypoints.scale_out.render.serving import ServingRender

_NO_END = 1 << 30


def without_context_limit(stock: ServingRender) -> ServingRender:
    """`stock` stays as it is."""
    serving, config = copy.copy(stock), endless_config(stock.model_config)
    serving.online_renderer = copy.copy(stock.online_renderer)
    serving.online_renderer.renderer = copy.copy(stock.online_renderer.renderer)
    serving.model_config = serving.online_renderer.model_config = config
    return serving


def endless_config(stock: ModelConfig) -> ModelConfig:
    config = copy.copy(stock)
    config.max_model_len = _NO_END
    return config
