"""`--models` and `--config`: changes under load, and files that are wrong."""

import itertools
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import psutil
import pytest
import yaml

from tokenside.cli.servers.config_access import held_to
from tokenside.client import CallError
from tokenside.core.model_files import ModelFile, read_folder
from tokenside.core.settings import ServerSettings

from .support import folders
from .support.bodies import chat, prose, tool
from .support.engines import together
from .support.media_host import MediaHost
from .support.model_files import ConfigMap
from .support.pair import ROUTES
from .support.processes import Sidecar, failed_start, http_call, tokenside, wait_for
from .support.stock import Stock

TEMPLATE = "{% for message in messages %}{{ message.content }}!{% endfor %}"


def named(name, **flags):
    return {"model": folders.SMOLLM, "served-model-name": name} | flags


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    config = ConfigMap(tmp_path_factory.mktemp("models"), steady=named("steady"))
    stock = Stock(folders.SMOLLM, "--served-model-name", "steady", "--trust-request-chat-template")
    with together(Sidecar(config.flag, "--workers", "2"), stock) as (sidecar, _):
        yield sidecar, config, stock


def tokens(server, body):
    status, reply = server.post(ROUTES["chat"], body)
    assert status == 200, reply
    return reply["token_ids"]


def names(sidecar):
    return [card["id"] for card in json.loads(http_call(sidecar.port, "/v1/models")[1])["data"]]


@contextmanager
def load_on(sidecar, model):
    """Gives a list for each of two callers, which ends with all the answers that it got."""
    body, done = chat(prose()[:3000], model=model), threading.Event()

    def call(send, answers):
        while not done.wait(0.03):
            answers.append(send())

    senders = (lambda: tokens(sidecar, body), lambda: sidecar.client.chat(body).token_ids[:])
    answers = [[], []]
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(call, *both) for both in zip(senders, answers, strict=True)]
        try:
            yield answers
            counts = list(map(len, answers))
            wait_for(lambda: all(len(a) > n + 1 for a, n in zip(answers, counts, strict=True)))
        finally:
            done.set()
            for one in calls:
                one.result()


def changes(answers):
    return [answer for answer, _ in itertools.groupby(answers)]


def test_files_are_added_changed_and_removed_with_no_request_lost(served, tmp_path):
    sidecar, config, stock = served
    (template := tmp_path / "template.jinja").write_text(TEMPLATE + "?")
    file, padding = (
        f"{yaml.safe_dump(named('second'))}chat_template: {template}\n",
        random.Random(0).randbytes(300_000).hex(),
    )
    old = tokens(stock, chat(prose()[:3000], chat_template=TEMPLATE + "?"))
    new = tokens(stock, chat(prose()[:3000], chat_template=TEMPLATE))
    with load_on(sidecar, "steady") as steady:
        config.apply(sidecar, second=file)
        assert names(sidecar) == ["second", "steady"]
        with load_on(sidecar, "second") as second:
            template.write_text(TEMPLATE)
            config.apply(sidecar, second=f"{file}# {padding}")
        config.apply(sidecar, second=None)
        with pytest.raises(CallError, match="NOT_FOUND"):
            sidecar.client.chat(chat("Hi", model="second"))
        with pytest.raises(CallError, match="NOT_FOUND"):
            sidecar.client.chat(chat("Hi", model="second"), lora={"name": "a", "path": "/a"})
    assert list(map(changes, steady)) == [[tokens(stock, chat(prose()[:3000]))]] * 2
    assert list(map(changes, second)) == [[old, new]] * 2
    assert names(sidecar) == ["steady"]
    wait_for(lambda: len(sidecar.workers()) == 2)
    assert not any(key[0] == "tokenside_worker_restarts_total" for key in sidecar.metrics())


def test_a_bad_file_is_logged_and_counted_and_what_was_serving_goes_on(served):
    sidecar, config, stock = served
    bad = {
        "steady": named("steady", **{"max-model-lem": 100}),
        "clash": named("steady"),
        "cut": "model: [",
        "gone": {"model": "/no/such/folder"},
        "locked": named("locked", api_key="k"),
    }
    with load_on(sidecar, "steady") as answers:
        config.apply(sidecar, "failed", **bad)
    assert list(map(changes, answers)) == [[tokens(stock, chat(prose()[:3000]))]] * 2
    assert sidecar.metrics()["tokenside_bad_model_files"] == 5
    for words in (
        "Did you mean --max-model-len?",
        "steady.yaml has the name steady too",
        "cut.yaml is not valid YAML",
        "locked.yaml has api-key",
        "the folder /no/such/folder does not exist",
    ):
        assert words in sidecar.log
    config.apply(sidecar, **dict.fromkeys(bad) | {"steady": named("steady")})
    assert sidecar.metrics()["tokenside_bad_model_files"] == 0


@pytest.mark.families
def test_with_no_model_left_it_is_not_ready(served):
    sidecar, config, _ = served
    config.apply(sidecar, steady=None)
    wait_for(lambda: sidecar.health() == 503)
    assert http_call(sidecar.port, "/live")[0] == 200
    for call in (sidecar.client.model_info, lambda: sidecar.client.chat(chat("Hi", model="a"))):
        with pytest.raises(CallError, match=r"UNAVAILABLE.*has no model"):
            call()
    config.apply(sidecar, steady=named("steady"))
    wait_for(lambda: sidecar.health() == 200)
    assert tokens(sidecar, chat("Hi"))


@pytest.mark.families
def test_a_name_stays_with_the_file_that_had_it(served):
    sidecar, config, _ = served
    config.apply(sidecar, early=named("early"))
    config.apply(
        sidecar, "failed", early=named("steady"), steady=named("steady", max_model_len=999)
    )
    assert names(sidecar) == ["early", "steady"]
    assert sidecar.client.model_info("steady").max_model_len == 999
    config.apply(sidecar, early=None, steady=named("steady"))


@pytest.mark.families
def test_a_change_whose_workers_die_is_undone(served):
    sidecar, config, _ = served
    wait_for(lambda: len(sidecar.workers()) == 2)
    old, key = sidecar.workers(), ("tokenside_reloads_total", "failed")
    failures = sidecar.metrics()[key]

    def kill_new_workers():
        for worker in set(sidecar.workers()) - set(old):
            with suppress(psutil.NoSuchProcess):
                if worker.nice() == old[0].nice():  # The trial of a file runs at the parent's.
                    worker.kill()
        return sidecar.metrics()[key] > failures

    with load_on(sidecar, "steady"):
        config.update(second=named("second"))
        wait_for(kill_new_workers, 120)
    assert "new workers keep dying" in sidecar.log
    assert names(sidecar) == ["steady"]
    replaced = sidecar.log.count("Replacing a worker")
    for worker in old:
        worker.kill()
    wait_for(lambda: sidecar.log.count("Replacing a worker") >= replaced + 2)
    assert tokens(sidecar, chat("Hi"))  # With two models, it would have to name one.
    config.apply(sidecar, second=None)


@pytest.mark.families
def test_two_gpt_oss_models_keep_their_own_parsers(tmp_path):
    model, flags = folders.model("gpt-oss"), ("--enable-auto-tool-choice", "--tool-call-parser")
    with_tools = {"enable-auto-tool-choice": True, "tool-call-parser": "openai"}
    config = ConfigMap(tmp_path, a=named("a", model=model, **with_tools), b=named("b", model=model))
    stock = Stock(model, "--served-model-name", "a", *flags, "openai")
    body = chat("Hi", model="a", tools=[tool()], tool_choice="required")
    with together(Sidecar(config.flag), stock) as servers:
        ours, expected = (one.post(ROUTES["chat"], body)[1]["sampling_params"] for one in servers)
    assert ours == expected
    assert expected["structured_outputs"]


def test_memory_is_reported_for_all_processes(served):
    sidecar = served[0]

    def is_reported():
        measured = sum(process.memory_full_info().pss for process in sidecar.processes())
        return sidecar.metrics()["tokenside_memory_bytes"] == pytest.approx(measured, rel=0.05)

    wait_for(is_reported)
    own = psutil.Process(sidecar.popen.pid).memory_info().rss
    assert sidecar.metrics()["tokenside_memory_bytes"] > 3 * own


@pytest.mark.families
def test_one_file_in_place_of_a_model_that_has_no_chat_template(tmp_path):
    no_template = shutil.ignore_patterns("chat_template.*")
    model = str(shutil.copytree(folders.model("qwen2.5"), tmp_path / "base", ignore=no_template))
    (tmp_path / "engine.yaml").write_text(f"model: {model}\nport: 1\nmax-model-len: 99\napi-key: 7")
    with Sidecar(f"--config={tmp_path}/engine.yaml", "--served-model-name", "given") as sidecar:
        with pytest.raises(CallError, match="UNAUTHENTICATED"):
            sidecar.client.model_info()
        info = sidecar.client.with_metadata({"authorization": "Bearer 7"}).model_info()
        assert (info.model, info.served_names, info.max_model_len) == (model, ["given"], 99)
        assert "given has no chat template" in sidecar.log


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "holds no .yaml file"),
        ({"a": "model: ["}, "a.yaml is not valid YAML"),
        ({"a": "- model"}, "a.yaml must hold vLLM's flags as keys"),
        ({"a": {"port": 1}}, "a.yaml has no model:"),
        ({"a": {"model": "/no/such/folder"}}, "the folder /no/such/folder does not exist"),
        ({"a": named("a", api_key="k")}, "a.yaml has api-key, which the sidecar would not enforce"),
        ({"a": named("a", ssl_certfile="/a.pem")}, "Give the sidecar --ssl-certfile"),
        ({"a": named("a", ssl_cert_reqs=2)}, "Give the sidecar --ssl-ca-certs"),
        ({"a": named("same"), "b": named("same")}, "a.yaml has the name same too"),
    ],
    ids=range(9),
)
def test_a_bad_file_stops_a_start(tmp_path, files, words):
    err = failed_start(ConfigMap(tmp_path, **files).flag)
    assert words in err
    assert "Traceback" not in err
    assert ("Importing vLLM" in err) == (len(files) == 2)


@pytest.mark.parametrize(
    ("text", "is_enforced"),
    [
        ("api-key: [a, b, c]", True),
        ("api-key: b", False),
        ("ssl-ca-certs: /ours.pem", True),
        ("ssl-cert-reqs: 2", True),
        ("ssl-ca-certs: /theirs.pem", False),
    ],
)
def test_a_file_is_served_only_if_the_sidecar_lets_in_no_more_than_it_would(text, is_enforced):
    server = ServerSettings(api_key=("a", "b"), ssl_certfile="/a.pem", ssl_ca_certs="/ours.pem")
    assert (not held_to(server, ModelFile("a.yaml", text.encode())).fault) == is_enforced


@pytest.mark.parametrize("command", ["serve", "generate", "up"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("api-key:", "--api-key is empty"),
        ("ssl_cert_reqs: 2\nssl-ca-certs: false", "needs --ssl-ca-certs"),
    ],
)
def test_a_files_access_keys_are_held_to_the_rules_of_the_flags(tmp_path, command, line, words):
    (tmp_path / "a.yaml").write_text(f"model: {folders.SMOLLM}\n{line}")
    status, _, err = tokenside(command, "--config", tmp_path / "a.yaml")
    assert (status, words in err) == (1, True)


@pytest.mark.parametrize("command", ["serve", "generate"])
@pytest.mark.parametrize("folder", ["/no/such/folder", "./none", "models/org/name"])
def test_a_missing_folder_is_found_before_vllm_is_imported(command, folder):
    status, _, err = tokenside(command, folder)
    assert status == 1
    assert err == f"tokenside: the folder {folder} does not exist. Is its volume mounted?\n"


def test_a_mistyped_flag_of_our_own_gets_a_suggestion():
    assert failed_start(folders.SMOLLM, "--wokers", "2").endswith("Did you mean --workers?\n")


def test_the_model_may_follow_a_flag_but_not_another_model(tmp_path):
    assert "unrecognized arguments: b" in failed_start("a", "--max-model-len", "9", "b")
    assert "while loading the configuration" in failed_start("--max-model-len", "9", tmp_path)


class GatedHub(BaseHTTPRequestHandler):
    """The hub lists a gated model's files, and gives none of them."""

    def do_GET(self):
        listed = [{"type": "file", "path": "config.json", "size": 1, "oid": "0"}]
        is_list = "/tree/" in self.path
        body = json.dumps(listed).encode() if is_list else b""
        self.send_response(200 if is_list else 401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


@pytest.mark.families
def test_a_failed_start_names_the_step_and_the_model_and_for_a_gated_one_the_token(tmp_path):
    with MediaHost() as hub:
        hub.RequestHandlerClass = GatedHub
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        status, _, err = tokenside(
            "render", "--model", "org/gated", stdin=b'{"input": "Hi"}', env=env
        )
    assert status == 1
    assert "could not start on org/gated, while " in err
    assert len(err[err.index("tokenside:") :].splitlines()) <= 3
    assert "The model is gated. Set HF_TOKEN" in err.splitlines()[-1]


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "a.yml").write_bytes("model: org/é\r\n".encode("utf-8-sig"))
    (tmp_path / "b.yaml").write_bytes("model: org/é\r\n".encode("utf-16"))
    for name in (".a.yaml.swp", "._a.yaml", "a.yaml~", "README.md"):
        (tmp_path / name).write_text("[")
    (tmp_path / "old.yaml").mkdir()
    assert [file.model(()) for file in read_folder(str(tmp_path))] == ["org/é"] * 2
