"""Images against stock vLLM, and which path rendered them."""

import io
import random
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from tokenside.client import CallError
from tokenside.providers.upstream.version import at_least

from .support.bodies import chat, damaged_file, exif, image, look, picture, text
from .support.media_host import MediaHost
from .support.pair import FAMILIES, on

each_family = on(*FAMILIES)
WIDE = (200, 60)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def laid_out(pair, body):
    """Asserts stock's reply, and that no pixel was decoded for it."""
    assert "image_layout" in pair.paths_on
    return pair.renders(body)["features"]


def decoded(pair, body, reason):
    """Asserts stock's reply, and that the file went to vLLM's loader."""
    pair.renders(body, aside={"image_layout": reason})


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def before_end(png, chunk):
    return png[:-12] + chunk + png[-12:]


def animation(kind):
    return picture(kind=kind, save_all=True, append_images=[Image.new("RGB", (64, 48), "red")])


@each_family
def test_every_orientation(pair):
    laid_out(pair, look(*(picture(WIDE, exif=exif(turn)) for turn in range(0, 5))))
    laid_out(pair, look(*(picture(WIDE, exif=exif(turn)) for turn in range(5, 10))))
    laid_out(pair, look(*(picture(WIDE, kind=kind, exif=exif(6)) for kind in ("png", "webp"))))


@each_family
def test_orientation_in_xmp_and_junk_in_exif(pair):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    laid_out(pair, look(picture(WIDE, xmp=XMP), picture(WIDE, kind="png", pnginfo=info)))
    junk = [b"Exif\0\0junk", exif(6)[:-7], b"Exif\0\0MM\0*\xff\xff\xff\xff"]
    laid_out(pair, look(*(picture(WIDE, exif=block, xmp=XMP) for block in junk)))
    laid_out(pair, look(*(picture(WIDE, kind="webp", exif=block) for block in junk)))


@on("qwen2.5-vl")
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), kind=st.sampled_from(["jpeg", "png", "webp"]))
def test_damaged_exif(pair, seed, kind):
    """Pillow gives up on the turn if it cannot write the other tags back."""
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0128: 2, 0x0132: "2020:01:01"})
    block, chance = bytearray(tags.tobytes()), random.Random(seed)
    for _ in range(2):
        block[chance.randrange(14, len(block))] = chance.choice([0, 1, 2, 3, 5, 7, 255])
    pair.renders(look(picture((300, 29), kind=kind, exif=bytes(block)), mm_payload="metadata"))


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
        laid_out(pair, look(*files[start : start + 5]))


@each_family
def test_odd_files_go_to_vllms_loader(pair):
    png = picture(WIDE, kind="png")
    decoded(pair, look(animation("gif"), picture(kind="bmp")), "format")
    decoded(pair, look(animation("png"), animation("webp"), picture()), "animated")
    decoded(pair, look(before_end(png, png_chunk(b"eXIf", exif(6)[6:]))), "late_metadata")
    decoded(pair, look(picture() + b"a camera's trailer"), "cut_short")
    laid_out(
        pair, look(before_end(png, png_chunk(b"tEXt", b"date:create\x002020")), animation("mpo"))
    )


@each_family
def test_files_that_are_cut_short(pair):
    for kind in ("jpeg", "png", "webp"):
        whole = picture((300, 200), kind=kind)
        pair.refuses(look(whole[: len(whole) // 2]))
        for size in (3, 30, len(whole) - 13, len(whole) - 1):
            pixels_are_whole = kind == "png" and size > 30
            aside = {"image_layout": "cut_short"}
            pair.renders_if(pixels_are_whole, look(whole[:size]), aside=aside)
    pair.refuses(look(b"not an image"))
    pair.refuses(look("data:image/png;base64,!!"))
    pair.refuses(look("data:image/png,raw"))


@on("qwen2.5-vl")
def test_damage_inside_the_pixels_is_the_one_difference(pair):
    body = look(damaged_file())
    assert pair.stock.post("/v1/chat/completions/render", body)[0] == 400
    assert pair.client.chat(body).features
    pair.refuses(body | {"mm_payload": "tensors"})


@each_family
@pytest.mark.parametrize(
    "sizes",
    [
        [(1, 1), (2, 3), (3, 1)],
        [(1, 150), (150, 1)],
        [(27, 29), (447, 449), (512, 513)],
        [(5000, 3500)],
    ],
    ids=["tiny", "thin", "near a multiple", "over the cap"],
)
def test_sizes(pair, sizes):
    laid_out(pair, look(*map(picture, sizes)))


@each_family
def test_a_shape_that_some_processors_refuse(pair):
    pair.renders_if(not pair.name.startswith("qwen"), look(picture((2, 500))))


OPTIONS = {
    "qwen": [
        {"max_pixels": 50176},
        {"min_pixels": 200704},
        {"min_pixels": 784, "max_pixels": 9000},
    ],
    "smol": [{"do_image_splitting": False}, {"do_image_splitting": True}],
    "gemm": [{"do_pan_and_scan": True}, {"do_pan_and_scan": False}],
    "llav": [],
}


@each_family
def test_options_and_backgrounds_enter_the_hash(pair):
    file = picture((900, 300), "RGBA", "png")
    variants = [{}, {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}]
    variants += [{"mm_processor_kwargs": options} for options in OPTIONS[pair.name[:4]]]
    hashes = [laid_out(pair, look(file, **fields))["mm_hashes"]["image"][0] for fields in variants]
    assert len(set(hashes)) == len(variants)
    decoded(pair, look(file, mm_processor_kwargs={"do_convert_rgb": True}), "options")
    wrong = look(file, mm_processor_kwargs={"max_pixels": "many"})
    pair.renders_if(not pair.name.startswith("qwen"), wrong, aside={"image_layout": "options"})


@on(*FAMILIES, "llava-next", "pixtral", "no-fast-paths")
def test_tensors_and_metadata_of_a_repeated_image(pair):
    file = picture((90, 70), seed=3)
    small = {"mm_processor_kwargs": {"do_image_splitting": False}} if pair.name == "smolvlm" else {}
    count = 1 if pair.name == "no-fast-paths" else 3
    for _ in range(2):
        reply = pair.renders(look(*[file] * count, mm_payload="tensors", **small))
        assert all(reply["features"]["kwargs_data"]["image"])
    has_metadata = pair.name not in ("llava", "pixtral") or not at_least(0, 35)
    aside = {} if pair.name in FAMILIES else {"image_layout": "tensors"}
    pair.renders_if(has_metadata, look(file, picture(WIDE), mm_payload="metadata"), aside=aside)
    pair.renders(look(file, picture(WIDE)))


@on("qwen2.5-vl", "smolvlm", "gemma3")
def test_metadata_needs_no_pixels(pair):
    body = look(picture(WIDE))
    assert "image_layout" in pair.paths(body, media_payload="MEDIA_PAYLOAD_METADATA")[0]
    assert "image_layout" not in pair.paths(body, media_payload="MEDIA_PAYLOAD_TENSORS")[0]


@each_family
def test_a_question_that_quotes_the_image_token(pair):
    token = {"qwen": "<|image_pad|>", "gemm": "<start_of_image>"}.get(pair.name[:4], "<image>")
    quote, part = text(f"What does {token} mean?"), image(picture())
    for parts in ([quote, part], [part, quote], [part, quote, part], [quote]):
        pair.renders(chat(parts, mm_payload="none"))


@each_family
def test_images_with_nothing_between_them(pair):
    body = chat([image(picture()), image(picture(WIDE))], mm_payload="none")
    pair.renders_if(pair.name != "gemma3", body)  # vLLM refuses spans that share a newline.


@on("smolvlm", "gemma3")
def test_spans_with_wrappers_keep_their_mask(pair):
    """Before 0.35 stock's reply has no masks, but its tensors' path here has vLLM's own."""
    body = look(picture(WIDE))
    laid_out(pair, body)
    (span,) = pair.client.chat(body).features
    (processed,) = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_TENSORS").features
    assert span.is_embed == processed.is_embed
    assert 0 < sum(span.is_embed) < span.length


@each_family
def test_images_across_turns_with_uuids_and_truncation(pair):
    first, second = image(picture(seed=1)), image(picture(WIDE, seed=2), uuid="photo-2")
    first["image_url"]["detail"] = "low"
    answer = {"role": "assistant", "content": "A pattern.\n\n"}
    body = chat([text("Look\n"), first], answer, [second, text("\n\nAnd this?")], mm_payload="none")
    assert laid_out(pair, body)["mm_hashes"]["image"][1] == (
        "uuid:photo-2" if at_least(0, 35) else "photo-2"
    )
    size = len(pair.renders(body)["token_ids"])
    for limit in (size - 1, size // 2):
        for side in ("left", "right"):
            cut = body | {"truncate_prompt_tokens": limit, "truncation_side": side}
            pair.renders_if(limit == size - 1, cut)  # vLLM never cuts a span.


@on("qwen2.5-vl")
def test_a_uuid_stands_for_the_first_image_that_had_it(pair):
    def named(source):
        return chat([{"type": "image_url", "image_url": source, "uuid": "kept"}], mm_payload="none")

    pair.refuses(named(None))
    first = laid_out(pair, named(image(picture(WIDE))["image_url"]))
    assert laid_out(pair, named(image(picture((400, 400)))["image_url"])) == first
    assert pair.renders(named(None), typed=False)["features"] == first


@on("qwen2.5-vl")
def test_a_6_mb_inline_image(pair):
    file = io.BytesIO()
    Image.frombytes("RGB", (1500, 1400), random.Random(0).randbytes(6_300_000)).save(file, "png")
    assert file.tell() > 6_000_000
    laid_out(pair, look(file.getvalue()))


@on("qwen2.5-vl", "pixtral")
def test_urls_and_source_bytes(pair):
    files = [picture(WIDE, seed=5), picture(seed=6), picture(kind="gif")]
    with MediaHost() as host:
        body = look(host.url(files[0], delay=0.1), files[1], host.url(files[2]))
        aside = {"image_layout": "format", "history": "download"}
        pair.renders(body, aside=aside)
        host.hits.clear()
        prompt = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE")
        assert len(host.hits) == 2  # Once each, also where the tokenizer reads images itself.
        pair.refuses(look(host.url(b"", status=404)))
    assert [feature.source for feature in prompt.features] == files
    assert not any(feature.tensors for feature in prompt.features)


@on("qwen2.5-vl")
def test_source_bytes_come_with_the_requests_options(pair):
    body = look(picture(), mm_processor_kwargs={"max_pixels": 9000})
    options = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE").media_options
    assert (options.mm_processor_kwargs_json, options.media_io_kwargs_json) == (
        '{"max_pixels":9000}',
        "",
    )


@on("qwen2.5-vl")
def test_video_goes_the_stock_way(pair):
    frames = ",".join(image(picture(seed=n))["image_url"]["url"].split(",")[1] for n in range(4))
    video = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    body = chat([video, image(picture()), text("Compare.")], mm_payload="none")
    for payload in ("none", "tensors"):
        aside = {"image_layout": "other_media"}
        pair.renders(body | {"mm_payload": payload}, typed=False, aside=aside)
    with pytest.raises(CallError, match="MEDIA_PAYLOAD_TENSORS"):
        pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE")


@on("smollm2", "mistral")
def test_a_text_model_refuses_images(pair):
    pair.refuses(look(picture()))


@on("llava-next", "pixtral")
def test_the_start_up_check_decides_for_other_families(pair):
    """LLaVA-NeXT's layout follows from the size. Pixtral's updates ask the processor's output."""
    (layout,) = [p for p in pair.client.model_info().fast_paths if p.name == "image_layout"]
    body = look(picture((700, 200)), picture((333, 801)), picture((20, 20)))
    pair.renders(body)
    assert ("image_layout" in pair.paths(body)[0]) == layout.enabled
    assert layout.enabled or (pair.name == "pixtral" and layout.reason)


sides = st.integers(1, 60) | st.integers(60, 1400)
forms = st.sampled_from(
    [("jpeg", mode) for mode in ("RGB", "L", "CMYK")]
    + [("png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("webp", mode) for mode in ("RGB", "RGBA")]
)


@st.composite
def files(draw):
    size = draw(st.tuples(sides, sides).filter(lambda size: max(size) < 100 * min(size)))
    kind, mode = draw(forms)
    return picture(size, mode, kind, draw(st.integers(0, 9)), exif=exif(draw(st.integers(1, 8))))


@on(*FAMILIES, "llava-next")
@settings(max_examples=15)
@given(images=st.lists(files(), min_size=1, max_size=3), choice=st.integers(0, 5))
def test_generated_images(pair, images, choice):
    options = OPTIONS[pair.name[:4]][choice : choice + 1]
    laid_out(pair, look(*images, **({"mm_processor_kwargs": options[0]} if options else {})))
