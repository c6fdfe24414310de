"""The flags with which a command reaches a sidecar: a running one, or one of its own."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import FatalError
from ..options import Flags, bounded
from .file_args import add_reading_flags

if TYPE_CHECKING:
    import grpc

    from ...client import RenderClient
    from .misses.prompts import Prompts

_WHAT_SERVER_TAKES = (
    "--server takes the sidecar's gRPC address, as HOST:PORT or unix:PATH. Its port is 50051 by "
    "default. For TLS, add --tls-ca"
)


def add_connect_flags(flags: Flags) -> None:
    flags.add("--model", "MODEL", "load this hub name or folder; takes vLLM's flags too")
    flags.add("--server", "ADDRESS", "or call HOST:PORT or unix:PATH")
    flags.add("--api-key", "KEY", "the server's key")
    add_tls_flags(flags)


def add_cache_report_flags(flags: Flags) -> None:
    """Those of `diff` and `reuse`."""
    add_connect_flags(flags)
    text = "the engine's (default: the server's, else 16)"
    flags.add("--block-size", "TOKENS", text, type=bounded(int, 1, 1 << 20))
    add_reading_flags(flags)
    flags.add("--json", None, "print one JSON object")


def add_tls_flags(flags: Flags) -> None:
    flags.add("--tls-ca", "FILE", "call with TLS, trusting these authorities")
    flags.add("--tls-cert", "FILE", "a client certificate, for mutual TLS")
    flags.add("--tls-key", "FILE", "its private key")


def credentials(args: argparse.Namespace) -> "grpc.ChannelCredentials | None":
    import grpc

    names = (args.tls_ca, args.tls_key or args.tls_cert, args.tls_cert)
    if not any(names):
        return None
    try:
        return grpc.ssl_channel_credentials(*(name and Path(name).read_bytes() for name in names))
    except OSError as error:
        raise FatalError(f"cannot read {error.filename}: {error.strerror}") from None


@contextmanager
def sidecar(args: argparse.Namespace, vllm_args: list[str]) -> Iterator["RenderClient"]:
    from ...client import CallError, RenderClient
    from ..servers.children import private_sidecar

    if bool(args.model) == bool(args.server):
        raise FatalError("give one of --model MODEL and --server ADDRESS")
    if (args.server or "").lower().startswith(("http://", "https://")):
        raise FatalError(f"{args.server} is a URL. {_WHAT_SERVER_TAKES}")
    try:
        if args.model:
            with private_sidecar(args.model, vllm_args) as address, RenderClient(address) as client:
                yield client
        elif vllm_args:
            raise FatalError(f"with --server, the server's flags apply; drop {' '.join(vllm_args)}")
        else:
            tls = credentials(args)
            with RenderClient(args.server, api_key=args.api_key, credentials=tls) as client:
                yield client
    except CallError as error:
        if args.server and "http1.x server" in error.message:
            raise FatalError(f"{args.server} speaks HTTP. {_WHAT_SERVER_TAKES}") from None
        raise FatalError(f"the sidecar at {args.server or args.model} gave {error}") from None


@contextmanager
def hashed_prompts(args: argparse.Namespace, vllm_args: list[str]) -> Iterator["Prompts"]:
    from .misses.prompts import Prompts
    from .target import Target

    if args.model and args.block_size:
        vllm_args = [*vllm_args, "--block-size", str(args.block_size)]
    with sidecar(args, vllm_args) as client:
        yield Prompts(Target(client, bool(args.model)), args.block_size, bool(args.model))
