"""Items by rule: the module that is reached as `reverb.structured`. It builds a `StructuredWriter`'s configs."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NewType

import tree

from replay_reverb import _structure_codec
from replay_reverb._rules import StructuredWriter, offsets
from replay_reverb._specs import LeafSpec, Shape, dtype_of, shape_of
from replay_reverb._structures import Path
from replay_reverb.cc import patterns_pb2

__all__ = [
    "Condition",
    "ConditionProto",
    "Config",
    "Pattern",
    "PatternTransform",
    "ReferenceStep",
    "StructuredWriter",
    "constant_priority_fn",
    "create_config",
    "create_reference_step",
    "infer_signature",
    "pattern_from_transform",
    "td_error",
    "unpack_pattern",
]

Config = patterns_pb2.StructuredWriterConfig
"""The rule for one kind of item, as `create_config` makes it."""
ConditionProto = patterns_pb2.Condition
"""A condition of a config, as a comparison on a `Condition` makes it."""
Pattern = Any
"""A nest that says which steps of which columns an item takes."""
ReferenceStep = NewType("ReferenceStep", Any)  # type: ignore[valid-newtype]
"""A stand-in for a step, whose fields are indexed to make a pattern."""
PatternTransform = Callable[[ReferenceStep], Pattern]
"""A function from a reference step to a pattern."""


def _number_leaves(structure: Any, make: Callable[[int], Any]) -> Any:
    count = itertools.count()
    return tree.map_structure(lambda _: make(next(count)), structure)


class _ColumnReference:
    """Stands for one column's history; indexing it gives a leaf of a pattern."""

    def __init__(self, column: int) -> None:
        self._column = column

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return patterns_pb2.PatternNode(
                flat_source_index=self._column, start=key.start, stop=key.stop, step=key.step
            )
        if isinstance(key, int):
            return patterns_pb2.PatternNode(flat_source_index=self._column, stop=key)
        raise ValueError(f"a reference step takes an int or a slice, not {key!r}")


def create_reference_step(step_structure: Any) -> Any:
    """`step_structure` with leaves to index from the end, as in `step["obs"][-3:]`."""
    return _number_leaves(step_structure, _ColumnReference)


def pattern_from_transform(step_structure: Any, transform: Callable[[Any], Any]) -> Any:
    """The pattern that `transform` makes from a reference step."""
    return transform(create_reference_step(step_structure))


def constant_priority_fn(value: float) -> Any:
    """Gives every item the priority `value`."""
    return patterns_pb2.Priority(constant_fn={"value": value})


def td_error(max_priority_weight: float, step_structure: Any, get_field_from_step_fn: Callable[[Any], Any]) -> Any:
    """Gives an item the priority `w * max|e| + (1 - w) * mean|e|`, for `w = max_priority_weight`.

    `get_field_from_step_fn` picks the field `e` out of a step. The pattern must include it.
    """
    column = get_field_from_step_fn(_number_leaves(step_structure, int))
    return patterns_pb2.Priority(td_error={"max_priority_weight": max_priority_weight, "flat_source_index": column})


def create_config(pattern: Any, table: str, conditions: Sequence[Any] = (), priority: Any = None) -> Any:
    """A rule: whenever all `conditions` hold, write `pattern` to `table` (at priority 1)."""
    outline = _structure_codec.encode(tree.map_structure(lambda _: None, pattern))
    return Config(
        table=table,
        flat=tree.flatten(pattern),
        pattern_structure=json.dumps(outline),
        conditions=conditions,
        priority=constant_priority_fn(1.0) if priority is None else priority,
    )


def unpack_pattern(config: Any) -> Any:
    """The pattern that `config` was made from."""
    if config.HasField("pattern_structure"):
        outline = _structure_codec.decode(json.loads(config.pattern_structure))
        return tree.unflatten_as(outline, list(config.flat))
    return list(config.flat)


def infer_signature(configs: Sequence[Any], step_spec: Any) -> Any:
    """The signature of the one table that `configs` write to, given the spec of a step.

    The leaves are `tf.TensorSpec`, or `replay_core.Field` where TensorFlow is not installed.
    A leading size that differs between configs is `None`.
    """
    if not configs:
        raise ValueError("At least one config must be provided.")
    if len({config.pattern_structure for config in configs}) > 1:
        raise ValueError("All configs must have exactly the same pattern_structure.")
    tables = sorted({config.table for config in configs})
    if len(tables) > 1:
        raise ValueError(f"All configs must target the same table but provided configs included {', '.join(tables)}.")
    columns = tree.flatten(step_spec)
    pattern = unpack_pattern(configs[0])
    specs = [
        _merged_spec(path, [config.flat[index] for config in configs], columns).public()
        for index, (path, _) in enumerate(tree.flatten_with_path(pattern))
    ]
    return tree.unflatten_as(pattern, specs)


def _merged_spec(path: Path, nodes: list[Any], columns: list[Any]) -> LeafSpec:
    dtypes = [dtype_of(columns[node.flat_source_index].dtype) for node in nodes]
    if len(set(dtypes)) > 1:
        raise ValueError(f"Configs produce trajectories with multiple dtypes at {path}. Got {dtypes}.")
    shapes = [_selected_shape(node, columns[node.flat_source_index]) for node in nodes]
    shape = shapes[0]
    if len(set(shapes)) > 1:
        tails = {each[1:] if each else None for each in shapes}
        tail = tails.pop()
        if tails or tail is None:
            raise ValueError(f"Configs produce trajectories with incompatible shapes at {path}. Got {shapes}.")
        shape = (None, *tail)
    return LeafSpec(shape, dtypes[0], "/".join(map(str, path)), tensorflow=True)


def _selected_shape(node: Any, column: Any) -> Shape:
    shape = shape_of(column.shape)
    if shape is None or not node.HasField("start"):
        return shape
    return (len(offsets(node)), *shape)


class _Quantity:
    """The left side of a condition; comparing it with an int gives the condition."""

    def __init__(self, modulus: int | None = None, **source: Any) -> None:
        self._modulus = modulus
        self._source = source

    def _equals(self, value: int, inverse: bool) -> Any:
        if self._modulus is None:
            return ConditionProto(eq=int(value), inverse=inverse, **self._source)
        remainder = {"mod": self._modulus, "eq": int(value)}
        return ConditionProto(mod_eq=remainder, inverse=inverse, **self._source)

    def _at_least(self, value: int, inverse: bool) -> Any:
        if self._modulus is not None:
            raise ValueError("a remainder can only be compared with == or !=")
        return ConditionProto(ge=value, inverse=inverse, **self._source)

    def __mod__(self, modulus: int) -> _Quantity:
        return _Quantity(modulus, **self._source)

    def __eq__(self, value: Any) -> Any:
        return self._equals(value, inverse=False)

    def __ne__(self, value: Any) -> Any:
        return self._equals(value, inverse=True)

    def __ge__(self, value: int) -> Any:
        return self._at_least(value, inverse=False)

    def __gt__(self, value: int) -> Any:
        return self._at_least(value + 1, inverse=False)

    def __lt__(self, value: int) -> Any:
        return self._at_least(value, inverse=True)

    def __le__(self, value: int) -> Any:
        return self._at_least(value + 1, inverse=True)


class Condition:
    """Quantities to compare with an int, as in `Condition.step_index() % 4 == 3`."""

    @staticmethod
    def step_index() -> _Quantity:
        """The newest step's position in its episode, from 0."""
        return _Quantity(step_index=True)

    @staticmethod
    def steps_since_applied() -> _Quantity:
        """The steps since this config last made an item, across episodes."""
        return _Quantity(steps_since_applied=True)

    @staticmethod
    def is_end_episode() -> Any:
        """A whole condition, which holds only during `end_episode`."""
        return ConditionProto(is_end_episode=True, eq=1)

    @staticmethod
    def data(step_structure: Any) -> Any:
        """`step_structure` with a quantity for each field: its int or bool in the newest step."""
        return _number_leaves(step_structure, lambda column: _Quantity(flat_source_index=column))
