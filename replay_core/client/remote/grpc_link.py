"""A client's connection over gRPC, which every server has."""

import _thread
import contextlib
import functools
import itertools
import os
import queue
import re
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_core.errors import AuthenticationError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.protocol import framing
from replay_core.protocol.channel import LinkDown, Payload, Watch
from replay_core.protocol.greeting import PROTOCOL, protocol_mismatch
from replay_core.protocol.runtime import OPTIONS, claim_grpc, grpc, spare_at_exit
from replay_core.protocol.schema import SERVICE
from replay_core.threads import start_thread
from replay_core.waiting import TICK

_HANG_UP_SECONDS = 0.5
MAX_REPLY_BYTES = 2 * MAX_BATCH_BYTES


class WrongService(LinkDown):
    """Another kind of gRPC server has answered."""


class GrpcLink:
    """One call of the `Exchange` RPC, which is used as a `Channel` is.

    gRPC can't time out one read, so a thread of its own makes the call. That keeps the link alive, so it hangs up when
    its `owner` is dropped.
    """

    def __init__(self, address: str, credentials: Any, owner: object) -> None:
        claim_grpc()
        self._requests: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[bytes, np.ndarray] | Exception] = queue.SimpleQueue()
        self._moved_at = 0.0
        self._ended = threading.Event()
        self._call: Any = None
        self._is_hung_up = False
        self._process = os.getpid()
        start_thread("gRPC connection", self._run, address, credentials)
        self._finalizer = weakref.finalize(owner, self._end_call)
        self._finalizer.atexit = False  # writers still flush at exit

    def send(self, message: bytes, payload: Payload, watch: Watch) -> None:
        self._moved_at = time.monotonic()
        self._requests.put(map(self._note_progress, framing.to_frames(message, payload)))

    def receive(self, limit: int, may_poll: bool, watch: Watch) -> tuple[bytes, np.ndarray]:
        """The next reply. The thread has read it already, so its limit is always `MAX_REPLY_BYTES`."""
        while True:
            try:
                reply = self._replies.get(timeout=TICK)
            except queue.Empty:
                watch(self._moved_at)
                continue
            if isinstance(reply, Exception):
                raise reply
            if len(reply[1]) > framing.PIECE_BYTES:
                _keep_freed_pages()
            return reply

    def close(self, wait: bool = True) -> None:
        self._finalizer.detach()
        self._end_call()
        if wait and self._process == os.getpid():
            self._ended.wait(_HANG_UP_SECONDS)

    def _end_call(self) -> None:
        """Hang up. It returns at once, and so may be called by the garbage collector."""
        if self._process != os.getpid():
            return
        self._is_hung_up = True
        self._requests.put(None)  # a server that is alive ends the call for this alone
        if (call := self._call) is not None:
            with contextlib.suppress(RuntimeError, MemoryError):
                _thread.start_new_thread(call.cancel, ())

    def _note_progress(self, frame: bytes) -> bytes:
        self._moved_at = time.monotonic()
        return frame

    def _run(self, address: str, credentials: Any) -> None:
        try:
            with _open_channel(address, credentials) as channel:
                try:
                    self._read_replies(channel)
                finally:
                    self._requests.put(None)
        except Exception as error:
            self._replies.put(_translate(error))
        finally:
            self._call = None
            self._ended.set()

    def _read_replies(self, channel: Any) -> None:
        frames = itertools.chain.from_iterable(iter(self._requests.get, None))
        call = self._call = channel.stream_stream(f"/{SERVICE}/Exchange")(frames)
        spare_at_exit(channel, call)
        while not self._is_hung_up and self._replies.qsize() < 2:  # a server that answers unasked must not fill memory
            self._replies.put(framing.from_frames(map(self._note_progress, call), MAX_REPLY_BYTES))
        raise LinkDown("the connection was closed")


def _open_channel(address: str, credentials: Any) -> Any:
    options = [
        *OPTIONS,
        ("grpc.use_local_subchannel_pool", 1),  # a shared one would make this attempt wait out another's back-off
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.enable_retries", 0),
    ]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


@functools.cache
def _keep_freed_pages() -> None:
    """Have glibc keep freed memory, which it does up to twice the largest block under 32 MiB that was ever freed.

    Otherwise gRPC's buffers go back to the system after each large reply, and faulting them in takes a fifth of it.
    """
    np.empty(2**25 - 2**16, np.uint8)


def _translate(error: Any) -> Exception:
    if isinstance(error, RuntimeError):  # gRPC could not start a thread
        return LinkDown(str(error))
    if not isinstance(error, grpc.RpcError):
        return error  # type: ignore[no-any-return]
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:  # protocol 1 wants its token before it reads a greeting
        return protocol_mismatch(1, PROTOCOL)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return WrongService("the address belongs to a gRPC server that is not replay-core")
    if re.search("CERTIFICATE_VERIFY_FAILED|not in peer certificate|Hostname Verification", error.details() or ""):
        return AuthenticationError(f"the server's certificate is not trusted for this address: {error.details()}")
    return LinkDown(error.details())
