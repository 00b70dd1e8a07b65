"""A client of this process's version against servers of another. `make compat` runs this both ways round.

A release runs these tests too, so they use nothing that came later.
"""

import json

import numpy as np
import psutil
import pytest

import replay_core as rc
from replay_core.cli import main
from tests.core.support import LONG, contents, eventually, in_thread, numbers

TOKEN = "a-long-enough-secret"


def prioritized(name="t", **options):
    return rc.Table(name, 1000, sampler=rc.Prioritized(1.0), **options)


def frames(count):
    """Images that differ a little from one to the next, as compression expects."""
    images = np.zeros((count, 84, 84), np.uint8)
    for index in range(count):
        images[index, index % 84] = index % 255 + 1
    return images


def unix_connections():
    return {each.fd for each in psutil.Process().net_connections("unix")}


def test_the_client_takes_the_way_that_was_asked_for(other):
    address = other.start(prioritized())
    before = unix_connections()
    other.connect(address).info()
    assert bool(unix_connections() - before) == other.same_host


def test_every_kind_of_field_comes_back(other):
    client = other.serve(prioritized())
    items = {
        "flag": np.array([True, False, True]),
        "pair": (np.arange(3, dtype=np.uint8), [np.ones((3, 2), np.float16), None]),
        "text": np.array(["", "naïve", "a\0"], object),
        "large": np.arange(3 * 2**16, dtype=np.float32).reshape(3, -1),
    }
    keys = client.insert("t", items, priorities=[1, 2, 3])
    info, data = client.get("t", keys)
    np.testing.assert_equal(data, items)
    assert info.priority.tolist() == [1, 2, 3]


def test_items_of_different_shapes(other):
    ragged = rc.Table.queue("ragged", 10, signature=rc.Field((None,), "int32"))
    client = other.serve(ragged, rc.Table.queue("flexible", 10, flexible=True))
    for item in ([1], [2, 3]):
        client.insert("ragged", [item])
    assert client.sample("ragged", 2).data.tolist() == [[1, 0], [2, 3]]
    client.insert("flexible", {"a": [1]})
    client.insert("flexible", {"b": [[2, 3]]})
    np.testing.assert_equal(client.sample_items("flexible", 2).data, [{"a": 1}, {"b": [2, 3]}])


def test_updates_deletes_and_weights(other):
    client = other.serve(prioritized(seed=0))
    keys = client.insert("t", numbers(4))
    assert client.update_priorities("t", keys, [0, 1, 3, 5]) == 4
    assert client.delete("t", keys[3:]) == 1
    info, data = client.sample("t", 200, beta=1.0, normalize="table")
    assert set(data["x"]) == {1, 2}
    np.testing.assert_allclose(info.probability, np.where(data["x"] == 1, 0.25, 0.75))
    np.testing.assert_allclose(info.weight, np.where(data["x"] == 1, 1, 1 / 3), rtol=1e-6)
    assert client.keys("t").tolist() == keys[:3].tolist()
    assert contents(client) == [0, 1, 2]
    client.clear("t")
    assert not client.can_sample("t")


def test_info_has_every_setting(other, capsys):
    tables = [
        rc.Table("a", 10, sampler=rc.Prioritized(0.7), remover=rc.MinHeap(), limiter=rc.MinSize(2), metadata="notes"),
        rc.Table("b", 10, sampler=rc.MaxHeap(), limiter=rc.SampleToInsertRatio(4, 2, 16), max_bytes=1000),
        rc.Table("c", 10, remover=rc.Uniform(), limiter=rc.RateLimiter(2, 3, -10, 20, exact=True), flexible=True),
        rc.Table.stack("d", 10, signature={"x": rc.Field((), "int64")}),
    ]
    client = other.serve(*tables)
    client.insert("d", numbers(3))
    client.sample("d", 1)
    infos = client.info()
    settings = "max_size sampler remover limiter max_times_sampled max_bytes flexible metadata signature"
    for table in tables:
        for name in settings.split():
            assert getattr(infos[table.name], name) == getattr(table, name)
    assert (infos["d"].size, infos["d"].num_inserted, infos["d"].num_sampled, infos["d"].bytes) == (2, 3, 1, 16)
    assert main(["info", client.address, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["a"]["sampler"] == {"type": "prioritized", "exponent": 0.7}


def test_errors_keep_their_class(other):
    address = other.start(rc.Table.queue("t", 2), token=TOKEN)
    client = other.connect(address, token=TOKEN)
    with pytest.raises(rc.AuthenticationError):
        other.connect(address).info()
    with pytest.raises(rc.NotFoundError, match="absent"):
        client.info("absent")
    with pytest.raises(rc.InvalidInputError, match="can never be served"):
        client.sample("t", 3)
    with pytest.raises(rc.WaitTimeoutError) as caught:
        client.insert("t", numbers(3), timeout=0.5)
    assert caught.value.inserted == 2
    with pytest.raises(rc.ReplayError, match="checkpoint_dir"):
        client.checkpoint()


def test_a_queue_hands_each_item_over_once_and_in_order(other):
    address = other.start(rc.Table.queue("t", 8))
    producer, consumer = other.connect(address), other.connect(address)
    first = in_thread(consumer.sample, "t", 4, timeout=LONG)
    eventually(lambda: producer.info("t").waiting)
    inserted = in_thread(producer.insert, "t", numbers(200), timeout=LONG)
    seen = first.result(LONG).data["x"].tolist()
    with consumer.loader("t", 4, prefetch=True, num_batches=49, timeout=LONG) as loader:
        seen += [x for batch in loader for x in batch.data["x"].tolist()]
    assert len(inserted.result(LONG)) == 200
    assert seen == list(range(200))
    assert producer.info("t").size == 0


def test_a_queues_last_batch_stays_taken_when_its_reader_leaves(other):
    address = other.start(rc.Table.queue("t", 8))
    with other.connect(address) as reader:
        reader.insert("t", numbers(4))
        assert reader.sample("t", 2).data["x"].tolist() == [0, 1]
    assert other.connect(address).sample("t", 2).data["x"].tolist() == [2, 3]


def test_a_ratio_limiter_holds_both_sides(other):
    client = other.serve(rc.Table("t", 100, limiter=rc.RateLimiter(1, 1, 0, 4, exact=True)))
    client.insert("t", numbers(4))
    assert not client.can_insert("t")
    client.sample("t", 4)
    assert client.can_insert("t", 4)
    assert not client.can_sample("t")


def check_freshness(reader, updater):
    images = frames(8)
    keys = updater.insert("t", {"x": np.arange(8), "image": images})
    with reader.loader("t", 64, prefetch=True) as loader:
        for wanted in (0, 5, 5, 2, 2, 2):
            updater.update_priorities("t", keys, np.arange(8) == wanted)
            data = next(loader).data
            assert data["x"].tolist() == [wanted] * 64
            assert (data["image"] == images[wanted]).all()
        assert loader.hit_rate > 0
        loader.update_priorities(keys, np.arange(8) == 7)
        assert set(next(loader).data["x"]) == {7}


def test_batches_that_are_read_ahead_are_fresh(other):
    address = other.start(prioritized())
    check_freshness(other.connect(address), other.connect(address))


def test_mixes_and_epochs(other):
    client = other.serve(prioritized("a"), prioritized("b"))
    client.insert("a", numbers(10))
    client.insert("b", numbers(10, 11))
    info, data = next(client.loader({"a": 2, "b": 1}))
    assert info.table.tolist() == [0, 0, 1]
    assert data["x"][2] == 10
    assert sorted(x for batch in client.loader("a", 4, epochs=1) for x in batch.data["x"]) == list(range(10))


KINDS = {
    "transitions": rc.Transitions(3, 0.5, frame_stack=2),
    "sequences": rc.Sequences(4, stride=2, burn_in=1),
    "episodes": rc.Episodes(),
}


def write_episodes(client):
    images = frames(41)
    with client.env_writer(KINDS, num_envs=2, autoreset="next_step") as writer:
        writer.reset(images[[0, 0]])
        for step in range(1, 41):
            ends = np.array([step % 7 == 6, False])
            rewards = np.array([step % 7, step], np.float32)  # none in the row that resets
            writer.step(np.full(2, step), images[[step, step]], rewards, ends, np.zeros(2, bool))
            if step % 10 == 0:
                writer.flush()  # so that later items refer to steps that the server holds already


def write_trajectories(client):
    with client.trajectory_writer(3) as writer:
        for step, image in enumerate(frames(20)):
            writer.append({"image": image, "note": f"step {step}"})
            if step >= 2:
                item = {"images": writer.history["image"][-3:], "note": writer.history["note"][-1]}
                writer.create_item("trajectories", item, priority=float(step))
                writer.flush()


WRITTEN = [rc.Table(name, 1000) for name in (*KINDS, "trajectories")]


def items_of(client):
    """Each table's priorities and items, in an order that does not depend on how they were sent."""
    tables = {}
    for table in WRITTEN:
        info, items = client.get_items(table.name, client.keys(table.name))
        rows = [{name: np.asarray(value).tolist() for name, value in item.items()} for item in items]
        tables[table.name] = sorted(zip(info.priority.tolist(), map(json.dumps, rows)))
    return tables


def write_all(client):
    write_episodes(client)
    write_trajectories(client)


@pytest.fixture(scope="module")
def written():
    """What the writers store in an embedded service of the client's own version."""
    with rc.local(WRITTEN) as client:
        write_all(client)
        items = items_of(client)
    assert all(items.values())
    return items


def test_both_writers_store_what_they_store_at_home(other, written):
    client = other.serve(*WRITTEN)
    write_all(client)
    assert items_of(client) == written
    assert client.info("trajectories").num_episodes == 1


def test_a_dataset_goes_out_and_in(other, tmp_path):
    client = other.serve(prioritized(), prioritized("copy"))
    client.insert("t", numbers(50))
    rc.export(client, "t", tmp_path / "t.npz")
    assert rc.load(client, "copy", tmp_path / "t.npz") == 50
    assert contents(client, "copy") == list(range(50))


def test_a_checkpoint_of_the_server_opens_here(other, written, tmp_path):
    client = other.serve(*WRITTEN, checkpoint_dir=tmp_path)
    write_all(client)
    with rc.open_checkpoint(client.checkpoint()) as saved:
        assert items_of(saved) == written
        assert saved.keys("episodes").tolist() == client.keys("episodes").tolist()


@pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")
def test_a_client_outlives_a_change_of_its_servers_version(other, tmp_path):
    tables = [rc.Table.queue("t", 10)]
    with rc.Server(tables, checkpoint_dir=tmp_path) as server:
        client = other.connect(server.address)
        loader = client.loader("t", 2, prefetch=True, timeout=LONG)
        client.insert("t", numbers(4))
        assert next(loader).data["x"].tolist() == [0, 1]
        server.stop(checkpoint=True)
    other.start(*tables, port=server.port, checkpoint_dir=tmp_path)
    client.insert("t", numbers(4, 6))
    assert [next(loader).data["x"].tolist() for _ in range(2)] == [[2, 3], [4, 5]]


@pytest.fixture(params=["both of the other version", "one of each"])
def shards(request, other):
    """A function from tables to the addresses of two shards."""

    def start(*tables):
        if request.param == "both of the other version":
            return [other.start(*tables), other.start(*tables)]
        server = rc.Server(tables)
        request.addfinalizer(server.stop)
        return [other.start(*tables), server.address]

    return start


def test_shards_sample_as_one_table(other, shards):
    client = other.connect(shards(prioritized()))
    client.insert("t", numbers(2), priorities=[1, 9])
    info, data = client.sample("t", 500)
    assert set(data["x"]) == {0, 1}
    np.testing.assert_allclose(info.probability, np.where(data["x"] == 1, 0.9, 0.1))
    assert client.info("t").max_size == 2000


def test_batches_of_shards_are_fresh(other, shards):
    addresses = shards(prioritized())
    check_freshness(other.connect(addresses), other.connect(addresses))


def test_writers_fill_shards(other, shards, written):
    client = other.connect(shards(*WRITTEN))
    write_all(client)
    assert items_of(client) == written


def test_a_queue_on_shards_gives_each_item_once(other, shards):
    client = other.connect(shards(rc.Table.queue("t", 30)))
    client.insert("t", numbers(60))
    with client.loader("t", 6, num_batches=10, timeout=LONG) as loader:
        assert sorted(x for batch in loader for x in batch.data["x"]) == list(range(60))
    assert client.info("t").size == 0
