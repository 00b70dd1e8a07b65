"""The wire format: its definition, its limits, and decoders fed with mangled messages."""

import contextlib
import random
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

import replay_core as rc
from replay_core import errors
from replay_core.engine.engine import Engine
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.protocol import calls, codec, forms, framing, schema
from replay_core.protocol.calls import Action, Need, SampleRequest, Update, VariableRequest, Write
from replay_core.protocol.channel import NO_PAYLOAD, SIZES, LinkDown
from replay_core.protocol.greeting import PROTOCOL
from replay_core.protocol.schema import Reply, Request
from replay_core.server.service import Connection
from replay_core.storage.items.packed import NO_INT32, PackedItems
from replay_core.threads import NoThreadError
from tests.ops import wire
from tests.ops.mangling import mangle_bytes
from tests.ops.tools import play

TABLES = [
    rc.Table("steps", 20, sampler=rc.Prioritized()),
    rc.Table("episodes", 5, flexible=True, max_bytes=20_000, remover=rc.MinHeap()),
    rc.Table.queue("text", 30),
]
ONE_KEY = np.zeros(1, np.int64)


def test_the_descriptor_is_built_from_the_proto_files(tmp_path):
    folder = Path(schema.__file__).parent
    sources = sorted(path.name for path in folder.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'built'}", *sources]
    subprocess.run(command, cwd=folder, check=True)
    built, stored = (
        descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes())
        for path in (tmp_path / "built", folder / "replay.desc")
    )
    assert built == stored, "run `make proto`"


@pytest.mark.parametrize("name", calls.KINDS)
def test_each_call_of_the_table_can_travel_and_be_served(name):
    kind = calls.KINDS[name]
    assert set(kind.parameters) <= codec.PARAMETERS.keys()
    assert kind.result in codec.RESULTS
    assert hasattr(Connection, kind.handler) or callable(kind.method_of(Engine(TABLES)))


@pytest.fixture(scope="module")
def traffic():
    """Real requests and replies, each a message and its payload."""
    items = {"steps": rc.Transitions(frame_stack={"pixels": 2}), "episodes": rc.Episodes()}
    with pytest.MonkeyPatch.context() as patch, rc.Server(TABLES) as server, rc.connect(server.address) as client:
        requests, replies = wire.record_traffic(patch)
        client.info()
        with client.env_writer(items, autoreset="disabled") as writer:
            for first in range(0, 24, 4):
                play(writer, 4, first, resume=first > 0)
                writer.flush()
        client.insert("text", np.array(list("abcdefgh"), object), priorities=np.arange(8))
        with client.loader("steps", 4, prefetch=True, num_batches=3) as loader:
            for batch in loader:
                loader.update_priorities(batch.info.key, np.arange(4))
        for name in client.info():
            client.can_sample(name)
            client.delete(name, client.get(name, client.keys(name)[:2]).info.key[:1])
            client.sample(name, 2)
        client.publish("weights", {"w": np.arange(6), "note": "text"})
        client._state.variables.forget()
        client.latest("weights")
        client.clear("text")
        with pytest.raises(TimeoutError):
            client.sample("text", 1, timeout=0.05)
    return requests, replies


@pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")
@pytest.mark.parametrize("seed", range(4))
def test_mangled_requests_are_refused_or_carried_out_safely(traffic, seed, caplog, monkeypatch):
    monkeypatch.setattr(codec, "_LONGEST_WAIT", 0.0)
    rng, refused = random.Random(seed), []
    for _ in range(60):
        engine = Engine(TABLES)
        refused += wire.replay_mangled(engine, traffic[0], 0.5, rng)
        for table in TABLES:
            engine.clear(table.name)
        assert engine.store.state.live == engine.store.state.nbytes == 0
    assert "a request failed" not in caplog.text
    assert 0.1 < np.mean(refused) < 0.9


def test_a_request_that_is_cut_anywhere_is_refused_and_the_connection_goes_on(traffic):
    connection = wire.connection_of(wire.service_of(Engine(TABLES)))
    for message, payload in {(each[0][1], len(each[1]) > 0): each for each in traffic[0]}.values():
        cuts = [(message[:size], payload) for size in range(len(message))]
        if len(payload):
            cuts += [(message, payload[:-1]), (message, NO_PAYLOAD)]
        for cut in cuts:
            assert Reply.FromString(connection.answer(*cut)[0]).error.kind == "InvalidInputError"
    assert [info.size for info in wire.ask(connection, calls.describe([]))] == [0, 0, 0]


ERRORS = [cls for cls in vars(errors).values() if isinstance(cls, type) and issubclass(cls, rc.ReplayError)]


@pytest.mark.parametrize(
    ("raised", "received"),
    [
        *[(cls, cls) for cls in ERRORS if cls is not rc.ClosedError],  # for that, a server hangs up
        (NoThreadError, rc.OutOfMemoryError),
        (MemoryError, rc.OutOfMemoryError),
        (ZeroDivisionError, rc.ReplayError),
    ],
)
def test_an_error_arrives_as_its_nearest_public_class(raised, received, monkeypatch):
    def fail(engine, table):
        raise raised("the reason")

    monkeypatch.setattr(Engine, "clear", fail)
    with pytest.raises(received, match="the reason") as caught:
        wire.ask(wire.connection_of(wire.service_of(Engine(TABLES))), calls.clear("text"))
    assert caught.type is received


def test_large_arrays_are_sent_without_a_copy():
    keys = np.arange(2**14)
    values = np.ones((len(keys), 3))
    update = Update("t", keys, action=Action.WRITE, fields=(calls.FieldValues("x", values),))
    message, payload = codec.put_request(calls.update, 1, None, [[update]])
    assert len(message) < 1000
    assert list(map(np.shares_memory, payload, [keys, values])) == [True, True]


def test_mangled_replies_are_refused_or_read_safely(traffic):
    rng, refused = random.Random(0), 0
    replies = [each for each in traffic[1] if each[0].result in ("drawn", "found", "tables", "variable")]
    for _ in range(4000):
        kind, message, payload = rng.choice(replies)
        try:
            wire.result_of(kind, *wire.mangle_message(message, payload, rng))
        except rc.ReplayError:
            refused += 1
    assert 1000 < refused < 3900


def test_frames_carry_any_size_and_mangled_ones_are_refused(monkeypatch):
    monkeypatch.setattr(framing, "PIECE_BYTES", 16)
    rng = random.Random(0)
    for _ in range(2000):
        message, payload = (
            forms.MARK + rng.randbytes(rng.randrange(40)),
            [rng.randbytes(rng.randrange(40)) for _ in range(2)],
        )
        frames = list(framing.to_frames(message, [np.frombuffer(part, np.uint8) for part in payload]))
        got = framing.from_frames(iter(frames), 1000)
        assert (got[0], got[1].tobytes()) == (message, b"".join(payload))
        at = rng.randrange(len(frames))
        frames[at] = mangle_bytes(frames[at] + bytes(5), rng)[:-5]
        with contextlib.suppress(rc.InvalidInputError, LinkDown):
            assert sum(map(len, framing.from_frames(iter(frames), 1000))) <= 1000


@pytest.mark.parametrize("same_host", [pytest.param(True, marks=pytest.mark.same_host), False])
def test_a_message_past_the_limit_is_refused_on_its_first_bytes(same_host):
    with rc.Server(TABLES) as server, rc.connect(server.address, same_host=same_host) as client:
        client.info()
        session = client._backend.sessions.take()
        link = session.link
        sizes = SIZES.pack(1, MAX_MESSAGE_BYTES)
        if same_host:
            link.socket.sendall(sizes)
        else:
            link._requests.put(iter([forms.MARK + sizes + b"x"]))
        reply = link.receive(2**20, False, bool)[0]
        link.close()
        assert f"may take {MAX_MESSAGE_BYTES} bytes" in Reply.FromString(reply).error.message
        assert client.info("text").size == 0


def write_of(layout):
    return calls.write(
        Write("text", PackedItems([types.SimpleNamespace(text=layout)], NO_INT32, 0, NO_INT32, NO_PAYLOAD))
    )


def cut_short(request):
    return request[0][:-2] + forms.MARK, request[1]


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ((Request(hello={"protocol": PROTOCOL}).SerializeToString(), NO_PAYLOAD), "after a greeting"),
        ((b"", NO_PAYLOAD), "names no call"),
        ((bytes([0, len(calls.KINDS)]), NO_PAYLOAD), "names no call"),
        (cut_short(wire.request_of(calls.clear("text"))), "do not add up"),
        (calls.update([Update("text", ONE_KEY, action=Action.RENEW, seconds=-1)]), "lease must be"),
        ((wire.request_of(calls.clear("text"))[0], np.zeros(1, np.uint8)), "do not add up"),
        (calls.update([Update("text", ONE_KEY, action=9)]), "not a valid Action"),
        (calls.latest(VariableRequest("w"), -1), "at least 0"),
        (calls.status([Need("t")] * 70_000), "up to 65536 tables"),
        (calls.draw([SampleRequest("steps", 2**25)]), "can never be served"),
        (calls.draw([SampleRequest("steps", 1, ahead=2**25)]), "reads ahead at most"),
        (calls.update([Update("", ONE_KEY, np.full(1, -1.0))]), "negative"),
        (write_of("[" * 100_000), "description is malformed"),
        (write_of(" " * 2**21), "longer than"),
    ],
)
def test_requests_past_a_limit_are_refused_with_the_reason(sent, message):
    connection = wire.connection_of(wire.service_of(Engine(TABLES)))
    error = Reply.FromString(connection.answer(*(sent if isinstance(sent, tuple) else wire.request_of(sent)))[0]).error
    assert error.kind == "InvalidInputError"
    assert message in error.message
