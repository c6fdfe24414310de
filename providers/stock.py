"""Builds the stock path: vLLM's `ServingRender`, as `vllm launch render` builds it."""

from argparse import Namespace

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIModelRegistry
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.renderers import BaseRenderer, renderer_from_config
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.renderers.online_renderer import OnlineRenderer

WITH_AND_WITHOUT_TOOLS: tuple[object, ...] = ([{}], None)
"""vLLM may choose another template for a request that has tools."""


class _InspectedHere(registry._LazyRegisteredModel):
    """vLLM inspects a model class in a second interpreter, to keep CUDA out of the first.

    That doubles the first start, which in a container is every start, and there is no CUDA here.
    """

    def inspect_model_cls(self) -> object:
        return registry._ModelInfo.from_model_cls(self.load_model_cls())


def inspect_models_here() -> None:
    models = registry.ModelRegistry.models
    for name, entry in models.items():
        if type(entry) is registry._LazyRegisteredModel:
            models[name] = _InspectedHere(entry.module_name, entry.class_name)


def load_config(flags: Namespace, processor_cache_bytes: int) -> VllmConfig:
    engine_args = AsyncEngineArgs.from_cli_args(flags)
    engine_args.renderer_num_workers = 1  # Each one costs a copy of the tokenizer.
    # Never zero: with no cache of any kind, vLLM gives counters in place of media hashes.
    engine_args.mm_processor_cache_gb = max(processor_cache_bytes, 1024) / (1 << 30)
    inspect_models_here()
    model_config = engine_args.create_model_config()
    model_config.quantization = None  # Its checks ask for a GPU.
    return VllmConfig(
        model_config=model_config,
        structured_outputs_config=engine_args.create_structured_outputs_config(),
    )


def load_renderer(config: VllmConfig, hash_model: str) -> BaseRenderer:
    renderer = renderer_from_config(config)
    if (processor := renderer.mm_processor) is not None:
        processor.info.get_hf_processor()  # Loaded before the fork, so that workers share it.
        if hash_model != config.model_config.model:
            algorithm = config.model_config.multimodal_config.mm_hasher_algorithm
            processor._get_base_mm_hashes = lambda it: it.get_mm_hashes(hash_model, algorithm)
    return renderer


def build_serving(flags: Namespace, renderer: BaseRenderer) -> ServingRender:
    config = renderer.model_config
    names = flags.served_model_name or [flags.model]
    models = OpenAIModelRegistry(config, [BaseModelPath(name, flags.model) for name in names])
    for number, lora in enumerate(flags.lora_modules or (), 1):
        models.lora_requests[lora.name] = LoRARequest(lora.name, number, lora.path)
    online = OnlineRenderer(
        config,
        renderer,
        request_logger=None,
        chat_template=load_chat_template(flags.chat_template),
        chat_template_content_format=flags.chat_template_content_format,
        default_chat_template_kwargs=resolve_default_chat_template_kwargs(
            flags, config.tokenizer_mode
        ),
        trust_request_chat_template=flags.trust_request_chat_template,
        trust_request_mm_kwargs=flags.trust_request_mm_kwargs,
        enable_auto_tools=flags.enable_auto_tool_choice,
        exclude_tools_when_tool_choice_none=flags.exclude_tools_when_tool_choice_none,
        tool_parser=flags.tool_call_parser,
        tool_strict_level=flags.tool_strict_level,
        # Some models bring a reasoning parser of their own.
        reasoning_parser=flags.reasoning_parser
        or renderer.config.structured_outputs_config.reasoning_parser,
        reasoning_effort_map=flags.reasoning_effort_map,
    )
    return ServingRender(
        models, online, disabled_thinking_effort=flags.anthropic_disabled_thinking_effort
    )


def chat_templates(renderer: BaseRenderer, source: str | None) -> list[str | None]:
    """An `HfRenderer`'s template with tools and without. `source` is `--chat-template`."""
    return [
        resolve_chat_template(renderer.tokenizer, source, tools, model_config=renderer.model_config)
        for tools in WITH_AND_WITHOUT_TOOLS
    ]
