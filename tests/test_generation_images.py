"""Images on vLLM's real engine, with SmolVLM: by tensors and by source."""

import msgspec
import pytest

from tokenside.client import CallError

from .support.bodies import ask, colour, picture
from .support.costly import flat
from .support.engines import ONE_TILE, Generator, KvEvents, text_of, together
from .support.folders import SMOLVLM
from .support.processes import Sidecar

pytestmark = pytest.mark.engine
SHARED_CACHE = ("--mm-processor-cache-type", "shm", "--mm-processor-cache-gb", "0.05")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    events = KvEvents(tmp_path_factory.mktemp("engine"))
    with together(
        Sidecar(SMOLVLM, *ONE_TILE), Generator(SMOLVLM, *ONE_TILE, *events.flags, *SHARED_CACHE)
    ) as servers:
        yield servers[0].client, servers[1].client, events


def render(rig, body, payload, **options):
    return rig[0].chat(body, media_payload=f"MEDIA_PAYLOAD_{payload}", **options)


def answer(rig, prompt):
    return text_of(list(rig[1].generate(prompt, temperature=0, max_tokens=3))).lower()


@pytest.mark.parametrize(
    ("payload", "names"), [("TENSORS", ("red", "blue")), ("SOURCE", ("green", "yellow"))]
)
def test_two_images_give_their_own_answers(rig, payload, names):
    """Other images on each route, or the second would only read the engine's cache."""
    for name in names:
        assert name in answer(rig, render(rig, ask(colour(name)), payload))


def test_a_repeated_image_on_an_engine_that_has_not_seen_it(rig):
    body = ask(*[colour("purple")] * 3, question="What colour are these? " * 10)
    for _ in range(3):
        prompt = render(rig, body, "TENSORS", block_hashes={"block_size": 128})
    assert len(prompt.block_hashes.low_bits) == 2
    assert answer(rig, prompt)
    rig[2].wait_for(prompt.block_hashes.low_bits)


@pytest.mark.parametrize("payload", ["TENSORS", "SOURCE"])
def test_two_salts_with_one_uuid_each_get_the_answer_about_their_own_image(rig, payload):
    def prompt_of(salt, name):
        body = ask(colour(name), question="What colour is this? Answer in one word. " * 9)
        body["messages"][0]["content"][0]["uuid"] = f"upload {payload}"
        return render(rig, body | {"cache_salt": salt}, payload, block_hashes={"block_size": 128})

    for salt, name in (("a", "red"), ("b", "blue"), ("c", "red")):
        prompt = prompt_of(salt, name)
        assert name in answer(rig, prompt)
        if name == "red":  # The first image under a hash keeps it, for every salt.
            rig[2].wait_for(prompt.block_hashes.low_bits)


@pytest.mark.parametrize(("is_shared", "firsts"), [(False, [1, 1, 0, 0, 1]), (True, [0] * 5)])
def test_no_flood_of_uuids_frees_one_for_another_image(is_shared, firsts):
    from tokenside.providers.engine.embedding_names import EmbeddingNames

    names = EmbeddingNames(is_shared, most_uuids=2)
    sent = [("a", "red"), ("b", "blue"), ("c", "green"), ("a", "blue"), ("a", "red")]
    assert [names.is_first_under(*one) for one in sent] == firsts


def test_a_source_that_is_too_large_to_decode(rig):
    prompt = render(rig, ask(flat(13_000, "1", "png")), "SOURCE")
    with pytest.raises(CallError, match="--max-decoded-pixels"):
        answer(rig, prompt)


def changed(feature, change):
    item = msgspec.msgpack.decode(feature.tensors)
    change(item)
    feature.tensors = msgspec.msgpack.encode(item)


def reshape(item):
    item["pixel_values"]["data"][1] = [1, 3, 1024, 256]


def shorten(feature):
    feature.is_embed[5] = False


@pytest.mark.parametrize(
    ("payload", "spoil", "words"),
    [
        ("NONE", lambda f: None, "neither tensors nor source"),
        ("TENSORS", lambda f: setattr(f, "offset", 10**6), "passes the prompt's end"),
        ("TENSORS", lambda f: setattr(f, "offset", f.offset + 2), "placeholder tokens"),
        ("TENSORS", lambda f: f.is_embed.pop(), "is_embed"),
        ("TENSORS", lambda f: setattr(f, "tensors", b"junk"), "cannot be decoded"),
        ("TENSORS", lambda f: setattr(f, "modality", "smell"), "this model takes image"),
        ("TENSORS", lambda f: changed(f, lambda item: item.pop("num_patches")), "they must be"),
        ("TENSORS", lambda f: changed(f, reshape), "dimension 2 of pixel_values"),
        ("TENSORS", shorten, "for each token"),
        ("SOURCE", lambda f: setattr(f, "source", picture(seed=9)), "hash that is not"),
        ("SOURCE", lambda f: setattr(f, "source", b"junk"), "Failed to load"),
        ("SOURCE", lambda f: setattr(f, "uuid", "other"), "hash that is not"),
        ("SOURCE", lambda f: setattr(f, "hash", "uuid:other"), "hash that is not"),
        ("SOURCE", lambda f: setattr(f, "modality", "vision_chunk"), "this model takes image"),
        ("SOURCE", shorten, "span that is not"),
    ],
    ids=range(15),
)
def test_bad_features_never_reach_the_engine(rig, payload, spoil, words):
    prompt = render(rig, ask(picture()), payload)
    spoil(prompt.features[0])
    with pytest.raises(CallError, match=f"INVALID_ARGUMENT.*{words}"):
        answer(rig, prompt)


@pytest.mark.parametrize(
    ("payload", "part"), [("TENSORS", "dtype"), ("TENSORS", "processor"), ("SOURCE", "hash_model")]
)
def test_a_fingerprint_that_differs_is_named(rig, payload, part):
    prompt = render(rig, ask(picture()), payload)
    setattr(prompt.fingerprint, part, "other")
    with pytest.raises(CallError, match=f"FAILED_PRECONDITION.*{part}"):
        answer(rig, prompt)


def test_the_engine_still_answers(rig):
    assert "red" in answer(rig, render(rig, ask(colour("red")), "SOURCE"))
