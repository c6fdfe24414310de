"""The flags that every server has: its listeners, who may call it, and its logs."""

import argparse
import os

from ...core.address import Address
from ...core.errors import FatalError
from ...core.settings import ServerSettings
from ..options import Flags, bounded, pick


def listener(text: str) -> Address | str:
    try:
        return text if text == "off" else Address.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def octal_mode(text: str) -> int:
    if not 0 <= (mode := int(text, 8)) <= 0o777:
        raise ValueError
    return mode


def add_server_flags(
    flags: Flags,
    grpc: str | None,
    http: str,
    max_body_mb: float = ServerSettings().max_body_mb,
) -> None:
    flags.parser.set_defaults(default_grpc=grpc, default_http=http, default_body_mb=max_body_mb)
    seconds = bounded(float, 0)
    add = flags.section("listeners (ADDRESS is HOST:PORT, unix:PATH or off)", ServerSettings)
    if grpc:
        add("--grpc", "ADDRESS", f"repeatable (default: {grpc})", type=listener, action="append")
    add("--http", "ADDRESS", f"(default: {http})", type=listener)
    add("--host", "HOST", "the host of --http, as vLLM spells it")
    add("--port", "PORT", "the port of --http, as vLLM spells it")
    add("--admin", "ADDRESS", "only /health, /live and /metrics, with no TLS", type=listener)
    add("--socket-mode", "OCTAL", "permissions of Unix sockets (default: 660)", type=octal_mode)
    add(
        "--max-body-mb",
        "MIB",
        f"the largest request (default: {max_body_mb:g})",
        type=bounded(float, 0.001),
    )
    add(
        "--max-queue-mb",
        "MIB",
        "all requests and replies that are held (default: four bodies, and at least 512)",
        type=bounded(float, 0.001),
    )
    add("--client-timeout", "SECONDS", "drop a client that stalls", type=bounded(float, 0.1))
    add("--max-connection-age", "SECONDS", "make clients reconnect after this", type=seconds)
    add("--drain-delay", "SECONDS", "keep serving this long after SIGTERM", type=seconds)
    add("--drain-timeout", "SECONDS", "then wait this long for open calls", type=seconds)
    add("--shutdown-timeout", "SECONDS", "the same, as vLLM spells it", type=bounded(int, 0))

    add = flags.section("access", ServerSettings)
    add("--api-key", "KEY", "accept only these bearer tokens", nargs="+", action="extend")
    add("--ssl-certfile", "FILE", "serve TLS with this PEM certificate chain")
    add("--ssl-keyfile", "FILE", "its private key")
    add("--ssl-ca-certs", "FILE", "require client certificates signed by these authorities")
    add("--ssl-cert-reqs", "{0,2}", "0 turns that requirement off", type=int, choices=(0, 2))
    add("--enable-ssl-refresh", None, "load those files again when they change")

    add = flags.section("logs and traces", ServerSettings)
    levels = ("debug", "info", "warning", "error", "critical")
    add(
        "--log-level",
        "LEVEL",
        "debug may show prompts (default: info)",
        choices=levels,
        type=str.lower,
    )
    add("--log-format", "{text,json}", "(default: text)", choices=("text", "json"))
    add("--access-log", None, "log a line for each call, without its content")
    add("--otlp-traces-endpoint", "URL", "send OpenTelemetry spans here")


def server_settings(args: argparse.Namespace) -> ServerSettings:
    if args.http and (args.host or args.port):
        raise FatalError("give either --http, or --host and --port")
    host, _, port = args.default_http.rpartition(":")
    try:
        http = args.http or Address.parse(f"{args.host or host}:{args.port or port}")
    except ValueError as error:
        raise FatalError(f"--host and --port: {error}") from None
    if is_gateway := "ext_proc" in args:
        grpc = [args.ext_proc or "off"]
    else:
        grpc = args.grpc or [listener(args.default_grpc)]
    if args.ssl_cert_reqs == 2 and not args.ssl_ca_certs:
        raise FatalError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
    keys = args.api_key or filter(None, [os.environ.get("VLLM_API_KEY")])
    drain_timeouts = [one for one in (args.drain_timeout, args.shutdown_timeout) if one is not None]
    settings = pick(
        ServerSettings,
        args,
        grpc=tuple(address for address in grpc if address != "off"),
        grpc_flag="--ext-proc" if is_gateway else "--grpc",
        http=None if http == "off" else http,
        admin=None if args.admin == "off" else args.admin,
        max_body_mb=args.max_body_mb or args.default_body_mb,
        api_key=tuple(keys),
        drain_timeout=max(drain_timeouts, default=ServerSettings().drain_timeout),
        ssl_ca_certs=None if args.ssl_cert_reqs == 0 else args.ssl_ca_certs,
    )
    if not (settings.grpc or settings.http):
        raise FatalError("every listener is off")
    if "" in settings.api_key:
        raise FatalError("--api-key is empty")
    return settings


def shutdown_flag(args: argparse.Namespace) -> list[str]:
    """vLLM's engine reads this flag too."""
    return [] if args.shutdown_timeout is None else [f"--shutdown-timeout={args.shutdown_timeout}"]
