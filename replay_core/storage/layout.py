"""How the fields of an item lie in rows.

An item is one *head* row: its inline bytes, then an int32 count for each track of varying length, then the int32 row
references of each *track* in turn. Reference 0 reads as zeros, or as empty text. A field is either inline, or one
*cell* from each row of a track, the cells joined in order. Items of one table may have different layouts.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.kernels.items import FRAME, INLINE, RAW, TEXT
from replay_core.limits import MAX_FIELDS, MAX_ITEM_BYTES, MAX_LAYOUT_CHARS, check_int
from replay_core.structure.arrays import is_text
from replay_core.structure.signature import Signature, element_count

VARYING = -1
__all__ = ["FRAME", "INLINE", "RAW", "TEXT", "VARYING", "Layout", "Place", "flat_layout", "parse_layout"]


class Place(NamedTuple):
    """Where one field is."""

    track: int  # or INLINE
    codec: int  # RAW: `size` bytes at `offset` of a row. FRAME: two rows, see kernels/frames.py. TEXT: a whole row.
    offset: int
    size: int  # of one cell, decoded; 0 for text


class Layout:
    """A signature with a place for each field. A field on a VARYING track has `None` as its first axis.

    If it is `episodic`, an item's first reference is a row that its whole episode shares. Tables count those rows.
    """

    def __init__(
        self,
        signature: Signature,
        places: Sequence[Place],
        tracks: Sequence[int] = (),
        inline: int = 0,
        episodic: bool = False,
    ) -> None:
        self.signature, self.places, self.tracks, self.inline = signature, tuple(places), tuple(tracks), inline
        self.episodic = episodic
        check_int("an item's inline bytes", inline, 0, MAX_ITEM_BYTES)
        if len(self.places) != len(signature.fields) or len(self.tracks) > MAX_FIELDS:
            raise InvalidInputError(f"a layout needs one place for each field, and at most {MAX_FIELDS} tracks")
        for refs in self.tracks:
            check_int("a track's references", refs, VARYING, MAX_ITEM_BYTES // 4)
        if episodic and not (self.tracks and self.tracks[0] > 0):
            raise InvalidInputError("an episodic layout needs a first track of fixed length")
        # For each field on a varying track: the references that make one entry of its first axis.
        self.steps = [self._check(index) for index in range(len(self.places))]
        self.refs_start = inline + 4 * self.tracks.count(VARYING)
        self.plan = self._make_plan()
        self.plan_address: int = self.plan.ctypes.data
        described = {"signature": signature.to_json(), "places": self.places, "tracks": self.tracks, "inline": inline}
        self.text = json.dumps({**described, "episodic": True} if episodic else described, separators=(",", ":"))
        if len(self.text) > MAX_LAYOUT_CHARS:
            raise InvalidInputError(f"the item's description is longer than {MAX_LAYOUT_CHARS} characters")

    def _check(self, index: int) -> int:
        """Refuse a place that would make `gather` read or write out of bounds."""
        place, field = self.places[index], self.signature.fields[index]
        check_int("a field's track", place.track, INLINE, len(self.tracks) - 1)
        check_int("a field's codec", place.codec, RAW, TEXT)
        check_int("a field's offset", place.offset, 0, MAX_ITEM_BYTES)
        check_int("a field's cell size", place.size, 0, MAX_ITEM_BYTES)
        text, elements = is_text(field.dtype), element_count(field.shape)
        varies = place.track != INLINE and self.tracks[place.track] == VARYING
        nbytes = elements * (4 if text else field.dtype.itemsize)
        if nbytes > MAX_ITEM_BYTES:
            raise InvalidInputError(f"field {self.signature.names[index]} takes more than {MAX_ITEM_BYTES} bytes")
        cell = 4 if text else place.size
        refs = (nbytes // cell if cell else 1) * (2 if place.codec == FRAME else 1)
        good = text == (place.codec == TEXT) and None not in field.shape[1:] and varies == (field.shape[:1] == (None,))
        if place.track == INLINE:
            good &= place.codec == RAW and place.size == nbytes and place.offset + nbytes <= self.inline
        else:
            good &= (nbytes % cell == 0 if cell else nbytes == 0) and (place.codec != FRAME or cell >= 8)
            good &= refs > 0 if varies else (refs == self.tracks[place.track] or (cell == 0 and place.codec == RAW))
        if not good:
            raise InvalidInputError(f"field {self.signature.names[index]}, {field}, cannot lie at {place}")
        return refs if varies else 0

    def _make_plan(self) -> np.ndarray:
        steps: dict[int, int] = {}
        for place, step in zip(self.places, self.steps):
            if step and steps.setdefault(place.track, step) != step:
                raise InvalidInputError(f"the fields of track {place.track} disagree on its length")
        plan = [self.inline, self.refs_start, len(self.tracks), len(self.places), int(self.episodic)]
        refs_before = counts_before = 0
        for index, refs in enumerate(self.tracks):
            plan += [refs, counts_before, steps.get(index, 1), refs_before, counts_before]
            refs_before += max(refs, 0)
            counts_before += refs == VARYING
        return np.array(plan + [number for place in self.places for number in place], np.int64)


@functools.lru_cache(maxsize=1024)
def parse_layout(text: str) -> Layout:
    """The inverse of `Layout.text`, safe on any input."""
    if len(text) > MAX_LAYOUT_CHARS:
        raise InvalidInputError(f"the item's description is longer than {MAX_LAYOUT_CHARS} characters")
    try:
        value = json.loads(text)
        numbers = [value["inline"], *value["tracks"], *(number for place in value["places"] for number in place)]
        if not all(type(number) is int for number in numbers):
            raise TypeError("a place is not an integer")
        places = [Place(*place) for place in value["places"]]
        signature = Signature.from_json(value["signature"])
        return Layout(signature, places, value["tracks"], value["inline"], value.get("episodic") is True)
    except InvalidInputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"the item's description is malformed: {error!r:.200}") from None


def flat_layout(signature: Signature) -> Layout:
    """The layout of an item that shares nothing: numbers inline, and a row for each text."""
    places: list[Place] = []
    tracks: list[int] = []
    inline = 0
    for field in signature.fields:
        if is_text(field.dtype):
            places.append(Place(len(tracks), TEXT, 0, 0))
            tracks.append(element_count(field.shape))
        else:
            places.append(Place(INLINE, RAW, inline, element_count(field.shape) * field.dtype.itemsize))
            inline += places[-1].size
    if inline > MAX_ITEM_BYTES:
        raise InvalidInputError(f"an item may take {MAX_ITEM_BYTES} bytes, but this one takes {inline}")
    return Layout(signature, places, tracks, inline)
