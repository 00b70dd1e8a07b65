"""`replay-core inspect`, `load`, `export` and `checkpoint`."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

import replay_core as rc
from replay_core.cli import specs
from replay_core.cli.access import AddCommand, add_service, number, open_service
from replay_core.cli.wording import in_flags
from replay_core.errors import printable

_INSPECT = """\
  replay-core inspect hopper.hdf5
  replay-core inspect episodes/ --field obs=pixels --alignment arrival"""
_LOAD = """\
  replay-core load localhost:7171 replay saved.npz
  replay-core load localhost:7171 replay hopper.hdf5 --item 'transitions(n_step=3, gamma=0.99)'
  replay-core load localhost:7171 replay lift.hdf5 --item 'sequences(10)' --split train --field obs=obs/object"""
_EXPORT = """\
  replay-core export localhost:7171 replay saved.npz
  replay-core export checkpoints replay saved.parquet"""


def add_commands(add: AddCommand) -> None:
    parser = add("inspect", "show how a dataset would be read", _INSPECT)
    _add_dataset(parser)
    parser.set_defaults(run=_inspect)

    parser = add("load", "load a dataset into a table", _LOAD)
    add_service(parser, checkpoints=False)
    flag = parser.add_argument
    flag("table", metavar="TABLE", help="the table's name")
    _add_dataset(parser)
    flag(
        "--item",
        metavar="KIND",
        help="steps, 'transitions(n_step=3)', 'sequences(64)' or episodes (default: rows as they are)",
    )
    flag("--priorities", metavar="NUMBER|COLUMN", help="default: an export's own, or else the largest in the table")
    flag("--compress", action="append", metavar="PATH=CODEC", help="'jpeg(90)' or zstd for a field; may be repeated")
    flag("--evict", action="store_true", help="push older items out if the table lacks room")
    flag("--quiet", action="store_true", help="show neither progress nor how the data was read")
    parser.set_defaults(run=_load)

    parser = add("export", "write a table, with its priorities, to a file", _EXPORT)
    add_service(parser, checkpoints=True)
    parser.add_argument("table", metavar="TABLE", help="the table's name")
    parser.add_argument("path", metavar="FILE", help="ending in .npz, .h5, .hdf5 or .parquet; replaced if it exists")
    parser.add_argument(
        "--packed",
        action=argparse.BooleanOptionalAction,
        help="keep the table's sharing and compression, or write plain arrays (default: packed if much smaller)",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=_export)

    parser = add(
        "checkpoint", "have a server save its tables, and print the path", "  replay-core checkpoint localhost:7171"
    )
    add_service(parser, checkpoints=False)
    parser.set_defaults(run=_checkpoint)


def _add_dataset(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("path", metavar="DATASET", help="a file, a folder, or a Minari dataset's id")
    flag("--field", action="append", metavar="NAME=COLUMN", help="take a field from a column; may be repeated")
    flag("--split", metavar="NAME", help="only the episodes of this robomimic mask or LeRobot split")
    flag("--episodes", action="store_true", help="each file is one whole episode")
    flag("--only", metavar="EPISODES", help="only these episodes, by number, as in 0,2,10:20")
    flag("--max-episode-steps", type=number, metavar="N", help="the time limit if the data does not mark it; or inf")
    flag("--alignment", metavar="NAME", help="departure, arrival, mixed, rlds or next_step (default: the layout's own)")


def _dataset_of(arguments: argparse.Namespace, open_dataset: Callable[..., "rc.Dataset"]) -> "rc.Dataset":
    return open_dataset(
        arguments.path,
        fields=_fields(arguments.field),
        split=arguments.split,
        episodes=_episodes(arguments),
        max_episode_steps=arguments.max_episode_steps,
        alignment=arguments.alignment,
    )


def _episodes(arguments: argparse.Namespace) -> bool | list[int]:
    if arguments.only is None:
        return arguments.episodes
    if arguments.episodes or not re.fullmatch(r"\d{1,9}(:\d{1,9})?(,\d{1,9}(:\d{1,9})?)*", arguments.only):
        raise rc.InvalidInputError(f"--only takes numbers such as 0,2,10:20, and no --episodes, got {arguments.only!r}")
    ranges = (piece.partition(":") for piece in arguments.only.split(","))
    return [number for start, _, stop in ranges for number in range(int(start), int(stop or int(start) + 1))]


def _fields(pairs: list[str] | None) -> Any:
    from replay_core.datasets.columns import nest_by_slashes

    columns: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, column = pair.partition("=")
        if not name or name in columns:
            raise rc.InvalidInputError(f"--field takes NAME=COLUMN, with each name once, got {pair!r}")
        if not equals:
            columns[name] = name
        elif name == "ignore" and "," in column:
            columns[name] = column.split(",")
        elif (name, column) == ("terminated", "True"):
            columns[name] = True
        else:
            columns[name] = column or None
    return nest_by_slashes(columns) or None


def _priorities(text: str | None) -> float | str | None:
    try:
        return text if text is None else float(text)
    except ValueError:
        return text


def _inspect(arguments: argparse.Namespace) -> None:
    with _dataset_of(arguments, rc.open_dataset) as dataset:
        print(in_flags(dataset.describe()))


def _codec(pair: str) -> tuple[str, Any]:
    path, equals, codec = pair.partition("=")
    if not equals:
        raise rc.InvalidInputError(f"--compress takes PATH=CODEC, as in obs/camera=jpeg, got {pair!r}")
    return path, specs.build("codec", codec, specs.CODECS)


def _load(arguments: argparse.Namespace) -> None:
    item = None if arguments.item is None else specs.build("item", arguments.item, specs.ITEMS)
    with open_service(arguments) as client, _dataset_of(arguments, rc.Dataset) as dataset:
        count = rc.load(
            client,
            arguments.table,
            dataset,
            item=item,
            priorities=_priorities(arguments.priorities),
            compress=dict(map(_codec, arguments.compress or ())),
            evict=arguments.evict,
            progress=False if arguments.quiet else None,
            timeout=arguments.timeout,
        )
        if not arguments.quiet:
            print(dataset._describe_load(), file=sys.stderr)
    print(printable(f"loaded {count} items into {arguments.table}"))


def _export(arguments: argparse.Namespace) -> None:
    with open_service(arguments) as client:
        progress = False if arguments.quiet else None
        count = rc.export(
            client,
            arguments.table,
            arguments.path,
            packed=arguments.packed,
            progress=progress,
            timeout=arguments.timeout,
        )
    print(printable(f"exported {count} items to {arguments.path}"))


def _checkpoint(arguments: argparse.Namespace) -> None:
    with open_service(arguments) as client:
        paths = client.checkpoint(timeout=arguments.timeout)
    print(*map(printable, paths if isinstance(paths, list) else [paths]), sep="\n")
