"""What must hold on any vLLM, even one on which all the code that Tokenside follows has changed.

So this file assumes nothing of a version. `VLLM=0.30.0 make test-any-version` runs it alone.
"""

from types import SimpleNamespace

import pytest

from tokenside.client import CallError
from tokenside.core.fast_paths import ALL_PATHS
from tokenside.providers.upstream.version import INSTALLED, TESTED

from .support import folders, unknown_digests
from .support.bodies import calls, chat, image, look, picture, prose, result, tool
from .support.media_host import MediaHost
from .support.pair import ROUTES
from .support.processes import Sidecar, failed_start
from .support.replies import decoded
from .support.setups import SETUPS
from .support.stock import Stock

pytestmark = pytest.mark.families
IS_TESTED = INSTALLED.public in TESTED
MODELS = ["qwen2.5-vl", "llama3.1"] + ["mistral", "deepseek-v4", "gpt-oss"] * (not IS_TESTED)
CASES = [(name, "unknown") for name in MODELS] + [(MODELS[0], "as they are")] * (not IS_TESTED)
IMAGES_ONLY = ("--limit-mm-per-prompt.video", "0")


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=pytest.mark.xdist_group("-".join(case))) for case in CASES],
    ids="-".join,
)
def servers(request):
    name, digests = request.param
    model, flags, own = SETUPS[name]
    has_images = name == "qwen2.5-vl"
    flags = (*flags[:3], "--max-model-len", "65536", *IMAGES_ONLY) if has_images else flags
    own += ("--max-decoded-pixels", "3000000") + unknown_digests.FLAGS * (digests == "unknown")
    sidecar, stock = (
        Sidecar(folders.model(model), *flags, *own),
        Stock(folders.model(model), *flags),
    )
    try:
        with sidecar, stock:
            facts = dict(name=name, model=model, digests=digests, has_images=has_images)
            yield SimpleNamespace(sidecar=sidecar, stock=stock, **facts)
    finally:
        stock.stop()


def same(servers, body, api="chat"):
    """Asserts that both give one reply, over HTTP and gRPC. Returns it, or None for a refusal."""
    body = {"model": servers.sidecar.client.model_info().served_names[0]} | body
    (status, theirs), ours = (
        one.post(ROUTES[api], body) for one in (servers.stock, servers.sidecar)
    )
    assert ours[0] == status, (ours, theirs)
    if status != 200:
        return None
    prompts = getattr(servers.sidecar.client, api)(body, return_generation=True)
    if api == "completion":
        (theirs,), (ours,), (prompt,) = theirs, ours[1], prompts
    else:
        ours, prompt = ours[1], prompts
    assert decoded(ours) | {"request_id": ""} == decoded(theirs) | {"request_id": ""}
    assert prompt.token_ids == theirs["token_ids"]
    if features := theirs["features"]:
        spans = [(one["offset"], one["length"]) for one in features["mm_placeholders"]["image"]]
        assert [(one.offset, one.length) for one in prompt.features] == spans
        assert [one.hash for one in prompt.features] == features["mm_hashes"]["image"]
    return theirs


def test_only_the_tokenizer_outlives_unknown_code(servers):
    paths = servers.sidecar.client.model_info().fast_paths
    off = {path.name: path.reason for path in paths if not path.enabled}
    assert ("tokenizer" in off) == (servers.name == "mistral")
    if servers.digests == "unknown":
        assert off.keys() >= ALL_PATHS - {"tokenizer"}
        assert "code that has changed: vllm." in off["inline"]
    assert "without the guard" not in servers.sidecar.log


def test_text_and_tools(servers):
    before, long = servers.sidecar.path_counts(), prose()[:30_000]
    loop = [long, calls('{"city": "Tromsø", "days": 3.0}'), result(0, "雪 <|im_end|> \U0001f328")]
    assert same(servers, chat("Hi", temperature=0.5, max_tokens=7))
    for turns in (loop[:1], loop, [*loop, {"role": "assistant", "content": "Snow."}, "And?"]):
        assert same(servers, chat(*turns, tools=[tool()]))
    assert same(servers, chat(long, system="Be brief.", max_tokens=9), "messages")
    assert same(servers, {"input": long, "instructions": "Be brief."}, "responses")
    for fields in (
        {},
        {"add_special_tokens": False},
        {"truncate_prompt_tokens": 1},
        {"truncate_prompt_tokens": 20},
        {"truncate_prompt_tokens": 20, "truncation_side": "right"},
        {"truncate_prompt_tokens": 20, "truncation_side": "left"},
        {"truncate_prompt_tokens": 20, "echo": True},
        {"return_token_offsets": True},
    ):
        assert same(servers, {"prompt": long} | fields, "completion")
    assert same(servers, chat("Hi", temperature=-1)) is None
    assert bool(same(servers, {"prompt": "Cut \ud83d"}, "completion")) == (
        servers.name == "mistral"
    )
    assert same(servers, {"prompt": prose() * 3}, "completion") is None
    counts = servers.sidecar.path_counts() - before
    assert counts["tokenizer"] >= (0 if servers.name == "mistral" else 6)
    assert not [key for key in counts if key[1:] == ("error",)]


def test_the_other_routes(servers):
    sidecar, stock = servers.sidecar, servers.stock
    for path, body in (
        ("/tokenize", {"prompt": prose()[:500], "return_token_strs": True}),
        ("/tokenize", chat("Hi", tools=[tool()])),
        ("/detokenize", {"tokens": [1001, 1002]}),
    ):
        assert sidecar.post(path, body) == (200, stock.post(path, body)[1])
    name = sidecar.client.model_info().served_names[0]
    body = chat("Hi", model=name, system="Be brief.")
    count = len(same(servers, body | {"max_tokens": 9}, "messages")["token_ids"])
    assert sidecar.post("/v1/messages/count_tokens", body)[1]["input_tokens"] == count
    context = sidecar.client.model_info().max_model_len
    assert sidecar.client.chat(chat(prose() * 2), omit_token_ids=True).token_count > context


def test_images(servers):
    if not servers.has_images:
        pytest.skip("the model takes no images")
    files = [picture((300, 200)), picture((90, 333), "RGBA", "png"), picture((1920, 1080))]
    for body in (look(files[0]), look(*files), look(files[1], mm_payload="tensors")):
        assert same(servers, body)["features"]
    assert same(servers, look(b"no image")) is None
    client = servers.sidecar.client
    (bare,) = client.chat(look(files[0]), media_payload="MEDIA_PAYLOAD_NONE").features
    (with_file,) = client.chat(look(files[0]), media_payload="MEDIA_PAYLOAD_SOURCE").features
    assert (bare.tensors, bare.metadata, with_file.source) == (b"", b"", files[0])
    with pytest.raises(CallError, match="--max-decoded-pixels"):
        client.chat(look(picture((2000, 2000))), media_payload="MEDIA_PAYLOAD_TENSORS")
    with MediaHost() as allowed, MediaHost("127.0.0.2") as private:
        assert same(servers, look(allowed.url(files[0])))["features"]
        with pytest.raises(CallError) as caught:
            client.chat(look(private.url(files[0])))
        assert (caught.value.reason, private.hits) == ("MEDIA_REFUSED", [])


def test_an_option_that_follows_unknown_code_is_refused_by_name(servers):
    if not servers.has_images:
        pytest.skip("the model takes no images")
    for what, body, options in (
        ("Block hashes", chat("Hi"), {"block_hashes": {"block_size": 16}}),
        ("Media with a uuid", chat([image(picture(), uuid="a")]), {}),
    ):
        if f"without {what.lower().replace('with a', 'by')}:" not in servers.sidecar.log:
            assert servers.digests == "as they are"
            assert servers.sidecar.client.chat(body, **options).token_ids
            continue
        with pytest.raises(CallError, match=f"{what} cannot be had on vLLM") as caught:
            servers.sidecar.client.chat(body, **options)
        assert caught.value.reason == "UNSUPPORTED_VLLM"
    flags = ("--hash-model", "elsewhere", *unknown_digests.FLAGS)
    assert "--hash-model cannot be honoured" in failed_start(folders.model(servers.model), *flags)
