"""Which vLLM is installed, and whether the tests have run on it. This module imports none of it."""

import logging
from importlib.metadata import version

from packaging.version import Version

from ...core.errors import FatalError
from .followed.known_code import known_digests

log = logging.getLogger(__name__)

TESTED = tuple(sorted(known_digests(), key=Version))
INSTALLED = Version(version("vllm"))


def at_least(major: int, minor: int) -> bool:
    """A development build counts as the release that it leads to."""
    return INSTALLED.release[:2] >= (major, minor)


def warn_if_untested() -> None:
    if INSTALLED.public not in TESTED:
        log.warning(
            "vLLM %s is untested, so some fast paths may be off; the tested versions are %s. "
            "Run `tokenside verify` against an engine before you rely on it",
            INSTALLED,
            ", ".join(TESTED),
        )


def require_for_generating() -> None:
    if not at_least(0, 35):
        raise FatalError(
            f"generation needs vLLM 0.35 or later, and this is {INSTALLED}. "
            "On this version, run only `tokenside serve`, beside `vllm serve`"
        )
