"""Builds the stock path: vLLM's `ServingRender`, as `vllm launch render` builds it."""

import copy
from argparse import Namespace

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers import BaseRenderer

from ..upstream.stock.app_state import render_app_state
from ..upstream.stock.serving import keep_masks
from .adapters import declared_adapters
from .optional import if_possible, needed_for

FOLLOWS = {
    "stock": [
        "vllm.entrypoints.launchers.render.entry:run_launch_fastapi",
    ],
}


def skip_model_inspection() -> None:
    """Saves a second interpreter's start. Only for a process that will never use CUDA."""

    def apply() -> None:
        from ..upstream.start_up.model_inspection import inspect_models_here

        inspect_models_here()

    if_possible("the quick inspection of the model", apply)


def load_config(flags: Namespace, processor_cache_bytes: int) -> VllmConfig:
    engine_args = AsyncEngineArgs.from_cli_args(flags)
    engine_args.renderer_num_workers = 1  # Each one costs a copy of the tokenizer.
    # Never zero: with no cache of any kind, vLLM gives counters in place of media hashes.
    engine_args.mm_processor_cache_gb = max(processor_cache_bytes, 1024) / (1 << 30)
    skip_model_inspection()
    model_config = engine_args.create_model_config()
    model_config.quantization = None  # Its checks ask for a GPU.
    outputs = copy.copy(engine_args.structured_outputs_config)  # It may name a reasoning parser.
    return VllmConfig(model_config=model_config, structured_outputs_config=outputs)


def load_serving(config: VllmConfig, flags: Namespace, hash_model: str) -> ServingRender:
    """The result also holds `app_state`, which has vLLM's objects for the other routes."""
    state = render_app_state(config, flags)
    serving = state.serving_render
    serving.app_state = state
    serving.models.lora_requests.update(declared_adapters(flags))
    keep_masks(serving)
    renderer = serving.online_renderer.renderer
    load_processor(renderer)
    if renderer.mm_processor is not None and hash_model != config.model_config.model:
        with needed_for("--hash-model"):
            from ..upstream.media.media_hashes import hash_media_as

            hash_media_as(renderer.mm_processor, hash_model)
    return serving


def load_processor(renderer: BaseRenderer) -> None:
    """Call before the fork, so that workers share it."""
    if renderer.mm_processor is not None:
        renderer.mm_processor.info.get_hf_processor()
