"""A real Envoy, on the configuration that `deploy/envoy` ships."""

import json
import tempfile
from contextlib import suppress

import yaml

from .folders import ROOT
from .processes import Process, free_port, http_call
from .vocabularies import package_file

MODES = ("BUFFERED", "FULL_DUPLEX_STREAMED")


class Envoy(Process):
    def __init__(self, processor, engine_port, mode, changes=None, **more_modes):
        """`changes` are replacements in the file's text. The long prompts' cluster marks them."""
        self.mode = mode
        port, text = free_port(), (ROOT / "deploy/envoy/envoy.yaml").read_text()
        ports = {8080: port, 50053: processor.rpartition(":")[2], 8000: engine_port}
        changes = {f"value: {old}}}": f"value: {new}}}" for old, new in ports.items()} | (
            changes or {}
        )
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        config = yaml.safe_load(text)
        listener = config["static_resources"]["listeners"][0]
        manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
        modes = manager["http_filters"][0]["typed_config"]["processing_mode"]
        modes.update(request_body_mode=mode, **more_modes)
        long_prompts = manager["route_config"]["virtual_hosts"][0]["routes"][0]
        long_prompts["request_headers_to_add"] = [{"header": {"key": "x-long", "value": "yes"}}]
        self._config = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115
        json.dump(config, self._config)
        self._config.flush()
        flags = ["-c", self._config.name, "--concurrency", "1", "--disable-hot-restart"]
        super().__init__([package_file("envoy", "_bin/envoy"), *flags], port)

    def health(self):
        with suppress(OSError):
            return http_call(self.port, "/no-such-route")[0] and 200
