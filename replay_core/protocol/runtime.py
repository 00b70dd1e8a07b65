"""gRPC itself, set up so that forking and exiting are safe."""

import atexit
import ctypes
import os
import threading
import weakref
from concurrent import futures
from typing import Any

import grpc

from replay_core.errors import ClosedError
from replay_core.gate import gated

__all__ = ["OPTIONS", "claim_grpc", "grpc", "spare_at_exit"]

OPTIONS = [
    ("grpc.max_receive_message_length", 2**23),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_owner: int | None = None
_spared: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_exiting = threading.Event()
_starting = threading.Lock()


@gated
def claim_grpc() -> None:
    """Call before making a channel or a server. Raises in a forked child, where gRPC would hang."""
    if _owner not in (None, os.getpid()):
        raise ClosedError(
            "this process was forked after its parent had used gRPC, which does not survive a fork. Start it with "
            "the 'spawn' method, as in multiprocessing.get_context('spawn'); a remote client can be passed to it"
        )
    with _starting:
        if _owner is None:
            _start_grpc()


def _start_grpc() -> None:
    """Start gRPC with its fork support off.

    With it on, some children of a process with open streams crash without ever using gRPC.
    gRPC reads the setting once, when the process first uses it. So a program that has used gRPC, or has set the
    variable, keeps what it has; and the variable is gone again before a child process could inherit it.
    """
    global _owner
    _owner = os.getpid()
    if _FORK_SUPPORT not in os.environ:
        os.environ[_FORK_SUPPORT] = "0"
        try:
            grpc.server(futures.Executor())  # it has no port, and never runs
        finally:
            del os.environ[_FORK_SUPPORT]


def spare_at_exit(*objects: Any) -> None:
    """Keep the interpreter from destroying these channels and streams as it ends.

    It stops gRPC's daemon threads wherever they are, and a destructor would wait for ever for a lock that one held.
    """
    _spared.update({id(each): each for each in objects})
    if _exiting.is_set():  # writers connect from exit hooks too
        _leak_spared()


@atexit.register
def _leak_spared() -> None:
    _exiting.set()
    for reference in _spared.valuerefs():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))
