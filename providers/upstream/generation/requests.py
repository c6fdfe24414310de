"""The private names that the generation service uses. It runs on vLLM 0.35 and later."""

from typing import Any

from vllm.entrypoints.generate.base import protocol
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.multimodal.processing.processor import MultiModalProcessingResult
from vllm.renderers import BaseRenderer
from vllm.renderers.online_derenderer import OnlineDerenderer
from vllm.renderers.online_renderer import OnlineRenderer

from ....core.requests import Json
from ..version import at_least

DEFAULTED_SAMPLING_KEYS = frozenset(ChatCompletionRequest._DEFAULT_SAMPLING_PARAMS)
"""Those that a chat request takes from the server's defaults if the client leaves them out."""


def parse_whole_answer(
    parsers: OnlineDerenderer,
    chat: ChatCompletionRequest,
    prompt_ids: list[int],
    earlier_calls: int,
    text: str,
    token_ids: list[int],
) -> Any:
    """vLLM's `ChatMessage`, with its reasoning and tool calls."""
    message, _ = parsers._parse_and_assemble(
        parsers.renderer.tokenizer,
        text,
        token_ids,
        chat,
        chat.chat_template_kwargs,
        prompt_ids,
        "assistant",
        earlier_calls,
    )
    return message


def check_media_options(online: OnlineRenderer, options: Json | None, media: Json | None) -> None:
    """Refuses them without `--trust-request-mm-kwargs`."""
    given = {"mm_processor_kwargs": options, "media_io_kwargs": media}
    if at_least(0, 36):
        online.renderer.validate_request_mm_kwargs(**given)
    else:
        trusts = online.trust_request_mm_kwargs
        protocol.validate_request_mm_kwargs(**given, trust_request_mm_kwargs=trusts)


def process_media(
    renderer: BaseRenderer,
    items: dict[str, list[Any]],
    uuids: dict[str, list[str | None]],
    options: Json,
    media_options: Json,
    cached: bool,
) -> MultiModalProcessingResult:
    """The items' tensors, hashes and prompt updates, with no prompt to apply them to."""
    processor = renderer.mm_processor
    inputs = ProcessorInputs(
        [],
        processor.info.parse_mm_data(items),
        uuids,
        hf_processor_mm_kwargs=options,
        media_io_kwargs=media_options,
        cache=renderer._mm_processor_only_cache if cached else None,
    )
    return processor._cached_apply_hf_processor(inputs, TimingContext(enabled=False))


def find_spans(
    renderer: BaseRenderer, token_ids: list[int], processed: MultiModalProcessingResult
) -> dict[str, list[PlaceholderRange]]:
    """Where the items stand in a prompt whose placeholders are already expanded."""
    found = renderer.mm_processor._find_mm_placeholders(token_ids, processed.prompt_updates)
    return {modality: [one.to_range() for one in some] for modality, some in found.items()}


def placeholder_of_tensors(
    renderer: BaseRenderer, modality: str, item: MultiModalKwargsItem
) -> list[int]:
    """The tokens that stand for an item. Raises if its tensors are not enough to find them."""
    processor = renderer.mm_processor
    no_data = processor.info.parse_mm_data({modality: [None]}, validate=False)
    tensors = MultiModalKwargsItems({modality: [item]})
    return processor._get_mm_prompt_updates(no_data, {}, tensors)[modality][0][0].content.full
