"""Writes a rendered prompt as a protobuf message, or as vLLM's HTTP reply."""

import numpy as np
import pybase64
from google.protobuf.wrappers_pb2 import BytesValue

from tokenside.v1.prompt_pb2 import RenderedPrompt

from ...core.json_text import write, write_ids
from ...core.requests import Json
from ...core.results import Digests, Features, Rendered, in_prompt_order
from ...providers.upstream.stock.serving import REPLIES_HAVE_MASKS

_DIGESTS_TAG, _LOW_BITS_TAG = b"\x0a", b"\x12"


def as_json(result: Rendered) -> bytes:
    """The reply of a `/render` route."""
    assert result.generation is not None
    features = result.features
    media = _without_masks(features) if features and not REPLIES_HAVE_MASKS else features
    rest = write({"features": media} | result.generation)
    return b'{"token_ids":%s,%s' % (write_ids(result.token_ids), memoryview(rest)[1:])


def as_tokens(result: Rendered, context: int) -> bytes:
    """The reply of `/tokenize`."""
    values = result.token_count, context, write_ids(result.token_ids), write(result.token_strings)
    return b'{"count":%d,"max_model_len":%d,"tokens":%s,"token_strs":%s}' % values


def as_count(result: Rendered) -> bytes:
    """The reply of `/v1/messages/count_tokens`."""
    count = result.token_count
    return write({"input_tokens": count, "context_management": {"original_input_tokens": count}})


def as_input_tokens(result: Rendered) -> bytes:
    """The reply of `/v1/responses/input_tokens`."""
    return write({"object": "response.input_tokens", "input_tokens": result.token_count})


def as_token_ids_field(packed_ids: bytes) -> bytes:
    """The wire form of `repeated fixed32 token_ids = 1`, made with no Python object for each ID.

    It is the same as that of a `bytes` field with that number, which is all that `BytesValue` has.
    """
    return BytesValue(value=packed_ids).SerializeToString()


def fill_prompt(prompt: RenderedPrompt, result: Rendered) -> None:
    prompt.token_count, prompt.text = result.token_count, result.text
    prompt.model, prompt.cache_salt = result.model or "", result.cache_salt or ""
    if not result.omit_ids:
        prompt.MergeFromString(as_token_ids_field(result.token_ids))
    if (hashes := result.block_hashes) is not None:
        prompt.block_hashes.MergeFromString(_as_block_hashes(hashes))
    if result.features:
        _add_features(prompt, result.features, result)
    if result.sources:
        prompt.media_options.mm_processor_kwargs_json = _json(result.mm_processor_kwargs or None)
        prompt.media_options.media_io_kwargs_json = _json(result.media_io_kwargs or None)
    if result.generation is not None:
        rest, generation = dict(result.generation), prompt.generation
        generation.sampling_params_json = _json(rest.pop("sampling_params"))
        generation.parse_context_json = _json(rest.pop("parse_context", None))
        generation.request_json = _json(rest)
        generation.set_by_client.extend(result.set_by_client)


def _as_block_hashes(hashes: Digests) -> bytes:
    """The wire form of `BlockHashes`, made with no Python object for each block."""
    if not (count := len(hashes)):
        return b""
    size = hashes.size
    digests = np.empty(count, [("tag_and_size", "V2"), ("digest", f"V{size}")])
    digests["tag_and_size"] = _DIGESTS_TAG + bytes([size])
    digests["digest"] = np.frombuffer(hashes.data, f"V{size}")
    low_bits = np.ndarray(count, ">u8", hashes.data, size - 8, size).astype("<u8").tobytes()
    with_its_size = BytesValue(value=low_bits).SerializeToString()[1:]
    return b"".join([digests.view(np.uint8).data, _LOW_BITS_TAG, with_its_size])


def _add_features(prompt: RenderedPrompt, media: Features, result: Rendered) -> None:
    for modality, index, span in in_prompt_order(media):
        feature = prompt.features.add(
            modality=modality, hash=media["mm_hashes"][modality][index], **span
        )
        if media["kwargs_data"] and (tensors := media["kwargs_data"][modality][index]):
            feature.tensors = pybase64.b64decode(tensors, validate=True)
        if media["mm_metadata"] and (metadata := media["mm_metadata"][modality][index]):
            feature.metadata = pybase64.b64decode(metadata, validate=True)
        if result.sources:
            feature.source = result.sources[modality][index]
        uuid = result.uuids[modality][index] if modality in result.uuids else None
        if uuid is not None:
            feature.uuid = uuid


def _without_masks(features: Features) -> Json:
    spans = {
        modality: [{"offset": span["offset"], "length": span["length"]} for span in some]
        for modality, some in features["mm_placeholders"].items()
    }
    return {**features, "mm_placeholders": spans}


def _json(value: object) -> str:
    return "" if value is None else write(value).decode()
