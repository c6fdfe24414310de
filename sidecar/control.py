"""What the front and the parent say to each other, one datagram a message."""

import msgspec

from ..core.results import ModelInfo
from ..core.settings import RenderSettings

MAX_BYTES = 1 << 20


class Load(msgspec.Struct, tag=True):
    settings: RenderSettings


class Fork(msgspec.Struct, tag=True):
    """Comes with the worker's end of a socket pair, and the memory that goes with it."""


class Kill(msgspec.Struct, tag=True):
    pid: int


class Loaded(msgspec.Struct, tag=True):
    info: ModelInfo


class Failed(msgspec.Struct, tag=True):
    step: str
    why: str


encode = msgspec.msgpack.Encoder().encode
decode_order = msgspec.msgpack.Decoder(Load | Fork | Kill).decode
decode_outcome = msgspec.msgpack.Decoder(Loaded | Failed).decode
