"""The versions of vLLM: those that are tested, and one that is not."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tokenside.client import CallError
from tokenside.core.fast_paths import ALL_PATHS
from tokenside.providers.loading.flag_classes import CLASSED
from tokenside.providers.upstream.version import TESTED, at_least

from .support import folders
from .support.bodies import chat, look, picture, prose
from .support.folders import ROOT
from .support.next_vllm import VERSION, next_vllm
from .support.pair import SETUPS, on
from .support.processes import SIDECAR, Sidecar, run_forked, tokenside

# Some fail an import, and some only the first call.
RENAMED = {
    "_postprocess_messages": "history",
    "_build_parse_context": "reply",
    "_get_mm_prompt_updates": "image_layout",
    "_get_mm_identifier": "block_hashes",
    "_mm_executor": "skipping vLLM's thread pools",
}


def test_each_list_of_versions_is_the_same():
    assert sorted(path.parent.name for path in ROOT.glob("requirements/*/dev.txt")) == list(TESTED)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = [r for r in map(Requirement, project["dependencies"]) if r.name == "vllm"]
    for version in TESTED:
        assert version in allowed.specifier
        assert f"| {version} |" in (ROOT / "docs/versions.md").read_text()
        for lock in ROOT.glob(f"requirements/{version}/*.txt"):
            assert f"vllm=={version}" in lock.read_text().split()
    assert f"NEWEST_VLLM := {TESTED[-1]}\n" in (ROOT / "Makefile").read_text()
    assert f"ARG VLLM={TESTED[-1]}\n" in (ROOT / "Dockerfile").read_text()
    in_ci = re.search(r"for version in (.*);", (ROOT / ".ci/run").read_text())
    assert in_ci[1].split() == list(TESTED[:-1])


def test_every_flag_of_this_version_is_classed():
    flags = set(run_forked("-m", "tests.support.vllm_flags")[1].splitlines()[-1].split())
    assert "tensor_parallel_size" in flags
    assert flags - CLASSED == set()


@pytest.mark.families
@pytest.mark.parametrize(
    "env",
    [{"VLLM_SYSTEM_START_DATE": "2020-01-02"}, {"VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": "1"}],
    ids=["date", "instructions"],
)
@on("gpt-oss")
def test_variables_that_change_tokens_change_the_fingerprint(pair, env):
    body = chat({"role": "system", "content": "Be brief."}, "Hi")
    with Sidecar(pair.model, *SETUPS[pair.name][1], "--no-fast-paths", env=env) as sidecar:
        other, usual = sidecar.client.chat(body), pair.client.chat(body)
    assert other.token_ids != usual.token_ids
    assert other.fingerprint.template != usual.fingerprint.template


@on("smolvlm")
def test_a_tested_version_has_every_fast_path_and_no_warning(pair):
    assert pair.paths_on == ALL_PATHS
    assert "WARNING" not in pair.sidecar.log


@on("smolvlm")
def test_an_untested_version_loses_only_the_parts_whose_names_have_changed(pair, tmp_path):
    model, flags, _ = SETUPS[pair.name]
    with Sidecar(model, *flags, env=next_vllm(tmp_path, RENAMED), launcher=SIDECAR) as sidecar:
        assert f"WARNING vLLM {VERSION} is untested" in sidecar.log
        off = {p.name: p.reason for p in sidecar.client.model_info().fast_paths if not p.enabled}
        assert off.keys() == {"history", "reply", "image_layout", "block_hashes"}
        for name, part in RENAMED.items():
            assert name in off.get(part, "") or re.search(f"without {part}: .*{name}", sidecar.log)

        answer = {"role": "assistant", "content": "Read."}
        for body in (chat(prose()[:5000], answer, "Go on"), look(picture())):
            headers = {"x-request-id": "compare"}
            reply = sidecar.post("/v1/chat/completions/render", body, headers)
            assert reply == (200, pair.stock.post("/v1/chat/completions/render", body, headers)[1])
        assert sidecar.path_counts() == {"inline": 2, "template": 2, "tokenizer": 2}
        with pytest.raises(CallError, match=f"UNIMPLEMENTED.*vLLM {VERSION}") as caught:
            sidecar.client.chat(chat("Hi"), block_hashes={"block_size": 16})
        assert caught.value.reason == "UNSUPPORTED_VLLM"

        engine = f"127.0.0.1:{pair.stock.port}"
        status, out, _ = tokenside("verify", "--server", sidecar.address, "--vllm", engine)
        assert status == 1
        assert f"The sidecar runs vLLM {VERSION}, and the engine" in out
        assert "different" not in out


@pytest.mark.skipif(at_least(0, 35), reason="this version can generate")
@pytest.mark.parametrize("command", ["generate", "up"])
def test_generation_names_the_version_that_it_needs(command):
    listeners = ["--http", "127.0.0.1:0", *(["--grpc", "127.0.0.1:0"] * (command == "generate"))]
    status, _, err = tokenside(command, folders.SMOLLM, *listeners)
    assert status == 1
    assert "generation needs vLLM 0.35 or later" in err
