"""Taking tf.data's dataset objects apart, and putting them together again.

TensorFlow has no public way to do that, so what we know of its private attributes is here. The function of a user's
`map` is never traced again later: by then its variables may have other values.
"""

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.autograph import unconverted
from replay_tf.read_ahead import stages

# Before `install` replaces them: `patches` imports this module first.
plain_batch = tf.compat.v2.data.Dataset.batch
plain_flat_map = tf.compat.v2.data.Dataset.flat_map

# Ops that give a row exactly the same values whether they run on it alone or on its batch.
_EXACT_IN_BATCHES = {
    "Placeholder", "Const", "Identity", "NoOp", "Cast", "Shape", "Reshape", "ExpandDims", "Squeeze", "Transpose",
    "StridedSlice", "Pack", "ConcatV2", "Tile", "BroadcastTo", "Fill", "AddV2", "Sub", "Mul",
}  # fmt: skip


def _kind(dataset: Any) -> str:
    return type(dataset).__name__


def is_map(stage: Any) -> bool:
    """Whether `map` made this dataset."""
    return _kind(stage) in ("_MapDataset", "_ParallelMapDataset", "_SequentialMap")


def split(dataset: Any) -> tuple[Any, list[Any]]:
    """What lies under the dataset's last `map`s and `with_options`, and those steps in order.

    The first is the `recipe` of a `Pipeline` that has one, and otherwise a dataset.
    """
    steps: list[Any] = []
    while getattr(dataset, "_recipe", None) is None:
        if hasattr(dataset, "_recipe") or _kind(dataset) == "DatasetV1Adapter":
            dataset = dataset._dataset
        elif is_map(dataset) or _kind(dataset) == "_OptionsDataset":
            steps.insert(0, dataset)
            dataset = dataset._input_dataset
        else:
            return dataset, steps
    return dataset._recipe, steps


def options_of(dataset: Any) -> Any:
    """As `dataset.options()`, which runs an op, and logs a warning in a graph."""
    return dataset._options_attr


def apply(steps: Sequence[Any], dataset: Any) -> Any:
    """Applies the steps that `split` gave to another dataset of the same elements. Parallel maps become sequential."""
    for step in steps:
        dataset = _SequentialMap(dataset, step) if is_map(step) else dataset.with_options(options_of(step))
    return dataset


def apply_to_batches(steps: Sequence[Any], batches: Any) -> Any:
    """The batches as if the steps had come before the batching, or None if some map must run row by row."""
    for step in steps:
        batches = _map_batches(batches, step) if is_map(step) else batches.with_options(options_of(step))
        if batches is None:
            break
    return batches


class _SequentialMap(tf.compat.v2.data.Dataset):
    """The function that was traced for another dataset's `map`, applied with no thread of its own."""

    def __init__(self, source: Any, mapped: Any) -> None:
        self._input_dataset = source
        self._map_func = mapped._map_func
        self._preserve_cardinality = mapped._preserve_cardinality
        function = self._map_func.function
        variant = tf.raw_ops.MapDataset(
            input_dataset=source._variant_tensor,
            other_arguments=function.captured_inputs,
            f=function,
            preserve_cardinality=self._preserve_cardinality,
            # Handing a row's small ops to a thread pool costs several times as much as running them.
            use_inter_op_parallelism=not _can_run_on_one_thread(function.graph),
            **self._flat_structure,
        )
        super().__init__(variant)

    def _inputs(self) -> list[Any]:
        return [self._input_dataset]

    def _functions(self) -> list[Any]:
        return [self._map_func]

    @property
    def element_spec(self) -> Any:
        return self._map_func.output_structure


def _can_run_on_one_thread(graph: Any) -> bool:
    """Whether the single-threaded executor takes the graph. It refuses some control flow, and other devices' state."""
    for op in graph.get_operations():
        calls_functions = any(attribute.type in ("func", "list(func)") for attribute in op.op_def.attr)
        if calls_functions or (op.op_def.is_stateful and op.type != "Assert"):
            return False
    return True


def _map_batches(batches: Any, mapped: Any) -> Any:
    """The batches with a map's function applied to each row, in one run. None unless that is sure to give the same."""
    function = mapped._map_func.function
    specs = tf.nest.flatten(mapped.element_spec)
    if function.captured_inputs or not {op.type for op in function.graph.get_operations()} <= _EXACT_IN_BATCHES:
        return None
    if not specs or not all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs):
        return None

    @unconverted
    def for_all_rows(*batch: Any) -> Any:
        columns = tf.nest.flatten(batch)
        results = tf.vectorized_map(unconverted(lambda row: function(*row)), columns, fallback_to_while_loop=False)
        shapes = [columns[0].shape[:1].concatenate(spec.shape) for spec in specs]
        return tf.nest.pack_sequence_as(mapped.element_spec, list(map(tf.ensure_shape, results, shapes)))

    try:
        return batches.map(for_all_rows)
    except ValueError:  # an op has no batched form for these inputs, such as a slice whose bounds are a row's
        return None


def zipped(dataset: Any) -> Any:
    """The nest of datasets that were zipped, or None for any other dataset."""
    if _kind(dataset) != "_ZipDataset":
        return None
    return dataset._datasets


def mixed(dataset: Any) -> tuple[Any, list[Any]] | None:
    """The choices and the datasets of `sample_from_datasets` or `choose_from_datasets`; None for any other dataset."""
    if _kind(dataset) != "_DirectedInterleaveDataset":
        return None
    return dataset._selector_input, dataset._data_inputs


def is_random_choice(choices: Any) -> bool:
    """Whether these are the endless choices of `sample_from_datasets` with fixed weights."""
    while inputs := choices._inputs():
        if len(inputs) > 1:
            return False
        choices = inputs[0]
    return _kind(choices) == "_RandomDataset"


def known_elements(dataset: Any, most: int) -> list[Any] | None:
    """The elements of a `range` or of constant tensors, as NumPy nests, if there are at most `most`. Runs nothing."""
    if _kind(dataset) == "_RangeDataset":
        bounds = [tf.get_static_value(getattr(dataset, name)) for name in ("_start", "_stop", "_step")]
        if any(bound is None for bound in bounds) or len(range(*bounds)) > most:
            return None
        return list(np.arange(*bounds, dtype=dataset.element_spec.dtype.as_numpy_dtype))
    if _kind(dataset) not in ("_TensorSliceDataset", "_TensorDataset"):
        return None
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return None
    columns = [tf.get_static_value(tensor) for tensor in dataset._tensors]
    if any(column is None for column in columns):
        return None
    if _kind(dataset) == "_TensorDataset":
        return [tf.nest.pack_sequence_as(dataset.element_spec, columns)]
    if len(columns[0]) > most:
        return None
    return [tf.nest.pack_sequence_as(dataset.element_spec, list(row)) for row in zip(*columns)]


def repeated_for_ever(dataset: Any) -> Any:
    """The dataset on which `repeat()` was called, or None for any other dataset."""
    if _kind(dataset) == "_RepeatDataset" and tf.get_static_value(dataset._count) == -1:
        return dataset._input_dataset
    return None


def traced_function(interleaved: Any) -> tuple[Any, Any]:
    """The graph of the function of an `interleave` or a `flat_map`, and the dataset that it returned when traced."""
    stage = next(stage for stage in stages(interleaved) if hasattr(stage, "nested_datasets"))
    return stage._map_func.function.graph, stage.nested_datasets[0]


def uses_its_input(graph: Any) -> bool:
    """Whether a traced function reads any of its arguments."""
    arguments = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
    return any(argument.consumers() for argument in arguments)


def only_builds_datasets(graph: Any) -> bool:
    """Whether a traced function gives the same dataset whenever it is called: it draws no random number, say."""
    stateful = [op.type for op in graph.get_operations() if op.op_def.is_stateful]
    return all("Dataset" in name or name.startswith("Dummy") for name in stateful)


def is_tracing_parallel_interleave() -> bool:
    """Whether the caller runs inside the function of a parallel `interleave`."""
    constructors = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    return any("ParallelInterleave" in _kind(frame.f_locals.get("self")) for frame in constructors)
