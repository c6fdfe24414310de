"""The installed vLLM as a later release might be: another number, and some names changed."""

import re
import shutil
from importlib.metadata import distribution
from pathlib import Path

from tokenside.providers.upstream.version import INSTALLED

from .vocabularies import package_file

VERSION = f"{INSTALLED.major}.{INSTALLED.minor}.99"


def next_vllm(folder, renamed):
    """Lays it out in `folder`, as links but for the files that change. Gives its environment."""
    names = re.compile(rf"\b({'|'.join(renamed)})\b")
    original, found = package_file("vllm", ""), set()

    def link_or_rewrite(source, target):
        text = Path(source).read_text() if source.endswith(".py") else ""
        if source == str(original / "_version.py"):
            changed = text.replace(str(INSTALLED), VERSION)
        else:
            found.update(names.findall(text))
            changed = names.sub(r"\1_renamed", text)
        if changed == text:
            Path(target).symlink_to(source)
        else:
            Path(target).write_text(changed)

    shutil.copytree(original, folder / "vllm", copy_function=link_or_rewrite)
    assert found == set(renamed)
    metadata, installed = folder / f"vllm-{VERSION}.dist-info", distribution("vllm")
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERSION}\n")
    (metadata / "entry_points.txt").write_text(installed.read_text("entry_points.txt"))
    return {"PYTHONPATH": str(folder)}
