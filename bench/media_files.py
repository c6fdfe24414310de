"""The benchmark's photos, clips and sounds. No two are the same file."""

import io
import random
from functools import cached_property

import av
import numpy as np
import soundfile
from PIL import Image

from tests.support.vocabularies import package_file

_FRAME_RATE, _CLIP_SECONDS, _SOUND_RATE, _SOUND_SECONDS = 30, 10, 16_000, 15


class MediaFiles:
    def __init__(self, source: random.Random) -> None:
        self._random = source
        self._photos = [
            Image.open(package_file("llama_models", f"resources/{name}")).convert("RGB")
            for name in ("dog.jpg", "pasta.jpeg")
        ]

    def photo(self, width: int, height: int) -> bytes:
        """A crop of a photograph, with grain to give it the file size of a camera's."""
        photo = self._random.choice(self._photos)
        box = (self._random.randrange(60), self._random.randrange(60), *photo.size)
        pixels = np.asarray(photo.resize((width, height), box=box), np.int16)
        grain = self._noise().integers(-7, 8, (height, width, 1))
        grainy = Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))
        grainy.save(file := io.BytesIO(), "jpeg", quality=87)
        return file.getvalue()

    def clip(self) -> bytes:
        """About 10 s of 720p in H.264. Encoding is slow, so all are cuts of one longer take."""
        frames = _FRAME_RATE * _CLIP_SECONDS + self._random.randrange(-15, 15)
        file = io.BytesIO()
        with av.open(io.BytesIO(self._take)) as take, av.open(file, "w", "mp4") as cut:
            cut.metadata["title"] = str(self._random.getrandbits(64))
            stream = cut.add_stream_from_template(take.streams.video[0])
            for _, packet in zip(range(frames), take.demux(), strict=False):
                packet.stream = stream
                cut.mux(packet)
        return file.getvalue()

    def sound(self) -> bytes:
        """About 15 s of noise, in a WAV file of about a photo's size."""
        samples = _SOUND_RATE * _SOUND_SECONDS + self._random.randrange(-8000, 8000)
        file = io.BytesIO()
        soundfile.write(file, self._noise().uniform(-0.3, 0.3, samples), _SOUND_RATE, format="wav")
        return file.getvalue()

    @cached_property
    def _take(self) -> bytes:
        """A pan across a photograph at 2 Mbit/s, with no B-frames, so that it can end anywhere."""
        scene = np.asarray(self._photos[0].resize((2000, 1200)))
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            options = {"preset": "veryfast", "bf": "0", "b": "2M"}
            stream = container.add_stream("libx264", _FRAME_RATE, options, width=1280, height=720)
            for at in range(_FRAME_RATE * (_CLIP_SECONDS + 1)):
                pixels = np.ascontiguousarray(scene[at : at + 720, 2 * at : 2 * at + 1280])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        return file.getvalue()

    def _noise(self) -> np.random.Generator:
        return np.random.default_rng(self._random.getrandbits(32))
