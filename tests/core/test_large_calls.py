"""Calls that copy without the engine's lock, or go in pieces, while other calls change the table."""

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine import pieces
from replay_core.engine.pieces import MOST_ROWS_AT_ONCE, PIECE_ROWS
from replay_core.protocol.calls import SampleRequest
from replay_core.spec.views import describe_view
from replay_core.storage.batches.delivery import read
from tests.core.support import LONG, contents, eventually, in_thread, numbers
from tests.interrupts.tracing import at_each_line
from tests.steps.support import Counting

MANY = MOST_ROWS_AT_ONCE + 5


def wide(start, stop, width=2**13):
    return {"x": np.arange(start, stop), "wide": np.arange(start, stop)[:, None].repeat(width, 1)}


def engine_of(client):
    return client._backend._engine


def draw_while(client, request, meanwhile):
    """The drawn items, copied after `meanwhile` has run on another thread."""

    def deliver(view):
        in_thread(meanwhile).result(LONG)
        return read(view)

    (drawn,) = engine_of(client).draw([request], (), deliver)
    return drawn.data[0].signature.nest(drawn.data[0].arrays)


@pytest.mark.parametrize("change", ["evict", "clear", "write"])
def test_a_large_batch_holds_what_was_drawn_whatever_happens_while_it_is_copied(change):
    with rc.local([rc.Table("t", 64)]) as client:
        keys = client.insert("t", wide(0, 64))

        def meanwhile():
            if change == "write":
                client.update("t", keys, {"wide": wide(100, 164)["wide"]})
                return
            if change == "clear":
                client.clear("t")
            for _ in range(3):
                client.insert("t", wide(100, 164))

        data = draw_while(client, SampleRequest("t", 100), meanwhile)
        assert data["x"].max() < 64 and (data["wide"] == data["x"][:, None]).all()
        assert client.sample("t", 100).data["wide"].min() >= 100
        store = engine_of(client).store.state
        assert (store.is_pinned, store.live, store.deferred) == (False, 64, 0)


def test_a_large_batch_of_windows_holds_what_was_cut():
    with rc.local([rc.Table("t", 50)]) as client:
        env = Counting(client, rc.Steps(mutable=["extras/state"])).step(50)
        env.writer.flush()
        view = rc.Sequences(8)

        def meanwhile():
            client.update("t", client.keys("t"), {"extras/state": np.ones(50, np.float32)})
            client.sample("t", 500, view=view)
            env.step(100).writer.flush()

        data = draw_while(client, SampleRequest("t", 20_000, view=describe_view(view)), meanwhile)
        expected = (data["action"][:, :1] + np.arange(8)) * data["mask"]
        assert np.array_equal(data["action"], expected) and expected.max() == 49
        assert not data["extras"]["state"].any()
        env.writer.close()


def test_a_queue_gets_its_items_back_if_their_copy_fails():
    def fail(view):
        raise MemoryError

    with rc.local([rc.Table.queue("t", 100)]) as client:
        client.insert("t", wide(0, 100))
        with pytest.raises(MemoryError):
            engine_of(client).draw([SampleRequest("t", 80)], (), fail, 1)
        assert not engine_of(client).store.state.is_pinned
        assert client.sample("t", 100).data["wide"][:, -1].tolist() == list(range(100))


def test_huge_calls_give_what_small_ones_would(serve):
    client = serve(rc.Table("t", MANY, sampler=rc.Prioritized(1.0), seed=0))
    keys = client.insert("t", numbers(MANY))
    priorities = np.arange(MANY) % 4.0
    assert client.update_priorities("t", keys, priorities) == MANY
    with pytest.raises(rc.InvalidInputError):
        client.update("t", keys, {"x": np.zeros(MANY + 1, np.int64)})
    assert client.update("t", keys, {"x": -np.arange(MANY)}) == MANY
    with client.loader("t", MANY, prefetch=True) as loader:
        for turn in range(3):
            batch = next(loader)
            assert np.array_equal(keys[-batch.data["x"]], batch.info.key)
            assert np.allclose(batch.info.probability, priorities[-batch.data["x"]] / priorities.sum())
            assert np.allclose(np.bincount(batch.info.priority.astype(int)) / MANY, np.arange(4) / 6, atol=0.01)
            priorities[turn::7] = np.roll(priorities[turn::7], 1)
            loader.update_priorities(keys, priorities)
        assert loader.hit_rate > 0.3
    assert client.info("t").num_sampled == 3 * MANY
    assert np.array_equal(client.get("t", keys[::-1]).data["x"], -np.arange(MANY)[::-1])
    assert client.delete("t", keys[3:]) == MANY - 3
    assert contents(client) == [0, -1, -2]


@pytest.mark.parametrize("how", ["clear", "delete"])
def test_a_huge_draw_begins_again_if_the_table_is_emptied_between_its_pieces(monkeypatch, how):
    with rc.local([rc.Table("t", 10)]) as client:
        keys = client.insert("t", numbers(10))
        empty = [lambda: client.clear("t") if how == "clear" else client.delete("t", keys)]
        monkeypatch.setattr(pieces, "let_others_in", lambda: empty and empty.pop()())
        with pytest.raises(rc.WaitTimeoutError):
            client.sample("t", MANY, timeout=0)
        assert client.info("t").limiter_samples == 0
        assert not engine_of(client).store.state.is_pinned


def test_a_huge_draw_counts_all_its_rows_at_once_and_joins_pieces_of_other_layouts(monkeypatch):
    with rc.local([rc.Table("t", 1, flexible=True)]) as client:
        client.insert("t", np.full((1, 1), 1))
        counts = []

        def replace_item():
            counts.append(client.info("t").num_sampled)
            client.insert("t", np.full((1, len(counts) + 1), len(counts) + 1))

        monkeypatch.setattr(pieces, "let_others_in", replace_item)
        items = client.sample_items("t", MANY).data
        assert [items[row].tolist() for row in (0, PIECE_ROWS - 1, PIECE_ROWS, 2 * PIECE_ROWS)] == [
            [1],
            [1],
            [2, 2],
            [3, 3, 3],
        ]
        assert counts == [MANY] * (MANY // PIECE_ROWS)


@pytest.mark.parametrize("kind", [rc.Sequences(2, stride=1), rc.Steps()], ids=["sequences", "steps"])
def test_large_writes_of_a_writer_share_blobs_that_were_sent_before(serve, kind):
    client = serve(rc.Table("t", 5))
    with client.env_writer({"t": kind}, autoreset="disabled") as writer:
        writer.reset(np.full(2**17, 0.0))
        for step in range(1, 12):
            writer.step(step, np.full(2**17, float(step)), 0.0, False, False)
            writer.flush()
        data = client.get("t", client.keys("t"), view=None).data
        first = data["action"].reshape(5, -1)[:, 0] - 1
        assert (data["obs"].reshape(5, -1, 2**17)[:, 0] == first[:, None]).all() and len(set(first)) == 5
    client.clear("t")
    eventually(lambda: client.info("t").service_rows == 0)  # once the writer's connection has closed


def test_ctrl_c_in_a_large_call_or_a_clear_leaves_no_pin():
    with rc.local([rc.Table.queue("t", 100)]) as client:
        engine = engine_of(client)
        engine.drawer.large_bytes = 0

        def calls():
            client.insert("t", wide(0, 3))
            client.sample("t", 2)
            client.clear("t")

        def trial(interrupt):
            interrupt.call(calls)
            assert contents(client) in ([], [0, 1, 2], [2])
            assert all((batch.data["wide"] == batch.data["x"][:, None]).all() for batch in client.scan("t"))
            client.clear("t")
            assert (engine.store.state.is_pinned, engine.store.state.live, engine.store.space.nbytes) == (0, 0, 0)

        at_each_line(trial, at_least=400)
