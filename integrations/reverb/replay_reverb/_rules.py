"""The structured writer, and its configs as rules: checked once, and turned into plain Python values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tree

from replay_core.interrupts import gated
from replay_reverb._client_cache import ClientCache
from replay_reverb._item_writer import ItemWriter
from replay_reverb._structures import Path

# What a condition looks at: the name of a counter, or the number of a column.
Quantity = str | int


class StructuredWriter:
    """After each `append`, makes an item for every config whose conditions hold and whose steps all have values.

    A config makes at most one item a step. Get a writer from `Client.structured_writer`.
    """

    def __init__(self, configs: Sequence[Any], cache: ClientCache) -> None:
        if not configs:
            raise ValueError("At least one config must be provided.")
        self._rules = []
        for position, config in enumerate(configs):
            try:
                self._rules.append(ItemRule(config))
            except ValueError as error:
                raise ValueError(f"config {position} is invalid: {error}") from None
        self._span = max(rule.span for rule in self._rules)
        self._writer = ItemWriter(cache, self._span)
        self._histories = {column: self._writer.column(column) for rule in self._rules for column in rule.columns}
        self._tested = {source for rule in self._rules for source, _ in rule.tests if isinstance(source, int)}
        self._paths: list[Path] = []  # of the first step's leaves
        self._facts: dict[Quantity, int] = {}  # about the newest step; empty while it has no value that a rule uses
        self._kept_steps = 0  # since the history was last cleared
        self._step_count = 0  # of all steps with a value that a rule uses
        self._is_open = False

    @property
    def step_is_open(self) -> bool:
        """Whether the last `append` was a partial step."""
        return self._is_open

    @gated
    def append(self, data: Any, *, partial_step: bool = False) -> None:
        """Adds a step, or with `partial_step` a part of one. Every call has one structure, with `None` for no value."""
        leaves = tree.flatten(data)
        if not self._paths:
            self._paths = [path for path, _ in tree.flatten_with_path(data)]
        if len(leaves) != len(self._paths):
            raise ValueError(f"this step has {len(leaves)} fields, but the first had {len(self._paths)}")
        used = ((column, leaves[column]) for column in self._histories if column < len(leaves))
        step = self._writer.typed_step(used, self._name_of)
        tested = {column: self._integer(column, step[column]) for column in self._tested if column in step}
        step_index = self._writer.episode_steps
        self._writer.append(step, partial_step)

        if not self._is_open:
            self._kept_steps += 1
            self._facts = {}
        if step and not self._facts:
            self._step_count += 1
            buffer_length = min(self._kept_steps, self._span)
            self._facts = {"step_index": step_index, "buffer_length": buffer_length, "is_end_episode": 0}
        self._facts.update(tested.items())
        self._is_open = partial_step
        if self._facts:
            self._apply_rules(self._facts)

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Blocks until all but `block_until_num_items` items are in their tables.

        After a `DeadlineExceededError`, the items are still sent.
        """
        self._writer.flush(block_until_num_items, timeout_ms)

    @gated
    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        """Applies the configs that wait for the end, begins a new episode, and flushes."""
        if self._facts:
            self._apply_rules(self._facts | {"is_end_episode": 1})
        if clear_buffers:
            self._kept_steps = 0
        self._facts = {}
        self._is_open = False
        self._writer.end_episode(clear_buffers, timeout_ms)

    def _name_of(self, column: int) -> str:
        return f"{column} (path={self._paths[column]})"

    def _integer(self, column: int, value: np.ndarray) -> int:
        """The value of a column that a condition tests."""
        if value.size != 1 or value.dtype.kind not in "biu":
            raise ValueError(
                f"a condition looks at field {self._paths[column]}, which must be one integer or bool, "
                f"but is {value.dtype} of shape {value.shape}"
            )
        return int(value.item())

    def _apply_rules(self, facts: dict[Quantity, int]) -> None:
        step_count = self._step_count
        for rule in self._rules:
            if rule.applied_at == step_count or self._kept_steps < rule.span or not rule.holds(facts, step_count):
                continue
            try:
                item = [self._histories[column][index] for column, index in rule.leaves]
            except ValueError:  # one of the steps has no value, or none yet
                continue
            self._writer.create_item(rule.table, rule.priority(item), item, item)
            rule.applied_at = step_count


class ItemRule:
    """A config in plain Python values: which steps make an item, when, and at what priority."""

    def __init__(self, config: Any) -> None:
        if not config.table:
            raise ValueError("it names no table")
        if not config.flat:
            raise ValueError("its pattern is empty")
        self.table: str = config.table
        self.leaves = [(node.flat_source_index, _index(node)) for node in config.flat]
        self.span = max(-offsets(node).start for node in config.flat)
        self.tests = [_test(condition) for condition in config.conditions]
        self.priority = _priority(config.priority, [column for column, _ in self.leaves])
        self.columns = {column for column, _ in self.leaves}
        self.columns |= {source for source, _ in self.tests if isinstance(source, int)}
        if min(self.columns) < 0:
            raise ValueError(f"flat_source_index is {min(self.columns)}; it must not be negative")
        self.applied_at = 0  # the writer's count of steps when the rule last made an item

    def holds(self, values: Mapping[Quantity, int], step_count: int) -> bool:
        """Whether every condition is met. One on a value that the step lacks is not."""
        for source, test in self.tests:
            value = values.get(source)
            if source == "steps_since_applied":
                value = step_count - self.applied_at
            if value is None or not test(value):
                return False
        return True


def offsets(node: Any) -> range:
    """The steps that a pattern's leaf selects, counted back from the end (-1 is the newest)."""
    if node.HasField("start"):
        return range(node.start, node.stop, node.step or 1)
    return range(node.stop, node.stop + 1)


def _index(node: Any) -> int | slice:
    """A pattern's leaf as an index of a column's history."""
    if not node.HasField("start"):
        if node.stop >= 0 or node.HasField("step"):
            raise ValueError(
                "a pattern counts back from the newest step, so it needs a negative index "
                "or a slice with a negative start"
            )
        return int(node.stop)
    if not node.start < node.stop <= 0:
        raise ValueError(f"the slice {node.start}:{node.stop} must have start < stop <= 0")
    if node.HasField("step") and node.step < 1:
        raise ValueError(f"a slice's step is {node.step}; it must be positive")
    return slice(node.start, node.stop or None, node.step or None)


def _test(condition: Any) -> tuple[Quantity, Callable[[int], bool]]:
    """What a condition looks at, and its test of that value."""
    left = condition.WhichOneof("left")
    comparison = condition.WhichOneof("cmp")
    if left is None or comparison is None:
        raise ValueError("a condition needs both a quantity and a comparison")
    wanted = not condition.inverse
    equal = condition.eq
    least = condition.ge
    if left == "is_end_episode" and not (wanted and equal == 1):
        raise ValueError("is_end_episode can only be required, with eq=1")
    source = left
    if left == "flat_source_index":
        source = condition.flat_source_index
    if comparison == "eq":
        return source, lambda value: (value == equal) == wanted
    if comparison == "ge":
        return source, lambda value: (value >= least) == wanted
    modulus = condition.mod_eq.mod
    remainder = condition.mod_eq.eq
    if modulus < 1 or remainder < 0:
        raise ValueError(f"`% {modulus} == {remainder}` needs a modulus > 0 and a remainder >= 0")
    return source, lambda value: (value % modulus == remainder) == wanted


def _priority(priority: Any, columns: list[int]) -> Callable[[Sequence[Any]], float]:
    """The function from a flat item, which takes these columns, to its priority."""
    kind = priority.WhichOneof("priority_fn")
    if kind is None:
        raise ValueError("it has no priority")
    if kind == "constant_fn":
        value = float(priority.constant_fn.value)
        if not 0 <= value < np.inf:
            raise ValueError(f"its priority is {value}; it must be finite and not negative")
        return lambda item: value
    if priority.td_error.flat_source_index not in columns:
        raise ValueError("the field of its td_error priority is not in its pattern")
    position = columns.index(priority.td_error.flat_source_index)
    weight = priority.td_error.max_priority_weight

    def from_errors(item: Sequence[Any]) -> float:
        errors = np.abs(item[position].numpy().astype(np.float64))
        return float(weight * errors.max() + (1 - weight) * errors.mean())

    return from_errors
