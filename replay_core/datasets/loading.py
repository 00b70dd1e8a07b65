"""Filling a table from a dataset."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.client.client import TableClient
from replay_core.datasets.columns import count_rows, leaves_of, map_leaves
from replay_core.datasets.counting import ItemCounter
from replay_core.datasets.dataset import Dataset
from replay_core.datasets.faults import naming
from replay_core.datasets.intake import Intake
from replay_core.datasets.progress import Progress
from replay_core.datasets.steps import Steps
from replay_core.errors import InvalidInputError
from replay_core.spec import arrays, tree
from replay_core.spec.keys import check_priorities
from replay_core.spec.kinds import ItemKind, Transitions
from replay_core.spec.signature import Field, Signature
from replay_core.writers.env.offline import FlatWriter

Transform = Callable[[Any], Any] | None
_STEP_FIELDS = {"obs", "action", "reward", "terminated", "truncated", "next_obs"}


def load(
    client: TableClient,
    table: str,
    source: Any,
    *,
    item: ItemKind | None = None,
    fields: Any = None,
    split: str | None = None,
    episodes: bool = False,
    max_episode_steps: float | None = None,
    transform: Transform = None,
    priorities: Any = None,
    evict: bool = False,
    progress: bool | None = None,
    timeout: float | None = None,
) -> int:
    """Stream a dataset into a table, and return the number of items. A ratio limiter does not hold it.

    If it fails, the items that went in are taken back; an error's `inserted` counts those that had to stay.

    Args:
        source: A `Dataset`, or what `open_dataset` takes; it also documents `fields`, `split`, `episodes` and
            `max_episode_steps`.
        item: Recognise episodes, and make items of this kind as an env writer would. Without it, each row is an item.
        transform: A function from a batch of rows to the batch to store. With `item` it gets a dict of obs, action,
            reward, terminated, truncated, next_obs and perhaps extras, and must keep the rows and their flags.
        priorities: A number, an array with one for each item, a function of a batch of items or, without `item`, the
            name of a column. By default an export's own, or else the largest live priority.
        evict: Let the load push items out. Without it, a dataset that exceeds the table's free room is refused.
        progress: Whether to show it; by default, if standard error is a terminal.
        timeout: For each wait for the service.
    """
    if item is not None and (not isinstance(item, ItemKind) or type(item) is ItemKind):
        raise InvalidInputError(f"item must be a kind such as rc.Transitions(), got {item!r}")
    if transform is not None and not callable(transform):
        raise InvalidInputError(f"transform must be a function of a batch of rows, got {transform!r:.100}")
    with contextlib.ExitStack() as stack:
        if not isinstance(source, Dataset):
            source = Dataset(source, fields=fields, split=split, episodes=episodes, max_episode_steps=max_episode_steps)
            stack.enter_context(source)
        elif (fields, split, episodes, max_episode_steps) != (None, None, False, None):
            raise InvalidInputError("for an open dataset, give fields, split and the episode options to open_dataset")
        with Intake(client, table, evict, timeout) as intake, naming(source.name):
            rows = source._count(as_steps=item is not None)
            shown = Progress(f"loading {table!r}", "rows", rows, progress)
            if item is None:
                _load_rows(source, intake, rows, transform, _Priorities(priorities), shown)
            else:
                _load_steps(source, intake, rows, item, transform, _Priorities(priorities), shown)
            intake.check_nothing_evicted()
        return intake.count


class _Priorities:
    """The `priorities` argument, dealt out to batch after batch."""

    def __init__(self, given: Any) -> None:
        self.given, self._used = given, 0
        self.column = given if isinstance(given, str) else None
        self.array: np.ndarray | None = None
        if given is not None and self.column is None and not callable(given):
            array = arrays.to_numpy(given, "priorities")
            if array.dtype.kind not in "fiubV" or array.size != (array.shape or (1,))[0]:
                raise InvalidInputError(f"priorities must be a number for each item, got {array.dtype}{array.shape}")
            check_priorities(array.reshape(-1))
            self.array = array.reshape(-1) if array.ndim else None

    def check_count(self, items: int) -> None:
        if self.array is not None and len(self.array) != items:
            raise InvalidInputError(f"got {len(self.array):,} priorities for {items:,} items")

    def __call__(self, items: Any) -> Any:
        if callable(self.given):
            return self.given(items)
        count = count_rows(items)
        if self.array is None:
            return np.full(count, float(self.given))
        self._used += count
        if self._used > len(self.array):
            raise InvalidInputError(f"got {len(self.array):,} priorities, but there are more items")
        return self.array[self._used - count : self._used]


def _load_rows(
    dataset: Dataset, intake: Intake, rows: int | None, transform: Transform, priorities: _Priorities, shown: Progress
) -> None:
    declared = None
    if dataset.format == "export" and dataset.fields is not None:
        declared = Signature.of_spec(dataset.fields)
    if rows and transform is None:
        signature = intake.info.signature or (dataset.fields if intake.info.max_bytes else None)
        known = None if signature is None else Signature.of_spec(signature)
        intake.check_room(rows, item_bytes=known.nbytes if known and not known.ragged else 0)
        priorities.check_count(rows)
    elif rows and rows > intake.room:  # the transform may leave rows out
        intake.check_room(sum(count_rows(_transformed(data, transform, copy=True)) for data, _ in dataset._rows()))
    with shown:
        for data, own in dataset._rows(priorities.column):
            count = count_rows(data)
            data = _transformed(data, transform, copy=dataset.format in ("arrays", "batches"))
            if kept := count if transform is None else count_rows(data):
                if priorities.given is not None and priorities.column is None:
                    own = priorities(data)
                elif own is not None and kept != count:
                    raise InvalidInputError("a transform that changes the number of rows needs priorities= to match")
                intake.insert(data, own, declared)
                intake.check_nothing_evicted()
            shown.advance(count)
    priorities.check_count(intake.count)


def _transformed(data: Any, transform: Transform, copy: bool) -> Any:
    """`copy` keeps a transform that works in place from changing the caller's arrays."""
    if transform is None:
        return data
    result = transform(map_leaves(lambda array: array.copy() if copy or not array.flags.writeable else array, data))
    if result is None:
        raise InvalidInputError("transform returned None: it must return the batch")
    return map_leaves(arrays.to_numpy, result)


def _load_steps(
    dataset: Dataset,
    intake: Intake,
    rows: int | None,
    kind: ItemKind,
    transform: Transform,
    priorities: _Priorities,
    shown: Progress,
) -> None:
    if priorities.column is not None:
        raise InvalidInputError("with item=, priorities cannot be a column: give a function of a batch of items")
    if priorities.given is not None:
        kind = dataclasses.replace(kind, priority=priorities)
    # At most one item ends at each step or, where windows run across episodes, at each final observation too.
    most = rows and rows * (1 + getattr(kind, "across_episodes", False))
    if most and (most > intake.room or priorities.array is not None):
        with ItemCounter(kind) as counter:
            for steps, _ in dataset._steps():
                counter.add(steps)
        intake.check_room(counter.count)
        priorities.check_count(counter.count)
    is_watched = rows is None and intake.room < np.inf  # an iterator is counted as it goes
    with contextlib.ExitStack() as stack:
        stack.enter_context(shown)
        options: dict[str, Any] = {"on_keys": lambda _, keys: intake.note(keys), "timeout": intake.timeout}
        writer = stack.enter_context(FlatWriter(intake.client._state, {intake.table: kind}, **options))
        counter = stack.enter_context(ItemCounter(kind if is_watched else Transitions()))
        for steps, count in dataset._steps():
            if len(steps["first"]):
                if is_watched:
                    intake.check_room(counter.add(steps), so_far=True)
                writer.write(**_conformed(_transformed_steps(steps, transform), intake.info.signature, kind))
                intake.check_nothing_evicted()
            shown.advance(count)
        intake.check_room(counter.finish(), so_far=True)
    priorities.check_count(intake.count)


def _transformed_steps(steps: Steps, transform: Transform) -> Steps:
    if transform is None:
        return steps
    result = _transformed({key: each for key, each in steps.items() if key != "first"}, transform, copy=True)
    if not isinstance(result, Mapping) or result.keys() - {"extras"} != _STEP_FIELDS:
        raise InvalidInputError(f"with item=, transform must return a dict of {sorted(_STEP_FIELDS)}, and any extras")
    ends = [np.logical_or(each["terminated"], each["truncated"]) for each in (steps, result)]
    if not np.array_equal(*ends):
        raise InvalidInputError("with item=, transform must keep the rows, and where each episode ends")
    return {**result, "first": steps["first"]}


def _conformed(steps: Steps, signature: Any, kind: ItemKind) -> Steps:
    """With the table's dtypes, and discrete actions that were saved as a column made plain."""
    wanted = signature if isinstance(signature, Mapping) else {}
    action, field = steps["action"], wanted.get("action")
    if isinstance(action, np.ndarray) and action.shape[1:] == (1,):
        time_axes = not isinstance(kind, Transitions)
        if len(field.shape) == time_axes if isinstance(field, Field) else action.dtype.kind in "iub":
            steps = {**steps, "action": action[:, 0]}
    for key, like in (("obs", "obs"), ("next_obs", "obs"), ("action", "action"), ("extras", "extras")):
        if key in steps and like in wanted:
            steps = {**steps, key: _cast(key, steps[key], leaves_of(wanted[like]))}
    return steps


def _cast(key: str, nest: Any, fields: Mapping[str, Field]) -> Any:
    """Fields that the table lacks are left for it to refuse."""
    columns = [
        arrays.cast(array, fields[name].dtype, f"{key}/{name}".rstrip("/")) if name in fields else array
        for name, array in leaves_of(nest).items()
    ]
    return tree.builder(tree.flatten(nest)[0])(columns)
