"""The manifests and the image's lock. `make manifests` checks the manifests' schemas."""

import re
import signal
import stat
import tomllib
from contextlib import closing, suppress

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tokenside.client import RenderClient
from tokenside.core.model_files import read_folder
from tokenside.core.settings import ServerSettings
from tokenside.providers.upstream.version import TESTED

from .support.bodies import chat
from .support.folders import ROOT, SMOLLM
from .support.forking import SIDECARS
from .support.processes import Process, free_port, http_call, tokenside, wait_for

VLLM_FLAGS = {"--enable-auto-tool-choice", "--tool-call-parser"}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def load(path):
    return yaml.safe_load((ROOT / "deploy" / path).read_text())


TEMPLATES = {
    path.partition("/")[0]: load(path)["spec"]["template"]
    for path in (
        "engine/deployment.yaml",
        "envoy/deployment.yaml",
        "generation/deployment.yaml",
        "llm-d/sidecar.yaml",
        "render/deployment.yaml",
        "sidecar/deployment.yaml",
    )
}
PODS = {name: template["spec"] for name, template in TEMPLATES.items()}
CONTAINERS = {
    f"{name}/{container['name']}": container
    for name, pod in PODS.items()
    for container in pod.get("initContainers", []) + pod["containers"]
    if container.get("image", "").startswith("tokenside")
}
each_container = pytest.mark.parametrize("name", CONTAINERS)


def flags(container):
    return dict(arg.partition("=")[::2] for arg in container["args"] if arg.startswith("--"))


class Launched(Process):
    """A container's own arguments, with a small model, on loopback and in a folder of ours."""

    def __init__(self, container, folder):
        self._container = container
        self.ports = {port["containerPort"]: free_port() for port in container["ports"]}
        command, _, *args = container["args"]
        args = [self._localized(arg, folder) for arg in args]
        super().__init__([command, SMOLLM, *args], None, forked_by=SIDECARS)

    def _localized(self, arg, folder):
        arg = re.sub(r"0\.0\.0\.0:(\d+)", lambda m: f"127.0.0.1:{self.ports[int(m[1])]}", arg)
        return arg.replace("/run/tokenside", str(folder))

    def probe(self, kind):
        target = self._container[kind]["httpGet"]
        with suppress(OSError):
            return http_call(self.ports[target["port"]], target["path"])[0]

    def probes(self):
        return [self.probe(kind) for kind in PROBES]

    def health(self):
        return self.probe("startupProbe")


def test_the_native_sidecar_passes_its_probes_and_serves_on_its_socket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    address = flags(CONTAINERS["sidecar/gateway"])["--render"]
    sidecar = Launched(CONTAINERS["sidecar/render"], folder)
    with sidecar, closing(RenderClient(address.replace("/run/tokenside", str(folder)))) as client:
        assert sidecar.probes() == [200, 200, 200]
        assert client.chat(chat("Hello"), return_text=True).text.endswith("assistant\n")
        (socket,) = folder.iterdir()
        assert socket.stat().st_mode & stat.S_IWGRP, "a gateway gets in through the pod's fsGroup"
        sidecar.popen.send_signal(signal.SIGTERM)
        assert sidecar.popen.wait(30) == 0
        assert not socket.exists()


@pytest.mark.families
def test_the_shared_renderer_is_alive_while_it_starts_and_serves_while_it_drains(tmp_path):
    renderer = Launched(CONTAINERS["render/render"], tmp_path)
    service = load("render/service.yaml")["spec"]["ports"]
    ports = {port["name"]: renderer.ports[port["port"]] for port in service}
    try:
        wait_for(lambda: renderer.probe("livenessProbe"))
        assert renderer.probes() == [503, 503, 200]
        renderer.wait_ready()
        assert renderer.probes() == [200, 200, 200]

        renderer.popen.send_signal(signal.SIGTERM)
        wait_for(lambda: renderer.probe("readinessProbe") == 503)
        assert renderer.probe("livenessProbe") == 200
        with closing(RenderClient(f"127.0.0.1:{ports['grpc']}")) as client:
            assert client.chat(chat("Hello")).token_ids
        assert http_call(ports["http"], "/v1/chat/completions/render", chat("Hello"))[0] == 200
        assert renderer.popen.wait(PODS["render"]["terminationGracePeriodSeconds"]) == 0
    finally:
        renderer.stop()


@each_container
def test_the_command_has_the_flags(name):
    code, usage, error = tokenside(CONTAINERS[name]["args"][0], "--help")
    assert code == 0, error
    vllms = {*VLLM_FLAGS, "--served-model-name"}
    assert set(flags(CONTAINERS[name])) - vllms <= set(re.findall(r"--[\w-]+", usage))


@each_container
def test_the_kubelet_can_reach_the_probes(name):
    container = CONTAINERS[name]
    (port,) = {container[kind]["httpGet"]["port"] for kind in PROBES if kind in container}
    assert flags(container)["--admin"] == f"0.0.0.0:{port}"
    assert container["readinessProbe"]["httpGet"]["path"] == "/health"
    assert container["livenessProbe"]["httpGet"]["path"] == "/live"


@each_container
def test_a_drain_fits_the_grace_period(name):
    given = flags(CONTAINERS[name])
    delay = float(given.get("--drain-delay", 0))
    timeout = float(given.get("--drain-timeout", ServerSettings().drain_timeout))
    assert delay + timeout < PODS[name.partition("/")[0]].get("terminationGracePeriodSeconds", 30)


@each_container
def test_the_container_is_restricted(name):
    assert CONTAINERS[name]["securityContext"] == {
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


@each_container
def test_the_pod_monitor_finds_its_metrics(name):
    monitor, container = load("monitoring/pod-monitor.yaml")["spec"], CONTAINERS[name]
    labels = TEMPLATES[name.partition("/")[0]]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    scraped = {endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]}
    (port,) = (port["containerPort"] for port in container["ports"] if port["name"] in scraped)
    assert flags(container)["--admin"] == f"0.0.0.0:{port}"


def test_llm_ds_router_is_told_where_the_sidecar_is_and_what_it_serves():
    router, container = load("llm-d/values.yaml")["router"]["epp"], CONTAINERS["llm-d/render"]
    config = yaml.safe_load(router["pluginsCustomConfig"][router["pluginsConfigFile"]])
    plugins = {one["type"]: one.get("parameters") for one in config["plugins"]}
    name, url = flags(container)["--served-model-name"], f"http://{flags(container)['--http']}"
    assert plugins["token-producer"] == {"modelName": name, "vllm": {"url": url}}
    (source,) = config["dataLayer"]["sources"]  # Without it, the router subscribes to no engine.
    assert source["pluginRef"] == "endpoint-notification-source" in plugins
    assert source["extractors"] == [{"pluginRef": "precise-prefix-cache-producer"}]


@pytest.mark.parametrize("folder", ["engine", "envoy", "generation", "render", "sidecar"])
def test_only_the_probes_are_open_to_the_whole_cluster(folder):
    assert "network-policy.yaml" in load(f"{folder}/kustomization.yaml")["resources"]
    policy, labels = load(f"{folder}/network-policy.yaml")["spec"], TEMPLATES[folder]["metadata"]
    assert policy["podSelector"]["matchLabels"].items() <= labels["labels"].items()
    (for_all,) = (rule["ports"] for rule in policy["ingress"] if "from" not in rule)
    admin = {flags(one)["--admin"] for name, one in CONTAINERS.items() if name.startswith(folder)}
    assert {f"0.0.0.0:{one['port']}" for one in for_all} == admin


def test_the_gateway_drains_for_as_long_as_the_generation_service():
    gateway, generation = (
        flags(container)
        for command in ("gateway", "generate")
        for container in CONTAINERS.values()
        if container["args"][0] == command
    )
    assert float(gateway["--drain-timeout"]) >= float(generation["--drain-timeout"])


def test_the_fleet_mounts_every_file_where_the_sidecar_looks():
    pod = load("fleet/models.yaml")["spec"]["template"]["spec"]
    (container,), (config_map,) = (
        pod["containers"],
        load("fleet/kustomization.yaml")["configMapGenerator"],
    )
    own = flags(container)
    assert own.pop("--models") == container["volumeMounts"][0]["mountPath"]
    assert own.items() <= flags(CONTAINERS["render/render"]).items()
    assert pod["volumes"][0]["configMap"]["name"] == config_map["name"]
    files = read_folder(ROOT / "deploy/fleet/models")
    assert [f"models/{file.name}" for file in files if file.model(())] == config_map["files"]


def test_renderers_and_the_engine_load_the_same_model():
    models = {
        (container["args"][1], *(flags(container).get(flag) for flag in VLLM_FLAGS))
        for container in CONTAINERS.values()
        if container["args"][0] != "gateway"
    }
    assert len(models) == 1


def test_the_stock_engine_has_tokensides_flags_and_version():
    (engine,), ours = PODS["engine"]["initContainers"], CONTAINERS["engine/tokenside"]
    assert engine["args"][:3] == ours["args"][1:4]
    assert flags(ours)["--engine"] == f"http://127.0.0.1:{flags(engine)['--port']}"
    assert load("engine/kustomization.yaml")["images"][1]["newTag"] == f"v{TESTED[-1]}"


def requirements(lines):
    parsed = (Requirement(line) for line in lines if not line.startswith("#"))
    return {canonicalize_name(one.name): one.specifier for one in parsed}


@pytest.mark.parametrize("version", TESTED)
def test_the_image_pins_the_tested_versions_without_the_gpu_packages(version):
    image, tested, gpu_only = (
        requirements((ROOT / "requirements" / name).read_text().splitlines())
        for name in (f"{version}/sidecar.txt", f"{version}/dev.txt", "not-in-sidecar.txt")
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert requirements(project["dependencies"]).keys() <= image.keys(), "run `make lock-image`"
    assert image.items() <= tested.items(), "run `make lock-image`"
    assert not image.keys() & gpu_only.keys()
