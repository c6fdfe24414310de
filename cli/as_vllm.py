"""The `vllm` command of the sidecar's image, where `vllm launch render` runs `tokenside serve`.

Charts hard-code that command, so this lets them change only their image. The package installs no
such script: everywhere else, `vllm` stays vLLM's own.
"""

import os
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ..core.errors import FatalError
from ..core.model_files import take_config
from .main import main


def launch_render(given: list[str]) -> None:
    args = [part for arg in given for part in _words_of(arg)]
    config = {}
    with suppress(FatalError):  # `serve` says what is wrong with the file.
        config = take_config(args)[1].settings()
    _make_home_writable()
    # As vLLM does, it listens on all addresses, and only for HTTP.
    http = f"{config.get('host') or '0.0.0.0'}:{config.get('port') or 8000}"
    main(["serve", *args], default_http=http, default_grpc="off")


def _words_of(arg: str) -> list[str]:
    """KServe's templates give `--flag value` as one argument, and an empty one for no flag."""
    if arg.startswith("--") and "=" not in arg.split()[0]:
        return arg.split(maxsplit=1)
    return [arg] if arg.strip() else []


def _make_home_writable() -> None:
    """A chart knows nothing of the image's `/cache`, which may thus be on a read-only root."""
    home = Path.home()
    if os.access(home, os.W_OK):
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"))
    if (cache / "huggingface").is_dir():  # The models are there already.
        os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["HOME"] = os.path.join(tempfile.gettempdir(), "tokenside-home")
    if not os.access(cache, os.W_OK):
        os.environ["XDG_CACHE_HOME"] = os.environ["HOME"]
    os.makedirs(os.environ["HOME"], exist_ok=True)


if __name__ == "__main__":
    if sys.argv[1:3] == ["launch", "render"]:
        launch_render(sys.argv[3:])
    else:
        runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
