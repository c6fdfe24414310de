"""Small clips and sounds, and the content parts that hold them."""

import base64
import io
import struct
import tempfile
from fractions import Fraction
from functools import cache
from itertools import dropwhile

import av
import numpy as np
import soundfile

from .bodies import chat, text

_RATE = 16_000
_QUICK = {"libx264": {"preset": "veryfast"}, "libvpx-vp9": {"deadline": "realtime"}}
INDEX_FIRST = (("movflags", "faststart"),)
IN_FRAGMENTS = (("movflags", "frag_keyframe+empty_moov"),)


def _tone(seconds, pitch, rate=_RATE):
    return np.sin(np.arange(int(seconds * rate)) * pitch * 2 * np.pi / rate).astype(np.float32)


@cache
def sound(seconds=1, pitch=440, kind="wav", rate=_RATE, channels=1):
    file = io.BytesIO()
    tones = [_tone(seconds, pitch * (n + 1), rate) / 2 for n in range(channels)]
    soundfile.write(file, np.stack(tones, 1), rate, format=kind)
    return file.getvalue()


@cache
def clip(size=(64, 64), seconds=2, codec="mpeg4", kind="mp4", rate=4, **how):
    """A moving pattern. An MPEG-4 one has a sound track too.

    `how` may have `seed`, `options` for the container, `coding` for the codec, and `pause`: the
    number of frames for which the picture stands still halfway, which makes the rate variable.
    """
    noise = np.random.default_rng(how.get("seed", 0)).integers(0, 255, (4, 4, 3), np.uint8)
    pixels = np.kron(noise, np.ones((size[1] // 4 + 1, size[0] // 4 + 1, 1), np.uint8))
    count, options = int(rate * seconds), dict(how.get("options", ()))
    with tempfile.NamedTemporaryFile() as file:  # FFmpeg reopens it to move the index.
        with av.open(file.name, "w", kind, options) as container:
            video = container.add_stream(
                codec, rate, _QUICK.get(codec, {}) | dict(how.get("coding", ()))
            )
            video.width, video.height = size
            audio = codec == "mpeg4" and container.add_stream("aac", rate=_RATE, layout="mono")
            for number in range(count):
                moved = np.roll(pixels, number * 3, 1)[: size[1], : size[0]]
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(moved), "rgb24")
                frame.pts = number + how.get("pause", 0) * (number > count // 2)
                frame.time_base = 1 / Fraction(rate)
                container.mux(video.encode(frame))
            container.mux(video.encode())
            if audio:
                samples = av.AudioFrame.from_ndarray(_tone(seconds, 440)[None], "fltp", "mono")
                samples.sample_rate = _RATE
                container.mux([*audio.encode(samples), *audio.encode()])
        return file.read()


def from_frame(file, first):
    """The clip from the first key frame after that one, as a cut with no new encoding leaves it."""
    with av.open(io.BytesIO(file)) as whole, av.open(cut := io.BytesIO(), "w", "mp4") as rest:
        stream = rest.add_stream_from_template(whole.streams.video[0])
        packets = [one for one in whole.demux(video=0) if one.size][first:]
        packets = list(dropwhile(lambda one: not one.is_keyframe, packets))
        start = packets[0].pts
        for one in packets:
            one.stream, one.pts, one.dts = stream, one.pts - start, one.dts - start
            rest.mux(one)
    return cut.getvalue()


def with_fields(mp4, box, offset, *numbers):
    """The file with other 32-bit numbers in the first box of that name."""
    at, new = mp4.index(box) + len(box) + offset, struct.pack(f">{len(numbers)}i", *numbers)
    return mp4[:at] + new + mp4[at + len(new) :]


def on_its_side(mp4):
    """As a phone that is held upright saves it: with a quarter turn in the track's matrix."""
    return with_fields(mp4, b"tkhd", 40, 0, 1 << 16, 0, -1 << 16, 0, 0)


def part(kind, source=None, **fields):
    """`kind` is "video" or "audio". `source` is a file, a URL, or None beside a `uuid`."""
    if isinstance(source, bytes):
        media_type = "video/mp4" if kind == "video" else "audio/wav"
        source = f"data:{media_type};base64,{base64.b64encode(source).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": source and {"url": source}, **fields}


def frame_list(*files):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(one).decode() for one in files)


def asking(*parts, payload="none", **fields):
    return chat([*parts, text("What is this?")], mm_payload=payload, **fields)


def claiming(frames, file):
    """An MP4 file of a few KB, whose last track claims so many frames of one byte each."""
    at = file.rindex(b"trak")
    track = with_fields(with_fields(file[at:], b"stsz", 4, 1, frames), b"stsc", 12, frames)
    return file[:at] + track
