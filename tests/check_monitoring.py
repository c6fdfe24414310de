"""`make monitoring`: a real Prometheus runs the alerts and the dashboard on a live sidecar."""

import json
from contextlib import suppress
from urllib.parse import urlencode

import yaml

from .support import folders
from .support.bodies import chat, prose
from .support.media_host import MediaHost
from .support.model_files import ConfigMap
from .support.pair import ROUTES
from .support.planted_faults import Faults
from .support.processes import Process, Sidecar, free_port, http_call, wait_for

FOLDER = folders.ROOT / "deploy/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"] for group in RULES["groups"] for rule in group["rules"]}
VARIABLES = {"$namespace": ".*", "$pod": ".*", "$__rate_interval": "10m"}


class Prometheus(Process):
    def __init__(self, folder, target_port):
        labels = {"namespace": "test", "pod": "pod", "container": "render"}
        target = {"targets": [f"127.0.0.1:{target_port}"], "labels": labels}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "tokenside", "static_configs": [target]}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "rules.yaml").write_text(yaml.safe_dump(RULES))
        port = free_port()
        super().__init__(["prometheus", f"--web.listen-address=127.0.0.1:{port}"], port, cwd=folder)

    def health(self):
        with suppress(OSError):
            return http_call(self.port, "/-/ready")[0]

    def query(self, expression):
        status, body, _ = http_call(self.port, f"/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, (expression, body)
        return [one for one in json.loads(body)["data"]["result"] if one["value"][1] != "NaN"]

    def alerts(self):
        """Pending or firing."""
        return {one["metric"]["alertname"] for one in self.query("ALERTS")}


def dashboard_queries():
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"]
            for variable, value in VARIABLES.items():
                expression = expression.replace(variable, value)
            yield expression


def test_each_alert_is_raised_by_its_fault_and_each_panel_has_data(tmp_path):
    faults, raised = Faults(tmp_path), set()
    config = ConfigMap(tmp_path / "models", a={"model": folders.SMOLLM})
    flags = ("--audit-every", "1", "--max-body-mb", "1", *faults.flags)

    def send(*body):
        return sidecar.post(ROUTES["chat"], chat(*body))

    def expect(name, cause=lambda: None):
        wait_for(lambda: (cause(), name in prometheus.alerts())[1], 120, name)
        raised.add(name)

    def replace_a_worker():
        sidecar.workers()[0].kill()
        send("Hi")

    with MediaHost() as engine, Prometheus(tmp_path, port := free_port()) as prometheus:
        expect("TokensideDown")
        url = engine.url(b'{"data": []}')  # It gives this for every path below that one.
        flags += ("--lora-from", url, "--admin", f"127.0.0.1:{port}")
        sidecar = Sidecar(config.flag, *flags, env=faults.env)
        try:
            expect("TokensideHasNoWorker")
            sidecar.wait_ready()
            wait_for(lambda: send(prose()[:3000], "Hi") and not prometheus.alerts())

            with faults.on("template raises"):
                expect("TokensideFastPathRaises", lambda: send("Hi"))
            with faults.on("own code raises"):
                expect("TokensideFailsCalls", lambda: send("secret"))
            with faults.on("wrong tokens"):
                expect("TokensideGaveAWrongAnswer", lambda: send("Hi"))
            expect("TokensideRefusesCalls", lambda: send("x" * (1 << 20)))
            expect("TokensideReplacesWorkers", replace_a_worker)
            config.update(b="model: [")
            expect("TokensideHasABadModelFile")
            engine.files[0] = b'{"data": [], "version": "0.1.0"}', 200, 0, {}
            expect("TokensideDiffersFromAnEngine")
            engine.files[0] = b"", 500, 0, {}
            expect("TokensideCannotListAdapters")

            assert raised == ALERTS
            assert [one for one in dashboard_queries() if not prometheus.query(one)] == []
        finally:
            sidecar.stop()
