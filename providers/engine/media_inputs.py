"""Turns a prompt's features into the engine's media inputs, from tensors or from files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers.online_renderer import OnlineRenderer

from ...core.errors import RequestError
from ...core.generation import GenerationRequest, MediaInput
from ...core.requests import Json
from ...core.settings import Limits
from ..upstream.generation.requests import check_media_options, find_spans, process_media
from ..upstream.media.media_hashes import hashes_of_uuids, is_processed
from .embedding_names import EmbeddingNames
from .sources import Sources
from .tensors import Tensors


class MediaInputs:
    """Not for use from two threads at once."""

    def __init__(self, online: OnlineRenderer, modalities: Iterable[str], limits: Limits) -> None:
        renderer = online.renderer
        self._online, self._renderer, self._processor = online, renderer, renderer.mm_processor
        self._limits = limits
        self._names = EmbeddingNames(renderer.config.ec_transfer_config is not None)
        self._tensors = {modality: Tensors(renderer, modality) for modality in modalities}

    def engine_input(self, request: GenerationRequest) -> Json:
        media: dict[str, list[MediaInput]] = defaultdict(list)
        for one in request.media:
            if one.modality not in self._tensors:
                raise one.error(
                    f"is {one.modality!r}, and this model takes {', '.join(self._tensors)}"
                )
            media[one.modality].append(one)
        for modality, some in media.items():
            self._processor.info.validate_num_items(modality, len(some))
        if all(one.tensors for one in request.media):
            items = {
                modality: [self._tensors[modality].checked(one, request.token_ids) for one in some]
                for modality, some in media.items()
            }
        else:
            items = self._from_sources(request, media)
        for item in (item for some in items.values() for item in some):
            for element in item.values():
                element.skip_mm_cache = True
        name_for = self._names.name_for
        return mm_input(
            prompt_token_ids=request.token_ids,
            mm_kwargs=MultiModalKwargsItems(items),
            mm_hashes={key: list(map(name_for, some, items[key])) for key, some in media.items()},
            mm_placeholders={key: list(map(_range, some)) for key, some in media.items()},
            cache_salt=request.cache_salt,
        )

    def _from_sources(
        self, request: GenerationRequest, media: dict[str, list[MediaInput]]
    ) -> dict[str, list[MultiModalKwargsItem]]:
        """Also gives each sound in `media` the hash that it has here."""
        if not all(one.source for one in request.media):
            raise RequestError(
                "Give every feature tensors, or every one its source.", "prompt.features"
            )
        check_media_options(self._online, request.mm_processor_kwargs, request.media_io_kwargs)
        defaults = self._renderer.model_config.multimodal_config.media_io_kwargs
        media_options = merge_media_io_kwargs(defaults, request.media_io_kwargs) or {}
        sources = Sources(self._renderer, media_options, self._limits)
        options, salt = (request.mm_processor_kwargs, media_options), request.cache_salt
        claimed = {key: [one.uuid for one in some] for key, some in media.items()}
        # The processor's cache serves all salts, so it gets uuids of ours, which name the files.
        own = {key: [_own_uuid(one, salt) for one in some] for key, some in media.items()}
        cache_keys = hashes_of_uuids(self._processor, own, *options)

        def loaded(one: MediaInput, cache_key: str) -> Any:
            is_known = one.uuid is not None and is_processed(self._renderer, cache_key)
            return None if is_known else sources.load(one.modality, one.source)

        items = {key: list(map(loaded, some, cache_keys[key])) for key, some in media.items()}
        result = process_media(self._renderer, items, own, *options, cached=True)
        of_uuids = hashes_of_uuids(self._processor, claimed, *options)
        spans = find_spans(self._renderer, request.token_ids, result)
        for modality, some in media.items():
            for index, one in enumerate(some):
                if modality == "audio" and one.uuid is None:
                    # The bits of a resampled sound, and so its hash, depend on the CPU's routines.
                    some[index] = one = replace(one, hash=result.hashes[modality][index])
                if one.hash != (result.hashes if one.uuid is None else of_uuids)[modality][index]:
                    raise one.error("has a hash that is not that of its source, or of its uuid")
                if spans.get(modality, [])[index : index + 1] != [_range(one)]:
                    raise one.error("has a span that is not that of its source")
        return {modality: list(result.kwargs[modality]) for modality in media}


def _own_uuid(item: MediaInput, cache_salt: str | None) -> str | None:
    if item.uuid is None:
        return None
    return hashlib.sha256(repr(cache_salt).encode() + item.source).hexdigest()


def _range(item: MediaInput) -> PlaceholderRange:
    mask = torch.tensor(item.is_embed) if item.is_embed else None
    return PlaceholderRange(offset=item.offset, length=item.length, is_embed=mask)
