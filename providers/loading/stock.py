"""Builds the stock path: vLLM's `ServingRender`, as `vllm launch render` builds it."""

from argparse import Namespace

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers import BaseRenderer, renderer_from_config
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.renderers.online_renderer import OnlineRenderer

from ..upstream.stock.serving import Serving, chat_options, default_template_options, hash_media_as
from ..upstream.stock.token_routes import tokenize_limit
from .adapters import declared_adapters
from .optional import if_possible

WITH_AND_WITHOUT_TOOLS: tuple[object, ...] = ([{}], None)
"""vLLM may choose another template for a request that has tools."""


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
    return VllmConfig(
        model_config=model_config,
        structured_outputs_config=engine_args.create_structured_outputs_config(),
    )


def load_renderer(config: VllmConfig, hash_model: str) -> BaseRenderer:
    renderer = renderer_from_config(config)
    load_processor(renderer)
    if renderer.mm_processor is not None and hash_model != config.model_config.model:
        hash_media_as(renderer.mm_processor, hash_model)
    return renderer


def load_processor(renderer: BaseRenderer) -> None:
    """Call before the fork, so that workers share it."""
    if renderer.mm_processor is not None:
        renderer.mm_processor.info.get_hf_processor()


def build_serving(flags: Namespace, renderer: BaseRenderer) -> ServingRender:
    """It also holds `tokenize_limit`, for the routes that are built on it."""
    config = renderer.model_config
    names = flags.served_model_name or [flags.model]
    models = OpenAIModelRegistry(config, [BaseModelPath(name, flags.model) for name in names])
    models.lora_requests.update(declared_adapters(flags))
    online = OnlineRenderer(
        config,
        renderer,
        chat_template=load_chat_template(flags.chat_template),
        default_chat_template_kwargs=default_template_options(flags, config),
        trust_request_mm_kwargs=flags.trust_request_mm_kwargs,
        **chat_options(flags, renderer),
    )
    serving = Serving(
        models, online, disabled_thinking_effort=flags.anthropic_disabled_thinking_effort
    )
    serving.tokenize_limit = tokenize_limit(flags, config.max_model_len)
    return serving


def takes_chats(online: OnlineRenderer) -> bool:
    needs_template = isinstance(online.renderer, HfRenderer) and not online.use_harmony
    return not needs_template or any(chat_templates(online))


def chat_templates(online: OnlineRenderer) -> list[str | None]:
    """The server's Jinja template for a request with tools, and for one without."""
    renderer, given = online.renderer, online.chat_template
    if not isinstance(renderer, HfRenderer):
        return [given]
    return [
        resolve_chat_template(renderer.tokenizer, given, tools, model_config=renderer.model_config)
        for tools in WITH_AND_WITHOUT_TOOLS
    ]
