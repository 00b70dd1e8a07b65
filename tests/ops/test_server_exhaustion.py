"""A server that is out of threads or memory for a moment: it serves afterwards, or saves and exits."""

import _thread
import contextlib
import threading

import numpy as np
import pytest

import replay_core as rc
from replay_core.protocol import framing
from replay_core.server import sockets
from tests.core.support import LONG, eventually, in_thread
from tests.ops.tools import python

both_links = pytest.mark.parametrize("same_host", [True, False], ids=["socket", "grpc"])
LIMITED = """
import logging, resource, sys, threading, psutil, replay_core as rc
logging.basicConfig(stream=sys.stdout, format="%(message)s")
server = rc.Server([rc.Table("t", 100)])
print(server.address, flush=True)
sys.stdin.readline()
soft, hard = resource.getrlimit(resource.RLIMIT_AS)
threading.stack_size(2**30)  # so that threads fail well before anything else does
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, hard))
print("limited", flush=True)
sys.stdin.readline()
resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
threading.stack_size(0)
sys.stdin.readline()
"""


def fail_once(monkeypatch, owner, name):
    """Have a function run out of memory at its next call on a thread other than the test's. Returns those failures."""
    real = getattr(owner, name)
    failures = []

    def failing(*arguments):
        if not failures and threading.current_thread() is not threading.main_thread():
            failures.append(name)
            raise MemoryError
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    return failures


@both_links
def test_new_connections_wait_for_a_thread_and_old_ones_go_on(same_host):
    with python(LIMITED) as server:
        address = server.stdout.readline().strip()
        with rc.connect(address, same_host=same_host) as old, rc.connect(address, same_host=same_host) as new:
            old.insert("t", np.arange(3))
            print(file=server.stdin, flush=True)
            assert server.stdout.readline() == "limited\n"
            waiting = in_thread(new.insert, "t", np.arange(3, 5))
            assert "no thread will start" in server.stdout.readline()
            assert old.info("t").size == 3
            print(file=server.stdin, flush=True)
            assert len(waiting.result(LONG)) == 2
            assert old.info("t").size == 5


def test_a_connections_thread_that_dies_as_it_starts_is_replaced(monkeypatch):
    real = threading.Thread.start
    deaths = iter([True, False, True])  # the greeting over gRPC, its second attempt, and the same-host socket
    release = threading.Event()

    def start(thread):
        if thread.name == "replay-core connection" and next(deaths, False):
            release.wait()  # as `start` waits for a thread that never reports
        else:
            real(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        server = stack.enter_context(rc.Server([rc.Table("t", 9)]))
        assert stack.enter_context(rc.connect(server.address)).info("t", timeout=LONG).size == 0
        assert not list(deaths)


LOOP_FAILS = """
import os, sys, grpc._server
from replay_core.cli import main
real = getattr(grpc._server, sys.argv[1])

def failing(*arguments):
    if os.path.exists(sys.argv[2] + ".fail"):
        raise MemoryError
    return real(*arguments)

setattr(grpc._server, sys.argv[1], failing)
sys.exit(main(["serve", "--table", "t", "--max-size", "9", "--checkpoint-dir", sys.argv[2]]))
"""


@pytest.mark.parametrize("place", ["_serialized_request", "_handle_call"])
def test_a_server_whose_grpc_loop_ran_out_of_memory_saves_and_exits(tmp_path, place):
    with python(LOOP_FAILS, place, str(tmp_path / "saved")) as server:
        address = server.stdout.readline().strip()
        with rc.connect(address, same_host=False) as old, rc.connect(address, same_host=False) as new:
            old.insert("t", np.arange(3))
            (tmp_path / "saved.fail").touch()
            with pytest.raises(rc.ReplayError):
                new.info("t", timeout=1)
            assert server.wait(LONG) not in (0, None)
    with rc.open_checkpoint(tmp_path / "saved") as saved:
        assert saved.info("t").size == 3


@pytest.mark.same_host
def test_a_same_host_connection_that_cannot_be_set_up_is_dropped(monkeypatch):
    failures = fail_once(monkeypatch, sockets, "Channel")
    with rc.Server([rc.Table("t", 9)]) as server, rc.connect(server.address) as client:
        assert client.info("t", timeout=LONG).size == 0
        assert failures


def test_an_answer_that_fails_halfway_is_sent_again_whole(monkeypatch):
    data = np.arange(3 * framing.PIECE_BYTES // 8)[None]
    with rc.Server([rc.Table("t", 9)]) as server, rc.connect(server.address, same_host=False) as client:
        keys = client.insert("t", data)
        failures = []
        to_frames = framing.to_frames

        def fail_after_the_first(*answer):
            for number, frame in enumerate(to_frames(*answer)):
                if number and not failures:
                    failures.append(number)
                    raise MemoryError
                yield frame

        monkeypatch.setattr(framing, "to_frames", fail_after_the_first)
        np.testing.assert_array_equal(client.get("t", keys, timeout=LONG).data, data)
        assert failures


def test_a_server_stops_and_frees_its_port_without_a_new_thread(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    server = rc.Server([rc.Table("t", 9)], checkpoint_dir=tmp_path)
    with rc.connect(server.address, same_host=False) as client:
        client.insert("t", np.arange(3))
        service = server._service
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            patch.setattr(_thread, "start_new_thread", refuse)
            server.stop(checkpoint=True)
        eventually(lambda: not service.connections)
    successor = rc.Server([rc.Table("t", 9)], checkpoint_dir=tmp_path, port=server.port)
    with successor, rc.connect(successor.address) as client:
        assert client.info("t").size == 3
