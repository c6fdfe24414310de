"""Tokenside's own flags: how they are declared, and read from the line and the environment."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ..core.address import Address
from ..core.errors import FatalError
from ..core.settings import ServerSettings

T = TypeVar("T")
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def bounded(
    kind: Callable[[str], float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not at least {least:g}")
        if value > most:
            raise argparse.ArgumentTypeError(f"{text} is over {most}")
        return value

    return number


def listener(text: str) -> Address | str:
    try:
        return text if text == "off" else Address.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def json_strings(text: str) -> list[str]:
    return msgspec.json.decode(text, type=list[str])  # Its errors are ValueErrors.


def octal_mode(text: str) -> int:
    if not 0 <= (mode := int(text, 8)) <= 0o777:
        raise ValueError
    return mode


class Group:
    """A section of `--help` whose flags take their defaults from a settings class."""

    def __init__(self, parser: argparse.ArgumentParser, title: str, settings: type) -> None:
        self._group = parser.add_argument_group(title)
        self._defaults = {field.name: field.default for field in dataclasses.fields(settings)}

    def add(self, flag: str, metavar: str | None, text: str, **how: Any) -> None:
        """A flag with no `metavar` is a switch."""
        default = self._defaults.get(flag[2:].replace("-", "_"))
        if metavar and default and "default" not in text:
            text += f" (default: {default})"
        how |= {"metavar": metavar} if metavar else {"action": "store_true"}
        self._group.add_argument(flag, help=text, default=None, **how)


def pick(settings: type[T], args: argparse.Namespace, **fixed: Any) -> T:
    """Builds `settings` from the flags that have its fields' names and were given."""
    names = [field.name for field in dataclasses.fields(settings)]  # type: ignore[arg-type]
    given = {name: value for name in names if (value := vars(args).get(name)) is not None}
    values = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    return settings(**values | fixed)


def read_environment(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Fills each flag that was not given from `TOKENSIDE_<FLAG>`."""
    for action in parser._actions:
        name = f"TOKENSIDE_{action.dest.upper()}"
        text = os.environ.get(name)
        # Kubernetes sets TOKENSIDE_PORT, to a URL, in every pod beside a Service of that name.
        if not (text and action.option_strings) or action.dest in ("port", "help"):
            continue
        if vars(args)[action.dest] is None:
            try:
                vars(args)[action.dest] = _converted(action, text)
            except (ValueError, KeyError, argparse.ArgumentTypeError):
                raise FatalError(f"{name} is not a value for {action.option_strings[0]}") from None


def _converted(action: argparse.Action, text: str) -> object:
    convert = action.type if callable(action.type) else str
    if action.nargs == 0:
        return _TRUTHS[text.lower()]
    if action.nargs == "+" or isinstance(action, argparse._AppendAction):
        return [convert(item) for item in text.replace(",", " ").split()]
    if action.choices and convert(text) not in action.choices:
        raise ValueError
    return convert(text)


def add_server_flags(
    parser: argparse.ArgumentParser,
    grpc: str | None,
    http: str,
    max_body_mb: float = ServerSettings().max_body_mb,
) -> None:
    parser.set_defaults(default_grpc=grpc, default_http=http, default_body_mb=max_body_mb)
    seconds = bounded(float, 0)
    add = Group(parser, "listeners (ADDRESS is HOST:PORT, unix:PATH or off)", ServerSettings).add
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

    add = Group(parser, "access", ServerSettings).add
    add("--api-key", "KEY", "accept only these bearer tokens", nargs="+", action="extend")
    add("--ssl-certfile", "FILE", "serve TLS with this PEM certificate chain")
    add("--ssl-keyfile", "FILE", "its private key")
    add("--ssl-ca-certs", "FILE", "require client certificates signed by these authorities")
    add("--ssl-cert-reqs", "{0,2}", "0 turns that requirement off", type=int, choices=(0, 2))

    add("--enable-ssl-refresh", None, "load those files again when they change")

    add = Group(parser, "logs and traces", ServerSettings).add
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
    http = args.http or Address.parse(args.default_http)
    if args.host or args.port:
        if args.http:
            raise FatalError("give either --http, or --host and --port")
        try:
            http = Address.parse(f"{args.host or http.host}:{args.port or http.port}")
        except ValueError as error:
            raise FatalError(f"--host and --port: {error}") from None
    grpc = (args.grpc or [Address.parse(args.default_grpc)]) if args.default_grpc else []
    if args.ssl_cert_reqs == 2 and not args.ssl_ca_certs:
        raise FatalError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
    keys = args.api_key or filter(None, [os.environ.get("VLLM_API_KEY")])
    drain_timeouts = [one for one in (args.drain_timeout, args.shutdown_timeout) if one is not None]
    settings = pick(
        ServerSettings,
        args,
        grpc=tuple(address for address in grpc if address != "off"),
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
