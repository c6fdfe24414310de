"""How far processes grow."""

from pathlib import Path


def _status_mb(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(key)).split()[1]) / 1024


def watch_peak(*pids):
    """The function that this gives adds up how far each has grown, at its most, in MiB."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    idle = sum(_status_mb(pid, "VmRSS") for pid in pids)
    return lambda: sum(_status_mb(pid, "VmHWM") for pid in pids) - idle
