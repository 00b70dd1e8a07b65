"""Blobs, frames, gathering and packing, each against a plain twin."""

import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

import replay_core as rc
from replay_core.jit import Bytes, ReadOnlyBytes, kernel
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec.signature import Signature
from replay_core.storage.batches import reading
from replay_core.storage.codecs import frames
from replay_core.storage.items.layout import FRAME, INLINE, RAW, TEXT, VARYING, FieldPlace, Layout, parse_layout
from replay_core.storage.items.packed import NO_INT32, ItemView, PackedItems
from replay_core.storage.pool.blobs import join
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.sending.held import ALL_NAMES, HeldBlobs, release_adopted
from replay_core.storage.sending.sent_blobs import SentBlobs
from replay_core.waiting import Deadline
from tests.core import plain_rows


def add(store, rows):
    return store.add(np.frombuffer(b"".join(rows), np.uint8), np.array([len(row) for row in rows], np.int64))


def test_a_store_keeps_each_row_until_its_last_use_ends():
    store, plain, chance = BlobStore(), {}, random.Random(0)
    for _ in range(300):
        rows = [chance.randbytes(chance.choice([0, 1, 8, 9, 100, 1024, 1025])) for _ in range(chance.randrange(40))]
        ids = add(store, rows).tolist()
        assert not plain.keys() & set(ids) and 0 not in ids
        plain.update({row_id: [row, 1] for row_id, row in zip(ids, rows)})
        for change, call, count in ((1, store.retain, 10), (-1, store.release, 20)):
            chosen = chance.sample(list(plain), min(len(plain), count))
            call(np.array(chosen, np.int32))
            for row_id in chosen:
                plain[row_id][1] += change
        plain = {row_id: entry for row_id, entry in plain.items() if entry[1]}
        expected = b"".join(row for row, _ in plain.values())
        assert join(store.blobs, np.array(list(plain), np.int32))[1].tobytes() == expected
        assert (store.state.live, store.state.nbytes) == (len(plain), len(expected))
    assert 1024 < store.state.high < 2 * len(plain)  # the row table grew, and ids were reused


@kernel
def code_frame(frame: ReadOnlyBytes, key: ReadOnlyBytes, delta: Bytes, decoded: Bytes) -> tuple[int, bool, bool]:
    size = len(frame)
    length = frames.delta_bytes(size, frames.count_flagged(frame, key))
    frames.encode(delta.part(0, length), frame, key)
    frames.decode(decoded.part(0, size), key, delta.part(0, length))
    return length, frames.is_delta(delta.part(0, length), size), frames.is_delta(delta.part(0, length + 8), size)


@pytest.mark.parametrize("size", [8, 9, 15, 16, 511, 512, 520, 1027, 84 * 84])
def test_frames_are_coded_as_the_format_says(size):
    chance = np.random.default_rng(size)
    for changed, has_key in itertools.product([0, 0.01, 0.2, 1], [False, True]):
        key = chance.integers(0, 256, size, np.uint8) if has_key else np.full(size, chance.integers(2), np.uint8)
        frame = np.where(chance.random(size) < changed, chance.integers(0, 256, size, np.uint8), key)
        delta, decoded = np.full(2 * size + 16, 0xAA, np.uint8), np.full(size + 8, 0xAA, np.uint8)
        verdict = code_frame(frame, key if has_key else key[:0], delta, decoded)
        expected = plain_rows.encode(frame.tobytes(), key.tobytes() * has_key)
        assert verdict == (len(expected), True, False)
        assert delta.tobytes() == expected.ljust(len(delta), b"\xaa")
        assert decoded.tobytes() == plain_rows.decode(key.tobytes() * has_key, expected, size) + b"\xaa" * 8
        assert (decoded[:size] == frame).all()


FIELDS = {
    "a_inline": ((3,), "int16", FieldPlace(INLINE, RAW, 1, 6)),
    "b_steps": ((None, 5), "uint8", FieldPlace(1, RAW, 0, 5)),
    "c_steps": ((None,), "int32", FieldPlace(1, RAW, 5, 4)),
    "d_stack": ((2, 21), "uint8", FieldPlace(2, FRAME, 0, 21)),
    "e_words": ((None,), bytes, FieldPlace(3, TEXT, 0, 0)),
    "f_pair": ((2,), "int32", FieldPlace(4, RAW, 5, 4)),
}
SIGNATURE = Signature.of_spec({name: field[:2] for name, field in FIELDS.items()})
PLACES, TRACKS = [field[2] for field in FIELDS.values()], [1, VARYING, 4, VARYING, 2]
LAYOUTS = [
    Layout(SIGNATURE, PLACES, TRACKS, 7, episodic=True),
    Layout(SIGNATURE, [FieldPlace(INLINE, RAW, 70, 6), *PLACES[1:]], TRACKS, 90, episodic=True),
]


class Items:
    """Random items that share random rows, packed and as the arrays that they stand for."""

    def __init__(self, seed, count=40):
        chance, self.rows = random.Random(seed), [b""]

        def new(row):
            self.rows.append(row)
            return len(self.rows) - 1

        episodes, keys = [new(b"e") for _ in range(4)], [0, new(chance.randbytes(21))]
        steps = [0, *(new(chance.randbytes(chance.choice([9, 2000]))) for _ in range(30))]
        words = [0, *(new(chance.randbytes(chance.randrange(9))) for _ in range(10))]
        pairs = [[key, 0] for key in keys]
        for key in keys * 4:
            frame = bytearray(self.rows[key] or bytes(21))
            frame[chance.randrange(21)] = 7
            pairs.append([key, new(plain_rows.encode(bytes(frame), self.rows[key]))])
        self.layout_of = np.array([chance.randrange(2) for _ in range(count)], np.int32)
        self.heads, self.tracks, self.expected = [], [], []
        for layout in map(LAYOUTS.__getitem__, self.layout_of):
            inline, stack = chance.randbytes(layout.inline), chance.choice(pairs) + chance.choice(pairs)
            tracks = [[chance.choice(episodes)], chance.choices(steps, k=chance.randrange(30)), stack]
            tracks += [chance.choices(words, k=chance.randrange(4)), chance.choices(steps, k=2)]
            self.heads.append(plain_rows.make_head(layout, inline, tracks))
            self.tracks.append(tracks)
            self.expected.append(plain_rows.read_item(layout, inline, tracks, self.rows))

    def pack(self):
        rows = self.rows[1:] + self.heads
        lengths, data = np.array([len(row) for row in rows], np.int32), np.frombuffer(b"".join(rows), np.uint8)
        return PackedItems(LAYOUTS, self.layout_of, len(self.heads), lengths, data)

    def shared(self, chosen):
        return {ref for index in chosen for refs in self.tracks[index] for ref in refs} - {0}

    def nbytes(self, chosen):
        return sum(len(self.heads[index]) for index in chosen) + sum(len(self.rows[ref]) for ref in self.shared(chosen))

    def assert_batch(self, arrays, chosen):
        for field, array in enumerate(arrays):
            parts = [self.expected[index][field] for index in chosen]
            padding = b"" if array.dtype == object else 0
            padded = np.full((len(parts), max(map(len, parts)), *parts[0].shape[1:]), padding, array.dtype)
            for row, part in zip(padded, parts):
                row[: len(part)] = part
            assert array.tolist() == padded.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_gather_and_pack_agree_with_the_plain_reader(seed):
    items = Items(seed)
    chosen = np.random.default_rng(seed).integers(0, 40, 1 + 7 * seed)
    view = items.pack().open().select(chosen)
    packed = view.pack()
    assert (packed.shared, len(packed.data)) == (len(items.shared(chosen)), items.nbytes(chosen))
    for each in (view, packed.open()):
        (block,) = reading.read(each)
        items.assert_batch(reading.finish(block).arrays, chosen)
        for item, index in zip(reading.split([block], len(chosen)), chosen):
            assert [array.tolist() for array in item.values()] == [array.tolist() for array in items.expected[index]]


def test_a_table_counts_shared_rows_and_episodes_once_and_frees_them(serve):
    items, client = Items(0), serve(rc.Table("t", 40))
    keys = np.zeros(40, np.int64)
    client._backend.inserter().put("t", items.pack().open(), NO_PRIORITIES, keys, Deadline("put"))
    live = random.Random(0).sample(range(40), 40)
    while live:
        info, episodes = client.info("t"), {items.tracks[index][0][0] for index in live}
        assert info.bytes == info.service_bytes == items.nbytes(live)
        assert (info.num_episodes, info.num_deleted_episodes) == (len(episodes), 4 - len(episodes))
        items.assert_batch(client.get("t", keys[live]).data.values(), live)
        client.delete("t", keys[live.pop()])
    info = client.info("t")
    assert (info.service_rows, info.num_episodes, info.num_deleted_episodes) == (0, 0, 4)
    client.clear("t")
    assert client.info("t").num_deleted_episodes == 0


@pytest.mark.parametrize(
    "track, refs",
    [(4, [10**6, 0]), (4, [-1, 0]), (4, [0]), (4, [0, 0, 0]), (1, [1]), (2, [1, 0, 0, 0]), (2, [0, 5, 0, 0])],
    ids=["no such row", "negative", "too few", "too many", "short row", "short key", "not a delta"],
)
def test_an_item_that_breaks_its_layout_is_refused(track, refs):
    items = Items(0, count=3)
    layout, items.tracks[2][track] = LAYOUTS[items.layout_of[2]], refs
    items.heads[2] = plain_rows.make_head(layout, bytes(layout.inline), items.tracks[2])
    with pytest.raises(rc.InvalidInputError, match="item 2 does not follow its layout"):
        items.pack().open()


def test_packed_items_whose_numbers_disagree_are_refused():
    packed = Items(0, count=3).pack()
    for change in (
        {"data": packed.data[:-1]},
        {"lengths": -packed.lengths},
        {"count": 1000, "layout_of": NO_INT32},
        {"layout_of": packed.layout_of + 2},
        {"layouts": []},
    ):
        with pytest.raises(rc.InvalidInputError, match="malformed items"):
            dataclasses.replace(packed, **change).open()


def test_a_layout_survives_its_text_and_a_wrong_one_is_refused():
    layout = LAYOUTS[0]
    parsed = parse_layout(layout.text)
    assert (parsed.places, parsed.tracks, parsed.inline, parsed.episodic) == (tuple(PLACES), tuple(TRACKS), 7, True)
    listed = json.loads(parsed.text)["places"]
    for change in (
        {"inline": 6},
        {"inline": 7.0},
        {"tracks": [1, VARYING, 3, VARYING, 2]},
        {"tracks": [VARYING, *TRACKS[1:]]},
        {"tracks": TRACKS[:4]},
        {"places": listed[1:]},
        {"places": [listed[0][:3], *listed[1:]]},
        {"places": [[INLINE, RAW, 2**64 + 1, 6], *listed[1:]]},
        {"signature": None},
    ):
        with pytest.raises(rc.InvalidInputError):
            parse_layout(json.dumps({**json.loads(layout.text), **change}))


@pytest.mark.parametrize("seed", range(3))
def test_a_service_holds_a_writers_blobs_whichever_messages_and_answers_are_lost(seed):
    layout = Layout(Signature.of_spec(((2,), bytes)), [FieldPlace(0, TEXT, 0, 0)], [2])
    chance, writer, service = random.Random(seed), BlobStore(), BlobStore(of_service=True)
    sent, held, texts, omitted = SentBlobs(writer), HeldBlobs(service), {}, 0
    for _ in range(300):
        while len(texts) < 6:  # ids are used again, for other bytes
            text = chance.randbytes(chance.randrange(20))
            texts[int(add(writer, [text])[0])] = text
        refs = chance.choices(list(texts), k=2)
        head = add(writer, [np.array(refs, np.int32).tobytes()])
        drop = sent.take_dead()
        packed = sent.pack(*ItemView(writer.blobs, head, (layout,)).as_heads())
        take_answer = sent.expect_answer()
        if chance.random() < 0.8:  # it arrives
            if len(drop):
                held.drop(drop)
            ids = held.look_up(packed)
            view = packed.open(service.blobs, ids)
            assert reading.read(view)[0].arrays[0].tolist() == [[texts[ref] for ref in refs]]
            omitted += np.count_nonzero(ids)
            held.adopt(packed, view.blobs, ids)
            release_adopted(service.state, ids)
            assert set(np.flatnonzero(held.ids).tolist()) <= texts.keys()
            assert service.state.live == np.count_nonzero(held.ids)
            if chance.random() < 0.8:
                take_answer(None)
        dead = chance.choice(list(texts))
        del texts[dead]
        writer.release(np.array([dead, *head], np.int32))
    assert omitted > 50 and sent.may_be_held
    held.drop(ALL_NAMES)
    assert service.state.live == 0


@pytest.mark.parametrize("names", [[-1, 2], [1, 2**28], [1], [1, 2, 3]])
def test_wrong_names_of_blobs_are_refused(names):
    lengths, data = np.array([1, 1, 0], np.int32), np.zeros(2, np.uint8)
    with pytest.raises(rc.InvalidInputError, match="each shared blob needs a name"):
        HeldBlobs(BlobStore()).look_up(PackedItems(LAYOUTS, NO_INT32, 1, lengths, data, np.array(names, np.int32)))
