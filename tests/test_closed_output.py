"""A command ends when nobody reads its output any more, and leaves no process."""

import subprocess

import psutil
import pytest

from .support import folders
from .support.bodies import chat
from .support.misses import as_lines
from .support.processes import BIN, free_port

COMMANDS = {
    "reuse": "reuse {log} --model {model}",
    "render": "render --model {model}",
    "serve": "serve {model} --grpc off --port {port}",
    "up": "up {model} --ext-proc unix:{folder}/envoy.sock --port {port}",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_as_under_head(name, tmp_path):
    (tmp_path / "log").write_bytes(log := as_lines([chat("Hi")]))
    how = {"log": tmp_path / "log", "folder": tmp_path, "port": free_port()}
    command = COMMANDS[name].format(model=folders.model("qwen2.5-small"), **how)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([BIN / "tokenside", *command.split()], **pipes) as process:
        try:
            process.stdin.write(log * 2)
            process.stdin.flush()
            while b"Importing" not in (line := process.stdout.readline()):
                assert line
            children = psutil.Process(process.pid).children(recursive=True)
            process.stdout.close()
            assert process.wait(20) in (0, 141)
        finally:
            process.kill()
    assert children
    _, alive = psutil.wait_procs(children, 5)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
