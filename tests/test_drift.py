"""`tokenside verify` and `--audit-every`."""

import json

import pytest

from .support import folders
from .support.bodies import chat, damaged_file, look, picture
from .support.pair import on
from .support.processes import Sidecar, free_port, tokenside, wait_for
from .support.stock import Stock

# A fault of the kind that the start-up check cannot see: fastokens goes wrong on one rare word.
FAULT = """
import fastokens

real = fastokens.Tokenizer

class Faulty:
    @classmethod
    def from_json_str(cls, text):
        faulty = cls()
        faulty.real = real.from_json_str(text)
        return faulty

    def __getattr__(self, name):
        return getattr(self.real, name)

    def encode_batch_flat(self, texts, *options):
        return self.real.encode_batch_flat([texts[0].replace("xyzzy", "wrong")], *options)

fastokens.Tokenizer = Faulty
"""


def verify(sidecar, stock, *bodies):
    file = ["-"] if bodies else []
    servers = ["--server", sidecar.address, "--vllm", f"http://127.0.0.1:{stock.port}/v1"]
    return tokenside("verify", *file, *servers, stdin=json.dumps(bodies).encode())


@on("qwen2.5-vl", "mistral")
def test_verify_passes_on_equal_settings(pair):
    summary = "8 same" if pair.name == "qwen2.5-vl" else "6 same, 1 refused by both"
    status, out, _ = verify(pair.sidecar, pair.stock)
    assert (status, out) == (0, summary + "\n")


@on("qwen2.5-vl")
def test_verify_does_not_pass_on_nothing(pair):
    status, out, err = verify(pair.sidecar, pair.stock, chat("Hi", model="other"))
    assert (status, out) == (1, "1 refused by both\n")
    assert "nothing is verified" in err
    _, _, err = tokenside(
        "verify", "--server", pair.sidecar.address, "--vllm", f"127.0.0.1:{free_port()}"
    )
    assert "no answer from vLLM" in err


@on("qwen2.5-vl")
def test_verify_names_the_setting_at_fault(pair):
    flags = ["--mm-processor-kwargs", '{"max_pixels": 50176}', "--served-model-name", "engine"]
    flags += ["--chat-template-content-format", "string"]
    with Stock(pair.model + "/", *flags) as other:
        parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
        bodies = [chat("Hi"), chat(parts), look(picture((900, 900))), chat("Hi", model="engine")]
        bodies.append(chat([look(picture())["messages"][0]["content"][0]]))
        status, out, _ = verify(pair.sidecar, other, *bodies)
    _, format_, processor, name, hashes, summary = ("\n\n" + out).split("\n\n")
    assert (status, summary) == (1, "1 same, 4 different\n")
    assert "One⟦11613 Two⟧<|im_end|>" in format_
    assert "--chat-template-content-format" in format_
    assert "--mm-processor-kwargs" in processor
    assert "only the sidecar refuses it" in name
    assert f"--hash-model {pair.model}/" in hashes


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "fault.py"
    plugin.write_text(FAULT)
    flags = ("--audit-every", "1", "--workers", "2", "--tool-parser-plugin", plugin)
    with Sidecar(folders.SMOLVLM, *flags) as sidecar:
        yield sidecar


def audit(sidecar, body, result):
    before = sidecar.metrics()["tokenside_audits_total", result]
    prompt = sidecar.client.chat(body, return_text=True)
    wait_for(lambda: sidecar.metrics()["tokenside_audits_total", result] > before)
    return prompt.text


def test_an_image_at_the_moment_of_readiness_loads_nothing(audited):
    def loaded():
        return [
            (w.io_counters().read_chars, {m.path for m in w.memory_maps()})
            for w in audited.workers()
        ]

    before = loaded()
    for kind, mode in (("jpeg", "RGB"), ("png", "RGBA"), ("webp", "RGB")):
        audit(audited, look(picture(mode=mode, kind=kind)), "same")
    for (read, files), (read_since, files_since) in zip(before, loaded(), strict=True):
        assert files_since == files
        assert read_since - read < 50_000  # The requests themselves, and no module or model file.


def test_an_audit_switches_off_the_path_that_differs(audited):
    audit(audited, chat("Hello"), "same")
    audit(audited, look(damaged_file()), "same")  # The one difference that is allowed.
    assert "wrong" in audit(audited, chat("Say xyzzy"), "different")
    assert [path.name for path in audited.client.model_info().fast_paths if not path.enabled] == [
        "tokenizer"
    ]
    assert audited.metrics()["tokenside_fast_path_enabled", "tokenizer"] == 0
    assert "ERROR   Fast path tokenizer gave a wrong answer" in audited.log
    for number in range(6):  # On either worker.
        assert "xyzzy" in audit(audited, chat(f"{number}: say xyzzy"), "same")
