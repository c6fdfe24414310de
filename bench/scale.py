"""`make scale`: how time and memory grow with a request, and how soon one too large is refused."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.bodies import chat, image, look, picture, user
from tests.support.image_files import photo
from tests.support.processes import Sidecar
from tokenside.client import CallError

from .contenders import OverGrpc, folder
from .conversations import Corpus
from .report import table

_DOCUMENT_CHARS = 135_000
_ANSWER = {"role": "assistant", "content": "I see."}


def _status_mb(pid: int, key: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(key)).split()[1]) / 1024


def _watch_peak(sidecar: Sidecar) -> Callable[[], float]:
    """The function that this gives tells how far the front and the worker have grown since."""
    pids = [sidecar.popen.pid, sidecar.workers()[0].pid]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    idle = sum(_status_mb(pid, "VmRSS") for pid in pids)
    return lambda: sum(_status_mb(pid, "VmHWM") for pid in pids) - idle


def growth(sidecar: Sidecar) -> None:
    server, corpus, rows = OverGrpc(sidecar), Corpus(), []
    peak_mb = _watch_peak(sidecar)
    for factor in (1, 3, 10, 20):
        times, before = [], sum(server.cpu())
        for _ in range(5):
            body = json.dumps(chat(corpus.take(_DOCUMENT_CHARS * factor))).encode()
            start = time.perf_counter()
            tokens = len(sidecar.client.chat(body).token_ids)
            times.append((time.perf_counter() - start) * 1e3)
        cpu = (sum(server.cpu()) - before) / len(times) * 1e3
        rows.append([f"{factor}×", f"{tokens:,}", statistics.median(times), cpu, peak_mb()])
    table(["`document`", "Tokens", "Median ms", "CPU ms", "Peak MB over idle"], rows)


def screenshots(sidecar: Sidecar) -> None:
    """An agent's last turns, each of which resends every screenshot and adds one."""
    files = [photo((1000, 660), "png", seed, compress_level=0) for seed in range(32)]
    server, rows = OverGrpc(sidecar), []
    peak_mb = _watch_peak(sidecar)
    for turn, count in (("The first", 30), ("The next", 31), ("The one after", 32)):
        messages = [one for file in files[:count] for one in (user([image(file)]), _ANSWER)]
        body, before = json.dumps(chat(*messages[:-1])).encode(), sum(server.cpu())
        start = time.perf_counter()
        sidecar.client.chat(body)
        ms, cpu = (time.perf_counter() - start) * 1e3, (sum(server.cpu()) - before) * 1e3
        rows.append([turn, len(body) / 2**20, ms, cpu, peak_mb()])
    table(["Turn that the sidecar sees", "MiB", "ms", "CPU ms", "Peak MB over idle"], rows)


def refusals(sidecar: Sidecar, cases: dict[str, object]) -> None:
    rows = []
    for name, body in cases.items():
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        start, code = time.perf_counter(), "accepted"
        try:
            sidecar.client.chat(data, media_payload="MEDIA_PAYLOAD_TENSORS")
        except CallError as error:
            code = error.code.name
        rows.append([name, code, (time.perf_counter() - start) * 1e3])
    table(["Request", "Answer", "After, ms"], rows)


def main() -> None:
    # With no cache, the peak is that of the request alone.
    with Sidecar(folder("qwen2.5-1m"), "--cache-mb", "0") as sidecar:
        growth(sidecar)
        refusals(
            sidecar,
            {
                "A 130 MiB body": chat("a" * (130 << 20)),
                "30 MB of `[`": b'{"messages": ' + b"[" * 30_000_000,
                "10 million messages": b'{"messages": [' + b"{}," * 10_000_000 + b"{}]}",
                "30 MB of source code, for a context of a million": chat(Corpus().take(30_000_000)),
                "30 MB of one letter, likewise": chat("a" * 30_000_000),
            },
        )
    with Sidecar(folder("qwen2.5-vl")) as sidecar:
        screenshots(sidecar)
        refusals(
            sidecar,
            {
                "An image of 400 megapixels": look(picture((20_000, 20_000), "L", "png")),
                "1,000 images": look(*[picture()] * 1000),
                "12 images of 14 megapixels": look(*[picture((4000, 3500), "L", "png")] * 12),
            },
        )


if __name__ == "__main__":
    main()
