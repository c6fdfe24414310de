"""Takes the tensors of one modality's features, if they could be this model's."""

import logging
from io import BytesIO

import torch
from PIL import Image
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.renderers import BaseRenderer
from vllm.v1.serial_utils import MsgpackDecoder

from ...core.errors import explain
from ...core.generation import MediaInput
from ...core.requests import IMAGE_MODALITIES
from ...core.settings import Limits
from ..media.sample_files import sample_clip, sample_sound
from ..upstream.generation.requests import placeholder_of_tensors, process_media
from .sources import Sources
from .tensor_rules import TensorRules

log = logging.getLogger(__name__)

_IMAGE_SIZES = ((64, 64), (700, 190), (500, 900))
_CLIP_SHAPES = ((64, 64, 8), (300, 100, 13), (120, 400, 24))
_SOUND_SECONDS = (1.03, 7.19, 41.3)


class Tensors:
    def __init__(self, renderer: BaseRenderer, modality: str) -> None:
        """Learns the rules from what the real processor makes of a few samples."""
        self._renderer, self._modality = renderer, modality
        self._decoder = MsgpackDecoder(t=MultiModalKwargsItem)
        self._placeholder_ids: set[int] = set()
        self._rules: TensorRules | None = None
        try:
            self._rules = self._learn()
        except Exception as error:
            if modality in IMAGE_MODALITIES:
                raise
            log.warning("A %s is taken only as its source: %s", modality, explain(error))

    def checked(self, feature: MediaInput, token_ids: list[int]) -> MultiModalKwargsItem:
        if self._rules is None:
            raise feature.error("has tensors that cannot be checked. Ask for MEDIA_PAYLOAD_SOURCE")
        span = token_ids[feature.offset : feature.offset + feature.length]
        mask = feature.is_embed or [True] * feature.length
        embedded = {token for token, used in zip(span, mask, strict=True) if used}
        if not embedded <= self._placeholder_ids:
            raise feature.error("has a span that is not on this model's placeholder tokens")
        try:
            item = self._decoder.decode(feature.tensors)
        except Exception as error:
            raise feature.error(f"has tensors that cannot be decoded: {error}") from None
        if fault := self._rules.fault(item, feature.embeddings):
            raise feature.error(f"has wrong tensors: {fault}")
        count = sum(token in self._placeholder_ids for token in span)
        if not self._may_stand_for(item, span) or (self._is_timed and count != feature.embeddings):
            raise feature.error("has a span that is not that of its tensors")
        return item

    @property
    def _is_timed(self) -> bool:
        return self._modality not in IMAGE_MODALITIES

    def _may_stand_for(self, item: MultiModalKwargsItem, span: list[int]) -> bool:
        """The tokens of a clip or a sound follow from no simple rule, so vLLM works them out."""
        if not self._is_timed:
            return True
        return placeholder_of_tensors(self._renderer, self._modality, item) == span

    def _learn(self) -> TensorRules:
        renderer, modality, samples = self._renderer, self._modality, []
        options = renderer.model_config.multimodal_config.media_io_kwargs
        for file in _sample_files(modality):
            loaded = Sources(renderer, options, Limits()).load(modality, file)
            made = process_media(renderer, {modality: [loaded]}, {modality: [None]}, {}, {}, False)
            item, content = made.kwargs[modality][0], made.prompt_updates[modality][0][0].content
            if not self._may_stand_for(item, content.full):
                raise ValueError("its tensors do not tell its tokens")
            ids = torch.tensor(content.full)
            embedded = ids[content.is_embed(content.full)] if content.is_embed else ids
            self._placeholder_ids.update(embedded.tolist())
            samples.append((item, len(embedded)))
        vision = vars(renderer.model_config.hf_config).get("vision_config")
        merged = getattr(vision, "merge_kernel_size", None) or [
            getattr(vision, "spatial_merge_size", 1)
        ]
        return TensorRules(samples, merged[0])


def _sample_files(modality: str) -> list[bytes]:
    if modality == "video":
        return [sample_clip(*shape) for shape in _CLIP_SHAPES]
    if modality == "audio":
        return [sample_sound(seconds, 16_000) for seconds in _SOUND_SECONDS]
    files = [BytesIO() for _ in _IMAGE_SIZES]
    for file, size in zip(files, _IMAGE_SIZES, strict=True):
        Image.new("RGB", size).save(file, "png")
    return [file.getvalue() for file in files]
