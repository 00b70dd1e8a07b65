"""The greeting on each transport: what crosses the wire, who gets in, and ends of different protocols."""

import concurrent.futures
import contextlib
import socket

import grpc
import pytest

import replay_core as rc
from replay_core.client.remote import sessions
from replay_core.client.remote.grpc_link import GrpcLink
from replay_core.client.remote.sockets import Route, open_channel
from replay_core.protocol import calls, codec, framing
from replay_core.protocol.channel import LinkDown
from replay_core.protocol.greeting import PROTOCOL, client_proof
from replay_core.protocol.schema import SERVICE, Reply, Request
from tests.ops.tools import eventually

TABLE = rc.Table("t", 10)
TOKEN = "s3cret-t0ken"
HELLO = {"hello": {"protocol": PROTOCOL, "nonce": bytes(32)}}
DESCRIBE = calls.describe([])


@pytest.fixture(params=[pytest.param("auto", marks=pytest.mark.same_host), "tcp", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def server():
    with rc.Server([TABLE], token=TOKEN) as server:
        yield server


def open_link(server, transport):
    if transport == "grpc":
        return contextlib.closing(GrpcLink(server.address, None, server))
    if transport == "tcp":
        route = Route(server.address, b"", socket.AF_INET, ("127.0.0.1", server.tcp_port))
    else:
        route = Route(server.address, b"", socket.AF_UNIX, "\0" + server._service.welcome["socket"])
    return contextlib.closing(open_channel(route, False, bool)[0])


def ask(link, call=None, **request):
    if call is None:
        return sessions.ask(link, Request(**request), bool)
    link.send(*codec.put_request(call.kind, 1, None, call.arguments), bool)
    return Reply.FromString(link.receive(2**20, False, bool)[0])


def assert_hung_up(link):
    with pytest.raises(LinkDown):
        ask(link, DESCRIBE)


def test_a_recorded_greeting_holds_no_token_and_opens_nothing(server, transport, monkeypatch):
    recorded = []
    exchange = sessions.ask

    def record(link, request, watch):
        recorded.extend([request, exchange(link, request, watch)])
        return recorded[-1]

    with rc.connect(server.address, token=TOKEN, transport=transport) as client, monkeypatch.context() as patch:
        patch.setattr(sessions, "ask", record)
        client.info()
    assert len(recorded) == (4 if transport == "grpc" else 8)
    assert not any(TOKEN.encode() in each.SerializeToString() for each in recorded)
    hello, _, proof, _ = recorded[-4:]
    with open_link(server, transport) as link:
        exchange(link, hello, bool)
        assert exchange(link, proof, bool).error.kind == "AuthenticationError"
        assert_hung_up(link)


@pytest.mark.parametrize(("has_secret", "token"), [(True, None), (False, TOKEN), (True, TOKEN)])
def test_a_direct_connection_needs_both_the_secret_and_the_token(server, has_secret, token):
    with open_link(server, "tcp") as link:
        nonces = bytes(32) + ask(link, **HELLO).challenge.nonce
        proof = client_proof(server._service.secret if has_secret else b"", token, nonces)
        assert ask(link, proof={"proof": proof}).HasField("welcome") == (has_secret and token == TOKEN)


@pytest.mark.parametrize(
    "requests", [[{"call": DESCRIBE}], [{"proof": {}}], [HELLO, {"call": DESCRIBE}], [HELLO, HELLO]]
)
def test_no_step_of_it_can_be_left_out(server, transport, requests):
    with open_link(server, transport) as link:
        replies = [ask(link, **request) for request in requests]
        assert "must begin with a greeting" in replies[-1].error.message
        assert not any(reply.HasField("welcome") for reply in replies)
        assert_hung_up(link)


def test_a_peer_that_is_not_greeted_gets_little_memory_and_little_time(server, transport, monkeypatch):
    with open_link(server, transport) as link:
        assert "may take 16384 bytes" in ask(link, hello={"nonce": bytes(20_000)}).error.message
    monkeypatch.setattr("replay_core.server.service.GREETING_SECONDS", 0.2)
    with open_link(server, transport) as link, pytest.raises(LinkDown):
        ask(link, **HELLO)
        link.receive(2**20, False, bool)
    eventually(lambda: not server._service.connections)


def test_a_client_with_a_token_gets_into_a_server_without_one(transport):
    with rc.Server([TABLE]) as server, rc.connect(server.address, token=TOKEN, transport=transport) as client:
        assert client.info("t").size == 0


@pytest.mark.parametrize("theirs", [PROTOCOL - 1, PROTOCOL + 1])
def test_a_server_refuses_another_protocol_before_it_asks_for_the_token(server, theirs):
    with open_link(server, "grpc") as link:
        error = ask(link, hello={"protocol": theirs}).error
        assert f"the server speaks protocol {PROTOCOL} and the client protocol {theirs}: install" in error.message
        assert_hung_up(link)


def refuse_the_hello(frames, context):
    next(frames)
    yield from framing.to_frames(Reply(error={"kind": "InvalidInputError"}).SerializeToString(), ())


def ask_for_a_bearer_token(frames, context):
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "")


@pytest.mark.parametrize("as_protocol_1", [refuse_the_hello, ask_for_a_bearer_token])
def test_a_client_refuses_another_protocol_at_once(server, as_protocol_1):
    methods = {"Exchange": grpc.stream_stream_rpc_method_handler(as_protocol_1)}
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        other = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        address = f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}"
        other.start()
        try:
            for where in (address, [server.address, address]):
                with (
                    rc.connect(where, token=TOKEN) as client,
                    pytest.raises(rc.InvalidInputError, match="protocol 1"),
                ):
                    client.info()
        finally:
            other.stop(None).wait()
