"""Listening on exactly the addresses that `host` names.

Left to itself, gRPC is content with any one of a name's addresses, so two servers can share a port, and it takes
0.0.0.0 to mean IPv6 as well.
"""

import contextlib
import errno
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from replay_core.errors import InvalidInputError
from replay_core.server.forking import Place, place_of

Bound = TypeVar("Bound")
_ATTEMPTS = 10  # at a port that is free on every address


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind_tcp(host: str, port: int, grpc_port: int) -> tuple[list[socket.socket], int]:
    """A socket for each of the host's addresses, and their port, which is not the one that gRPC is about to take."""

    def keep(sockets: list[socket.socket], port: int) -> tuple[list[socket.socket], int]:
        if port == grpc_port:
            raise OSError("tcp_port and metrics_port must differ from port")
        return sockets, port

    return _bind(host, port, keep)


def bind_grpc(new_server: Callable[[], Any], host: str, port: int, credentials: Any) -> tuple[Any, int, list[Place]]:
    """A gRPC server that is bound but not started, its port and its places. Without `credentials`, it has no TLS."""

    def hand_over(probes: list[socket.socket], port: int) -> tuple[Any, int, list[Place]]:
        """Give gRPC the port. Binding the probes first has named any obstacle, which gRPC would not do."""
        addresses = [socket.getnameinfo(each.getsockname(), socket.NI_NUMERICHOST)[0] for each in probes]
        places = list(map(place_of, probes))
        for each in probes:
            each.close()
        server = new_server()
        try:
            for address in addresses:
                _add_port(server, address, port, credentials)
        except RuntimeError:
            server.start()  # only a server that has run lets go of its ports
            server.stop(None)
            raise OSError("the port was taken meanwhile, or gRPC cannot use the certificate") from None
        return server, port, places

    return _bind(host, port, hand_over)


def _add_port(server: Any, address: str, port: int, credentials: Any) -> None:
    """Have gRPC bind exactly this address.

    For 0.0.0.0, gRPC first tries one socket for both families. It settles for IPv4 if IPv6's port is taken.
    """
    with contextlib.ExitStack() as withheld:
        if address == "0.0.0.0":
            with contextlib.suppress(OSError):  # then gRPC cannot have it either
                withheld.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
        if credentials is None:
            server.add_insecure_port(join(address, port))
        else:
            server.add_secure_port(join(address, port), credentials)


def _bind(host: str, port: int, take: Callable[[list[socket.socket], int], Bound]) -> Bound:
    """What `take` makes of sockets on all of the host's addresses, and of their one port."""
    try:
        addresses = _addresses_of(host)
        for _ in range(0 if port else _ATTEMPTS - 1):
            with contextlib.suppress(OSError):
                return _bind_once(addresses, port, take)
        return _bind_once(addresses, port, take)
    except (socket.gaierror, UnicodeError) as error:
        reason = f"the host's name does not resolve ({error})"
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else str(error)
    raise InvalidInputError(f"cannot listen on {join(host, port)}: {reason}")


def _addresses_of(host: str) -> list[str]:
    if host == "localhost":  # gRPC's clients try both, whatever the hosts file says
        return ["127.0.0.1", "::1"]
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(socket.getnameinfo(each[4], socket.NI_NUMERICHOST)[0] for each in found))


def _bind_once(addresses: list[str], port: int, take: Callable[[list[socket.socket], int], Bound]) -> Bound:
    sockets = []
    with contextlib.ExitStack() as undo:
        for address in addresses:
            try:
                sockets.append(undo.enter_context(_open(address, port)))
                port = sockets[0].getsockname()[1]
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # or else it is not this host's
                    raise
        if not sockets:
            raise OSError("the host is not this one")
        bound = take(sockets, port)
        undo.pop_all()
    return bound


def _open(address: str, port: int) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    if address == "::" and not has_ipv6:
        address = "0.0.0.0"
    family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, dualstack_ipv6=has_ipv6 and family == socket.AF_INET6)
