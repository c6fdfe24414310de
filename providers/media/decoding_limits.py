"""What is checked before a clip or a sound is decoded. vLLM's loader checks a sound's length."""

from contextlib import suppress

import av
import pybase64

from ...core.errors import RequestError
from ...core.settings import Limits
from ...core.supervision import HEAVY, Supervisor
from ..upstream.media.unread_file import File
from .clip_header import check_decodable, check_frame_pixels, read_clip
from .container import may_be_mp4, opened
from .image_files import pixel_count

_SECONDS_A_CLIPS_PIXEL, _SECONDS_A_BYTE_OF_SOUND = 4e-9, 1e-7
_PLAYLISTS = b"ffconcat", b"#EXTM3U"
_HEADER_CHARS = 1 << 18


def check_before_decoding(
    modality: str, file: File, limits: Limits, supervisor: Supervisor
) -> None:
    if isinstance(file, str):
        supervisor.expect(HEAVY)
        _check_frame_list(file, limits)
    elif modality == "video":
        check_decodable(header := read_clip(file, limits, supervisor), limits)
        supervisor.expect(header.pixels * _SECONDS_A_CLIPS_PIXEL)
    elif file.startswith(_PLAYLISTS):  # FFmpeg would open the files that it names.
        raise RequestError("A sound must be one file, and not a playlist.", "audio_url")
    else:
        if may_be_mp4(file):  # vLLM would not bound its index.
            with suppress(av.FFmpegError, ValueError), opened(file, limits, supervisor):
                pass
        supervisor.expect(len(file) * _SECONDS_A_BYTE_OF_SOUND)


def _check_frame_list(url: str, limits: Limits) -> None:
    """vLLM's budget bounds all frames together. All must have the first one's size."""
    first = url[:_HEADER_CHARS].split(",", 2)[1]
    try:
        pixels = pixel_count(pybase64.b64decode(first[: len(first) // 4 * 4]))
    except ValueError:
        return
    check_frame_pixels(pixels, limits)
