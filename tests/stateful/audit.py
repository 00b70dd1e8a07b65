"""The audit of an engine's store: what its counts say, against what a walk through all its blobs finds."""

import contextlib
import ctypes
from unittest import mock

import numpy as np

from replay_core.engine.steps.streams import CHUNK_BYTES, Chunk
from replay_core.storage.pool.blobs import join
from replay_core.storage.pool.space_kernels import PAGE_BYTES, Holes, RegionBounds
from replay_core.storage.sending.held import HeldBlobs


def rows_of_steps(table, blobs):
    """The chunks of a table of steps, and a line of bytes for each of its rows.

    This is all that the audit knows of how steps are stored.
    """
    row_bytes = table.contents.rows.row_bytes
    ids = []
    rows = []
    for stream in table.contents.streams[1 : table.contents.state.stream_high]:
        oldest, newest, bits, size = (int(stream[name]) for name in ("oldest", "newest", "chunk_bits", "chunks_size"))
        if oldest <= newest:
            ring = np.frombuffer(ctypes.string_at(int(stream["chunks_address"]), size * CHUNK_BYTES), Chunk.dtype)
            own = ring["blob"][np.arange(oldest >> bits, (newest >> bits) + 1) % size]
            assert own[-1] == stream["last_blob"]
            ids += own.tolist()
            rows.append(join(blobs, own)[1].reshape(-1, row_bytes)[oldest % (1 << bits) :][: newest - oldest + 1])
    return np.array(ids, np.int32), np.concatenate([np.empty((0, row_bytes), np.uint8), *rows])


def _heads_by_layout(engine, records):
    return [
        (engine.layouts.all[number], records["head"][records["layout"] == number])
        for number in np.unique(records["layout"]).tolist()
    ]


def _refs_of(blobs, layout, heads):
    """The shared blobs that the heads refer to, each as often as they do."""
    lengths, data = join(blobs, heads)
    offsets = np.arange(len(data)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    refs = data[offsets >= layout.refs_start].view(np.int32)
    return refs[refs != 0]


def _array_of(field, record):
    return np.frombuffer(ctypes.string_at(field.address, len(field) * record.dtype.itemsize), record.dtype)


class Auditor:
    """Audits an engine that is made, and written to, while `watching`."""

    def __init__(self):
        self._held_blobs = []

    @contextlib.contextmanager
    def watching(self):
        """An engine has no list of what its writers hold, so this keeps one."""
        start_holding = HeldBlobs.__init__

        def note_held(held, store):
            start_holding(held, store)
            self._held_blobs.append(held)

        with mock.patch.object(HeldBlobs, "__init__", note_held):
            yield self

    def audit(self, engine):
        with engine.lock:
            self._audit(engine)

    def _audit(self, engine):
        store = engine.store
        blobs = store.blobs[: store.state.high]
        self._audit_pages(store.space, blobs[blobs["address"] != 0])
        _audit_ids(store, blobs)
        assert not engine.tables.cleared
        uses = np.bincount(np.concatenate(list(self._uses(engine))), minlength=len(blobs))
        np.testing.assert_array_equal(np.maximum(blobs["uses"], 0)[1:], uses[1:], "the blobs' uses")

    def _uses(self, engine):
        """Arrays with a blob's id for each use of it."""
        blobs = engine.store.blobs
        for table in engine.tables.values():
            yield from _uses_by_table(engine, table)
        for held in self._held_blobs:
            yield held.ids
        for parts in engine.handovers.open.values():
            for taken in parts:
                for layout, heads in _heads_by_layout(engine, taken.records[taken.records["head"] != 0]):
                    yield heads
                    yield _refs_of(blobs, layout, heads)

    def _audit_pages(self, space, blobs):
        """Blobs, holes and the run lie within the pages and apart, and are just what the pages count."""
        state = space.state
        others = [(state.cursor, state.limit - state.cursor), *_holes_of(state)]
        spans = np.concatenate([np.stack([blobs["address"], blobs["length"]], 1), others])
        addresses, lengths = spans[spans[:, 1] > 0].T
        filled = np.zeros(len(state.filled), np.int64)
        places = np.full(len(addresses), -1)
        for start, end, place in _array_of(state.regions, RegionBounds).tolist():
            is_inside = (start <= addresses) & (addresses + lengths <= end)
            places[is_inside] = addresses[is_inside] - start + place
            filled[(place + end - start) // PAGE_BYTES] = PAGE_BYTES  # the page that ends a region
        assert (places >= 0).all(), "a blob lies outside the pages"
        order = np.argsort(places)
        places, lengths = places[order], lengths[order]
        assert (places[:-1] + lengths[:-1] <= places[1:]).all(), "two blobs overlap"
        edges = PAGE_BYTES * np.arange(len(filled) + 1)
        in_use = np.diff([np.clip(edge - places, 0, lengths).sum() for edge in edges])
        np.testing.assert_array_equal(list(state.filled), filled + in_use, "the pages' bytes in use")
        assert (state.used_pages, space.nbytes) == (np.count_nonzero(in_use), lengths.sum())


def _holes_of(space):
    lists = _array_of(space.holes, Holes)
    for length, address in lists[lists["first"] != 0].tolist():
        while address:
            yield address, length
            address = ctypes.c_int64.from_address(address).value


def _audit_ids(store, blobs):
    """Each id is live, or waits for a pin that holds it, or is free and in the list once."""
    state = store.state
    is_live = blobs["uses"] > 0
    has_bytes = blobs["address"] != 0
    assert has_bytes[is_live].all()
    assert (state.live, state.nbytes) == (is_live.sum(), blobs["length"][is_live].sum())
    deferred = np.flatnonzero(has_bytes & ~is_live)
    assert state.deferred == len(deferred)
    newest_pin = max((pin.began for _, pin in store._pins), default=0)
    assert (store.births[deferred] < newest_pin).all(), "a dead blob waits for no reader"
    free = np.flatnonzero(~has_bytes)
    free = free[free >= max(state.unlisted_below, 1)]
    links = (free + 1 - blobs["uses"][free]) % 2**31
    np.testing.assert_array_equal(np.sort(np.append(links, state.free_id)), np.append(0, free), "the list of free ids")


def _uses_by_table(engine, table):
    """A table has one use of each head or chunk, and one of each shared blob however many items refer to that."""
    blobs = engine.store.blobs
    if table.contents.kind is not None:
        heads, rows = rows_of_steps(table, blobs)
        refs = np.frombuffer(rows[:, table.contents.rows.layout.refs_start :].tobytes(), np.int32)
        refs = refs[refs != 0]
        own_bytes = rows.size
    else:
        items = table.slots.items[1 : table.state.high]
        groups = _heads_by_layout(engine, items[items["key"] != 0])
        nothing = np.empty(0, np.int32)
        heads = np.concatenate([nothing, *(heads for _, heads in groups)])
        refs = np.concatenate([nothing, *(_refs_of(blobs, *group) for group in groups)])
        own_bytes = blobs["length"][heads].sum()
    shared, counts = np.unique(refs, return_counts=True)
    counted = table.slots.uses[: engine.store.state.high]
    np.testing.assert_array_equal(np.flatnonzero(counted), shared, f"the shared blobs of {table.name}")
    np.testing.assert_array_equal(counted[shared], counts, f"the references of {table.name}")
    assert table.state.nbytes == own_bytes + blobs["length"][shared].sum()
    return heads, shared
