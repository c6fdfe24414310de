"""`make upgrade` and `make digests`: what a version of vLLM has changed in the code that we follow.

Neither needs that version's environment. They fetch only the source of vLLM and transformers.
"""

import ast
import subprocess
import sys
from collections.abc import Callable, Iterator
from difflib import unified_diff
from functools import cache
from pathlib import Path

from packaging.version import Version

from tokenside.providers.upstream.followed.known_code import DIGEST_FILES, all_followed
from tokenside.providers.upstream.followed.source_code import definition, digest, package_of
from tokenside.providers.upstream.version import TESTED

ROOT = Path(__file__).parents[1]
FolderOf = Callable[[str], Path]
"""Gives the folder that holds a package."""


@cache
def sources_of(version: str, package: str) -> Path:
    """A folder with the package as that version's lock pins it."""
    lock = (ROOT / "requirements" / version / "dev.txt").read_text().split()
    (pin,) = [line for line in lock if line.startswith(f"{package}==")]
    folder = ROOT / ".cache/sources" / pin
    install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([ROOT / ".tools/bin/uv", *install, "--target", folder, pin], check=True)
    return folder


def changes(old_folder: FolderOf, new_folder: FolderOf) -> Iterator[str]:
    """A report on each followed name that differs."""
    for name in sorted({one.name for one in all_followed()}):
        folders = old_folder(package_of(name)), new_folder(package_of(name))
        if digest(name, folders[0]) != digest(name, folders[1]):
            trees = [definition(name, folder) for folder in folders]
            texts = [ast.unparse(tree).splitlines() if tree else [] for tree in trees]
            users = [f"  {one.file} ({one.part})" for one in all_followed() if one.name == name]
            diff = list(unified_diff(*texts, lineterm=""))[2:] if trees[1] else ["It is gone."]
            yield "\n".join([f"=== {name}, followed by", *users, *diff])


def show(version: str) -> None:
    others = [one for one in TESTED if one != version]
    old = max([one for one in others if Version(one) < Version(version)] or others[:1], key=Version)
    reports = list(changes(lambda name: sources_of(old, name), lambda n: sources_of(version, n)))
    print(*reports, sep="\n\n")
    total = len({one.name for one in all_followed()})
    print(f"\n{len(reports)} of {total} followed definitions differ between {old} and {version}.")
    print(f"Once the files that follow them are up to date, run `VLLM={version} make digests`.")


def record(version: str) -> None:
    """Rewrites the other tested versions' files too, as the list of names may have changed."""
    names = sorted({one.name for one in all_followed()})
    for one in {*TESTED, version}:
        lines = [f"{name} {digest(name, sources_of(one, package_of(name)))}\n" for name in names]
        (DIGEST_FILES / f"{one}.txt").write_text("".join(lines))


if __name__ == "__main__":
    {"show": show, "record": record}[sys.argv[1]](sys.argv[2])
