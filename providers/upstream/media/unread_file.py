"""A clip or a sound that has not been decoded."""

import copy
from typing import Any

from .pixelless_image import is_pixelless

FOLLOWS = {
    "clips_and_sounds": [
        "vllm.multimodal.media.audio:AudioMediaIO",
        "vllm.multimodal.media.video:VideoMediaIO",
        "vllm.multimodal.media.base:MediaDecodedBudget",
    ],
}

FRAME_LIST_TYPE = "video/jpeg"
"""A data URL of this type holds JPEG files, with commas between them."""
FRAME_LIST_HEAD = f"data:{FRAME_LIST_TYPE};base64,"
File = bytes | str
"""A media file's bytes, or the data URL of a list of frames."""


class UnreadFile:
    def __init__(self, modality: str, file: File, loader: Any) -> None:
        """`loader` is vLLM's, with the request's options."""
        self.modality, self.file, self._loader = modality, file, loader
        self.digest: object = None
        """Of the file, once it has been needed."""
        self.was_taken = False
        """Whether a layout has shown that the file is a clip or a sound."""

    def loader_on(self, budget: Any) -> Any:
        """The item may outlive its request, and that request's budget of decoded bytes."""
        loader = copy.copy(self._loader)
        if self.modality == "audio":
            loader.decoded_budget = budget
        else:
            loader.image_io = copy.copy(loader.image_io)
            loader.image_io.decoded_budget = budget
        return loader

    def decoded(self, budget: Any) -> Any:
        """What vLLM's own loader would have given."""
        return load(self.loader_on(budget), self.file)


def load(loader: Any, file: File) -> Any:
    if isinstance(file, str):
        return loader.load_base64(FRAME_LIST_TYPE, file.partition(",")[2])
    return loader.load_bytes(file)


def is_undecoded(item: object) -> bool:
    """Whether it is an image, a clip or a sound whose file has been left for the layout stage."""
    return type(item) is UnreadFile or is_pixelless(item)
