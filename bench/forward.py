"""`make bench-engine`: the CPU of a stock engine's API process, with and without the gateway."""

import argparse
import http.client
import json
import statistics
import time
from collections import defaultdict

import psutil

from tests.support.engines import stock_engine, together
from tests.support.gateways import forwarded, up
from tests.support.processes import Process
from tests.support.setups import TAKES_IDS
from tokenside.core.routes import PATH_OF_API

from .contenders import cpu_seconds, encoded, folder, python_flags
from .conversations import MODEL_NAME, Conversations
from .forms import as_anthropic, as_responses
from .render import progress
from .report import table

# The API process does the same work whatever the model's size, and this one can be run on a CPU.
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
_FORMS = {"chat": dict, "messages": as_anthropic, "responses": as_responses}
_STEPS = range(14, 26)
"""Of the `agent` workload's 40. These have about 30,000 tokens."""
_LOOPS = 4
_STREAMED_TOKENS = 1000


def post(server: Process, api: str, body: dict) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)
    connection.request(
        "POST", PATH_OF_API[api], encoded(body), {"Content-Type": "application/json"}
    )
    with connection.getresponse() as reply:
        data = reply.read()
        assert reply.status == 200, data[:500]
    connection.close()
    return data


def cpu_ms(engine: Process, ours: Process, sidecar: list[psutil.Process]) -> list[float]:
    """Of the engine's API process, the gateway and the sidecar."""
    groups = [engine.popen.pid], [ours.popen.pid], [process.pid for process in sidecar]
    return [sum(map(cpu_seconds, pids)) * 1e3 for pids in groups]


def turns(engine: Process, ours: Process, api: str, chats: list[dict]) -> list:
    """Each turn goes both ways, and the two take turns to be first."""
    spent, tokens, sidecar = defaultdict(list), [], ours.processes()[1:]
    for number, chat in enumerate(chats):
        body, counts = _FORMS[api](chat), set()
        body["max_output_tokens" if api == "responses" else "max_tokens"] = 1
        for server in (engine, ours)[:: 1 if number % 2 else -1]:
            before = cpu_ms(engine, ours, sidecar)
            usage = json.loads(post(server, api, body))["usage"]
            after = cpu_ms(engine, ours, sidecar)
            spent[server].append([end - start for start, end in zip(before, after, strict=True)])
            counts.add(usage.get("prompt_tokens") or usage["input_tokens"])
        assert len(counts) == 1, "the prompts differ"
        tokens += counts
    alone = statistics.mean(one[0] for one in spent[engine])
    parts = [statistics.mean(column) for column in zip(*spent[ours], strict=True)]
    ratios = f"{alone / parts[0]:.1f}×", f"{alone / sum(parts):.1f}×"
    return [f"`{PATH_OF_API[api]}`", round(statistics.mean(tokens)), alone, *parts, *ratios]


def chunk_ms(ours: Process) -> float:
    """The gateway's CPU during a stream, less what its health checks take in as long a time."""
    body = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Go on."}]}
    body |= {"stream": True, "max_tokens": _STREAMED_TOKENS, "ignore_eos": True}
    before, start = cpu_seconds(ours.popen.pid), time.monotonic()
    events = post(ours, "chat", body).count(b"\n\n")
    after = cpu_seconds(ours.popen.pid)
    time.sleep(time.monotonic() - start)
    idle = cpu_seconds(ours.popen.pid) - after
    return (after - before - idle) * 1e3 / events


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model, flags = (
        folder("qwen2.5"),
        (*python_flags("qwen2.5"), "--hf-overrides", json.dumps(_TINY)),
    )
    random_weights = "--load-format", "dummy", "--dtype", "float32", "--enforce-eager"
    progress("Starting a stock engine, and Tokenside in front of it")
    engine = stock_engine(
        model, *flags, *random_weights, *TAKES_IDS, "--disable-uvicorn-access-log"
    )
    ours = up(model, *flags, "--engine", f"http://127.0.0.1:{engine.port}", "--probe-every", "3600")
    with together(engine, ours):
        source, rows = Conversations(), []
        for api in _FORMS:
            progress(f"Running {api}")
            chats = source.chats("agent", _LOOPS * _STEPS.stop)[_LOOPS * _STEPS.start :]
            turns(engine, ours, api, chats[:_LOOPS])  # The sidecar has seen each one's last turn.
            rows.append(turns(engine, ours, api, chats[_LOOPS:]))
        chunk = statistics.median(chunk_ms(ours) for _ in range(3))
        assert set(+forwarded(ours)) == {"with_ids"}, ours.log
    heads = "Engine alone", "Engine", "Gateway", "Sidecar", "Engine's gain", "Gain of all three"
    table(["Route", "Tokens", *heads], rows)
    print(f"A streamed chunk costs the gateway {chunk:.3f} ms.")


if __name__ == "__main__":
    main()
