"""Images, clips and sounds that a client names by a `uuid`.

In vLLM a uuid stands for the first item that had it, whoever sent that, and only its processor's
cache remembers it. Here the file is kept instead: for all workers, so that any payload can be made,
and for one `cache_salt`, so that no tenant gets another's.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer
from vllm.renderers.inputs.preprocess import extract_target_prompt

from ...core.errors import Reason, RequestError
from ...core.json_text import check_is_text
from ...core.requests import Json
from ...core.supervision import HEAVY
from ..upstream.media.media_hashes import hashes_of_uuids, is_processed
from ..upstream.media.pixelless_image import is_pixelless, needs_decoding
from ..upstream.media.unread_file import File, UnreadFile
from .connector import Readers, RequestMedia, current_media
from .image_files import is_damaged, pixel_count
from .item_files import digest_of, files_of_items, kind_of_file, load_again
from .shared_files import FileFacts, SharedFiles, Size

FOLLOWS = {
    "uuids": [
        "vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes",
        "vllm.multimodal.processing.processor:BaseMultiModalProcessor._get_cache_missing_items",
    ],
}


class NamedItem(msgspec.Struct):
    """An item of a prompt that has a uuid."""

    modality: str
    index: int
    hash: str
    """The one that vLLM makes of the uuid and of the request's media options."""
    name: str
    """That hash within the request's salt and the item's modality."""
    loaded: Any
    """What vLLM made of the item's own file. None if only the uuid came."""
    own_file: File | None
    """Also None for an item that has no file, such as embeddings."""
    own_digest: bytes
    """Of that file, or else empty."""
    kept: FileFacts | None = None
    """Of the file that an earlier request gave this name."""


class NamedMedia:
    def __init__(self, renderer: BaseRenderer, cache_bytes: int) -> None:
        """Also makes `renderer` use the files, for the requests that stock vLLM renders whole."""
        self._renderer, self._files = renderer, SharedFiles(cache_bytes)
        process = renderer.process_for_engine_async

        async def process_with_names(prompt: Json, *arguments: Any, **options: Any) -> Json:
            target, media = extract_target_prompt(renderer.model_config, prompt), current_media()
            if target.get("multi_modal_data"):
                media.supervisor.expect(HEAVY)
            if not (names := self.names_in(target, media)):
                return await process(prompt, *arguments, **options)
            with names.keeping_new_files():
                names.put_first_files_into(target)
                engine_input = await process(prompt, *arguments, **options)
            names.report(with_files=True)
            return names.with_vllms_hashes(engine_input)

        renderer.process_for_engine_async = process_with_names

    def names_in(self, prompt: Json, media: RequestMedia) -> "Names | None":
        """None if no item has a uuid. Refuses a uuid that is unknown and comes with no file."""
        given = (prompt.get("multi_modal_uuids") or {}).items()
        uuids = {modality: some for modality, some in given if some.count(None) < len(some)}
        if not uuids:
            return None
        check_is_text(uuids, "uuid")
        hashes, items = _hashes(self._renderer, prompt, uuids), []
        for modality, some in uuids.items():
            sent = files_of_items(modality, prompt["multi_modal_data"][modality], len(some), media)
            for index in [index for index, uuid in enumerate(some) if uuid is not None]:
                (loaded, file), its_hash = sent[index], hashes[modality][index]
                name = repr((media.cache_salt, modality, its_hash))
                digest = digest_of(file) if file else b""
                items.append(NamedItem(modality, index, its_hash, name, loaded, file, digest))
        with_files = [item for item in items if item.own_file or item.loaded is None]
        all_kept = self._files.facts([item.name for item in with_files])
        for item, kept in zip(with_files, all_kept, strict=True):
            item.kept = kept if kept and self._may_keep_its_name(kept, item, media) else None
            if not (item.kept or item.own_file):
                raise _unknown(item)
        return Names(self._renderer, self._files, media, uuids, items)

    def _may_keep_its_name(self, kept: FileFacts, item: NamedItem, media: RequestMedia) -> bool:
        """vLLM refuses a damaged image, and so never learns its uuid.

        An image that was read only by its header is decoded when another file claims its name.
        """
        if kept.was_decoded or not item.own_file or item.own_digest == kept.digest:
            return True
        if (file := self._files.file(item.name, kept)) is None:
            return False
        media.before_decoding(pixel_count(file))
        is_sound = not is_damaged(file)
        self._files.remove(item.name)
        if is_sound:
            self._files.add(item.name, file, FileFacts(kept.digest, kept.size, was_decoded=True))
        return is_sound


class Names:
    """The items with a uuid in one prompt."""

    def __init__(
        self,
        renderer: BaseRenderer,
        files: SharedFiles,
        media: RequestMedia,
        uuids: dict[str, list[str | None]],
        items: list[NamedItem],
    ) -> None:
        self._renderer, self._files, self._media = renderer, files, media
        self._uuids, self._items = uuids, items
        self._first = {item.name: item for item in reversed(items)}
        """If a new name stands twice in the prompt, its first item counts."""
        self._file_of = cache(files.file)  # A prompt may name one large file hundreds of times.

    def first_sizes(self, sent: list[Size | None]) -> list[Any]:
        """The images' sizes, where each uuid stands for its first image."""
        sizes = sent.copy()
        for item in self._of("image"):
            sizes[item.index] = item.kept.size if item.kept else sent[self._first[item.name].index]
        return sizes

    def first_items(
        self, modality: str, options: Json, readers: Readers
    ) -> list[tuple[NamedItem, Any]]:
        """Each clip or sound that has a uuid, and what `readers` make of the uuid's first file."""
        items = self._of(modality)
        others = [item for item in items if item.own_digest != self._first_digest(item)]
        files = [(modality, self._first_file(item)) for item in others]
        loaded = load_again(files, self._renderer, options, self._media, readers)
        firsts = {item.index: one for item, one in zip(others, loaded, strict=True)}
        return [(item, firsts.get(item.index, item.loaded)) for item in items]

    def put_first_files_into(self, prompt: Json) -> None:
        """Prepares a prompt whose images are decoded for the processor.

        The processor's cache serves all salts, so it gets uuids of ours, which name a salt and a
        file. `with_vllms_hashes` undoes that in its result.
        """
        data = dict(prompt["multi_modal_data"])
        uuids = {modality: some.copy() for modality, some in self._uuids.items()}
        for item in self._items:
            own_name = item.name.encode() + self._first_digest(item)
            uuids[item.modality][item.index] = hashlib.sha256(own_name).hexdigest()
        hashes, to_load = _hashes(self._renderer, prompt, uuids), list[NamedItem]()
        for item in self._items:
            if item.own_file:
                item.loaded = data[item.modality][item.index]  # Now with its pixels.
            if item.own_digest != self._first_digest(item):
                data[item.modality] = data[item.modality].copy()
                data[item.modality][item.index] = None
                if not is_processed(self._renderer, hashes[item.modality][item.index]):
                    to_load.append(item)
        files = [(item.modality, self._first_file(item)) for item in to_load]
        loaded = load_again(files, self._renderer, prompt.get("media_io_kwargs"), self._media)
        for item, one in zip(to_load, loaded, strict=True):
            data[item.modality][item.index] = one
        prompt.update(multi_modal_data=data, multi_modal_uuids=prompt["multi_modal_uuids"] | uuids)

    def with_vllms_hashes(self, engine_input: Json) -> Json:
        for item in self._items if "mm_hashes" in engine_input else ():
            engine_input["mm_hashes"][item.modality][item.index] = item.hash
        return engine_input

    @contextmanager
    def keeping_new_files(self) -> Iterator[None]:
        """Goes around the layout. vLLM learns a uuid even if the prompt then proves too long."""
        try:
            yield
        except (RequestError, VLLMValidationError) as error:
            if isinstance(error, VLLMValidationError) or error.reason is Reason.LIMIT_EXCEEDED:
                self._keep_new_files()
            raise
        self._keep_new_files()

    def report(self, with_files: bool) -> None:
        """Tells the request's `RequestMedia` the items' uuids, and perhaps their first files."""
        self._media.uuids = self._uuids
        if with_files and all(item.kept or item.own_file for item in self._items):
            for item in self._items:  # In order, so the files before each one are in their places.
                replaced = slice(item.index, item.index + bool(item.own_file))
                self._media.files[kind_of_file(item.modality)][replaced] = [self._first_file(item)]

    def _of(self, modality: str) -> list[NamedItem]:
        return [item for item in self._items if item.modality == modality]

    def _keep_new_files(self) -> None:
        for item in self._first.values():
            is_unjudged = needs_decoding(item.loaded) or (
                type(item.loaded) is UnreadFile and not item.loaded.was_taken
            )
            if item.own_file and not (item.kept or is_unjudged):
                file = item.own_file.encode() if isinstance(item.own_file, str) else item.own_file
                facts = FileFacts(item.own_digest, _size_of(item), not is_pixelless(item.loaded))
                self._files.add(item.name, file, facts)

    def _first_digest(self, item: NamedItem) -> bytes:
        """Empty for an item that has no file."""
        return item.kept.digest if item.kept else self._first[item.name].own_digest

    def _first_file(self, item: NamedItem) -> Any:
        first = self._first[item.name]
        file = self._file_of(item.name, item.kept) if item.kept else first.own_file
        if file is None:
            raise _unknown(item)  # Another worker has just pushed it out.
        return file


def _hashes(renderer: BaseRenderer, prompt: Json, uuids: Json) -> dict[str, list[str]]:
    options = prompt.get("mm_processor_kwargs"), prompt.get("media_io_kwargs")
    return hashes_of_uuids(renderer.mm_processor, uuids, *options)


def _size_of(item: NamedItem) -> Size:
    """Only an image that Pillow has read is ever laid out by its size."""
    size = getattr(getattr(item.loaded, "media", None), "size", None)
    return size if type(size) is tuple else (0, 0)


def _unknown(item: NamedItem) -> RequestError:
    kind = "image" if item.modality == "vision_chunk" else item.modality
    return RequestError(
        f"{kind.title()} {item.index} has only a uuid, which the sidecar does not know with this "
        f"cache_salt and these media options. Send the {kind} with its uuid. Each replica "
        "remembers on its own, within --cache-mb."
    )
