"""The layout of images on each family against stock vLLM, and which path made it."""

import itertools
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenside.providers.upstream.version import at_least
from tokenside.v1.generation_pb2 import GenerateRequest

from .support.bodies import chat, exif, image, look, picture, text
from .support.examples import examples
from .support.folders import ROOT
from .support.image_files import AFTER_THE_END
from .support.media_host import MediaHost
from .support.pair import ROUTES
from .support.setups import FAMILIES, on

each_family = on(*FAMILIES)
WIDE = (200, 60)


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
    pair.lays_out(look(*map(picture, sizes)))


@each_family
def test_a_shape_that_some_processors_refuse(pair):
    pair.renders_if(not (is_qwen(pair) or pair.name == "glm4.6v"), look(picture((2, 500))))
    if pair.name == "mistral3":
        pair.refuses(look(picture((1, 2000))))


AREA = {"shortest_edge": 9000, "longest_edge": 70_000}
QWEN_OPTIONS = [
    {"max_pixels": 50176},
    {"min_pixels": 200704},
    {"min_pixels": 784, "max_pixels": 9000},
    {"size": AREA},
    {"size": AREA, "max_pixels": 200_000},
]
OPTIONS = {
    "smolvlm": [
        {"do_image_splitting": False},
        {"do_image_splitting": True},
        {"size": {"longest_edge": 1024}},
    ],
    "gemma3": [{"do_pan_and_scan": True}, {"do_pan_and_scan": False}],
    "gemma4": [{"max_soft_tokens": 70}, {"max_soft_tokens": 1120}],
    "llama4": [{"max_patches": 1}, {"max_patches": 5}],
    "mistral3": [{"size": {"longest_edge": 448}}, {"size": {"longest_edge": 700}}],
    "glm4.6v": [{"size": AREA}],
    "internvl": [{"max_dynamic_patch": 1}, {"max_dynamic_patch": 4}],
}
IMAGE_TOKENS = {
    "gemma3": "<start_of_image>",
    "mistral3": "[IMG]",
    "internvl-hf": "<IMG_CONTEXT>",
    **dict.fromkeys(["gemma4", "llama4", "glm4.6v"], "<|image|>"),
}


def is_qwen(pair):
    return pair.name.startswith("qwen")


def options_of(pair):
    if pair.name == "internvl" and not at_least(0, 35):  # Its video processor refuses them all.
        return []
    return QWEN_OPTIONS if is_qwen(pair) else OPTIONS.get(pair.name, [])


@each_family
def test_options_and_backgrounds_enter_the_hash(pair):
    file = picture((900, 300), "RGBA", "png")
    variants = [{}, {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}]
    variants += [{"mm_processor_kwargs": options} for options in options_of(pair)]
    hashes = [pair.lays_out(look(file, **fields))["mm_hashes"]["image"][0] for fields in variants]
    assert len(set(hashes)) == len(variants)
    aside = {"image_layout": "options"}
    rare = {"use_thumbnail" if pair.name == "internvl" else "do_convert_rgb": True}
    takes_options = pair.name != "internvl" or at_least(0, 35)
    pair.renders_if(takes_options, look(picture(), mm_processor_kwargs=rare), aside=aside)
    pair.renders(look(picture(), media_io_kwargs={"image": {"image_mode": None}}), aside=aside)
    wrong = look(file, mm_processor_kwargs={"max_pixels": "many"})
    takes_any = not (is_qwen(pair) or pair.name == "internvl")
    pair.renders_if(takes_any, wrong, aside={"image_layout": "options"})


@on(*FAMILIES, "llava-next", "pixtral", "no-fast-paths")
def test_tensors_and_metadata_of_a_repeated_image(pair):
    file = picture((90, 70), seed=3)
    small = {"mm_processor_kwargs": {"do_image_splitting": False}} if pair.name == "smolvlm" else {}
    count = 1 if pair.name == "no-fast-paths" else 3
    for _ in range(2):
        reply = pair.renders(look(*[file] * count, mm_payload="tensors", **small))
        assert all(reply["features"]["kwargs_data"]["image"])
    has_metadata = pair.name not in ("llava", "pixtral", "gemma4", "mistral3") or not at_least(
        0, 35
    )
    is_laid_out = pair.name in FAMILIES and not pair.name.startswith("internvl")
    aside = {} if is_laid_out else {"image_layout": "tensors"}
    pair.renders_if(has_metadata, look(file, picture(WIDE), mm_payload="metadata"), aside=aside)
    pair.renders(look(file, picture(WIDE)))


@on("qwen2.5-vl", "smolvlm", "gemma3")
def test_metadata_needs_no_pixels(pair):
    body = look(picture(WIDE))
    assert "image_layout" in pair.paths(body, media_payload="MEDIA_PAYLOAD_METADATA")[0]
    assert "image_layout" not in pair.paths(body, media_payload="MEDIA_PAYLOAD_TENSORS")[0]


@each_family
def test_a_question_that_quotes_the_image_token(pair):
    token = "<|image_pad|>" if is_qwen(pair) else IMAGE_TOKENS.get(pair.name, "<image>")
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
    pair.lays_out(body)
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
    assert pair.lays_out(body)["mm_hashes"]["image"][1] == (
        "uuid:photo-2" if at_least(0, 35) else "photo-2"
    )
    size = len(pair.renders(body)["token_ids"])
    for limit in (size - 1, 30):
        for side in ("left", "right"):
            cut = body | {"truncate_prompt_tokens": limit, "truncation_side": side}
            pair.renders_if(limit == size - 1, cut)  # vLLM never cuts a span.


@on("qwen2.5-vl", "pixtral")
def test_urls_and_source_bytes(pair):
    files = [picture(WIDE, seed=5), picture(seed=6), picture(kind="gif")]
    with MediaHost() as host:
        body = look(host.url(files[0], delay=0.1), files[1], host.url(files[2]))
        pair.renders(body, aside={"history": "download"}, may_step_aside=["image_layout"])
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


DECODED_KINDS = ("gif", "tiff")
_NEW_SEEDS = itertools.count(1000)  # A file is decoded only the first time that it is seen.
sides = st.integers(1, 60) | st.integers(60, 1400)
forms = st.sampled_from(
    [("jpeg", mode) for mode in ("RGB", "L", "CMYK")]
    + [("png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("webp", mode) for mode in ("RGB", "RGBA")]
    + [(kind, mode) for kind in DECODED_KINDS for mode in ("RGB", "L")]
)


@st.composite
def files(draw):
    size = draw(st.tuples(sides, sides).filter(lambda size: max(size) < 100 * min(size)))
    kind, mode = draw(forms)
    seed, turn = draw(st.integers(0, 9)), draw(st.integers(1, 8))
    if kind in DECODED_KINDS:
        return picture(size, mode, kind, next(_NEW_SEEDS), exif=exif(turn)), True
    after = draw(st.sampled_from([b"", b"", *AFTER_THE_END])) if kind != "webp" else b""
    return picture(size, mode, kind, seed, exif=exif(turn)) + after, False


@on(*FAMILIES, "llava-next")
@settings(max_examples=examples(10))
@given(images=st.lists(files(), min_size=1, max_size=3), choice=st.integers(0, 5))
def test_generated_images(pair, images, choice):
    options = options_of(pair)[choice : choice + 1]
    fields = {"mm_processor_kwargs": options[0]} if options else {}
    count = sum(is_decoded for _, is_decoded in images)
    body = look(*(file for file, _ in images), **fields)
    pair.lays_out(body, decoding={"format": count} if count else {})


@on("kimi")
@pytest.mark.skipif(not at_least(0, 35), reason="generation needs vLLM 0.35")
def test_generation_takes_vision_chunks_and_speculative_flags_in_two_spellings(pair):
    body = look(picture((200, 60)), picture((90, 140), "RGBA", "png"))
    hashes = pair.stock.post(ROUTES["chat"], body)[1]["features"]["mm_hashes"]
    prompts = [
        pair.client.chat(body, media_payload=f"MEDIA_PAYLOAD_{payload}")
        for payload in ("SOURCE", "TENSORS")
    ]
    lines = "\n".join(GenerateRequest(prompt=one).SerializeToString().hex() for one in prompts)
    command = [sys.executable, "-m", "tests.support.without_an_engine", pair.model]
    command += ["--speculative-config", '{"method": "ngram"}', "--spec-tokens", "3"]
    output = subprocess.check_output(command, input=lines, text=True, cwd=ROOT)
    engine_input = [hashes, [[1, 6, 16], [1, 10, 8]]]
    assert list(map(json.loads, output.splitlines())) == [3, engine_input, engine_input]
