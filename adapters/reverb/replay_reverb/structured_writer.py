"""Items by rule: the module that is reached as `reverb.structured`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NewType

from replay_reverb import _nest
from replay_reverb._columns import ColumnTypes
from replay_reverb._patterns import (
    Condition,
    constant_priority_fn,
    create_config,
    create_reference_step,
    infer_signature,
    pattern_from_transform,
    td_error,
    unpack_pattern,
)
from replay_reverb._rules import Rule, Source
from replay_reverb._sink import Sink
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
ConditionProto = patterns_pb2.Condition
Pattern = Any
ReferenceStep = NewType("ReferenceStep", Any)  # type: ignore[valid-newtype]
PatternTransform = Callable[[ReferenceStep], Pattern]


class StructuredWriter:
    """After each `append`, makes an item for every config whose conditions hold and whose steps all have values.

    A config makes at most one item a step. Get a writer from `Client.structured_writer`.
    """

    def __init__(self, rules: Sequence[Rule], sink: Sink) -> None:
        self._rules, self._sink = rules, sink
        self._histories = {column: sink.column(column) for rule in rules for column in rule.columns}
        self._tested = {source for rule in rules for source, _ in rule.tests if isinstance(source, int)}
        self._span = max(rule.span for rule in rules)
        self._paths: list[_nest.Path] = []  # of the first step's leaves
        self._types = ColumnTypes(functools.partial(_name_of, self._paths))
        self._facts: dict[Source, int] = {}  # about the newest step; empty while it has no value that a rule uses
        self._steps = 0  # since the history was last cleared
        self._is_open = False

    @property
    def step_is_open(self) -> bool:
        """Whether the last `append` was a partial step."""
        return self._is_open

    def append(self, data: Any, *, partial_step: bool = False) -> None:
        """Adds a step, or with `partial_step` a part of one. Every call has one structure, with `None` for no value."""
        leaves = _nest.flatten(data)
        if not self._paths:
            self._paths += [path for path, _ in _nest.flatten_with_path(data)]
        if len(leaves) != len(self._paths):
            raise ValueError(f"this step has {len(leaves)} fields, but the first had {len(self._paths)}")
        step = self._types.step((column, leaves[column]) for column in self._histories if column < len(leaves))
        tested = {column: self._integer(column, step[column]) for column in self._tested if column in step}

        native, begins = self._sink.native, not self._is_open
        index = native.episode_steps
        native.append(step, partial=partial_step)
        self._is_open = partial_step
        if begins:
            self._steps += 1
            self._facts = {}
        if step:
            if not self._facts:
                self._facts = {"step_index": index, "buffer_length": min(self._steps, self._span), "is_end_episode": 0}
                for rule in self._rules:
                    rule.steps_since_applied += 1
                    rule.applied_to_this_step = False
            self._facts.update(tested.items())
        self._apply()

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Blocks until all but `block_until_num_items` items are in their tables.

        After a `DeadlineExceededError`, the items are still sent.
        """
        self._sink.flush(block_until_num_items, timeout_ms)

    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        """Applies the configs that wait for the end, begins a new episode, and flushes."""
        if self._facts:
            self._facts["is_end_episode"] = 1
            self._apply()
        self._facts, self._is_open = {}, False
        if clear_buffers:
            self._steps = 0
        self._sink.end_episode(clear_buffers, timeout_ms)

    def _integer(self, column: int, value: Any) -> int:
        if value.size != 1 or value.dtype.kind not in "biu":
            raise ValueError(
                f"a condition looks at field {self._paths[column]}, which must be one integer or bool, "
                f"but is {value.dtype} of shape {value.shape}"
            )
        return int(value.item())

    def _apply(self) -> None:
        for rule in self._rules if self._facts else ():
            if rule.applied_to_this_step or self._steps < rule.span or not rule.holds(self._facts):
                continue
            try:
                item = [self._histories[column][index] for column, index in rule.leaves]
            except ValueError:  # one of the steps has no value, or none yet
                continue
            self._sink.create_item(rule.table, rule.priority(item), item, item)
            rule.applied_to_this_step, rule.steps_since_applied = True, 0


def _name_of(paths: list[_nest.Path], column: int) -> str:
    return f"{column} (path={paths[column]})"
