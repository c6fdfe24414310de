"""A sidecar with a budget of 64 MiB, and what its metrics say of its calls."""

from . import folders
from .processes import Sidecar
from .setups import LOOPBACK


def small_sidecar():
    flags = "--max-queue-mb 64 --max-body-mb 32 --client-timeout 3 --workers 2"
    return Sidecar(folders.model("qwen2.5-vl"), *flags.split(), *LOOPBACK)


def held(sidecar):
    return sidecar.metrics()["tokenside_queue_bytes"]


def finished(sidecar):
    metrics = sidecar.metrics()
    return sum(value for key, value in metrics.items() if key[0] == "tokenside_requests_total")
