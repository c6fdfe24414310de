"""A render request, whichever way it arrived."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Api = Literal["chat", "completion", "messages", "responses"]
Payload = Literal["none", "metadata", "tensors", "source"]


@dataclass(frozen=True, slots=True)
class BlockHashing:
    block_size: int
    algorithm: str
    lookahead_tokens: int
    tower_lora: bool


@dataclass(slots=True)
class RenderRequest:
    api: Api
    body: bytes | Callable[[], Json]
    """The JSON text, or a function that builds the body anew: vLLM changes what it is given."""
    attachments: dict[str, bytes] = field(default_factory=dict)
    """Media that came as bytes, by the `attachment:` URL that the body has in their place."""
    model: str = ""
    payload: Payload | None = None
    """None leaves it to the body's `mm_payload`."""
    want_text: bool = False
    want_generation: bool = False
    block_hashing: BlockHashing | None = None
    request_id: str | None = None
