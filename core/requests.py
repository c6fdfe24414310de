"""A render request, whichever way it arrived."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

Json = dict[str, Any]
HASH_ALGORITHMS = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")
PART_TYPES = {"image": "image_url", "video": "video_url", "audio": "audio_url"}
"""By modality, the `type` of a chat's content part, and the key under which it has its `url`."""
IMAGE_MODALITIES = ("image", "vision_chunk")
"""Kimi K2.5 calls both its images and the parts of its clips `vision_chunk`."""
Api = Literal["chat", "completion", "messages", "responses"]
Payload = Literal["none", "metadata", "tensors", "source"]


@dataclass(frozen=True, slots=True)
class BlockHashing:
    block_size: int = 0
    algorithm: str = ""
    lookahead_tokens: int = 0
    tower_lora: bool = False
    ignore_flags: bool = False
    lookahead_is_unknown: bool = False
    """Set if the flags name a draft model that cannot be read."""

    def over(self, flags: "BlockHashing") -> "BlockHashing":
        """A call's own options, with the rest from the engine's flags."""
        below = BlockHashing() if self.ignore_flags else flags
        return BlockHashing(
            self.block_size or below.block_size,
            self.algorithm or below.algorithm or "sha256",
            self.lookahead_tokens or below.lookahead_tokens,
            self.tower_lora or below.tower_lora,
            lookahead_is_unknown=below.lookahead_is_unknown and not self.lookahead_tokens,
        )


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, as an engine knows it."""

    name: str
    path: str
    """Empty in a request that leaves it to the sidecar."""


class RenderRequest(msgspec.Struct):
    api: Api
    body: bytes | Callable[[], Json]
    """The JSON text, or a function that builds the body anew: vLLM changes what it is given."""
    attachments: dict[str, bytes] = {}
    """Media that came as bytes, by the `attachment:` URL that the body has in their place."""
    model: str = ""
    adapter: Adapter | None = None
    """Takes the place of any adapter that `model` names."""
    payload: Payload | None = None
    """None leaves it to the body's `mm_payload`."""
    omit_ids: bool = False
    want_text: bool = False
    want_generation: bool = False
    block_hashing: BlockHashing | None = None
    request_id: str | None = None
    only_tokens: bool = False
    """The body is that of `/tokenize`, or of `/v1/messages/count_tokens`."""

    @property
    def message_schema(self) -> str:
        """Which of vLLM's request models validates the messages. `/tokenize` has its own."""
        return "tokenize" if self.only_tokens and self.api == "chat" else self.api
