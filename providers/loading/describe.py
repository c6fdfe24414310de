"""Describes a loaded model: its names, limits and fingerprint."""

import hashlib
import json
import logging
from argparse import Namespace
from dataclasses import asdict

import msgspec
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers import BaseRenderer

from ...core.engine_match import RenderFingerprint
from ...core.errors import explain
from ...core.requests import BlockHashing, Json
from ...core.results import Fingerprint, ModelInfo
from ..upstream.stock.template_settings import chat_templates, template_setting
from .optional import if_possible

log = logging.getLogger(__name__)


def describe(serving: ServingRender, hash_model: str) -> ModelInfo:
    online, config = serving.online_renderer, serving.model_config
    processor = online.renderer.mm_processor
    limits = processor.info.allowed_mm_limits if processor else {}
    return ModelInfo(
        model=serving.models.base_model_paths[0].model_path,
        served_names=[path.name for path in serving.models.base_model_paths],
        loras={name: lora.lora_path for name, lora in serving.models.lora_requests.items()},
        max_model_len=config.max_model_len,
        modalities=["text", *(modality for modality, count in limits.items() if count)],
        vllm_version=vllm.__version__,
        fingerprint=Fingerprint(
            vocabulary=_digest(sorted(online.renderer.get_tokenizer().get_vocab().items())),
            template=if_possible("the template's digest", lambda: _digest(_template(serving)))
            or "",
            hash_model=_digest([hash_model, config.multimodal_config.mm_hasher_algorithm])
            if processor
            else "",
            processor=_digest(_processor(online.renderer)) if processor else "",
            dtype=str(config.dtype).removeprefix("torch."),
        ),
        render_fingerprint=if_possible(
            "the render fingerprint", lambda: _render_fingerprint(online.renderer)
        ),
        reads_clock=not if_possible("the check for a clock", lambda: _has_no_clock(serving)),
    )


def hashing_of(flags: Namespace, config: VllmConfig) -> BlockHashing:
    try:
        from ..upstream.blocks.hash_settings import hashing_by_flags, speculative_config

        return hashing_by_flags(flags, config, speculative_config(flags, config))
    except Exception as error:  # A draft model may be on the engines' disks alone.
        log.warning("Calls for block hashes must set their own sizes: %s", explain(error))
    given = vars(flags)
    return BlockHashing(
        algorithm=flags.prefix_caching_hash_algo,
        tower_lora=bool(given.get("enable_tower_connector_lora")),
        lookahead_is_unknown=any(
            map(given.get, ("speculative_config", "spec_method", "spec_model"))
        ),
    )


def _render_fingerprint(renderer: BaseRenderer) -> Json | None:
    """Found now, while the files are those that were loaded. vLLM has one since 0.36."""
    if (fingerprint := getattr(renderer, "fingerprint", None)) is None:
        return None
    msgspec.convert(reply := asdict(fingerprint), RenderFingerprint)  # Raises for another shape.
    return reply


def _has_no_clock(serving: ServingRender) -> bool:
    """Harmony prints the date, a template may ask for it, and a model's own code is unknown."""
    online = serving.online_renderer
    modules = [kind.__module__ for kind in type(online.renderer.tokenizer).__mro__]
    has_own_code = any(name.startswith("transformers_modules") for name in modules)
    asks_for_it = any("strftime_now" in (source or "") for source in chat_templates(serving))
    return not (online.use_harmony or has_own_code or asks_for_it)


def _template(serving: ServingRender) -> object:
    online = serving.online_renderer
    harmony = envs.VLLM_SYSTEM_START_DATE, envs.VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
    return [
        type(online.renderer).__name__,
        chat_templates(serving),
        template_setting(serving, "chat_template_content_format"),
        template_setting(serving, "default_chat_template_kwargs") or {},
        template_setting(serving, "reasoning_effort_map") or {},
        template_setting(serving, "exclude_tools_when_tool_choice_none"),
        *(harmony if online.use_harmony else ()),
    ]


def _processor(renderer: BaseRenderer) -> object:
    media = vars(renderer.model_config.multimodal_config)
    return [
        renderer.model_config.hf_image_processor_config,
        media.get("mm_processor_kwargs") or {},
        media.get("media_io_kwargs") or {},
        bool(media.get("mm_device_do_normalize")),
        media.get("video_pruning_rate"),
    ]


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
