"""Images that a client names by a uuid, on two workers, against one stock vLLM server."""

import itertools
import os
import random
import signal
import time

import msgspec
import pytest

from tokenside.client import CallError
from tokenside.providers.media.shared_files import FileFacts, SharedFiles

from .support.bodies import chat, damaged_file, image, picture, prose, text
from .support.pair import ROUTES
from .support.setups import on

PAYLOADS = ("none", "metadata", "tensors")
WIDE, SQUARE = picture((200, 60), seed=21), picture((150, 150), "RGBA", "png", seed=22)
two_workers = on("uuids", "uuids-on-stock")


def named(uuid, file=None):
    return {"type": "image_url", "image_url": file and image(file)["image_url"], "uuid": uuid}


def asking(*parts, payload="none", **fields):
    return chat([*parts, text("What is this?")], mm_payload=payload, **fields)


def tensors_of(feature):
    elements = msgspec.msgpack.decode(feature.tensors) if feature.tensors else {}
    return {name: element["data"] for name, element in elements.items()}


@two_workers
def test_any_payload_may_follow_any_other(pair):
    for first, second in itertools.product(PAYLOADS, repeat=2):
        uuid = f"{first} {second}"
        pair.refuses(asking(named(uuid), payload=second), typed=None)
        pair.renders(asking(named(uuid, WIDE), payload=first))
        pair.renders(asking(named(uuid), image(SQUARE), payload=second), typed=None)


@two_workers
def test_a_worker_knows_what_another_was_sent(pair):
    first = pair.renders(asking(named("outlasts", WIDE)))
    pair.sidecar.replace_the_workers()
    assert pair.renders(asking(named("outlasts")), typed=None) == first
    pair.renders(asking(named("outlasts"), payload="tensors"), typed=None)


@two_workers
@pytest.mark.parametrize("payload", PAYLOADS)
def test_a_uuid_stands_for_the_first_image_that_had_it(pair, payload):
    uuid, twice = f"first {payload}", f"twice {payload}"
    first = pair.renders(asking(named(uuid, WIDE), payload=payload))
    assert pair.renders(asking(named(uuid, SQUARE), payload=payload)) == first
    pair.refuses(asking(named(uuid, b"not an image"), payload=payload))
    pair.refuses(asking(named(twice, SQUARE), named(twice), payload=payload), typed=None)
    pair.renders(asking(named(twice, SQUARE), named(twice, WIDE), payload=payload))


@two_workers
def test_the_source_of_a_uuid_is_its_first_file(pair):
    pair.renders(asking(named("source", WIDE)))
    body = asking(named("source"), image(SQUARE), named("source", SQUARE))
    features = pair.client.chat(body, media_payload="MEDIA_PAYLOAD_SOURCE").features
    assert [(one.source, one.uuid) for one in features] == [
        (WIDE, "source"),
        (SQUARE, ""),
        (WIDE, "source"),
    ]


@two_workers
def test_a_uuid_is_unknown_under_other_options(pair):
    options = {"mm_processor_kwargs": {"max_pixels": 9000}}
    pair.renders(asking(named("options", WIDE)))
    pair.refuses(asking(named("options"), **options), typed=None)
    with pytest.raises(CallError, match="Send the image with its uuid"):
        pair.client.chat(asking(named("options"), **options))
    pair.renders(asking(named("options", SQUARE), **options))
    pair.renders(asking(named("options"), **options), typed=None)


@two_workers
def test_a_uuid_is_learnt_from_a_request_that_is_refused_for_its_length(pair):
    pair.refuses(asking(named("too long", WIDE), truncate_prompt_tokens=12, truncation_side="left"))
    pair.renders(asking(named("too long")), typed=None)


@two_workers
@pytest.mark.parametrize("payload", ["NONE", "SOURCE", "TENSORS"])
def test_one_salt_gets_nothing_of_what_another_sent_under_a_uuid(pair, payload):
    uuid = f"photo {payload}"

    def features(salt, file=None, uuid=uuid):
        body = asking(named(uuid, file), **{"cache_salt": salt} if salt else {})
        return pair.client.chat(body, media_payload=f"MEDIA_PAYLOAD_{payload}").features[0]

    def content(feature):
        return feature.length, feature.source, tensors_of(feature)

    firsts = features("a", WIDE)
    for salt in ("b", None):
        with pytest.raises(CallError, match="does not know with this cache_salt"):
            features(salt)
        own = features(salt, SQUARE)
        assert content(own) == content(features(salt, SQUARE, uuid=f"only for {salt} {payload}"))
        assert content(own) == content(features(salt)) != content(firsts)
        assert own.hash == firsts.hash
    assert content(features("a")) == content(firsts)
    stocks = pair.renders(asking(named(uuid, WIDE), cache_salt="a"))["features"]
    assert stocks["mm_hashes"] == {"image": [firsts.hash]}


@two_workers
@pytest.mark.parametrize("payload", PAYLOADS)
def test_a_damaged_file_does_not_keep_its_uuid(pair, payload):
    uuid = f"damaged {payload}"
    assert pair.stock.post(ROUTES["chat"], asking(named(uuid, damaged_file())))[0] == 400
    pair.sidecar.post(ROUTES["chat"], asking(named(uuid, damaged_file())))  # Its header is sound.
    pair.renders(asking(named(uuid, SQUARE), payload=payload))
    pair.renders(asking(named(uuid), payload="tensors"), typed=None)


@two_workers
def test_a_file_that_is_decoded_for_its_tensors_is_kept_too(pair):
    pair.renders(asking(named("gif", picture(kind="gif")), payload="tensors"))
    pair.renders(asking(named("gif")), typed=None)


@on("kimi")
def test_the_uuids_of_a_model_whose_images_are_vision_chunks(pair):
    anyhow = {"typed": None, "may_step_aside": ["history", "template"]}
    first = pair.renders(asking(named("chunk", WIDE), payload="tensors"), **anyhow)
    assert pair.renders(asking(named("chunk", SQUARE), payload="tensors"), **anyhow) == first
    body = asking(image(WIDE), named("chunk", SQUARE))
    for salt, file in (("", WIDE), ("other", SQUARE)):
        salted = body | {"cache_salt": salt} if salt else body
        features = pair.client.chat(salted, media_payload="MEDIA_PAYLOAD_SOURCE").features
        assert [(one.modality, one.source) for one in features] == [
            ("vision_chunk", WIDE),
            ("vision_chunk", file),
        ]


@on("uuids")
def test_a_conversation_that_drops_its_images_and_keeps_their_uuids(pair):
    gif, answer = picture((90, 40), kind="gif", seed=23), {"role": "assistant", "content": "So."}
    opening = [prose()[:5000], answer]
    pair.lays_out(chat(*opening, [named("turn", gif)], mm_payload="none"), decoding={"format": 1})
    for more in ([], [answer, [named("next turn", WIDE)]], [answer, [named("next turn")]]):
        pair.lays_out(chat(*opening, [named("turn")], *more, mm_payload="none"), typed=None)


def content_of(number):
    chance = random.Random(number)
    return chance.randbytes(chance.randrange(1, 30_000))


def facts_of(number):
    return FileFacts(number.to_bytes(16), (number, 1), was_decoded=bool(number % 2))


def test_the_shared_files_keep_the_newest_and_those_in_use():
    files = SharedFiles(200_001)
    for number in range(100):
        files.add(str(number), content_of(number), facts_of(number))
        files.add(str(number), b"A second file", facts_of(999))
        assert files.facts(["0", str(number), "other"]) == [facts_of(0), facts_of(number), None]
    found = {number: files.file(str(number), facts_of(number)) for number in range(100)}
    kept = [number for number, file in found.items() if file]
    assert [found[number] for number in kept] == list(map(content_of, kept))
    assert kept[0] == 0 and kept[1:] == list(range(kept[1], 100)) and 5 < len(kept) < 25
    files.add("huge", bytes(200_001), facts_of(1))
    assert files.facts(["huge", "99"]) == [None, facts_of(99)]
    files.remove("99")
    files.add("99", b"A second file", facts_of(999))
    assert [files.file("99", facts_of(one)) for one in (99, 999)] == [None, b"A second file"]


def write_endlessly(files, numbers):
    if writer := os.fork():
        return writer
    try:
        for number in itertools.cycle(numbers):
            files.add(str(number), content_of(number), facts_of(number))
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_that_race_and_are_killed_leave_the_shared_files_whole():
    files, found = SharedFiles(200_001), 0
    for _ in range(20):
        writers = [write_endlessly(files, range(first, 40, 2)) for first in (0, 1)]
        time.sleep(0.02)
        for writer in writers:
            os.kill(writer, signal.SIGKILL)
            assert os.WIFSIGNALED(os.waitpid(writer, 0)[1])
        for number in range(40):
            file = files.file(str(number), facts_of(number))
            assert file in (None, content_of(number))
            found += bool(file)
    assert found
