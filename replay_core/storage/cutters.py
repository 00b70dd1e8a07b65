"""Planning a kind of item, or a view: its layout, and the `Cutter` that fills its heads."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.spec import tree
from replay_core.spec.arrays import is_text
from replay_core.spec.kinds import Episodes, ItemKind, Sequences, Steps, Transitions, default_view_of
from replay_core.spec.paths import check_patterns, covers, matches
from replay_core.spec.signature import Field, element_count
from replay_core.spec.views import Hindsight, StoredSteps, View, Window
from replay_core.storage.cutting import (
    AT_FIRST,
    AT_GOAL,
    AT_LAST,
    AT_OFFSETS,
    IN_RECORD,
    REWARD_START,
    THROUGHOUT,
    Cutter,
    MaskPlan,
    StepHeader,
    StepStamp,
    Track,
)
from replay_core.storage.layout import RAW, VARYING, Layout, LayoutBuilder, StreamOptions, nbytes_of

FLAG = Field((), bool)
FLOAT = Field((), np.float32)
HEADER_FIELDS = {"terminated": FLAG, "truncated": FLAG, "mask": FLAG, "first": FLAG, "discount": FLOAT}
RELABEL_BYTES = 4  # before a hindsight transition's header; the first says whether its goal is to be replaced
# What precedes the header of a stored step.
STORED_PREFIX = np.dtype([("stream", np.int64), ("position", np.int64), ("deleted", bool)], align=True)


class Refs(NamedTuple):
    """Where a position keeps the references of some fields. These are the first fields of a `Track`."""

    column: int
    inner: int = IN_RECORD
    width: int = 1
    is_obs: bool = False
    depth: int = 1
    stacks_zeros: bool = False


@dataclass(frozen=True)
class StepField:
    """One field of a step, named as in "obs/pixels". The last three are those of a `Place`."""

    name: str
    spec: Field
    refs: Refs
    codec: int
    offset: int
    size: int


@dataclass(frozen=True)
class StepFormat:
    """How a history keeps its steps."""

    parts: Mapping[str, Any]  # "obs", "action" and perhaps "extras", each a nest of `StepField`s
    reward: Field
    shows_discount: bool  # the env gives its own discount, so sequences have a field for it
    record_width: int
    header_column: int
    step_shift: int

    def header(self, name: str) -> StepField:
        refs = Refs(self.header_column)
        if name == "reward":
            return StepField(name, self.reward, refs, RAW, REWARD_START, nbytes_of(self.reward))
        spec = HEADER_FIELDS[name]
        return StepField(name, spec, refs, RAW, StepHeader.offset_of(name), nbytes_of(spec))

    def whole(self) -> dict[str, Any]:
        """Every field that users can name, as a nest."""
        names = ("reward", "terminated", "truncated", "first", "discount")
        return {**self.parts, **{name: self.header(name) for name in names}}

    def fields(self) -> dict[str, StepField]:
        return {field.name: field for field in tree.flatten(self.whole())[1]}


class CutPlan(NamedTuple):
    layout: Layout
    cutter: Cutter


@dataclass
class _Tracked:
    """A step's field as one field of an item."""

    field: StepField
    span: int
    offsets: tuple[int, ...] = ()


@dataclass
class _Inline:
    """A field that lies in the head."""

    spec: Field
    offset: int


def check_returns(cutter: Cutter) -> None:
    """Refuse what the cutter has made, if a return has overflowed."""
    if cutter.has_overflowed:
        raise SignatureError(
            "an n-step reward or discount does not fit float32, though each step's does: scale the rewards down, or "
            "use a smaller n_step"
        )


def plan_cut(step: StepFormat, kind: ItemKind | View | StoredSteps) -> CutPlan:
    planner = _Planner(step)
    if isinstance(kind, Steps):
        options = StreamOptions(dataclasses.replace(kind, priority=None), step.shows_discount)
        return planner.finish(planner.transition(StepStamp.dtype.itemsize, default_view_of(kind).gamma), 1, options)
    if isinstance(kind, Transitions):
        return planner.finish(planner.transition(0, kind.gamma), kind.n_step)
    if isinstance(kind, Sequences):
        return planner.finish(planner.sequence(kind.first_only, kind.across_episodes), kind.length + kind.burn_in)
    if isinstance(kind, Episodes):
        return planner.finish(planner.sequence((), False), None)
    if isinstance(kind, Window):
        return planner.finish(planner.window(kind), 0)
    if isinstance(kind, Hindsight):
        return planner.finish(planner.hindsight(kind), 1)
    if isinstance(kind, StoredSteps):
        return planner.finish(planner.stored_step(), 1)
    raise InvalidInputError(f"{kind!r} is no kind of item")


class _Planner:
    """Each kind's method gives the item as a nest of `_Tracked` and `_Inline` fields, for `finish`."""

    def __init__(self, step: StepFormat) -> None:
        self._step = step
        self._inline_bytes = 0
        self._offsets: list[int] = []
        self._first_offsets: dict[tuple[int, ...], int] = {}
        self._masks: list[MaskPlan] = []
        self._cutter = Cutter(
            record_width=step.record_width,
            header_column=step.header_column,
            step_shift=step.step_shift,
            reward_count=element_count(step.reward.shape),
        )

    def _part(self, name: str, span: int, first_only: Sequence[str] = ()) -> Any:
        node, fields = tree.flatten(self._step.parts[name])
        uses = [_Tracked(field, span) for field in fields]
        for use in uses:
            if any(matches(path, use.field.name) for path in first_only):
                use.span = AT_FIRST
        return tree.builder(node)(uses)

    def transition(self, header_start: int, gamma: float) -> dict[str, Any]:
        def in_header(name: str) -> _Inline:
            field = self._step.header(name)
            return _Inline(field.spec, header_start + field.offset)

        self._cutter.is_transition = True
        self._cutter.header_start = header_start
        self._cutter.gamma = gamma
        self._inline_bytes = header_start + REWARD_START + nbytes_of(self._step.reward)
        item = {
            "obs": self._part("obs", AT_FIRST),
            "action": self._part("action", AT_FIRST),
            "reward": in_header("reward"),
            "discount": in_header("discount"),
            "next_obs": self._part("obs", AT_LAST),
            "terminated": in_header("terminated"),
            "truncated": in_header("truncated"),
        }
        if "extras" in self._step.parts:
            item["extras"] = self._part("extras", AT_FIRST)
        return item

    def sequence(self, first_only: Sequence[str], across_episodes: bool) -> dict[str, Any]:
        step = self._step
        check_patterns("first_only", first_only, [field.name for field in tree.flatten(step.parts)[1]])
        item = {name: self._part(name, THROUGHOUT, first_only) for name in ("obs", "action")}
        names = ["reward", "terminated", "truncated", "mask"]
        if across_episodes:
            names.append("first")
        if step.shows_discount:
            names.append("discount")
        for name in names:
            item[name] = _Tracked(step.header(name), THROUGHOUT)
        if "extras" in step.parts:
            item["extras"] = self._part("extras", THROUGHOUT, first_only)
        return item

    def window(self, view: Window) -> dict[str, Any]:
        self._cutter.repeats_edges = view.pad == "edge"
        fields = self._step.fields()
        uses: dict[str, _Tracked] = {}
        masks = {}
        for path, offsets in view.fields.items():
            named = [field for field in fields.values() if covers(path, field.name)]
            if not named:
                raise InvalidInputError(f"the Window names {path!r}, but a step's fields are {list(fields)}")
            for field in named:
                if field.name in uses:
                    raise InvalidInputError(f"the Window names field {field.name} twice")
                uses[field.name] = _Tracked(field, AT_OFFSETS, tuple(offsets))
            masks[path] = self._add_mask(tuple(offsets), named[0].refs.is_obs)
        return {**_pruned(self._step.whole(), uses), "mask": masks}

    def _add_mask(self, offsets: tuple[int, ...], is_obs: bool) -> _Inline:
        start = self._inline_bytes
        first = self._first_offset(offsets)
        self._masks.append(MaskPlan(is_obs=is_obs, first_offset=first, offset_count=len(offsets), start=start))
        self._inline_bytes += 4 * math.ceil(len(offsets) / 4)
        return _Inline(Field((len(offsets),), bool), start)

    def _first_offset(self, offsets: tuple[int, ...]) -> int:
        if offsets not in self._first_offsets:
            self._first_offsets[offsets] = len(self._offsets)
            self._offsets += offsets
        return self._first_offsets[offsets]

    def hindsight(self, view: Hindsight) -> tuple[Any, ...]:
        """The transition, its new goal, and whether to use that. The client puts them together."""
        fields = {name: field for name, field in self._step.fields().items() if field.refs.is_obs}
        for option, name in (("achieved", view.achieved), ("desired", view.desired)):
            if name not in fields or is_text(fields[name].spec.dtype) or None in fields[name].spec.shape:
                raise InvalidInputError(
                    f"{option}={name!r} must name one array of the observation, of a fixed shape: {list(fields)}"
                )
        achieved = fields[view.achieved]
        desired = fields[view.desired]
        if achieved.spec != desired.spec:
            raise InvalidInputError(f"{achieved.name} is {achieved.spec}, but {desired.name} is {desired.spec}")
        return self.transition(RELABEL_BYTES, view.gamma), _Tracked(achieved, AT_GOAL), _Inline(FLAG, 0)

    def stored_step(self) -> dict[str, Any]:
        item = self.transition(STORED_PREFIX.itemsize, 1.0)
        del item["discount"]
        for name in ("discount", "first"):
            item[name] = _Tracked(self._step.header(name), AT_FIRST)
        fields: Any = STORED_PREFIX.fields
        for name, (dtype, offset) in fields.items():
            item[name] = _Inline(Field((), dtype), offset)
        return item

    def finish(self, item: Any, steps: int | None, stream: StreamOptions | None = None) -> CutPlan:
        """`steps` are those of one item, or None if they vary."""
        node, uses = tree.flatten(item)
        numbers: dict[tuple[Refs, int, tuple[int, ...]], int] = {}  # of the tracks
        tracks = []
        builder = LayoutBuilder(inline=self._inline_bytes)
        for use in uses:
            if isinstance(use, _Inline):
                builder.add_inline(use.spec, use.offset)
                continue
            field = use.field
            spec = Field((*_time_axis(use, steps), *field.spec.shape), field.spec.dtype)
            key = (field.refs, use.span, use.offsets)
            if key in numbers:
                builder.add_to_track(numbers[key], spec, field.codec, field.offset, field.size)
            else:
                tracks.append(self._make_track(*key))
                refs = self._count_refs(tracks[-1], steps)
                numbers[key] = builder.add_track(spec, field.codec, field.offset, field.size, refs=refs)
        layout = builder.build(node, stream)
        cutter = self._cutter
        cutter.tracks = Track.array(tracks)
        cutter.offsets = np.array(self._offsets, np.int64)
        cutter.masks = MaskPlan.array(self._masks)
        cutter.has_track_lengths = steps is None
        cutter.refs_start = layout.refs_start
        return CutPlan(layout, cutter)

    def _make_track(self, refs: Refs, span: int, offsets: tuple[int, ...]) -> Track:
        return Track(**refs._asdict(), span=span, first_offset=self._first_offset(offsets), offset_count=len(offsets))

    def _count_refs(self, track: Track, steps: int | None) -> int:
        """Add a track's references to the cutter's totals, and return its length in the layout."""
        width = track.width * track.depth
        fixed = width
        for_each_step = 0
        if track.span == AT_OFFSETS:
            fixed = width * track.offset_count
        elif track.span == THROUGHOUT:
            for_each_step = width
            if not track.is_obs:
                fixed = 0
        self._cutter.fixed_refs += fixed
        self._cutter.step_refs += for_each_step
        if steps is None:
            return VARYING
        return fixed + steps * for_each_step


def _time_axis(use: _Tracked, steps: int | None) -> tuple[int | None, ...]:
    if use.span == AT_OFFSETS:
        return (len(use.offsets),)
    if use.span != THROUGHOUT:
        return ()
    if steps is not None and use.field.refs.is_obs:
        return (steps + 1,)
    return (steps,)


def _pruned(nest: Any, uses: Mapping[str, _Tracked]) -> Any:
    """The nest with the uses in place of their fields, and without the others. A part of a tuple becomes a dict."""
    node, fields = tree.flatten(nest)
    if all(field.name in uses for field in fields):
        return tree.builder(node)([uses[field.name] for field in fields])
    children = nest.items() if isinstance(nest, Mapping) else zip(node.keys, nest)
    return {
        key: _pruned(child, uses)
        for key, child in children
        if any(field.name in uses for field in tree.flatten(child)[1])
    }
