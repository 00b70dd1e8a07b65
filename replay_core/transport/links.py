"""One connection from a client to a server, over gRPC or over the same-host socket.

`exchange` raises `LinkDown` if the connection fails. While the server is silent it calls `watch(since)` a few times
a second, and whatever that raises ends the exchange. After any error a link is of no further use.
"""

import contextlib
import functools
import itertools
import os
import queue
import re
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_core.errors import AuthenticationError, InvalidInputError
from replay_core.limits import MAX_BATCH_BYTES
from replay_core.transport import framing
from replay_core.transport.listeners import shut
from replay_core.transport.runtime import OPTIONS, claim_grpc, grpc, spare_at_exit
from replay_core.transport.same_host import Channel
from replay_core.transport.schema import SERVICE
from replay_core.transport.service import REFUSED_TOKEN

Watch = Callable[[float], None]
_TICK = 0.1
_MAX_REPLY_BYTES = 2 * MAX_BATCH_BYTES


class LinkDown(Exception):
    """The connection failed; a new one may work."""


class SocketLink:
    def __init__(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._closer = weakref.finalize(self, self._socket.close)
        self._closer.atexit = False  # writers still flush at exit
        try:
            self._socket.settimeout(None)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # unlike settimeout, these cost no extra poll
                self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_TICK * 1e6)))
            self._channel = Channel(self._socket)
            self._socket.connect("\0" + name)
            self.peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)  # its process and user
        except (OSError, ValueError) as error:
            self._closer()
            raise LinkDown(str(error)) from None
        self._channel.offer_memory()
        _sockets.add(self._socket)

    def exchange(self, message: bytes, payload: framing.Payload, watch: Watch) -> tuple[bytes, np.ndarray]:
        since: list[float] = []

        def idle(progressed: bool) -> None:
            if progressed or not since:
                since[:] = [time.monotonic() - (0 if progressed else _TICK)]
            watch(since[0])

        try:
            self._channel.send(message, payload, idle)
            return self._channel.receive(_MAX_REPLY_BYTES, idle)
        except (ConnectionResetError, BrokenPipeError, ConnectionAbortedError) as error:
            raise LinkDown(str(error)) from None

    def close(self) -> None:
        shut(self._socket)
        self._channel.close_file()
        self._closer()


class GrpcLink:
    def __init__(self, address: str, token: str | None, credentials: Any) -> None:
        claim_grpc()
        # A channel of its own: a shared one would make this attempt wait out another's back-off.
        options = [*OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        options += [("grpc.service_config_disable_resolution", 1), ("grpc.enable_retries", 0)]
        if credentials:
            channel = grpc.secure_channel(address, credentials, options)
        else:
            channel = grpc.insecure_channel(address, options)
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        metadata = [("authorization", f"Bearer {token}")] if token else []
        frames = itertools.chain.from_iterable(iter(self._outbox.get, None))
        self._stream = _uninterrupted(lambda: channel.stream_stream(f"/{SERVICE}/Exchange")(frames, metadata=metadata))
        spare_at_exit(channel, self._stream)
        self._watch: Watch | None = None
        self._since = 0.0
        self._verdict: tuple[Watch, Exception] | None = None
        self.close = weakref.finalize(self, _hang_up, self._stream, self._outbox, channel, os.getpid())
        self.close.atexit = False
        _watch_over(self)

    def exchange(self, message: bytes, payload: framing.Payload, watch: Watch) -> tuple[bytes, np.ndarray]:
        self._since, self._watch = time.monotonic(), watch
        try:
            self._outbox.put(map(self._note_progress, framing.to_frames(message, payload)))
            reply = framing.from_frames(lambda: self._note_progress(next(self._stream)), _MAX_REPLY_BYTES)
        except StopIteration:
            raise LinkDown("the server closed the connection") from None
        except grpc.RpcError as error:
            # A verdict on an earlier exchange, whose reply came just in time, is none on this one.
            raise self._verdict[1] if self._verdict and self._verdict[0] is watch else _translate(error) from None
        finally:
            self._watch = None
        if len(reply[1]) > framing.PIECE_BYTES:
            _keep_freed_pages()
        return reply

    def _note_progress(self, frame: bytes) -> bytes:
        self._since = time.monotonic()
        return frame

    def check(self) -> None:
        """gRPC can't time out one read of a stream, so another thread watches and cancels."""
        watch = self._watch
        if watch is not None and time.monotonic() - self._since >= _TICK:
            try:
                watch(self._since)
            except Exception as error:
                if self._watch is watch:
                    self._verdict = watch, error
                    self._stream.cancel()


@functools.cache
def _keep_freed_pages() -> None:
    """glibc keeps free memory up to twice the largest block under 32 MiB that was ever freed, so free such a block.

    Otherwise gRPC's buffers go back to the system after each large reply, and faulting them in takes a fifth of it.
    """
    np.empty(2**25 - 2**16, np.uint8)


def _translate(error: Any) -> Exception:
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return AuthenticationError(REFUSED_TOKEN)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return InvalidInputError("the address belongs to a gRPC server that is not replay-core")
    if re.search("CERTIFICATE_VERIFY_FAILED|not in peer certificate|Hostname Verification", error.details() or ""):
        return AuthenticationError(f"the server's certificate is not trusted for this address: {error.details()}")
    return LinkDown(error.details())


def _hang_up(stream: Any, outbox: Any, channel: Any, pid: int) -> None:
    if pid == os.getpid():
        with contextlib.suppress(queue.Empty):  # Ctrl-C may have left one of the stream's locks held
            _uninterrupted(lambda: (stream.cancel(), outbox.put(None), channel.close()), 0.5)


def _uninterrupted(work: Callable[[], Any], timeout: float | None = None) -> Any:
    """Work where Ctrl-C cannot land: a gRPC call half made, or a channel half closed, hangs its destructor for ever."""
    if threading.current_thread() is not threading.main_thread() or not threading.main_thread().is_alive():
        return work()
    outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((work(), None))
        except Exception as error:
            outcome.put((None, error))

    threading.Thread(target=run, name="replay-core gRPC", daemon=True).start()
    result, error = outcome.get(timeout=timeout)
    if error is not None:
        raise error
    return result


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _let_go_in_child() -> None:
    """Or the server would hold a killed parent's rows for as long as its forked children live."""
    for each in list(_sockets):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


_watched: list["weakref.ref[GrpcLink]"] = []
_watched_lock = threading.Lock()


def _watch_over(link: GrpcLink) -> None:
    with _watched_lock:
        if not _watched:
            threading.Thread(target=_watch_links, name="replay-core watchdog", daemon=True).start()
        _watched.append(weakref.ref(link))


def _watch_links() -> None:
    while True:
        time.sleep(_TICK)
        with _watched_lock:
            _watched[:] = references = [reference for reference in _watched if reference() is not None]
            if not references:
                return
        for reference in references:
            if link := reference():
                link.check()
            del link
