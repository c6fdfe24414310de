"""Small clips and sounds, for the checks at start."""

import wave
from io import BytesIO

import av
import numpy as np


def sample_clip(width: int, height: int, frames: int) -> bytes:
    """An MP4 file of four frames a second."""
    file = BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=4, width=width, height=height)
        stream.codec_context.thread_count = 1
        for number in range(frames):
            pixels = np.full((height, width, 3), number * 9, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def sample_sound(seconds: float, rate: int) -> bytes:
    """A WAV file."""
    tone = np.sin(np.arange(int(seconds * rate)) / 9) * 9000
    with wave.open(file := BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(tone.astype("<i2").tobytes())
    return file.getvalue()
