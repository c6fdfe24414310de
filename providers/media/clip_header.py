"""Reads a clip's container without decoding it: for the limits, and to count its frames."""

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
from .packets import CODECS

_DECODED_IMAGES_A_CLIP = 400
_NOT_INTERLACED = (0, 1)  # FFmpeg's "unknown" and "progressive".
_CONTAINERS = ("mov", "matroska", "avi")  # FFmpeg's names, which cover MP4 and WebM.
_FEWEST_FRAMES_TO_SEEK_IN = 32
"""OpenCV seeks to 16 frames before its target, and may miscount by one near a clip's start."""
_HIGHEST_NOMINAL_RATE = 1000
"""A browser's recording states this rate, and so seems to have far more frames than it has."""


class ClipHeader(NamedTuple):
    width: int
    height: int
    frames: int
    """As many as it has packets."""
    frames_a_second: float
    """As OpenCV reads it, which vLLM decodes with."""
    doubt: str
    """Why vLLM may not find just those frames. Empty if the header can be trusted."""

    @property
    def pixels(self) -> int:
        return self.width * self.height * self.frames


class _Packets(NamedTuple):
    total: int
    times: list[float]
    key_times: list[float]
    """Those of the key frames. Both are in seconds."""
    doubt: str


def read_clip(data: bytes, limits: Limits, supervisor: Supervisor) -> ClipHeader:
    """Raises `RequestError` for a file that is no clip, or is past the limits."""
    try:
        with opened(data, limits, supervisor) as container:
            stream = container.streams.video[0]
            check_frame_pixels(stream.width * stream.height, limits)
            check_frame_count(stream.frames, limits)
            packets = _walk(container, stream, limits)
            width, height, claimed, rate = _as_opencv_reads(data)
    except (av.FFmpegError, IndexError, AttributeError, ValueError):
        raise RequestError("A clip cannot be opened as a video.", "video_url") from None
    check_frame_pixels(width * height, limits)
    if not 0 < rate <= _HIGHEST_NOMINAL_RATE:
        check_frame_count(claimed, limits)
    if rate > 0 and (seconds := max(claimed, packets.total) / rate) > limits.max_clip_seconds:
        what = f"A clip lasts {seconds:.0f} s, and the limit is {limits.max_clip_seconds:g}"
        raise past_limit(what, "--max-clip-seconds", "video_url")
    is_empty = min(width, height, packets.total, rate) <= 0
    doubt = packets.doubt or ("frame_count" if is_empty else _doubt_count(packets, claimed, rate))
    return ClipHeader(width, height, packets.total, rate, doubt)


def check_decodable(clip: ClipHeader, limits: Limits) -> None:
    """vLLM decodes every frame, whichever it keeps."""
    if clip.pixels > (most := _DECODED_IMAGES_A_CLIP * limits.max_decoded_pixels):
        what = f"A clip of {clip.pixels} pixels would have to be decoded, and the limit is {most}"
        raise past_limit(what, "--max-decoded-pixels", "video_url")


def check_frame_pixels(pixels: int, limits: Limits) -> None:
    if pixels > (most := limits.max_decoded_pixels):
        what = f"A clip's frames have {pixels} pixels, and the limit is {most}"
        raise past_limit(what, "--max-decoded-pixels", "video_url")


def _doubt_count(packets: _Packets, claimed: int, rate: float) -> str:
    """vLLM seeks to the end, and believes the count there if it is two or more below the claim.

    OpenCV gets that count from a key frame's time and the rate, plus the frames that follow it.
    """
    times = np.sort(packets.times)
    keys = np.array(packets.key_times)
    drifts = (keys - times[0]) * rate - np.searchsorted(times, keys)  # In frames.
    if claimed == packets.total:
        return "" if drifts.min() > -1.25 else "variable_rate"
    # As where Matroska, which has no frame count, has a sound that outlasts the picture.
    is_corrected = claimed > packets.total + 1 > _FEWEST_FRAMES_TO_SEEK_IN
    is_corrected &= bool(np.abs(drifts).max() < 0.25)
    return "" if is_corrected else "frame_count"


class _Seekable(BytesIO):
    """OpenCV crashes if `seek` raises, as it does for a damaged index."""

    has_failed = False

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            self.has_failed = True
            return -1


def _as_opencv_reads(data: bytes) -> tuple[int, int, int, float]:
    """The width, the height, the number of frames and their rate."""
    file = _Seekable(data)  # OpenCV also crashes if `release` drops the last reference to it.
    capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
    asked = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_COUNT
    width, height, frames = (int(capture.get(one)) for one in asked)
    rate = capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    if file.has_failed:
        raise ValueError("vLLM's own decoder would crash on it")
    return width, height, frames, rate


def _walk(container: Any, stream: Any, limits: Limits) -> _Packets:
    context, unit = stream.codec_context, float(stream.time_base)
    codec = CODECS.get(context.name)
    is_plain = len(container.streams.video) == 1 and context.field_order in _NOT_INTERLACED
    is_plain &= container.format.name.startswith(_CONTAINERS)
    doubt = "" if codec and is_plain and codec.takes(context) else "format"
    count, times, key_times = 0, list[float](), list[float]()
    try:
        for packet in filter(lambda one: one.size, container.demux(stream)):
            check_frame_count(count := count + 1, limits)
            if doubt or not codec:
                continue
            data = memoryview(packet)
            if packet.is_corrupt or not codec.is_whole(data):
                doubt = "damaged"
            elif packet.pts is None or packet.is_discard:
                doubt = "frame_count"
            elif not (times or (packet.is_keyframe and codec.may_be_first(data))):
                doubt = "frame_count"  # A decoder shows nothing until it has a whole picture.
            else:
                times.append(packet.pts * unit)
                key_times += times[-1:] * packet.is_keyframe
    except av.FFmpegError:
        doubt = "damaged"
    return _Packets(count, times, key_times, doubt)
