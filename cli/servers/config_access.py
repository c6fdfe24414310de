"""The keys of a `--config` file that are about the server, and not about the model.

Such a file may be an engine's too, and whoever wrote an `api-key` into it expects a locked door.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import FatalError
from ...core.model_files import ModelFile, take_config
from ...core.settings import ServerSettings
from ..options import Flags

_ACCESS_KEYS = (
    "api-key",
    "ssl-certfile",
    "ssl-keyfile",
    "ssl-ca-certs",
    "ssl-cert-reqs",
    "enable-ssl-refresh",
)
_SERVER_KEYS = (
    *_ACCESS_KEYS,
    "shutdown-timeout",
    "enable-scale-out",
    "allowed-origins",
    "allowed-methods",
    "allowed-headers",
    "allow-credentials",
)


def read_config(flags: Flags, args: argparse.Namespace, file: ModelFile) -> None:
    """Fills each of those flags that was not given from the file, if the command has the flag."""
    for key, value in file.settings().items():
        source = f"{key} in {file.name}"
        if key == "api-key":
            flags.fill(args, "--api-key", _as_list(value), source)
        elif key in _SERVER_KEYS and f"--{key}" in flags.declared and value is not None:
            if value is False and "metavar" in flags.declared[f"--{key}"]:
                continue  # vLLM drops such a key too.
            text = json.dumps(value) if isinstance(value, list) else str(value)
            flags.fill(args, f"--{key}", [text], source)


def held_to(server: ServerSettings, file: ModelFile) -> ModelFile:
    """For a file of `--models`, which cannot have listeners of its own.

    It becomes a faulty file if it asks for a protection that the sidecar lacks.
    """
    try:
        asked = file.settings()
    except FatalError:
        return file  # Loading it will say why.
    # Each key of the sidecar's opens every model, so the file must allow them all.
    keys, authority = set(server.api_key), asked.get("ssl-ca-certs", server.ssl_ca_certs)
    if "api-key" in asked and not (keys and keys <= set(_as_list(asked["api-key"]))):
        key, flags = "api-key", "--api-key with only the file's keys"
    elif (asked.get("ssl-certfile") or asked.get("ssl-keyfile")) and not server.ssl_certfile:
        key, flags = "ssl-certfile", "--ssl-certfile"
    elif asked.get("ssl-cert-reqs", authority) and not (
        authority and authority == server.ssl_ca_certs
    ):
        key, flags = "ssl-ca-certs", "--ssl-ca-certs with the same path"
    else:
        return file
    why = f"{file.name} has {key}, which the sidecar would not enforce: all models share its doors"
    return ModelFile(
        file.name, fault=f"{why}. Give the sidecar {flags}, or remove it from the file"
    )


def for_a_private_server(vllm_args: Sequence[str], folder: str) -> list[str]:
    """For a child on a Unix socket in `folder`. Its `--config` is a copy without key or TLS."""
    import yaml  # type: ignore[import-untyped]

    flags, file = take_config(vllm_args)
    if not file.name:
        return list(flags)
    settings = {key: value for key, value in file.settings().items() if key not in _ACCESS_KEYS}
    (copy := Path(folder, file.name)).write_text(yaml.safe_dump(settings, sort_keys=False))
    return [*flags, "--config", str(copy)]


def _as_list(keys: object) -> list[str]:
    """A key that was left blank stays as an empty one, which is refused."""
    some = keys if isinstance(keys, list) and keys else [keys]
    return [str(one) if one or one == 0 else "" for one in some]
