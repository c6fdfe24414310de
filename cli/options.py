"""Tokenside's own flags: how they are declared, and read from the line and the environment."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.errors import FatalError

T = TypeVar("T")
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def bounded(
    kind: Callable[[str], float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number of at least {least:g}")
        if value > most:
            raise argparse.ArgumentTypeError(f"{text} is over {most}")
        return value

    return number


def pick(settings: type[T], args: argparse.Namespace, **fixed: Any) -> T:
    """Builds `settings` from the flags that have its fields' names and were given."""
    names = [field.name for field in dataclasses.fields(settings)]  # type: ignore[arg-type]
    given = {name: value for name in names if (value := vars(args).get(name)) is not None}
    values = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    return settings(**values | fixed)


class Flags:
    """Declares a command's own flags, and fills those that the command line leaves out."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.parser = parser
        self.declared: dict[str, dict[str, Any]] = {}
        """Each flag's arguments to argparse."""
        self.add = self.section("flags", None)

    def section(self, title: str, settings: type | None) -> Callable[..., None]:
        """Gives a function that adds a flag to a section of `--help`, with its default there."""
        group = self.parser.add_argument_group(title)
        defaults = (
            {one.name: one.default for one in dataclasses.fields(settings)} if settings else {}
        )

        def add(flag: str, metavar: str | None, text: str, **how: Any) -> None:
            """A flag with no `metavar` is a switch."""
            if metavar and (default := defaults.get(_name_of(flag))) and "default" not in text:
                text += f" (default: {default})"
            how |= {"metavar": metavar} if metavar else {"action": "store_true"}
            group.add_argument(flag, help=text, default=None, **how)
            self.declared[flag] = how

        return add

    def fill_from_environment(self, args: argparse.Namespace) -> None:
        for flag, how in self.declared.items():
            variable = f"TOKENSIDE_{_name_of(flag).upper()}"
            # Kubernetes sets TOKENSIDE_PORT, to a URL, in every pod beside a Service of that name.
            if (text := os.environ.get(variable)) and flag != "--port":
                is_list = how.get("action") in ("append", "extend")
                self.fill(
                    args,
                    flag,
                    (text.replace(",", " ").split() or [""]) if is_list else [text],
                    variable,
                )

    def fill(self, args: argparse.Namespace, flag: str, values: list[str], source: str) -> None:
        """Sets a flag that has no value yet, as if it had been given once with each of `values`."""
        if vars(args)[_name_of(flag)] is not None:
            return
        self.parser.exit_on_error = False  # Its message would show the value, which may be a key.
        try:
            if self.declared[flag].get("action") == "store_true":
                vars(args)[_name_of(flag)] = _TRUTHS[values[0].lower()]
            elif "--" in values:  # argparse would drop it, and leave a server with no key.
                raise KeyError
            else:
                self.parser.parse_args([f"{flag}={value}" for value in values], args)
        except (KeyError, argparse.ArgumentError):
            raise FatalError(f"{source} is not a value for {flag}") from None


def _name_of(flag: str) -> str:
    return flag[2:].replace("-", "_")
