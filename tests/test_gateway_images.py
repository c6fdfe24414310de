"""Images and reasoning through each kind of gateway, beside stock `vllm serve`."""

import json

import pytest

from tokenside.providers.upstream.version import at_least

from .support.bodies import ask, colour
from .support.engines import ONE_TILE, stock_engine, together
from .support.envoy import MODES, Envoy
from .support.folders import SMOLVLM
from .support.gateways import forwarding, gateway, up
from .support.official_clients import same_outcome
from .support.processes import Sidecar, free_port, http_call
from .support.questions import question, whole_and_streamed
from .support.setups import ON_GREY, TAKES_IDS

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]
THOUGHT = "Here is my thought process: Hm. Here is my response: Yes."


@pytest.fixture(scope="module")
def vision():
    reasoning = json.dumps({"reasoning_parser": "granite", "enable_in_reasoning": True})
    flags = (
        *ONE_TILE,
        "--enforce-eager",
        "--enable-force-include-usage",
        "--enable-prompt-tokens-details",
        "--enable-scale-out",
        "--reasoning-parser",
        "granite",
        *ON_GREY,
        *TAKES_IDS,
        "--structured-outputs-config",
        reasoning,
    )
    with together(
        up(SMOLVLM, *flags), stock_engine(SMOLVLM, *flags), Sidecar(SMOLVLM, *flags)
    ) as servers:
        yield servers


@pytest.fixture(scope="module")
def in_front(vision):
    """A gateway in front of the stock engine, and an Envoy that calls it, in each mode."""
    _, stock, sidecar = vision
    processor = f"127.0.0.1:{free_port()}"
    flags = "--render", sidecar.address, "--engine", f"127.0.0.1:{stock.port}"
    envoys = [Envoy(processor, stock.port, mode) for mode in MODES]
    with together(gateway(*flags, "--ext-proc", processor), *envoys) as servers:
        yield servers


@whole_and_streamed
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_the_same_reply_about_an_image(vision, in_front, api, stream):
    part, words = ask(colour("red"))["messages"][0]["content"]
    url = part["image_url"]["url"]
    if api == "messages":
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        part = {"type": "image", "source": source}
    elif api == "responses":
        part = {"type": "input_image", "image_url": url, "detail": "auto"}
        words["type"] = "input_text"
    body = question(api, 4, [part, words], SMOLVLM) | {"stream": stream}
    reply = same_outcome(vision[:2], api, body)
    assert "Red" in str(reply)
    assert api != "chat" or reply[-1]["usage"]["completion_tokens"]  # By the flag, if streamed.
    with forwarding(in_front[0], "media"):
        same_outcome([*in_front, vision[1]], api, body)


def test_a_vision_models_text_goes_with_ids_once_the_fingerprints_agree(vision, in_front):
    with forwarding(in_front[0], "with_ids"):
        same_outcome([*in_front, vision[1]], "chat", question("chat", 4, model=SMOLVLM))
    other_flag = "--default-chat-template-kwargs", '{"unused": 1}'  # No probe can show this one.
    flags = *ONE_TILE, *ON_GREY, "--reasoning-parser", "granite", *other_flag
    engine = f"http://127.0.0.1:{vision[1].port}"
    with (
        Sidecar(SMOLVLM, *flags) as sidecar,
        gateway("--render", sidecar.address, "--engine", engine) as other,
    ):
        has_one = at_least(0, 36)
        assert other.metrics()["tokenside_engine_differs", engine, "fingerprint"] == has_one
        assert other.metrics()["tokenside_engine_differs", engine, "tokens"] == 0
        assert ("differs in --default-chat-template-kwargs" in other.log) == has_one


def test_an_image_that_is_sent_once_and_then_named_by_its_uuid(vision):
    body = question("chat", 4, model=SMOLVLM) | ask(colour("green"))
    part = body["messages"][0]["content"][0]
    part["uuid"] = "green"
    for _ in ("with its file", "alone"):
        assert "Green" in str(same_outcome(vision[:2], "chat", body))
        part["image_url"] = None


def test_the_sidecars_http_reply_generates_on_stock_vllm(vision):
    _, stock, sidecar = vision
    body = ask(colour("blue")) | {"temperature": 0, "max_tokens": 4}
    _, rendered, _ = http_call(sidecar.port, "/v1/chat/completions/render", body)
    status, reply = stock.post("/inference/v1/generate", rendered)
    assert status == 200, reply
    assert "blue" in sidecar.client.detokenize(reply["choices"][0]["token_ids"]).text.lower()


@whole_and_streamed
def test_reasoning_is_parsed_and_may_be_withheld(vision, stream):
    body = question("chat", 64, "Hi", SMOLVLM) | {"stream": stream, "logprobs": True}
    body["structured_outputs"] = {"choice": [THOUGHT]}
    reply = str(same_outcome(vision[:2], "chat", body))
    assert "'reasoning': ' H" in reply or "'reasoning': 'H" in reply
    withheld = str(same_outcome(vision[:2], "chat", body | {"include_reasoning": False}))
    assert "Yes" in withheld
    assert "thought" in reply and "thought" not in withheld


def test_up_ends_with_its_engine_and_shows_the_traceback(vision):
    """Last, since it stops the shared servers."""
    ours = vision[0]
    (core,) = [one for one in ours.processes() if one.name().startswith("VLLM::")]
    core.kill()
    assert ours.popen.wait(60) == 1
    assert "ERROR   generate: The engine failed\n    Traceback" in ours.log
    assert "tokenside: the engine has died" in ours.log
