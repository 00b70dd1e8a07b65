"""The direct TCP connection: who moves to it, who stays on gRPC, and what a stranger at its port gets."""

import contextlib
import errno
import logging
import os
import pickle
import select
import socket
import ssl
import types

import numpy as np
import pytest

import replay_core as rc
from replay_core.client.remote import sessions, sockets
from replay_core.client.remote.grpc_link import GrpcLink
from replay_core.engine.engine import Engine
from replay_core.protocol import channel
from replay_core.protocol.channel import Channel, LinkDown
from replay_core.server.service import Connection
from tests.core.support import LONG, eventually, in_thread
from tests.ops.test_access import make_identity
from tests.ops.tools import MAPPED, Proxy, play, proxy_of
from tests.ops.wire import service_of

TABLE = rc.Table("t", 1000)
TOKEN = "s3cret-t0ken"


@pytest.fixture(autouse=True)
def on_another_host(monkeypatch):
    monkeypatch.setattr(sessions, "HAS_SAME_HOST", False)
    for name in ("_SILENT_SECONDS", "_SILENT_SECONDS_IN_A_CALL"):
        monkeypatch.setattr(sessions, name, 10 * LONG)


def session_of(client):
    """That of its last call."""
    client.info(timeout=LONG)
    return client._backend.sessions.idle[-1]


def settled_link(client):
    eventually(lambda: session_of(client).attempt is None)
    return type(session_of(client).link)


@contextlib.contextmanager
def stranger_beside(server):
    """A mapping of the gRPC port alone. Yields its address, and the socket of someone else at the other port."""
    with (
        Proxy(server.port, listen=(MAPPED, server.port)) as way_in,
        socket.create_server((MAPPED, server.tcp_port)) as stranger,
    ):
        stranger.settimeout(LONG)
        yield way_in.address, stranger


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_moves_to_it_and_lets_grpc_go(tmp_path, has_tls):
    identity = make_identity(tmp_path) if has_tls else {}
    data = np.random.default_rng(0).integers(256, size=(9, 2**20), dtype=np.uint8)
    with (
        rc.Server([TABLE], token=TOKEN, **identity) as server,
        rc.connect(server.address, token=TOKEN, tls=identity.get("tls_cert", False)) as client,
    ):
        assert settled_link(client) is Channel
        assert isinstance(session_of(client).link.socket, ssl.SSLSocket) == has_tls
        eventually(lambda: len(server._service.connections) == 1)
        np.testing.assert_array_equal(client.get("t", client.insert("t", data)).data, data)


def test_a_writer_that_moves_between_two_writes_sends_its_frames_again():
    items = {"t": rc.Transitions(frame_stack={"pixels": 3})}
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client, rc.local([TABLE]) as model:
        for each in (client, model):
            with each.env_writer(items, autoreset="disabled") as writer:
                play(writer, 3)
                writer.flush()
                if each is client:
                    session = writer._log.worker.inserter._session
                    eventually(lambda session=session: session.attempt is None or session.attempt.done.is_set())
                play(writer, 3, 3, resume=True)
        eventually(lambda: isinstance(session.link, Channel))
        ours, theirs = (each.get("t", each.keys("t")).data["next_obs"]["pixels"] for each in (client, model))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("of_server", "of_client"),
    [({"tcp": False}, {}), ({"same_host": False}, {}), ({}, {"same_host": False}), ({}, {"transport": "grpc"})],
)
def test_either_side_can_keep_to_grpc(of_server, of_client):
    with rc.Server([TABLE], **of_server) as server, rc.connect(server.address, **of_client) as client:
        assert (server.tcp_port is None) == bool(of_server)
        with pickle.loads(pickle.dumps(client)) as twin:
            assert settled_link(client) is settled_link(twin) is GrpcLink


def test_a_tunnel_is_not_gone_around_unless_tcp_is_forced():
    with rc.Server([TABLE]) as server, Proxy(server.port) as tunnel:
        for transport, link in (("auto", GrpcLink), ("tcp", Channel)):
            with rc.connect(tunnel.address, transport=transport) as client:
                assert settled_link(client) is link


def test_no_call_waits_for_a_port_that_is_silent_and_a_close_ends_the_attempt():
    with rc.Server([TABLE]) as server, stranger_beside(server) as (address, stranger), rc.connect(address) as client:
        client.insert("t", np.arange(3), timeout=LONG)
        attempt = session_of(client).attempt
        with stranger.accept()[0]:
            assert client.info("t", timeout=LONG).size == 3
            assert not attempt.done.is_set()
            client.close()
            eventually(lambda: attempt.done.is_set())


def answer_as_a_web_server(peer, hello):
    peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def answer_as_another_replay_server(peer, hello):
    other = service_of(Engine([TABLE]), TOKEN)
    Channel(peer).send(*next(Connection(other, bool).answers(lambda *_: hello, "a test", other.secret)))


@pytest.mark.parametrize("answer", [answer_as_a_web_server, answer_as_another_replay_server])
def test_a_stranger_gets_only_a_hello_and_the_client_stays_on_grpc(answer, caplog):
    caplog.set_level(logging.INFO)
    with (
        rc.Server([TABLE], token=TOKEN) as server,
        stranger_beside(server) as (address, stranger),
        rc.connect(address, token=TOKEN) as client,
    ):
        client.insert("t", np.arange(3))
        with stranger.accept()[0] as peer:
            answer(peer, Channel(peer).receive(100))
            assert peer.recv(4096) == b""
        assert settled_link(client) is GrpcLink
        assert "someone other than the server" in caplog.text
        session_of(client).close()
        assert session_of(client).attempt is None
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):  # it is left alone
            stranger.accept()


def test_the_port_must_show_the_servers_certificate(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    identity = make_identity(tmp_path, MAPPED)
    other = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    other.load_cert_chain(*make_identity(tmp_path / "other", MAPPED).values())
    with (
        rc.Server([TABLE], **identity) as server,
        stranger_beside(server) as (address, stranger),
        rc.connect(address, tls=identity["tls_cert"]) as client,
    ):
        client.info()
        with pytest.raises(OSError), stranger.accept()[0] as peer:
            other.wrap_socket(peer, server_side=True).close()
        assert settled_link(client) is GrpcLink
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


def test_a_route_that_falls_silent_is_given_up_for_grpc(monkeypatch):
    with rc.Server([TABLE]) as server, proxy_of(server, "tcp") as proxy, rc.connect(proxy.address) as client:
        assert settled_link(client) is Channel
        for name in ("_SILENT_SECONDS", "_SILENT_SECONDS_IN_A_CALL"):
            monkeypatch.setattr(sessions, name, 0.1)
        session_of(client).close()
        proxy.swallow_requests = True
        client.insert("t", np.arange(3), timeout=LONG)
        assert settled_link(client) is GrpcLink
        assert client.info("t").size == 3


def test_it_needs_nothing_that_only_linux_has(monkeypatch):
    """As on Windows, which also has no `poll` and no `sendmsg`."""
    monkeypatch.setattr(channel, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(channel, "select", types.SimpleNamespace(select=select.select))
    monkeypatch.setattr(channel, "_WAIT_FOR_ALL", 0)
    monkeypatch.setattr(socket.socket, "sendmsg", None)
    for name in ("MSG_NOSIGNAL", "TCP_KEEPIDLE", "TCP_USER_TIMEOUT"):
        monkeypatch.delattr(socket, name)
    data = np.arange(2**21)[None]
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        if max(map(int, os.listdir("/proc/self/fd"))) > 900:
            pytest.skip("here, unlike on Windows, select takes only low descriptors")
        assert settled_link(client) is Channel
        np.testing.assert_array_equal(client.get("t", client.insert("t", data)).data, data)


def test_a_client_moves_again_after_a_restart_on_another_port():
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        assert settled_link(client) is Channel
        server.stop()
        with rc.Server([TABLE], port=server.port), pytest.warns(rc.ReplayWarning, match="restarted"):
            assert settled_link(client) is Channel


@pytest.mark.same_host
@pytest.mark.parametrize(("code", "tries_again"), [(errno.EMFILE, True), (errno.ECONNREFUSED, False)])
def test_a_client_returns_to_the_unix_socket_unless_the_server_is_on_another_host(monkeypatch, code, tries_again):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(sessions, "HAS_SAME_HOST", True)
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        with monkeypatch.context() as patch:
            patch.setattr(sockets, "_connect_on_same_host", fail)
            assert settled_link(client) is Channel
        session = session_of(client)
        assert session.link.socket.family == socket.AF_INET
        with contextlib.closing(sessions.Session(session.endpoint)) as another:
            assert (another.connect(bool).socket.family == socket.AF_UNIX) == tries_again
        if session.reconnect_at:
            session.reconnect_at -= sessions._PAUSE_SECONDS
        assert (session_of(client).link.socket.family == socket.AF_UNIX) == tries_again
        assert not session.reconnect_at


@pytest.mark.same_host
def test_a_client_is_on_the_unix_socket_again_after_a_restart(monkeypatch):
    monkeypatch.setattr(sessions, "HAS_SAME_HOST", True)
    with rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        client.info()
        server.stop()
        with rc.Server([TABLE], port=server.port), pytest.warns(rc.ReplayWarning, match="restarted"):
            assert session_of(client).link.socket.family == socket.AF_UNIX


def test_forced_tcp_says_why_it_cannot_be_had():
    with (
        rc.Server([TABLE], tcp=False) as server,
        pytest.raises(rc.InvalidInputError, match="offers no transport='tcp'"),
    ):
        rc.connect(server.address, transport="tcp").info()
    with rc.Server([TABLE]) as server, Proxy(server.port, listen=(MAPPED, server.port)) as way_in:
        session = sessions.Session(sessions.Endpoint(way_in.address, transport="tcp"))
        with pytest.raises(LinkDown, match=f"no direct connection to its port {server.tcp_port}.*refused"):
            session.connect(bool)


def test_settings_that_contradict_each_other_are_refused():
    for start, message in [
        (lambda: rc.connect("127.0.0.1:1", transport="udp"), "transport must be"),
        (lambda: rc.connect("127.0.0.1:1", transport="tcp", same_host=False), "keeps to gRPC"),
        (lambda: rc.Server([TABLE], tcp=False, tcp_port=1234), "turns off"),
        (lambda: rc.Server([TABLE], same_host=False, tcp_port=1234), "turns off"),
        (lambda: rc.Server([TABLE], tcp_port=2**16), "tcp_port must be"),
    ]:
        with pytest.raises(rc.InvalidInputError, match=message):
            start()


def test_both_ends_watch_for_a_peer_that_vanishes():
    with rc.Server([TABLE]) as server, rc.connect(server.address, transport="tcp") as client:
        ends = [session_of(client).link.socket]
        eventually(lambda: len(server._service.connections) == 1)
        ends += [connection.hang_up.args[0] for connection in server._service.connections]
        assert [end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for end in ends] == [1, 1]
        assert [end.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) for end in ends] == [10, 10]


def test_a_stop_frees_the_port_while_a_client_waits():
    with rc.Server([TABLE]) as server, rc.connect(server.address, transport="tcp") as client:
        waiting = in_thread(client.sample, "t", 1)
        eventually(lambda: server._service.engine.describe()[0].waiting)
        with pytest.warns(rc.ReplayWarning, match="restarted"):
            server.stop()
            with rc.Server([TABLE], port=server.port, tcp_port=server.tcp_port):
                client.insert("t", np.arange(1))
                assert waiting.result(LONG).data.tolist() == [0]
