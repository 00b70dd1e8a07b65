"""Checking a trajectory writer's items against a table, and laying them out."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core.client.table_rules import TableRules
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.spec import arrays, tree
from replay_core.spec.signature import Field, shape_fits
from replay_core.spec.tree import Node, describe, path_name
from replay_core.storage.codecs import coding
from replay_core.storage.items.layout import (
    ARRAY,
    FRAME,
    RAW,
    TEXT,
    VARYING,
    Layout,
    LayoutBuilder,
    entry_bytes_of,
    nbytes_of,
)
from replay_core.writers.trajectory.history import Cell, CellKind, TrajectoryColumn

_SQUEEZED = -1
_MOST_PLANS = 4096


class ItemPlan(NamedTuple):
    """How the items of one table, structure and set of shapes are stored: each field on a track of its own."""

    layout: Layout
    counts: bytes  # what a head holds before its references
    nbytes: int  # 0 if that varies, and `measure` tells it
    target: "KnownTable"


@functools.lru_cache(maxsize=256)
def _lay_out(
    node: Node, forms: tuple[tuple[CellKind, int], ...], fields: tuple[Field, ...] | None, names: str
) -> tuple[Layout, bytes, int]:
    """The first three parts of an `ItemPlan`. `fields` are the table's, if it has a signature.

    `names` is only for the cache: nodes compare without their order and names.
    """
    nbytes = 0
    builder = LayoutBuilder(episodic=True)
    counts = []
    for index, ((kind, steps), name) in enumerate(zip(forms, map(path_name, node.paths()))):
        field = Field(kind.shape if steps == _SQUEEZED else (steps, *kind.shape), kind.dtype)
        nbytes += nbytes_of(field)
        wanted = fields[index] if fields else None
        if wanted and not shape_fits(field.shape, wanted.shape):
            raise SignatureError(f"{describe(name)} has shape {field.shape}, expected {wanted.shape}")
        *place, refs_a_step = _storage_of(kind, name)
        refs = refs_a_step * abs(steps)
        if wanted and refs and steps != _SQUEEZED and wanted.shape[0] is None:  # one layout for all lengths
            counts.append(refs)
            refs = VARYING
            field = Field((None, *kind.shape), kind.dtype)
        builder.add_track(field, *place, refs=refs)
    if nbytes > MAX_ITEM_BYTES:
        raise InvalidInputError(f"an item may take {MAX_ITEM_BYTES} bytes, but this one takes {nbytes}")
    if any(None in kind.shape for kind, _ in forms):
        nbytes = 0
    return builder.build(node), np.array(counts, np.int32).tobytes(), nbytes


def _storage_of(kind: CellKind, name: str) -> tuple[int, int, int, int]:
    """The codec, offset and size of a value's `FieldPlace`, and its references."""
    value = Field(kind.shape, kind.dtype)
    if None in value.shape:
        return ARRAY, len(value.shape), entry_bytes_of(value), 1
    elements = math.prod(kind.shape)
    if arrays.is_text(kind.dtype):
        return TEXT, 0, 0, elements
    if kind.codec is not None and elements:
        frame = kind.coded_frame(name)
        return coding.number_of(kind.codec), len(frame.shape), nbytes_of(frame), nbytes_of(value) // nbytes_of(frame)
    if frames := kind.count_frames():
        return FRAME, 0, elements // frames, 2 * frames
    return RAW, 0, nbytes_of(value), min(elements, 1)


def measure(cells: Sequence[Cell]) -> int:
    """The bytes of an item's numbers."""
    return sum(len(cell.data) for cell in cells[1:] if type(cell.data) is bytes)


class KnownTable:
    """A table of a trajectory writer. It checks items, and keeps the plans of those that it has seen."""

    def __init__(self, rules: TableRules, owner: object) -> None:
        self.name = rules.info.name
        self.rules = rules
        self.signature = rules.signature
        self._owner = owner
        self._may_vary = bool(self.signature and self.signature.ragged)
        self.may_block = rules.info.limiter.may_block_inserts
        self._plans: dict[Any, ItemPlan] = {}
        self._layouts: dict[str, Layout] = {}

    def prepare(self, item: Any, episode: Cell) -> tuple[ItemPlan, list[Cell]]:
        """The item's plan, and its cells in the order of the plan's tracks, cast as the table needs."""
        node: Node | None = None  # stays None where the table's signature, or a count, says it all
        if self.signature:
            columns = tree.flatten_as(self.signature.node, item)
        elif type(item) is list and all(type(column) is TrajectoryColumn for column in item):
            columns = item
        else:
            node, columns = tree.flatten(item)
        cells = [episode]
        forms = []
        owner = self._owner
        fields = self.signature and self.signature.fields
        for index, column in enumerate(columns):
            if not isinstance(column, TrajectoryColumn) or not column._cells:
                raise _not_steps(self._name(item, index), column)
            own = column._cells
            kind = own[0].kind
            even = not fields or fields[index].dtype == kind[1]
            for cell in own:
                if cell.owner is not owner:
                    raise _not_kept(self._name(item, index), cell)
                if cell.kind is not kind and cell.kind != kind:
                    even = False
            if self._may_vary and fields and (shape := _varying_shape(column, fields[index], even)):
                name = self._name(item, index)
                cells += [_as_array(cell, shape, fields[index].dtype, name) for cell in own]
                forms.append((CellKind(shape, fields[index].dtype), _SQUEEZED if column.is_squeezed else len(own)))
                continue
            if not even:
                own = _cast(own, fields[index].dtype if fields else None, self._name(item, index))
            cells += own
            forms.append((own[0].kind, _SQUEEZED if column.is_squeezed else len(own)))
        key = (node, *forms)
        return self._plans.get(key) or self._plan(key, item), cells

    def _plan(self, key: tuple[Any, ...], item: Any) -> ItemPlan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._layouts.clear()
        node = self._node(item)
        layout, counts, nbytes = _lay_out(node, key[1:], self.signature and self.signature.fields, repr(node))
        plan = self._plans[key] = ItemPlan(self._layouts.setdefault(layout.text, layout), counts, nbytes, self)
        return plan

    def accept(self, plan: ItemPlan) -> None:
        """Note that an item is on its way. The first one gives a table without a signature its own."""
        if self.signature is None and not self.rules.info.flexible:
            self._plans.clear()
            self.signature = plan.layout.signature

    def _node(self, item: Any) -> Node:
        return self.signature.node if self.signature else tree.flatten(item)[0]

    def _name(self, item: Any, index: int) -> str:
        if self.signature:
            return self.signature.names[index]
        return path_name(list(self._node(item).paths())[index])


def _varying_shape(column: TrajectoryColumn, field: Field, is_even: bool) -> Any:
    """One step's shape, if the column's steps are to be stored as arrays whose length varies."""
    shape = field.shape if column.is_squeezed else field.shape[1:]
    if shape[:1] != (None,) or not entry_bytes_of(Field(shape, field.dtype)):
        return None
    kind = column._cells[0].kind
    if kind.codec is not None or (is_even and kind.count_frames()):  # these stay compressed
        return None
    return shape


def _as_array(cell: Cell, shape: Any, dtype: np.dtype, name: str) -> Cell:
    if not shape_fits(cell.shape, shape) and cell.shape != (0,):
        raise SignatureError(f"{describe(name)} has a step of shape {cell.shape}, expected {shape}")
    cast = cell.cast(dtype, name)
    if cast.data and cast.kind.codec is None and not cast.kind.count_frames():
        return cast
    return cell.as_one_blob(dtype, name)


def _not_steps(name: str, column: Any) -> InvalidInputError:
    if isinstance(column, TrajectoryColumn):
        return InvalidInputError(f"{describe(name)} has no steps")
    return InvalidInputError(
        f"{describe(name)} is of type {type(column).__name__}: index the writer's history, as in history['obs'][-1]"
    )


def _not_kept(name: str, cell: Cell) -> InvalidInputError:
    if cell.expired:
        return InvalidInputError(f"{describe(name)} has expired: the writer no longer keeps all of its steps")
    return InvalidInputError(f"{describe(name)} has steps of another writer")


def _cast(cells: Sequence[Cell], dtype: np.dtype | None, name: str) -> tuple[Cell, ...]:
    """The cells as `dtype` or, without one, as the dtype that holds them all."""
    kinds = list(dict.fromkeys(cell.kind for cell in cells))
    for kind in kinds:
        if kind.codec != kinds[0].codec:
            raise SignatureError(f"{describe(name)} joins steps of codecs {kinds[0].codec} and {kind.codec}")
        if kind.shape != kinds[0].shape:
            raise SignatureError(f"{describe(name)} joins steps of shapes {kinds[0].shape} and {kind.shape}")
    if dtype is None:
        try:
            dtype = arrays.as_dtype(np.result_type(*(kind.dtype for kind in kinds)))
        except TypeError:
            dtype = kinds[0].dtype
    return tuple(cell.cast(dtype, name) for cell in cells)
