"""`tokenside gateway`: the front for OpenAI's and Anthropic's clients."""

import argparse
from typing import TYPE_CHECKING, Any

import msgspec

from ...core.errors import FatalError
from ...core.logs import configure_logs
from ...core.output import capturing_output
from ...core.settings import GatewaySettings, LogSettings
from ..options import Flags, bounded, pick
from ..tools.connect import add_tls_flags, credentials
from .server_flags import add_server_flags, server_settings

if TYPE_CHECKING:
    from ...gateway.service import Gateway
    from ...serving.server import Server

SUMMARY = "run the front for OpenAI's and Anthropic's clients"
USAGE = "--render ADDRESS --generate ADDRESS [flags]"
DESCRIPTION = """\
Serves OpenAI's and Anthropic's APIs, as `vllm serve` does, from a sidecar and a generation service.
For several replicas, give a DNS name that has all their addresses: dns:///NAME:PORT.
Each flag below but --port can also be set as TOKENSIDE_<FLAG>."""


def json_strings(text: str) -> list[str]:
    return msgspec.json.decode(text, type=list[str])  # Its errors are ValueErrors.


def add_flags(flags: Flags) -> None:
    flags.add("--render", "ADDRESS", "the sidecar's gRPC address")
    flags.add("--generate", "ADDRESS", "the generation service's")
    flags.add("--backend-api-key", "KEY", "the key that both take")
    add_tls_flags(flags)
    add_front_flags(flags)


def add_front_flags(flags: Flags) -> None:
    add = flags.section("the gateway", GatewaySettings)
    add(
        "--media-payload",
        "{source,tensors}",
        "how images reach the engine: as files, or processed by the sidecar",
        choices=("source", "tensors"),
    )
    add("--max-choices", "N", "a request's prompts times its n", type=bounded(int, 1))
    add("--enable-scale-out", None, "serve the /render and /derender routes too")
    add = flags.section("web pages of other origins (a LIST is in JSON)", GatewaySettings)
    add("--allowed-origins", "LIST", "those that may call (default: none)", type=json_strings)
    add("--allowed-methods", "LIST", "their methods (default: all)", type=json_strings)
    add("--allowed-headers", "LIST", "their headers (default: all)", type=json_strings)
    add("--allow-credentials", None, "they may send cookies")
    add_server_flags(flags, grpc=None, http="127.0.0.1:8000")


def build(
    args: argparse.Namespace, render: str, generate: str, **how: Any
) -> "tuple[Server, Gateway]":
    """Call inside the event loop. `how` goes to both clients."""
    from ...client import AsyncGenerationClient, AsyncRenderClient
    from ...gateway.backends import Replicas
    from ...gateway.service import Gateway
    from ...serving.server import Server

    server = Server("tokenside-gateway", server_settings(args))
    # No deadline for an answer: it lasts for as long as the client stays.
    engines = Replicas("generation", AsyncGenerationClient, generate, timeout=24 * 3600, **how)
    sidecars = Replicas("render", AsyncRenderClient, render, **how)
    return server, Gateway(server, sidecars, engines, pick(GatewaySettings, args))


def run(args: argparse.Namespace, _: list[str]) -> int:
    if not (args.render and args.generate):
        raise FatalError("give both --render ADDRESS and --generate ADDRESS")
    configure_logs(pick(LogSettings, args))
    import uvloop

    async def serve() -> None:
        how = {"api_key": args.backend_api_key, "credentials": credentials(args)}
        server, gateway = build(args, args.render, args.generate, **how)
        await server.run(gateway)

    with capturing_output():
        uvloop.run(serve())
    return 0
