"""The service's store against a plain twin: blobs keep their bytes while pages are compacted, pinned and given back."""

import numpy as np
import pytest

from replay_core.storage.pool.blobs import join
from replay_core.storage.pool.space_kernels import HOLE_BYTES, PAGE_BYTES
from replay_core.storage.pool.store import BlobStore

NOISE = np.random.default_rng(0).integers(0, 256, 2**24, np.uint8)


class Twin:
    """Each blob is a part of NOISE."""

    def __init__(self, store, seed):
        self.store = store
        self.rng = np.random.default_rng(seed)
        self.parts = {}

    def add(self, lengths):
        starts = int(self.rng.integers(2**22)) + np.cumsum(lengths) - lengths
        ids = self.store.add(NOISE[starts[0] : starts[-1] + lengths[-1]], lengths).tolist()
        assert not self.parts.keys() & set(ids)
        self.parts.update(zip(ids, zip(starts.tolist(), lengths.tolist())))

    def keep(self, share):
        dead = [each for each, luck in zip(self.parts, self.rng.random(len(self.parts))) if luck > share]
        self.store.release(np.array(dead, np.int32))
        for each in dead:
            del self.parts[each]

    def tidy(self):
        while self.store.tidy():
            pass


def assert_holds(blobs, parts):
    expected = np.concatenate([NOISE[:0], *(NOISE[start : start + length] for start, length in parts.values())])
    assert np.array_equal(join(blobs, np.array(list(parts), np.int32))[1], expected)


@pytest.mark.parametrize("place", ["in order", "refilled", "disk"])
@pytest.mark.parametrize("largest", [1000, 50_000, 3 * PAGE_BYTES // 2])
def test_blobs_of_any_size_survive_compaction_and_a_pinned_reader_sees_its_own(place, largest, tmp_path):
    store = BlobStore(of_service=True, in_order=place != "refilled", disk_dir=tmp_path if place == "disk" else None)
    store.expect_mixed_blobs()
    twin = Twin(store, largest)
    readers = []
    for turn in range(24):
        twin.add(twin.rng.integers(0, largest, 2**23 // largest))
        if turn % 5 == 0:
            store.pin(turn)
            readers.append((turn, store.blobs, dict(twin.parts)))
        twin.keep(0.8)
        twin.tidy()
        if turn % 7 == 6:
            reader, blobs, parts = readers.pop(twin.rng.integers(len(readers)))
            assert_holds(blobs, parts)
            store.unpin(reader)
    for reader, blobs, parts in readers:
        assert_holds(blobs, parts)
        store.unpin(reader)
    twin.tidy()
    assert_holds(store.blobs, twin.parts)
    nbytes = sum(length for _, length in twin.parts.values())
    assert (store.state.live, store.state.nbytes) == (len(twin.parts), nbytes)
    holes = HOLE_BYTES - store.space.state.hole_room
    assert store.space.state.used_pages * PAGE_BYTES <= 1.4 * nbytes + holes + 5 * PAGE_BYTES

    twin.keep(0.0)
    store.space.expect_nothing()
    twin.tidy()
    assert (store.space.nbytes, len(store.space.state.regions)) == (0, 0)


def test_gaps_are_closed_during_a_save_without_copying_what_it_reads():
    store = BlobStore(of_service=True, in_order=False)
    twin = Twin(store, 0)
    twin.add(twin.rng.integers(0, 2000, 8000))
    twin.keep(0.5)
    store.pin_for_save("save")
    blobs, saved = store.blobs, dict(twin.parts)
    for _ in range(30):  # a few blobs of each page stay
        lasting = twin.parts
        twin.parts = {}
        twin.add(twin.rng.integers(0, 2000, 4000))
        twin.keep(0.02)
        twin.parts.update(lasting)
        twin.tidy()
    assert store.state.deferred == 0
    assert store.space.state.used_pages <= 14
    assert_holds(blobs, saved)
    assert_holds(store.blobs, twin.parts)


def test_a_sweep_that_a_clear_overtakes_is_followed_by_others():
    store = BlobStore(of_service=True, in_order=True)
    store.expect_mixed_blobs()
    twin = Twin(store, 0)
    for _ in range(8):
        twin.add(np.full(4150, 1000))
    twin.keep(0.62)
    assert store.tidy()
    while store.space.has_leaving():
        store.tidy()
    twin.keep(0.01)
    store.space.expect_nothing()
    twin.tidy()
    assert_holds(store.blobs, twin.parts)
    assert store.space.state.used_pages <= 4


def test_a_writers_store_is_not_held_by_a_few_blobs_that_stay():
    twin = Twin(BlobStore(), 0)
    lasting = {}
    for length in range(500, 540):
        twin.add(np.full(4000, length))
        lasting.update([twin.parts.popitem()])
        twin.keep(0.0)
    assert_holds(twin.store.blobs, lasting)
    assert twin.store.space.state.used_pages <= 8


def test_ids_whose_memory_went_back_are_each_given_once():
    store = BlobStore(of_service=True, in_order=True)
    count = 2**18
    ids = store.add(NOISE[:count], np.ones(count, np.int64))
    kept = np.array([0, 70_000, count - 1])
    store.tidy()
    store.release(np.random.default_rng(0).permutation(np.delete(ids, kept)))
    store.tidy()
    store.tidy()
    store.release(ids[kept[1:2]])  # while the ids are being listed
    while store.tidy():
        pass
    assert not store.blobs[2**15 : 2**16].view(np.int64).any()
    again = store.add(NOISE[:count], np.ones(count, np.int64))
    assert again[:-2].tolist() == ids[1:-1].tolist()
    assert_holds(store.blobs, {ids[0]: (0, 1), ids[-1]: (count - 1, 1), again[5]: (5, 1)})
