"""Inflates a compressed body once it is whole, in steps, and within the budget."""

import asyncio
import zlib
from typing import NamedTuple

from ..core.errors import MALFORMED, Reason, RequestError
from ..core.settings import MIB, ServerSettings
from .budget import Holding

_GZIP_OR_ZLIB, _BARE = zlib.MAX_WBITS + 32, -zlib.MAX_WBITS
_INPUT_STEP_BYTES = 64 << 10
_PIECE_OVERHEAD_BYTES = 1024  # So that the budget ends a body of a million empty members.


class BodyLimit(NamedTuple):
    most_bytes: int
    refusal: str

    def check(self, size: int) -> None:
        if size > self.most_bytes:
            raise RequestError(self.refusal, "body", Reason.BODY_TOO_LARGE)


def body_limit(settings: ServerSettings) -> BodyLimit:
    refusal = f"The body is over {settings.max_body_mb:g} MiB. Send less, or raise --max-body-mb."
    return BodyLimit(settings.max_body_bytes, refusal)


def looks_compressed(body: bytes) -> bool:
    """No request of ours begins as gzip or zlib do."""
    is_zlib = body[:1] == b"x" and int.from_bytes(body[:2]) % 31 == 0
    return is_zlib or body.startswith(b"\x1f\x8b")


async def decoded_body(body: bytes, encoding: str, holding: Holding, limit: BodyLimit) -> bytes:
    """Undoes an HTTP request's `Content-Encoding`."""
    if encoding.lower() in ("gzip", "deflate"):
        return await inflate(body, holding, limit)
    if encoding.lower() not in ("", "identity"):
        raise RequestError("Content-Encoding must be gzip or deflate.", kind=MALFORMED)
    return body


async def inflate(body: bytes, holding: Holding, limit: BodyLimit) -> bytes:
    is_wrapped = looks_compressed(body) or (body[:1] and body[0] & 0xF == 8)
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB if is_wrapped else _BARE)
    pieces, size, read = list[bytes](), 0, 0
    while not inflater.eof or inflater.unused_data or read < len(body):
        rest = inflater.unconsumed_tail
        if inflater.eof:  # A gzip file may have several members.
            rest, inflater = inflater.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
        if not rest:
            rest = body[read : (read := read + _INPUT_STEP_BYTES)]
        try:
            pieces.append(inflater.decompress(rest, min(MIB, limit.most_bytes + 1)))
        except zlib.error:
            raise wrongly_encoded() from None
        if not (rest or pieces[-1]):
            raise wrongly_encoded()
        limit.check(size := size + len(pieces[-1]))
        holding.resize(len(body) + size + _PIECE_OVERHEAD_BYTES * len(pieces))
        await asyncio.sleep(0)
    return b"".join(pieces)


def wrongly_encoded() -> RequestError:
    return RequestError("The body is cut short or wrongly encoded.", "body")
