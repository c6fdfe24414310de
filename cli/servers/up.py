"""`tokenside up`: the gateway, with the servers behind it as its children."""

import argparse
import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ...core.errors import FatalError
from ...core.logs import configure_logs
from ...core.output import capturing_output
from ...core.requests import Json
from ...core.settings import MAX_CHOICES, LogSettings
from ..options import pick
from . import gateway
from .children import Child
from .config_access import for_a_private_server
from .server_flags import server_settings, shutdown_flag

if TYPE_CHECKING:
    from ...serving.server import Service

log = logging.getLogger(__name__)
SUMMARY = "run the gateway and the servers behind it, on this machine"
USAGE = "MODEL [--engine URL] [--ext-proc ADDRESS] [flags] [vLLM's flags]"
DESCRIPTION = """\
Starts the sidecar and the gateway, until Ctrl-C. With --engine, a stock vLLM server answers: paste
its flags after MODEL. With neither that nor --ext-proc, it starts the generation service too.
The flags below are the gateway's. vLLM's go to the other servers, whose own flags can be set as
TOKENSIDE_<FLAG>."""
_EXAMPLE = """
Try it:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\
    -d '{{"messages": [{{"role": "user", "content": "Why is the sky blue?"}}], "max_tokens": 40}}'
"""
_SECONDS_BETWEEN_RESTARTS = 10
_KEYS_OF_EVERY_LINE = ("time", "level", "logger", "message")

add_flags = gateway.add_front_flags


class _Together:
    """The gateway, which ends if one of its children does, or is beyond repair.

    A gateway with no generation service works without its sidecar, which is then started again.
    """

    def __init__(
        self, front: "Service", children: dict[str, Child], folder: str, greet: Callable[[], None]
    ) -> None:
        self._front, self._children, self._folder, self._greet = front, children, folder, greet
        self._generates = "generate" in children

    async def start(self) -> None:
        await self._unless_one_ends(self._start_after_the_sidecar())
        self._greet()

    async def watch(self) -> None:
        if self._generates:
            return await self._unless_one_ends(self._front.watch())
        keeping = asyncio.create_task(_keep_running(self._children["serve"]))
        try:
            await self._front.watch()
        finally:
            keeping.cancel()

    async def stop(self) -> None:
        await self._front.stop()

    async def _start_after_the_sidecar(self) -> None:
        while not self._children["serve"].ready:
            await asyncio.sleep(0.1)
        await self._front.start()

    async def _unless_one_ends(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=0.5))[0]:
                for child in self._children.values():
                    if child.process.poll() is not None:
                        raise child.failure()
                if self._generates and (await _ask("generate", self._folder, "/live"))[0] == 503:
                    raise FatalError("the engine has died. The log above has what is known of why")
            task.result()
        finally:
            task.cancel()


async def _keep_running(sidecar: Child) -> None:
    while True:
        while sidecar.process.poll() is None:
            await asyncio.sleep(0.5)
        why = await asyncio.to_thread(sidecar.failure)
        log.error("The sidecar has ended, and is started again: %s", why)
        sidecar.start()
        await asyncio.sleep(_SECONDS_BETWEEN_RESTARTS)


def run(args: argparse.Namespace, vllm_args: list[str]) -> int:
    configure_logs(pick(LogSettings, args))
    listeners = server_settings(args)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="tokenside-"))
        addresses, children = dict[str, str](), dict[str, Child]()
        # With two, one is always free of heavy requests. A CPU engine needs the memory instead.
        generates = not (args.engine or gateway.only_counts(args))
        workers = os.environ.get("TOKENSIDE_WORKERS") or ("1" if generates else "2")
        sidecar = ["--workers", workers, "--max-body-mb", str(listeners.max_body_mb)]
        engine = ["--max-choices", str(args.max_choices or MAX_CHOICES), *shutdown_flag(args)]
        vllm_args = for_a_private_server(vllm_args, folder)
        own_flags = {"serve": sidecar}
        if generates:
            own_flags["generate"] = engine
        for command, own in own_flags.items():
            addresses[command] = f"unix:{folder}/{command}.sock"
            flags = [*vllm_args, *own, "--grpc", addresses[command], "--http", "off"]
            flags += ["--access-log"] * listeners.access_log
            if listeners.otlp_traces_endpoint:
                flags += "--otlp-traces-endpoint", listeners.otlp_traces_endpoint
            flags += ["--admin", f"unix:{_probes_of(command, folder)}"]
            children[command] = Child([command, *flags], partial(_show, command))
            stack.callback(children[command].stop)
        out = stack.enter_context(capturing_output())
        import uvloop

        async def serve() -> None:
            server, front = gateway.build(args, addresses["serve"], addresses.get("generate"))
            server.http.with_other_metrics = partial(_with_childrens_metrics, folder)

            def greet() -> None:
                key = " -H 'Authorization: Bearer KEY'" if listeners.api_key else ""
                if server.curl_target and not gateway.only_counts(args):
                    print(_EXAMPLE.format(url=server.curl_target, key=key), file=out, flush=True)

            await server.run(_Together(front, children, folder, greet))

        uvloop.run(serve())
    return 0


def _probes_of(command: str, folder: str) -> str:
    return f"{folder}/{command}-probes.sock"


async def _ask(command: str, folder: str, path: str) -> tuple[int, bytes]:
    """A child's status and reply, or 0 if it does not answer."""
    import aiohttp

    connector = aiohttp.UnixConnector(_probes_of(command, folder))
    async with aiohttp.ClientSession(connector=connector) as session:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(2), session.get(f"http://child{path}") as reply:
                return reply.status, await reply.read()
    return 0, b""


async def _with_childrens_metrics(folder: str, own: bytes) -> bytes:
    from .child_metrics import merged

    sidecar, generation = await asyncio.gather(
        _ask("serve", folder, "/metrics"), _ask("generate", folder, "/metrics")
    )
    return await asyncio.to_thread(merged, own, {"render": sidecar[1], "generate": generation[1]})


def _show(command: str, record: Json) -> None:
    if not record["message"].startswith(("Listening", "Stopping")):
        level = logging.getLevelNamesMapping()[record["level"].upper()]
        fields = {key: value for key, value in record.items() if key not in _KEYS_OF_EVERY_LINE}
        extra = {"traceback": fields.pop("exception", None), "fields": fields}
        log.log(level, "%s: %s", command, record["message"], extra=extra)
