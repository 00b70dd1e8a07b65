"""Reading a table of `Steps` from formats 2 to 4, by turning it into what format 5 stores.

Those formats keep each row as a blob of its own, a *node*, and each step in a slot as other items are.
"""

import numpy as np

from replay_core.checkpoint.files import CheckedReader, DamagedError
from replay_core.checkpoint.items import SavedSlot
from replay_core.checkpoint.step_kernels import SavedChunk, SavedStream
from replay_core.checkpoint.steps import SavedSteps, check_key_runs
from replay_core.checkpoint.tables import Entry, check_random
from replay_core.engine.index.state import DRAWABLE, RETIRED, SPARE_SLOTS, WAITING, KeyRun, StepItem
from replay_core.engine.steps.streams import MOST_CHUNK_BITS, MOST_CHUNK_BYTES, POSITION_MASK
from replay_core.engine.table import LiveTable
from replay_core.limits import MAX_TABLE_ITEMS, check_int
from replay_core.spec import tree
from replay_core.spec.paths import covers
from replay_core.storage.items.layout import INLINE, Layout, nbytes_of, parse_layout
from replay_core.storage.pool.blobs import join
from replay_core.storage.pool.pages import lazy_zeros
from replay_core.storage.steps.rows import BlobField, RowFormat, lay_out_row, place_fields

_OLD_STREAM = np.dtype(
    [("name", "i8"), ("oldest", "i8"), ("count", "i8"), ("horizon", "i8"), ("is_named", "i1"), ("is_running", "i1")]
)
_OLD_POSITION = np.dtype([("node", "i4"), ("age", "i4")])
_STAGES = np.array([DRAWABLE, WAITING, RETIRED], np.int8)  # by their numbers in the file
_NODE_HEADER = {"terminated": 0, "truncated": 1, "discount": 4, "reward": 8}  # offsets
_NODE_FIRST = 3  # the offset of the flag that the node's step is the first of its episode
_BYTES_AT_ONCE = 2**22


class OldSteps(SavedSteps):
    """A saved table of steps in formats 2 to 4. Its chunks are made once the store has the nodes."""

    def _lay_out_nodes(self, transition: Layout) -> None:
        """Find where a node has each field of a row. Both follow from the layout of the transitions that writers sent.

        After its header, a node has an int32 if anything is mutable. Then come the plain fields of the action, the
        extras and the observation, padding to a multiple of 4 bytes, and their references.
        """
        signature = transition.signature
        if transition.stream is None:
            raise ValueError("a table of steps has the layout of other items")
        nests = dict(zip(signature.node.keys, signature.node.children))
        fields = {part: _fields_of(transition, part) for part in ("action", "extras", "obs") if part in nests}
        parts = {part: tree.builder(nests[part])(each) for part, each in fields.items()}
        reward = signature.fields[signature.names.index("reward")]
        self._rows = RowFormat(lay_out_row(parts, reward, transition.stream, transition.shows_discount)[0])
        self.layouts = [self._rows.layout]

        start = _NODE_HEADER["reward"] + nbytes_of(reward) + 4 * bool(transition.stream.mutable)
        in_order = [field for each in fields.values() for field in each]
        node = place_fields(in_order, start)
        starts = node.inline + -node.inline % 4 + 4 * np.cumsum([0, *node.tracks])
        self._node_bytes = int(starts[-1])
        self._offsets = _NODE_HEADER | {
            field.name: place.offset if place.track == INLINE else int(starts[place.track])
            for field, place in zip(in_order, node.places)
        }

    def _read_slots(self, entry: Entry, reader: CheckedReader, next_key: int, layouts: list[Layout]) -> None:
        steps = entry["steps"]
        size = self.size
        slots = self._high - 1
        self._lay_out_nodes(parse_layout(steps["transition"]))
        self._goal_random = check_random(steps["random"])
        old_items = reader.read(slots, SavedSlot.dtype)
        stages = reader.read(slots, np.uint8)
        old_streams = reader.read(check_int("streams", steps["streams"], 1, MAX_TABLE_ITEMS), _OLD_STREAM)
        nodes = reader.read(check_int("positions", steps["positions"], 0, 2**32), _OLD_POSITION)["node"]
        self._nodes = nodes.copy()  # ids, stream by stream
        counts = old_streams["count"][1:]
        if ((counts < 0) | (counts > len(nodes))).any() or counts.sum() != len(nodes):
            raise ValueError("a table's streams do not have its positions")
        if np.count_nonzero(old_items["key"]) != size:
            raise ValueError("a table of steps has malformed keys")

        order = np.argsort(old_items["key"], kind="stable")[slots - size :]
        old_items = old_items[order]
        self._items = lazy_zeros(size + SPARE_SLOTS, StepItem.dtype)
        self._oldest_slot = 1
        self._high = size + 1
        used = self._items[1 : size + 1]
        used["priority"] = old_items["priority"]
        used["times"] = old_items["times"]
        used["stage"] = _STAGES[stages[order]]
        used["stream"] = old_items["layout"]
        used["position"] = (old_items["head"] - old_streams["oldest"][old_items["layout"]]) & POSITION_MASK

        serials = np.flatnonzero(np.diff(old_items["key"], prepend=old_items["key"][:1]) != 1)
        self._key_runs = np.empty(len(serials), KeyRun.dtype)
        self._key_runs["serial"] = serials
        self._key_runs["key"] = old_items["key"][serials]
        check_key_runs(self._key_runs, size, next_key)

        self._chunk_bits = min((MOST_CHUNK_BYTES // self._rows.row_bytes | 1).bit_length() - 1, MOST_CHUNK_BITS)
        streams = self._streams = np.zeros(len(counts), SavedStream.dtype)
        for name in ("name", "horizon", "is_named", "is_running"):
            streams[name] = old_streams[name][1:]
        streams["origin"] = old_streams["oldest"][1:]
        streams["rows"] = counts
        streams["chunk_bits"] = self._chunk_bits

    def _attach_slots(self, table: LiveTable) -> None:
        store = table.store
        ids = self._nodes
        # An id without a blob has the length 0.
        if ((ids <= 0) | (ids >= store.state.high)).any() or (store.blobs["length"][ids] != self._node_bytes).any():
            raise DamagedError(f"a step of table {table.name!r} does not follow its layout")
        counts = self._streams["rows"]
        positions = np.arange(len(ids)) - np.repeat(np.cumsum(counts) - counts, counts)
        in_chunk = positions & ((1 << self._chunk_bits) - 1)
        bounds = np.append(np.flatnonzero(in_chunk == 0), len(positions))
        chunks = self._chunks = np.zeros(len(bounds) - 1, SavedChunk.dtype)
        holds_first_step = np.zeros(len(positions), bool)
        at_once = max(_BYTES_AT_ONCE // (self._node_bytes << self._chunk_bits), 1)
        for first in range(0, len(chunks), at_once):
            some = bounds[first : first + at_once + 1]
            nodes = join(store.blobs, ids[some[0] : some[-1]])[1].reshape(-1, self._node_bytes)
            holds_first_step[some[0] : some[-1]] = nodes[:, _NODE_FIRST]
            rows = np.zeros((len(nodes), self._rows.row_bytes), np.uint8)
            for name, field in self._rows.fields.items():
                start = self._offsets[name]
                rows[:, field.offset : field.offset + field.size] = nodes[:, start : start + field.size]
            chunks["blob"][first : first + at_once] = store.add(rows.ravel(), np.diff(some) * rows.shape[1])
        starts_episode = np.roll(holds_first_step & (positions > 0), -1)
        chunks["firsts"] = np.bitwise_or.reduceat(starts_episode << in_chunk, bounds[:-1])
        super()._attach_slots(table)


def _fields_of(transition: Layout, part: str) -> list[BlobField]:
    signature = transition.signature
    return [
        BlobField(name, spec, place.track, transition.tracks[place.track], place.codec, place.offset, place.size)
        for name, spec, place in zip(signature.names, signature.fields, transition.places)
        if covers(part, name)
    ]
