"""`make bench-reuse`: the time and memory that `tokenside reuse` takes for a large log."""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.bodies import calls, chat, prose, result, tool
from tests.support.processes import BIN, Sidecar

from .contenders import folder, python_flags
from .render import progress
from .report import table

_OPEN_CONVERSATIONS = 50
_STEPS = 10


def conversation(chance: random.Random) -> Iterator[dict]:
    """One in five has a clock in its system prompt, and one in five shuffles its tools."""
    words, fault = prose().split(), chance.randrange(5)
    tools = [tool(f"tool{n}", description=prose()[n * 200 :][:200]) for n in range(6)]
    turns = [" ".join(chance.choices(words, k=30))]
    for _ in range(_STEPS):
        clock = f"It is {chance.randrange(24)}:{chance.randrange(60):02}. " * (fault == 0)
        system = {"role": "system", "content": clock + prose()[5000:8000]}
        yield chat(system, *turns, tools=chance.sample(tools, 6) if fault == 1 else tools)
        turns += calls('{"city": "Oslo"}'), result(0, " ".join(chance.choices(words, k=200)))


def requests(count: int) -> Iterator[dict]:
    chance = random.Random(0)
    running = [conversation(chance) for _ in range(_OPEN_CONVERSATIONS)]
    while count:
        if body := next(running[slot := chance.randrange(len(running))], None):
            yield body
            count -= 1
        else:
            running[slot] = conversation(chance)


def peak_until_exit(process: subprocess.Popen) -> float:
    """In MB. The peak that `wait4` reports would be this process's, from before the `exec`."""
    peak = 0.0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1]) * 1024 / 1e6
        time.sleep(0.05)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[10_000, 100_000])
    rows = []
    with Sidecar(folder("qwen2.5"), *python_flags("qwen2.5")) as sidecar:
        for count in parser.parse_args().requests:
            with tempfile.NamedTemporaryFile("w") as log:
                progress(f"Writing {count:,} requests")
                log.writelines(json.dumps(body) + "\n" for body in requests(count))
                log.flush()
                command = [BIN / "tokenside", "reuse", log.name, "--server", sidecar.address]
                start = time.monotonic()
                with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
                    peak_mb, found = peak_until_exit(process), json.load(process.stdout)
                sizes = log.tell() / 1e6, f"{found['tokens']:,}"
                costs = time.monotonic() - start, peak_mb
                kinds = ", ".join(f"`{cause['kind']}`" for cause in found["causes"][:2])
                share = f"{found['reused_tokens'] / found['tokens']:.0%}"
                rows.append([f"{count:,}", *sizes, share, kinds, *costs])
    table(["Requests", "Log, MB", "Tokens", "Reused", "First causes", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
