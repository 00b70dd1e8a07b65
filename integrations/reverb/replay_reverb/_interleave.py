"""An `interleave` or a `flat_map` over replay datasets, rebuilt so that it draws only what is asked for.

A user's function is called again now or never: later, its variables may have other values.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from replay_reverb import _graph, _pipeline
from replay_reverb._pipeline import Pipeline, reads_replay
from replay_tf._autograph import as_tf_data_calls, unconverted
from replay_tf._read_ahead import without_read_ahead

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
        deterministic = _graph.options_of(inputs).deterministic
    _, traced = _graph.traced_function(built)
    in_order = deterministic is not False or num_parallel_calls is None or not reads_replay(traced)
    rebuilt = _from_known_inputs(built, inputs, map_func, cycle_length, block_length, in_order)
    if rebuilt is None and num_parallel_calls is None:
        rebuilt = built
    elif rebuilt is None and in_order:
        rebuilt = plain(inputs, map_func, cycle_length, block_length, name=name)
    elif rebuilt is None:
        make_dataset = as_tf_data_calls(map_func)
        take_turns = unconverted(lambda *element: _pipeline.turns(make_dataset(*element), 1))
        rebuilt = _pipeline.flatten(plain(inputs, take_turns, cycle_length))
    return Pipeline(without_read_ahead(rebuilt))


def _from_known_inputs(
    built: Any, inputs: Any, map_func: Any, cycle_length: Any, block_length: Any, in_order: bool
) -> Any:
    """Builds the inner datasets outside the interleave, where a later `batch` can see them. None if it can't."""
    graph, traced = _graph.traced_function(built)
    base, steps = _graph.split(inputs)
    once = _graph.repeated_for_ever(base)
    if once is not None:
        base, earlier_steps = _graph.split(once)
        steps = earlier_steps + steps
    elements = _graph.known_elements(base, _MOST_INPUTS)
    cycle_length = tf.get_static_value(tf.data.AUTOTUNE if cycle_length is None else cycle_length)
    block_length = tf.get_static_value(1 if block_length is None else block_length)
    if not elements or cycle_length is None or block_length is None:
        return None
    if any(map(_graph.is_map, steps)) or not _graph.only_builds_datasets(graph):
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
    are_copies = not _graph.uses_its_input(graph) or all(_same(element, elements[0]) for element in elements)
    if are_copies and _pipeline.has_no_position(traced, may_time_out=all_open_at_once):
        return _graph.apply(steps, dataset_for(elements[0]))

    if all_open_at_once and len(elements) <= _MOST_DISTINCT_INPUTS and _pipeline.can_group(traced):
        datasets = [dataset_for(elements[0])] * len(elements) if are_copies else list(map(dataset_for, elements))
        if all(map(_pipeline.can_group, datasets)):
            cycle = _pipeline.Cycle(datasets, int(block_length), in_order)
            return _graph.apply(steps, Pipeline(_pipeline.cycle_through(cycle, 1), cycle))
    return None


def _same(one: Any, other: Any) -> bool:
    return all(np.array_equal(a, b) for a, b in zip(tf.nest.flatten(one), tf.nest.flatten(other)))
