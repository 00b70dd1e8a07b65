"""How the fields of an item lie in blobs.

An item is one *head* blob: its inline bytes, then an int32 count for each track of varying length, then the int32 blob
references of each *track* in turn. Reference 0 reads as zeros, or as an empty text or array. A field is either inline,
or one *cell* from each blob of a track, the cells joined in order. Items of one table may have different layouts.

The codec says what a cell is:
- RAW: `size` bytes at `offset` of a blob.
- FRAME: a key blob and a delta, which `storage/codecs/frames.py` describes, for `size` bytes.
- TEXT: a blob of any length.
- ARRAY: a blob with the field's last `offset` axes, some of which vary. If only the first of them does, the blob has
  just the array's bytes, `size` for each entry. Otherwise an int32 for each varying axis comes first, and `size` is 1.
- JPEG, ZSTD: a blob, which `codecs/coding.py` describes, for the field's last `offset` axes and their `size` bytes.
  If some of those vary, they are all of the field's, an int32 for each that varies comes first, and `size` is 1.
"""

import functools
import json
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.jit import record_address
from replay_core.limits import MAX_FIELDS, MAX_ITEM_BYTES, MAX_LAYOUT_CHARS, check_int
from replay_core.spec.arrays import is_text
from replay_core.spec.kinds import Steps, Transitions, describe_steps, make_steps
from replay_core.spec.signature import Field, Signature, element_count
from replay_core.spec.tree import Node
from replay_core.storage.items.plans import (
    ARRAY,
    FRAME,
    INLINE,
    JPEG,
    RAW,
    TEXT,
    VARYING,
    ZSTD,
    FieldPlace,
    LayoutPlan,
    TrackPlan,
)

_REF_BYTES = 4
_SMALLEST_FRAME = 8


class Layout:
    """A signature with a place for each field. A field on a VARYING track has `None` as its first axis.

    If it is `episodic`, an item's first reference is a blob that its whole episode shares. Tables count those blobs.
    With `stream`, it is the layout of a row of those `Steps`, which `storage/steps/rows.py` describes. It then
    `shows_discount` if the env gives its own.
    With `returns`, the items are transitions that a writer has cut with that n and gamma.
    """

    def __init__(
        self,
        signature: Signature,
        places: Sequence[FieldPlace],
        tracks: Sequence[int] = (),
        inline: int = 0,
        *,
        episodic: bool = False,
        stream: Steps | None = None,
        shows_discount: bool = False,
        returns: Transitions | None = None,
    ) -> None:
        self.signature = signature
        self.places = tuple(places)
        self.tracks = tuple(tracks)
        self.inline = inline
        self.episodic = episodic
        self.stream = stream
        self.shows_discount = shows_discount
        self.returns = returns
        check_int("an item's inline bytes", inline, 0, MAX_ITEM_BYTES)
        if len(self.places) != len(signature.fields) or len(self.tracks) > MAX_FIELDS:
            raise InvalidInputError(f"a layout needs one place for each field, and at most {MAX_FIELDS} tracks")
        for refs in self.tracks:
            check_int("a track's references", refs, VARYING, MAX_ITEM_BYTES // 4)
        if episodic and not (self.tracks and self.tracks[0] > 0):
            raise InvalidInputError("an episodic layout needs a first track of fixed length")
        self.on_tracks = [index for index, place in enumerate(self.places) if place.track != INLINE]
        self.in_own_blobs = [index for index, place in enumerate(self.places) if place.codec >= TEXT]
        # For each field: what a whole blob holds of it, and what `gather` gives, which for whole blobs is their ids.
        self.cells, self.gathered = zip(*map(_split_at_blobs, signature.fields, self.places))
        # For each field on a varying track: the references that make one entry of its first axis.
        self.entry_refs = [self._check(index) for index in range(len(self.places))]
        self.on_varying_tracks = [index for index, refs in enumerate(self.entry_refs) if refs]
        varying = [(self.places[index].track, self.entry_refs[index]) for index in self.on_varying_tracks]
        self.varying_fields = np.array(varying, np.int64).reshape(-1, 2)  # for `measure_tracks`
        # Items of one form can be read into one block.
        self.form = (
            signature.paths,
            signature.fields,
            tuple((index, self.places[index].codec, self.cells[index]) for index in self.in_own_blobs),
        )
        self.refs_start = inline + _REF_BYTES * self.tracks.count(VARYING)
        self.fixed_refs = sum(refs for refs in self.tracks if refs != VARYING)
        self.plan = self._make_plan()
        self.plans = np.array([record_address(self.plan)], np.int64)  # for kernels that take several
        self.text = _check_length(json.dumps(self._describe(), separators=(",", ":")))

    def _describe(self) -> dict[str, object]:
        described = {
            "signature": self.signature.to_json(),
            "places": [(place.track, place.codec, place.offset, place.size) for place in self.places],
            "tracks": self.tracks,
            "inline": self.inline,
        }
        if self.episodic:
            described["episodic"] = True
        if self.stream:
            described["stream"] = [describe_steps(self.stream), self.shows_discount]
        if self.returns:
            described["returns"] = [self.returns.n_step, self.returns.gamma]
        return described

    def nested_as(self, other: Signature) -> "Layout":
        """This layout with the containers of `other`, such as a namedtuple, if the two have the same fields."""
        signature = self.signature.nested_as(other)
        places = dict(zip(self.signature.paths, self.places))
        in_order = [places[path] for path in signature.paths]
        return Layout(signature, in_order, self.tracks, self.inline, episodic=self.episodic, returns=self.returns)

    def _check(self, index: int) -> int:
        """Refuse a place that would make `gather` read or write out of bounds. Returns the field's `entry_refs`."""
        place = self.places[index]
        field = self.signature.fields[index]
        name = self.signature.names[index]
        check_int("a field's track", place.track, INLINE, len(self.tracks) - 1)
        check_int("a field's codec", place.codec, RAW, ZSTD)
        check_int("a field's offset", place.offset, 0, MAX_ITEM_BYTES)
        check_int("a field's cell size", place.size, 0, MAX_ITEM_BYTES)
        gathered = self.gathered[index]
        nbytes = nbytes_of(gathered)
        if max(nbytes, nbytes_of(field)) > MAX_ITEM_BYTES:
            raise InvalidInputError(f"field {name} takes more than {MAX_ITEM_BYTES} bytes")
        cell_bytes = _REF_BYTES if place.codec >= TEXT else place.size
        refs = _count_refs(gathered, place)
        varies = place.track != INLINE and self.tracks[place.track] == VARYING
        has_its_codec = _can_code(place, self.cells[index], gathered)
        has_its_shape = None not in gathered.shape[1:] and varies == (gathered.shape[:1] == (None,))
        if not (has_its_codec and has_its_shape and self._has_room(place, nbytes, cell_bytes, refs)):
            raise InvalidInputError(f"field {name}, {field}, cannot lie at {place}")
        return refs if varies else 0

    def _has_room(self, place: FieldPlace, nbytes: int, cell_bytes: int, refs: int) -> bool:
        """Whether the place holds just a field's `nbytes`, which take `refs` references if they lie on a track."""
        if place.track == INLINE:
            return place.codec == RAW and place.size == nbytes and place.offset + nbytes <= self.inline
        left_over = nbytes % cell_bytes if cell_bytes else nbytes
        if left_over or (place.codec == FRAME and cell_bytes < _SMALLEST_FRAME):
            return False
        if self.tracks[place.track] == VARYING:
            return refs > 0
        return refs == self.tracks[place.track] or (cell_bytes == 0 and place.codec == RAW)

    def _make_plan(self) -> LayoutPlan:
        steps: dict[int, int] = {}
        for place, step in zip(self.places, self.entry_refs):
            if step and steps.setdefault(place.track, step) != step:
                raise InvalidInputError(f"the fields of track {place.track} disagree on its length")
        tracks = []
        refs_before = 0
        varying_before = 0
        for index, refs in enumerate(self.tracks):
            tracks.append(TrackPlan(refs, steps.get(index, 1), refs_before, varying_before))
            refs_before += max(refs, 0)
            varying_before += refs == VARYING
        return LayoutPlan(
            inline_bytes=self.inline,
            refs_start=self.refs_start,
            has_episode=self.episodic,
            tracks=TrackPlan.array(tracks),
            fields=FieldPlace.array(self.places),
        )


def nbytes_of(field: Field) -> int:
    """A field's bytes, counting a varying axis as 1, and text as nothing."""
    return element_count(field.shape) * field.dtype.itemsize


def entry_bytes_of(cell: Field) -> int:
    """The bytes of one entry of an array that varies only in its first axis. For any other array it is 0."""
    if cell.shape[:1] != (None,) or None in cell.shape[1:]:
        return 0
    return nbytes_of(cell)


def _split_at_blobs(field: Field, place: FieldPlace) -> tuple[Field, Field]:
    """The field's entries in `Layout.cells` and `Layout.gathered`."""
    if place.codec < TEXT:
        return field, field
    outer_axes = len(field.shape)
    if place.codec != TEXT:
        outer_axes -= check_int("the axes of a field's cell", place.offset, 0, outer_axes)
    return Field(field.shape[outer_axes:], field.dtype), Field(field.shape[:outer_axes], np.int32)


def _can_code(place: FieldPlace, cell: Field, gathered: Field) -> bool:
    if is_text(cell.dtype) or place.codec == TEXT:
        return is_text(cell.dtype) and place.codec == TEXT
    if place.codec == ARRAY:
        is_alone = bool(entry_bytes_of(cell)) or not gathered.shape
        return None in cell.shape and place.size == (entry_bytes_of(cell) or 1) and is_alone
    if place.codec == JPEG and not (cell.dtype == np.uint8 and cell.shape[2:] in ((), (1,), (3,)) and place.offset > 1):
        return False
    if place.codec > TEXT and None in cell.shape:
        return place.size == 1 and not gathered.shape
    return place.codec < TEXT or 0 < place.size == nbytes_of(cell)


def _count_refs(gathered: Field, place: FieldPlace) -> int:
    """A field's references on a track, counting a varying axis as 1."""
    if place.codec >= TEXT:
        return element_count(gathered.shape)
    cells = nbytes_of(gathered) // place.size if place.size else 1
    return 2 * cells if place.codec == FRAME else cells


class LayoutBuilder:
    """Places fields one after another. Its `places`, `tracks` and `inline` are those of a `Layout`, so far."""

    def __init__(self, *, inline: int = 0, episodic: bool = False) -> None:
        """The first `inline` bytes of a head are the caller's to fill."""
        self.inline = inline
        self.places: list[FieldPlace] = []
        self.tracks = [1] if episodic else []
        self.sources: dict[Any, int] = {}  # those given to `add_track`, each with the number of its track
        self._episodic = episodic
        self._fields: list[Field] = []

    def add_inline(self, field: Field, offset: int | None = None) -> None:
        """Put a field at `offset` among the caller's bytes, or else after all others."""
        if offset is None:
            offset = self.inline
            self.inline += nbytes_of(field)
        self._fields.append(field)
        self.places.append(FieldPlace(INLINE, RAW, offset, nbytes_of(field)))

    def add_track(
        self, field: Field, codec: int, offset: int, size: int, *, refs: int | None = None, source: Hashable = None
    ) -> None:
        """Put a field on a track of `refs` references, or of as many as it needs.

        The track is its own, unless an earlier field has the same `source`.
        """
        track = len(self.tracks) if source is None else self.sources.setdefault(source, len(self.tracks))
        place = FieldPlace(track, codec, offset, size)
        self._fields.append(field)
        self.places.append(place)
        if refs is None:
            _, gathered = _split_at_blobs(field, place)
            refs = VARYING if None in gathered.shape else _count_refs(gathered, place)
        if track == len(self.tracks):
            self.tracks.append(refs)

    def build(self, node: Node, returns: Transitions | None = None) -> Layout:
        """The layout of items whose fields were added in the order of `node`'s leaves."""
        if self.inline > MAX_ITEM_BYTES:
            raise InvalidInputError(f"an item may take {MAX_ITEM_BYTES} bytes, but this one takes {self.inline}")
        signature = Signature(node, self._fields)
        return Layout(signature, self.places, self.tracks, self.inline, episodic=self._episodic, returns=returns)


def _check_length(text: str) -> str:
    if len(text) > MAX_LAYOUT_CHARS:
        raise InvalidInputError(f"the item's description is longer than {MAX_LAYOUT_CHARS} characters")
    return text


@functools.lru_cache(maxsize=1024)
def parse_layout(text: str) -> Layout:
    """The inverse of `Layout.text`, safe on any input."""
    try:
        value = json.loads(_check_length(text))
        numbers = [value["inline"], *value["tracks"], *(number for place in value["places"] for number in place)]
        if not all(type(number) is int and number.bit_length() < 64 for number in numbers):
            raise TypeError("a place is not an int64")
        kind, shows_discount = value.get("stream", (None, False))
        return Layout(
            Signature.from_json(value["signature"]),
            [FieldPlace(track, codec, offset, size) for track, codec, offset, size in value["places"]],
            value["tracks"],
            value["inline"],
            episodic=value.get("episodic") is True,
            stream=make_steps(kind) if "stream" in value else None,
            shows_discount=shows_discount is True,
            returns=Transitions(*value["returns"]) if "returns" in value else None,
        )
    except InvalidInputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"the item's description is malformed: {error!r:.200}") from None
