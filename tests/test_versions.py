"""The versions of vLLM: those that are tested, and one that is not."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from requirements.upgrade import changes
from tokenside.client import CallError
from tokenside.core.fast_paths import ALL_PATHS, LAYOUT_PATHS
from tokenside.providers.loading.flag_classes import CLASSED
from tokenside.providers.upstream.followed.known_code import all_followed, known_digests
from tokenside.providers.upstream.followed.source_code import (
    ABSENT,
    digest,
    forget_files,
    installed_at,
    package_of,
)
from tokenside.providers.upstream.version import INSTALLED, TESTED, at_least

from .support import folders
from .support.bodies import chat, look, picture, prose
from .support.folders import ROOT
from .support.media_host import MediaHost
from .support.next_vllm import VERSION, next_vllm
from .support.processes import SIDECAR, Sidecar, run_forked, tokenside
from .support.setups import SETUPS, Repeat, on

# A name that the next vLLM spells differently, the path that it costs, and the reason's words.
RENAMED = {
    "_strip_claude_code_billing_header": ("history", "_billing_header (gone)"),
    "_validate_parallel_fields": ("reply", "protocol:MultiModalFeatures"),
    "_get_mm_prompt_updates": ("image_layout", "Processor._cached_apply_hf_processor"),
    "_get_mm_identifier": ("block_hashes", "InputProcessor._get_mm_identifier (gone)"),
}


def test_each_list_of_versions_is_the_same():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    assert (str(allowed["vllm"]), "0.3.6" in allowed["fastokens"]) == (">=0.30", True)
    for version in TESTED:
        assert f"| {version} |" in (ROOT / "docs/versions.md").read_text()
        for name in ("dev", "sidecar"):
            lock = ROOT / f"requirements/{version}/{name}.txt"
            assert f"vllm=={version}" in lock.read_text().split()
    assert f"NEWEST_VLLM := {TESTED[-1]}\n" in (ROOT / "Makefile").read_text()
    assert f"ARG VLLM={TESTED[-1]}\n" in (ROOT / "Dockerfile").read_text()
    in_ci = re.search(r"for version in (.*);", (ROOT / ".ci/run").read_text())
    assert in_ci[1].split() == list(TESTED[:-1])


@pytest.mark.skipif(INSTALLED.public not in TESTED, reason="it has no digests")
def test_the_digests_are_those_of_this_version():
    """If not, run `make digests`."""
    names = {one.name for one in all_followed()}
    assert all(digests.keys() == names for digests in known_digests().values())
    installed = {name: digest(name, installed_at(package_of(name))) for name in names}
    assert installed == known_digests()[INSTALLED.public]
    assert ABSENT not in known_digests()[TESTED[-1]].values()


def test_each_part_that_follows_code_is_gated_on_it():
    source = "".join(file.read_text() for file in ROOT.glob("providers/**/*.py"))
    gated = set(re.findall(r'require_known\(f?"(\w+)', source))
    parts = {one.part.partition("/")[0] for one in all_followed()}
    assert "require_known(LAYOUT_PATHS[modality])" in source
    assert parts - gated - set(LAYOUT_PATHS.values()) == {"stock", "generation"}


@pytest.mark.same_encoder
@pytest.mark.families
def test_an_upgrade_shows_changes_of_logic_and_who_follows_them(tmp_path):
    file = tmp_path / "vllm/renderers/hf.py"
    file.parent.mkdir(parents=True)
    original = (installed_at("vllm") / "vllm/renderers/hf.py").read_text()

    def reports(text):
        file.write_text(text)
        forget_files()
        made = changes(installed_at, lambda package: tmp_path)
        return [report for report in made if report.startswith("=== vllm.renderers.hf:")]

    start = "    chat_template = resolve_chat_template("
    head, _, tail = original.partition("def safe_apply_chat_template(")
    assert start in tail
    for inserted, count in (("# A remark.\n\n", 0), ('"""A text."""\n', 0), ("tools = None\n", 1)):
        changed = tail.replace(start, f"    {inserted}{start}")
        assert len(found := reports(f"{head}def safe_apply_chat_template({changed}")) == count
    assert "hf:safe_apply_chat_template, followed by\n" in found[0]
    assert "providers/upstream/encoders/jinja.py (template/jinja)" in found[0]
    assert "\n+    tools = None\n" in found[0]


def test_every_flag_of_this_version_is_classed():
    flags = set(run_forked("-m", "tests.support.vllm_flags")[1].splitlines()[-1].split())
    assert "tensor_parallel_size" in flags
    assert flags - CLASSED == set()


@pytest.mark.families
@pytest.mark.same_encoder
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
    assert pair.paths_on == ALL_PATHS - {"video_layout", "audio_layout"}  # It takes neither.
    assert "WARNING" not in pair.sidecar.log


@on(Repeat("smolvlm"))
def test_an_untested_version_loses_only_the_parts_whose_names_have_changed(pair, tmp_path):
    model, flags, _ = SETUPS[pair.name]
    env = next_vllm(tmp_path, [*RENAMED, "_mm_executor"])
    engine = f"127.0.0.1:{pair.stock.port}"
    with Sidecar(model, *flags, "--lora-from", engine, env=env, launcher=SIDECAR) as sidecar:
        assert f"WARNING vLLM {VERSION} is untested" in sidecar.log
        off = {p.name: p.reason for p in sidecar.client.model_info().fast_paths if not p.enabled}
        not_taken = {"video_layout", "audio_layout"}  # The model takes no clips or sounds.
        assert off.keys() - not_taken == {"history", "reply", "image_layout", "block_hashes"}
        for path, words in RENAMED.values():
            assert words in off[path]
        assert re.search("without skipping vLLM's thread pools: .*_mm_executor", sidecar.log)

        answer = {"role": "assistant", "content": "Read."}
        for body in (chat(prose()[:5000], answer, "Go on"), look(picture())):
            headers = {"x-request-id": "compare"}
            reply = sidecar.post("/v1/chat/completions/render", body, headers)
            assert reply == (200, pair.stock.post("/v1/chat/completions/render", body, headers)[1])
        assert sidecar.path_counts() == {"inline": 2, "template": 2, "tokenizer": 2}
        with pytest.raises(CallError, match=f"UNIMPLEMENTED.*vLLM {VERSION}") as caught:
            sidecar.client.chat(chat("Hi"), block_hashes={"block_size": 16})
        assert caught.value.reason == "UNSUPPORTED_VLLM"

        assert sidecar.metrics()["tokenside_engine_differs", f"http://{engine}", "version"] == 1
        assert f"it runs vLLM {INSTALLED}, and the sidecar {VERSION}" in sidecar.log
        status, out, _ = tokenside("verify", "--server", sidecar.address, "--vllm", engine)
        assert status == 1
        assert f"The sidecar runs vLLM {VERSION}, and the engine" in out
        assert "different" not in out


@pytest.mark.families
@pytest.mark.same_encoder
def test_urls_are_refused_on_a_vllm_that_would_download_past_the_guard(tmp_path):
    env = next_vllm(tmp_path, ["async_get_bytes"])
    allowed = ("--allow-private-media-hosts", "127.0.0.1")
    with (
        MediaHost() as host,
        Sidecar(folders.SMOLVLM, *allowed, env=env, launcher=SIDECAR) as sidecar,
    ):
        assert sidecar.client.chat(look(picture())).features
        with pytest.raises(CallError, match="Media by URL cannot be had"):
            sidecar.client.chat(look(host.url(picture())))
    assert host.hits == []


@pytest.mark.skipif(at_least(0, 35), reason="this version can generate")
@pytest.mark.parametrize("command", ["generate", "up"])
def test_generation_names_the_version_that_it_needs(command):
    listeners = ["--http", "127.0.0.1:0", *(["--grpc", "127.0.0.1:0"] * (command == "generate"))]
    status, _, err = tokenside(command, folders.SMOLLM, *listeners)
    assert status == 1
    assert "generation needs vLLM 0.35 or later" in err
