"""The models that a command names: by MODEL, or by vLLM's `--config` files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import FatalError
from .requests import Json


@dataclass(frozen=True, slots=True)
class ModelFile:
    name: str
    """Empty if the command line alone describes the model."""
    content: bytes = b""
    fault: str = ""
    """Why it could not be read."""

    def settings(self) -> Json:
        """With dashes in its keys."""
        import yaml  # type: ignore[import-untyped]

        if self.fault:
            raise FatalError(self.fault)
        try:
            values = yaml.safe_load(self.content) or {}
        except yaml.YAMLError as error:
            raise FatalError(f"{self.name} is not valid YAML: {error}") from None
        if not isinstance(values, dict):
            raise FatalError(f"{self.name} must hold vLLM's flags as keys, such as model:")
        return {_dashed(str(key)): value for key, value in values.items()}

    def model(self, vllm_args: Sequence[str]) -> str:
        """MODEL, as far as it can be told without vLLM's parser, or else nothing.

        Raises `FatalError` if there is none, or if it is a folder that is missing.
        """
        in_file = self.settings().get("model")
        if vllm_args and not vllm_args[0].startswith("-"):
            model = vllm_args[0]
        elif not (model := str(_value_of("--model", vllm_args) or in_file or "")):
            if not all(arg.startswith("-") for arg in vllm_args):
                return ""  # It may follow a flag.
            where = f"{self.name} has no model:" if self.name else "no MODEL was given"
            raise FatalError(f"{where}; give a hub name or a folder")
        is_path = model.startswith(("/", ".")) or (model.count("/") > 1 and "://" not in model)
        if is_path and not os.path.exists(model):
            raise FatalError(f"the folder {model} does not exist. Is its volume mounted?")
        return model


NO_FILE = ModelFile("")


def take_config(vllm_args: Sequence[str]) -> tuple[tuple[str, ...], ModelFile]:
    """The flags without `--config`, and its file."""
    if (name := _value_of("--config", vllm_args)) is None:
        return tuple(vllm_args), NO_FILE
    rest = list(vllm_args)
    at = [arg.partition("=")[0] for arg in rest].index("--config")
    del rest[at : at + (1 if "=" in rest[at] else 2)]
    return tuple(rest), _read(Path(name))


def read_folder(folder: str) -> tuple[ModelFile, ...]:
    """A ConfigMap's own entries begin with a dot."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise FatalError(f"cannot read the folder {folder}: {error.strerror}") from None
    wanted = [name for name in names if name.endswith((".yaml", ".yml")) and name[0] != "."]
    return tuple(_read(Path(folder, name)) for name in wanted if Path(folder, name).is_file())


def _read(path: Path) -> ModelFile:
    try:
        return ModelFile(path.name, path.read_bytes())
    except OSError as error:
        return ModelFile(path.name, fault=f"cannot read {path}: {error.strerror}")


def _dashed(key: str) -> str:
    """What follows a dot is a key of the flag's JSON value."""
    flag, dot, rest = key.partition(".")
    return flag.replace("_", "-") + dot + rest


def _value_of(flag: str, args: Sequence[str]) -> str | None:
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = arg.partition("=")
        if name == flag:
            return value if equals else following
    return None
