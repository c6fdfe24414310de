"""`tokenside up`: the sidecar, the generation service and the gateway on one machine."""

import argparse
import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ..core.logs import configure_logs
from ..core.settings import LogSettings
from . import gateway
from .children import Child
from .options import pick, server_settings

if TYPE_CHECKING:
    from ..serving.server import Server, Service

log = logging.getLogger("tokenside.cli.up")
SUMMARY = "run all three on this machine"
USAGE = "MODEL [flags] [vLLM's flags]"
DESCRIPTION = """\
Starts the sidecar, the generation service and the gateway, until Ctrl-C. The flags below are the
gateway's, and vLLM's go to both of the others, whose own can be set as TOKENSIDE_<FLAG>."""
_EXAMPLE = """
Try it:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\
    -d '{{"messages": [{{"role": "user", "content": "Why is the sky blue?"}}], "max_tokens": 40}}'
"""

add_flags = gateway.add_front_flags


class _Together:
    """The gateway, which ends if either of the others does."""

    def __init__(
        self, server: "Server", front: "Service", children: list[Child], keyed: bool
    ) -> None:
        self._server, self._front, self._children, self._keyed = server, front, children, keyed

    async def start(self) -> None:
        await self._unless_one_ends(self._front.start())
        key = " -H 'Authorization: Bearer KEY'" if self._keyed else ""
        print(_EXAMPLE.format(url=self._server.curl_target, key=key), flush=True)

    async def watch(self) -> None:
        await self._unless_one_ends(self._front.watch())

    async def stop(self) -> None:
        await self._front.stop()

    async def _unless_one_ends(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=0.2))[0]:
                for child in self._children:
                    if child.process.poll() is not None:
                        raise child.failure()
            task.result()
        finally:
            task.cancel()


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    configure_logs(pick(LogSettings, args))
    listeners = server_settings(args)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="tokenside-"))
        addresses, children = [], []
        workers = os.environ.get("TOKENSIDE_WORKERS") or "1"
        sidecar = ["--workers", workers, "--max-body-mb", str(listeners.max_body_mb)]
        for command, own in (("serve", sidecar), ("generate", [])):
            addresses.append(f"unix:{folder}/{command}.sock")
            flags = [*vllm_args, *own, "--grpc", addresses[-1], "--http", "off"]
            children.append(Child([command, *flags], partial(_show, command)))
            stack.callback(children[-1].stop)
        import uvloop

        async def serve() -> None:
            server, front = gateway.build(args, *addresses)
            await server.run(_Together(server, front, children, bool(listeners.api_key)))

        uvloop.run(serve())
    return 0


def _show(command: str, message: str) -> None:
    if not message.startswith(("Listening", "Stopping")):
        log.info("%s: %s", command, message)
