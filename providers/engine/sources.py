"""Loads the files of one request's features, as vLLM loads those of a message."""

from typing import Any

import pybase64
from vllm.multimodal.inputs import VisionChunkImage
from vllm.renderers import BaseRenderer, ChatParams

from ...core.limits import past_limit
from ...core.requests import IMAGE_MODALITIES, PART_TYPES, Json
from ...core.settings import Limits
from ...core.supervision import Supervisor
from ..media.decoding_limits import check_before_decoding
from ..media.image_files import pixel_count
from ..upstream.conversations.message_reader import MessageReader
from ..upstream.media.image_loader import image_loader
from ..upstream.media.unread_file import FRAME_LIST_HEAD


class Sources:
    def __init__(self, renderer: BaseRenderer, media_options: Json, limits: Limits) -> None:
        self._limits, self._images = limits, image_loader(media_options)
        self._reader = MessageReader(renderer, ChatParams(media_io_kwargs=media_options), "openai")

    def load(self, modality: str, source: bytes) -> Any:
        """The item as vLLM's message parser hands it to this model's processor."""
        if modality in IMAGE_MODALITIES:
            return self._image(modality, source)
        is_frame_list = modality == "video" and source.startswith(FRAME_LIST_HEAD.encode())
        file = source.decode() if is_frame_list else source
        check_before_decoding(modality, file, self._limits, Supervisor())
        url = file if is_frame_list else f"data:;base64,{pybase64.b64encode_as_string(source)}"
        part = {"type": PART_TYPES[modality], PART_TYPES[modality]: {"url": url}}
        _, added = self._reader.read({"role": "user", "content": [part]})
        return next(item for its_modality, item, _ in added if its_modality == modality)

    def _image(self, modality: str, source: bytes) -> Any:
        if (pixels := pixel_count(source)) > (most := self._limits.max_decoded_pixels):
            what = f"An image has {pixels} pixels, and the limit is {most}"
            raise past_limit(what, "--max-decoded-pixels", "prompt.features")
        image = self._images.load_bytes(source)
        if modality == "image":
            return image
        return VisionChunkImage(type="image", image=image.media, uuid=None)
