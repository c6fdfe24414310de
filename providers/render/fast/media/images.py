"""The layouts and hashes of a prompt's images, which were read only as far as their headers."""

from typing import Any

from torch import Tensor
from vllm.multimodal.media import ImageMediaIO
from vllm.renderers import BaseRenderer

from .....core.fast_paths import StepAside
from .....core.limits import check_reply_size
from .....core.requests import Json, Payload
from .....core.settings import Limits
from ....media.image_header import HeaderImageIO
from ....media.named_media import Names
from ....upstream.media.image_families import Size, family_of
from ....upstream.media.image_loader import loads_plainly
from ....upstream.media.light_processor import LightProcessor
from ....upstream.media.media_hashes import media_hashes
from ....upstream.media.pixelless_image import needs_decoding
from ...run import Run
from .decoded_sizes import DecodedSizes
from .expansions import Expansion, Expansions, check_fit

# A file that has to be decoded may turn out to lie on its side, and then takes other tokens.
_MARGIN_FOR_UNREAD_FILES = 1.25
_BASE64_GROWTH = 4 / 3


class ImageLayouts:
    def __init__(
        self, stock: BaseRenderer, light: LightProcessor, limits: Limits, cache_bytes: int
    ) -> None:
        self._processor, self._limits = stock.mm_processor, limits
        self.family = family_of(self._processor)
        self._context = stock.model_config.max_model_len
        self._servers_options = stock.model_config.multimodal_config.mm_processor_kwargs or {}
        self._reply_bytes_a_token = 0.0
        self._expansions = Expansions(self._processor, light, self.family, cache_bytes * 3 // 4)
        self._decoded_sizes = DecodedSizes(cache_bytes // 4)

    def header_reader(self, loader: ImageMediaIO) -> HeaderImageIO:
        return HeaderImageIO(loader, self._limits.max_image_pixels)

    def lay_out(
        self, prompt: Json, names: Names | None, most_tokens: float, payload: Payload, run: Run
    ) -> tuple[list[Expansion], list[str]]:
        """Also gives the images' hashes."""
        images = prompt["multi_modal_data"]["image"]
        options = prompt.get("mm_processor_kwargs") or {}
        takes_options = self.family.takes(options, self._servers_options)
        if not (takes_options and loads_plainly(prompt.get("media_io_kwargs"))):
            raise StepAside("options")
        unread = list(filter(needs_decoding, images))
        expansions = self._expand(images, names, options, run)
        check_fit(
            expansions, most_tokens * (_MARGIN_FOR_UNREAD_FILES if unread else 1), self._context
        )
        if payload == "tensors":
            tokens = sum([one.token_count for one in expansions])
            check_reply_size(tokens * self._reply_bytes_a_token, self._limits)
        if payload == "tensors" or (payload == "metadata" and not self.family.has_all_metadata):
            raise StepAside("tensors")
        if unread:
            for image in unread:
                self._decoded_sizes.fill_in(image, run)
            expansions = self._expand(images, names, options, run)
        return expansions, self._hashes(prompt, options)

    def learn_tensor_size(self, engine_input: Json) -> None:
        """From what the processor has made. A worker's warm-up gives the first figure."""
        items, spans = engine_input["mm_kwargs"], engine_input["mm_placeholders"]
        for item, span in zip(items.get("image", ()), spans.get("image", ()), strict=False):
            tensors = [one.data for one in (item or {}).values() if isinstance(one.data, Tensor)]
            if size := sum([one.nbytes for one in tensors]) * _BASE64_GROWTH / span.length:
                self._reply_bytes_a_token = min(self._reply_bytes_a_token or size, size)

    def _expand(
        self, images: list[Any], names: Names | None, options: Json, run: Run
    ) -> list[Expansion]:
        sent: list[Any] = [None if image is None else image.media.size for image in images]
        sizes: list[Size] = names.first_sizes(sent) if names else sent
        return self._expansions.of(sizes, options, run.report)

    def _hashes(self, prompt: Json, options: Json) -> list[str]:
        images, media_options = prompt["multi_modal_data"]["image"], prompt.get("media_io_kwargs")
        uuids = (prompt.get("multi_modal_uuids") or {}).get("image") or [None] * len(images)
        by_modality = {"image": images}, {"image": uuids}
        return media_hashes(self._processor, *by_modality, options, media_options)["image"]
