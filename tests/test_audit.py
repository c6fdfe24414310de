"""`--audit-every`, on one sidecar with two workers. Each planted fault costs it fast paths for
good, so these tests run in the order in which they stand."""

import pytest

from tokenside.client import CallError

from .support import folders
from .support.bodies import chat, damaged_file, look, picture
from .support.media_host import MediaHost
from .support.planted_faults import Faults
from .support.processes import Sidecar, wait_for
from .support.setups import LOOPBACK

RESULTS = ("same", "different", "unknown")
# The first request goes to the first worker, and a conversation stays with its worker.
ON_THE_FIRST_WORKER = chat("Stay", user="x" * 2000)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def sidecar(faults):
    flags = ("--audit-every", "1", "--workers", "2", "--trust-request-chat-template", *LOOPBACK)
    flags += ("--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-model-len", "500")
    with Sidecar(folders.SMOLVLM, *flags, *faults.flags, env=faults.env) as sidecar:
        audit_of(sidecar, ON_THE_FIRST_WORKER)
        yield sidecar


def audited(sidecar, call):
    """The call's reply or error, and the result of its audit."""

    def counts():
        metrics = sidecar.metrics()
        return {result: metrics["tokenside_audits_total", result] for result in RESULTS}

    before = counts()
    try:
        reply = call()
    except CallError as error:
        reply = error
    (result,) = wait_for(lambda: [name for name, n in counts().items() if n > before[name]])
    return reply, result


def audit_of(sidecar, body, **options):
    return audited(sidecar, lambda: sidecar.client.chat(body, **options))[1]


def paths_off(sidecar):
    off = {path.name for path in sidecar.client.model_info().fast_paths if not path.enabled}
    return off - {"video_layout", "audio_layout"}  # The model takes neither.


def test_an_image_at_the_moment_of_readiness_loads_nothing(sidecar):
    def loaded():
        return [
            (w.io_counters().read_chars, {m.path for m in w.memory_maps()})
            for w in sidecar.workers()
        ]

    before = loaded()
    for kind, mode in (("jpeg", "RGB"), ("png", "RGBA"), ("webp", "RGB")):
        assert audit_of(sidecar, look(picture(mode=mode, kind=kind))) == "same"
    for (read, files), (read_since, files_since) in zip(before, loaded(), strict=True):
        assert files_since == files
        assert read_since - read < 50_000  # The requests themselves, and no module or model file.


def test_right_answers_of_every_kind_are_the_same(sidecar):
    client, body = sidecar.client, look(picture(), picture((90, 30)))
    name = client.model_info().served_names[0]
    extras = {"return_generation": True, "return_text": True, "block_hashes": {"block_size": 16}}
    for call in (
        *(lambda p=payload: client.chat(body, media_payload=p, **extras) for payload in range(5)),
        lambda: sidecar.post("/v1/chat/completions/render", body | {"mm_payload": "tensors"}),
        lambda: sidecar.post("/v1/completions/render", {"prompt": ["One", "Two"]}),
        lambda: client.completion({"prompt": ["One", "Two"]}, **extras),
        lambda: client.messages(chat("Hi", model=name, max_tokens=5), **extras),
        lambda: client.responses({"model": name, "input": "Hi"}, **extras),
        *[lambda: client.batch([chat("One"), body, chat("Hi", model="other")])] * 3,
        lambda: client.tokenize("Hello"),
    ):
        reply, result = audited(sidecar, call)
        assert (isinstance(reply, CallError), result) == (False, "same")


def test_right_refusals_are_the_same(sidecar):
    for body in (chat("Hi", temperature=-1), chat("word " * 600), look(b"no image"), b"{"):
        reply, result = audited(sidecar, lambda body=body: sidecar.client.chat(body))
        assert (reply.code.name, result) == ("INVALID_ARGUMENT", "same")


def test_an_audit_sees_the_file_that_was_downloaded_for_the_answer(sidecar):
    with MediaHost() as host:
        assert audit_of(sidecar, look(host.url(picture(seed=7)))) == "same"
        assert len(host.hits) == 1


def test_what_cannot_be_told_is_not_counted_as_the_same(sidecar):
    assert audit_of(sidecar, look(damaged_file())) == "unknown"
    assert audit_of(sidecar, chat("Hi", chat_template="{{ strftime_now('%f') }}")) == "unknown"
    assert audit_of(sidecar, look(*[picture((8000, 7000), "1", "png")] * 2)) == "unknown"
    with MediaHost() as host:
        assert audit_of(sidecar, look(host.url(b"", status=503))) == "unknown"
    assert not paths_off(sidecar)


def test_a_wrong_refusal_switches_off_its_path(sidecar, faults):
    with faults.on("wrong refusal"):
        reply, result = audited(sidecar, lambda: sidecar.client.chat(look(picture())))
        assert (reply.message, result) == ("The images are too large.", "different")
        assert paths_off(sidecar) == {"image_layout"}
        assert sidecar.client.chat(look(picture())).features


def test_a_fault_of_the_first_worker_alone_switches_off_its_path(sidecar, faults):
    """The first worker takes no heavy work. Only it can show which path is at fault here."""
    first = min(sidecar.workers(), key=lambda worker: (worker.create_time(), worker.pid))
    with faults.on("wrong tokens", first.pid):
        body = ON_THE_FIRST_WORKER
        reply, result = audited(sidecar, lambda: sidecar.client.chat(body, return_text=True))
        assert ("wrong" in reply.text, result) == (True, "different")
        assert paths_off(sidecar) == {"image_layout", "tokenizer"}
        assert "wrong" not in sidecar.client.chat(body, return_text=True).text
    assert sidecar.metrics()["tokenside_fast_path_enabled", "tokenizer"] == 0
    assert "ERROR   Fast path tokenizer gave a wrong answer" in sidecar.log


def test_a_wrong_answer_that_does_not_come_again_switches_off_every_path(sidecar, faults):
    result = "unknown"
    while result == "unknown":  # As it is if the minute turns meanwhile.
        with faults.on("wrong text once"):
            reply, result = audited(
                sidecar, lambda: sidecar.client.chat(chat("Hi"), return_text=True)
            )
        assert "wrong" in reply.text
    assert result == "different"
    assert [path.name for path in sidecar.client.model_info().fast_paths if path.enabled] == []
    assert "tokenizer" in paths_off(sidecar)
