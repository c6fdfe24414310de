"""`HfRenderer.render_messages` as two steps: reading the messages, and applying the template."""

from copy import copy
from typing import Any, Literal

import msgspec
from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.chat_utils import parse_chat_messages, parse_chat_messages_async
from vllm.renderers.hf import (
    HfRenderer,
    rebuild_mm_uuids_from_mm_data,
    replace_vision_chunk_video_placeholder,
    resolve_chat_template_content_format,
    safe_apply_chat_template,
)
from vllm.renderers.inputs.preprocess import parse_dec_only_prompt
from vllm.renderers.online_renderer import OnlineRenderer

from ....core.requests import Json
from ..version import at_least

FOLLOWS = {
    "inline": [
        "vllm.renderers.hf:HfRenderer.render_messages",
        "vllm.renderers.hf:HfRenderer.render_messages_async",
        "vllm.renderers.chat_utils.chat_message:parse_chat_messages_async",
    ],
}

_RENDERER_CHOOSES_FORMAT = at_least(0, 35)
Encoder = Literal["jinja", "harmony", "mistral", "deepseek", "piecewise"]
GIVEN_TURNS = ("jinja", "deepseek")
"""The encoders that get the turns which `parse_chat_messages` makes, and no media."""
_OWN_ENCODERS: dict[str, Encoder] = {
    "MistralRenderer": "mistral",
    "DeepseekV32Renderer": "deepseek",
    "DeepseekV4Renderer": "deepseek",
    "DeepseekV41Renderer": "deepseek",
    "ErgoRenderer": "piecewise",
    "InklingRenderer": "piecewise",
    "KimiK3Renderer": "piecewise",
    "Qwen4Renderer": "piecewise",
}


class Conversation(msgspec.Struct):
    turns: list[Json]
    """The messages as a template sees them."""
    media: Json | None = None
    """By modality, the items that were taken out of them."""
    uuids: Json | None = None

    def as_prompt(self, text: str | list[str]) -> Json:
        """`text` may be in pieces. The media are in new lists, which vLLM may change."""
        prompt: Json = {"prompt": text} if type(text) is list else parse_dec_only_prompt(text)
        for key, given in (("multi_modal_data", self.media), ("multi_modal_uuids", self.uuids)):
            if given is not None:
                prompt[key] = {modality: copy(items) for modality, items in given.items()}
        return prompt


def has_two_steps(online: OnlineRenderer) -> bool:
    """Whether nothing else happens in this model's `render_messages`."""
    renderer = online.renderer
    return (
        type(renderer).render_messages is HfRenderer.render_messages
        and not online.use_harmony
        and not renderer.model_config.enable_prompt_embeds
    )


def encoder_of(online: OnlineRenderer) -> Encoder | None:
    """What turns this model's messages into a prompt, if it is one that the fast paths know."""
    if online.use_harmony:
        return "harmony"
    if has_two_steps(online):
        return "jinja"
    if online.model_config.enable_prompt_embeds:
        return None
    return _OWN_ENCODERS.get(type(online.renderer).__name__)


def content_format(renderer: BaseRenderer, params: ChatParams) -> str:
    """Whether the template wants a message's content as a "string" or as "openai" parts."""
    if not isinstance(renderer, HfRenderer):
        return "string" if type(renderer).__name__ == "DeepseekV32Renderer" else "openai"
    if _RENDERER_CHOOSES_FORMAT:
        return renderer._resolve_content_format(params)
    return resolve_chat_template_content_format(
        params.chat_template,
        params.chat_template_kwargs.get("tools"),
        params.chat_template_content_format,
        renderer.tokenizer,
        model_config=renderer.model_config,
    )


async def read_messages(
    renderer: HfRenderer, messages: list[Json], params: ChatParams, may_wait: bool
) -> Conversation:
    arguments: tuple[Any, ...] = (
        messages,
        renderer.model_config,
        content_format(renderer, params),
        params.media_io_kwargs,
        params.mm_processor_kwargs,
    )
    if may_wait:  # The asynchronous call costs more, and only it can wait for a download.
        return Conversation(*await parse_chat_messages_async(*arguments))
    return Conversation(*parse_chat_messages(*arguments))


def apply_template(renderer: HfRenderer, turns: list[Json], params: ChatParams) -> str:
    options = params.get_apply_chat_template_kwargs()
    return safe_apply_chat_template(renderer.model_config, renderer.tokenizer, turns, **options)


def with_vision_chunks(renderer: BaseRenderer, prompt: Json) -> Json:
    """The end of `render_messages`, on a model that has one modality for images and clips."""
    media, uuids = prompt.get("multi_modal_data"), prompt.get("multi_modal_uuids")
    if media is None or uuids is None or not renderer.use_unified_vision_chunk:
        return prompt
    prompt["multi_modal_uuids"] = rebuild_mm_uuids_from_mm_data(uuids, media)
    if type(text := prompt.get("prompt")) in (str, list):
        mark = getattr(renderer.model_config.hf_config, "video_placeholder", None)
        whole = "".join(text) if type(text) is list else text
        if (changed := replace_vision_chunk_video_placeholder(whole, media, mark)) != whole:
            prompt["prompt"] = changed
    return prompt
