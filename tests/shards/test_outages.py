"""A shard goes down, and comes back."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import replay_core as rc
from tests.ops.tools import Proxy, eventually
from tests.shards.test_limiters import before_draw_from
from tests.shards.test_writers import everything, play

pytestmark = pytest.mark.filterwarnings("ignore:.*(has restarted|is down):replay_core.ReplayWarning")


def table():
    return rc.Table("t", 1000, sampler=rc.Prioritized(1))


def test_work_goes_on_with_a_warning_and_the_shard_rejoins(shards):
    service = shards(table(), count=3)
    client = service.client
    keys = client.insert("t", np.arange(30))
    with client.loader("t", 64, prefetch=True) as loader:
        next(loader)
        with pytest.warns(rc.ReplayWarning, match=f"shard 1 at {service.addresses[1]} is down"):
            service.stop(1)
            info, data = next(loader)
        assert (data % 3 != 1).all() and (keys[data] == info.key).all() and (info.table_size == 20).all()
        np.testing.assert_allclose(info.probability, 1 / 20)
        assert client.update_priorities("t", keys, 1) == 20
        keys = np.concatenate([keys, client.insert("t", np.arange(30, 40))])
        for call in (lambda: client.get("t", keys), lambda: client.clear("t", timeout=0.2)):
            with pytest.raises(ConnectionError, match=service.addresses[1]):
                call()
        service.restart(1)
        eventually(lambda: next(loader).info.table_size[0] == 40)
        for _ in range(5):
            info, data = next(loader)
            assert (keys[data] == info.key).all()
    assert service.sizes() == pytest.approx([15, 10, 15], abs=1)


def test_a_writer_moves_its_envs_away_and_back(shards):
    service = shards(table())
    with service.client.env_writer({"t": rc.Transitions(frame_stack=3)}, num_envs=4, autoreset="next_step") as writer:
        play(writer, 4, 10)
        writer.flush()
        service.stop(0)
        with pytest.warns(rc.ReplayWarning, match="shard 0"):
            play(writer, 4, 10)
            writer.flush()
        service.restart(0)
        eventually(lambda: service.client.info("t").size == 80)
        play(writer, 4, 10)
    assert service.sizes() == [40, 80]
    stacks = everything(service.client, "t")["next_obs"]
    assert (stacks[:, :, 1] == np.maximum(stacks[:, -1:, 1] + [-2, -1, 0], 0)).all()
    assert np.bincount(stacks[:, -1, 0] * 10 + stacks[:, -1, 1] - 1).tolist() == [3] * 40


def test_the_raise_option(shards):
    service = shards(table(), on_shard_down="raise", connect_timeout=1)
    client = service.client
    keys = client.insert("t", np.arange(4))
    writer = client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="next_step")
    service.stop(1)
    for call in (
        lambda: client.sample("t", 4),
        lambda: client.insert("t", np.arange(4), timeout=0.1),
        lambda: client.update_priorities("t", keys, 1, timeout=0.1),
    ):
        with pytest.raises(rc.UnavailableError, match=service.addresses[1]):
            call()
    service.restart(1)
    writer.close()
    assert client.sample("t", 1, timeout=30).info.table_size == 4


def test_a_writer_that_raises_loses_nothing(shards):
    service = shards(table(), on_shard_down="raise")
    with service.client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="next_step") as writer:
        play(writer, 2, 1)
        service.stop(1)
        writer.step(np.zeros(2, int), np.zeros((2, 2), int), np.ones(2), np.zeros(2, bool), np.zeros(2, bool))
        with pytest.raises(rc.UnavailableError, match=f"{service.addresses[1]}.*2 items are unconfirmed"):
            writer.flush(timeout=0.5)
        service.restart(1)
    assert service.sizes() == [2, 2]


def test_with_every_shard_down_calls_wait_and_then_fail(shards):
    service = shards(table())
    client, keys = service.client, service.client.insert("t", np.arange(4))
    service.stop(0), service.stop(1)
    for call in (
        lambda: client.update_priorities("t", keys, 2, timeout=0.3),
        lambda: client.sample("t", 1, timeout=0.3),
    ):
        with pytest.raises(rc.UnavailableError, match="every shard is down"):
            call()
    timer = threading.Timer(0.2, service.restart, [1])
    timer.start()
    assert set(client.sample("t", 20, timeout=30).data) == {1, 3}
    timer.join()


def test_a_shard_that_was_down_at_first_counts_once_it_is_up(shards):
    service = shards(rc.Table.queue("t", 5))
    service.stop(1)
    service.client.insert("t", np.arange(5))
    with pytest.raises(TimeoutError, match=r"shards \[1\] are down"):
        service.client.sample("t", 10, timeout=0.1)
    service.restart(1)
    service.client.insert("t", np.arange(5, 10), timeout=30)
    assert sorted(service.client.sample("t", 10).data) == list(range(10))


def test_a_silent_shard_holds_a_call_no_longer_than_its_timeout_and_loses_no_queue_item(shards):
    service = shards(rc.Table.queue("t", 100))
    service.client.insert("t", np.arange(100))
    with Proxy(service.servers[1].port) as proxy, rc.connect([service.addresses[0], proxy.address]) as client:
        got, started = [client.sample("t", 10).data], time.monotonic()
        silence = before_draw_from(proxy.address, lambda: setattr(proxy, "swallow_replies", True))
        with silence, pytest.warns(rc.ReplayWarning, match="does not answer"):
            got.append(client.sample("t", 20, timeout=1).data)
        assert time.monotonic() - started < 8  # without a timeout it would take 10 s
        assert sum(service.sizes()) < 70  # the silent shard did serve its part
        proxy.swallow_replies = False
        proxy.cut()
        got += [client.sample("t", 7, timeout=30).data for _ in range(10)]
    assert sorted(np.concatenate(got)) == list(range(100))


@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_ctrl_c_and_close_leave_no_thread_behind(shards, policy):
    def ours():
        return {each for each in threading.enumerate() if each.name.startswith("replay-core shard")}

    service, before = shards(table(), count=3, on_shard_down=policy), ours()
    service.stop(2)
    threading.Timer(1.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        service.client.sample("t", 1)
    service.client.close()
    eventually(lambda: ours() <= before, 4)
