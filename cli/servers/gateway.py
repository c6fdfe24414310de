"""`tokenside gateway`: the front for OpenAI's and Anthropic's clients."""

import argparse
from typing import TYPE_CHECKING, Any

from ...core.errors import FatalError
from ...core.logs import configure_logs
from ...core.output import capturing_output
from ...core.settings import GatewaySettings, LogSettings
from ..options import Group, add_server_flags, bounded, json_strings, pick, server_settings
from ..tools.connect import add_tls_flags, credentials

if TYPE_CHECKING:
    from ...gateway.service import Gateway
    from ...serving.server import Server

SUMMARY = "run the front for OpenAI's and Anthropic's clients"
USAGE = "--render ADDRESS --generate ADDRESS [flags]"
DESCRIPTION = """\
Serves OpenAI's and Anthropic's APIs, as `vllm serve` does, from a sidecar and a generation service.
For several replicas, give a DNS name that has all their addresses: dns:///NAME:PORT.
Each flag below but --port can also be set as TOKENSIDE_<FLAG>."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--render", metavar="ADDRESS", help="the sidecar's gRPC address")
    parser.add_argument("--generate", metavar="ADDRESS", help="the generation service's")
    parser.add_argument("--backend-api-key", metavar="KEY", help="the key that both take")
    add_tls_flags(parser)
    add_front_flags(parser)


def add_front_flags(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "the gateway", GatewaySettings).add
    add(
        "--media-payload",
        "{source,tensors}",
        "how images reach the engine: as files, or processed by the sidecar",
        choices=("source", "tensors"),
    )
    add("--max-choices", "N", "a request's prompts times its n", type=bounded(int, 1))
    add("--enable-scale-out", None, "serve the /render and /derender routes too")
    add = Group(parser, "web pages of other origins (a LIST is in JSON)", GatewaySettings).add
    add("--allowed-origins", "LIST", "those that may call (default: none)", type=json_strings)
    add("--allowed-methods", "LIST", "their methods (default: all)", type=json_strings)
    add("--allowed-headers", "LIST", "their headers (default: all)", type=json_strings)
    add("--allow-credentials", None, "they may send cookies")
    add_server_flags(parser, grpc=None, http="127.0.0.1:8000")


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
