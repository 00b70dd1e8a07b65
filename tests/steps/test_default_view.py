"""A table of `Steps` with a `default_view` takes what a table of `Transitions` would."""

import concurrent.futures
import contextlib

import numpy as np
import pytest

import replay_core as rc
from replay_core.writers.env.offline import FlatWriter
from tests.core.support import eventually
from tests.steps.support import Counting, actions

VIEW = rc.Transitions(3, 0.9)


def test_a_table_with_a_default_view_stands_in_for_one_of_transitions(serve, tmp_path):
    view = rc.Transitions(2, 0.5)
    rows = {"obs": np.arange(3.0), "action": np.zeros(3), "reward": [1.0, 2.0, 4.0], "next_obs": np.arange(1.0, 4)}
    rows["terminated"] = [False, False, True]
    client = serve(rc.Table("t", 10), rc.Table("copy", 10), rc.Table("plain", 10))
    rc.load(client, "t", rows, item=rc.Steps(horizon=2, default_view=view))
    rc.load(client, "t", rows, item=view)
    rc.export(client, "t", tmp_path / "t.npz")
    rc.load(client, "copy", tmp_path / "t.npz")
    for table in ("t", "copy"):
        assert client.info(table).steps.default_view == view
        assert client.get(table, client.keys(table)).data["reward"].tolist() == [2, 4, 4] * 2
    assert client.get("t", client.keys("t"), view=rc.Transitions()).data["reward"].tolist() == [1, 2, 4] * 2

    rc.load(client, "plain", rows, item=rc.Steps())
    with pytest.raises(rc.InvalidInputError, match=r"holds rc\.Steps"):
        rc.load(client, "plain", rows, item=view)
    with pytest.raises(rc.InvalidInputError, match="default_view must be"):
        rc.Steps(default_view=rc.Sequences(4))


def episode(steps, seed=0):
    """Of stacks of 4 frames."""
    random = np.random.default_rng(seed)
    frames = random.integers(0, 256, (steps + 4, 32, 32), np.uint8)
    stacks = np.stack([frames[start : start + 4] for start in range(steps + 1)])
    return {
        "obs": stacks[:-1],
        "action": np.arange(steps),
        "reward": random.random(steps, np.float32),
        "next_obs": stacks[1:],
        "terminated": np.arange(steps) == steps - 1,
    }


def begin_steps(client, steps=2):
    rc.load(client, "t", episode(steps), item=rc.Steps(horizon=3, default_view=VIEW, stacked=True))


def finished(count):
    with rc.local([rc.Table("t", count)]) as client:
        rc.load(client, "t", episode(count, seed=1), item=VIEW)
        return client.get("t", client.keys("t")).data


def assert_reads_as_given(client, keys, given, priorities):
    info, data = client.get("t", keys)
    for name in ("obs", "action", "reward", "next_obs", "terminated"):
        np.testing.assert_array_equal(data[name], given[name])
    np.testing.assert_allclose(data["discount"], given["discount"], rtol=1e-6)
    assert (data["truncated"] == ~given["terminated"]).all()
    assert info.priority.tolist() == priorities


def test_finished_transitions_can_be_inserted(serve):
    client = serve(rc.Table("t", 2000, sampler=rc.Prioritized()))
    begin_steps(client)
    given = finished(1500)  # several of the writer's blocks
    priorities = list(range(1, 1501))
    assert_reads_as_given(client, client.insert("t", given, priorities=priorities), given, priorities)

    given = finished(3)
    items = [{name: column[row] for name, column in given.items()} for row in range(3)]
    assert_reads_as_given(client, client.insert_items("t", items), given, [1500] * 3)
    assert client.info("t").size == 1505


def test_an_insert_returns_its_keys_though_another_threads_call_has_delivered_its_items(serve, monkeypatch):
    client = serve(rc.Table("t", 2000))
    begin_steps(client)
    given = finished(1030)  # a block for the writer's thread, and a rest that a reader could send
    write = FlatWriter.write

    def write_and_let_another_call(writer, **steps):
        write(writer, **steps)
        eventually(lambda: not writer._log.worker.jobs)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(client.info, "t").result()

    monkeypatch.setattr(FlatWriter, "write", write_and_let_another_call)
    keys = client.insert("t", given)
    assert keys.tolist() == client.keys("t")[2:].tolist()


def test_finished_transitions_can_be_inserted_over_shards():
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(rc.Server([rc.Table("t", 500, sampler=rc.Prioritized())])) for _ in range(2)]
        for server in servers:
            begin_steps(stack.enter_context(rc.connect(server.address)))
        client = stack.enter_context(rc.connect([server.address for server in servers]))
        given = finished(10)
        priorities = list(range(1, 11))
        for _ in range(30):
            assert_reads_as_given(client, client.insert("t", given, priorities=priorities), given, priorities)
        assert all(stack.enter_context(rc.connect(server.address)).info("t").size > 2 for server in servers)


def test_a_limiter_holds_inserted_transitions(serve):
    client = serve(rc.Table("t", 100, limiter=rc.RateLimiter(1, 2, 0, 6, exact=True)))
    begin_steps(client)
    with pytest.raises(rc.WaitTimeoutError) as caught:
        client.insert("t", finished(20), timeout=1)
    assert client.info("t").size == 2 + caught.value.inserted < 22


def test_other_items_are_refused_and_a_cleared_table_still_holds_steps(serve):
    client = serve(rc.Table("t", 100))
    begin_steps(client)
    given = finished(5)
    with pytest.raises(rc.SignatureError, match="discount must be finite"):
        client.insert("t", {**given, "discount": -np.ones(5)})
    with pytest.raises(rc.InvalidInputError, match=r"holds rc\.Steps"):
        client.insert("t", given, compress={"obs": rc.Zstd()})
    assert client.info("t").size == 2
    client.clear("t")
    client.insert("t", given)
    assert client.info("t").steps.default_view == VIEW


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("kind", [rc.Transitions(5, 0.9), rc.Transitions(3), rc.Steps(default_view=rc.Transitions(3))])
def test_a_write_that_asks_for_other_returns_is_refused(serve, kind, is_cleared):
    client = serve(rc.Table("t", 100))
    Counting(client, rc.Steps(default_view=VIEW)).step(4).writer.close()
    if is_cleared:
        client.clear("t")
    with pytest.raises(rc.InvalidInputError, match=r"n_step=3 and gamma=0\.9, but .* view=rc\.Transitions"):
        Counting(client, kind).step()
    assert client.info("t").num_inserted == 4


def test_of_two_writers_that_began_together_the_later_is_refused():
    kinds = rc.Steps(default_view=VIEW), rc.Steps(default_view=rc.Transitions(2))
    with (
        rc.Server([rc.Table("t", 100)]) as server,
        rc.connect(server.address) as one,
        rc.connect(server.address) as two,
    ):
        first, second = (Counting(*each, flush_interval=np.inf).step(4).writer for each in zip((one, two), kinds))
        first.close()
        with pytest.raises(rc.InvalidInputError, match="view="):
            second.close()
        assert one.info("t").num_inserted == 4


def test_an_export_with_other_returns_loads_only_as_plain_steps(tmp_path):
    with rc.local([rc.Table("t", 100), rc.Table("other", 100)]) as client:
        begin_steps(client)
        rc.export(client, "t", tmp_path / "t.npz")
        rc.load(client, "other", tmp_path / "t.npz", item=rc.Steps(default_view=rc.Transitions(2, 0.5)))
        with pytest.raises(rc.InvalidInputError, match="view="):
            rc.load(client, "other", tmp_path / "t.npz")
        with pytest.raises(rc.InvalidInputError, match="exported with frame_stack=None"):
            rc.load(client, "other", tmp_path / "t.npz", item=rc.Steps(frame_stack=2))
        rc.load(client, "other", tmp_path / "t.npz", item=rc.Steps())
        assert (client.info("other").size, client.info("other").steps.default_view) == (4, rc.Transitions(2, 0.5))


@pytest.mark.parametrize("later", [rc.Steps(), VIEW, rc.Steps(default_view=VIEW)])
def test_every_writer_has_the_horizon_and_the_gamma_of_the_default_view(serve, later):
    client = serve(rc.Table("t", 100))
    discounts = []

    def priority(items):
        discounts.extend(items["discount"].tolist())
        return items["reward"]

    for kind in (rc.Steps(default_view=VIEW), later):
        Counting(client, kind, priority=priority).step(5)
        client.keys("t")
    assert actions(client) == [0, 1, 2] * 2
    assert discounts == pytest.approx([0.9] * 10)


def test_the_kind_outlasts_clear_and_a_checkpoint_but_the_way_of_storing_does_not(tmp_path):
    with rc.local([rc.Table("t", 100)]) as client:
        Counting(client, rc.Steps(default_view=VIEW)).step(4).writer.close()
        client.clear("t")
        client.checkpoint(tmp_path / "saved")
    with rc.local([rc.Table("t", 100)], restore=tmp_path / "saved") as client:
        assert client.info("t").steps.default_view == VIEW
        Counting(client, rc.Steps(mutable="reward")).step(4).writer.close()
        assert client.info("t").steps == rc.Steps(3, "reward", default_view=VIEW)


def test_a_table_of_items_takes_no_steps_after_clear(serve):
    client = serve(rc.Table("t", 100))
    Counting(client, VIEW).step(4).writer.close()
    client.clear("t")
    with pytest.raises(rc.InvalidInputError, match="its first write was of other items"):
        Counting(client).step().writer.close()


@pytest.mark.parametrize(("horizon", "waiting"), [(None, 2), (1, 0)])
def test_a_writer_that_began_before_the_first_write_has_its_horizon_too(horizon, waiting):
    with (
        rc.Server([rc.Table("t", 100)]) as server,
        rc.connect(server.address) as one,
        rc.connect(server.address) as two,
    ):
        early = Counting(two, rc.Steps(horizon), flush_interval=np.inf).step(5).writer
        Counting(one, rc.Steps(default_view=VIEW)).step(4).writer.close()
        early.flush()
        assert one.info("t").pending_steps == waiting
