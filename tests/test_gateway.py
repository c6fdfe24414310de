"""`tokenside up` beside stock `vllm serve`, through the official OpenAI client."""

import json
import signal

import openai
import pytest

from tokenside.client import GenerationClient

from .support.bodies import ask, chat, colour, tool
from .support.engines import ONE_THREAD, ONE_TILE, stock_engine, together
from .support.folders import SMOLLM, SMOLVLM
from .support.pair import HERMES, ON_GREY
from .support.processes import BIN, Process, Sidecar, free_port, http_call, tokenside, wait_for

pytestmark = pytest.mark.engine
TEXT_FLAGS = (*HERMES, "--dtype", "float32", "--enforce-eager")
GREEDY = {"model": SMOLLM, "temperature": 0, "max_tokens": 12}
TEXT, IMAGE = pytest.mark.xdist_group("gateway text"), pytest.mark.xdist_group("gateway image")


def up(model, *flags):
    port = free_port()
    return Process(
        [BIN / "tokenside", "up", model, "--http", f"127.0.0.1:{port}", *flags], port, ONE_THREAD
    )


def client(server):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0
    )


def child(server, command):
    (found,) = [one for one in server.processes()[0].children() if command in one.cmdline()]
    return found


def rounded(logprobs):
    return json.loads(logprobs.model_dump_json(), parse_float=lambda text: round(float(text), 1))


def outcome(server, body, stream):
    """All that a program would read of an answer, with a stream put together."""
    api = client(server).chat.completions if "messages" in body else client(server).completions
    if stream:
        chunks = list(api.create(**body, stream=True, stream_options={"include_usage": True}))
    else:
        chunks = [api.create(**body)]
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        seen = choices.setdefault(choice.index, dict.fromkeys(("text", "reasoning", "calls"), ""))
        seen["finish"] = choice.finish_reason
        if choice.logprobs and not stream:
            seen["logprobs"] = rounded(choice.logprobs)
        if "prompt" in body:
            seen["text"] += choice.text
            continue
        message = choice.delta if stream else choice.message
        seen["role"] = seen.get("role") or message.role
        seen["text"] += message.content or ""
        seen["reasoning"] += message.model_extra.get("reasoning") or ""
        for call in message.tool_calls or ():
            seen["calls"] += (call.function.name or "") + (call.function.arguments or "")
    usage = chunks[-1].usage
    return (
        choices,
        (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
        chunks[0].model,
    )


@pytest.fixture(scope="module")
def text():
    with together(up(SMOLLM, *TEXT_FLAGS), stock_engine(SMOLLM, *TEXT_FLAGS)) as servers:
        yield servers


SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
STRICT = chat(
    "Weather in Oslo?",
    tools=[tool(strict=True, parameters=SCHEMA)],
    tool_choice={"type": "function", "function": {"name": "weather"}},
    max_tokens=64,
)
THOUGHT = "Here is my thought process: Hm. Here is my response: Yes."
BODIES = {
    "text": chat("What is the capital of France?"),
    "strict named tool": STRICT,
    "stop and logprobs": chat("Count: one, two,", stop=[" four"], logprobs=True, top_logprobs=2),
    "chosen logprobs": chat(
        "Hi", max_tokens=2, logprobs=True, extra_body={"logprob_token_ids": [500, 600]}
    ),
    "two seeded choices": chat("Tell a story.", n=2, temperature=1, seed=4, max_tokens=4),
    "response format": chat(
        "A city?",
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ),
    "several prompts": {
        "prompt": ["The capital of France is", "One, two,"],
        "max_tokens": 4,
        "logprobs": 1,
    },
}


@TEXT
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", BODIES)
def test_the_same_answers_as_stock(text, name, stream):
    ours, stock = (outcome(server, GREEDY | BODIES[name], stream) for server in text)
    assert ours == stock
    assert ours[0][0]["calls" if name == "strict named tool" else "text"]


@TEXT
def test_errors_and_the_model_list(text):
    ours = client(text[0])
    assert [model.id for model in ours.models.list()] == [SMOLLM]
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            ours.chat.completions.create(**chat("Hi"), model="other", stream=stream)
        with pytest.raises(openai.BadRequestError, match="logprobs"):  # From the engine.
            ours.completions.create(prompt="Hi", model=SMOLLM, logprobs=999, stream=stream)
    with pytest.raises(openai.BadRequestError, match="echo"):
        ours.completions.create(prompt="Hi", model=SMOLLM, echo=True)
    with pytest.raises(openai.BadRequestError, match=r"38400 choices.*--max-choices"):
        ours.completions.create(prompt=["Hi"] * 300, model=SMOLLM, n=128)
    with pytest.raises(openai.NotFoundError, match="POST /v1/chat/completions"):
        ours.embeddings.create(model=SMOLLM, input="Hi")
    assert f"curl http://127.0.0.1:{text[0].port}/v1/chat/completions" in text[0].log


@TEXT
def test_a_client_that_hangs_up_aborts_its_generation(text):
    command = child(text[0], "generate").cmdline()
    endless = GREEDY | chat("Hi", max_tokens=4000, logit_bias={"2": -100})
    with GenerationClient(command[command.index("--grpc") + 1]) as service:
        with client(text[0]).chat.completions.create(**endless, stream=True) as stream:
            next(stream)
            assert service.model_info().open_calls == 1
        wait_for(lambda: not service.model_info().open_calls, 10)
        with pytest.raises(openai.APITimeoutError):
            client(text[0]).chat.completions.create(**endless, timeout=1)
        wait_for(lambda: not service.model_info().open_calls, 10)


@TEXT
def test_verify_falls_back_to_an_engines_tokenize(text):
    command = child(text[0], "serve").cmdline()
    address = command[command.index("--grpc") + 1]
    status, out, _ = tokenside("verify", "--server", address, "--vllm", f"127.0.0.1:{text[1].port}")
    assert status == 0, out
    assert "its /tokenize is compared" in out
    assert "7 same" in out


@TEXT
def test_a_service_that_is_down_gives_503_and_ctrl_c_stops_all(text):
    """Last, since it stops the shared servers."""
    ours, port = text[0], free_port()
    commands = [child(ours, name).cmdline() for name in ("serve", "generate")]
    render, generate = (command[command.index("--grpc") + 1] for command in commands)
    flags = ["--render", render, "--generate", generate, "--http", f"127.0.0.1:{port}"]
    with Process([BIN / "tokenside", "gateway", *flags], port) as gateway:
        assert client(gateway).completions.create(**GREEDY, prompt="Hi").choices[0].text
        family = ours.processes()
        ours.popen.send_signal(signal.SIGINT)
        assert ours.popen.wait(60) == 0
        wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
        status, reply = gateway.post("/v1/completions", {"prompt": "Hi"})
        assert (status, reply["error"]["code"]) == (503, 503)
        wait_for(lambda: gateway.health() == 503)
        assert http_call(port, "/live")[0] == 200


@pytest.fixture(scope="module")
def vision():
    reasoning = json.dumps({"reasoning_parser": "granite", "enable_in_reasoning": True})
    flags = (
        *ONE_TILE,
        "--enforce-eager",
        "--enable-scale-out",
        "--reasoning-parser",
        "granite",
        *ON_GREY,
        "--structured-outputs-config",
        reasoning,
    )
    with together(
        up(SMOLVLM, *flags), stock_engine(SMOLVLM, *flags), Sidecar(SMOLVLM, *flags)
    ) as servers:
        yield servers


@IMAGE
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_same_answer_about_an_image(vision, stream):
    body = GREEDY | ask(colour("red")) | {"model": SMOLVLM, "max_tokens": 4}
    ours, stock = (outcome(server, body, stream) for server in vision[:2])
    assert ours == stock
    assert "red" in ours[0][0]["text"].lower()


@IMAGE
def test_an_image_that_is_sent_once_and_then_named_by_its_uuid(vision):
    body = GREEDY | ask(colour("green")) | {"model": SMOLVLM, "max_tokens": 4}
    part = body["messages"][0]["content"][0]
    part["uuid"] = "green"
    for _ in ("with its file", "alone"):
        ours, stock = (outcome(server, body, False) for server in vision[:2])
        assert ours == stock
        assert "green" in ours[0][0]["text"].lower()
        part["image_url"] = None


@IMAGE
def test_the_sidecars_http_reply_generates_on_stock_vllm(vision):
    _, stock, sidecar = vision
    body = ask(colour("blue")) | {"temperature": 0, "max_tokens": 4}
    _, rendered, _ = http_call(sidecar.port, "/v1/chat/completions/render", body)
    status, reply = stock.post("/inference/v1/generate", rendered)
    assert status == 200, reply
    assert "blue" in sidecar.client.detokenize(reply["choices"][0]["token_ids"]).text.lower()


@IMAGE
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_reasoning_is_parsed(vision, stream):
    forced = {"structured_outputs": {"choice": [THOUGHT]}}
    body = GREEDY | chat("Hi", model=SMOLVLM, max_tokens=64, extra_body=forced)
    ours, stock = (outcome(server, body, stream) for server in vision[:2])
    assert ours == stock
    assert ours[0][0]["reasoning"].strip().startswith("Hm.")
    assert ours[0][0]["text"].strip() == "Yes."


@IMAGE
def test_up_ends_with_its_engine_and_shows_the_traceback(vision):
    """Last, since it stops the shared servers."""
    ours = vision[0]
    (core,) = [one for one in ours.processes() if one.name().startswith("VLLM::")]
    core.kill()
    assert ours.popen.wait(60) == 1
    assert "ERROR   generate: The engine failed\n    Traceback" in ours.log
    assert "tokenside: the engine has died" in ours.log
