"""Writes a rendered prompt as a protobuf message, or as vLLM's HTTP reply."""

from functools import lru_cache

import numpy as np
import pybase64

from tokenside.v1 import prompt_pb2

from ...core.json_text import write
from ...core.requests import IMAGE_MODALITIES, Json
from ...core.results import Digests, Features, Rendered, in_prompt_order
from .wire import field, field_head, number_field

_IDS = prompt_pb2.RenderedPrompt.TOKEN_IDS_FIELD_NUMBER
_COUNT = prompt_pb2.RenderedPrompt.TOKEN_COUNT_FIELD_NUMBER
_FINGERPRINT = prompt_pb2.RenderedPrompt.FINGERPRINT_FIELD_NUMBER
_BLOCK_HASHES = prompt_pb2.RenderedPrompt.BLOCK_HASHES_FIELD_NUMBER
_DIGESTS = prompt_pb2.BlockHashes.DIGESTS_FIELD_NUMBER
_LOW_BITS = prompt_pb2.BlockHashes.LOW_BITS_FIELD_NUMBER


def as_json(result: Rendered, with_masks: bool) -> list[bytes]:
    """In pieces."""
    assert result.generation is not None and result.ids_as_json
    features = result.features
    media = _without_masks(features) if features and not with_masks else features
    rest = write({"features": media} | result.generation)
    return [b'{"token_ids":', result.ids_as_json, b",", rest[1:]]


def as_tokens(result: Rendered, context: int) -> list[bytes]:
    """The reply of `/tokenize`, in pieces."""
    assert result.ids_as_json
    head = b'{"count":%d,"max_model_len":%d,"tokens":' % (len(result.token_ids) // 4, context)
    return [head, result.ids_as_json, b',"token_strs":', write(result.token_strings), b"}"]


def as_count(result: Rendered) -> bytes:
    """The reply of `/v1/messages/count_tokens`."""
    count = len(result.token_ids) // 4
    return write({"input_tokens": count, "context_management": {"original_input_tokens": count}})


def _without_masks(features: Features) -> Json:
    spans = {
        modality: [{"offset": span["offset"], "length": span["length"]} for span in some]
        for modality, some in features["mm_placeholders"].items()
    }
    return {**features, "mm_placeholders": spans}


@lru_cache(maxsize=64)
def _identity(fingerprint: bytes, model: str | None, cache_salt: str | None) -> bytes:
    named = prompt_pb2.RenderedPrompt(model=model or "", cache_salt=cache_salt or "")
    return b"".join(field(_FINGERPRINT, fingerprint)) + named.SerializeToString()


def as_prompt(result: Rendered, fingerprint: bytes) -> list[bytes]:
    """A `RenderedPrompt`'s wire form, in pieces. Its IDs are already in that form."""
    pieces = [number_field(_COUNT, len(result.token_ids) // 4)]
    if not result.omit_ids:
        pieces += field_head(_IDS, len(result.token_ids)), result.token_ids
    if result.block_hashes is not None:
        pieces += field(_BLOCK_HASHES, *_block_hashes(result.block_hashes))
    pieces.append(_identity(fingerprint, result.model, result.cache_salt))
    if not (result.text or result.features or result.generation):
        return pieces
    prompt = prompt_pb2.RenderedPrompt(text=result.text)
    if result.features:
        _add_features(prompt, result.features, result)
    if result.sources:
        prompt.media_options.mm_processor_kwargs_json = _json(result.mm_processor_kwargs or None)
        prompt.media_options.media_io_kwargs_json = _json(result.media_io_kwargs or None)
    if result.generation is not None:
        rest, generation = dict(result.generation), prompt.generation
        generation.sampling_params_json = _json(rest.pop("sampling_params"))
        generation.parse_context_json = _json(rest.pop("parse_context"))
        generation.request_json = _json(rest)
        generation.set_by_client.extend(result.set_by_client)
    return [*pieces, prompt.SerializeToString()]


def _block_hashes(digests: Digests) -> list[bytes]:
    if not digests:
        return []
    rows = np.frombuffer(digests.data, np.uint8).reshape(-1, digests.size)
    head = np.frombuffer(field_head(_DIGESTS, digests.size), np.uint8)
    listed = np.empty((len(rows), len(head) + digests.size), np.uint8)
    listed[:, : len(head)], listed[:, len(head) :] = head, rows
    low_bits = np.ascontiguousarray(rows[:, -8:]).view(">u8").astype("<u8")
    return [listed.tobytes(), *field(_LOW_BITS, low_bits.tobytes())]


def _add_features(prompt: prompt_pb2.RenderedPrompt, media: Features, result: Rendered) -> None:
    for modality, index, span in in_prompt_order(media):
        feature = prompt.features.add(
            modality=modality, hash=media["mm_hashes"][modality][index], **span
        )
        if media["kwargs_data"] and (tensors := media["kwargs_data"][modality][index]):
            feature.tensors = pybase64.b64decode(tensors, validate=True)
        if media["mm_metadata"] and (metadata := media["mm_metadata"][modality][index]):
            feature.metadata = pybase64.b64decode(metadata, validate=True)
        if result.sources:
            feature.source = result.sources[index]
        uuid = result.uuids[index] if result.uuids and modality in IMAGE_MODALITIES else None
        if uuid is not None:
            feature.uuid = uuid


def _json(value: object) -> str:
    return "" if value is None else write(value).decode()
