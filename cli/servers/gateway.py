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
from .server_flags import add_server_flags, listener, server_settings

if TYPE_CHECKING:
    from ...serving.server import Server, Service

SUMMARY = "run the front for OpenAI's and Anthropic's clients, or for Envoy"
USAGE = "--render ADDRESS (--engine URL | --generate ADDRESS | --ext-proc ADDRESS) [flags]"
DESCRIPTION = """\
Serves OpenAI's and Anthropic's APIs. With --engine, it sends each request on to a stock vLLM server
with its token IDs, so that the engine need not render it. With --generate, Tokenside's generation
service answers. --ext-proc serves Envoy's external processor, beside either or alone.
For several replicas, give a DNS name that has all their addresses: dns:///NAME:PORT.
Each flag below but --port can also be set as TOKENSIDE_<FLAG>."""


def json_strings(text: str) -> list[str]:
    return msgspec.json.decode(text, type=list[str])  # Its errors are ValueErrors.


def add_flags(flags: Flags) -> None:
    flags.add("--render", "ADDRESS", "the sidecar's gRPC address")
    flags.add("--generate", "ADDRESS", "the generation service's")
    add_tls_flags(flags)
    add_front_flags(flags)


def add_front_flags(flags: Flags) -> None:
    add = flags.section("in front of stock engines", GatewaySettings)
    add("--engine", "URL", "send requests on to this vLLM server, Service or router")
    add("--ext-proc", "ADDRESS", "serve Envoy's ExternalProcessor here", type=listener)
    seconds = bounded(float, 0.001)
    add("--sidecar-timeout", "SECONDS", "then a request goes on without IDs", type=seconds)
    add("--probe-every", "SECONDS", "compare the engine with the sidecar", type=seconds)
    add = flags.section("the gateway", GatewaySettings)
    add("--backend-api-key", "KEY", "the key that the servers behind it take")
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


def only_counts(args: argparse.Namespace) -> bool:
    """Whether `--ext-proc` is all that is asked for, unless there is a generation service."""
    return not args.engine and args.ext_proc not in (None, "off")


def build(
    args: argparse.Namespace, render: str, generate: str | None, **how: Any
) -> "tuple[Server, Service]":
    """Call inside the event loop. `how` goes to the gRPC clients."""
    from ...client import AsyncGenerationClient, AsyncRenderClient
    from ...gateway.backends import Replicas
    from ...gateway.cors import Cors
    from ...gateway.envoy.processor import serve_processor
    from ...gateway.forwarding.engine import Engine
    from ...gateway.forwarding.service import CountingGateway, ForwardingGateway
    from ...gateway.generating import GeneratingGateway
    from ...serving.inflate import body_limit
    from ...serving.server import Server

    listeners, settings = server_settings(args), pick(GatewaySettings, args)
    server = Server("tokenside-gateway", listeners)
    sidecars = Replicas(AsyncRenderClient, render, **how)
    gateway: GeneratingGateway | ForwardingGateway | CountingGateway
    if generate:
        # No deadline for an answer: it lasts for as long as the client stays.
        engines = Replicas(AsyncGenerationClient, generate, timeout=24 * 3600, **how)
        gateway = GeneratingGateway(server, sidecars, engines, settings)
    elif args.engine:
        key_for_probes = args.backend_api_key or next(iter(listeners.api_key), None)
        engine = Engine(args.engine, key_for_probes, listeners.http)
        # A gateway that checks no key lends nobody the engine's.
        key_for_clients = args.backend_api_key if listeners.api_key else None
        gateway = ForwardingGateway(server, sidecars, engine, settings, key_for_clients)
    else:
        gateway = CountingGateway(server, sidecars, settings)
    if listeners.grpc:
        serve_processor(server, gateway.rule, body_limit(listeners))
    if settings.allowed_origins:
        server.http.prepare_app = Cors(settings).add_to
    return server, gateway


def run(args: argparse.Namespace, _: list[str]) -> int:
    if args.engine and args.generate:
        raise FatalError("give either --engine URL or --generate ADDRESS")
    if not (args.render and (args.engine or args.generate or only_counts(args))):
        raise FatalError(
            "give --render ADDRESS, and --engine URL, --generate ADDRESS or --ext-proc ADDRESS"
        )
    configure_logs(pick(LogSettings, args))
    import uvloop

    async def serve() -> None:
        how = {"api_key": args.backend_api_key, "credentials": credentials(args)}
        server, gateway = build(args, args.render, args.generate, **how)
        await server.run(gateway)

    with capturing_output():
        uvloop.run(serve())
    return 0
