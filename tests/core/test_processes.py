"""Ctrl-C, fork and spawn."""

import os
import pickle
import signal
import threading

import pytest

import replay_core as rc
from replay_core.waiting import Deadline
from tests.core.support import LONG, contents, eventually, in_thread, numbers, run_python


def assert_yields_to_ctrl_c(call):
    """Ctrl-C comes once the call waits. Nothing else would end that wait."""
    is_waiting = threading.Event()
    note = Deadline._note

    def note_and_tell(deadline, reason):
        if threading.current_thread() is threading.main_thread():
            is_waiting.set()
        return note(deadline, reason)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Deadline, "_note", note_and_tell)
        in_thread(lambda: is_waiting.wait(LONG) and os.kill(os.getpid(), signal.SIGINT))
        call()


def iterate(client):
    with client.loader("t", 3, prefetch=True) as loader:
        loader.update_priorities([2**40], [1])
        next(loader)


def write(client):
    with client.env_writer({"full": rc.Transitions()}, num_envs=1, autoreset="disabled") as writer:
        writer.reset([0.0])
        for _ in range(2):
            writer.step([0], [0.0], [0.0], [False], [False])
        writer.flush()


WAITS = {
    "sample": lambda client: client.sample("t", 3),
    "insert": lambda client: client.insert("full", numbers(2)),
    "loader": iterate,
    "writer": write,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_for_a_table_and_loses_nothing(serve, wait):
    client = serve(rc.Table.queue("t", 10), rc.Table.queue("full", 1))
    client.insert("t", numbers(2))
    assert_yields_to_ctrl_c(lambda: WAITS[wait](client))
    client.insert("t", numbers(2, 4))
    assert client.sample("t", 3, timeout=LONG).data["x"].tolist() == [0, 1, 2]
    assert contents(client) == [3]


def test_ctrl_c_ends_a_wait_for_another_threads_turn(serve):
    client = serve(rc.Table("t", 10))
    with client.loader("t", 1) as loader:
        blocked = in_thread(next, loader)
        eventually(lambda: client.info("t").waiting)
        assert_yields_to_ctrl_c(lambda: next(loader))
        client.insert("t", numbers(1))
        blocked.result(LONG)


@pytest.mark.parametrize("wait", ["sample", "insert", "loader"])
def test_ctrl_c_ends_a_wait_for_a_server_that_is_away(wait):
    with rc.Server([rc.Table("t", 10)]) as server, rc.connect(server.address, connect_timeout=None) as client:
        client.info()
        server.stop()
        assert_yields_to_ctrl_c(lambda: WAITS[wait](client))


FORK = """
import multiprocessing, sys, numpy as np, replay_core as rc

kind, table = sys.argv[1], rc.Table("t", 10, sampler=rc.Prioritized(1))
server = None if kind == "embedded" else rc.Server([table])
client = rc.connect(server.address, same_host=kind == "socket") if server else rc.local([table])
keys = client.insert("t", np.zeros(1))
loader = client.loader("t", 1, prefetch=True)
next(loader)
loader.update_priorities(keys, 2)

def child():
    calls = [lambda: client.sample("t", 1), lambda: client.insert("t", np.zeros(1)), lambda: next(loader)]
    calls += [lambda: loader.update_priorities(keys, 3), loader.flush]
    if server:
        calls.append(lambda: rc.connect(server.address).info())
    for call in calls:
        try:
            call()
            print("went through")
        except rc.ClosedError as error:
            print("spawn" in str(error))
    for each in filter(None, [loader, client]):
        each.close()
    with rc.local([table]) as own:
        print(len(own.insert("t", np.zeros(1))) == 1)

process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(60)
print(process.exitcode == 0, next(loader).info.priority[0] == 2, client.info("t").size == 1)
"""


@pytest.mark.parametrize("kind", ["embedded", "grpc", "socket"])
def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on(kind):
    assert run_python(FORK, kind).split() == ["True"] * (9 if kind == "embedded" else 10)


UNUSED = """
import multiprocessing, sys, numpy as np, replay_core as rc

client = rc.connect(sys.argv[1])
for _ in range(2):
    process = multiprocessing.get_context("fork").Process(target=client.insert, args=("t", np.zeros(1)), daemon=True)
    process.start()
    process.join(60)
print(client.info("t").size)
"""


def test_a_client_that_was_never_used_works_in_forked_children():
    with rc.Server([rc.Table("t", 10)]) as server:
        assert run_python(UNUSED, server.address) == "2\n"


LOCKED_AT_EXIT = """
import faulthandler, gc, sys, threading, replay_core as rc

client, held = rc.connect(sys.argv[1], same_host=False), threading.Event()
client.info()
(lock,) = [each._state.condition for each in gc.get_objects() if type(each).__name__ == "_MultiThreadedRendezvous"]
threading.Thread(target=lambda: (lock.acquire(), held.set()), daemon=True).start()
held.wait()
faulthandler.dump_traceback_later(30, exit=True)
print("done")
"""


def test_a_program_ends_though_a_grpc_thread_died_with_a_lock():
    """As happens by chance when the interpreter stops daemon threads just as a stream gets an event."""
    with rc.Server([rc.Table("t", 10)]) as server:
        assert run_python(LOCKED_AT_EXIT, server.address) == "done\n"


def test_only_a_remote_client_pickles(serve):
    client = serve(rc.Table("t", 10))
    client.insert("t", numbers(2))
    if client.address is None:
        with pytest.raises(rc.InvalidInputError, match=r"rc\.Server"):
            pickle.dumps(client)
    else:
        with pickle.loads(pickle.dumps(client)) as copy:
            assert (copy.address, contents(copy)) == (client.address, [0, 1])
