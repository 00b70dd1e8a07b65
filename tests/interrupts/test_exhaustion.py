"""A lack of memory or threads for a moment loses nothing."""

import threading

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine.engine import Engine
from replay_core.writers import sender
from tests.core.support import LONG, contents, numbers, run_python


def no_memory(*arguments):
    return np.empty(2**60, np.uint8)


@pytest.mark.parametrize(
    "where", ["client.draw_plan.info_of", "client.draw_plan.importance", "engine.items.reader.ItemReader.locate"]
)
@pytest.mark.parametrize("by", ["sample", "loader"])
def test_a_sample_without_memory_leaves_the_queue_as_it_was(serve, monkeypatch, where, by):
    client = serve(rc.Table.queue("t", 200))
    client.insert("t", numbers(200))
    loader = client.loader("t", 200)
    with monkeypatch.context() as patch, pytest.raises(rc.OutOfMemoryError):
        patch.setattr(f"replay_core.{where}", no_memory)
        client.sample("t", 200) if by == "sample" else next(loader)
    other = serve.another(client)
    assert (other.info("t").num_sampled, loader.step) == (0, 0)
    assert other.sample("t", 200, timeout=0).data["x"].tolist() == list(range(200))


def test_a_batch_that_padding_makes_too_large_leaves_the_queue_as_it_was(serve):
    client = serve(rc.Table.queue("t", 2000, max_bytes=2**26, signature=rc.Field((None,), np.uint8)))
    client.insert("t", np.ones((1, 2**24), np.uint8))
    client.insert("t", np.ones((1999, 1), np.uint8))
    with pytest.raises(rc.InvalidInputError, match="bytes"):
        client.sample("t", 2000)
    assert serve.another(client).info("t").size == 2000
    assert client.sample("t", 1).data.shape == (1, 2**24)


def test_a_writer_outlasts_a_service_without_memory(serve, monkeypatch):
    client = serve(rc.Table("t", 100))
    monkeypatch.setattr(sender, "_SHORT_OF_MEMORY_SECONDS", 0.0)
    writer = client.trajectory_writer(1)

    def write(number):
        writer.append(number)
        writer.create_item("t", {"x": writer.history[-1]})

    write(0)
    writer.flush()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "write", no_memory)
        write(1)
        for call in (writer.flush, writer.close):
            with pytest.raises(rc.OutOfMemoryError, match="1 items are unconfirmed"):
                call()
        write(2)
        assert contents(client) == [0]
    writer.flush(timeout=LONG)
    assert contents(client) == [0, 1, 2]


def test_without_threads_calls_work_alone_or_raise_one_of_our_errors(monkeypatch, tmp_path):
    def cannot_start(thread):
        raise RuntimeError("can't start new thread")

    with rc.local([rc.Table("t", 10)]) as client:
        client.insert("t", numbers(1))
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", cannot_start)
            loader = client.loader("t", 2, prefetch=True)
            assert [next(loader).data["x"].tolist() for _ in range(2)] == [[0, 0], [0, 0]]
            client.checkpoint(tmp_path)
            with pytest.raises(rc.OutOfMemoryError, match="cannot start the writer thread"):
                client.trajectory_writer(1)
        client.trajectory_writer(1).close()
    with rc.open_checkpoint(tmp_path) as saved:
        assert contents(saved) == [0]


# As on Python 3.12, no thread starts once the exit hooks run.
OPEN_WRITERS_AT_EXIT = """
import _thread, atexit, faulthandler, sys, threading, time, replay_core as rc

def cannot_start(*_):
    raise RuntimeError("can't create new thread at interpreter shutdown")

def forbid_threads():
    threading.Thread.start = _thread.start_new_thread = cannot_start
    time.sleep(0.2)  # the writers' timers go off, and those with no connection fail to make one

client = rc.connect(sys.argv[1], same_host=False)
writers = [client.env_writer({"t": rc.Transitions()}, autoreset="disabled") for _ in range(3)]
for writer in writers:
    writer.reset(0)
writers[1].step(0, 2, 0.0, False, False)
writers[1].flush()
for writer in writers:
    writer.step(0, 1, 0.0, False, False)
atexit.register(forbid_threads)
faulthandler.dump_traceback_later(60, exit=True)
"""


def test_open_writers_flush_at_an_exit_that_starts_no_thread():
    with rc.Server([rc.Table("t", 10)]) as server, rc.connect(server.address) as client:
        run_python(OPEN_WRITERS_AT_EXIT, server.address)
        assert client.info("t").size == 4
