"""Parsing the command line, and turning what happens into an exit code."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import replay_core as rc
from replay_core.cli import compile, info, serve, transfer

_EPILOG = """exit codes: 0 done; 1 failed; 2 bad arguments, configuration or data; 3 the server could not be reached,
or did not answer in time; 4 the token was refused; 130 interrupted"""
_CODES: tuple[tuple[Any, int], ...] = (
    (rc.AuthenticationError, 4),
    (TimeoutError, 3),
    ((rc.InvalidInputError, rc.NotFoundError, FileNotFoundError), 2),
)
# The library's messages name its keyword arguments.
_FLAGS = {
    "evict=True": "--evict",
    "episodes=True": "--episodes",
    "allow_unauthenticated=True": "--allow-unauthenticated",
    "max_episode_steps=": "--max-episode-steps",
    "checkpoint_dir=": "--checkpoint-dir",
    "fields=": "--field",
    "item=": "--item",
    "token=": "--token-file",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="replay-core", description="Serve, inspect, fill and export replay tables.", epilog=_EPILOG
    )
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
    try:
        arguments = make_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    log = logging.getLogger("replay_core")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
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
        print(f"replay-core: error: {_in_flags(str(error))}", file=sys.stderr)
        return next((code for kinds, code in _CODES if isinstance(error, kinds)), 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _in_flags(message: str) -> str:
    message = re.sub(r"fields=\{'(\w+)': '?([^'}]*)'?\}", r"--field \1=\2", message)
    for keyword, flag in _FLAGS.items():
        message = re.sub(rf"(?<= ){re.escape(keyword)}(?![\w'])", flag, message)
    return message
