"""Images that a client names by a `uuid`.

In vLLM's processor cache a uuid stands for the first image that had it, even in a request that
sends no image. Here the file is kept instead, for all workers, so that any payload can be made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaWithBytes
from vllm.renderers import BaseRenderer

from ...core.errors import Reason, RequestError
from ...core.json_text import check_is_text
from ...core.requests import Json
from ...core.supervision import HEAVY
from ..upstream.image_hashes import image_hashes, is_processed
from ..upstream.image_loader import image_loader
from ..upstream.pixelless_image import is_unjudged
from .connector import DecodingImageIO, RequestMedia, current_media
from .shared_files import SharedFiles, Size


class NamedImages:
    def __init__(self, renderer: BaseRenderer, cache_bytes: int) -> None:
        """Also makes `renderer` use them, for the requests that stock vLLM renders whole."""
        self._renderer, self._files = renderer, SharedFiles(cache_bytes)
        process = renderer.process_for_engine_async

        async def process_with_names(prompt: Json, *arguments: Any, **options: Any) -> Json:
            if prompt.get("multi_modal_data"):
                current_media().supervisor.expect(HEAVY)
            if not (names := self.names_in(prompt)):
                return await process(prompt, *arguments, **options)
            with names.keeping_new_files(prompt):
                engine_input = await process(names.with_first_images(prompt), *arguments, **options)
            names.give_files(prompt, current_media())
            return engine_input

        renderer.process_for_engine_async = process_with_names

    def names_in(self, prompt: Json) -> "Names | None":
        """None if no image has a uuid. Refuses a uuid that is unknown and comes with no image."""
        uuids = (prompt.get("multi_modal_uuids") or {}).get("image") or []
        if uuids.count(None) == len(uuids) or type(images := _images_of(prompt)) is not list:
            return None
        if not all(image is None or isinstance(image, MediaWithBytes) for image in images):
            return None  # Embeddings.
        check_is_text(uuids, "uuid")
        indexes = [index for index, uuid in enumerate(uuids) if uuid is not None]
        hashes = image_hashes(
            self._renderer.mm_processor,
            [None] * len(indexes),
            [uuids[index] for index in indexes],
            prompt.get("mm_processor_kwargs"),
            prompt.get("media_io_kwargs"),
        )
        known = dict(zip(hashes, self._files.sizes(hashes), strict=True))
        for index, name in zip(indexes, hashes, strict=True):
            if images[index] is None and known[name] is None:
                raise _unknown(index)
        by_index = dict(zip(indexes, hashes, strict=True))
        return Names(self._renderer, self._files, uuids, by_index, known)


class Names:
    """One prompt's. A name is vLLM's hash of a uuid, which covers the media options too."""

    def __init__(
        self,
        renderer: BaseRenderer,
        files: SharedFiles,
        uuids: list[str | None],
        by_index: dict[int, str],
        known: dict[str, Size | None],
    ) -> None:
        self._renderer, self._files = renderer, files
        self._uuids, self._by_index, self._known = uuids, by_index, known

    def first_sizes(self, sizes: list[Size | None]) -> list[Any]:
        """From the sizes of the images as they were sent."""
        first = {name: size for name, size in self._known.items() if size}
        return [
            first.setdefault(name, size) if (name := self._by_index.get(index)) else size  # type: ignore[arg-type]
            for index, size in enumerate(sizes)
        ]

    def with_first_images(self, prompt: Json) -> Json:
        """For a prompt whose images are decoded."""
        images = list(_images_of(prompt))
        loader = DecodingImageIO(image_loader(prompt.get("media_io_kwargs")), current_media())
        decoded = {image.original_bytes: image for image in images if image is not None}
        for index, file in enumerate(self._first_files(images)):
            name = self._by_index.get(index)
            if images[index] is None and name and is_processed(self._renderer, name):
                continue
            if file not in decoded:
                decoded[file] = loader.load_bytes(file)
            images[index] = decoded[file]
        return prompt | {"multi_modal_data": prompt["multi_modal_data"] | {"image": images}}

    @contextmanager
    def keeping_new_files(self, prompt: Json) -> Iterator[None]:
        """Goes around the layout. vLLM learns a uuid even if the prompt then proves too long."""
        try:
            yield
        except (RequestError, VLLMValidationError) as error:
            if isinstance(error, VLLMValidationError) or error.reason is Reason.LIMIT_EXCEEDED:
                self._keep(_images_of(prompt))
            raise
        self._keep(_images_of(prompt))

    def give_files(self, prompt: Json, media: RequestMedia) -> None:
        media.image_files, media.image_uuids = self._first_files(_images_of(prompt)), self._uuids

    def _keep(self, images: list[Any]) -> None:
        for index, name in self._by_index.items():
            if self._known[name] is None and not is_unjudged(images[index]):
                picture = images[index].media  # A tensor, with another backend than Pillow.
                size = picture.size if isinstance(picture, Image.Image) else (0, 0)
                self._files.add(name, images[index].original_bytes, size)

    def _first_files(self, images: list[Any]) -> list[bytes]:
        files = [None if image is None else image.original_bytes for image in images]
        first: dict[str, bytes] = {}
        for index, name in self._by_index.items():
            if not (file := first.get(name) or self._files.file(name) or files[index]):
                raise _unknown(index)  # Another worker has just pushed it out.
            files[index] = first[name] = file
        return files  # type: ignore[return-value]


def _images_of(prompt: Json) -> Any:
    return prompt["multi_modal_data"].get("image")


def _unknown(index: int) -> RequestError:
    return RequestError(
        f"Image {index} has only a uuid, which the sidecar does not know with these media options. "
        "Send the image with its uuid. Each replica remembers on its own, within --cache-mb."
    )
