"""Where blobs lie: end to end in pages, of which each counts its bytes in use. `space.py` provides the pages.

New blobs are cut from the *run*, a row of free pages, so one may span several. A page is free again once all its blobs
have gone. The whole run counts as in use, so that cutting a blob from it counts nothing.

Where blobs are alike, or leave out of order or soon after they came, their places are kept as *holes* for later blobs
of the same lengths. Holes count as in use too.
"""

import numpy as np

from replay_core.jit import Array, Int32, ReadOnly, Record, helper, inlined, kernel
from replay_core.jit.memory import bytes_at

PAGE_BITS = 21
PAGE_BYTES = 2**PAGE_BITS
HOLE_LISTS = 1024
HOLE_BYTES = 2 * PAGE_BYTES
NOWHERE = -1
_LINK_BYTES = 8


class RegionBounds(Record):
    """Pages that are side by side in memory."""

    start: int
    end: int
    place: int  # of its first byte, counted through all pages


class Holes(Record):
    """A list of the holes of one length. Each holds the address of the next."""

    length: int
    first: int


class SpaceState(Record):
    """The pages of a store, as kernels see them."""

    regions: ReadOnly[RegionBounds]  # newest first
    filled: Array[Int32]  # by page: its bytes in use
    leaving: Array[bool]  # by page: whether its blobs are being moved out
    used_pages: int
    occupied: int  # bytes, ever; less `vacated`, it is the sum of `filled`
    vacated: int
    unneeded: int  # the part of `vacated` that was no blob's
    cursor: int  # the addresses at which what is left of the run starts and ends
    limit: int
    last_page: int  # where the last blob left, and that page's address; the next is likely to lie there too
    last_start: int
    holes: Array[Holes]
    hole_room: int  # while it is positive, more bytes may become holes


@inlined
def place_of(space: SpaceState, address: int) -> int:
    """NOWHERE for an address outside the pages."""
    for region in space.regions:
        if region.start <= address < region.end:
            return region.place + address - region.start
    return NOWHERE


@inlined
def _bytes_in_page(place: int, length: int) -> int:
    return min(length, PAGE_BYTES - (place & (PAGE_BYTES - 1)))


@helper
def _occupy(space: SpaceState, address: int, length: int) -> None:
    """Count bytes of the pages as in use."""
    place = place_of(space, address)
    space.occupied += length
    while length:
        part = _bytes_in_page(place, length)
        if space.filled[place >> PAGE_BITS] == 0:
            space.used_pages += 1
        space.filled[place >> PAGE_BITS] += part
        place += part
        length -= part


@helper
def _vacate_anywhere(space: SpaceState, address: int, length: int) -> None:
    place = place_of(space, address)
    if place == NOWHERE:
        return
    space.last_start = address - (place & (PAGE_BYTES - 1))
    space.last_page = place >> PAGE_BITS
    space.vacated += length
    while length:
        page = place >> PAGE_BITS
        part = _bytes_in_page(place, length)
        left = space.filled[page] - part
        space.filled[page] = left
        if left == 0:
            space.used_pages -= 1
            space.leaving[page] = False
        place += part
        length -= part


@inlined
def _vacate(space: SpaceState, address: int, length: int) -> None:
    """Undo `_occupy`. For an address outside the pages it does nothing."""
    offset = address - space.last_start
    if 0 <= offset <= PAGE_BYTES - length and space.filled[space.last_page] > length:
        space.filled[space.last_page] -= length
        space.vacated += length
    else:
        _vacate_anywhere(space, address, length)


@inlined
def _holes_for(space: SpaceState, length: int) -> Holes:
    return space.holes[(length + (length >> 10)) & (HOLE_LISTS - 1)]


@inlined
def _link_in(address: int) -> Array[int]:
    return bytes_at(address, _LINK_BYTES).cast(np.int64)


@inlined
def take_room(space: SpaceState, length: int) -> int:
    """The address for a new blob, or 0 if the run is too short."""
    holes = _holes_for(space, length)
    address = holes.first
    if address and holes.length == length:
        holes.first = _link_in(address)[0]
        space.hole_room += length
        return address
    address = space.cursor
    if address + length > space.limit:
        return 0
    space.cursor = address + length
    return address


@inlined
def give_room_back(space: SpaceState, address: int, length: int, as_hole: bool) -> None:
    if as_hole and space.hole_room > 0 and length >= _LINK_BYTES:
        holes = _holes_for(space, length)
        if holes.length == length or holes.first == 0:
            _link_in(address)[0] = holes.first
            holes.first = address
            holes.length = length
            space.hole_room -= length
            return
    _vacate(space, address, length)


@kernel
def vacate_holes(space: SpaceState, hole_room: int) -> None:
    for holes in space.holes:
        while holes.first:
            address = holes.first
            holes.first = _link_in(address)[0]
            _vacate(space, address, holes.length)
    space.hole_room = hole_room


@inlined
def is_leaving(space: SpaceState, address: int, length: int) -> bool:
    place = place_of(space, address)
    if place == NOWHERE or length == 0:
        return False
    return space.leaving[place >> PAGE_BITS] or space.leaving[(place + length - 1) >> PAGE_BITS]


@kernel
def move_run(space: SpaceState, start: int, end: int) -> None:
    """Give up what is left of the run, and make these addresses the new one."""
    _vacate(space, space.cursor, space.limit - space.cursor)
    space.unneeded += space.limit - space.cursor
    _occupy(space, start, end - start)
    space.cursor = start
    space.limit = end
