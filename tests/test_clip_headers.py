"""A clip's header is trusted only where vLLM's own decoder finds just those frames."""

import io
import random
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest

from tokenside.core.settings import Limits
from tokenside.core.supervision import Supervisor

from .support.examples import examples

KINDS = {
    "libx264": ("mp4", "mov", "matroska", "flv"),
    "libx265": ("mp4", "matroska"),
    "libvpx-vp9": ("webm", "mp4"),
    "mpeg4": ("mp4", "matroska"),
}
CODING = {
    "libx264": [{"preset": "veryfast"}, {"bf": "0"}, {"x264-params": "open-gop=1"}],
    "libx265": [{"preset": "ultrafast", "x265-params": "log-level=none:pools=none"}],
    "libvpx-vp9": [{"deadline": "realtime"}],
    "mpeg4": [{}, {"bf": "2"}],
}
# How long a frame is shown, in frames of the nominal rate.
PACES = [
    lambda _: 1,
    lambda choose: 1 + (choose.random() < 0.04),
    lambda choose: choose.uniform(0.6, 1.4),
    lambda choose: 1 + 9 * (choose.random() < 0.05),
]


def generated_clip(choose):
    codec, pace = choose.choice(list(KINDS)), choose.choice(PACES)
    kind, rate = choose.choice(KINDS[codec]), choose.choice([4, 24, Fraction(30000, 1001), 60])
    coding = choose.choice(CODING[codec]) | {"g": str(choose.choice([1, 5, 30, 250]))}
    fragments = {"movflags": "frag_keyframe+empty_moov"} if choose.random() < 0.2 else {}
    more_sound, time = choose.choice([None, 0, 0.03, 0.1, 1]), choose.choice([0, 0, 0.2])
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    with av.open(file := io.BytesIO(), "w", kind, fragments) as container:
        video = container.add_stream(codec, rate, coding, width=64, height=64)
        video.codec_context.time_base = unit = Fraction(1, 6000)
        if more_sound is not None:
            name = "libopus" if kind == "webm" else "aac"
            audio = container.add_stream(name, rate=16_000, layout="mono")
        for number in range(choose.choice([1, 3, 7, 33, 45])):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, number, 1), "rgb24")
            frame.pts, frame.time_base = round(time / unit), unit
            container.mux(video.encode(frame))
            time += pace(choose) / rate
        container.mux(video.encode())
        if more_sound is not None:
            silence = np.zeros((1, int((time + more_sound) * 16_000) + 1), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate = 16_000
            container.mux([*audio.encode(samples), *audio.encode()])
    return file.getvalue()


@pytest.mark.families
def test_generated_clips():
    from vllm.multimodal.video_decoders.opencv import OpenCVVideoBackendMixin as Stock

    from tokenside.providers.media.clip_header import read_clip

    doubts = Counter()
    for seed in range(examples(120)):
        try:
            file = generated_clip(random.Random(seed))
        except av.FFmpegError:  # A container takes only some times.
            continue
        header = read_clip(file, Limits(), Supervisor())
        doubts[header.doubt] += 1
        if not header.doubt:
            found = Stock.get_video_metadata(file, cap=(capture := Stock.open_video_capture(file)))
            decoded = sum(iter(capture.grab, False))
            assert (found.total_frames_num, decoded) == (header.frames, header.frames), seed
            assert found.original_fps == header.frames_a_second
    assert doubts[""] > examples(120) / 3
    assert doubts.keys() >= {"format", "frame_count", "variable_rate"}
