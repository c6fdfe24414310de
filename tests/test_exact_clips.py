"""Clips, against stock vLLM. Each request is sent three times: cold, and twice warm."""

from fractions import Fraction
from itertools import product

import pytest

from .support.bodies import chat, image, picture, text
from .support.clips import (
    IN_FRAGMENTS,
    INDEX_FIRST,
    asking,
    clip,
    frame_list,
    from_frame,
    on_its_side,
    part,
    with_fields,
)
from .support.pair import ROUTES
from .support.setups import on

TESTED = ("qwen2.5-vl", "qwen3-vl", "onevision")
WIDE = (160, 90)
OFTEN = (("g", "2"),)
"""Every second frame is a key frame."""
LOW_LATENCY = (("x264-params", "intra-refresh=1:keyint=30:bframes=0:scenecut=0"),)
TRUSTED = {
    "h264": lambda: clip(WIDE, 3, "libx264", rate=25),
    "h264 at 29.97": lambda: clip(WIDE, 2, "libx264", rate=Fraction(30000, 1001)),
    "h264 with its index first": lambda: clip(WIDE, 3, "libx264", options=INDEX_FIRST),
    "h264 in fragments": lambda: clip(WIDE, 3, "libx264", options=IN_FRAGMENTS),
    "h264 on its side": lambda: on_its_side(clip(WIDE, 3, "libx264")),
    "h264 in mov": lambda: clip(WIDE, 3, "libx264", "mov"),
    "vp9": lambda: clip(WIDE, 3, "libvpx-vp9"),
    "vp9 with no frame count": lambda: clip(WIDE, 3, "libvpx-vp9", "webm", 10),
    "mpeg4": lambda: clip((70, 130), 2.25),
    "a pause that vLLM does not notice": lambda: clip(WIDE, 3, "libx264", pause=9),
    "a title in Latin-1": lambda: clip(WIDE, 2, "libx264").replace(b"Lavf", b"Caf\xe9"),
    "two frames": lambda: clip(WIDE, 0.5, "libx264"),
    "longer than the frames kept": lambda: clip((64, 64), 45, "libx264"),
}


def _cut_short():
    file = clip(WIDE, 4, "libx264", rate=25, options=INDEX_FIRST)
    return file[: len(file) * 3 // 4]


DOUBTED = {
    "variable rate": (lambda: clip(WIDE, 3, "libx264", pause=9, coding=OFTEN), "variable_rate"),
    "no whole picture at first": (
        lambda: from_frame(clip(WIDE, 4, "libx264", rate=25, coding=LOW_LATENCY), 35),
        "frame_count",
    ),
    "h264 in avi": (lambda: clip(WIDE, 2, "libx264", "avi"), "format"),
    "variable rate in webm": (lambda: clip(WIDE, 3, "libvpx-vp9", "webm", pause=9), "frame_count"),
    "cut short": (_cut_short, "damaged"),
    "vp8": (lambda: clip(WIDE, 2, "libvpx", "webm"), "format"),
    "frames": (lambda: frame_list(*(picture(WIDE, seed=n) for n in range(5))), "frame_list"),
}


def watch(*sources, **fields):
    return asking(*(part("video", source) for source in sources), **fields)


@on(*TESTED)
@pytest.mark.parametrize("name", TRUSTED)
def test_a_clip_is_laid_out_from_its_header(pair, name):
    pair.lays_out(watch(TRUSTED[name]()))


@on(*TESTED)
@pytest.mark.parametrize("name", DOUBTED)
def test_a_clip_whose_header_cannot_be_trusted_is_decoded_once(pair, name):
    make, reason = DOUBTED[name]
    pair.lays_out(watch(make()), {reason: 1})
    pair.lays_out(watch(clip(), make(), user="another request"))


@on(*TESTED)
def test_clips_with_the_same_words_and_one_clip_under_other_options(pair):
    first, second = clip(WIDE, 6, "libx264", seed=1), clip(WIDE, 6, "libx264", seed=2)
    bodies = [watch(first), watch(second)]
    for options in ({"num_frames": 4}, {"num_frames": 6}, {"fps": 1}):
        bodies.append(watch(first, media_io_kwargs={"video": options}))
    if pair.name != "onevision":
        bodies.append(watch(first, mm_processor_kwargs={"max_pixels": 9000, "min_pixels": 4096}))
    hashes = {pair.lays_out(body)["mm_hashes"]["video"][0] for body in bodies}
    assert len(hashes) == len(bodies)


@on(*TESTED)
def test_a_clip_that_must_be_decoded_costs_only_itself(pair):
    photos = [image(picture((640, 480), seed=n)) for n in range(3)]
    doubted = part("video", clip(WIDE, 3, "libx264", pause=7, coding=OFTEN))
    body = asking(photos[0], doubted, photos[1], part("video", clip()), photos[2])
    pair.lays_out(body, {"variable_rate": 1})


@on(*TESTED)
def test_an_image_that_must_be_decoded_does_not_drag_a_clip_down(pair):
    odd = image(picture((90, 70), kind="tiff", seed=27))
    pair.lays_out(asking(odd, part("video", clip(WIDE, 2, "libx264", seed=3))), {"format": 1})


@on(*TESTED)
def test_a_resent_clip_is_not_read_again(pair):
    messages = [[part("video", clip(WIDE, 5, "libx264", seed=4)), text("What is this?")]]
    pair.lays_out(chat(*messages, mm_payload="none"))
    for turn in range(2):
        messages += {"role": "assistant", "content": "Stripes."}, f"And at second {turn}?"
        body = chat(*messages, mm_payload="none")
        assert pair.lookups(lambda body=body: pair.lays_out(body))["files"] == (3, 0)


@on(*TESTED)
def test_each_payload_of_a_clip_and_truncation(pair):
    file = clip(WIDE, 2, "libx264")
    pair.renders(watch(file, file, payload="tensors"))
    # vLLM refuses that payload for a model whose clips have nothing but pixels.
    pair.renders_if(pair.name != "onevision", watch(file, file, payload="metadata"))
    pair.renders(watch(file, truncate_prompt_tokens=4000), may_step_aside=["tokenizer"])
    frames = frame_list(picture(WIDE), picture(WIDE, seed=1))
    body = asking(part("video", file), image(picture()), part("video", frames))
    features = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE").features
    assert [one.source for one in features] == [file, picture(), frames.encode()]


@on("qwen2.5-vl")
def test_a_file_that_is_no_clip_is_refused(pair):
    whole = clip(WIDE, 3, "libx264")
    for file in (b"junk", whole[: len(whole) // 2], "data:video/mp4;base64,!", frame_list(b"junk")):
        pair.refuses(watch(file))
    pair.lays_out(watch(whole))


@on("qwen2.5-vl")
def test_a_damaged_index_ends_no_worker(pair):
    """Stock vLLM crashes on some of these."""
    whole, workers = clip(WIDE, 3, "libx264"), pair.sidecar.workers()
    for box, offset in product((b"stsz", b"stco", b"stsc", b"stts"), (8, 12, 16, 24)):
        for number in (-16_774_222, 1 << 30):
            status, reply = pair.sidecar.post(
                ROUTES["chat"], watch(with_fields(whole, box, offset, number))
            )
            assert status in (200, 400), reply
    assert pair.sidecar.workers() == workers


@on("qwen3-vl")
def test_a_second_choice_of_frames_is_refused_as_stock_refuses_it(pair):
    options = {"fps": 4, "do_sample_frames": True}
    pair.refuses(watch(TRUSTED["h264"](), mm_processor_kwargs=options))


@on("qwen2.5-vl")
def test_frames_that_are_smaller_than_their_file_are_hashed_in_its_place(pair):
    file = clip((16, 16), 8)  # Its sound track makes it large.
    pair.lays_out(watch(file), {"tiny_frames": 1})


@on("qwen3.5", "gemma4", "glm4.6v", "internvl")
def test_the_start_up_check_decides_for_clips_of_other_families(pair):
    files = [TRUSTED[name]() for name in ("h264", "vp9", "h264 on its side")]
    for file in (*files, DOUBTED["variable rate"][0]()):
        pair.renders(asking(image(picture()), part("video", file)), may_step_aside=["video_layout"])
