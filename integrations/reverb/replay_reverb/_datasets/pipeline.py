"""A dataset that reads replay tables, and how it draws a batch's rows together though steps stand before `batch`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from replay_reverb import _install
from replay_reverb._datasets import graph, ops
from replay_reverb._datasets.reader import TableSource
from replay_tf.autograph import unconverted
from replay_tf.read_ahead import stages


@dataclasses.dataclass(frozen=True, eq=False)
class BatchRecipe:
    """Says that a pipeline is `dataset.batch(rows, drop_remainder)`, whatever ops it was built from."""

    dataset: Any
    rows: int
    drop_remainder: bool


# The recipe of an interleave that was rebuilt: gives its elements for a consumer that takes that many at a time.
Regroup = Callable[[int], Any]


class Pipeline(tf.compat.v1.data.Dataset):
    """Stands for a dataset that reads a replay table. Like Reverb's, it has the methods of both TensorFlow 1 and 2.

    Its own methods do without `install()` what they can. `recipe`, if given, says how the dataset was made, in place of
    the ops that it consists of.
    """

    def __init__(self, dataset: Any, recipe: TableSource | BatchRecipe | Regroup | None = None) -> None:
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
        if _install.should_warn() and graph.is_tracing_parallel_interleave():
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
        recipe = batch_recipe(self, batch_size, drop_remainder)
        if recipe is None:
            return Pipeline(graph.plain_batch(self, batch_size, drop_remainder, name=name))
        base, steps = graph.split(self)
        if isinstance(base, TableSource) and (base.has_fixed_shapes or not any(map(graph.is_map, steps))):
            batches = graph.apply_to_batches(steps, ops.batches(base, recipe.rows, recipe.drop_remainder))
            if batches is not None:
                return Pipeline(batches, recipe)
        rows = in_groups(self, recipe.rows, recipe.drop_remainder)
        return Pipeline(graph.plain_batch(rows, batch_size, drop_remainder, name=name), recipe)

    @unconverted
    def prefetch(self, buffer_size: Any, name: str | None = None) -> Pipeline:
        """As `tf.data.Dataset.prefetch`, which makes batches stale. After `install()` it does nothing."""
        if _install.should_warn():
            _install.warn_of_stale("prefetch", "drop the prefetch")
        return Pipeline(super().prefetch(buffer_size, name))


def reads_replay(dataset: Any) -> bool:
    """Whether any of the dataset's elements come from a replay table."""
    return any(isinstance(stage, Pipeline) for stage in stages(dataset))


def batch_recipe(dataset: Any, batch_size: Any, drop_remainder: Any) -> BatchRecipe | None:
    """The recipe for these arguments of `batch`, or None unless they are valid, and known now."""
    rows = tf.get_static_value(batch_size)
    drop = tf.get_static_value(drop_remainder)
    if rows is None or drop is None or rows < 1:
        return None
    return BatchRecipe(dataset, int(rows), bool(drop))


def in_groups(dataset: Any, rows: Any, drop_remainder: bool) -> Any:
    """The same elements, for a consumer that takes `rows` of them at a time. No draw reaches beyond those.

    Where we can't tell how many rows of a table that takes, they are still drawn one by one.
    """
    base, steps = graph.split(dataset)
    if isinstance(base, TableSource):
        grouped = ops.rows_in_groups(base, rows, drop_remainder)
    elif callable(base) and isinstance(rows, int):
        grouped = base(rows)
    elif (members := graph.zipped(base)) is not None:
        grouped = tf.data.Dataset.zip(tree.map_structure(lambda each: in_groups(each, rows, drop_remainder), members))
    elif (mix := graph.mixed(base)) and all(can_group(each) and has_no_position(each) for each in mix[1]):
        grouped = _mix_in_groups(*mix, rows)
    else:
        return dataset
    return graph.apply(steps, grouped)


def can_group(dataset: Any) -> bool:
    """Whether the dataset has an element for each row of one table."""
    return isinstance(graph.split(dataset)[0], TableSource)


def has_no_position(dataset: Any, may_time_out: bool = False) -> bool:
    """Whether any iterator of the dataset can stand in for any other.

    One can't if it counts its elements, as `take` and `max_samples` do, or keeps an item's later steps. Nor can one
    that ends at a timeout, unless `may_time_out`.
    """
    base, _ = graph.split(dataset)
    if isinstance(base, TableSource):
        return not base.timesteps and base.max_items == math.inf and (may_time_out or base.timeout == math.inf)
    if isinstance(base, BatchRecipe):
        members = [base.dataset]
    elif (nest := graph.zipped(base)) is not None:
        members = tree.flatten(nest)
    elif (mix := graph.mixed(base)) and graph.is_random_choice(mix[0]):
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

    return Pipeline(graph.plain_flat_map(choices.batch(rows), group))
