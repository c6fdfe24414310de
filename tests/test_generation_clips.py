"""Clips and sounds on vLLM's real engine, against stock `vllm serve`, on seeded tiny models."""

import msgspec
import pytest

from tokenside.client import CallError

from .support import folders
from .support.bodies import image, picture
from .support.clips import asking, claiming, clip, frame_list, part, sound
from .support.engines import Generator, ids_of, stock_engine, together
from .support.processes import Sidecar
from .support.setups import SHORT_CLIPS

pytestmark = pytest.mark.engine
FLAGS = ("--dtype", "float32", "--max-model-len", "2048")
MODELS = {"video": ("onevision", SHORT_CLIPS), "audio": ("qwen2-audio", ())}
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(
    scope="module", params=[pytest.param(m, marks=pytest.mark.xdist_group(m)) for m in MODELS]
)
def rig(request):
    name, own = MODELS[request.param]
    arguments = folders.model(name), *FLAGS, *own
    with together(Sidecar(*arguments), Generator(*arguments), stock_engine(*arguments)) as servers:
        yield request.param, *servers


def requests_of(modality, seed):
    if modality == "audio":
        files = sound(1.3, 200 + seed), sound(2, 900 + seed, "mp3", 44_100)
        return [asking(part("audio", file)) for file in files] + [
            asking(*(part("audio", file) for file in files))
        ]
    frames = frame_list(*(picture(seed=seed + n) for n in range(3)))
    files = clip(codec="libx264", seed=seed), clip((90, 50), 3, "libvpx-vp9", seed=seed), frames
    return [asking(part("video", file)) for file in files] + [
        asking(part("video", files[0]), image(picture(seed=seed)), part("video", files[1]))
    ]


def rendered(rig, body, payload):
    return rig[1].client.chat(body, media_payload=f"MEDIA_PAYLOAD_{payload}")


def answer(rig, prompt):
    replies = list(rig[2].client.generate(prompt, logprobs=0, **GREEDY))
    logprobs = [one.tokens[0].logprob for r in replies for c in r.choices for one in c.logprobs]
    return ids_of(replies), logprobs


@pytest.mark.parametrize(("payload", "seed"), [("TENSORS", 10), ("SOURCE", 20)])
def test_the_answer_is_stocks(rig, payload, seed):
    """Other files for each payload, or the second would only read the engine's cache."""
    firsts = []
    for body in requests_of(rig[0], seed):
        asked = {"messages": body["messages"], "logprobs": True, "return_token_ids": True}
        status, reply = rig[3].post("/v1/chat/completions", asked | GREEDY)
        assert status == 200, reply
        [choice] = reply["choices"]
        expected = [one["logprob"] for one in choice["logprobs"]["content"]]
        ids, logprobs = answer(rig, rendered(rig, body, payload))
        assert (ids, logprobs) == (choice["token_ids"], pytest.approx(expected, abs=1e-4))
        firsts.append(round(expected[0], 3))
    assert len(set(firsts)) == len(firsts), "the answer does not depend on the media"


def test_bad_features_never_reach_the_engine(rig):
    short, long = (rendered(rig, body, "TENSORS") for body in requests_of(rig[0], 30)[:2])
    short.features[0].tensors = long.features[0].tensors
    with pytest.raises(CallError, match=r"INVALID_ARGUMENT.*tensors"):
        answer(rig, short)
    item = msgspec.msgpack.decode(long.features[0].tensors)
    long.features[0].tensors = msgspec.msgpack.encode(dict(list(item.items())[1:]))
    with pytest.raises(CallError, match=r"INVALID_ARGUMENT.*they must be"):
        answer(rig, long)
    prompt, other = (rendered(rig, body, "SOURCE") for body in requests_of(rig[0], 30)[:2])
    for source, words in (
        (other.features[0].source, "(hash|span) that is not"),
        (b"junk", ""),
        (claiming(10**8, clip()), "--max-clip-frames"),
    ):
        prompt.features[0].source = source
        with pytest.raises(CallError, match=f"INVALID_ARGUMENT.*{words}"):
            answer(rig, prompt)
    assert answer(rig, other)[0]


def test_only_a_sounds_hash_may_differ_between_machines(rig):
    prompt = rendered(rig, requests_of(rig[0], 40)[1], "SOURCE")
    expected, prompt.features[0].hash = answer(rig, prompt)[0], "from another CPU"
    if rig[0] == "audio":
        assert answer(rig, prompt)[0] == expected
    else:
        with pytest.raises(CallError, match="hash that is not"):
            answer(rig, prompt)
