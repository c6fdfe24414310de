"""The `vllm` command of the sidecar's image, as charts run it."""

import os
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from .support import folders
from .support.bodies import chat
from .support.certificates import make_certificates
from .support.processes import BIN, Process, free_port, http_call


@pytest.fixture
def image_bin(tmp_path):
    """Has `vllm` beside a Python, as the Dockerfile installs it."""
    assert "cli/vllm.sh /package/bin/vllm" in (folders.ROOT / "Dockerfile").read_text()
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(folders.ROOT / "cli/vllm.sh", folder / "vllm")
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    return folder


@pytest.mark.families
def test_kserves_command_with_tls_and_no_home(image_bin, tmp_path):
    port, certificates = free_port(), make_certificates(tmp_path)
    trusting = ssl.create_default_context(cafile=certificates / "ca.pem")

    class OverTls(Process):
        def health(self):
            with suppress(OSError):
                return http_call(port, "/health", context=trusting)[0]

    command = [image_bin / "vllm", "launch", "render", folders.model("qwen3"), f"--port={port}"]
    command += ["", "--enable-ssl-refresh", f"--ssl-certfile {certificates}/server.pem"]
    command += ["--ssl-keyfile", certificates / "server.key", "--api-key=a"]
    home = tmp_path / "no-such-folder"
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(tmp_path)}
    with OverTls(command, port, env | {"TOKENSIDE_WORKERS": "1"}) as server:
        key = {"Authorization": "Bearer a"}
        assert http_call(port, "/v1/chat/completions/render", chat("Hi"), key, trusting)[0] == 200
        assert b"tokenside_workers 1" in http_call(port, "/metrics", context=trusting)[1]
        sockets = server.processes()[0].net_connections()
        assert [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN] == [
            ("0.0.0.0", port)
        ]
    assert not home.exists()


def test_elsewhere_vllm_stays_vllms():
    assert "tokenside" not in (BIN / "vllm").read_text().partition("\n")[2]


@pytest.mark.families
def test_its_other_commands_stay_vllms(image_bin):
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    assert "collect-env" in subprocess.check_output(
        [image_bin / "vllm", "--help"], text=True, env=env
    )
