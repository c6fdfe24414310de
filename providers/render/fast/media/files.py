"""The layout and hash of each clip and sound, remembered by the digest of its file."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from blake3 import blake3
from cachetools import LRUCache
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaDecodedBudget
from vllm.renderers import BaseRenderer

from .....core.errors import RequestError
from .....core.fast_paths import LAYOUT_PATHS, StepAside
from .....core.requests import Json
from .....core.supervision import HEAVY
from .....core.weigh import weigh
from ....media.clip_header import read_clip
from ....upstream.media.light_processor import LightProcessor
from ....upstream.media.media_hashes import media_hashes
from ....upstream.media.unread_file import UnreadFile
from ....upstream.stock.refusals import blaming_the_request, from_exception
from ...memory.plain_data import exact_bytes
from ...run import Run
from .expansions import Expansion, bytes_of, expansion_of

_SECONDS_A_FRAME_OF_THE_HEADER = 1e-5
Options = tuple[Json, Json]
"""A request's `mm_processor_kwargs` and `media_io_kwargs`."""


class FileLayout(NamedTuple):
    expansion: Expansion
    hash: str
    decoded_bytes: int
    """What vLLM charges to the request's budget for decoding the file."""


class FileLayouts:
    def __init__(self, stock: BaseRenderer, light: LightProcessor, cache_bytes: int) -> None:
        self._processor, self._light = stock.mm_processor, light
        self._by_digest = LRUCache[Hashable, FileLayout](cache_bytes * 3 // 4, _bytes_of_layout)
        self._by_shape = LRUCache[Hashable, Expansion](cache_bytes // 4, _bytes_of)

    def of(self, item: UnreadFile, options: Options, run: Run) -> FileLayout:
        """An item that comes back with its message keeps its digest, and so is not read again."""
        if item.digest is None:
            data = item.file.encode() if isinstance(item.file, str) else item.file
            item.digest = blake3(data).digest(), type(item.file)
        key = run.media.cache_salt, item.modality, item.digest, exact_bytes(options)
        layout = self._by_digest.get(key)
        run.report.caches.append(("files", 1, 0) if layout else ("files", 0, 1))
        if layout is None:
            layout = self._for_new_file(item, options, run)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._by_digest[key] = layout
        item.was_taken = True
        return layout

    def _for_new_file(self, item: UnreadFile, options: Options, run: Run) -> FileLayout:
        if item.modality == "video":
            try:
                return self._from_header(item, options, run)
            except StepAside as reason:
                run.stepped_aside(LAYOUT_PATHS["video"], str(reason))
            run.media.supervisor.expect(HEAVY)
        loaded = run.media.decode(item, budget := MediaDecodedBudget())
        with blaming_the_request():
            processed, its_hash = self._light.process_alone(item.modality, loaded, *options)
        return FileLayout(expansion_of(processed, self._light, True), its_hash, budget.used)

    def _from_header(self, item: UnreadFile, options: Options, run: Run) -> FileLayout:
        from ....upstream.media.video_loader import as_shape_only, load_without_frames

        if isinstance(item.file, str):
            raise StepAside("frame_list")
        if "do_sample_frames" in repr(options):  # Only real frames have their bounds checked.
            raise StepAside("options")
        header = read_clip(item.file, run.media.limits, run.media.supervisor)
        run.media.supervisor.expect(header.frames * _SECONDS_A_FRAME_OF_THE_HEADER)
        if header.doubt:
            raise StepAside(header.doubt)
        try:
            loader = item.loader_on(budget := MediaDecodedBudget())
            clip = load_without_frames(loader, item.file, header)
            expansion = self._expand(*as_shape_only(clip), options)
        except (StepAside, RequestError):
            raise
        except Exception as error:
            if _is_about_a_budget(error):
                raise from_exception(error) from None
            raise StepAside("processor") from None  # It reads pixels, or will refuse them too.
        hashes = media_hashes(self._processor, {"video": [clip]}, {"video": [None]}, *options)
        return FileLayout(expansion, hashes["video"][0], budget.used)

    def _expand(self, frames: Any, metadata: Json, options: Options) -> Expansion:
        """The processor sees no pixels, so clips of one size and length share its result."""
        key = frames.shape, repr(metadata), exact_bytes(options)
        if (expansion := self._by_shape.get(key)) is None:
            clip = frames, metadata
            processed, _ = self._light.process_alone("video", clip, *options, hashes=False)
            expansion = expansion_of(processed, self._light, True)
            with suppress(ValueError):
                self._by_shape[key] = expansion
        return expansion


def _is_about_a_budget(error: Exception) -> bool:
    """vLLM's limits on decoded and processed bytes depend only on shapes."""
    return isinstance(error, ValueError | VLLMValidationError) and "VLLM_MAX_" in str(error)


def _bytes_of(expansion: Expansion) -> int:
    parts = [element.data for element in expansion.processed.item.values()]
    return bytes_of([expansion]) + sum(getattr(one, "nbytes", 0) or weigh(one) for one in parts)


def _bytes_of_layout(layout: FileLayout) -> int:
    return _bytes_of(layout.expansion)
