"""The background: timers, pushing back, limiters, errors and the end of a writer's life."""

import gc
import itertools
import math
import re
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import replay_core as rc
from replay_core.writers.env.offline import FlatWriter
from tests.core.support import eventually
from tests.writers.counters import contents, single, table


def advance(writer, steps, start=0):
    if not start:
        writer.reset(0)
    for each in range(start, start + steps):
        writer.step(0, each + 1, 1, False, False)


def writer_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("replay-core writer", "replay-core closer")}


def test_steps_arrive_without_a_flush_even_after_a_pause(serve):
    client = serve(table())
    with single(client, rc.Transitions()) as writer:
        advance(writer, 3)
        eventually(lambda: writer._log.worker.is_idle)
        assert "0 items unconfirmed" in repr(writer) and not client._state.backlog.entries
        advance(writer, 1, start=3)
        eventually(lambda: "0 items unconfirmed" in repr(writer))
        assert client.info("t").size == 4


@pytest.mark.parametrize("kind", ["env", "trajectory"])
def test_the_flush_interval_is_each_writers_own(kind):
    def write(client, **options):
        if kind == "env":
            writer = client.env_writer({"t": rc.Transitions()}, autoreset="disabled", **options)
            writer.reset(0)
            writer.step(0, 1, 1, False, False)
        else:
            writer = client.trajectory_writer(1, **options)
            writer.append({"x": 0})
            writer.create_item("t", {"x": writer.history["x"][-1]})
        return writer

    with rc.Server([table()]) as server, rc.connect(server.address) as client, rc.connect(server.address) as other:
        writers = []
        for count, seconds in enumerate((0, 0.2, math.inf, 3600)):
            writers.append(write(client, flush_interval=seconds))
            if seconds > 1:
                time.sleep(0.1)  # twice the default interval
                assert other.info("t").size == count
                writers[-1].flush()
            eventually(lambda count=count: other.info("t").size == count + 1)
        for bad in (-1, math.nan, None):
            with pytest.raises(rc.InvalidInputError, match="flush_interval"):
                write(client, flush_interval=bad)


def test_a_client_samples_its_own_last_step(serve):
    client = serve(table(sampler=rc.Lifo()))
    with single(client, rc.Transitions()) as writer, client.loader("t", 1) as loader:
        for each in range(200):
            advance(writer, 1, start=each)
            batch = next(loader) if each % 2 else client.sample("t", 1)
            assert batch.data["obs"].tolist() == [each]


def test_a_read_sees_the_items_that_the_last_read_made_room_for(serve):
    client = serve(rc.Table.queue("t", max_size=2))
    with single(client, rc.Transitions()) as writer:
        advance(writer, 100)
        for each in range(0, 100, 2):
            assert client.can_sample("t", 2)
            assert client.sample("t", 2, timeout=20).data["obs"].tolist() == [each, each + 1]


def test_one_thread_writes_and_samples_under_a_ratio(serve):
    client = serve(table(limiter=rc.SampleToInsertRatio(4, 20, 16)))
    with single(client, rc.Transitions(3), timeout=30) as writer:
        for each in range(300):
            advance(writer, 1, start=each)
            if each >= 22 and each % 2:
                client.sample("t", 8, timeout=30)
        assert client.info("t").size == 298
        for each in range(300, 330):  # the limiter holds these, and no sample will follow
            advance(writer, 1, start=each)
            client.can_sample("t")
        assert client.info("t").size < 310
    assert contents(client)["obs"].tolist() == list(range(330))


def test_one_thread_writes_and_samples_over_shards():
    tables = [table(limiter=rc.SampleToInsertRatio(1, 1, 4))]
    with rc.Server(tables) as one, rc.Server(tables) as two, rc.connect([one.address, two.address]) as client:
        with client.env_writer({"t": rc.Transitions()}, num_envs=4, autoreset="next_step", timeout=30) as writer:
            obs = np.arange(4) * 100
            writer.reset(obs)
            for each in range(1, 21):
                writer.step(obs, obs + each, obs, obs < 0, obs < 0)
                client.sample("t", 2, timeout=30)
        data = contents(client)
    assert sorted(data["obs"]) == [100 * env + each for env in range(4) for each in range(20)]


def test_a_limiter_holds_the_close_of_a_writer_that_does_not_sample(serve):
    client = serve(table(limiter=rc.SampleToInsertRatio(1, 1, 1)))
    writer = single(client, rc.Transitions(), timeout=20)
    advance(writer, 5)
    writer.flush()
    advance(writer, 3, start=5)
    closer = threading.Thread(target=writer.close)
    closer.start()
    eventually(lambda: client.info("t").waiting)
    assert closer.is_alive() and client.info("t").size == 5
    client.sample("t", 5)
    closer.join(20)
    assert client.info("t").size == 8


def test_a_blocked_table_levels_the_memory_off(serve):
    client, obs = serve(rc.Table.queue("t", max_size=2)), np.zeros(2**18, np.float32)
    writer, written = single(client, rc.Transitions(), max_buffer_bytes=8 * 2**20, timeout=1), 0
    writer.reset(obs)
    tracemalloc.start()
    try:
        for _ in range(100):
            try:
                writer.step(written, obs, 0, False, False)
                written += 1
            except rc.WaitTimeoutError as error:
                if "Queue allows 2" in (message := str(error)):
                    break
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 6 <= written <= 13 and f"; {written - 2} items are unconfirmed" in message
    assert peak < 64 * 2**20
    assert [client.sample("t", 1, timeout=20).data["action"][0] for _ in range(written)] == list(range(written))


def test_a_close_that_times_out_loses_nothing(serve):
    client = serve(rc.Table.queue("t", max_size=4))
    writer = single(client, rc.Transitions(3), timeout=0.3)
    advance(writer, 7)
    with pytest.raises(rc.WaitTimeoutError):
        writer.close()
    with pytest.raises(rc.ClosedError):
        advance(writer, 1, start=7)
    assert [client.sample("t", 1, timeout=20).data["obs"][0] for _ in range(7)] == list(range(7))


@pytest.mark.parametrize(
    ("kind", "lost"), [(rc.Transitions(3), 12), (rc.Sequences(4, stride=2), 5), (rc.Episodes(), 1)], ids=str
)
@pytest.mark.slow
def test_a_stopped_server_is_named_with_the_unconfirmed_items(kind, lost):
    with rc.Server([table()]) as server, pytest.raises(rc.UnavailableError) as caught:  # noqa: SIM117
        with rc.connect(address := server.address) as client, single(client, kind, timeout=2) as writer:
            advance(writer, 10)
            writer.flush()
            server.stop()
            advance(writer, 10, start=10)
            started = time.monotonic()
            try:
                writer.close()
            finally:
                waited = time.monotonic() - started
    bound, count = re.search(r"(up to )?(\d+) items are unconfirmed", str(caught.value)).groups()
    assert address in str(caught.value)
    assert waited >= 2
    assert int(count) == lost if isinstance(kind, rc.Transitions) else bound and lost <= int(count) <= 11


def test_steps_go_on_until_the_server_has_been_away_for_the_timeout():
    with rc.Server([table()]) as server, pytest.raises(rc.UnavailableError, match="gave up after 1 s"):  # noqa: SIM117
        with rc.connect(server.address) as client, single(client, rc.Transitions(), timeout=1) as writer:
            advance(writer, 1)
            server.stop()
            steps = itertools.count(1)
            eventually(lambda: advance(writer, 1, start=next(steps)))  # never true: only the error ends it


@pytest.mark.parametrize(
    ("priority", "error"), [(lambda items: 1 / 0, ZeroDivisionError), (lambda items: -items["reward"], ValueError)]
)
def test_an_error_of_the_background_surfaces_at_the_next_call(serve, priority, error):
    before, writer = writer_threads(), single(serve(table()), rc.Transitions(), priority=priority)
    advance(writer, 1)
    eventually(lambda: writer_threads() <= before)
    for call in lambda: advance(writer, 1, start=1), writer.flush, writer.close:
        with pytest.raises(error):
            call()


def test_a_dropped_writer_ends_its_episodes_and_its_thread(serve):
    client, before = serve(table()), writer_threads()
    advance(single(client, rc.Transitions(3)), 5)
    gc.collect()
    eventually(lambda: writer_threads() <= before)
    assert contents(client)["truncated"].tolist() == [False, False, False, True, True]


def test_a_writer_is_dropped_with_the_env_that_holds_it():
    class Recorder:
        def __init__(self):
            self.writer = client.env_writer({"t": rc.Transitions(3)}, env=self)

    with rc.local([table()]) as client:
        advance(Recorder().writer, 5)
        gc.collect()
        assert contents(client)["truncated"].tolist() == [False, False, False, True, True]


def test_closing_the_client_closes_its_writers():
    with rc.Server([table()]) as server, rc.connect(server.address) as reader:
        with rc.connect(server.address) as client:
            writer = single(client, rc.Episodes())
            advance(writer, 5)
        assert contents(reader)["mask"].sum() == 5
        with pytest.raises(rc.ClosedError):
            advance(writer, 1, start=5)


def test_a_program_that_ends_without_a_close_loses_nothing():
    program = """
import sys, replay_core as rc
writer = rc.connect(sys.argv[1]).env_writer({"t": rc.Transitions(3)}, autoreset="disabled")
writer.reset(0)
for each in range(5):
    writer.step(0, each + 1, 1, False, False)
"""
    with rc.Server([table()]) as server, rc.connect(server.address) as client:
        ended = subprocess.run([sys.executable, "-c", program, server.address], capture_output=True, timeout=200)
        assert (ended.returncode, ended.stderr, client.info("t").size) == (0, b"", 5)


def test_a_forked_child_is_told_to_spawn():
    program = """
import os, replay_core as rc
writer = rc.local([rc.Table("t", 9)]).env_writer({"t": rc.Transitions()}, autoreset="disabled")
def fork():
    if not os.fork():
        try:
            writer.reset(0)
        except rc.ClosedError as error:
            print(error, flush=True)
        os._exit(0)
with writer._log.lock:
    fork()
os.wait()
"""
    assert (
        "'spawn'" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200).stdout
    )


def test_an_exception_is_not_held_up_by_a_blocked_table(serve, caplog):
    client, before = serve(rc.Table.queue("t", max_size=2)), writer_threads()
    with pytest.raises(KeyboardInterrupt), single(client, rc.Transitions()) as writer:
        advance(writer, 5)
        raise KeyboardInterrupt
    assert "3 items are unconfirmed" in caplog.text and client.info("t").size == 2
    eventually(lambda: writer_threads() <= before)


@pytest.mark.parametrize("kind", [rc.Steps(), rc.Episodes()])
def test_a_closed_writer_frees_its_store_without_the_garbage_collector(serve, kind):
    client = serve(table())
    gc.disable()
    try:
        with single(client, kind) as writer:
            advance(writer, 5)
        store = weakref.ref(writer._log.worker.store)
        del writer
        eventually(lambda: store() is None)
    finally:
        gc.enable()


def test_recorded_steps_make_the_same_items_and_pass_a_ratio(serve):
    client, keys, obs = serve(table(limiter=rc.SampleToInsertRatio(1, 1, 1))), [], np.array([0, 1, 10, 11, 12])
    with FlatWriter(client._state, "t", rc.Transitions(2, 0.5), keys.extend) as writer:
        for rows in obs[:3], obs[3:]:
            writer.write(rows, rows, np.ones(len(rows)), rows == 12, rows < 0, rows + 1, rows % 10 == 0)
    data = contents(client)
    assert keys == client.keys("t").tolist() and data["next_obs"].tolist() == [2, 2, 12, 13, 13]
    assert data["truncated"].tolist() == [0, 1, 0, 0, 0] and data["discount"].tolist() == [0.25, 0.5, 0.25, 0, 0]


@pytest.mark.parametrize("size", [10, 10**6])
def test_an_aborted_load_reports_every_item_that_went_in(serve, size):
    client, keys, obs = serve(rc.Table.queue("t", max_size=size)), [], np.arange(200_000)
    before = writer_threads()
    writer = FlatWriter(client._state, "t", rc.Transitions(), keys.extend)
    with pytest.raises(ZeroDivisionError), writer:
        writer.write(obs, obs, obs, obs < 0, obs < 0, obs + 1, obs == 0)
        eventually(lambda: client.info("t").size)
        raise ZeroDivisionError
    told = list(keys)
    eventually(lambda: writer_threads() <= before)
    assert told == client.keys("t").tolist()
