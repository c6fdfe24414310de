"""Small clips and sounds, and the content parts that hold them."""

import base64
import io
from functools import cache

import av
import numpy as np
import soundfile

_RATE = 16_000


def _tone(seconds, pitch):
    return np.sin(np.arange(int(seconds * _RATE)) * pitch * 2 * np.pi / _RATE).astype(np.float32)


@cache
def sound(seconds=1, pitch=440):
    file = io.BytesIO()
    soundfile.write(file, _tone(seconds, pitch), _RATE, format="wav")
    return file.getvalue()


@cache
def clip(size=(64, 64), seconds=2):
    """An MP4 file with a sound track."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        video = container.add_stream("mpeg4", rate=4, width=size[0], height=size[1])
        audio = container.add_stream("aac", rate=_RATE, layout="mono")
        for number in range(4 * seconds):
            pixels = np.full((size[1], size[0], 3), number * 10, np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        samples = av.AudioFrame.from_ndarray(_tone(seconds, 440)[None], "fltp", "mono")
        samples.sample_rate = _RATE
        for packets in (audio.encode(samples), audio.encode(), video.encode()):
            container.mux(packets)
    return file.getvalue()


def part(kind, source=None, **fields):
    """`kind` is "video" or "audio". `source` is a file, a URL, or None beside a `uuid`."""
    if isinstance(source, bytes):
        media_type = "video/mp4" if kind == "video" else "audio/wav"
        source = f"data:{media_type};base64,{base64.b64encode(source).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": source and {"url": source}, **fields}
