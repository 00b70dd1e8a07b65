"""What stays on a server when a client goes, and in a forked child when the server does."""

import os
import signal

import numpy as np
import psutil
import pytest

import replay_core as rc
from replay_core.engine.engine import Engine
from replay_core.protocol import calls
from replay_core.protocol.calls import NO_KEYS, SampleRequest, Update, Write
from replay_core.server import sessions
from tests.ops.tools import eventually, kill, play, python
from tests.ops.wire import ask, connection_of, service_of

TABLES = [rc.Table("t", 100), rc.Table("steps", 100), rc.Table.queue("q", 100)]


@pytest.mark.parametrize("way", ["auto", "tcp", "grpc", "sharded"])
def test_a_closed_client_leaves_nothing(way):
    with rc.Server(TABLES) as server:
        with rc.connect([server.address]) if way == "sharded" else rc.connect(server.address, transport=way) as client:
            with client.env_writer({"steps": rc.Transitions()}, autoreset="disabled") as writer:
                for step in range(3):
                    play(writer, 1, step, resume=step > 0)
                    client.sample("steps", 1)
            for table in "tq":
                client.insert(table, np.ones((20, 100)))
                client.sample(table, 10)
        service = server._service
        eventually(lambda: not service.connections)
        assert not any(value for name, value in vars(service.sessions).items() if name != "_lock")
        assert not service.engine.receipts
        assert not service.engine.handovers.open


def test_clients_that_vanish_leave_a_few_small_answers(monkeypatch):
    monkeypatch.setattr(sessions, "_KEEP_SESSIONS", 12)
    with rc.Server(TABLES) as server, rc.connect(server.address) as client:
        keys = client.insert("t", np.ones((2, 10**6), np.uint8))
        service = server._service
        delete = calls.delete("t", keys[:1])
        draw = calls.draw([SampleRequest("t", 1)])
        for name, request in enumerate([draw] * 10 + [delete] + [draw] * 10, 1):
            connection = connection_of(service, name, name)
            ask(connection, request, serial=1)
            connection.close()
        assert [each.name for each in service.sessions._gone] == list(range(10, 22))
        assert [each.name for each in service.sessions._gone if each.answer] == [11, *range(14, 22)]
        assert ask(connection_of(service, 11, 11), delete, serial=1) == 1  # from memory
        assert len(ask(connection_of(service, 12, 12), draw, serial=1)) == 1  # made again


UPDATES = [Update("t", NO_KEYS)]


@pytest.mark.parametrize("call", [calls.update(UPDATES), calls.status([], UPDATES)], ids=["update", "status"])
def test_a_late_request_is_still_known_for_overtaken_after_a_goodbye(call):
    service = service_of(Engine(TABLES))
    cut, current = (connection_of(service, 1, 1) for _ in range(2))
    ask(current, calls.clear("t"), serial=2)
    ask(current, calls.goodbye())
    current.close()
    with pytest.raises(rc.InvalidInputError, match="overtaken"):
        ask(cut, call, serial=1)
    cut.close()
    assert not service.sessions._all


def test_a_write_whose_receipt_has_no_name_goes_in_once():
    """A sharded client gives such a receipt to a write that it owes and has never sent."""
    with rc.Server(TABLES) as server, rc.connect(server.address) as client:
        keys = client.insert("t", np.ones(1))
        connection = connection_of(server._service)
        write = Write("t", ask(connection, calls.fetch_packed("t", keys)).data, receipt=(0, 0))
        assert ask(connection, calls.write(write), serial=1) == ask(connection, calls.write(write), serial=1)
        assert client.info("t").size == 2


def test_a_writes_updates_are_applied_once():
    with rc.Server(TABLES) as server, rc.connect(server.address) as client:
        keys = client.insert("t", np.ones(1))
        connection = connection_of(server._service, 1, 1)
        for serial, priority, expected in ((1, 5, 5), (2, 7, 7), (1, 5, 7)):
            update = Update("t", keys, np.full(1, priority, np.float64))
            ask(connection, calls.write(Write("", None, updates=[update])), serial)
            assert client.get("t", keys).info.priority == expected


FORKING_SERVER = """
import os, socket, sys, replay_core as rc
socket.setdefaulttimeout(60)
server = rc.Server([rc.Table("t", 9)], metrics_port=0, host="localhost")
own = socket.create_server(("127.0.0.1", 0))
print(server.port, server.tcp_port, server.metrics_port, own.getsockname()[1], flush=True)
sys.stdin.readline()
if not os.fork():
    print(os.getpid(), flush=True)
sys.stdin.readline()
"""


@pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")
def test_a_forked_child_holds_none_of_the_servers_sockets():
    with python(FORKING_SERVER) as process:
        port, tcp_port, metrics_port, own_port = map(int, process.stdout.readline().split())
        clients = [rc.connect(f"127.0.0.1:{port}", transport=way) for way in ("auto", "tcp", "grpc")]
        for client in clients:
            client.info()
        print(file=process.stdin, flush=True)
        child = int(process.stdout.readline())
        try:
            held = psutil.Process(child).net_connections("all")
            assert [each.laddr.port for each in held if each.laddr] == [own_port]
            assert [client.info("t").size for client in clients] == [0, 0, 0]
            kill(process)
            with rc.Server(TABLES, port=port, tcp_port=tcp_port, metrics_port=metrics_port):
                assert [client.info("t", timeout=30).max_size for client in clients] == [100, 100, 100]
        finally:
            os.kill(child, signal.SIGKILL)
            for client in clients:
                client.close()
