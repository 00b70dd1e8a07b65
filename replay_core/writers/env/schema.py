"""How an env writer stores the fields of a step, and how each table's items refer to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec.arrays import dtype_name, is_text
from replay_core.spec.compression import Codec, Codecs, codec_for
from replay_core.spec.images import MOST_CHANNELS, SMALLEST_IMAGE
from replay_core.spec.kinds import MAX_STACK, ItemKind, Sequences, Steps
from replay_core.spec.paths import check_paths, covers, in_obs
from replay_core.spec.signature import Field, Signature
from replay_core.storage.codecs import coding
from replay_core.storage.items.cutters import CutPlan, Refs, plan_cut
from replay_core.storage.items.cutting import REWARD_START, StepHeader
from replay_core.storage.items.layout import ARRAY, FRAME, RAW, TEXT, StreamOptions, entry_bytes_of, nbytes_of
from replay_core.storage.steps.rows import HEADER_FIELDS, BlobField, RowFormat, lay_out_row
from replay_core.writers.env.parts import Part


@dataclass
class Group:
    """Fields that are stored together: one packed blob, or one field's frames, texts or varying array."""

    codec: int
    is_obs: bool
    size: int = 0  # of the packed blob, or of one frame
    cells: int = 0  # frames or texts in one entry; 0 for a packed blob
    coder: Codec | None = None  # of JPEG and ZSTD
    members: list["Source"] = field(default_factory=list)
    column: int = 0  # of its first reference

    @property
    def is_packed(self) -> bool:
        return self.codec == RAW and not self.cells

    @property
    def width(self) -> int:
        if self.is_packed:
            return 1
        if self.codec == FRAME:
            return 2 * self.cells
        return self.cells


@dataclass
class Source:
    """One staged field of a step, named as in "obs/pixels"."""

    name: str
    spec: Field
    index: int  # among the staged fields
    group: Group
    offset: int  # as in a `FieldPlace`
    staged: Field  # `bytes`, for a varying array and for frames that came coded

    @property
    def nbytes(self) -> int:
        return nbytes_of(self.spec)


class RowPlan(NamedTuple):
    """How the rows of a table of `Steps` are made."""

    rows: RowFormat
    tracks: list[Any]  # the `Refs` of each
    signature: Signature  # of a one-step transition


def _depth(kind: ItemKind, name: str) -> int | None:
    if isinstance(kind.frame_stack, Mapping):
        return next((int(depth) for path, depth in kind.frame_stack.items() if covers(in_obs(path), name)), None)
    return kind.frame_stack and int(kind.frame_stack)


def _check_stack(name: str, shape: Any, depth: int | None) -> int:
    """Frames lie along the first axis, each in one entry of it or, like joined colour channels, in several."""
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
    """How a writer stores each field of a step, and each table's plan for its items.

    `parts` are "obs", "action" and perhaps "extras".

    Their fields are staged in that order, followed by the reward, the two end flags and the discount.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        reward: Field,
        shows_discount: bool,
        kinds: Sequence[ItemKind],
        compress: bool | Sequence[str],
        codecs: Codecs,
    ) -> None:
        self._parts = {part.name: part.signature for part in parts}
        self._codecs = codecs
        self._frame_axes = {name: axes for part in parts for name, axes in part.frame_axes.items()}
        self._kinds = kinds
        self._compress = compress
        self._first_only = [path for kind in kinds if isinstance(kind, Sequences) for path in kind.first_only]
        self._mutable = [path for kind in kinds if isinstance(kind, Steps) for path in kind.mutable]
        specs = {part.name: list(zip(part.names, part.signature.fields)) for part in parts}
        self._check_options(specs)

        step = Group(RAW, False, REWARD_START + nbytes_of(reward))
        self._packed = {"obs": Group(RAW, True), "step": step, "first_only": Group(RAW, False)}
        self.groups = list(self._packed.values())
        self.sources: list[Source] = []
        self._sources_of = {
            part: [self._place(name, spec, part == "obs") for name, spec in named] for part, named in specs.items()
        }
        self._add_source("reward", reward, step, REWARD_START)
        for name in ("terminated", "truncated", "discount"):
            self._add_source(name, HEADER_FIELDS[name], step, StepHeader.offset_of(name))
        self.has_texts = any(group.codec >= TEXT for group in self.groups)  # or other blobs of any size
        self.has_coders = any(group.coder for group in self.groups)  # which are Python code
        self.deepest = max(self._stack_depth(kind, source) or 1 for kind in kinds for source in self.sources)

        def plan(kind: ItemKind) -> CutPlan | RowPlan:
            if not isinstance(kind, Steps):
                return plan_cut(kind, self._fields_for(kind), reward, shows_discount, step.column)
            options = StreamOptions(replace(kind, priority=None), shows_discount)
            layout, tracks = lay_out_row(self._fields_for(kind), reward, options)
            rows = RowFormat(layout)
            return RowPlan(rows, tracks, rows.transition)

        # The step's own blob comes first after the observation's, where the kernels look for it.
        self._keep_groups(sorted((group for group in self.groups if group.members), key=lambda each: not each.is_obs))
        self.plans = list(map(plan, kinds))
        row_plans = [each for each in self.plans if isinstance(each, RowPlan)]
        if len(row_plans) == len(kinds):  # what all rows hold themselves needs no blob
            columns = {refs.column for each in row_plans for refs in each.tracks}
            self._keep_groups([group for group in self.groups if group.column in columns])
            self.plans = list(map(plan, kinds))

    def describe(self) -> dict[str, Any]:
        """Each field, and where its blobs hold it, as JSON."""
        return {
            source.name: {
                "field": f"{dtype_name(source.spec.dtype)}{list(source.spec.shape)}",
                "place": [
                    source.group.codec,
                    source.group.column,
                    source.group.width,
                    source.group.size,
                    source.offset,
                ],
            }
            for source in self.sources
        }

    def check_same(self, saved: Mapping[str, Any]) -> None:
        """Refuse the blobs of a schema that `describe` gave otherwise."""
        own = self.describe()
        for name, source in saved.items():
            if own[name]["field"] != source["field"]:
                raise InvalidInputError(
                    f"the state does not fit the tables: it has field {name} as {source['field']}, "
                    f"and they as {own[name]['field']}"
                )
        recoded = [name for name, source in saved.items() if own[name]["place"][0] != source["place"][0]]
        if own != saved:
            raise InvalidInputError(
                "the state does not fit this writer: it was saved with another compress="
                + (f" for field {recoded[0]}" if recoded else "")
            )

    def _keep_groups(self, groups: list[Group]) -> None:
        for number, group in enumerate(self.groups):
            group.column = -1 - number
        self.groups = groups
        self.width = 0
        for group in groups:
            group.column = self.width
            self.width += group.width
        self.obs_width = sum(group.width for group in groups if group.is_obs)

    def _check_options(self, specs: Mapping[str, list[tuple[str, Field]]]) -> None:
        names = [name for named in specs.values() for name, _ in named]
        check_paths("compress", self._codecs, names)
        if not isinstance(self._compress, bool):
            check_paths("compress", self._compress, names)
        for kind in self._kinds:
            if isinstance(kind.frame_stack, Mapping):
                check_paths("frame_stack", map(in_obs, kind.frame_stack), [name for name, _ in specs["obs"]])
        writable = ["reward"]
        for part in specs.keys() - {"obs"}:
            writable += [name for name, spec in specs[part] if not is_text(spec.dtype)]
        for path in self._mutable:
            if not any(covers(path, name) for name in writable):
                raise InvalidInputError(
                    f"mutable names {path!r}, but the fields that can be written are {sorted(writable)}"
                )

    def _add_source(self, name: str, spec: Field, group: Group, offset: int, staged: Field | None = None) -> Source:
        source = Source(name, spec, len(self.sources), group, offset, staged or spec)
        self.sources.append(source)
        group.members.append(source)
        return source

    def _place(self, name: str, spec: Field, is_obs: bool) -> Source:
        shape: Any = spec.shape
        codec = codec_for(self._codecs, name)
        if None in shape:
            return self._place_varying(name, spec, is_obs, codec)
        frames = self._frames_in(name, spec) if is_obs else 0
        if codec is not None:
            axes = self._frame_axes.get(name)
            if axes is None:
                axes = coding.frame_axes(codec, spec, name, is_stack=frames > 0)
            if nbytes_of(spec):
                return self._place_coded(name, spec, is_obs, codec, axes)
        size = nbytes_of(spec) // (frames or 1)
        if is_text(spec.dtype):
            group = Group(TEXT, is_obs, 0, math.prod(shape))
        elif self._is_coded(name, spec, frames, size):
            group = Group(FRAME, is_obs, size, frames or 1)
        elif frames and size:
            group = Group(RAW, is_obs, size, frames)
        else:
            group = self._packed_group(name, is_obs)
            group.size += nbytes_of(spec)
            return self._add_source(name, spec, group, group.size - nbytes_of(spec))
        self.groups.append(group)
        return self._add_source(name, spec, group, 0)

    def _place_varying(self, name: str, spec: Field, is_obs: bool, codec: Codec | None) -> Source:
        is_stacked = any(_depth(kind, name) or (kind.stacked and kind.frame_stack is None) for kind in self._kinds)
        if is_obs and is_stacked:
            raise InvalidInputError(
                f"field {name} varies in length, so it cannot be stacked: frame_stack={{field: depth}} names others"
            )
        if codec is not None:
            raise InvalidInputError(f"field {name} varies in length, so a writer cannot compress it")
        self.groups.append(Group(ARRAY, is_obs, entry_bytes_of(spec), 1))
        return self._add_source(name, spec, self.groups[-1], len(spec.shape), Field((), bytes))

    def _place_coded(self, name: str, spec: Field, is_obs: bool, codec: Codec, axes: int) -> Source:
        if self._is_mutable(name):
            raise InvalidInputError(f"field {name} is mutable, so it cannot be compressed")
        stack: Any = spec.shape[: len(spec.shape) - axes]
        cells = math.prod(stack)
        self.groups.append(Group(coding.number_of(codec), is_obs, nbytes_of(spec) // cells, cells, codec))
        return self._add_source(
            name, spec, self.groups[-1], axes, Field(stack, bytes) if name in self._frame_axes else None
        )

    def _is_mutable(self, name: str) -> bool:
        return not covers("obs", name) and any(covers(path, name) for path in self._mutable)

    def _is_coded(self, name: str, spec: Field, frames: int, frame_bytes: int) -> bool:
        if self._is_mutable(name):
            return False
        if not isinstance(self._compress, bool):
            return frame_bytes >= 8 and any(covers(path, name) for path in self._compress)
        frame_axes = len(spec.shape)
        if spec.shape[:1] == (frames,):
            frame_axes -= 1
        return self._compress and spec.dtype == np.uint8 and frame_axes >= 2 and frame_bytes >= SMALLEST_IMAGE

    def _packed_group(self, name: str, is_obs: bool) -> Group:
        if is_obs:
            return self._packed["obs"]
        if any(covers(path, name) for path in self._first_only):
            return self._packed["first_only"]
        return self._packed["step"]

    def _frames_in(self, name: str, spec: Field) -> int:
        """How many frames the env has stacked in a field; 0 if it is no stack."""
        declared = [kind for kind in self._kinds if kind.stacked and (kind.frame_stack is None or _depth(kind, name))]
        if declared and any(not kind.stacked and _depth(kind, name) for kind in self._kinds):
            raise InvalidInputError(f"field {name} is stacked by the env for one table, and by the writer for another")
        return min((_check_stack(name, spec.shape, _depth(kind, name)) for kind in declared), default=0)

    @staticmethod
    def _stack_depth(kind: ItemKind, source: Source) -> int | None:
        """How many of a field's last values the writer stacks for this kind, if it does."""
        if source.group.is_obs and not kind.stacked:
            return _depth(kind, source.name)
        return None

    def _fields_for(self, kind: ItemKind) -> dict[str, Any]:
        return {
            part: self._parts[part].nest([self._field_for(kind, source) for source in sources])
            for part, sources in self._sources_of.items()
        }

    def _field_for(self, kind: ItemKind, source: Source) -> BlobField:
        group = source.group
        spec = source.spec
        refs = Refs(group.column, width=group.width, is_obs=group.is_obs)
        if (depth := self._stack_depth(kind, source)) is not None:
            spec = Field((depth, *spec.shape), spec.dtype)
            refs = refs._replace(depth=depth, stacks_zeros=kind.stack_padding == "zeros")
        size = source.nbytes if group.is_packed else group.size
        return BlobField(source.name, spec, refs, refs.width * refs.depth, group.codec, source.offset, size)
