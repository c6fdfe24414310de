"""A gateway that is given the wrong server says so, in its log and to its clients."""

import pytest

from .support.bodies import chat
from .support.folders import SMOLLM
from .support.gateways import gateway
from .support.processes import Sidecar, free_port, tokenside, wait_for
from .support.stock import Stock


@pytest.mark.families
def test_each_wrong_address_is_named():
    with Sidecar(SMOLLM) as sidecar, Stock(SMOLLM) as stock:
        vllm, render = f"127.0.0.1:{stock.port}", ("--render", sidecar.address)
        expected = {
            (*render, "--generate", vllm): "For `vllm serve`, use --engine URL",
            (*render, "--generate", sidecar.address): "is no generation service",
            (
                "--render",
                f"127.0.0.1:{sidecar.port}",
                "--ext-proc",
                "127.0.0.1:0",
            ): "--grpc address",
            (*render, "--engine", sidecar.address): "Is it a gRPC address",
            (*render, "--engine", f"127.0.0.1:{free_port()}"): "cannot be reached",
        }
        servers = {gateway(*flags): words for flags, words in expected.items()}
        at_a_renderer = gateway(*render, "--engine", vllm)
        try:
            for server, words in servers.items():
                wait_for(lambda: words in server.log, what=words)  # noqa: B023
                status, reply = server.post("/tokenize", chat("Hi"))
                assert (status, words in reply["error"]["message"]) == (503, True)
            wait_for(lambda: "Is it a renderer, and not `vllm serve`?" in at_a_renderer.log)
        finally:
            for server in (*servers, at_a_renderer):
                server.stop()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--generate", "http://127.0.0.1:1"), "use --engine URL"),
        (("--engine", "unix:/a"), "--engine needs a URL"),
        (("--engine", "http://a:secret@127.0.0.1:1"), "--backend-api-key"),
        (("--engine", "127.0.0.1:1", "--generate", "127.0.0.1:2"), "give either"),
        (("--engine", "localhost:1", "--port", "1"), "the gateway's own address"),
        ((), "--ext-proc ADDRESS"),
    ],
)
def test_what_cannot_be_right_stops_the_start(flags, words):
    status, _, error = tokenside("gateway", "--render", "127.0.0.1:1", "--port", "0", *flags)
    assert (status, words in error, "secret" in error) == (1, True, False), error
