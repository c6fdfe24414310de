"""Picks the subcommand. Each imports its heavy parts only when it runs, so `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ..core.errors import FatalError, printable
from ..core.model_files import take_config
from . import closed_output
from .options import Flags
from .servers import gateway, generate, serve, up
from .servers.config_access import read_config
from .tools import diff, render, reuse, verify

_COMMANDS = {
    "serve": serve,
    "render": render,
    "diff": diff,
    "reuse": reuse,
    "verify": verify,
    "generate": generate,
    "gateway": gateway,
    "up": up,
}


def main(argv: Sequence[str] | None = None, **defaults: str) -> None:
    """`defaults` replace those that the command declares."""
    parser = argparse.ArgumentParser(
        prog="tokenside", description="vLLM's exact token IDs, on a CPU, over gRPC."
    )
    parser.add_argument("--version", action="version", version=version("tokenside"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    flags_of = {}
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            usage=f"tokenside {name} {command.USAGE}",
            description=command.DESCRIPTION,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A prefix of one of our flags may be a whole one of vLLM's.
        )
        flags_of[name] = Flags(subparser)
        command.add_flags(flags_of[name])
    args, rest = parser.parse_known_args([_dashed(arg) for arg in argv or sys.argv[1:]])
    vars(args).update(defaults)
    command, flags = _COMMANDS[args.command], flags_of[args.command]
    if "vLLM's flags" not in command.USAGE and rest:
        flags.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        flags.fill_from_environment(args)
        is_server = "default_http" in args
        closed_output.end_when_closed(*[2] if is_server else [1, 2])  # A server logs to the second.
        if is_server:
            read_config(flags, args, take_config(rest)[1])
        if "MODEL" in command.USAGE.split()[0] and not (rest or vars(args).get("models")):
            flags.parser.error("MODEL is missing: give a hub name or a folder")
        args.own_flags = list(flags.declared)
        sys.exit(command.run(args, rest))
    except FatalError as error:
        lines = [printable(line) for line in str(error).split("\n")]
        sys.exit("tokenside: " + "\n  ".join(lines))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        closed_output.discard(sys.stdout.fileno())
        sys.exit(closed_output.STATUS)


def _dashed(arg: str) -> str:
    """vLLM takes `--api_key` for `--api-key`."""
    if not arg.startswith("--") or "." in arg.partition("=")[0]:
        return arg
    flag, equals, value = arg.partition("=")
    return flag.replace("_", "-") + equals + value


if __name__ == "__main__":
    main()
