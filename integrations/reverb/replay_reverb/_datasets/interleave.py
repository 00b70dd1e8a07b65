"""An `interleave` or a `flat_map` over replay datasets, rebuilt so that it draws only what is asked for.

A user's function is called again now or never: later, its variables may have other values.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from replay_reverb._datasets import graph, ops
from replay_reverb._datasets.pipeline import BatchRecipe, Pipeline, can_group, has_no_position, in_groups, reads_replay
from replay_reverb._datasets.reader import TableSource
from replay_tf.autograph import as_tf_data_calls, unconverted
from replay_tf.read_ahead import without_read_ahead

_MOST_INPUTS = 1024  # that are looked at
_MOST_DISTINCT_INPUTS = 32  # for which a dataset each is built


def flat_map(plain: Callable[..., Any], inputs: Any, map_func: Any, name: str | None = None) -> Any:
    """What replaces `plain`, the method of that name."""
    built = plain(inputs, map_func, name=name)
    if not reads_replay(built):
        return built
    rebuilt = _from_known_inputs(built, inputs, map_func, cycle_length=1, block_length=1, in_order=True)
    return Pipeline(without_read_ahead(built if rebuilt is None else rebuilt))


def interleave(
    plain: Callable[..., Any],
    inputs: Any,
    map_func: Any,
    cycle_length: Any = None,
    block_length: Any = None,
    num_parallel_calls: Any = None,
    deterministic: bool | None = None,
    name: str | None = None,
) -> Any:
    """What replaces `plain`, the method of that name. No thread reads its result ahead."""
    built = plain(inputs, map_func, cycle_length, block_length, num_parallel_calls, deterministic, name=name)
    if not reads_replay(built):
        return built
    if deterministic is None:
        deterministic = graph.options_of(inputs).deterministic
    _, traced = graph.traced_function(built)
    in_order = deterministic is not False or num_parallel_calls is None or not reads_replay(traced)
    rebuilt = _from_known_inputs(built, inputs, map_func, cycle_length, block_length, in_order)
    if rebuilt is None and num_parallel_calls is None:
        rebuilt = built
    elif rebuilt is None and in_order:
        rebuilt = plain(inputs, map_func, cycle_length, block_length, name=name)
    elif rebuilt is None:
        make_dataset = as_tf_data_calls(map_func)
        take_turns = unconverted(lambda *element: _turns(make_dataset(*element), 1))
        rebuilt = _flatten(plain(inputs, take_turns, cycle_length))
    return Pipeline(without_read_ahead(rebuilt))


def _from_known_inputs(
    built: Any, inputs: Any, map_func: Any, cycle_length: Any, block_length: Any, in_order: bool
) -> Any:
    """Builds the inner datasets outside the interleave, where a later `batch` can see them. None if it can't."""
    function, traced = graph.traced_function(built)
    base, steps = graph.split(inputs)
    once = graph.repeated_for_ever(base)
    if once is not None:
        base, earlier_steps = graph.split(once)
        steps = earlier_steps + steps
    elements = graph.known_elements(base, _MOST_INPUTS)
    cycle_length = tf.get_static_value(tf.data.AUTOTUNE if cycle_length is None else cycle_length)
    block_length = tf.get_static_value(1 if block_length is None else block_length)
    if not elements or cycle_length is None or block_length is None:
        return None
    if any(map(graph.is_map, steps)) or not graph.only_builds_datasets(function):
        return None
    if cycle_length == tf.data.AUTOTUNE:
        cycle_length = os.cpu_count() or 1
    all_open_at_once = once is None and len(elements) <= cycle_length

    def dataset_for(element: Any) -> Any:
        spec = inputs.element_spec
        tensors = tf.nest.map_structure(lambda value, leaf: tf.constant(value, leaf.dtype), element, spec)
        arguments = tensors if type(spec) is tuple else (tensors,)
        return as_tf_data_calls(map_func)(*arguments)

    # Copies of one stream of samples add nothing but threads, so one of them stands for all.
    are_copies = not graph.uses_its_input(function) or all(_same(element, elements[0]) for element in elements)
    if are_copies and has_no_position(traced, may_time_out=all_open_at_once):
        return graph.apply(steps, dataset_for(elements[0]))

    if all_open_at_once and len(elements) <= _MOST_DISTINCT_INPUTS and can_group(traced):
        datasets = [dataset_for(elements[0])] * len(elements) if are_copies else list(map(dataset_for, elements))
        if all(map(can_group, datasets)):
            regroup = functools.partial(_cycle_through, datasets, int(block_length), in_order)
            return graph.apply(steps, Pipeline(regroup(1), regroup))
    return None


def _same(one: Any, other: Any) -> bool:
    return all(np.array_equal(a, b) for a, b in zip(tf.nest.flatten(one), tf.nest.flatten(other)))


def _cycle_through(datasets: list[Any], block_length: int, in_order: bool, rows: int) -> Any:
    """The elements of datasets that are all open at once, for a consumer that takes `rows` of them at a time.

    Unless they are `in_order`, a dataset whose table holds it up loses its turn.
    """
    count = len(datasets)
    if not in_order:
        # Every turn must end within a group, whichever datasets lose theirs.
        share = next(size for size in range(max(rows // count, 1), 0, -1) if rows % size == 0)
        return _flatten(_round_robin(_each(datasets, lambda dataset: _turns(dataset, share)), 1))
    if rows > count and rows % (count * block_length) == 0:
        datasets = _each(datasets, lambda dataset: in_groups(dataset, rows // count, drop_remainder=False))
    return _round_robin(datasets, block_length)


def _each(datasets: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    """`change` of each dataset. That is slow, so one that stands in the list several times is changed once."""
    changed = {key: change(dataset) for key, dataset in {id(dataset): dataset for dataset in datasets}.items()}
    return [changed[id(dataset)] for dataset in datasets]


def _round_robin(datasets: list[Any], block_length: int) -> Any:
    """`block_length` elements of each dataset in turn, until all have ended."""
    order = tf.repeat(tf.range(len(datasets), dtype=tf.int64), block_length)
    choices = tf.data.Dataset.from_tensor_slices(order).repeat()
    return tf.data.Dataset.choose_from_datasets(datasets, choices, stop_on_empty_dataset=False)


def _turns(dataset: Any, rows: int) -> Any:
    """The dataset as a series of small datasets, each empty if the table held up its try.

    Of a pipeline that we can't take apart, each element is a turn, and waits for as long as it takes.
    """
    base, steps = graph.split(dataset)
    if isinstance(base, TableSource):
        if not base.has_fixed_shapes:
            rows = 1
        return ops.turns(base, rows, False, lambda drawn: graph.apply(steps, drawn))
    if isinstance(base, BatchRecipe):
        source, row_steps = graph.split(base.dataset)
        if isinstance(source, TableSource) and source.has_fixed_shapes:

            def finish(drawn: Any) -> Any:
                return graph.apply(steps, graph.apply(row_steps, drawn).batch(base.rows, base.drop_remainder))

            return ops.turns(source, base.rows, base.drop_remainder, finish)
    if type(dataset.element_spec) is tuple:  # which `map` would spread over the arguments
        return dataset.map(unconverted(lambda *element: tf.data.Dataset.from_tensors(element)))
    return dataset.map(unconverted(lambda element: tf.data.Dataset.from_tensors(element)))


def _flatten(datasets: Any) -> Any:
    """The elements of a dataset of datasets."""
    return graph.plain_flat_map(datasets, unconverted(lambda dataset: dataset))
