"""Opens a clip's or a sound's file with FFmpeg, which would believe whatever the file claims."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import av

from ...core.limits import past_limit
from ...core.settings import Limits
from ...core.supervision import Supervisor

_HEADER_BYTES, _HEADER_BYTES_A_BYTE = 160 << 20, 8
_SIZE_AND_COUNT_OF_FRAMES = re.compile(rb"stsz.{4}(.{4})(.{4})", re.DOTALL)


@contextmanager
def opened(data: bytes, limits: Limits, supervisor: Supervisor) -> Iterator[Any]:
    """Memory is capped until the file closes."""
    options = {
        "protocol_whitelist": "none",  # Or a playlist would make it open other files, or URLs.
        "max_pixels": str(limits.max_decoded_pixels),
    }
    _check_mp4_claims(data, limits)
    with (
        supervisor.memory_capped(_HEADER_BYTES + _HEADER_BYTES_A_BYTE * len(data)),
        av.open(BytesIO(data), "r", options=options, metadata_errors="ignore") as container,
    ):
        yield container


def may_be_mp4(data: bytes) -> bool:
    return data[4:8].isalpha()  # The name of its first box.


def check_frame_count(frames: int, limits: Limits) -> None:
    if frames > limits.max_clip_frames:
        what = f"A file has at least {frames} frames, and the limit is {limits.max_clip_frames}"
        raise past_limit(what, "--max-clip-frames", "messages")


def _check_mp4_claims(data: bytes, limits: Limits) -> None:
    """FFmpeg indexes every frame that a track claims, which can take 4 GB for a file of 2 KB.

    A track of plain samples really has millions, so only a claim that cannot be true is checked.
    """
    at = 0
    while (name := data[at + 4 : at + 8]).isalpha():
        size = int.from_bytes(data[at : at + 4])
        size = int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
        end = min(at + size, len(data)) if size >= 8 else len(data)
        claims = _SIZE_AND_COUNT_OF_FRAMES.findall(data, at, end) if name != b"mdat" else ()
        for frame_bytes, frames in (map(int.from_bytes, claim) for claim in claims):
            if frame_bytes * frames > len(data):
                check_frame_count(frames, limits)
        at = end
