"""Clips and sounds that have a uuid, on two workers, against one stock vLLM server."""

import pytest

from tokenside.client import CallError

from .support.bodies import picture
from .support.clips import asking, clip, frame_list, part, sound
from .support.media_host import MediaHost
from .support.setups import on

FRAMES = frame_list(*(picture((64, 64), seed=n) for n in range(4)))
# A name: the modality, a source, and another whose span is longer.
SOURCES = {
    "clip": ("video", clip(), clip((224, 112), 4)),
    "frames": ("video", FRAMES, clip((224, 112), 4)),
    "sound": ("audio", sound(), sound(2)),
}
AS_SOURCE = {"media_payload": "MEDIA_PAYLOAD_SOURCE"}
ANYHOW = {"typed": False, "may_step_aside": ["video_layout", "history"]}
"""A uuid alone has no typed form, and a list of frames is decoded."""


@on("omni")
@pytest.mark.parametrize("name", SOURCES)
def test_every_worker_knows_the_first_file_of_a_uuid(pair, name):
    kind, source, other = SOURCES[name]
    pair.refuses(asking(part(kind, uuid=name)), **ANYHOW)
    first = pair.renders(asking(part(kind, source, uuid=name)), **ANYHOW)
    pair.sidecar.replace_the_workers()
    assert pair.renders(asking(part(kind, uuid=name)), **ANYHOW) == first
    assert pair.renders(asking(part(kind, other, uuid=name)), **ANYHOW) == first
    for payload in ("none", "tensors"):
        pair.renders(asking(part(kind, other), part(kind, uuid=name), payload=payload), **ANYHOW)
    [feature] = pair.client.chat(asking(part(kind, uuid=name)), **AS_SOURCE).features
    assert (feature.uuid, feature.source) == (name, FRAMES.encode() if name == "frames" else source)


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
