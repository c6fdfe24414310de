"""What shows, with no decoder, that a clip's packet will give one frame."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_SHORTEST_CODED_MPEG4_FRAME_BYTES = 8
_H264_UNIT_TYPE_BITS, _H264_WHOLE_PICTURE = 0b11111, 5


class Codec(NamedTuple):
    is_whole: Callable[[memoryview], bool]
    may_be_first: Callable[[memoryview], bool] = lambda _key_frame: True
    takes: Callable[[Any], bool] = lambda _context: True
    """Gets PyAV's `CodecContext`."""


def _units(packet: memoryview) -> Iterator[tuple[int, int]]:
    """In MP4 and Matroska, each unit of an H.264 or H.265 frame begins with its length."""
    at = 0
    while at < len(packet) and (size := int.from_bytes(packet[at : at + 4])):
        yield at + 4, (at := at + 4 + size)


def _has_whole_units(packet: memoryview) -> bool:
    return max((end for _, end in _units(packet)), default=0) == len(packet)


def _has_lengths(context: Any) -> bool:
    """In AVI, markers part the units."""
    return (context.extradata or b"")[:1] == b"\1"


def _is_whole_h264_picture(packet: memoryview) -> bool:
    """A key frame of a low-latency stream only begins to refresh the picture."""
    return any(packet[at] & _H264_UNIT_TYPE_BITS == _H264_WHOLE_PICTURE for at, _ in _units(packet))


def _is_whole_mpeg4(packet: memoryview) -> bool:
    return bytes(packet[:3]) == b"\0\0\1" and len(packet) >= _SHORTEST_CODED_MPEG4_FRAME_BYTES


CODECS = {
    "h264": Codec(_has_whole_units, _is_whole_h264_picture, _has_lengths),
    "hevc": Codec(_has_whole_units, takes=_has_lengths),
    "vp9": Codec(lambda packet: packet[0] >> 6 == 0b10),  # Its frame marker.
    # With B-frames, OpenCV may lose the first frames when vLLM seeks back to them.
    "mpeg4": Codec(_is_whole_mpeg4, takes=lambda context: not context.has_b_frames),
}
