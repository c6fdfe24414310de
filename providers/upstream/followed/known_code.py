"""Holds the installed code that a part follows against the digests of the tested versions."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ....core.fast_paths import StepAside
from .source_code import ABSENT, digest, forget_files, installed_at, package_of

DIGEST_FILES = Path(__file__).parent
_PROVIDERS = Path(__file__).parents[2]
_MOST_NAMED = 3


class Followed(NamedTuple):
    name: str
    part: str
    file: str
    """The file of Tokenside's that follows it."""


@cache
def all_followed() -> list[Followed]:
    """From the source, since a module's imports may fail on the very version that is in doubt."""
    found = []
    for file in sorted(_PROVIDERS.rglob("*.py")):
        if (start := (text := file.read_bytes()).find(b"\nFOLLOWS = ")) >= 0:
            assignment = ast.parse(text[start:]).body[0]
            assert isinstance(assignment, ast.Assign)
            where = str(file.relative_to(_PROVIDERS.parent))
            for part, names in ast.literal_eval(assignment.value).items():
                found += [Followed(name, part, where) for name in names]
    return found


@cache
def known_digests() -> dict[str, dict[str, str]]:
    """By vLLM's version, and then by name."""
    return {
        file.stem: dict(map(str.split, file.read_text().splitlines()))
        for file in DIGEST_FILES.glob("*.txt")
    }


def require_known(part: str) -> None:
    """Raises `StepAside` if the part follows code that no tested version has."""
    if changed := changed_for(part):
        more = f" and {len(changed) - _MOST_NAMED} more" * (len(changed) > _MOST_NAMED)
        raise StepAside(
            f"it follows code that has changed: {', '.join(changed[:_MOST_NAMED])}{more}"
        )


@cache
def changed_for(part: str) -> list[str]:
    """The names that differ from the nearest tested version.

    A package's code must all be as on one version, since a mixture of two has not been tested.
    """
    names = list(dict.fromkeys(one.name for one in all_followed() if one.part == part))
    assert names, f"No module follows anything for {part}"
    changed = []
    for package in dict.fromkeys(map(package_of, names)):
        folder = installed_at(package)
        installed = {name: digest(name, folder) for name in names if package_of(name) == package}
        differences = [
            [name for name, its_digest in installed.items() if tested.get(name) != its_digest]
            for tested in known_digests().values()
        ]
        nearest = min(differences, key=len)
        changed += [f"{name} (gone)" if installed[name] == ABSENT else name for name in nearest]
    forget_files()
    return changed
