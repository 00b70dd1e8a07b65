"""Items whose lengths vary: every way in and out, against plain lists."""

import contextlib
import itertools
import pickle
import weakref

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine.items import layouts
from replay_core.protocol.calls import SampleRequest
from tests.interrupts.tracing import at_each_line
from tests.storage.support import as_lists

SIGNATURE = {
    "tokens": rc.Field((None,), "int32"),
    "boxes": rc.Field((None, 2), "float32"),
    "links": rc.Field((2, None), "int64"),
    "grid": rc.Field((None, None), "uint8"),
    "hollow": rc.Field((None, 0), "float32"),
    "words": rc.Field((None,), str),
    "note": rc.Field((), bytes),
    "id": rc.Field((), "int64"),
}
TOKENS = {"tokens": SIGNATURE["tokens"], "id": SIGNATURE["id"]}


def make_items(count, signature=SIGNATURE, seed=0, first_id=0):
    random = np.random.default_rng(seed)

    def make(field):
        shape = [int(random.integers(0, 5)) if length is None else length for length in field.shape]
        numbers = random.integers(1, 100, shape)
        return numbers.astype(field.dtype).astype(object) if field.dtype.kind in "US" else numbers.astype(field.dtype)

    return [
        {**{name: make(field) for name, field in signature.items()}, "id": np.int64(number)}
        for number in range(first_id, first_id + count)
    ]


def plain_padded(rows):
    shape = np.max([row.shape for row in rows], axis=0).astype(int)
    out = np.full((len(rows), *shape), "" if rows[0].dtype == object else 0, rows[0].dtype)
    for index, row in enumerate(rows):
        out[(index, *map(slice, row.shape))] = row
    return out


def assert_packed(data, items, signature=SIGNATURE):
    for name, field in signature.items():
        assert isinstance(data[name], rc.Ragged) == (None in field.shape)
        assert as_lists(data[name]) == [as_lists(items[number][name]) for number in data["id"]]


def count_layouts(client):
    return len(client._backend._engine.layouts.all)


def test_items_come_back_alone_padded_and_packed(serve):
    client = serve(rc.Table("t", 100, signature=SIGNATURE))
    items = make_items(40)
    keys = np.concatenate([client.insert_items("t", items[:25]), client.insert_items("t", items[25:])])
    for item, stored in zip(items, client.get_items("t", keys).data, strict=True):
        for name, value in item.items():
            assert (stored[name].shape, stored[name].tolist()) == (np.shape(value), as_lists(value))
    padded = client.get("t", keys).data
    for name in SIGNATURE:
        np.testing.assert_array_equal(padded[name], plain_padded([np.asarray(item[name]) for item in items]))
    packed = client.get("t", keys, packed=True).data
    assert_packed(packed, items)
    assert packed["tokens"].lengths.tolist() == [len(item["tokens"]) for item in items]
    assert packed["links"].lengths.shape == (40, 2)
    for name in ("tokens", "boxes", "links", "words"):
        np.testing.assert_array_equal(packed[name].padded(), padded[name])
    assert_packed(client.sample("t", 64, packed=True).data, items)
    assert_packed(next(client.scan("t", batch_size=7, packed=True)).data, items)
    empty = client.get("t", [], packed=True).data
    assert (len(empty["tokens"]), empty["boxes"].values.shape) == (0, (0, 2))


@pytest.mark.parametrize("form", ["lists", "arrays", "objects", "ragged"])
def test_one_insert_takes_unequal_lengths(form):
    rows = [[1, 2], [], [3], [4, 5, 6]]
    column = {
        "lists": rows,
        "arrays": [np.array(row, np.int64) for row in rows],
        "objects": np.array([np.array(row, np.uint8) for row in rows], object),
        "ragged": rc.Ragged([1, 2, 3, 4, 5, 6], [0, 2, 2, 3, 6]),
    }[form]
    with rc.local([rc.Table("t", 10, signature=TOKENS)]) as client:
        data = client.get("t", client.insert("t", {"tokens": column, "id": range(4)}), packed=True).data
        assert (as_lists(data["tokens"]), data["tokens"].dtype) == (rows, np.int32)
        assert client.info("t").service_rows == 8  # a head and one blob each


def test_a_packed_batch_goes_back_in_and_gives_a_table_its_signature():
    signature = {name: SIGNATURE[name] for name in ("tokens", "boxes", "links", "words", "id")}
    items = make_items(9, signature)
    with rc.local([rc.Table("t", 10, signature=signature), rc.Table("copy", 10)]) as client:
        data = client.get("t", client.insert_items("t", items), packed=True).data
        assert_packed(client.get("copy", client.insert("copy", data), packed=True).data, items, signature)
        assert client.info("copy").signature == signature


@pytest.mark.parametrize(
    "column, message",
    [
        ([[1], [[2]]], r"tokens has shape \(1, 1\) in item 1"),
        ([[1], [0.5, 1]], "tokens has dtype float64, expected int32"),
        ([[1], [2**40, 1]], "does not fit int32"),
        ([[1], None], "tokens is of type NoneType"),
        ([[1], [2], [3, 4]], "tokens has 3 rows"),
        (rc.Ragged([1, 2], [0, 1, 3]), "offsets do not rise"),
        (rc.Ragged([1, 2], [0, 3, 2]), "offsets do not rise"),
        (rc.Ragged([1, 2], [1, 2, 3]), "offsets do not rise"),
        (rc.Ragged([1, 2], [0.0, 1.0, 2.0]), "offsets do not rise"),
    ],
)
def test_bad_rows_are_refused_whole(column, message):
    with rc.local([rc.Table("t", 10, signature=TOKENS)]) as client:
        with pytest.raises(rc.SignatureError, match=message):
            client.insert("t", {"tokens": column, "id": [0, 1]})
        assert client.info("t").size == 0


def test_a_late_item_beyond_max_bytes_lets_none_in():
    with rc.local([rc.Table("t", 100, signature=rc.Field((None,), "uint8"), max_bytes=2**21)]) as client:
        with pytest.raises(rc.InvalidInputError, match="an item takes"):
            client.insert_items("t", [np.ones(2**19, np.uint8)] * 3 + [np.ones(2**22, np.uint8)])
        assert client.info("t").size == 0


def test_a_queue_takes_long_rows_in_pieces_and_in_order():
    rows = [np.full(2**16 + index, index, np.int32) for index in range(12)]
    with rc.local([rc.Table.queue("t", 9, signature=rc.Field((None,), "int32"))]) as client:
        with pytest.raises(rc.WaitTimeoutError) as caught:
            client.insert_items("t", rows, timeout=0)
        assert caught.value.inserted == 9
        for stored, row in zip(client.sample("t", 9, packed=True).data, rows):
            np.testing.assert_array_equal(stored, row)


def test_a_batch_too_large_to_pad_can_be_packed_and_stays_in_its_queue():
    with rc.local([rc.Table.queue("t", 5000, signature=rc.Field((None,), "uint8"))]) as client:
        client.insert_items("t", [np.ones(2**22, np.uint8)] + [[1]] * 4999)
        with pytest.raises(rc.InvalidInputError, match="a batch may take"):
            client.sample("t", 5000)
        assert len(client.sample("t", 5000, packed=True).data.values) == 2**22 + 4999


@pytest.mark.parametrize("options", [{"prefetch": True}, {"prefetch": False}, {"epochs": 3}])
def test_loaders_pack(serve, options):
    client = serve(rc.Table("t", 30, signature=SIGNATURE, sampler=rc.Prioritized(1.0), seed=0))
    items = make_items(60)
    client.insert_items("t", items[:30])
    with client.loader("t", 8, packed=True, num_batches=10, **options) as loader:
        for step, (info, data) in enumerate(loader):
            assert_packed(data, items)
            loader.update_priorities(info.key, 1.0 + step % 3)
            client.insert_items("t", items[30 + step : 31 + step])
        assert (loader.hit_rate > 0) == bool(options.get("prefetch"))


def test_a_mix_of_minibatches_is_ragged_even_where_it_draws_fixed_items():
    fixed = {**TOKENS, "tokens": rc.Field((3,), "int32")}
    items = make_items(5, TOKENS) + make_items(5, fixed, first_id=5)
    with rc.local([rc.Table("a", 9, signature=TOKENS), rc.Table("b", 9, signature=fixed)]) as client:
        client.insert_items("a", items[:5])
        client.insert_items("b", items[5:])
        data = next(client.loader({"a": 1, "b": 3}, (2, 8), packed=True)).data
        assert data["tokens"].lengths.shape == (2, 8)
        for tokens, ids in zip(data["tokens"], data["id"], strict=True):
            assert_packed({"tokens": tokens, "id": ids}, items, TOKENS)
        assert data["tokens"].padded(4).shape == (2, 8, 4)


def test_shards_take_and_give_ragged_items():
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(rc.Server([rc.Table("t", 50, signature=SIGNATURE)])) for _ in range(2)]
        client = stack.enter_context(rc.connect([server.address for server in servers]))
        items = make_items(30)
        keys = client.insert_items("t", items)
        data = client.get("t", keys, packed=True).data
        assert data["id"].tolist() == list(range(30))
        assert_packed(data, items)
        for _, data in client.loader("t", 16, packed=True, prefetch=True, num_batches=4):
            assert_packed(data, items)


@pytest.mark.parametrize("lengths", [(3, 1, 2), (1, 1, 90, 2, 1, 1, 1), (1,) * 60 + (1500, 2)])
def test_episodes_of_like_and_unlike_lengths_are_packed_or_padded(lengths):
    with rc.local([rc.Table("t", 99)]) as client:
        with client.env_writer({"t": rc.Episodes()}, autoreset="disabled") as writer:
            for length in lengths:
                writer.reset(np.zeros(2))
                for step in range(length):
                    writer.step(step, np.full(2, step + 1.0), 1.0, step == length - 1, False)
        data = client.get("t", client.keys("t"), packed=True).data
        assert as_lists(data["action"]) == [list(range(length)) for length in lengths]
        assert data["obs"].lengths.tolist() == [length + 1 for length in lengths]
        np.testing.assert_array_equal(client.get("t", client.keys("t")).data["obs"], plain_padded(list(data["obs"])))


def test_a_fixed_field_is_written_later():
    with rc.local([rc.Table("t", 10, signature=TOKENS)]) as client:
        keys = client.insert_items("t", make_items(3, TOKENS))
        assert client.update("t", keys, {"id": [7, 8, 9]}) == 3
        data = client.get("t", keys, packed=True).data
        assert data["id"].tolist() == [7, 8, 9]


def test_all_lengths_share_one_layout():
    with rc.local([rc.Table("t", 500, signature=SIGNATURE), rc.Table("flexible", 500, flexible=True)]) as client:
        for item in make_items(100):
            client.insert_items("t", [item])
        assert count_layouts(client) == 1
        keys = client.insert_items("flexible", [{"x": np.arange(length)} for length in range(300)])
        assert count_layouts(client) == 2
        assert client.get("flexible", keys, packed=True).data["x"].lengths.tolist() == list(range(300))


def test_shapes_that_are_gone_are_forgotten(monkeypatch, tmp_path):
    monkeypatch.setattr(layouts, "MAX_LAYOUTS", 20)
    monkeypatch.setattr(layouts, "_FEWEST_TO_REVIEW", 4)
    tables = [rc.Table("kept", 5, flexible=True), rc.Table.queue("t", 30, flexible=True)]
    with rc.Server(tables) as server, rc.connect(server.address) as client, rc.connect(server.address) as reader:
        for length in range(1, 120):
            client.insert("t", {"x": np.full((1, length), length), "text": ["a"]})
            if length % 40 == 0:
                client.insert("kept", np.ones((1, length)))
            if length > 3:
                lease = 1000 if length == 50 else None
                assert reader.sample("t", 1, lease=lease).data["x"].tolist() == [[length - 3] * (length - 3)]
        server.checkpoint(tmp_path)
        with pytest.raises(rc.InvalidInputError, match="at most 20 different shapes"):
            for length in range(200, 220):
                client.insert("t", np.ones((1, length)))
        client.clear("t")
        client.insert("t", np.ones((1, 300)))
    with rc.open_checkpoint(tmp_path) as restored:
        assert [len(item["x"]) for item in restored.sample_items("t", 4).data] == [47, 117, 118, 119]
        assert [len(item) for item in restored.get_items("kept", restored.keys("kept")).data] == [40, 80]


def test_a_batch_that_comes_back_still_has_its_layout(monkeypatch):
    monkeypatch.setattr(layouts, "_FEWEST_TO_REVIEW", 1)
    with rc.local([rc.Table.queue("t", 9, flexible=True), rc.Table("other", 1, flexible=True)]) as client:
        client.insert("t", {"text": ["taken"]})
        client.insert("t", [[1, 2]])
        engine = client._backend._engine
        engine.draw([SampleRequest("t", 1)], (), len, handover=5)
        for length in range(20):
            client.insert("other", np.ones((1, length)))
        engine.settle([], [5])
        assert client.sample_items("t", 2).data[0] == {"text": "taken"}


def test_ragged_pads_cuts_slices_and_pickles():
    ragged = rc.Ragged(np.arange(1, 7), np.array([0, 2, 2, 6]))
    assert ragged.padded().tolist() == [[1, 2, 0, 0], [0, 0, 0, 0], [3, 4, 5, 6]]
    assert ragged.padded(3, value=-1).tolist() == [[1, 2, -1], [-1, -1, -1], [3, 4, 5]]
    assert (len(ragged), ragged.shape, ragged[-1].tolist()) == (3, (3, None), [3, 4, 5, 6])
    assert as_lists(ragged[1:]) == [[], [3, 4, 5, 6]]
    assert as_lists(pickle.loads(pickle.dumps(ragged))) == as_lists(ragged)
    long = rc.Ragged(np.ones(1000), np.array([0, 300, 1000]))
    assert long.padded().sum(1).tolist() == [300, 700]


def test_a_leased_item_can_be_read_and_given_its_reward():
    with rc.local([rc.Table.queue("t", 10, signature=TOKENS)]) as client:
        keys = client.insert_items("t", [{"tokens": [1, 2], "id": 0}])
        client.sample("t", 1, packed=True, lease=1000)
        assert client.get_items("t", keys).data[0]["tokens"].tolist() == [1, 2]
        assert client.update("t", keys, {"id": [5]}) == client.nack("t", keys) == 1
        assert client.sample("t", 1).data["id"].tolist() == [5]


def test_ctrl_c_in_a_review_of_layouts_or_in_a_packed_read_loses_nothing(monkeypatch):
    monkeypatch.setattr(layouts.Layouts, "are_due_for_review", lambda self, coming: True)
    with rc.local([rc.Table.queue("t", 9, flexible=True)]) as client:
        lengths = itertools.count(1)

        def trial(interrupt):
            rows = [[next(lengths)] * length for length in (next(lengths) % 7 + 1, next(lengths) % 5 + 1)]
            client.insert("t", {"x": [rows[0]]}, compress={"x": rc.Zstd()})
            keys = interrupt.call(client.insert, "t", {"x": [rows[1]]})
            count = client.info("t").size
            assert count == 2 or keys is None
            batch = interrupt.call(client.sample, "t", count, packed=True) or client.sample("t", count, packed=True)
            assert as_lists(batch.data["x"]) == rows[:count]
            assert client.info("t").size == 0

        at_each_line(trial, at_least=100)


def test_no_rows_go_in_and_come_out_with_their_axes():
    with rc.local([rc.Table("t", 9, signature=SIGNATURE)]) as client:
        assert not len(client.insert("t", {name: [] for name in SIGNATURE}))
        client.insert_items("t", make_items(2))
        for name, array in client.get("t", []).data.items():
            assert array.shape == (0, *(length or 0 for length in SIGNATURE[name].shape))
        with pytest.raises(rc.SignatureError, match="insert_items takes a list"):
            client.insert("t", make_items(2))


def test_an_empty_list_is_an_array_among_a_flexible_tables_items():
    items = [{"x": [], "id": 0}, {"x": [1, 2], "id": 1}, {"x": [], "id": 2}]
    with rc.local([rc.Table("t", 9, flexible=True)]) as client:
        keys = client.insert_items("t", [*items, {"other": 1}])
        assert as_lists(client.get("t", keys[:3], packed=True).data["x"]) == [[], [1, 2], []]
        assert client.get("t", keys[3:]).data.keys() == {"other"}


@pytest.mark.parametrize("options", [{"signature": SIGNATURE}, {"flexible": True}, {}])
def test_a_packed_scan_is_loaded_with_its_lengths(options):
    items = make_items(20)
    with rc.local([rc.Table("t", 99, signature=SIGNATURE), rc.Table("copy", 99, **options)]) as client:
        client.insert_items("t", items)
        assert rc.load(client, "copy", client.scan("t", batch_size=7, packed=True)) == 20
        for item, given in zip(client.get_items("copy", client.keys("copy")).data, items, strict=True):
            assert all(as_lists(item[name]) == as_lists(given[name]) for name in SIGNATURE)


def test_an_item_whose_steps_have_one_length_is_an_array():
    with rc.local([rc.Table("t", 9, signature=rc.Field((None, None), "int64"))]) as client:
        with client.trajectory_writer(2) as writer:
            for step in ([1, 2], [3, 4], [5]):
                writer.append(np.array(step))
                writer.create_item("t", writer.history[-min(writer.episode_steps, 2) :])
        items = client.get_items("t", client.keys("t")).data
    assert list(map(type, items)) == [np.ndarray, np.ndarray, rc.Ragged]
    assert list(map(as_lists, items)) == [[[1, 2]], [[1, 2], [3, 4]], [[3, 4], [5]]]


def test_a_clear_lets_go_of_the_buffers_of_past_batches():
    with rc.local([rc.Table("t", 9, signature=TOKENS)]) as client:
        client.insert_items("t", [{"tokens": np.ones(2**16, np.int32), "id": 0}])
        buffer = weakref.ref(client.sample("t", 4).data["tokens"].base)
        assert buffer() is not None
        client.clear("t")
        assert buffer() is None
