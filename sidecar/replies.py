"""Writes a rendered prompt as a protobuf message, or as vLLM's HTTP reply."""

import numpy as np
import pybase64
from google.protobuf.internal.encoder import _VarintBytes  # type: ignore[attr-defined]
from google.protobuf.message import Message

from tokenside.v1 import prompt_pb2

from ..core.json_text import write
from ..core.requests import Json
from ..core.results import Features, Rendered, in_prompt_order


def as_json(result: Rendered, with_masks: bool) -> Json:
    assert result.generation is not None
    ids, features = np.frombuffer(result.token_ids, np.uint32), result.features
    media = _without_masks(features) if features and not with_masks else features
    return {"token_ids": ids, "features": media} | result.generation


def _without_masks(features: Features) -> Json:
    spans = {
        modality: [{"offset": span["offset"], "length": span["length"]} for span in some]
        for modality, some in features["mm_placeholders"].items()
    }
    return {**features, "mm_placeholders": spans}


def set_token_ids(message: Message, packed: bytes) -> None:
    """Fills field 1, a packed `fixed32`, from bytes that are already in its wire format."""
    message.MergeFromString(b"\x0a" + _VarintBytes(len(packed)) + packed)


def fill(prompt: prompt_pb2.RenderedPrompt, result: Rendered) -> None:
    set_token_ids(prompt, result.token_ids)
    prompt.model = result.model or ""
    prompt.cache_salt = result.cache_salt or ""
    prompt.text = result.text
    if result.features:
        _add_features(prompt, result.features, result.sources)
    if result.sources:
        prompt.media_options.mm_processor_kwargs_json = _json(result.mm_processor_kwargs or None)
        prompt.media_options.media_io_kwargs_json = _json(result.media_io_kwargs or None)
    if (digests := result.block_hashes) is not None:
        low_bits = [int.from_bytes(digest[-8:]) for digest in digests]
        prompt.block_hashes.CopyFrom(prompt_pb2.BlockHashes(digests=digests, low_bits=low_bits))
    if result.generation is not None:
        rest, generation = dict(result.generation), prompt.generation
        generation.sampling_params_json = _json(rest.pop("sampling_params"))
        generation.parse_context_json = _json(rest.pop("parse_context"))
        generation.request_json = _json(rest)
        generation.set_by_client.extend(result.set_by_client)


def _add_features(prompt: prompt_pb2.RenderedPrompt, media: Features, sources: list[bytes]) -> None:
    for modality, index, span in in_prompt_order(media):
        feature = prompt.features.add(
            modality=modality, hash=media["mm_hashes"][modality][index], **span
        )
        if media["kwargs_data"] and (tensors := media["kwargs_data"][modality][index]):
            feature.tensors = pybase64.b64decode(tensors, validate=True)
        if media["mm_metadata"] and (metadata := media["mm_metadata"][modality][index]):
            feature.metadata = pybase64.b64decode(metadata, validate=True)
        if sources:
            feature.source = sources[index]


def _json(value: object) -> str:
    return "" if value is None else write(value).decode()
