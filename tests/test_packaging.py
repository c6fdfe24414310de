"""The wheel, and the generated code."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

from .support import folders
from .support.bodies import chat
from .support.folders import ROOT
from .support.processes import Sidecar

UV = ROOT / ".tools" / "bin" / "uv"


def test_generated_python_is_current(tmp_path):
    subprocess.run(
        ["make", "proto", f"PROTO_OUT={tmp_path}"], cwd=ROOT, check=True, capture_output=True
    )
    fresh = {path.name: path.read_bytes() for path in tmp_path.rglob("*_pb2*")}
    committed = {path.name: path.read_bytes() for path in ROOT.glob("proto/tokenside/v1/*_pb2*")}
    assert fresh == committed, "run `make proto`"


def test_the_wheel_is_whole_and_serves_outside_the_checkout(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "node_modules", "build")
    )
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
