"""The two ways into a service: gRPC, and a socket for clients on the same host.

Each connection has a thread of its own, so blocked callers never starve the others.
"""

import contextlib
import functools
import secrets
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from replay_core.errors import ClosedError, InvalidInputError, log
from replay_core.limits import MAX_MESSAGE_BYTES
from replay_core.transport import framing
from replay_core.transport.access import Gate, Identity
from replay_core.transport.health import health_handler
from replay_core.transport.runtime import OPTIONS, claim_grpc, grpc
from replay_core.transport.same_host import Channel
from replay_core.transport.schema import SERVICE
from replay_core.transport.service import REFUSED_TOKEN, Connection, Service, refusal

MAX_CONNECTIONS = 4096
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
    def __init__(self, service: Service, address: str, identity: Identity | None) -> None:
        claim_grpc()
        self._service = weakref.ref(service)  # gRPC keeps its handlers in a cycle, which must not hold the tables
        self._authorize = functools.partial(_authorize, service.gate)
        methods = {"Exchange": grpc.stream_stream_rpc_method_handler(self._exchange)}
        self._server = grpc.server(
            _ThreadPerCall(),
            handlers=[
                grpc.method_handlers_generic_handler(SERVICE, methods),
                health_handler(self._authorize, service.stopping),
            ],
            options=[*OPTIONS, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        try:
            if identity is None:
                self.port: int = self._server.add_insecure_port(address)
            else:
                credentials = grpc.ssl_server_credentials([(identity.key, identity.cert)])
                self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise InvalidInputError(
                f"cannot listen on {address}: the port is in use, or the host is not this one"
            ) from None
        service.welcome["port"] = self.port
        self._server.start()

    def _exchange(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        self._authorize(context)
        if (service := self._service()) is None:
            return
        connection = Connection(service, authenticated=True)
        try:
            while True:
                yield from framing.to_frames(
                    *connection.answer(*framing.from_frames(frames.__next__, MAX_MESSAGE_BYTES))
                )
                connection.answering = False
        except (StopIteration, ClosedError, grpc.RpcError):
            pass
        except (InvalidInputError, MemoryError) as error:
            yield from framing.to_frames(*refusal(error))
        finally:
            connection.close()
            del connection, service  # gRPC keeps its errors, whose tracebacks lead to this frame

    def stop(self) -> None:
        self._server.stop(0).wait(5)


def _authorize(gate: Gate, context: Any) -> None:
    if not gate.accepts_header(dict(context.invocation_metadata()).get("authorization", ""), context.peer()):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSED_TOKEN)


class SocketListener:
    """An abstract Unix socket, which has no file and so leaves nothing behind. Linux only."""

    available = sys.platform == "linux"

    def __init__(self, service: Service) -> None:
        self._service, name = service, f"replay-core-{secrets.token_hex(16)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.bind("\0" + name)
        self._socket.listen(1024)
        self._peers: set[socket.socket] = set()
        self._stopped = threading.Event()
        service.welcome["socket"] = name
        threading.Thread(target=self._accept, name="replay-core listener", daemon=True).start()

    def _accept(self) -> None:
        while not self._stopped.is_set():
            try:
                peer = self._socket.accept()[0]
            except OSError as error:
                if not self._stopped.wait(0.5):
                    log.warning("cannot take a connection from this host: %s", error)
                continue
            if len(self._peers) >= MAX_CONNECTIONS:
                peer.close()
                continue
            self._peers.add(peer)
            try:
                threading.Thread(target=self._serve, args=(peer,), name="replay-core connection", daemon=True).start()
            except RuntimeError:  # out of threads; the client tries again
                self._peers.discard(peer)
                peer.close()
        self._socket.close()

    def _serve(self, peer: socket.socket) -> None:
        connection, channel = Connection(self._service, authenticated=False), Channel(peer)
        try:
            peer.settimeout(_HELLO_SECONDS)
            channel.accept_memory()
            channel.send(*connection.answer(*channel.receive(_MAX_HELLO_BYTES, _stay)), _stay)
            peer.settimeout(None)
            while connection.authenticated and not self._stopped.is_set():
                connection.answering = False
                channel.send(*connection.answer(*channel.receive(MAX_MESSAGE_BYTES, _stay)), _stay)
        except (InvalidInputError, MemoryError) as error:
            with contextlib.suppress(OSError):
                channel.send(*refusal(error), _stay)
        except (OSError, ClosedError):
            pass  # the client went away, or the server does
        finally:
            connection.close()
            self._peers.discard(peer)
            shut(peer)
            peer.close()
            channel.close_file()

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
