"""How an env writer stores the fields of a step, and how each table's items refer to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import is_text
from replay_core.spec.compression import Codec, Codecs, codec_for
from replay_core.spec.images import MOST_CHANNELS, SMALLEST_IMAGE
from replay_core.spec.kinds import MAX_STACK, ItemKind, Sequences, Steps
from replay_core.spec.paths import check_paths, covers, in_obs
from replay_core.spec.signature import Field, Signature
from replay_core.storage.codecs import coding
from replay_core.storage.items.cutters import CutPlan, plan_cut
from replay_core.storage.items.cutting import REWARD_START, StepHeader, TrackSource
from replay_core.storage.items.layout import ARRAY, FRAME, INLINE, RAW, TEXT, entry_bytes_of, nbytes_of
from replay_core.storage.steps.rows import HEADER_FIELDS, BlobField, RowFormat, lay_out_row
from replay_core.writers.env.entries import FIRST_FIELD, BlobGroup, StagedField
from replay_core.writers.env.parts import StepPart, StepParts


class StepField(NamedTuple):
    """One field of a step, named as in "obs/pixels": where it is staged, and where it is stored."""

    name: str
    spec: Field
    column: int  # in a block
    group: BlobGroup
    offset: int  # as in a `FieldPlace`
    coder: Codec | None  # of JPEG and ZSTD


class RowPlan(NamedTuple):
    """How the rows of a table of `Steps` are made. The last three are as in a `StepOutbox`."""

    rows: RowFormat
    signature: Signature  # of a one-step transition
    obs_fields: np.ndarray
    step_fields: np.ndarray
    tracks: np.ndarray


def _depth(kind: ItemKind, name: str) -> int | None:
    """What the kind's `frame_stack` says of a field of the observation."""
    if isinstance(kind.frame_stack, Mapping):
        return next((int(depth) for path, depth in kind.frame_stack.items() if covers(in_obs(path), name)), None)
    return kind.frame_stack and int(kind.frame_stack)


def is_stacked(kind: ItemKind, name: str) -> bool:
    """Whether the kind's items show this field of the observation as a stack, be it the env's or the writer's."""
    return bool(_depth(kind, name)) or (kind.stacked and kind.frame_stack is None)


def _writers_depth(kind: ItemKind, field: StepField) -> int | None:
    """How many of a field's last values the writer stacks for this kind, if it does."""
    return _depth(kind, field.name) if field.group.is_obs and not kind.stacked else None


def _check_stack(name: str, shape: Any, depth: int | None) -> int:
    """The depth of a stack. Its frames lie along the first axis, in one entry or, as joined channels do, in several."""
    fault = f"stacked=True: field {name} has shape {shape}"
    if len(shape) == 3 and depth != shape[0] > MOST_CHANNELS >= shape[2]:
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
    """How a writer stores each field of a step, and each table's plan for its items. Writers share it.

    Attributes:
        staged: The fields of a block's columns: the env and the kind of entry, the fields of the parts, and then the
            reward, the two end flags and the discount. A varying array, or frames that came coded, are `bytes` there.
        groups: Those that need blobs, the observation's first.
        width: The references of all of them. `obs_width` counts the observation's.
    """

    def __init__(
        self, parts: StepParts, kinds: Sequence[ItemKind], compress: bool | Sequence[str], codecs: Codecs
    ) -> None:
        self._parts = parts
        self._codecs = codecs
        self._kinds = kinds
        self._compress = compress
        self._first_only = [path for kind in kinds if isinstance(kind, Sequences) for path in kind.first_only]
        self._mutable = [path for kind in kinds if isinstance(kind, Steps) for path in kind.mutable]
        self._reward = Field(parts.reward_shape, np.float32)
        self._check_options()

        self.staged = [Field((), np.int32), Field((), np.int8)]
        self.fields: list[StepField] = []
        self.groups: list[BlobGroup] = []
        # The step's own blob comes first after the observation's, where the kernels look for it.
        self._packed_obs = self._add_group(RAW, True, 0, 0)
        self._packed_step = self._add_group(RAW, False, REWARD_START + nbytes_of(self._reward), 0)
        self._packed_first_only = self._add_group(RAW, False, 0, 0)
        self._fields_of = {
            part.name: [self._place(part, name, spec) for name, spec in zip(part.names, part.signature.fields)]
            for part in parts.nests()
        }
        self._add_field("reward", self._reward, self._packed_step, REWARD_START)
        for name in ("terminated", "truncated", "discount"):
            self._add_field(name, HEADER_FIELDS[name], self._packed_step, StepHeader.offset_of(name))
        for group in self.groups:
            members = [each for each in self.fields if each.group is group]
            group.fields = StagedField.array(
                StagedField(each.column, nbytes_of(each.spec), each.offset) for each in members
            )
        self.has_texts = any(group.codec >= TEXT for group in self.groups)  # or other blobs of any size
        self.has_coders = any(field.coder for field in self.fields)  # which are Python code
        self.deepest = max(_writers_depth(kind, field) or 1 for kind in kinds for field in self.fields)

        self._plan_with(sorted((each for each in self.groups if len(each.fields)), key=lambda each: not each.is_obs))
        row_plans = [each for each in self.plans if isinstance(each, RowPlan)]
        if len(row_plans) == len(kinds):  # what all rows hold themselves needs no blob
            columns = {column for each in row_plans for column in each.tracks["column"].tolist()}
            self._plan_with([group for group in self.groups if group.column in columns])

    def _check_options(self) -> None:
        parts = self._parts
        names = [name for part in parts.nests() for name in part.names]
        check_paths("compress", self._codecs, names)
        if not isinstance(self._compress, bool):
            check_paths("compress", self._compress, names)
        for kind in self._kinds:
            if isinstance(kind.frame_stack, Mapping):
                check_paths("frame_stack", map(in_obs, kind.frame_stack), parts.obs.names)
        writable = ["reward"]
        for part in parts.nests()[1:]:
            writable += [name for name, spec in zip(part.names, part.signature.fields) if not is_text(spec.dtype)]
        for path in self._mutable:
            if not any(covers(path, name) for name in writable):
                raise InvalidInputError(
                    f"mutable names {path!r}, but the fields that can be written are {sorted(writable)}"
                )

    def _add_group(self, codec: int, is_obs: bool, size: int, cells: int) -> BlobGroup:
        width = 2 * cells if codec == FRAME else cells
        if codec == RAW and not cells:
            width = 1
        self.groups.append(BlobGroup(codec=codec, is_obs=is_obs, size=size, cells=cells, width=width))
        return self.groups[-1]

    def _add_field(
        self, name: str, spec: Field, group: BlobGroup, offset: int, coder: Codec | None = None
    ) -> StepField:
        self.fields.append(StepField(name, spec, FIRST_FIELD + len(self.fields), group, offset, coder))
        self.staged.append(spec)
        return self.fields[-1]

    def _place(self, part: StepPart, name: str, spec: Field) -> StepField:
        """Give a field its group."""
        shape: Any = spec.shape
        is_obs = part.name == "obs"
        codec = codec_for(self._codecs, name)
        if None in shape:
            return self._place_varying(name, spec, is_obs, codec)
        frames = self._frames_in(name, spec) if is_obs else 0
        if codec is not None:
            coded = part.coded.get(name)
            axes = len(coded.frame.shape) if coded else coding.frame_axes(codec, spec, name, is_stack=frames > 0)
            if nbytes_of(spec):
                field = self._place_coded(name, spec, is_obs, codec, axes)
                if coded:
                    self.staged[-1] = Field(shape[: len(shape) - axes], bytes)
                return field
        size = nbytes_of(spec) // (frames or 1)
        if is_text(spec.dtype):
            return self._add_field(name, spec, self._add_group(TEXT, is_obs, 0, math.prod(shape)), 0)
        if self._is_image(name, spec, frames, size):
            return self._add_field(name, spec, self._add_group(FRAME, is_obs, size, frames or 1), 0)
        if frames and size:
            return self._add_field(name, spec, self._add_group(RAW, is_obs, size, frames), 0)
        group = self._packed_obs if is_obs else self._packed_step
        if not is_obs and any(covers(path, name) for path in self._first_only):
            group = self._packed_first_only
        group.size += nbytes_of(spec)
        return self._add_field(name, spec, group, group.size - nbytes_of(spec))

    def _place_varying(self, name: str, spec: Field, is_obs: bool, codec: Codec | None) -> StepField:
        if is_obs and any(is_stacked(kind, name) for kind in self._kinds):
            raise InvalidInputError(
                f"field {name} varies in length, so it cannot be stacked: frame_stack={{field: depth}} names others"
            )
        if codec is not None:
            raise InvalidInputError(f"field {name} varies in length, so a writer cannot compress it")
        field = self._add_field(name, spec, self._add_group(ARRAY, is_obs, entry_bytes_of(spec), 1), len(spec.shape))
        self.staged[-1] = Field((), bytes)
        return field

    def _place_coded(self, name: str, spec: Field, is_obs: bool, codec: Codec, axes: int) -> StepField:
        if self._is_mutable(name):
            raise InvalidInputError(f"field {name} is mutable, so it cannot be compressed")
        stack: Any = spec.shape[: len(spec.shape) - axes]
        cells = math.prod(stack)
        group = self._add_group(coding.number_of(codec), is_obs, nbytes_of(spec) // cells, cells)
        return self._add_field(name, spec, group, axes, codec)

    def _is_mutable(self, name: str) -> bool:
        return not covers("obs", name) and any(covers(path, name) for path in self._mutable)

    def _is_image(self, name: str, spec: Field, frames: int, frame_bytes: int) -> bool:
        """Whether `compress` has a field stored as frames that differ from a key frame."""
        if self._is_mutable(name):
            return False
        if not isinstance(self._compress, bool):
            return frame_bytes >= 8 and any(covers(path, name) for path in self._compress)
        frame_axes = len(spec.shape)
        if spec.shape[:1] == (frames,):
            frame_axes -= 1
        return self._compress and spec.dtype == np.uint8 and frame_axes >= 2 and frame_bytes >= SMALLEST_IMAGE

    def _frames_in(self, name: str, spec: Field) -> int:
        """How many frames the env has stacked in a field; 0 if it is no stack."""
        stacking = [kind for kind in self._kinds if is_stacked(kind, name)]
        if len({kind.stacked for kind in stacking}) > 1:
            raise InvalidInputError(f"field {name} is stacked by the env for one table, and by the writer for another")
        return min((_check_stack(name, spec.shape, _depth(kind, name)) for kind in stacking if kind.stacked), default=0)

    def _plan_with(self, groups: list[BlobGroup]) -> None:
        """Give these groups their references, and plan each table's items. The other groups get no blobs."""
        for number, group in enumerate(self.groups):
            group.column = -1 - number
        self.groups = groups
        self.width = 0
        for group in groups:
            group.column = self.width
            self.width += group.width
        self.obs_width = sum(group.width for group in groups if group.is_obs)
        self.plans = list(map(self._plan, self._kinds))

    def _plan(self, kind: ItemKind) -> CutPlan | RowPlan:
        shows_discount = self._parts.has_discount
        shown = {
            part.name: part.signature.nest([_as_shown(kind, field) for field in self._fields_of[part.name]])
            for part in self._parts.nests()
        }
        if not isinstance(kind, Steps):
            return plan_cut(kind, shown, self._reward, shows_discount, self._packed_step.column)
        layout, refs = lay_out_row(shown, self._reward, replace(kind, priority=None), shows_discount)
        rows = RowFormat(layout)
        inline: dict[bool, list[StagedField]] = {True: [], False: []}
        for field in self.fields:
            in_row = rows.fields[field.name]
            if in_row.place.track == INLINE:
                inline[in_row.is_obs].append(StagedField(field.column, in_row.size, in_row.offset))
        tracks = TrackSource.array(cast(list[TrackSource], refs))
        return RowPlan(rows, rows.transition, StagedField.array(inline[True]), StagedField.array(inline[False]), tracks)


def _as_shown(kind: ItemKind, field: StepField) -> BlobField:
    """A field, as this kind's items refer to it."""
    group = field.group
    spec = field.spec
    refs = TrackSource(group.column, width=group.width, is_obs=group.is_obs, depth=1)
    if (depth := _writers_depth(kind, field)) is not None:
        spec = Field((depth, *spec.shape), spec.dtype)
        refs = replace(refs, depth=depth, stacks_zeros=kind.stack_padding == "zeros")
    size = nbytes_of(field.spec) if group.codec == RAW and not group.cells else group.size
    return BlobField(field.name, spec, refs, refs.width * refs.depth, group.codec, field.offset, size)
