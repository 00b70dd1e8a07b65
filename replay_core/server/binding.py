"""Listening on exactly the addresses that `host` names.

Left to itself, gRPC is content with any one of a name's addresses, so two servers can share a port, and it takes
0.0.0.0 to mean IPv6 as well.
"""

import contextlib
import errno
import functools
import ipaddress
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from replay_core.errors import InvalidInputError

Bound = TypeVar("Bound")
_ATTEMPTS = 10  # at a port that is free on every address


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(new_server: Callable[[], Any], host: str, port: int, credentials: Any) -> tuple[Any, int]:
    """A gRPC server that is bound but not started, and its port. Without `credentials`, it speaks no TLS."""
    return _on_all_addresses(functools.partial(_bind_grpc, new_server, credentials), host, port)


def bind_tcp(host: str, port: int, grpc_port: int) -> list[socket.socket]:
    """A socket for each of the host's addresses, all on one port, which is not the one that gRPC is about to take."""
    return _on_all_addresses(functools.partial(_bind_sockets, grpc_port), host, port)


def _on_all_addresses(bind: Callable[[list[str], int], Bound], host: str, port: int) -> Bound:
    try:
        addresses = own_addresses(host)
        if port == 0:
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(OSError):
                    return bind(addresses, 0)
        return bind(addresses, port)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot listen on {join(host, port)}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    if isinstance(error, (socket.gaierror, UnicodeError)):
        return f"the host's name does not resolve ({error})"
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return "the port is in use"
    return str(error)


def own_addresses(host: str) -> list[str]:
    if host == "localhost":  # gRPC's clients try both, whatever the hosts file says
        named = ["127.0.0.1", "::1"]
    else:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        named = list(dict.fromkeys(socket.getnameinfo(each[4], socket.NI_NUMERICHOST)[0] for each in found))
    own = [address for address in named if _is_own(address)]
    if not own:
        raise OSError("the host is not this one")
    return own


def _is_own(address: str) -> bool:
    try:
        _probe(address, 0)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            return False
        raise
    return True


def _probe(address: str, port: int) -> int:
    """Raise the reason, which gRPC would not give, if the port cannot be had. For 0, return one that can."""
    with _open(address, port) as probe:
        return int(probe.getsockname()[1])


def _open(address: str, port: int) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    if address == "::" and not has_ipv6:
        address = "0.0.0.0"
    family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, dualstack_ipv6=has_ipv6 and family == socket.AF_INET6)


def _bind_sockets(grpc_port: int, addresses: list[str], port: int) -> list[socket.socket]:
    sockets = []
    with contextlib.ExitStack() as undo:
        for address in addresses:
            sockets.append(undo.enter_context(_open(address, port)))
            port = sockets[0].getsockname()[1]
        if port == grpc_port:
            raise OSError("tcp_port must differ from port")
        undo.pop_all()
    return sockets


def _bind_grpc(new_server: Callable[[], Any], credentials: Any, addresses: list[str], port: int) -> tuple[Any, int]:
    for address in addresses:
        port = _probe(address, port)
    server = new_server()
    try:
        for address in addresses:
            with _ipv6_withheld(address, port):
                if credentials is None:
                    server.add_insecure_port(join(address, port))
                else:
                    server.add_secure_port(join(address, port), credentials)
    except RuntimeError:
        server.start()  # only a server that has run lets go of its ports
        server.stop(None)
        raise OSError("the port was taken meanwhile, or gRPC cannot use the certificate") from None
    return server, port


@contextlib.contextmanager
def _ipv6_withheld(address: str, port: int) -> Iterator[None]:
    """For 0.0.0.0, gRPC first tries one socket for both families. It settles for IPv4 if IPv6's port is taken."""
    with contextlib.ExitStack() as stack:
        if ipaddress.ip_address(address) == ipaddress.IPv4Address(0):
            with contextlib.suppress(OSError):  # then gRPC cannot have it either
                stack.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
        yield
