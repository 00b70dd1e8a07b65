"""A dataset that reads replay tables, and how it draws a batch's rows together though steps stand before `batch`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from replay_reverb import _graph, _install, _source
from replay_reverb._reader import TableSource
from replay_tf._autograph import unconverted
from replay_tf._read_ahead import stages


@dataclasses.dataclass(frozen=True, eq=False)
class Batched:
    """The recipe of `dataset.batch(rows, drop_remainder)`."""

    dataset: Any
    rows: int
    drop_remainder: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Cycle:
    """The recipe of an interleave whose datasets are all known, and all open at once."""

    datasets: list[Any]
    block_length: int
    in_order: bool  # or else a dataset whose table holds it up loses its turn


class Pipeline(tf.compat.v1.data.Dataset):
    """Stands for a dataset that reads a replay table. Like Reverb's, it has the methods of both TensorFlow 1 and 2.

    Its own methods do without `install()` what they can. `recipe`, if given, says how the dataset was made, in place of
    the ops that it consists of.
    """

    def __init__(self, dataset: Any, recipe: TableSource | Batched | Cycle | None = None) -> None:
        self._dataset = dataset
        self._recipe = recipe
        super().__init__()

    def _as_variant_tensor(self) -> Any:
        return self._dataset._variant_tensor

    def _inputs(self) -> list[Any]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        """The shapes and dtypes of one element."""
        # An interleave asks this of the dataset that its function returns, wherever that was built.
        if _install.should_warn() and _graph.is_tracing_parallel_interleave():
            _install.warn_of_stale("a parallel interleave", "drop num_parallel_calls")
        return self._dataset.element_spec

    @unconverted
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Pipeline:
        """As `tf.data.Dataset.map`, whose later arguments vary by version. A `batch` after it is still one request."""
        return Pipeline(super().map(map_func, num_parallel_calls, deterministic, *args, **kwargs))

    @unconverted
    def with_options(self, options: tf.data.Options, name: str | None = None) -> Pipeline:
        """As `tf.data.Dataset.with_options`. A `batch` after it is still one request."""
        return Pipeline(super().with_options(options, name))

    @unconverted
    def batch(
        self,
        batch_size: Any,
        drop_remainder: Any = False,
        num_parallel_calls: Any = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """As `tf.data.Dataset.batch`, with each batch drawn in one request, when it is asked for: never in parallel."""
        return batch(self, batch_size, drop_remainder, name)

    @unconverted
    def prefetch(self, buffer_size: Any, name: str | None = None) -> Pipeline:
        """As `tf.data.Dataset.prefetch`, which makes batches stale. After `install()` it does nothing."""
        if _install.should_warn():
            _install.warn_of_stale("prefetch", "drop the prefetch")
        return Pipeline(super().prefetch(buffer_size, name))


def reads_replay(dataset: Any) -> bool:
    """Whether any of the dataset's elements come from a replay table."""
    return any(isinstance(stage, Pipeline) for stage in stages(dataset))


def batch_recipe(dataset: Any, batch_size: Any, drop_remainder: Any) -> Batched | None:
    """The recipe for these arguments of `batch`, or None unless they are valid, and known now."""
    rows = tf.get_static_value(batch_size)
    drop = tf.get_static_value(drop_remainder)
    if rows is None or drop is None or rows < 1:
        return None
    return Batched(dataset, int(rows), bool(drop))


def batch(dataset: Any, batch_size: Any, drop_remainder: Any, name: str | None) -> Pipeline:
    """As `dataset.batch`, with each batch drawn in as few requests as the pipeline allows."""
    recipe = batch_recipe(dataset, batch_size, drop_remainder)
    if recipe is not None:
        base, steps = _graph.split(dataset)
        if isinstance(base, TableSource) and (base.has_fixed_shapes or not any(map(_graph.is_map, steps))):
            batches = _graph.apply_to_batches(steps, _source.batches(base, recipe.rows, recipe.drop_remainder))
            if batches is not None:
                return Pipeline(batches, recipe)
        dataset = in_groups(dataset, recipe.rows, recipe.drop_remainder)
    return Pipeline(_graph.plain_batch(dataset, batch_size, drop_remainder, name=name), recipe)


def in_groups(dataset: Any, rows: Any, drop_remainder: bool) -> Any:
    """The same elements, for a consumer that takes `rows` of them at a time. No draw reaches beyond those.

    Where we can't tell how many rows of a table that takes, they are still drawn one by one.
    """
    base, steps = _graph.split(dataset)
    if isinstance(base, TableSource):
        grouped = _source.rows_in_groups(base, rows, drop_remainder)
    elif isinstance(base, Cycle) and isinstance(rows, int):
        grouped = cycle_through(base, rows)
    elif (members := _graph.zipped(base)) is not None:
        grouped = tf.data.Dataset.zip(tree.map_structure(lambda each: in_groups(each, rows, drop_remainder), members))
    elif (mix := _graph.mixed(base)) and all(can_group(each) and has_no_position(each) for each in mix[1]):
        grouped = _mix_in_groups(*mix, rows)
    else:
        return dataset
    return _graph.apply(steps, grouped)


def can_group(dataset: Any) -> bool:
    """Whether the dataset has an element for each row of one table."""
    return isinstance(_graph.split(dataset)[0], TableSource)


def has_no_position(dataset: Any, may_time_out: bool = False) -> bool:
    """Whether any iterator of the dataset can stand in for any other.

    One can't if it counts its elements, as `take` and `max_samples` do, or keeps an item's later steps. Nor can one
    that ends at a timeout, unless `may_time_out`.
    """
    base, _ = _graph.split(dataset)
    if isinstance(base, TableSource):
        return not base.timesteps and base.max_items == math.inf and (may_time_out or base.timeout == math.inf)
    if isinstance(base, Batched):
        members = [base.dataset]
    elif (nest := _graph.zipped(base)) is not None:
        members = tree.flatten(nest)
    elif (mix := _graph.mixed(base)) and _graph.is_random_choice(mix[0]):
        members = mix[1]
    else:
        return False
    return all(has_no_position(member, may_time_out) for member in members)


def _mix_in_groups(choices: Any, datasets: list[Any], rows: Any) -> Any:
    """Makes a group's choices first, so that a new iterator can ask each table for its share at once."""

    @unconverted
    def group(chosen: Any) -> Any:
        members = []
        for index, dataset in enumerate(datasets):
            share = tf.math.count_nonzero(tf.equal(chosen, index))
            members.append(in_groups(dataset, share, drop_remainder=False))
        return tf.data.Dataset.choose_from_datasets(members, tf.data.Dataset.from_tensor_slices(chosen))

    return Pipeline(_graph.plain_flat_map(choices.batch(rows), group))


def cycle_through(cycle: Cycle, rows: int) -> Any:
    """The interleaved elements, for a consumer that takes `rows` of them at a time."""
    count = len(cycle.datasets)
    if not cycle.in_order:
        # Every turn must end within a group, whichever datasets lose theirs.
        share = next(size for size in range(max(rows // count, 1), 0, -1) if rows % size == 0)
        return flatten(_round_robin(_each(cycle.datasets, lambda dataset: turns(dataset, share)), 1))
    members = cycle.datasets
    if rows > count and rows % (count * cycle.block_length) == 0:
        members = _each(members, lambda dataset: in_groups(dataset, rows // count, drop_remainder=False))
    return _round_robin(members, cycle.block_length)


def _each(datasets: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    """`change` of each dataset. That is slow, so one that stands in the list several times is changed once."""
    changed = {key: change(dataset) for key, dataset in {id(dataset): dataset for dataset in datasets}.items()}
    return [changed[id(dataset)] for dataset in datasets]


def _round_robin(datasets: list[Any], block_length: int) -> Any:
    """`block_length` elements of each dataset in turn, until all have ended."""
    order = tf.repeat(tf.range(len(datasets), dtype=tf.int64), block_length)
    choices = tf.data.Dataset.from_tensor_slices(order).repeat()
    return tf.data.Dataset.choose_from_datasets(datasets, choices, stop_on_empty_dataset=False)


def turns(dataset: Any, rows: int) -> Any:
    """The dataset as a series of small datasets, each empty if the table held up its try.

    Of a pipeline that we can't take apart, each element is a turn, and waits for as long as it takes.
    """
    base, steps = _graph.split(dataset)
    if isinstance(base, TableSource):
        if not base.has_fixed_shapes:
            rows = 1
        return _source.turns(base, rows, False, lambda drawn: _graph.apply(steps, drawn))
    if isinstance(base, Batched):
        source, row_steps = _graph.split(base.dataset)
        if isinstance(source, TableSource) and source.has_fixed_shapes:

            def finish(drawn: Any) -> Any:
                return _graph.apply(steps, _graph.apply(row_steps, drawn).batch(base.rows, base.drop_remainder))

            return _source.turns(source, base.rows, base.drop_remainder, finish)
    if type(dataset.element_spec) is tuple:  # which `map` would spread over the arguments
        return dataset.map(unconverted(lambda *element: tf.data.Dataset.from_tensors(element)))
    return dataset.map(unconverted(lambda element: tf.data.Dataset.from_tensors(element)))


def flatten(datasets: Any) -> Any:
    """The elements of a dataset of datasets."""
    return _graph.plain_flat_map(datasets, unconverted(lambda dataset: dataset))
