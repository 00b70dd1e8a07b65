"""How an env writer stores the fields of a step, and how each kind of item refers to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import tree
from replay_core.spec.arrays import is_text
from replay_core.spec.kinds import MAX_STACK, ItemKind, Sequences, Transitions
from replay_core.spec.signature import Field, Signature
from replay_core.storage.layout import FRAME, INLINE, RAW, TEXT, VARYING, Layout, Place
from replay_core.writers.env import step_items as k
from replay_core.writers.env.parts import names_of

_FLAG, _FLOAT = Field((), bool), Field((), np.float32)
_MOST_CHANNELS = 24
_SMALLEST_IMAGE = 1600  # below this, a coded frame's second reference can cost a stack more than 2%


@dataclass
class Group:
    """Fields that are stored together: one packed row, or one field's frames or texts."""

    codec: int
    is_obs: bool
    size: int = 0  # of the packed row, or of one frame
    cells: int = 0  # frames or texts in one entry; 0 for a packed row
    members: list["Source"] = field(default_factory=list)
    column: int = 0  # of its first reference

    @property
    def width(self) -> int:
        return max(self.cells, self.codec != TEXT) * (2 if self.codec == FRAME else 1)


@dataclass
class Source:
    """One field of a step, named as in "obs/pixels"."""

    name: str
    spec: Field
    index: int  # among the staged columns
    group: Group
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.spec.shape) * self.spec.dtype.itemsize  # type: ignore[arg-type]


@dataclass
class _Use:
    """A source as one field of an item."""

    source: Source
    span: int
    depth: int = 1
    stacks: bool = False


def _matches(pattern: str, name: str) -> bool:
    """A path covers the fields below it, and may leave out its first part."""
    return any(each == pattern or each.startswith(pattern + "/") for each in (name, name.partition("/")[2]))


def _check_patterns(option: str, patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(_matches(pattern, name) for name in names):
            raise InvalidInputError(f"{option} names {pattern!r}, but the fields are {list(names)}")


def _depth(kind: ItemKind, name: str) -> int | None:
    if isinstance(kind.frame_stack, Mapping):
        return next((int(depth) for pattern, depth in kind.frame_stack.items() if _matches(pattern, name)), None)
    return kind.frame_stack and int(kind.frame_stack)


def _check_stack(name: str, shape: Any, depth: int | None) -> int:
    """Frames lie along the first axis, each in one entry of it or, like joined colour channels, in several."""
    fault = f"stacked=True: field {name} has shape {shape}"
    if len(shape) == 3 and depth != shape[0] > _MOST_CHANNELS >= shape[2]:
        raise InvalidInputError(
            f"{fault}, which looks stacked on its last axis. Move that axis first, as VecTransposeImage or "
            f"np.moveaxis(obs, -1, -3) does; or, if it does hold {shape[0]} frames, say frame_stack={shape[0]}"
        )
    if not shape or shape[0] % (depth or 1) or (depth or shape[0]) > MAX_STACK:
        raise InvalidInputError(
            f"{fault}, but its first axis must hold {depth or f'up to {MAX_STACK}'} frames. "
            "frame_stack={field: depth} says which fields are stacks"
        )
    return depth or shape[0]


class Schema:
    """`parts` has the signatures of "obs", "action" and perhaps "extras". Their fields are staged in that order,
    followed by the reward and the two end flags."""

    def __init__(
        self, parts: Mapping[str, Signature], kinds: Sequence[ItemKind], compress: bool | Sequence[str]
    ) -> None:
        self.parts, self._kinds, self._compress = parts, kinds, compress
        named = [pair for part, signature in parts.items() for pair in zip(names_of(part, signature), signature.fields)]
        names, obs_count = [name for name, _ in named], len(parts["obs"].fields)
        self._first_only = [path for kind in kinds if isinstance(kind, Sequences) for path in kind.first_only]
        _check_patterns("first_only", self._first_only, names)
        _check_patterns("compress", [] if isinstance(compress, bool) else compress, names)
        for kind in kinds:
            if isinstance(kind.frame_stack, Mapping):
                _check_patterns("frame_stack", list(kind.frame_stack), names[:obs_count])

        step = Group(RAW, False, k.StepHeader.dtype.itemsize)
        self._packed = {"obs": Group(RAW, True), "step": step, "first_only": Group(RAW, False)}
        self.groups = list(self._packed.values())
        self.sources = [self._place(name, spec, index, index < obs_count) for index, (name, spec) in enumerate(named)]
        offset_of = k.StepHeader.offset_of
        self._header = {
            name: Source(name, _FLOAT if name == "reward" else _FLAG, len(named) + index, step, offset_of(name))
            for index, name in enumerate(("reward", "terminated", "truncated", "mask", "first"))
        }
        step.members += [self._header[name] for name in ("reward", "terminated", "truncated")]
        # The step's own row comes first after the observation's, where the kernel looks for it.
        self.groups = sorted((group for group in self.groups if group.members), key=lambda group: not group.is_obs)
        self.width = 0
        for group in self.groups:
            group.column, self.width = self.width, self.width + group.width
        self.obs_width = step.column
        self.kinds, self._tracks = np.zeros(len(kinds), k.Kind.dtype), list[tuple[int, ...]]()
        self.layouts = [self._lay_out(kind, record) for kind, record in zip(kinds, self.kinds)]
        self.tracks = np.array(self._tracks, k.Track.dtype)

    def _place(self, name: str, spec: Field, index: int, is_obs: bool) -> Source:
        shape: Any = spec.shape
        frames = self._frames_in(name, spec) if is_obs else 0
        size = math.prod(shape) * spec.dtype.itemsize // (frames or 1)
        is_image = spec.dtype == np.uint8 and len(shape) - (shape[:1] == (frames,)) >= 2 and size >= _SMALLEST_IMAGE
        if isinstance(self._compress, bool):
            coded = self._compress and is_image
        else:
            coded = size >= 8 and any(_matches(pattern, name) for pattern in self._compress)
        if is_text(spec.dtype):
            group = Group(TEXT, is_obs, 0, math.prod(shape))
        elif coded or (frames and size):
            group = Group(FRAME if coded else RAW, is_obs, size, frames or 1)
        else:
            apart = any(_matches(pattern, name) for pattern in self._first_only)
            group = self._packed["obs" if is_obs else "first_only" if apart else "step"]
        source = Source(name, spec, index, group)
        group.members.append(source)
        if group.cells or group.codec == TEXT:
            self.groups.append(group)
        else:
            source.offset, group.size = group.size, group.size + source.nbytes
        return source

    def _frames_in(self, name: str, spec: Field) -> int:
        """How many frames the env has stacked in a field; 0 if it is no stack."""
        declared = [kind for kind in self._kinds if kind.stacked and (kind.frame_stack is None or _depth(kind, name))]
        if declared and any(not kind.stacked and _depth(kind, name) for kind in self._kinds):
            raise InvalidInputError(f"field {name} is stacked by the env for one table, and by the writer for another")
        return min((_check_stack(name, spec.shape, _depth(kind, name)) for kind in declared), default=0)

    def _uses(self, kind: ItemKind, part: str, span: int) -> Any:
        uses = []
        first = sum(len(self.parts[each].fields) for each in list(self.parts)[: list(self.parts).index(part)])
        for source in self.sources[first : first + len(self.parts[part].fields)]:
            depth = _depth(kind, source.name) if part == "obs" and not kind.stacked else None
            once = isinstance(kind, Sequences) and any(_matches(path, source.name) for path in kind.first_only)
            uses.append(_Use(source, k.AT_FIRST if once else span, depth or 1, depth is not None))
        return self.parts[part].nest(uses)

    def _item(self, kind: ItemKind) -> dict[str, Any]:
        """The item as a nest of uses, and of places for what its head holds."""
        span = k.AT_FIRST if isinstance(kind, Transitions) else k.THROUGHOUT
        item = {"obs": self._uses(kind, "obs", span), "action": self._uses(kind, "action", span)}
        if isinstance(kind, Transitions):
            item["reward"], item["discount"] = _Inline(_FLOAT, "reward"), _Inline(_FLOAT, "discount")
            item["next_obs"] = self._uses(kind, "obs", k.AT_LAST)
            item["terminated"], item["truncated"] = _Inline(_FLAG, "terminated"), _Inline(_FLAG, "truncated")
        else:
            across = isinstance(kind, Sequences) and kind.across_episodes
            item.update(
                {name: _Use(source, span) for name, source in self._header.items() if across or name != "first"}
            )
        if "extras" in self.parts:
            item["extras"] = self._uses(kind, "extras", span)
        return item

    def _lay_out(self, kind: ItemKind, record: Any) -> Layout:
        steps = _describe(kind, record)
        node, uses = tree.flatten(self._item(kind))
        tracks: dict[tuple[int, ...], int] = {}
        fields, places = [], []
        for use in uses:
            if isinstance(use, _Inline):
                fields.append(use.spec)
                places.append(Place(INLINE, RAW, k.TransitionHeader.offset_of(use.name), use.spec.dtype.itemsize))
                continue
            source, group = use.source, use.source.group
            track = (group.column, group.width, group.is_obs, use.depth, kind.stack_padding == "zeros", use.span)
            time = () if use.span != k.THROUGHOUT else (None if steps is None else steps + group.is_obs,)
            fields.append(Field((*time, *(use.depth,) * use.stacks, *source.spec.shape), source.spec.dtype))
            size = group.size if group.cells or group.codec == TEXT else source.nbytes
            places.append(Place(tracks.setdefault(track, len(tracks)), group.codec, source.offset, size))
        record["track_count"], record["first_track"] = len(tracks), len(self._tracks)
        self._tracks += tracks
        refs = []
        for _, width, is_obs, depth, _, span in tracks:
            throughout = span == k.THROUGHOUT
            record["fixed_refs"] += width * depth * (is_obs or not throughout)
            record["step_refs"] += width * depth * throughout
            refs.append(VARYING if steps is None else width * depth * (steps + is_obs if throughout else 1))
        inline = k.TransitionHeader.dtype.itemsize if isinstance(kind, Transitions) else 0
        return Layout(Signature(node, fields), places, refs, inline)


@dataclass
class _Inline:
    spec: Field
    name: str  # in the `TransitionHeader`


def _describe(kind: ItemKind, record: Any) -> int | None:
    """Fill in the kernel's record of a kind, and return the steps in one of its items."""
    if isinstance(kind, Transitions):
        record["type"], record["length"], record["stride"], record["gamma"] = k.TRANSITIONS, kind.n_step, 1, kind.gamma
        return kind.n_step
    if isinstance(kind, Sequences):
        record["type"], record["length"], record["stride"] = k.SEQUENCES, kind.length, kind.stride
        record["burn_in"], record["pad"], record["across_episodes"] = kind.burn_in, kind.pad, kind.across_episodes
        return kind.length + kind.burn_in
    record["type"] = k.EPISODES
    return None
