"""Opening a client's direct connections: the same-host socket, and direct TCP."""

import contextlib
import os
import socket
import ssl
import struct
import weakref
from typing import Any, NamedTuple

from replay_core.protocol import shared_memory
from replay_core.protocol.channel import Channel, LinkDown, Watch, link_error, tune
from replay_core.protocol.credentials import PathLike, client_context
from replay_core.waiting import TICK

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Route(NamedTuple):
    """Where one run of the server at an address takes direct connections."""

    address: str
    secret: bytes
    family: int
    place: Any
    peer: bytes = b""  # the process and the user that have answered at a Unix socket

    @property
    def is_tcp(self) -> bool:
        return self.family in (socket.AF_INET, socket.AF_INET6)


class _Socket(socket.socket):
    """A socket that closes without a warning when it is dropped, or at exit, since a client need not be closed."""

    __del__ = socket.SocketType.close


class _TlsSocket(ssl.SSLSocket):
    """A TLS socket that closes without a warning, as `_Socket` does."""

    __del__ = socket.SocketType.close


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def open_channel(route: Route, tls: bool | PathLike, watch: Watch) -> tuple[Channel, Route]:
    """A connection that is yet to be greeted, and its route with the `peer`. Raises `LinkDown` if there is none."""
    try:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(_Socket(route.family))
            _open.add(connection)
            tune(connection)
            channel = Channel(connection)
            if not route.is_tcp:
                route = _connect_on_same_host(channel, route)
            else:
                _connect_by_tcp(channel, route.place, watch)
                if tls is not False:
                    channel = Channel(undo.enter_context(_within_tls(connection, tls, host_of(route.address))))
            undo.pop_all()
    except OSError as error:
        if route.is_tcp:
            raise link_error(error) from None
        raise LinkDown(str(error)) from error
    return channel, route


def _connect_on_same_host(channel: Channel, route: Route) -> Route:
    connection = channel.socket
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # unlike settimeout, these cost no extra poll
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(TICK * 1e6)))
    connection.connect(route.place)
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if route.peer not in (b"", peer):  # once a server has gone, anyone may take its socket's name
        raise LinkDown("someone other than the server answers there")
    channel.inbox = shared_memory.offer(connection)
    return route._replace(peer=peer)


def _connect_by_tcp(channel: Channel, place: Any, watch: Watch) -> None:
    connection = channel.socket
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        connection.connect(place)
    while not channel.await_socket(True, watch):
        pass
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


def _within_tls(plain: socket.socket, tls: bool | PathLike, name: str) -> ssl.SSLSocket:
    """The socket, speaking TLS. Its first `send` shakes hands, and fails unless the certificate has that `name`."""
    context = client_context(tls)
    context.sslsocket_class = _TlsSocket
    try:
        connection = context.wrap_socket(plain, server_hostname=name, do_handshake_on_connect=False)
    except ValueError as error:  # a name that gRPC takes, and `ssl` does not
        raise LinkDown(str(error)) from None
    _open.add(connection)
    return connection


def _let_go_in_child() -> None:
    """Close a forked child's copies, or the server would hold a killed parent's blobs while the child lives."""
    for each in list(_open):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
