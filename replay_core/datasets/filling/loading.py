"""Filling a table from a dataset."""

import contextlib
from collections.abc import Iterable
from typing import Any

from replay_core.api import Client
from replay_core.datasets.dataset import Dataset
from replay_core.datasets.faults import naming
from replay_core.datasets.filling.as_rows import load_rows
from replay_core.datasets.filling.as_steps import load_exported_steps, load_steps
from replay_core.datasets.filling.priorities import LoadPriorities
from replay_core.datasets.filling.target import LoadTarget
from replay_core.datasets.filling.transforming import Transform
from replay_core.errors import InvalidInputError
from replay_core.spec.compression import Codecs, check_codecs
from replay_core.spec.kinds import ItemKind


def load(
    client: Client,
    table: str,
    source: Any,
    *,
    item: ItemKind | None = None,
    fields: Any = None,
    split: str | None = None,
    episodes: bool | Iterable[int] | None = False,
    max_episode_steps: float | None = None,
    alignment: str | None = None,
    transform: Transform = None,
    priorities: Any = None,
    compress: Codecs | None = None,
    evict: bool = False,
    progress: bool | None = None,
    timeout: float | None = None,
) -> int:
    """Stream a dataset into a table, and return the number of items. A ratio limiter does not hold it.

    All that can be checked is checked before the first insert. Where rows, rewards, ends or cameras would be lost, it
    raises `InvalidInputError`, and names the option that settles it. If it fails later, the items that went in are
    taken back; an error's `inserted` counts those that had to stay.

    It blocks until all items are in the table.

    Args:
        source: A `Dataset`, or what `open_dataset` takes; it also documents `fields`, `split`, `episodes`,
            `max_episode_steps` and `alignment`.
        item: Recognise episodes, and make items of this kind as an env writer would. Without it, each row is an item.
        transform: A function from a batch of rows to the batch to store. With `item` it gets a dict of obs, action,
            reward, terminated, truncated, next_obs and perhaps extras, and must keep the rows and their flags. What it
            does to obs alone is done to next_obs too, in a second call.
        priorities: A number, an array with one for each item, a function of a batch of items or, without `item`, the
            name of a column. By default an export's own, or else the largest live priority.
        compress: Codecs by path, as in `{"obs/camera": rc.Jpeg()}`. Frames that an export holds coded stay as they are.
        evict: Let the load push items out. Without it, a dataset that exceeds the table's free room is refused.
        progress: Whether to show it; by default, if standard error is a terminal.
        timeout: For each wait for the service.

    Raises:
        InvalidInputError: The data is damaged or ambiguous, or does not fit the table.
        WaitTimeoutError: A wait for the service, or for a full queue's readers, took longer than `timeout`.
    """
    if item is not None and (not isinstance(item, ItemKind) or type(item) is ItemKind):
        raise InvalidInputError(f"item must be a kind such as rc.Transitions(), got {item!r}")
    if transform is not None and not callable(transform):
        raise InvalidInputError(f"transform must be a function of a batch of rows, got {transform!r:.100}")
    codecs = check_codecs(compress)
    options: dict[str, Any] = {
        "fields": fields,
        "split": split,
        "episodes": episodes,
        "max_episode_steps": max_episode_steps,
        "alignment": alignment,
    }
    is_open = isinstance(source, Dataset)
    if is_open and (given := [name for name, value in options.items() if value is not None and value is not False]):
        raise InvalidInputError(f"for an open dataset, give {' and '.join(given)} to open_dataset")

    def fill() -> None:
        reader = dataset._reader
        reader.check_open()
        with naming(dataset.name):
            if reader.source.steps is not None:
                load_exported_steps(reader, target, transform, item)
            elif item is not None:
                load_steps(reader, target, transform, item)
            else:
                load_rows(reader, target, transform)

    with contextlib.nullcontext(source) if is_open else Dataset(source, **options) as dataset:
        target = LoadTarget(client, table, LoadPriorities(priorities), codecs, evict, progress, timeout)
        return target.run(fill)
