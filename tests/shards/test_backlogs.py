"""What is given to a client while a shard is down reaches that shard, once and in order, or a call says otherwise."""

import contextlib
import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import replay_core as rc
from replay_core.client.remote.backend import PendingCall
from replay_core.client.sharded import backlog, rounds
from replay_core.server.service import Connection
from tests.ops.tools import ROOT, Proxy, eventually
from tests.shards.test_writers import everything, play
from tests.steps.support import Counting

pytestmark = pytest.mark.filterwarnings("ignore:.*(has restarted|is down):replay_core.ReplayWarning")


@pytest.fixture(autouse=True)
def quick_outages(monkeypatch):
    monkeypatch.setattr(rounds, "_UNREACHABLE_SECONDS", 0.1)
    monkeypatch.setattr(rounds, "_SILENT_SECONDS", 1.5)


def table(**options):
    return rc.Table("t", 1000, sampler=rc.Prioritized(1), **options)


def await_return(client):
    eventually(lambda: not client._backend._pool.down)


def priorities(client, keys):
    return client.get("t", keys).info.priority.tolist()


@contextlib.contextmanager
def cut_link(service, kind, loses):
    """A client whose link to shard 1 `loses` requests or replies from the first call of that kind, until `mend()`."""
    plain, once = PendingCall.try_send, threading.Lock()
    with Proxy(service.servers[1].port) as proxy, rc.connect([service.addresses[0], proxy.address]) as client:

        def try_send(self):
            is_chosen = self._call.kind.name == kind and self._remote.endpoint.address == proxy.address
            if is_chosen and once.acquire(blocking=False):
                setattr(proxy, f"swallow_{loses}", True)
            return plain(self)

        def mend():
            assert client._backend._pool.down
            setattr(proxy, f"swallow_{loses}", False)
            proxy.cut()

        client.info()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PendingCall, "try_send", try_send)
            yield client, mend


def test_priorities_and_written_fields_arrive_in_order_without_another_call(shards):
    service = shards(table())
    client, other = service.client, service.connect()
    keys = client.insert("t", {"x": np.zeros(4)})
    service.stop(1)
    assert client.update_priorities("t", keys, 2) == 2
    with client.loader("t", 4) as loader:
        loader.update_priorities(keys[:2], [3, 3])
        next(loader)
        loader.update(keys, {"x": np.ones(4)})
    client.update_priorities("t", keys[1:3], 5)
    client.update("t", keys[3:], {"x": [7.0]})
    service.restart(1)
    await_return(client)
    info, data = other.get("t", keys)
    assert info.priority.tolist() == [3, 5, 5, 2] and data["x"].tolist() == [1, 1, 1, 7]


def test_a_checkpoint_or_a_delete_comes_after_what_was_kept(shards, monkeypatch):
    monkeypatch.setattr("replay_core.client.sharded.pool._probe", lambda *_: None)
    service = shards(table())
    keys = service.client.insert("t", np.arange(4))
    service.stop(1)
    service.client.update_priorities("t", keys, 2)
    with pytest.raises(rc.UnavailableError, match=f"shard 1 at {service.addresses[1]} is owed 2 priorities"):
        service.client.delete("t", keys, timeout=0.1)
    service.restart(1)
    with rc.open_checkpoint(service.client.checkpoint()[1]) as saved:
        assert priorities(saved, saved.keys("t")) == [2, 2]


@pytest.mark.parametrize("rides_with_a_draw", [False, True])
def test_an_update_that_was_held_up_cannot_undo_a_later_one(shards, monkeypatch, rides_with_a_draw):
    service = shards(table())
    client = service.client
    keys = client.insert("t", np.arange(2))
    loader = client.loader("t", 1)
    next(loader)
    plain, once, go, done = Connection.answer, threading.Lock(), threading.Event(), threading.Event()

    def answer(self, *request):
        if self._engine is not service.servers[1]._service.engine or not once.acquire(blocking=False):
            return plain(self, *request)
        go.wait(30)
        reply = plain(self, *request)
        done.set()
        return reply

    monkeypatch.setattr(Connection, "answer", answer)
    loader.update_priorities(keys, [2, 2])
    next(loader) if rides_with_a_draw else loader.flush()
    client.update_priorities("t", keys, 3)
    await_return(client)
    go.set()
    assert done.wait(30) and priorities(client, keys) == [3, 3]


def test_a_full_backlog_makes_the_call_wait_and_raise(shards, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 3000)
    service = shards(table())
    keys = service.client.insert("t", np.arange(2))
    service.stop(1)
    for priority in (2, 3, 4):
        service.client.update_priorities("t", keys, priority)
    with pytest.raises(rc.UnavailableError, match=r"shard 1 .* and 2 later changes"):
        service.client.update_priorities("t", keys, 5, timeout=0.1)
    assert service.client.sample("t", 1).info.priority == 4
    service.restart(1)
    await_return(service.client)
    assert priorities(service.client, keys) == [4, 4]


def test_a_kept_update_that_the_shard_refuses_fails_the_close_and_holds_up_no_other(shards):
    service = shards(table())
    client = service.client
    keys = client.insert("t", {"x": np.zeros(2)})
    service.stop(1)
    client.update("t", keys[1:], {"y": [1.0]})
    client.update_priorities("t", keys, 2)
    service.restart(1)
    await_return(client)
    assert priorities(client, keys) == [2, 2]
    with pytest.raises(rc.ReplayError, match=r"shard 1 .* refused 1 updates"):
        client.close()


def test_an_ack_in_time_outlasts_its_lease_and_spares_what_was_put_back(shards):
    service = shards(rc.Table.queue("t", 10))
    client = service.client
    keys = client.insert("t", np.arange(8))
    client.sample("t", 8, lease=600)
    client.nack("t", keys[:2])
    service.stop(1)  # which ends the leases
    client.nack("t", keys[2:4])
    assert client.ack("t", keys) == 2
    service.restart(1)
    await_return(client)
    assert sorted(everything(client, "t")) == [0, 1, 2, 3]


@pytest.mark.parametrize("loses", ["requests", "replies"])
def test_an_unconfirmed_insert_goes_in_once_and_its_keys_work(shards, loses):
    service = shards(table())
    with cut_link(service, "write", loses) as (client, mend):
        values = np.arange(6)
        keys = client.insert("t", values, priorities=values + 1)
        values[:] = -1
        client.update_priorities("t", keys[:2], 9)
        client.insert("t", np.arange(6, 8))
        assert service.sizes() == [5, 3 if loses == "replies" else 0]
        mend()
        await_return(client)
        assert sorted(everything(client, "t")) == list(range(8))
        assert client.get("t", keys).data.tolist() == list(range(6)) and priorities(client, keys) == [9, 9, 3, 4, 5, 6]
        assert client.delete("t", keys) == 6


@pytest.mark.parametrize("saved", [False, True])
def test_an_unconfirmed_insert_survives_a_restart(shards, tmp_path, saved):
    service = shards(table())
    with cut_link(service, "write", "replies") as (client, mend), contextlib.ExitStack() as stack:
        client.insert("t", np.arange(6))
        service.stop(1)
        if saved:
            service.restart(1)
        else:
            stack.enter_context(rc.Server([table()], port=service.servers[1].port))
        mend()
        assert sorted(everything(client, "t")) == list(range(6))


@pytest.mark.parametrize("then", ["sample", "delete", "clear"])
def test_unconfirmed_items_wait_for_room_in_their_queue_while_it_is_used(shards, then):
    service = shards(rc.Table.queue("t", 3))
    with cut_link(service, "write", "requests") as (client, mend):
        keys = client.insert("t", np.arange(6))
        service.parts[1].insert("t", np.array([-1, -1]))
        mend()
        await_return(client)
        if then == "clear":
            client.clear("t")
        elif then == "delete":
            assert client.delete("t", keys[1:]) == 5
        left = {"sample": [-1, -1, *range(6)], "delete": [-1, -1, 0], "clear": []}[then]
        assert sorted(client.sample("t", 1, timeout=30).data[0] for _ in left) == left
        assert not len(client.keys("t"))


def write_transitions(client):
    with client.env_writer({"t": rc.Transitions(frame_stack=2)}, num_envs=2, autoreset="next_step") as writer:
        play(writer, 2, 10)


def write_trajectories(client):
    with client.trajectory_writer(1) as writer:
        for step in range(20):
            writer.append({"x": step})
            writer.create_item("t", {"x": writer.history["x"][-1:]})


def load(client, item=None):
    time = np.arange(20)
    rows = {"obs": time, "action": time, "reward": 0.0 * time, "next_obs": time + 1, "terminated": time % 5 == 4}
    assert rc.load(client, "t", rows, item=item) == 20


def write_steps(client):
    envs = Counting(client, rc.Steps(horizon="episode"), num_envs=2).step(5)
    envs.writer.flush()
    envs.step(5).writer.close()


@pytest.mark.parametrize("loses", ["requests", "replies"])
@pytest.mark.parametrize(
    "write", [write_transitions, write_trajectories, write_steps, load, lambda client: load(client, rc.Steps())]
)
def test_writers_and_loads_store_each_item_once(shards, write, loses):
    service = shards(rc.Table("t", 40))
    with cut_link(service, "write", loses) as (client, mend):
        write(client)
        mend()
        await_return(client)
        info = client.info("t")
        assert (info.size, info.num_inserted, info.pending_steps) == (20, 20, 0)


@pytest.mark.parametrize("closes", ["during the outage", "after it", "with every step sent before it"])
def test_a_stream_ends_on_each_shard_that_it_leaves(shards, closes):
    service = shards(rc.Table("t", 1000))
    client = service.client
    envs = Counting(client, rc.Steps(horizon="episode"), num_envs=2).step(10)
    envs.writer.flush()
    service.stop(1)
    if closes != "with every step sent before it":
        envs.step(10).writer.flush()
    if closes != "after it":
        envs.writer.close()
    service.restart(1)
    await_return(client)
    if closes == "after it":
        envs.step(10).writer.flush()
        assert client.info("t").size == 20  # the two pieces that were left
        envs.writer.close()
    steps = everything(client, "t")
    assert client.info("t").pending_steps == 0 and len(set(steps["action"])) == len(steps["action"]) == 2 * envs.time
    assert steps["truncated"].sum() == {"during the outage": 3, "after it": 4}.get(closes, 2)


def test_a_stream_ends_on_a_shard_that_restarts_from_an_older_checkpoint(shards):
    service = shards(rc.Table("t", 1000))
    envs = Counting(service.client, rc.Steps(horizon="episode"), num_envs=2).step(5)
    service.client.checkpoint()
    envs.step(5).writer.flush()
    service.servers[1].stop(checkpoint=False)
    envs.writer.close()
    service.restart(1)
    await_return(service.client)
    assert service.sizes() == [10, 5]


def test_a_shard_that_never_had_a_stream_is_owed_nothing(shards):
    service = shards(rc.Table("t", 1000), connect_timeout=0.1)
    service.stop(1)
    write_steps(service.client)
    service.client.close()
    assert service.parts[0].info("t").size == 20


def test_a_variable_gets_its_second_copy_when_the_shard_is_back(shards):
    service = shards(table())
    service.client.publish("w", 1)
    service.stop(1)
    service.client.publish("w", 2)
    service.client.publish("w", 3)
    service.restart(1)
    await_return(service.client)
    assert service.parts[1].latest("w") == (3, 3)


def test_a_dropped_client_still_delivers(shards):
    service = shards(table())
    client = rc.connect(service.addresses)
    keys = client.insert("t", np.arange(2))
    service.stop(1)
    client.update_priorities("t", keys, 2)
    del client
    gc.collect()
    service.restart(1)
    eventually(lambda: priorities(service.client, keys) == [2, 2])


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_close_waits_for_the_shard_or_raises_and_names_it(shards, comes_back):
    service = shards(table())
    client = service.connect(connect_timeout=30 if comes_back else 0.2)
    keys = client.insert("t", np.arange(2))
    loader = client.loader("t", 1)
    service.stop(1)
    loader.update_priorities(keys, [2, 2])
    loader.flush()
    if comes_back:
        timer = threading.Timer(0.2, service.restart, [1])
        timer.start()
        client.close()
        timer.join()
        assert priorities(service.client, keys) == [2, 2]
    else:
        with pytest.raises(rc.UnavailableError, match=f"shard 1 at {service.addresses[1]} is owed 1 priorities"):
            client.close()


EXITS = """
import sys, replay_core as rc
client = rc.connect(sys.argv[2:], connect_timeout=float(sys.argv[1]))
loader = client.loader("t", 1)
loader.update_priorities([int(key) for key in input().split()], [2, 2])
print("kept", flush=True)
"""


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_exit_waits_for_the_shard_or_fails_and_names_it(shards, comes_back):
    service = shards(table())
    keys = service.client.insert("t", np.arange(2))
    service.stop(1)
    command = [sys.executable, "-c", EXITS, "60" if comes_back else "1", *service.addresses]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True, cwd=ROOT) as process:
        print(*keys, file=process.stdin, flush=True)
        assert process.stdout.readline() == "kept\n"
        if comes_back:
            service.restart(1)
        errors = process.communicate(timeout=90)[1]
    if comes_back:
        assert process.returncode == 0 and priorities(service.client, keys) == [2, 2]
    else:
        assert process.returncode != 0 and f"shard 1 at {service.addresses[1]} is owed 1 priorities" in errors


def test_a_step_that_was_sent_again_gets_the_default_priority_of_the_moment_it_can_be_drawn(shards):
    service = shards(table())
    with cut_link(service, "write", "requests") as (client, mend):
        writer = client.env_writer({"t": rc.Steps(horizon=3)}, num_envs=2, autoreset="disabled")
        no = np.zeros(2, bool)
        writer.reset(np.zeros(2))
        writer.step(np.zeros(2), np.ones(2), np.zeros(2), no, no)
        writer.flush()
        mend()
        await_return(client)
        with client.env_writer({"t": rc.Steps(horizon=3)}, num_envs=2, autoreset="disabled") as other:
            other.reset(np.zeros(2))
            other.step(np.zeros(2), np.ones(2), np.zeros(2), ~no, no)
        client.update_priorities("t", client.keys("t"), 8)
        writer.step(np.zeros(2), np.ones(2), np.zeros(2), ~no, no)
        writer.close()
        assert priorities(client, client.keys("t")) == [8] * 6


def test_a_writer_that_lacks_memory_for_one_shards_message_does_not_repeat_the_others(shards, monkeypatch):
    service = shards(table())
    plain, once = PendingCall.__init__, threading.Lock()

    def init(self, remote, call, deadline):
        is_chosen = call.kind.name == "write" and remote.endpoint.address == service.addresses[1]
        if is_chosen and once.acquire(blocking=False):
            raise MemoryError
        plain(self, remote, call, deadline)

    with service.client.env_writer({"t": rc.Transitions()}, num_envs=2, autoreset="next_step") as writer:
        play(writer, 2, 1)  # so that both shards are connected
        monkeypatch.setattr(PendingCall, "__init__", init)
        play(writer, 2, 8)
    assert once.locked() and service.sizes() == [9, 9]
