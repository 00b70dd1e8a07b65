"""Checking a trajectory writer's items against a table, and laying them out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client.inserting import TableRules
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.spec import arrays, tree
from replay_core.spec.signature import Field, Signature, shape_fits
from replay_core.spec.tree import Node, describe, path_name
from replay_core.storage.layout import FRAME, RAW, TEXT, VARYING, Layout, Place
from replay_core.writers.trajectory.frames import count_frames
from replay_core.writers.trajectory.history import Cell, Kind, TrajectoryColumn

_SQUEEZED = -1
_MOST_PLANS = 4096


class Plan:
    """How the items of one table, structure and set of shapes are stored: each field on a track of its own."""

    def __init__(self, target: "Target", node: Node, forms: Sequence[tuple[Kind, int]]) -> None:
        self.target = target
        fields = [
            Field(kind.shape if steps == _SQUEEZED else (steps, *kind.shape), kind.dtype) for kind, steps in forms
        ]
        signature = Signature(node, fields)
        self.nbytes = signature.nbytes
        if self.nbytes > MAX_ITEM_BYTES:
            raise InvalidInputError(f"an item may take {MAX_ITEM_BYTES} bytes, but this one takes {self.nbytes}")
        places = []
        tracks = [1]  # the first holds the episode's blob
        counts = []
        for index, (kind, steps) in enumerate(forms):
            elements = math.prod(kind.shape)
            wanted = target.signature.fields[index] if target.signature else None
            if wanted and not shape_fits(fields[index].shape, wanted.shape):
                name = describe(signature.names[index])
                raise SignatureError(f"{name} has shape {fields[index].shape}, expected {wanted.shape}")
            if arrays.is_text(kind.dtype):
                place = Place(len(tracks), TEXT, 0, 0)
                refs = elements
            elif frames := count_frames(kind):
                place = Place(len(tracks), FRAME, 0, elements // frames)
                refs = 2 * frames
            else:
                place = Place(len(tracks), RAW, 0, elements * kind.dtype.itemsize)
                refs = min(elements, 1)
            places.append(place)
            tracks.append(refs * abs(steps))
            if wanted and refs and steps != _SQUEEZED and wanted.shape[0] is None:  # one layout for all lengths
                counts.append(tracks[-1])
                tracks[-1] = VARYING
                fields[index] = Field((None, *kind.shape), kind.dtype)
        self.counts = np.array(counts, np.int32).tobytes()  # what a head holds before its references
        self.layout = target.intern(Layout(Signature(node, fields), places, tracks, episodic=True))


class Target:
    """A table, as one writer knows it."""

    def __init__(self, rules: TableRules, owner: object) -> None:
        self.name = rules.info.name
        self.rules = rules
        self.signature = rules.signature
        self._owner = owner
        self.may_block = rules.info.limiter.may_block_inserts
        self._plans: dict[Any, Plan] = {}
        self._layouts: dict[str, Layout] = {}

    def intern(self, layout: Layout) -> Layout:
        return self._layouts.setdefault(layout.text, layout)

    def prepare(self, item: Any, episode: Cell) -> tuple[Plan, list[Cell]]:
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
            if not even:
                own = _cast(own, fields[index].dtype if fields else None, self._name(item, index))
            cells += own
            forms.append((own[0].kind, _SQUEEZED if column.is_squeezed else len(own)))
        key = (node, *forms)
        return self._plans.get(key) or self._plan(key, item), cells

    def _plan(self, key: tuple[Any, ...], item: Any) -> Plan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
            self._layouts.clear()
        plan = self._plans[key] = Plan(self, self._node(item), key[1:])
        return plan

    def accept(self, plan: Plan) -> None:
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
        if kind.shape != kinds[0].shape:
            raise SignatureError(f"{describe(name)} joins steps of shapes {kinds[0].shape} and {kind.shape}")
    if dtype is None:
        try:
            dtype = arrays.as_dtype(np.result_type(*(kind.dtype for kind in kinds)))
        except TypeError:
            dtype = kinds[0].dtype
    return tuple(cell.cast(dtype, name) for cell in cells)
