import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings

from tokenside.providers.upstream.version import at_least

from .support.forking import launchers
from .support.pair import Pair

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking against real servers takes minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
LONG_GROUPS = {"qwen2.5", "qwen2.5-vl", "test_model_files", "test_stalls", "test_heavy"}
LONG_GROUPS |= {"gpt-oss", "test_gateway", "test_forwarding", "test_generation", "test_routing"}
"""These run first, so that no core waits at the end for one of them."""


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # All of xdist's workers share them.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each server would compile its source.
        (running := ExitStack()).enter_context(launchers())
        config.add_cleanup(running.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group's tests run together, on servers that are started once."""
    for item in items:
        if item.get_closest_marker("engine") and not at_least(0, 35):
            item.add_marker(pytest.mark.skip(reason="generation needs vLLM 0.35"))
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=_place_of)


def _place_of(item):
    group = item.get_closest_marker("xdist_group").args[0]
    return group not in LONG_GROUPS, group


@pytest.fixture(scope="session")
def _running():
    pairs = {}
    yield pairs
    for pair in pairs.values():
        pair.stop()


@pytest.fixture
def pair(request, _running):
    if request.param not in _running:
        while _running:
            _running.popitem()[1].stop()
        _running[request.param] = Pair(request.param)
    _running[request.param].wait_ready()
    return _running[request.param]
