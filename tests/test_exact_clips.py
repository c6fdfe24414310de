"""Clips and sounds, on two workers, against one stock vLLM server."""

import base64

import pytest

from tokenside.client import CallError
from tokenside.core.fast_paths import ALL_PATHS
from tokenside.providers.upstream.version import at_least

from .support.bodies import chat, picture, prose, text
from .support.clips import clip, part, sound
from .support.media_host import MediaHost
from .support.pair import on

FRAMES = ",".join(base64.b64encode(picture((64, 64), seed=n)).decode() for n in range(4))
# A name: the modality, a source, and another whose span is longer.
SOURCES = {
    "clip": ("video", clip(), clip((224, 112), 4)),
    "frames": ("video", f"data:video/jpeg;base64,{FRAMES}", clip((224, 112), 4)),
    "sound": ("audio", sound(), sound(2)),
}
ANYHOW = {"typed": None, "may_step_aside": ["image_layout", "history"]}
"""Only images have a typed form, and a fast layout."""


def asking(*parts, payload="none", **fields):
    return chat([*parts, text("What is this?")], mm_payload=payload, **fields)


@on("omni")
@pytest.mark.parametrize("opening", [[], [prose()[:5000], {"role": "assistant", "content": "So."}]])
def test_a_request_may_ask_for_a_clips_sound_too(pair, opening):
    body = chat(*opening, [part("video", clip()), text("What is this?")], mm_payload="none")
    for wanted in (False, True, False):
        options = {"mm_processor_kwargs": {"use_audio_in_video": wanted}}
        # The spans of a clip and of its sound overlap, which only stock vLLM's reply can check.
        is_taken = at_least(0, 35) or not wanted  # Older versions refuse any overlap.
        reply = pair.renders_if(is_taken, body | options, typed=None, may_step_aside=ALL_PATHS)
        assert not is_taken or ("audio" in reply["features"]["mm_hashes"]) == wanted


@on("omni")
@pytest.mark.parametrize("name", SOURCES)
def test_every_worker_knows_the_first_file_of_a_uuid(pair, name):
    kind, source, other = SOURCES[name]
    pair.refuses(asking(part(kind, uuid=name)), **ANYHOW)
    first = pair.renders(asking(part(kind, source, uuid=name)), **ANYHOW)
    pair.sidecar.replace_the_workers()
    assert pair.renders(asking(part(kind, uuid=name)), **ANYHOW) == first
    assert pair.renders(asking(part(kind, other, uuid=name)), **ANYHOW) == first
    pair.renders(asking(part(kind, other), part(kind, uuid=name), payload="tensors"), **ANYHOW)


@on("omni")
def test_a_downloaded_clip_is_known_by_its_uuid_too(pair):
    with MediaHost() as host:
        first = pair.renders(asking(part("video", host.url(clip()), uuid="fetched")), **ANYHOW)
    pair.sidecar.replace_the_workers()
    assert pair.renders(asking(part("video", uuid="fetched")), **ANYHOW) == first


@on("omni")
@pytest.mark.parametrize("name", ["clip", "sound"])
def test_one_salt_gets_nothing_of_what_another_sent_under_a_uuid(pair, name):
    kind, source, other = SOURCES[name]

    def length(salt, source=None, **fields):
        body = asking(part(kind, source, **fields), cache_salt=salt)
        return pair.client.chat(body).features[0].length

    uuid = f"shared {name}"
    assert length("a", source, uuid=uuid) == length("a", source) < length("b", other)
    with pytest.raises(CallError, match="does not know with this cache_salt"):
        length("b", uuid=uuid)
    assert length("b", other, uuid=uuid) == length("b", uuid=uuid) == length("b", other)
    assert length("a", uuid=uuid) == length("a", source)
