"""Keeps a sidecar's workers busy with a template that loops."""

from .bodies import chat
from .processes import wait_for

_TEMPLATE = (
    "{% for a in range(ROUNDS) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    "{{ messages[0].content }}"
)


def slow(rounds):
    """A request for a server that trusts templates. A round takes about two milliseconds."""
    return chat("slow", chat_template=_TEMPLATE.replace("ROUNDS", str(rounds)))


ENDLESS = slow(100_000)


def busy_worker(sidecar):
    """Waits until a worker is computing, and gives its process."""

    def computing():
        return next((w for w in sidecar.workers() if w.cpu_percent(0.1) > 20), None)

    return wait_for(computing, what="a busy worker")
