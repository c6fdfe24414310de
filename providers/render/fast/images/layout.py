"""Lays out a prompt whose images were read only as far as their headers."""

from math import inf, prod
from typing import Any

from torch import Tensor
from vllm.multimodal.media import ImageMediaIO
from vllm.renderers import BaseRenderer, TokenizeParams

from .....core.errors import Reason, RequestError
from .....core.fast_paths import StepAside
from .....core.limits import check_reply_size, most_tokens_of_a_count
from .....core.packed_ids import pack
from .....core.requests import Json, Payload
from .....core.settings import Limits
from ....media.image_header import HeaderImageIO
from ....media.named_media import Names
from ....upstream.media.image_families import Size, family_of
from ....upstream.media.image_loader import loads_plainly
from ....upstream.media.image_processor import PixellessProcessor
from ....upstream.media.media_hashes import media_hashes
from ....upstream.media.pixelless_image import decoded, is_pixelless, needs_decoding
from ....upstream.stock.refusals import blaming_the_request
from ...memory.plain_data import exact_bytes
from ...run import Run
from .decoded_sizes import DecodedSizes
from .expansions import Expansion, Expansions
from .splice import splice

# A file that has to be decoded may turn out to lie on its side, and then takes other tokens.
_MARGIN_FOR_UNREAD_FILES = 1.25
_BASE64_GROWTH = 4 / 3


class ImageLayout:
    def __init__(self, stock: BaseRenderer, limits: Limits, cache_bytes: int) -> None:
        processor = stock.mm_processor
        if not processor.info.allowed_mm_limits.get("image"):
            raise StepAside("the model takes no images")
        self.family = family_of(processor)
        self._processor, self._limits = processor, limits
        self._context = stock.model_config.max_model_len
        self._servers_options = stock.model_config.multimodal_config.mm_processor_kwargs or {}
        self._takes_embeddings = stock.model_config.enable_prompt_embeds
        self._reply_bytes_a_token = 0.0
        self._pixelless = PixellessProcessor(stock)
        self._expansions = Expansions(processor, self._pixelless, self.family, cache_bytes * 3 // 4)
        self._decoded_sizes = DecodedSizes(cache_bytes // 4)

    def header_reader(self, loader: ImageMediaIO) -> HeaderImageIO:
        return HeaderImageIO(loader, self._limits.max_image_pixels)

    def lay_out(
        self, prompt: Json, names: Names | None, params: TokenizeParams, payload: Payload, run: Run
    ) -> Json | None:
        """None for a prompt that has no images from `header_reader`."""
        media, options = prompt["multi_modal_data"], prompt.get("mm_processor_kwargs") or {}
        images = media.get("image")
        if type(images) is not list or (None in images and not names):
            return None
        sent = [image for image in images if image is not None]
        if not all(map(is_pixelless, sent)):
            return None
        if len(media) > 1:
            raise StepAside("other_media")
        takes_options = self.family.takes(options, self._servers_options)
        if not (takes_options and loads_plainly(prompt.get("media_io_kwargs"))):
            raise StepAside("options")
        unread = list(filter(needs_decoding, sent))
        context = min(params.max_total_tokens or inf, most_tokens_of_a_count(self._context))
        margin = _MARGIN_FOR_UNREAD_FILES if unread else 1
        expansions = self._expand(images, names, options, context * margin, run)
        if payload == "tensors":
            tokens = sum([one.token_count for one in expansions])
            check_reply_size(tokens * self._reply_bytes_a_token, self._limits)
        if payload == "tensors" or (payload == "metadata" and not self.family.has_all_metadata):
            raise StepAside("tensors")
        if unread:
            for image in unread:
                self._decoded_sizes.fill_in(image, run)
            expansions = self._expand(images, names, options, context, run)
        hashes, ids = self._hashes(prompt, options), prompt["prompt_token_ids"]
        is_plain = params.truncate_prompt_tokens is None and not self._takes_embeddings
        if is_plain and (made := splice(pack(ids), expansions, hashes)):
            return made
        own = prompt | {"prompt_token_ids": list(ids[:])}
        return self._pixelless.apply(own, [one.processed for one in expansions], hashes, params)

    def with_pixels(self, media: Json, run: Run) -> Json:
        """A prompt's media as they would be without `header_reader`."""
        if type(images := media.get("image")) is not list:
            return media
        for image in filter(is_pixelless, images):
            run.media.before_decoding(prod(image.media.size))
        with blaming_the_request():
            return media | {"image": list(map(decoded, images))}

    def learn_tensor_size(self, engine_input: Json) -> None:
        """From what the processor has made. A worker's warm-up gives the first figure."""
        items, spans = engine_input["mm_kwargs"], engine_input["mm_placeholders"]
        for item, span in zip(items.get("image", ()), spans.get("image", ()), strict=False):
            tensors = [one.data for one in (item or {}).values() if isinstance(one.data, Tensor)]
            if size := sum([one.nbytes for one in tensors]) * _BASE64_GROWTH / span.length:
                self._reply_bytes_a_token = min(self._reply_bytes_a_token or size, size)

    def _expand(
        self, images: list[Any], names: Names | None, options: Json, most_tokens: float, run: Run
    ) -> list[Expansion]:
        """Refuses images that cannot fit. So does vLLM, but only after all the pixel work."""
        sent: list[Any] = [None if image is None else image.media.size for image in images]
        sizes: list[Size] = names.first_sizes(sent) if names else sent
        expansions = self._expansions.of(sizes, options, run.report)
        count = sum([one.token_count for one in expansions])
        if count > most_tokens:
            raise RequestError(
                f"The images take {count} tokens, and the model's maximum context length is "
                f"{self._context}. Send fewer or smaller images.",
                reason=Reason.LIMIT_EXCEEDED,
            )
        return expansions

    def _hashes(self, prompt: Json, options: Json) -> list[str]:
        """An image that comes back with its message keeps its hash."""
        images, media_options = prompt["multi_modal_data"]["image"], prompt.get("media_io_kwargs")
        uuids = (prompt.get("multi_modal_uuids") or {}).get("image") or [None] * len(images)

        def hashes_of(some: list[Any], their_uuids: list[str | None]) -> list[str]:
            by_modality = {"image": some}, {"image": their_uuids}
            return media_hashes(self._processor, *by_modality, options, media_options)["image"]

        if not self.family.tested:
            return hashes_of(images, uuids)
        key = exact_bytes((options, media_options))
        hashes: list[Any] = [None if one is None else one.media.hash_for(key) for one in images]
        if new := [index for index, known in enumerate(hashes) if known is None]:
            some, their_uuids = [images[at] for at in new], [uuids[at] for at in new]
            made = hashes_of(some, their_uuids)
            for index, image, image_hash in zip(new, some, made, strict=True):
                hashes[index] = image_hash
                if image is not None:
                    image.media.keep_hash(key, image_hash)
        return hashes
