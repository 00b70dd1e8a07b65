"""The packed export: items as a table stores them, with each shared blob once and frames still coded.

The file is a series of *chunks*, each an entry of every stream below. A chunk is `PackedItems`, except that a shared
blob which a recent chunk had is replaced by its number there. The shared blobs of all chunks are numbered in one run,
repeats included, and a chunk says how far back the chunks after it may refer.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from replay_core.datasets.columns import CHUNK_BYTES
from replay_core.datasets.exports.archive import Entries, ExportContent, Take, ValueStream
from replay_core.datasets.exports.fetching import columns_of_blocks
from replay_core.datasets.faults import decoding
from replay_core.datasets.source import DataPart, DataSource
from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.spec.arrays import BYTES
from replay_core.spec.signature import Signature
from replay_core.storage.batches.reading import read
from replay_core.storage.items.layout import JPEG, parse_layout
from replay_core.storage.items.packed import NO_INT32, ItemView, PackedItems
from replay_core.storage.items.packed_kernels import OMITTED
from replay_core.storage.pool.store import BlobStore
from replay_core.writers.bulk import BulkAccess, OnKeys

_REMEMBERED_BYTES = 2**26
_BYTES_TO_REMEMBER_A_BLOB = 120  # a bytes object and a dict's entry
_NEW = -1

_COUNTS = ValueStream("chunk.counts", np.dtype(np.int64), (3,))  # items, shared blobs, and the oldest number to keep
_SOURCES = ValueStream("blob.source", np.dtype(np.int64), (), varying=True)  # an earlier number, or _NEW
_LENGTHS = ValueStream("blob.bytes", np.dtype(np.int32), (), varying=True)  # shared blobs, 0 for a repeat; then heads
_LAYOUTS = ValueStream("item.layout", np.dtype(np.int32), (), varying=True)
_PRIORITIES = ValueStream("item.priority", np.dtype(np.float64), (), varying=True)
_DATA = ValueStream("chunk.data", BYTES, ())
STREAMS = (_COUNTS, _SOURCES, _LENGTHS, _LAYOUTS, _PRIORITIES, _DATA)


def packed_content(signature: Signature, batches: Iterable[tuple[PackedItems, np.ndarray]]) -> ExportContent:
    """The export that has a chunk for each batch of items and priorities."""
    manifest: dict[str, Any] = {"items": 0, "chunks": 0, "signature": signature.to_json()}

    def chunks() -> Iterator[list[Entries]]:
        layouts: dict[str, int] = {}
        recent = _RecentBlobs()
        for packed, priorities in batches:
            data = packed.data.tobytes()
            lengths = packed.lengths.copy()
            edges = [0, *np.cumsum(lengths[: packed.shared], dtype=np.int64).tolist()]
            blobs = [data[start:end] for start, end in itertools.pairwise(edges)]
            sources = recent.add(blobs)
            lengths[: packed.shared][sources != _NEW] = 0
            new_blobs = itertools.compress(blobs, (sources == _NEW).tolist())
            numbers = np.array([layouts.setdefault(each.text, len(layouts)) for each in packed.layouts], np.int32)
            layout_of = numbers[packed.layout_of if len(packed.layout_of) else np.zeros(packed.count, np.int32)]
            counts = np.array([[packed.count, packed.shared, recent.oldest]], np.int64)
            joined = np.array([b"".join([*new_blobs, data[edges[-1] :]])], object)
            yield [(each, np.array([len(each)])) for each in (counts, sources, lengths, layout_of, priorities, joined)]
            manifest["items"] += packed.count
            manifest["chunks"] += 1
        manifest["layouts"] = list(layouts)

    return ExportContent(STREAMS, chunks(), manifest, expected=1)


class _RecentBlobs:
    """The shared blobs of the last chunks, from the number `oldest` on."""

    def __init__(self) -> None:
        self.oldest = 0
        self._count = 0
        self._numbers: dict[bytes, int] = {}
        self._chunks: collections.deque[tuple[list[bytes], int]] = collections.deque()  # the blobs, and their bytes

    def add(self, blobs: list[bytes]) -> np.ndarray:
        """Remember a chunk's blobs. Returns for each the number of the earlier one that it repeats, or `_NEW`."""
        self._numbers.pop(b"", None)  # an empty blob may stand for an episode, and is counted
        sources = np.array([self._numbers.get(blob, _NEW) for blob in blobs], np.int64)
        self._numbers.update(zip(blobs, itertools.count(self._count)))
        self._count += len(blobs)
        self._chunks.append((blobs, sum(map(len, blobs)) + _BYTES_TO_REMEMBER_A_BLOB * len(blobs)))
        while len(self._chunks) > 1 and sum(nbytes for _, nbytes in self._chunks) > _REMEMBERED_BYTES:
            for blob in self._chunks.popleft()[0]:
                if self._numbers.get(blob) == self.oldest:
                    del self._numbers[blob]
                self.oldest += 1
        return sources


class PackedReader:
    """Reads a packed export, as stored items or as plain rows."""

    def __init__(self, manifest: dict[str, Any], open_stream: Callable[[ValueStream], Take]) -> None:
        self.items = check_int("the number of items", manifest["items"], 0)
        self.signature = Signature.from_json(manifest["signature"])
        self._chunks = check_int("the number of chunks", manifest["chunks"], 0)
        self._layouts = [parse_layout(text) for text in manifest["layouts"]]
        self._open_stream = open_stream
        for layout in self._layouts:
            if conflict := self.signature.conflict(layout.signature):
                raise InvalidInputError(f"the export is damaged: a layout does not fit its signature: {conflict}")

    def fits(self, signature: Signature | None) -> bool:
        """Whether a table of this signature, or of none, can take the items as they are."""
        if signature is not None:
            return signature.conflict(self.signature) is None
        return all(layout.signature.fields == self.signature.fields for layout in self._layouts)

    def coded_names(self) -> set[str]:
        """The fields whose frames a library has coded."""
        places = (pair for layout in self._layouts for pair in zip(layout.signature.names, layout.places))
        return {name for name, place in places if place.codec >= JPEG}

    def source(self) -> DataSource:
        return DataSource("export", self._parts, rows=self.items, fields=self.signature.spec(), packed=self)

    def insert(self, bulk: BulkAccess, on_keys: OnKeys, admit: Callable[[np.ndarray], np.ndarray]) -> None:
        """Insert the items as they are stored. `admit` gets each chunk's own priorities, and returns those to use."""
        store = BlobStore()
        with bulk.packed_inserter(store, on_keys) as insert:
            for view, priorities in self._views(store):
                insert(view, admit(priorities))

    def _views(self, store: BlobStore) -> Iterator[tuple[ItemView, np.ndarray]]:
        """Each chunk's items, as blobs of `store`, and their priorities. A view is valid until the next one."""
        with decoding("the export"):
            take = {stream: self._open_stream(stream) for stream in STREAMS}
        kept = NO_INT32  # the ids of the shared blobs from `oldest` on
        oldest = 0
        items = 0
        for index in range(self._chunks):
            with decoding(f"the export's chunk {index}"):
                count, shared, keep_from = take[_COUNTS](1, 1).reshape(3).tolist()
                sources = take[_SOURCES](1, shared).reshape(shared)
                lengths = take[_LENGTHS](1, shared + count).reshape(shared + count)
                used, layout_of = np.unique(take[_LAYOUTS](1, count).reshape(count), return_inverse=True)
                priorities = take[_PRIORITIES](1, count).reshape(count)
                data = np.frombuffer(take[_DATA](1, 1)[0], np.uint8)
                is_new = sources == _NEW
                _check_chunk(lengths, data, sources[~is_new] - oldest, len(kept))
                blob_ids = np.empty(shared, np.int32)
                blob_ids[~is_new] = kept[sources[~is_new] - oldest]
                store.retain(blob_ids[~is_new])
                shared_bytes = int(lengths[:shared][is_new].sum(dtype=np.int64))
                blob_ids[is_new] = store.add(data[:shared_bytes], lengths[:shared][is_new].astype(np.int64))
                layouts = [self._layouts[number] for number in used.tolist()]
                heads = PackedItems(layouts, layout_of.astype(np.int32), count, lengths[shared:], data[shared_bytes:])
                view = _in_store(store, heads, blob_ids)
            yield view, priorities
            store.release(view.heads)
            kept = np.concatenate([kept, blob_ids])
            forgotten = min(max(keep_from - oldest, 0), len(kept))
            store.release(kept[:forgotten])
            kept = kept[forgotten:]
            oldest += forgotten
            items += count
        if items != self.items:
            raise InvalidInputError(f"the export is damaged: it holds {items:,} of its {self.items:,} items")

    def _parts(self) -> Iterator[DataPart]:
        """The items as plain rows, a bounded number at a time."""
        for view, priorities in self._views(BlobStore()):
            start = 0
            count = 1
            while start < len(priorities):
                rows = slice(start, start + count)
                start += count
                blocks = read(view.select(rows))
                columns = columns_of_blocks(self.signature, blocks, len(priorities[rows]))
                yield DataPart(self.signature.nest(columns), priorities=priorities[rows])
                nbytes = sum(array.nbytes for block in blocks for array in block.arrays)
                count = min(max(CHUNK_BYTES * count // max(nbytes, 1), 1), 8 * count)


def _check_chunk(lengths: np.ndarray, data: np.ndarray, places: np.ndarray, kept: int) -> None:
    if (lengths < 0).any() or lengths.sum(dtype=np.int64) != len(data):
        raise InvalidInputError("the export is damaged: the lengths of a chunk's blobs do not add up")
    if ((places < 0) | (places >= kept)).any():
        raise InvalidInputError("the export is damaged: a chunk refers to a blob that no earlier one has")


def _in_store(store: BlobStore, heads: PackedItems, blob_ids: np.ndarray) -> ItemView:
    """Check heads whose references number `blob_ids` from 1, and store them with those ids in their place."""
    all_lengths = np.concatenate([np.full(len(blob_ids), OMITTED, np.int32), heads.lengths])
    ids = np.append(np.int32(0), blob_ids)
    PackedItems(heads.layouts, heads.layout_of, heads.count, all_lengths, heads.data).open(store.blobs, ids)
    lengths = heads.lengths.astype(np.int64)
    refs_start = np.array([layout.refs_start for layout in heads.layouts], np.int64)[heads.layout_of]
    is_ref = np.repeat(np.tile([False, True], heads.count), np.stack([refs_start, lengths - refs_start], 1).reshape(-1))
    data = heads.data.copy()
    data[is_ref] = ids[data[is_ref].view(np.int32)].view(np.uint8)
    head_ids = store.add(data, lengths)
    return ItemView(store.blobs, head_ids, heads.layouts, heads.layout_of)
