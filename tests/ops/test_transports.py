"""What depends on the transport, over each one. All share one service, so the other tests use just the default."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replay_core as rc
from tests.core.support import eventually

pytestmark = pytest.mark.parametrize("serve", ["socket", "tcp", "grpc"], indirect=True)


def test_every_call_comes_through(serve):
    client = serve(rc.Table("t", 100, sampler=rc.Prioritized()), rc.Table.queue("q", 10))
    keys = client.insert("t", {"x": np.arange(4), "text": ["", "é", "b", "c"]})
    assert client.update_priorities("t", keys, [0, 1, 0, 0]) == 4
    assert client.update("t", keys[1:2], {"x": [7]}) == 1
    assert client.sample("t", 2).data["x"].tolist() == [7, 7]
    assert client.get("t", client.keys("t", at=[1])).data["text"].tolist() == ["é"]
    assert client.delete("t", keys[:1]) == 1
    assert (client.can_sample("t"), client.can_sample("q"), client.can_insert("q", 11)) == (True, False, False)
    client.insert("q", np.arange(3))
    leased = client.sample("q", 3, lease=60).info.key
    assert (client.renew("q", leased, lease=60), client.nack("q", leased[:1]), client.ack("q", leased)) == (3, 1, 2)
    assert client.publish("w", np.ones(2)) == serve.another(client).latest("w")[0] == 1
    client.clear("t")
    assert {name: info.size for name, info in client.info().items()} == {"t": 0, "q": 1}


def test_errors_keep_their_class_and_leave_the_connection_usable(serve):
    client = serve(rc.Table("t", 100))
    with pytest.raises(rc.NotFoundError, match="no table 'u'"):
        client.sample("u", 1)
    with pytest.raises(rc.CheckpointError, match="checkpoint_dir"):
        client.checkpoint()
    assert len(client.insert("t", [1])) == 1


@pytest.mark.parametrize("row_bytes", [0, 1, 2**13, 2**20, 5 * 2**20 + 1])
def test_payloads_of_any_size_arrive_whole(serve, row_bytes):
    client = serve(rc.Table.queue("q", 3))
    rows = np.random.default_rng(0).integers(256, size=(3, row_bytes), dtype=np.uint8)
    client.insert("q", rows)
    assert np.array_equal(client.sample("q", 3).data, rows)
    client.publish("w", rows)
    assert np.array_equal(serve.another(client).latest("w")[1], rows)


def test_long_arrays_of_keys_and_values_arrive_whole(serve):
    count = 2**15 + 1
    client = serve(rc.Table("t", count, sampler=rc.Prioritized()))
    numbers = np.arange(count)
    keys = client.insert("t", {"x": np.zeros(count, np.int8), "text": numbers.astype(str)}, priorities=numbers)
    assert client.update("t", keys[::-1], {"x": numbers.astype(np.int8)}) == count
    info, data = client.get("t", keys)
    assert np.array_equal(client.keys("t"), keys)
    assert np.array_equal(info.priority, numbers)
    assert np.array_equal(data["x"], numbers[::-1].astype(np.int8))
    assert data["text"].tolist() == list(map(str, numbers))


def test_odd_names_and_numbers_get_the_librarys_own_errors(serve):
    client = serve(rc.Table("t", 1))
    with pytest.raises(rc.NotFoundError, match="no table"):
        client.info("\udcff")
    with pytest.raises(rc.InvalidInputError, match="too large"):
        client.can_sample("t", 2**64)


def test_a_wait_times_out_is_woken_and_holds_up_no_other_call(serve):
    client = serve(rc.Table.queue("q", 1))
    with pytest.raises(rc.WaitTimeoutError, match="holds 0 items"):
        client.sample("q", 1, timeout=0.05)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(client.sample, "q", 1, timeout=20)
        eventually(lambda: client.info("q").waiting)
        client.insert("q", [5])
        assert batch.result().data.tolist() == [5]


def test_a_close_ends_a_wait(serve):
    client = serve(rc.Table("t", 1))
    timer = threading.Timer(0.1, client.close)
    timer.start()
    with pytest.raises(rc.ClosedError):
        client.sample("t", 1, timeout=20)
    timer.join()


def test_threads_pass_each_item_of_a_queue_once(serve):
    client = serve(rc.Table.queue("q", 8))
    with ThreadPoolExecutor(6) as pool:
        for part in np.split(np.arange(120), 3):
            pool.submit(client.insert, "q", part, timeout=20)
        batches = pool.map(lambda _: client.sample("q", 4, timeout=20).data, range(30))
        assert sorted(np.concatenate(list(batches))) == list(range(120))


@pytest.mark.parametrize("kind", [rc.Steps(frame_stack=2), rc.Transitions(frame_stack=2)], ids=["steps", "items"])
def test_a_writers_frames_reach_a_loader_that_reads_ahead(serve, kind):
    client = serve(rc.Table("t", 20, sampler=rc.Prioritized()))
    writer = client.env_writer({"t": kind}, autoreset="disabled")
    loader = client.loader("t", 16, prefetch=True)
    writer.reset(np.zeros((48, 48), np.uint8))
    for step in range(40):
        writer.step(step, np.full((48, 48), step + 1, np.uint8), 1.0, False, False)
        info, data = next(loader)
        assert (data["next_obs"][:, -1] == data["action"][:, None, None] + 1).all()
        loader.update_priorities(info.key[:1], step + 1.0)
    assert loader.hit_rate > 0
