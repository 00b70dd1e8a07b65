"""The two ways into a service: gRPC, and a socket for clients on the same host.

Each connection has a thread of its own, so blocked callers never starve the others.
"""

import contextlib
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.transport import framing
from replay_core.transport.runtime import OPTIONS, claim_grpc, grpc
from replay_core.transport.schema import SERVICE
from replay_core.transport.service import Connection, Service, refusal

MAX_CONNECTIONS = 4096
SOCKET_BUFFER_BYTES = 2**22
_MAX_HELLO_BYTES = 2**14
_HELLO_SECONDS = 10.0


class _ThreadPerCall(futures.Executor):
    """Daemon threads: a pool's would keep the interpreter from exiting while a client is connected."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="replay-core connection", daemon=True).start()
        return future


class GrpcListener:
    def __init__(self, service: Service, host: str, port: int, credentials: Any) -> None:
        claim_grpc()
        self._service = service
        handlers = {"Exchange": grpc.stream_stream_rpc_method_handler(self._exchange)}
        self._server = grpc.server(
            _ThreadPerCall(),
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=[*OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 5_000)],
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        address = f"{host}:{port}"
        try:
            add = self._server.add_secure_port if credentials else self._server.add_insecure_port
            self.port: int = add(address, credentials) if credentials else add(address)
        except RuntimeError:
            raise InvalidInputError(
                f"cannot listen on {address}: the port is in use, or the host is not this one"
            ) from None

    def start(self) -> None:
        self._server.start()

    def _exchange(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        header = dict(context.invocation_metadata()).get("authorization", "")
        if not self._service.accepts(header.removeprefix("Bearer ")):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the server refused the token")
        connection = Connection(self._service, authenticated=True)
        try:
            while True:
                request = framing.from_frames(frames.__next__, MAX_MESSAGE_BYTES)
                answer = connection.answer(*request)
                if self._service.engine.closed:
                    return  # the client retries, and learns from the next server what became of its request
                yield from framing.to_frames(*answer)
                del request, answer
        except (StopIteration, grpc.RpcError):
            return
        except InvalidInputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            connection.close()

    def stop(self) -> None:
        self._server.stop(0).wait(5)


class SocketListener:
    """An abstract Unix socket, which has no file and so leaves nothing behind. Linux only."""

    available = sys.platform == "linux"

    def __init__(self, service: Service) -> None:
        self._service, self.name = service, f"replay-core-{secrets.token_hex(16)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.bind("\0" + self.name)
        self._socket.listen(1024)
        self._peers: set[socket.socket] = set()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._accept, name="replay-core listener", daemon=True).start()

    def _accept(self) -> None:
        while not self._stopped.is_set():
            try:
                peer = self._socket.accept()[0]
            except OSError:  # stopped, or out of descriptors
                self._stopped.wait(0.1)
                continue
            if len(self._peers) >= MAX_CONNECTIONS:
                peer.close()
                continue
            self._peers.add(peer)
            threading.Thread(target=self._serve, args=(peer,), name="replay-core connection", daemon=True).start()
        self._socket.close()

    def _serve(self, peer: socket.socket) -> None:
        connection = Connection(self._service, authenticated=False)
        try:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            peer.settimeout(_HELLO_SECONDS)
            framing.send_on(peer, *connection.answer(*framing.receive_on(peer, _MAX_HELLO_BYTES, _stay)), _stay)
            peer.settimeout(None)
            while connection.authenticated:
                answer = connection.answer(*framing.receive_on(peer, MAX_MESSAGE_BYTES, _stay))
                if self._service.engine.closed:
                    break
                framing.send_on(peer, *answer, _stay)
                del answer
        except InvalidInputError as error:
            with contextlib.suppress(OSError):
                framing.send_on(peer, *refusal(error), _stay)
        except OSError:
            pass  # the client went away
        finally:
            connection.close()
            self._peers.discard(peer)
            shut(peer)
            peer.close()

    def stop(self) -> None:
        self._stopped.set()
        for each in [self._socket, *self._peers]:
            shut(each)


def shut(connection: socket.socket) -> None:
    """End a connection even if a forked child has a copy of it, and wake whoever reads from it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _stay(progressed: bool) -> None:
    """A server waits for a client for as long as it stays connected."""
