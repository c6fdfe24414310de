"""Describes a loaded model: its names, limits and fingerprint."""

import hashlib
import json
import logging
from argparse import Namespace

import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.renderers import BaseRenderer
from vllm.renderers.online_renderer import OnlineRenderer

from ...core.errors import explain
from ...core.requests import BlockHashing
from ...core.results import Fingerprint, ModelInfo
from .stock import chat_templates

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
            template=_digest(_template(online)),
            hash_model=_digest([hash_model, config.multimodal_config.mm_hasher_algorithm])
            if processor
            else "",
            processor=_digest(_processor(online.renderer)) if processor else "",
            dtype=str(config.dtype).removeprefix("torch."),
        ),
    )


def hashing_of(flags: Namespace, config: VllmConfig) -> BlockHashing:
    try:
        from ..upstream.blocks.hash_settings import hashing_by_flags, speculative_config

        return hashing_by_flags(flags, config, speculative_config(flags, config))
    except Exception as error:  # A draft model may be on the engines' disks alone.
        log.warning("Calls for block hashes must set their own sizes: %s", explain(error))
    return BlockHashing(
        algorithm=flags.prefix_caching_hash_algo,
        tower_lora=flags.enable_tower_connector_lora,
        lookahead_is_unknown=bool(
            flags.speculative_config or flags.spec_method or flags.spec_model
        ),
    )


def _template(online: OnlineRenderer) -> object:
    harmony = envs.VLLM_SYSTEM_START_DATE, envs.VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS
    return [
        type(online.renderer).__name__,
        chat_templates(online),
        online.chat_template_content_format,
        online.default_chat_template_kwargs,
        online.reasoning_effort_map,
        online.exclude_tools_when_tool_choice_none,
        *(harmony if online.use_harmony else ()),
    ]


def _processor(renderer: BaseRenderer) -> object:
    media = renderer.model_config.multimodal_config
    return [
        renderer.model_config.hf_image_processor_config,
        media.mm_processor_kwargs or {},
        media.media_io_kwargs or {},
        bool(media.mm_device_do_normalize),
        media.video_pruning_rate,
    ]


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
