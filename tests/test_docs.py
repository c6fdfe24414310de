"""The docs' examples run, and their links and flags exist."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tokenside.providers.loading.environment import CPU_ENGINE, CPU_ENGINE_ENVIRONMENT

from .support.pages import blocks
from .support.processes import BIN, Sidecar, tokenside

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
pytestmark = pytest.mark.xdist_group("docs")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def sidecar():
    """The README's own command, on free ports."""
    _, command, *arguments = shlex.split(blocks("README.md", "sh")[2])
    assert command == "serve"
    with Sidecar(*arguments) as server:
        yield server


def run(sidecar, interpreter, text):
    text = text.replace("127.0.0.1:50051", sidecar.address).replace(".venv/bin", str(BIN))
    text = text.replace("127.0.0.1:8000", f"127.0.0.1:{sidecar.port}")
    env = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.check_output([interpreter, "-c", text], text=True, timeout=60, env=env)


def test_the_readmes_examples(sidecar):
    ids = sidecar.client.chat({"messages": [{"role": "user", "content": "Hello"}]}).token_ids[:]
    (program,) = blocks("README.md", "python")
    curl, render = blocks("README.md", "sh")[3].splitlines()
    assert run(sidecar, sys.executable, program) == f"{ids}\n"
    assert str(ids).replace(" ", "") in run(sidecar, "sh", curl)
    assert f"{len(ids)} tokens" in run(sidecar, "sh", render)


def test_the_readme_shows_what_diff_prints(sidecar):
    command, _, shown = blocks("README.md", "console")[0].removeprefix("$ ").partition("\n")
    assert run(sidecar, "sh", f"cd {ROOT}; {command}") == shown


def test_the_api_pages_example(sidecar):
    (program,) = blocks("docs/api.md", "python")
    assert "MODEL_NOT_FOUND" in run(sidecar, sys.executable, program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_settings_page_has_every_flag_of_the_sidecar():
    flags = set(re.findall(r"^  (--[\w-]+)", tokenside("serve", "--help")[1], re.M))
    assert "--workers" in flags
    assert flags <= set(re.findall(r"--[\w-]+", (ROOT / "docs/settings.md").read_text()))


def test_the_command_for_a_stock_engine_is_the_one_that_the_tests_run():
    words = shlex.split(blocks("docs/keep-your-engines.md", "sh")[0].replace("\\\n", ""))
    variables = dict(word.split("=") for word in words[: words.index(".venv/bin/vllm")])
    assert variables == {"TOKENSIDE_VLLM_PLATFORM": CPU_ENGINE, **CPU_ENGINE_ENVIRONMENT}


def test_the_demo():
    out = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py"], text=True, timeout=300
    )
    assert out.count("First token IDs: [1, ") == 2
    assert "image" in out
