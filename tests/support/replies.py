"""Puts the sidecar's replies, of either transport, into the form of stock vLLM's."""

import base64
import json

import msgspec

from tokenside.providers.upstream.version import at_least


def _unpacked(data):
    """Serialized tensors differ in field order between processes."""
    item = msgspec.msgpack.decode(data) if data else None
    for element in (item or {}).values():
        # Where the item stood in the batch that was first processed, which vLLM's cache decides.
        element["field"][1].pop("slices", None)
        element["field"][1].pop("batch_size", None)
    return item


def decoded(reply):
    if not reply["features"]:
        return reply
    features = dict(reply["features"])
    for key in ("kwargs_data", "mm_metadata"):
        features[key] = features[key] and {
            modality: [_unpacked(item and base64.b64decode(item)) for item in items]
            for modality, items in features[key].items()
        }
    return reply | {"features": features}


def as_reply(prompt):
    """vLLM's HTTP reply, rebuilt from nothing but a `RenderedPrompt`."""

    def by_modality(value):
        modalities = {feature.modality for feature in prompt.features}
        lists = {m: [value(f) for f in prompt.features if f.modality == m] for m in modalities}
        return lists if any(item for items in lists.values() for item in items) else None

    features = {
        "mm_hashes": by_modality(lambda f: f.hash),
        "mm_placeholders": by_modality(
            lambda f: {"offset": f.offset, "length": f.length, "is_embed": f.is_embed[:] or None}
        ),
        "kwargs_data": by_modality(lambda f: _unpacked(f.tensors)),
        "kwargs_refs": None,
        "mm_metadata": by_modality(lambda f: _unpacked(f.metadata)),
    }
    if not at_least(0, 35):  # vLLM's reply has neither there.
        del features["kwargs_refs"]
        for spans in (features["mm_placeholders"] or {}).values():
            for span in spans:
                del span["is_embed"]
    offsets = [feature.offset for feature in prompt.features]
    assert offsets == sorted(offsets)
    rest = json.loads(prompt.generation.request_json)
    assert (prompt.model, prompt.cache_salt) == (rest["model"] or "", rest["cache_salt"] or "")
    return rest | {
        "token_ids": prompt.token_ids[:],
        "features": features if prompt.features else None,
        "sampling_params": json.loads(prompt.generation.sampling_params_json),
        "parse_context": json.loads(prompt.generation.parse_context_json or "null"),
    }
