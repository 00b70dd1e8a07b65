"""Planning a view of `Steps`: the fields of its batches, and which stored rows they show."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import tree
from replay_core.spec.arrays import is_text
from replay_core.spec.kinds import Sequences, Transitions
from replay_core.spec.paths import check_paths, covers
from replay_core.spec.signature import Field, Signature, element_count
from replay_core.spec.views import Hindsight, StoredSteps, View, Window
from replay_core.storage.items.layout import INLINE, LayoutBuilder, nbytes_of
from replay_core.storage.steps import spots
from replay_core.storage.steps.rows import FLAG, FLOAT, PARTS, RowField, RowFormat
from replay_core.storage.steps.spots import FROM_BIT, FROM_LINE, FROM_ROWS, ColumnSource, ReadPlan, WindowSpot

_WORD = 8  # bytes
_NUMBER = Field((), np.int64)


@dataclasses.dataclass(frozen=True)
class _BatchField:
    """One field of a batch."""

    spec: Field
    source: ColumnSource
    stored: RowField | None = None


class ViewPlan:
    """The `layout` of a batch's columns, and the `record` by which kernels fill them.

    A transition's plan does not depend on its n or gamma.
    """

    def __init__(self, rows: RowFormat, signature: Signature, view: View | StoredSteps) -> None:
        """The batch has the containers of the table's `signature`."""
        self._rows = rows
        self._table_node = signature.node
        self._parts = {key: node for key, node in zip(signature.node.keys, signature.node.children) if key in PARTS}
        self._reaches: list[np.ndarray] = []
        self._first_spots: dict[tuple[Any, ...], int] = {}
        self.record = ReadPlan(
            rows.row_bytes, rows.layout.refs_start, rows.obs_start, zeros=np.zeros(rows.row_bytes, np.uint8)
        )
        item: Any
        if isinstance(view, Sequences):
            item = self._sequence(view)
        elif isinstance(view, Window):
            item = self._window(view)
        elif isinstance(view, Hindsight):
            item = self._hindsight(view)
        elif isinstance(view, Transitions):
            item = self._transition(spots.AT_GOAL, spots.AT_GOAL)
        elif isinstance(view, StoredSteps):
            item = self._stored_step()
        else:
            raise TypeError(f"ViewPlan has no plan for the fields of {view!r}")
        node, shown = tree.flatten(item)
        builder = LayoutBuilder()
        for each in shown:
            if each.stored is None or each.stored.place.track == INLINE:
                builder.add_inline(each.spec)
            else:
                place = each.stored.place
                refs = each.source.spot_count * each.stored.size // 4
                builder.add_track(each.spec, place.codec, place.offset, place.size, refs=refs)
        self.layout = builder.build(node)
        self.record.sources = ColumnSource.array(each.source for each in shown)
        if self._reaches:
            self.record.reaches = np.concatenate(self._reaches, dtype=WindowSpot.dtype)

    def _part(self, node: tree.Node, part: str, show: Any) -> Any:
        """A part of the step, nested as `node`, with `show(field)` for each field."""
        names = (tree.path_name((part, *path)) for path in node.paths())
        return tree.builder(node)([show(self._rows.fields[name]) for name in names])

    def _transition(self, spot_count: int, return_start: int) -> Any:
        """Its line has `spot_count` spots, and its return starts at the word `return_start`."""
        rows = self._rows
        record = self.record
        record.spot_count = spot_count
        record.return_start = return_start
        record.return_floats = 1 + element_count(rows.reward.shape)
        record.width = return_start + -(-record.return_floats // 2)
        children = []
        for key, node in zip(self._table_node.keys, self._table_node.children):
            if key == "discount":
                children.append(_in_line(FLOAT, _WORD * return_start))
            elif key == "reward":
                children.append(_in_line(rows.reward, _WORD * return_start + FLOAT.dtype.itemsize))
            else:
                spot = {"obs": spots.AT_OBS, "action": spots.AT_STEP, "extras": spots.AT_STEP}.get(key, spots.AT_LAST)
                children.append(self._part(node, key.removeprefix("next_"), lambda field, at=spot: _at(field, at)))
        top = dataclasses.replace(self._table_node, children=(tree.LEAF,) * len(children))
        return tree.builder(top)(children)

    def _hindsight(self, view: Hindsight) -> tuple[Any, ...]:
        """The transition, its new goal, whether to use that, and gamma. The client puts them together."""
        fields = {name: field for name, field in self._rows.fields.items() if field.is_obs}
        for option, name in (("achieved", view.achieved), ("desired", view.desired)):
            if name not in fields or is_text(fields[name].spec.dtype) or None in fields[name].spec.shape:
                raise InvalidInputError(
                    f"{option}={name!r} must name one array of the observation, of a fixed shape: {list(fields)}"
                )
        achieved = fields[view.achieved]
        desired = fields[view.desired]
        if achieved.spec != desired.spec:
            raise InvalidInputError(f"{achieved.name} is {achieved.spec}, but {desired.name} is {desired.spec}")
        transition = self._transition(spots.AT_GOAL + 1, spots.GAMMA + 1)
        is_replaced = _in_line(FLAG, _WORD * spots.MARK)
        return transition, _at(achieved, spots.AT_GOAL), is_replaced, _in_line(FLOAT, _WORD * spots.GAMMA)

    def _stored_step(self) -> dict[str, Any]:
        transition = self._transition(spots.AT_GOAL, spots.POSITION + 1)
        item = dict(transition if isinstance(transition, Mapping) else transition._asdict())
        del item["discount"]
        return item | {
            "discount": _at(self._rows.fields["discount"], spots.AT_STEP),
            "first": _bit(spots.IS_FIRST, spots.AT_STEP, None),
            "stream": _in_line(_NUMBER, _WORD * spots.STREAM),
            "position": _in_line(_NUMBER, _WORD * spots.POSITION),
            "deleted": _in_line(FLAG, _WORD * spots.MARK),
        }

    def _spots_at(self, offsets: Iterable[int], is_obs: bool, takes_nearest: bool) -> int:
        """The first of the spots for these offsets. Fields that have the same ones share them."""
        key = (offsets, is_obs, takes_nearest)
        if key not in self._first_spots:
            given = np.fromiter(offsets, np.int32)
            reaches = np.zeros(len(given), WindowSpot.dtype)
            reaches["offset"] = given
            reaches["is_obs"] = is_obs
            reaches["takes_nearest"] = takes_nearest
            self._reaches.append(reaches)
            self._first_spots[key] = self.record.width
            self.record.width += len(reaches)
            self.record.spot_count = self.record.width
        return self._first_spots[key]

    def _sequence(self, view: Sequences) -> dict[str, Any]:
        fields = self._rows.fields
        check_paths("first_only", view.first_only, [name for name in fields if name.partition("/")[0] in PARTS])
        steps = range(-view.burn_in, view.length)

        def throughout(field: RowField) -> _BatchField:
            offsets = range(steps.start, steps.stop + field.is_obs)
            return _at(field, self._spots_at(offsets, field.is_obs, False), len(offsets))

        def show(field: RowField) -> _BatchField:
            if any(covers(path, field.name) for path in view.first_only):
                return _at(field, self._spots_at(steps[:1], field.is_obs, True))
            return throughout(field)

        item = {part: self._part(self._parts[part], part, show) for part in ("obs", "action")}
        item |= {name: throughout(fields[name]) for name in ("reward", "terminated", "truncated")}
        item["mask"] = _bit(spots.IS_REAL, self._spots_at(steps, False, False), len(steps))
        if view.across_episodes:
            item["first"] = _bit(spots.IS_FIRST, self._spots_at(steps, False, False), len(steps))
        if self._rows.layout.shows_discount:
            item["discount"] = throughout(fields["discount"])
        if "extras" in self._parts:
            item["extras"] = self._part(self._parts["extras"], "extras", show)
        if view.keys:  # last, since they follow all spots
            record = self.record
            record.key_spot = self._spots_at(steps, False, False)
            record.key_count = len(steps)
            item["key"] = _in_line(Field((len(steps),), np.int64), _WORD * record.width)
            record.width += len(steps)
        return item

    def _window(self, view: Window) -> dict[str, Any]:
        whole = {
            part: self._part(self._parts[part], part, lambda field: field.name) for part in PARTS if part in self._parts
        }
        whole |= {name: name for name in ("reward", "terminated", "truncated", "first", "discount")}
        names = _names_in(whole)
        shown: dict[str, _BatchField] = {}
        masks = {}
        for path, given in view.fields.items():
            offsets = tuple(given)
            named = [name for name in names if covers(path, name)]
            if not named:
                raise InvalidInputError(f"the Window names {path!r}, but a step's fields are {names}")
            if len({covers("obs", name) for name in named}) > 1:
                raise InvalidInputError(f"the Window's {path!r} may be any of {named}: give the whole path")
            first_spot = self._spots_at(offsets, covers("obs", named[0]), view.pad == "edge")
            masks[path] = _bit(spots.IS_REAL, first_spot, len(offsets))
            for name in named:
                if name in shown:
                    raise InvalidInputError(f"the Window names field {name} twice")
                if name == "first":
                    shown[name] = _bit(spots.IS_FIRST, first_spot, len(offsets))
                else:
                    shown[name] = _at(self._rows.fields[name], first_spot, len(offsets))
        return {**_pruned(whole, shown), "mask": masks}


def _axis(count: int | None) -> tuple[int, ...]:
    return () if count is None else (count,)


def _at(field: RowField, first_spot: int, count: int | None = None) -> _BatchField:
    """A stored field, shown at a spot. With a `count` of spots, it gets an axis for them."""
    source = ColumnSource(FROM_ROWS, first_spot, count or 1, field.offset, field.size)
    return _BatchField(Field((*_axis(count), *field.spec.shape), field.spec.dtype), source, field)


def _bit(bit: int, first_spot: int, count: int | None) -> _BatchField:
    return _BatchField(Field(_axis(count), bool), ColumnSource(FROM_BIT, first_spot, count or 1, bit, 1))


def _in_line(spec: Field, offset: int) -> _BatchField:
    return _BatchField(spec, ColumnSource(FROM_LINE, 0, 0, offset, nbytes_of(spec)))


def _flatten_names(nest: Any) -> tuple[tree.Node, list[str]]:
    return tree.flatten(nest, lambda value: isinstance(value, str))


def _names_in(nest: Any) -> list[str]:
    return _flatten_names(nest)[1]


def _pruned(nest: Any, shown: Mapping[str, _BatchField]) -> Any:
    """The nest of names, with what is shown in their place and without the others. A part of a tuple becomes a dict."""
    node, names = _flatten_names(nest)
    if all(name in shown for name in names):
        return tree.builder(node)([shown[name] for name in names])
    children = nest.items() if isinstance(nest, Mapping) else zip(node.keys, nest)
    return {key: _pruned(child, shown) for key, child in children if shown.keys() & _names_in(child)}
