"""The wheel, and the generated code."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from .support import folders
from .support.bodies import chat
from .support.folders import ROOT
from .support.processes import Sidecar

UV = ROOT / ".tools" / "bin" / "uv"


def copy_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "node_modules", "build", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignored)


def test_generated_python_is_current(tmp_path):
    subprocess.run(
        ["make", "proto", f"PROTO_OUT={tmp_path}"], cwd=ROOT, check=True, capture_output=True
    )
    fresh = {path.name: path.read_bytes() for path in tmp_path.rglob("*_pb2*")}
    generated = [*ROOT.glob("proto/tokenside/v1/*_pb2*"), *ROOT.glob("gateway/envoy/*_pb2*")]
    committed = {path.name: path.read_bytes() for path in generated}
    assert fresh == committed, "run `make proto`"


@pytest.mark.families
def test_the_wheel_is_whole_and_serves_outside_the_checkout(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    copy_checkout(source)
    subprocess.run(
        [UV, "build", "--quiet", "--wheel", "--python", sys.executable], cwd=source, check=True
    )
    (wheel,) = source.glob("dist/*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")}
    packages = [
        path.parent
        for path in ROOT.glob("*/__init__.py")
        if path.parent.name not in ("tests", "bench")
    ]
    modules = {
        f"tokenside/{path.relative_to(ROOT)}" for one in packages for path in one.rglob("*.py")
    }
    assert modules | {"tokenside/v1/render_pb2.py"} <= shipped

    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--no-deps", "--python", venv, wheel], check=True
    )
    # The dependencies are borrowed. Python does not follow the checkout's own .pth file from here.
    (packages_folder,) = venv.glob("lib/*/site-packages")
    (packages_folder / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    launcher = [venv / "bin" / "tokenside"]
    with Sidecar(folders.SMOLLM, launcher=launcher, cwd=tmp_path) as sidecar:
        assert sidecar.client.chat(chat("Hello"), return_text=True).text.endswith("assistant\n")
        assert "WARNING" not in sidecar.log  # A forked sidecar does not log what its imports say.
    code = "import tokenside.providers as module; print(module.__file__)"
    assert str(venv) in subprocess.check_output(
        [venv / "bin/python", "-c", code], text=True, cwd=tmp_path
    )


@pytest.mark.families
def test_the_client_installs_alone_on_the_oldest_and_newest_libraries(tmp_path):
    copy_checkout(source := tmp_path / "source")
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
    url = f"git+file://{source}"
    client = f"tokenside-client @ {url}#subdirectory=client"
    program = """if True:
        import sys
        from tokenside.client import CallError, GenerationClient, RenderClient
        from tokenside.v1.request_pb2 import Chat, Message
        with RenderClient(sys.argv[1]) as client:
            print(client.chat(Chat(messages=[Message(role="user", content="Hi")])).token_ids)
            print(client.batch([{"prompt": "Hi"}])[0].prompts[0].token_ids)
            try:
                client.chat({"messages": 5})
            except CallError as error:
                print(error.reason)
    """

    def install(venv, *wanted):
        subprocess.run([UV, "pip", "install", "--quiet", "--python", venv, *wanted], check=True)

    def run(venv, *arguments):
        command = [venv / "bin/python", "-W", "error", "-c", *arguments]
        return subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()

    with Sidecar(folders.SMOLLM) as sidecar:
        ours = sidecar.client.chat(chat("Hi")), *sidecar.client.completion({"prompt": "Hi"})
        expected = [*(str(prompt.token_ids) for prompt in ours), "INVALID_REQUEST"]
        for name, pins in (("oldest", ["grpcio==1.74.0", "protobuf==5.29.*"]), ("newest", [])):
            venv = tmp_path / name
            subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
            install(venv, client, *pins)
            assert sum(one.stat().st_size for one in (venv / "lib").rglob("*")) < 60e6
            assert run(venv, program, sidecar.address) == expected
        install(venv, "--no-deps", f"tokenside @ {url}")
        assert run(venv, f"import tokenside.core.errors\n{program}", sidecar.address) == expected
