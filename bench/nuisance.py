"""The soak's other clients: they stall, abandon calls, have no key, or send costly requests."""

import json
import random
import threading
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest

from tests.support import stallers
from tests.support.bodies import chat, look, picture
from tests.support.costly import costly_requests
from tests.support.processes import Sidecar
from tokenside.client import CallError
from tokenside.v1.render_pb2 import RenderChatRequest

_MIB = 1 << 20
_CLIENTS_A_WAVE = 12


class Nuisance(threading.Thread):
    def __init__(self, sidecar: Sidecar) -> None:
        super().__init__(daemon=True)
        self.counts, self.done = Counter(), threading.Event()
        self._sidecar, self._costly = sidecar, list(costly_requests().values())
        large = json.dumps(chat("Hi", user="x" * 30 * _MIB)).encode()
        tensors = look(picture((1920, 1080)), mm_payload="tensors")
        self._slow_body = json.dumps(chat("Hi", user="x" * 4 * _MIB)).encode()
        long_name = HealthCheckRequest(service="a" * 20 * _MIB).SerializeToString()
        self._inflating = [long_name, *[b"\x0a\x00" * 1_000_000] * _CLIENTS_A_WAVE]
        packed, port, address = stallers.gzipped(large), sidecar.port, sidecar.address
        self._stallers = [
            lambda: stallers.half_sent_http(port, large),
            lambda: stallers.half_sent_http(port, packed, "Content-Encoding: gzip\r\n"),
            lambda: stallers.half_sent_grpc(address, 30 * _MIB),
            lambda: stallers.unread_http(port, tensors),
            lambda: stallers.unread_grpc(address, tensors),
        ]

    def run(self) -> None:
        chance = random.Random(2)
        with ExitStack() as open_clients:  # Only the server may end them.
            while not self.done.wait(1):
                stall = self._stallers[self.counts["stalled clients"] // _CLIENTS_A_WAVE % 5]
                for _ in range(_CLIENTS_A_WAVE):
                    with suppress(OSError):
                        open_clients.enter_context(closing(stall()))
                    self.counts["stalled clients"] += 1
                self._abandon_calls()
                self._call_with_no_key(open_clients)
                for request in chance.sample(self._costly, 2):
                    try:
                        request.send(self._sidecar.client)
                        self.counts["costly requests served"] += 1
                    except (CallError, grpc.RpcError):
                        self.counts["costly requests refused"] += 1

    def _abandon_calls(self) -> None:
        render = self._sidecar.client.channel.unary_unary(stallers.METHOD)
        request = RenderChatRequest(openai_json=self._slow_body).SerializeToString()
        for _ in range(_CLIENTS_A_WAVE):
            render.future(request, timeout=0.03).exception()
            stallers.unread_http(self._sidecar.port, self._slow_body).close()
            self.counts["abandoned calls"] += 2

    def _call_with_no_key(self, open_clients: ExitStack) -> None:
        address, gzip = self._sidecar.address, grpc.Compression.Gzip
        own = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        with own as channel:
            watch = channel.unary_stream(stallers.WATCH)
            calls = [watch(b"") for _ in range(300)]
            calls += [watch(message, compression=gzip) for message in self._inflating]
            for call in calls:
                with suppress(grpc.RpcError):
                    next(call)
        with suppress(OSError):
            slow = stallers.half_sent_grpc(address, 30 * _MIB, stallers.CHECK)
            open_clients.enter_context(closing(slow))
        self.counts["keyless calls"] += len(calls) + 1


class MemoryCap(threading.Thread):
    """Kills the sidecar if its processes together pass the cap, as a container's limit would."""

    def __init__(self, sidecar: Sidecar, cap_mb: float) -> None:
        super().__init__(daemon=True)
        self._sidecar, self._cap_mb = sidecar, cap_mb
        self.peak_mb, self.done = 0.0, threading.Event()
        self.at_the_peak = ""
        """The MB of the front, the parent and each worker."""
        self._idle_front_mb = _most_mb(sidecar.processes()[0])
        self.front_growth_mb = 0.0

    def run(self) -> None:
        while self.peak_mb < self._cap_mb and not self.done.wait(1):
            sizes = list(map(_most_mb, self._sidecar.processes()))
            self.front_growth_mb = max(self.front_growth_mb, sizes[0] - self._idle_front_mb)
            if sum(sizes) > self.peak_mb:
                self.peak_mb, self.at_the_peak = sum(sizes), ", ".join(f"{mb:.0f}" for mb in sizes)
        if self.peak_mb >= self._cap_mb:
            print(f"Killing the sidecar, whose processes had {self.at_the_peak} MB", flush=True)
            self._sidecar.popen.kill()


def _most_mb(process: psutil.Process) -> float:
    """Its PSS, plus what it has had above its present size since the last look."""
    try:
        share = process.memory_full_info().pss
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    except (OSError, psutil.Error):
        return 0
    sizes = {line[:5]: int(line.split()[1]) for line in lines if line.startswith("Vm")}
    return (share + 1024 * (sizes.get("VmHWM", 0) - sizes.get("VmRSS", 0))) / 1e6
