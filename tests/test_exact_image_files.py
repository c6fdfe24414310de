"""Kinds of image file against stock vLLM, and which of them are decoded."""

import base64
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from tokenside.client import CallError

from .support.bodies import chat, damaged_file, exif, look, picture
from .support.examples import examples
from .support.image_files import (
    AFTER_THE_END,
    CLIP,
    animation,
    before_end,
    photo,
    png_chunk,
    without_huffman_tables,
)
from .support.memory import watch_peak
from .support.setups import FAMILIES, on

each_family = on(*FAMILIES)
WIDE = (200, 60)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
_SEEDS = itertools.count(100)  # A file is decoded only the first time that it is seen.


@each_family
def test_every_orientation(pair):
    pair.lays_out(look(*(picture(WIDE, exif=exif(turn)) for turn in range(0, 5))))
    pair.lays_out(look(*(picture(WIDE, exif=exif(turn)) for turn in range(5, 10))))
    pair.lays_out(look(*(picture(WIDE, kind=kind, exif=exif(6)) for kind in ("png", "webp"))))


@each_family
def test_orientation_in_xmp_and_junk_in_exif(pair):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    pair.lays_out(look(picture(WIDE, xmp=XMP), picture(WIDE, kind="png", pnginfo=info)))
    junk = [b"Exif\0\0junk", exif(6)[:-7], b"Exif\0\0MM\0*\xff\xff\xff\xff"]
    pair.lays_out(look(*(picture(WIDE, exif=block, xmp=XMP) for block in junk)))
    pair.lays_out(look(*(picture(WIDE, kind="webp", exif=block) for block in junk)))


@on("qwen2.5-vl")
@settings(max_examples=examples(30))
@given(seed=st.integers(0, 2**32), kind=st.sampled_from(["jpeg", "png", "webp"]))
def test_damaged_exif(pair, seed, kind):
    """Pillow gives up on the turn if it cannot write the other tags back."""
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0128: 2, 0x0132: "2020:01:01"})
    block, chance = bytearray(tags.tobytes()), random.Random(seed)
    for _ in range(2):
        block[chance.randrange(14, len(block))] = chance.choice([0, 1, 2, 3, 5, 7, 255])
    pair.lays_out(look(picture((300, 29), kind=kind, exif=bytes(block)), mm_payload="metadata"))


@each_family
def test_colour_modes(pair):
    files = [picture(mode=mode, kind="png") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")]
    files += [picture(mode="L"), picture(mode="CMYK"), picture(progressive=True)]
    files += [picture(mode="RGBA", kind="webp"), picture(kind="webp", lossless=True)]
    files += [
        picture(mode=mode, kind="png", transparency=key)
        for mode, key in (("P", 0), ("L", 7), ("RGB", (1, 2, 3)), ("P", b"\0\x80"))
    ]
    for start in range(0, len(files), 5):
        pair.lays_out(look(*files[start : start + 5]))


@each_family
def test_what_follows_a_jpegs_end_is_not_read(pair):
    assert b"\xff\xd9" in CLIP
    for options in ({}, {"progressive": True}, {"restart_marker_blocks": 2, "exif": exif(6)}):
        pair.lays_out(look(*(photo(**options) + after for after in AFTER_THE_END)))
    pair.lays_out(look(animation("mpo") + CLIP, picture(kind="png") + CLIP))


@on("qwen2.5-vl")
def test_jpegs_whose_headers_differ_only_in_their_size(pair):
    for turn in ({}, {"exif": exif(6)}):
        pair.lays_out(look(*(photo(size, **turn) for size in (WIDE, (60, 200), (333, 77)))))
    file = photo(WIDE)
    at = file.index(b"\xff\xc0") + 5
    for size in (bytes(4), b"\xff" * 4):
        pair.refuses(look(file[:at] + size + file[at + 4 :]))


@on("qwen2.5-vl")
def test_a_known_header_does_not_vouch_for_the_picture_after_it(pair):
    whole = photo((1200, 900), seed=3)
    pair.lays_out(look(whole))
    pair.lays_out(look(*(whole + after for after in AFTER_THE_END)))
    for kept in (len(whole) // 10, len(whole) - 9000):
        pair.refuses(look(whole[:kept] + bytes(99)))
        pair.same(look(whole[:kept] + CLIP), may_step_aside=["image_layout"])


@each_family
def test_chunks_after_a_pngs_pixels(pair):
    png = picture(WIDE, kind="png")
    raw_profile = b"Raw profile type exif\0\nexif\n 1\n" + exif(8).hex().encode()
    late = [
        png_chunk(b"tEXt", b"Software\0An editor") + png_chunk(b"tIME", bytes(7)),
        png_chunk(b"eXIf", exif(6)[6:]),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        png_chunk(b"tEXt", raw_profile),
        png_chunk(b"prVt", b"A maker's own"),
    ]
    pair.lays_out(look(*(before_end(png, chunk) for chunk in late)))
    turned_twice = before_end(
        picture(WIDE, kind="png", exif=exif(6)), png_chunk(b"eXIf", exif(1)[6:])
    )
    pair.lays_out(look(turned_twice))
    wrong_checksum = png_chunk(b"eXIf", exif(6)[6:])[:-4] + b"junk"
    odd = [before_end(png, one) for one in (wrong_checksum, png_chunk(b"tRNS", bytes(6)))]
    pair.lays_out(look(*odd), decoding={"late_metadata": 2})


@each_family
def test_a_file_that_must_be_decoded_is_decoded_once_and_alone(pair):
    def new(kind, **options):
        return picture(WIDE, kind=kind, seed=next(_SEEDS), **options)

    photos = photo(seed=1), photo(seed=2)
    others = [new("gif"), new("bmp"), new("avif"), new("tiff", tiffinfo={0x0112: 6})]
    pair.lays_out(look(photos[0], *others, photos[1]), decoding={"format": 4})
    pair.lays_out(look(*others[::-1]))
    on_black = {"image": {"rgba_background_color": [0, 0, 0]}}
    clear = new("gif", mode="P", transparency=0)
    pair.lays_out(look(clear, clear), decoding={"format": 1})
    pair.lays_out(look(clear, media_io_kwargs=on_black))
    moving = [animation(kind, next(_SEEDS)) for kind in ("png", "webp", "gif")]
    pair.lays_out(look(*moving, picture()), decoding={"animated": 2, "format": 1})
    pair.lays_out(look(without_huffman_tables(new("jpeg"))), decoding={"odd_file": 1})


@each_family
def test_files_that_are_cut_short(pair):
    for kind in ("jpeg", "png", "webp", "gif", "bmp"):
        whole = picture((300, 200), kind=kind, seed=next(_SEEDS))
        pair.refuses(look(picture(), whole[: len(whole) // 2]))
        for size in (3, 30, len(whole) - 13, len(whole) - 1) if kind != "gif" else ():
            if kind == "png" and size > 30:  # Its pixels are whole.
                pair.lays_out(look(whole[:size]), decoding={"cut_short": 1})
            elif kind == "jpeg" and size > 30:  # So may these be, by chance.
                pair.same(look(whole[:size]), may_step_aside=["image_layout"])
            else:
                pair.refuses(look(whole[:size]))
    for options in ({}, {"progressive": True}):
        pair.refuses(look(photo(**options)[:-9000] + bytes(99)))
    pair.refuses(look(b"not an image"))
    pair.refuses(look("data:image/png;base64,!!"))
    pair.refuses(look("data:image/png,raw"))


@on("qwen2.5-vl")
@settings(max_examples=examples(30))
@given(
    kept=st.floats(0.05, 1) | st.just(1),
    after=st.sampled_from(AFTER_THE_END) | st.binary(min_size=1, max_size=9),
    progressive=st.booleans(),
)
def test_a_jpeg_that_may_be_cut_short_before_other_bytes(pair, kept, after, progressive):
    whole = photo(WIDE, progressive=progressive, exif=exif(6))
    body = look(whole[: int(kept * len(whole))] + after)
    pair.lays_out(body) if kept == 1 else pair.same(body, may_step_aside=["image_layout"])


@on("qwen2.5-vl")
@settings(max_examples=examples(20))
@given(kept=st.floats(0.2, 0.99), progressive=st.booleans(), turn=st.sampled_from([1, 6]))
def test_a_jpeg_that_is_cut_short_before_another(pair, kept, progressive, turn):
    whole = photo(WIDE, progressive=progressive, exif=exif(turn))
    if progressive or turn == 6:
        body = look(whole[: int(kept * len(whole))] + picture())
        pair.same(body, may_step_aside=["image_layout"])
    else:
        pair.lays_out(look(whole[: int(kept * len(whole))] + b"\xff\xd9"))


@on("qwen2.5-vl")
def test_damage_that_only_a_decode_finds_gets_a_result(pair):
    body = look(damaged_file())
    assert pair.stock.post("/v1/chat/completions/render", body)[0] == 400
    assert pair.client.chat(body).features
    pair.refuses(body | {"mm_payload": "tensors"})


@on("qwen2.5-vl")
def test_a_6_mb_inline_image(pair):
    file = photo((1500, 1400), "png")
    assert len(file) > 6_000_000
    pair.lays_out(look(file))


@on("qwen2.5-vl")
@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(
    ("last", "words"),
    [(picture((1920, 1080)), "DECODE_BYTES"), (b"junk", "Failed to load")],
    ids=["past the pixel budget", "no image"],
)
def test_a_bad_last_image_is_refused_without_decoding_the_others(pair, api, last, words):
    files = [picture((1920, 1080), seed=1)] * 86 + [last]
    sources = [{"type": "base64", "media_type": "image/jpeg", "data": b64(one)} for one in files]
    blocks = [{"type": "image", "source": source} for source in sources]
    body = look(*files) if api == "chat" else chat(blocks, model=pair.served_name, max_tokens=1)
    peak_mib = watch_peak(*(worker.pid for worker in pair.sidecar.workers()))
    with pytest.raises(CallError, match=f"INVALID_ARGUMENT.*{words}"):
        getattr(pair.client, api)(body)
    assert peak_mib() < 100


def b64(file):
    return base64.b64encode(file).decode()
