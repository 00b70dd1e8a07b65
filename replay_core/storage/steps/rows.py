"""The row: the one form of a step in a writer's outbox, on the wire, in a table of `Steps` and in a checkpoint.

A row holds an observation and the step that led to it, in this order:

- a `RowHeader`, and the reward's float32s;
- the plain fields of the action and the extras, and then those of the observation;
- int32 references to the blobs of the action and the extras, and then to those of the observation.

Frames, texts, varying arrays and large observations lie in such blobs. A row that starts an episode holds no step.
A row has a `Layout`, as the head of an item has, so rows are packed and checked as heads are.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.jit import Float32, Int32, Record
from replay_core.limits import MAX_ITEM_BYTES, check_int
from replay_core.spec import tree
from replay_core.spec.kinds import Steps
from replay_core.spec.paths import covers
from replay_core.spec.signature import Field, Signature
from replay_core.storage.items.layout import (
    ARRAY,
    INLINE,
    RAW,
    VARYING,
    FieldPlace,
    Layout,
    LayoutBuilder,
    entry_bytes_of,
    nbytes_of,
)

_LARGEST_INLINE_OBS = 1024  # bytes; a larger one stays a blob of its own, which other tables can share
FLAG = Field((), bool)
FLOAT = Field((), np.float32)
HEADER_FIELDS = {"terminated": FLAG, "truncated": FLAG, "discount": FLOAT}
PARTS = ("obs", "action", "extras")


class RowHeader(Record, packed=True):
    """The start of a row."""

    terminated: bool
    truncated: bool
    discount: Float32  # the env's own


REWARD_START = RowHeader.dtype.itemsize
DISCOUNT_START = RowHeader.offset_of("discount")


class StepStamp(Record, packed=True):
    """One step on its way into a table: its place in its env's stream, and its two rows.

    With the row of its observation, a step can start a stream anew, after a `clear` or a server's restart.
    """

    stream: int  # a random name for the env's history
    position: int  # of its observation
    before: Int32  # the number of that observation's row
    row: Int32
    horizon: Int32  # or one of the two below
    envs: Int32  # of its writer, by which the table sizes its chunks
    first: bool  # of its episode


DEFAULT_HORIZON = 0  # the n of the table's default view
MOST_HORIZON = 2**31 - 1  # to wait for the episode's end


class EpisodeEnd(Record):
    """An episode that was cut off after its last step had been sent."""

    stream: int
    position: int  # of its final observation


@dataclass(frozen=True)
class BlobField:
    """A field of a step, as a writer keeps it in blobs. The last three are those of a `FieldPlace`."""

    name: str
    spec: Field
    track: Any  # fields that are cells of the same blobs have equal ones
    refs: int  # for one step
    codec: int
    offset: int
    size: int


def place_fields(fields: Sequence[BlobField], start: int) -> LayoutBuilder:
    """Place the fields in their order, those that are plain inline from `start` on."""
    builder = LayoutBuilder(inline=start)
    for field in fields:
        in_blob = sum(other.size for other in fields if other.track == field.track)
        is_small = in_blob <= _LARGEST_INLINE_OBS or not covers("obs", field.name)
        if field.codec == RAW and field.refs == 1 and is_small:
            builder.add_inline(field.spec)
        else:
            builder.add_track(field.spec, field.codec, field.offset, field.size, refs=field.refs, source=field.track)
    return builder


def lay_out_row(
    parts: Mapping[str, Any], reward: Field, kind: Steps, shows_discount: bool
) -> tuple[Layout, list[Hashable]]:
    """The layout of a row, and the `track` that each of its tracks stands for.

    `parts` has "obs", "action" and perhaps "extras", each a nest of `BlobField`s. They are placed by name, so that
    writers agree whatever containers they use.
    """
    fields = sorted(tree.flatten(parts)[1], key=_order_in_row)
    placed = place_fields(fields, REWARD_START + nbytes_of(reward))
    check_int("a step's bytes", placed.inline + 4 * sum(placed.tracks), 0, MAX_ITEM_BYTES)
    specs = {field.name: field.spec for field in fields} | HEADER_FIELDS | {"reward": reward}
    places = {field.name: place for field, place in zip(fields, placed.places)} | _header_places(reward)
    node, _ = tree.flatten({**parts, **dict.fromkeys(("reward", *HEADER_FIELDS), 0)})
    names = list(map(tree.path_name, node.paths()))
    signature = Signature(node, [specs[name] for name in names])
    in_order = [places[name] for name in names]
    layout = Layout(signature, in_order, placed.tracks, placed.inline, stream=kind, shows_discount=shows_discount)
    return layout, list(placed.sources)


def _order_in_row(field: BlobField) -> tuple[bool, str]:
    return covers("obs", field.name), field.name


def _header_places(reward: Field) -> dict[str, FieldPlace]:
    places = {
        name: FieldPlace(INLINE, RAW, RowHeader.offset_of(name), nbytes_of(spec))
        for name, spec in HEADER_FIELDS.items()
    }
    return places | {"reward": FieldPlace(INLINE, RAW, REWARD_START, nbytes_of(reward))}


class RowField(NamedTuple):
    """A field of a row. Its `size` bytes at `offset` are its value or, unless it is inline, its references."""

    name: str
    spec: Field
    place: FieldPlace
    offset: int
    size: int
    is_obs: bool


class RowFormat:
    """A row's layout, read as a step. Any layout is safe to give: what is not a writer's is refused."""

    def __init__(self, layout: Layout) -> None:
        if layout.stream is None or VARYING in layout.tracks or layout.episodic:
            raise _malformed()
        self.layout = layout
        self.kind = layout.stream
        self.row_bytes = layout.inline + 4 * sum(layout.tracks)
        signature = layout.signature
        self.fields = {
            name: _row_field(layout, name, spec, place)
            for name, spec, place in zip(signature.names, signature.fields, layout.places)
        }
        if len(self.fields) < len(signature.names):
            raise InvalidInputError(f"two fields of a step have the same path, among {list(signature.names)}")
        keys = set(signature.node.keys) - {"extras"}
        if keys != {"obs", "action", "reward", *HEADER_FIELDS} or "reward" not in self.fields:
            raise _malformed()
        self.reward = self.fields["reward"].spec
        specs = HEADER_FIELDS | {"reward": Field(self.reward.shape, np.float32)}
        for name, place in _header_places(self.reward).items():
            if name not in self.fields or (self.fields[name].spec, self.fields[name].place) != (specs[name], place):
                raise _malformed()
        # The step's part of a row lies before these, among the inline bytes and among the references.
        of_steps = [each for each in self.fields.values() if not each.is_obs]
        self.obs_start = max(each.offset + each.size for each in of_steps if each.place.track == INLINE)
        self.obs_refs_start = max([layout.inline, *(each.offset + each.size for each in of_steps)])
        self.mutable = {
            each.name: each
            for each in of_steps
            if (each.place.track == INLINE or (each.place.codec == ARRAY and entry_bytes_of(each.spec)))
            and each.name not in HEADER_FIELDS
            and any(covers(path, each.name) for path in self.kind.mutable)
        }
        check_int("a step's bytes", self.row_bytes, 0, MAX_ITEM_BYTES)
        self.transition = self._transition()

    def _transition(self) -> Signature:
        """The signature of the table: that of a one-step transition."""
        specs = self.layout.signature.spec()
        shown = ("obs", "action", "reward", "discount", "next_obs", "terminated", "truncated", "extras")
        return Signature.of_spec(
            {key: specs[key.removeprefix("next_")] for key in shown if key in specs or key == "next_obs"}
        )

    def conflict(self, other: "RowFormat") -> str | None:
        """Why the rows of `other`, which fit the table's signature, cannot lie beside these."""
        if self.mutable.keys() != other.mutable.keys():
            return f"its steps have mutable={tuple(self.mutable)}, and these have {tuple(other.mutable)}"
        if (self.fields, self.layout.tracks, self.row_bytes) != (other.fields, other.layout.tracks, other.row_bytes):
            return "it holds rc.Steps that were written with other settings of compress, frame_stack or stacked"
        return None


def _row_field(layout: Layout, name: str, spec: Field, place: FieldPlace) -> RowField:
    offset = place.offset
    size = place.size
    if place.track != INLINE:
        offset = layout.inline + 4 * sum(layout.tracks[: place.track])
        size = 4 * layout.tracks[place.track]
    return RowField(name, spec, place, offset, size, covers("obs", name))


def _malformed() -> InvalidInputError:
    return InvalidInputError("malformed items: they are not the steps of an env writer")
