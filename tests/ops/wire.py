"""Talking to a server's `Connection` with no transport between, and seeded damage to what is said."""

import contextlib
import dataclasses
import json
import struct
import types

import numpy as np

import replay_core as rc
from replay_core.checkpoint.checkpointer import Checkpointer
from replay_core.protocol import codec, forms, greeting
from replay_core.protocol.channel import NO_PAYLOAD
from replay_core.protocol.schema import Reply, Request
from replay_core.server.auth import TokenChecker
from replay_core.server.service import Connection, ServerState
from replay_core.storage.items.layout import Layout
from tests.ops.mangling import mangle_bytes, mangle_json


def service_of(engine, token=None):
    return ServerState(Checkpointer(engine), TokenChecker(token))


def connection_of(service, client=1, session=1):
    """One that is greeted."""
    hello = Request(session=session, hello={"protocol": greeting.PROTOCOL, "client": client}).SerializeToString()
    connection = Connection(service, bool)
    next(connection.answers(lambda *_: (hello, NO_PAYLOAD), "a test", b""))
    return connection


def joined(message, parts):
    """As it arrives."""
    return message, np.concatenate([NO_PAYLOAD, *parts])


def request_of(call, serial=0):
    return joined(*codec.put_request(call.kind, serial, None, call.arguments))


def result_of(kind, message, payload):
    if not message.startswith(forms.MARK):
        raise greeting.error_of(greeting.parse(Reply, message))
    return forms.decode(codec.RESULTS[kind.result], message, payload)


def ask(connection, call, serial=0):
    return result_of(call.kind, *joined(*connection.answer(*request_of(call, serial))))


def mangle_value(value, rng):
    """The value, with one of its innermost parts changed."""
    if isinstance(value, Layout):
        return types.SimpleNamespace(text=json.dumps(mangle_json(json.loads(value.text), rng)))
    if isinstance(value, np.ndarray):
        raw = value.tobytes()
        changes = [raw[1:], raw[:-4], raw * 2, *[mangle_bytes(raw + b"01234", rng)[:-5]] * 4]
        return np.frombuffer(rng.choice(changes), np.uint8)
    if isinstance(value, str):
        return rng.choice(["", "steps", "episodes", "text", value[:-1], "[" * 5000])
    if isinstance(value, (int, float)):
        return rng.choice([0, -1, value + 1, value - 1, 2**16, 2**32 - 1, 2**63, np.nan])
    if dataclasses.is_dataclass(value):
        name = rng.choice(dataclasses.fields(value)).name
        return dataclasses.replace(value, **{name: mangle_value(getattr(value, name), rng)})
    if not isinstance(value, (tuple, list)) or not value:
        return value
    parts = list(value)
    nested = [at for at, part in enumerate(parts) if not isinstance(part, (int, float, str, type(None)))]
    at = rng.choice([*range(len(parts)), *nested * 2])
    parts[at] = mangle_value(parts[at], rng)
    return value._make(parts) if hasattr(value, "_make") else parts


def mangle_message(message, payload, rng):
    if rng.random() < 0.5 and len(payload) > 4:
        return message, np.frombuffer(mangle_bytes(payload, rng), np.uint8)
    return mangle_bytes(message, rng), payload


def replay_mangled(engine, requests, share, rng):
    """Send recorded requests on one connection, with a `share` of them mangled. Returns which were refused."""
    refused = []
    with contextlib.closing(connection_of(service_of(engine))) as connection:
        for serial, (message, payload) in enumerate(requests, 1):
            kind, (_, report, *arguments) = codec.get_request(message, payload, 0)
            sent = joined(*codec.put_request(kind, serial, report, arguments))
            is_mangled = rng.random() < share
            if is_mangled and rng.random() < 0.4:
                sent = mangle_message(*sent, rng)
            elif is_mangled:
                with contextlib.suppress(struct.error, ValueError, TypeError, OverflowError):  # it cannot be sent
                    sent = joined(*codec.put_request(kind, serial, report, mangle_value(arguments, rng)))
            reply = joined(*connection.answer(*sent))
            refused.append(not reply[0].startswith(forms.MARK))
            with contextlib.suppress(rc.ReplayError):  # also for text that is no UTF-8
                result_of(kind, *reply)
    return refused


def record_traffic(patch):
    """The lists of the requests that servers in this process get from now on, and of their calls and replies."""
    requests = []
    replies = []
    answer = Connection.answer

    def record(self, message, payload):
        requests.append((message, payload.copy()))
        reply = answer(self, message, payload)
        replies.append((codec.get_request(message, payload, 0)[0], *joined(*reply)))
        return reply

    patch.setattr(Connection, "answer", record)
    return requests, replies
