"""Parsing the command line, and turning what happens into an exit code."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import replay_core as rc
from replay_core.cli import compile, info, serve, transfer
from replay_core.cli.wording import in_flags
from replay_core.errors import printable

_EPILOG = """exit codes: 0 done; 1 failed; 2 bad arguments, configuration or data; 3 the server could not be reached,
or did not answer in time; 4 the token was refused; 130 interrupted"""
_CODES: tuple[tuple[Any, int], ...] = (
    (rc.AuthenticationError, 4),
    (TimeoutError, 3),
    ((rc.InvalidInputError, rc.NotFoundError, FileNotFoundError), 2),
)


class _Formatter(logging.Formatter):
    """Formats log lines with flags for keywords, and with control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(in_flags(super().formatMessage(record)))

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(printable, super().formatException(ei).split("\n")))


class _Parser(argparse.ArgumentParser):
    """A parser that escapes control characters in its errors."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="replay-core", description="Serve, inspect, fill and export replay tables.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"replay-core {rc.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"examples:\n{example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a new flag could break a script that shortened an old one
        )

    for module in (serve, info, transfer, compile):
        module.add_commands(add)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold what the locale cannot write
    try:
        arguments = make_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    log = logging.getLogger("replay_core")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(getattr(arguments, "log_level", "warning").upper())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rc.ReplayWarning)  # each is logged too
            arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("replay-core: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (rc.ReplayError, OSError) as error:
        print(f"replay-core: error: {printable(in_flags(str(error)))}", file=sys.stderr)
        return next((code for kinds, code in _CODES if isinstance(error, kinds)), 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0
