"""`make scale`: how time and memory grow with a request, and how soon one too large is refused."""

import json
import random
import statistics
import string
import time
from collections.abc import Callable
from contextlib import nullcontext

import grpc
import pytest

from tests.support.bodies import chat, image, look, picture, user
from tests.support.costly import Costly, costly_requests, flat, long_text
from tests.support.image_files import photo
from tests.support.memory import watch_peak
from tests.support.processes import Sidecar
from tokenside.client import CallError

from .contenders import OverGrpc, folder, python_flags
from .conversations import Corpus
from .report import table

_DOCUMENT_CHARS = 135_000
_ANSWER = {"role": "assistant", "content": "I see."}


def _watch_peak(sidecar: Sidecar) -> Callable[[], float]:
    return watch_peak(sidecar.popen.pid, sidecar.workers()[0].pid)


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


def costs(sidecar: Sidecar, cases: dict[str, Costly]) -> None:
    server, rows = OverGrpc(sidecar), []
    for name, request in cases.items():
        peak_mb, before, answer = _watch_peak(sidecar), sum(server.cpu()), "served"
        try:
            request.send(sidecar.client)
        except (CallError, grpc.RpcError):
            answer = "refused"
        rows.append([name, answer, (sum(server.cpu()) - before) * 1e3, max(peak_mb(), 0.0)])
    table(["Request", "Answer", "CPU ms", "Peak MB over idle"], rows)


def _chats(bodies: dict[str, object]) -> dict[str, Costly]:
    return {
        name: Costly("chat", body if isinstance(body, bytes) else json.dumps(body).encode(), "")
        for name, body in bodies.items()
    }


def counts() -> None:
    """Of prose, far past the context, on each kind of tokenizer."""
    hashes, rows = {"block_hashes": {"block_size": 16}}, []
    for tokenizer, model, megabytes, flags in (
        ("fastokens", "qwen2.5", 100, ()),
        ("Mistral's", "mistral", 100, ()),
        ("Harmony's", "gpt-oss", 50, ()),
        ("Stock, with `--no-fast-paths`", "qwen2.5", 10, ("--no-fast-paths",)),
    ):
        with Sidecar(folder(model), *python_flags(model), *flags) as sidecar:
            row: list[object] = [tokenizer, megabytes]
            for options, size in (({}, megabytes), (hashes, min(megabytes, 30))):
                body = json.dumps(chat(long_text(size * 1_000_000))).encode()
                peak_mb, start = _watch_peak(sidecar), time.perf_counter()
                with pytest.raises(CallError, match="Block hashes") if options else nullcontext():
                    sidecar.client.chat(body, omit_token_ids=True, **options)
                row += time.perf_counter() - start, peak_mb()
            rows.append(row)
    table(["Tokenizer", "MB", "Count, s", "Peak MB", "Refusal of hashes, s", "Peak MB"], rows)


def word_cache(sidecar: Sidecar) -> None:
    """Words that never come again fill the tokenizer's own cache."""
    chance, peak_mb = random.Random(0), _watch_peak(sidecar)
    for _ in range(300):
        words = ("".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(20_000))
        sidecar.client.tokenize(" ".join(words))
    print(f"After six million new words: {peak_mb():.0f} MB more\n")


def main() -> None:
    # With no cache, the peak is that of the request alone.
    with Sidecar(folder("qwen2.5-1m"), "--cache-mb", "0") as sidecar:
        growth(sidecar)
        refused = {
            "A 130 MiB body": chat("a" * (130 << 20)),
            "30 MB of `[`": b'{"messages": ' + b"[" * 30_000_000,
            "10 million messages": b'{"messages": [' + b"{}," * 10_000_000 + b"{}]}",
            "30 MB of source code, for a context of a million": chat(Corpus().take(30_000_000)),
            "30 MB of one letter, likewise": chat("a" * 30_000_000),
        }
        costs(sidecar, _chats(refused))
    with Sidecar(folder("qwen2.5-vl")) as sidecar:
        screenshots(sidecar)
    with Sidecar(folder("qwen2.5-vl"), "--cache-mb", "0") as sidecar:
        word_cache(sidecar)
        others = {
            "An image of 400 megapixels": look(picture((20_000, 20_000), "L", "png")),
            "1,000 images": look(*[picture()] * 1000),
            "12 images of 14 megapixels": look(*[picture((4000, 3500), "L", "png")] * 12),
            "9 MB of prose, to be truncated": chat(long_text(9_000_000), truncate_prompt_tokens=9),
            "A GIF of 8000 x 8000, with tensors": look(flat(8000, "P", "gif")),
            "Two flat PNGs of 3584 x 3584, with tensors": look(
                flat(3584, "RGB", "png"), flat(3584, "L", "png")
            ),
        }
        costs(sidecar, costly_requests() | _chats(others))
    counts()


if __name__ == "__main__":
    main()
