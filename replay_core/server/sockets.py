"""The direct ways into a service, which its greeting names: a socket for clients on the same host, and TCP."""

import contextlib
import functools
import secrets
import socket
import ssl
import threading
from collections.abc import Callable, Sequence

from replay_core.protocol import shared_memory
from replay_core.protocol.channel import Channel, LinkDown, shut, tune
from replay_core.server import binding, forking
from replay_core.server.connection_threads import MAX_CONNECTIONS, keep_running, start_connection
from replay_core.server.service import Connection, ServerState
from replay_core.threads import start_thread


class SocketListener:
    """Accepts connections on some bound sockets, which it owns, and has `serve` answer each.

    Each connection has a thread of its own, so blocked callers never starve the others.
    """

    def __init__(
        self, sockets: Sequence[socket.socket], serve: Callable[[socket.socket], object], tls: ssl.SSLContext | None
    ) -> None:
        self._sockets = sockets
        self._serve = serve
        self._tls = tls
        self._peers: set[socket.socket] = set()
        self._stopped = threading.Event()
        try:
            forking.withhold(self, list(map(forking.place_of, sockets)))
            for each in sockets:
                each.settimeout(None)
                each.listen(1024)
                start_thread("listener", self._listen, each)
        except BaseException:
            self.stop()
            for each in sockets:
                each.close()
            raise

    def _listen(self, listening: socket.socket) -> None:
        with listening:
            keep_running(functools.partial(self._accept, listening), self._stopped)

    def _accept(self, listening: socket.socket) -> None:
        try:
            peer = listening.accept()[0]
        except OSError as error:
            if self._stopped.is_set() or isinstance(error, ConnectionError):
                return
            raise
        is_served = False
        try:
            if len(self._peers) < MAX_CONNECTIONS:
                peer.settimeout(None)
                tune(peer)
                if self._tls is not None:  # the first read shakes hands
                    peer = self._tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
                self._peers.add(peer)
                is_served = start_connection(functools.partial(self._serve_to_the_end, peer), self._stopped)
        except OSError:
            pass  # the client has gone already
        finally:
            if not is_served:
                self._hang_up(peer)

    def _serve_to_the_end(self, peer: socket.socket) -> None:
        try:
            self._serve(peer)
        except (OSError, LinkDown, MemoryError):
            pass  # the client went away or is none of ours, or the server goes, or the client must try again
        finally:
            self._hang_up(peer)

    def _hang_up(self, peer: socket.socket) -> None:
        self._peers.discard(peer)
        shut(peer)
        peer.close()

    def stop(self) -> None:
        self._stopped.set()
        for each in self._sockets:
            try:
                each.shutdown(socket.SHUT_RDWR)
            except OSError:  # on macOS and Windows, only a close ends an `accept`
                each.close()
        forking.release(self)


def bind_same_host() -> tuple[socket.socket, str]:
    """An abstract Unix socket, which has no file and so leaves nothing behind, and its name. Linux only."""
    name = f"replay-core-{secrets.token_hex(16)}"
    return socket.create_server("\0" + name, family=socket.AF_UNIX), name  # type: ignore[arg-type]


def serve_client(service: ServerState, peer: socket.socket) -> None:
    """Answer one direct connection. Only a client that was greeted over gRPC gets in, since it needs the secret."""
    is_same_host = peer.family not in (socket.AF_INET, socket.AF_INET6)
    name = "a client on this host" if is_same_host else binding.join(*peer.getpeername()[:2])
    with (
        contextlib.closing(Channel(peer)) as channel,
        contextlib.closing(Connection(service, functools.partial(shut, peer))) as connection,
    ):
        if is_same_host:
            channel.memory_file = shared_memory.accept(peer)
        for answer in connection.answers(channel.receive, name, service.secret, always_polls=is_same_host):
            channel.send(*answer)
            del answer  # an idle connection holds no batch
