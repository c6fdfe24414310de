"""Reads a clip's container without decoding it: for the limits, and to count its frames."""

from collections.abc import Callable
from io import BytesIO
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from ...core.errors import RequestError
from ...core.limits import past_limit
from ...core.settings import Limits
from ...core.supervision import Supervisor
from .container import check_frame_count, opened

_DECODED_IMAGES_A_CLIP = 100
_SHORTEST_CODED_MPEG4_FRAME_BYTES = 8
_NOT_INTERLACED = (0, 1)  # FFmpeg's "unknown" and "progressive".


class ClipHeader(NamedTuple):
    """The numbers are OpenCV's, which vLLM decodes with."""

    width: int
    height: int
    frames: int
    frames_a_second: float
    doubt: str
    """Why decoding may not give just those frames. Empty if the header can be trusted."""

    @property
    def pixels(self) -> int:
        return self.width * self.height * self.frames


def read_clip(data: bytes, limits: Limits, supervisor: Supervisor) -> ClipHeader:
    """Raises `RequestError` for a file that is no clip, or is past the limits."""
    try:
        with opened(data, limits, supervisor) as container:
            stream = container.streams.video[0]
            _check_frame(stream.width, stream.height, limits)
            check_frame_count(stream.frames, limits)
            count, times, doubt = _walk(container, stream, limits)
            width, height, claimed, rate = _as_opencv_reads(data)
    except (av.FFmpegError, IndexError, AttributeError, ValueError):
        raise RequestError("A clip cannot be opened as a video.", "video_url") from None
    frames = max(claimed, count)
    _check_frame(width, height, limits)
    check_frame_count(frames, limits)
    if rate > 0 and frames / rate > limits.max_clip_seconds:
        what = f"A clip lasts {frames / rate:.0f} s, and the limit is {limits.max_clip_seconds:g}"
        raise past_limit(what, "--max-clip-seconds", "video_url")
    if not doubt and (claimed != count or min(width, height, count, rate) <= 0):
        doubt = "frame_count"
    # vLLM corrects the count by seeking, and OpenCV seeks by time.
    if not doubt and np.abs((np.sort(times) - times[0]) * rate - np.arange(count)).max() >= 0.5:
        doubt = "variable_rate"
    return ClipHeader(width, height, frames, rate, doubt)


def check_decodable(clip: ClipHeader, limits: Limits) -> None:
    """vLLM decodes every frame, whichever it keeps."""
    if clip.pixels > (most := _DECODED_IMAGES_A_CLIP * limits.max_decoded_pixels):
        what = f"A clip of {clip.pixels} pixels would have to be decoded, and the limit is {most}"
        raise past_limit(what, "--max-decoded-pixels", "video_url")


def _check_frame(width: int, height: int, limits: Limits) -> None:
    if width * height > (most := limits.max_decoded_pixels):
        what = f"A clip's frames have {width * height} pixels, and the limit is {most}"
        raise past_limit(what, "--max-decoded-pixels", "video_url")


def _as_opencv_reads(data: bytes) -> tuple[int, int, int, float]:
    """The width, the height, the number of frames and their rate."""
    file = BytesIO(data)  # OpenCV crashes if `release` drops the last reference to it.
    capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
    asked = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_COUNT
    width, height, frames = (int(capture.get(one)) for one in asked)
    rate = capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return width, height, frames, rate


def _walk(container: Any, stream: Any, limits: Limits) -> tuple[int, list[float], str]:
    """The number of packets, their times in seconds, and any doubt that each gives one frame."""
    is_whole, codec = _IS_WHOLE.get(stream.codec_context.name), stream.codec_context
    is_plain = len(container.streams.video) == 1 and codec.field_order in _NOT_INTERLACED
    count, times, doubt = 0, list[float](), "" if is_whole and is_plain else "format"
    unit = float(stream.time_base)
    try:
        for packet in filter(lambda one: one.size, container.demux(stream)):
            check_frame_count(count := count + 1, limits)
            if doubt or not is_whole:
                continue
            if packet.pts is None or packet.is_discard or not (times or packet.is_keyframe):
                doubt = "frame_count"
            elif packet.is_corrupt or not is_whole(memoryview(packet)):
                doubt = "damaged"
            else:
                times.append(packet.pts * unit)
    except av.FFmpegError:
        doubt = "damaged"
    return count, times, doubt


def _has_whole_units(packet: memoryview) -> bool:
    """In MP4 and Matroska, each unit of an H.264 or H.265 frame begins with its length."""
    at = 0
    while at < len(packet) and (size := int.from_bytes(packet[at : at + 4])):
        at += 4 + size
    return at == len(packet)


_IS_WHOLE: dict[str, Callable[[memoryview], bool]] = {
    "h264": _has_whole_units,
    "hevc": _has_whole_units,
    "vp9": lambda packet: packet[0] >> 6 == 0b10,  # Its frame marker.
    "mpeg4": lambda packet: (
        bytes(packet[:3]) == b"\0\0\1" and len(packet) >= _SHORTEST_CODED_MPEG4_FRAME_BYTES
    ),
}
