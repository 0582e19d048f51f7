"""The `glinfer` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import glinfer
from glinfer._cli.commands import COMMANDS
from glinfer._cli.terminal import escape_unencodable, one_line, reporting
from glinfer._registry import installed
from glinfer.errors import GlinferError

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"glinfer: error: {one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    escape_unencodable()
    try:
        with reporting():
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            status: int = arguments._run(arguments)
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `glinfer inspect model.onnx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (GlinferError, OSError, MemoryError) as error:
        message = "; ".join([str(error) or "out of memory", *getattr(error, "__notes__", ())])
        print(f"glinfer: error: {one_line(message)}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    commands = {command.name: command for command in COMMANDS}
    chosen = next(iter(argv), None)
    if chosen not in commands:
        commands |= {name: command for name, command in installed().commands.items() if name not in commands}
    parser = _Parser(prog="glinfer", description=glinfer.__doc__)
    parser.add_argument("--version", action="version", version=f"glinfer {glinfer.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in commands.items():
        subparser = subparsers.add_parser(name, help=command.help.replace("%", "%%"), description=command.help)
        if name == chosen:
            subparser.set_defaults(_run=command.run)
            command.add_arguments(subparser)
    return parser.parse_args(argv)
