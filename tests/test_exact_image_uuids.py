"""Images that a client names by a uuid, on two workers, against one stock vLLM server."""

import itertools
import os
import random
import signal
import time

import pytest

from tokenside.client import CallError
from tokenside.providers.media.shared_files import SharedFiles

from .support.bodies import chat, image, picture, prose, text
from .support.pair import on
from .support.processes import wait_for

PAYLOADS = ("none", "metadata", "tensors")
WIDE, SQUARE = picture((200, 60), seed=21), picture((150, 150), "RGBA", "png", seed=22)
two_workers = on("uuids", "uuids-on-stock")


def named(uuid, file=None):
    return {"type": "image_url", "image_url": file and image(file)["image_url"], "uuid": uuid}


def asking(*parts, payload="none", **fields):
    return chat([*parts, text("What is this?")], mm_payload=payload, **fields)


def replace_the_workers(pair):
    old = pair.sidecar.workers()
    for worker in old:
        worker.kill()
    wait_for(lambda: len(set(pair.sidecar.workers()) - set(old)) == len(old))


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
    replace_the_workers(pair)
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


def test_the_shared_files_keep_the_newest_and_those_in_use():
    files = SharedFiles(200_001)
    for number in range(100):
        files.add(str(number), content_of(number), (number, 1))
        files.add(str(number), b"A second file", (0, 0))
        assert files.sizes(["0", str(number), "other"]) == [(0, 1), (number, 1), None]
    kept = [number for number in range(100) if files.file(str(number))]
    assert [files.file(str(number)) for number in kept] == list(map(content_of, kept))
    assert kept[0] == 0 and kept[1:] == list(range(kept[1], 100)) and 5 < len(kept) < 25
    files.add("huge", bytes(200_001), (1, 1))
    assert files.sizes(["huge", "99"]) == [None, (99, 1)]


def write_endlessly(files, numbers):
    if writer := os.fork():
        return writer
    try:
        for number in itertools.cycle(numbers):
            files.add(str(number), content_of(number), (1, 1))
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
            file = files.file(str(number))
            assert file in (None, content_of(number))
            found += bool(file)
    assert found
