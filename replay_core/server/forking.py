"""Keeps a server's sockets out of forked children.

A child's copies would keep the ports taken after the server has died, and its clients waiting for an answer.
gRPC does not tell which descriptors it has, so the child finds them by their addresses.
"""

import contextlib
import os
import socket
import stat

Place = tuple[str, int] | bytes  # an address and a port, or the name of an abstract Unix socket
_ANY_ADDRESS = ("0.0.0.0", "::")
_places: dict[int, list[Place]] = {}  # by the id of their listener


def withhold(listener: object, places: list[Place]) -> None:
    """Until `release`, a forked child gets no socket at these places, whether it listens or was accepted."""
    _places[id(listener)] = places


def release(listener: object) -> None:
    _places.pop(id(listener), None)


def place_of(bound: socket.socket) -> Place:
    name = bound.getsockname()
    if bound.family in (socket.AF_INET, socket.AF_INET6):
        return name[0].removeprefix("::ffff:"), name[1]
    return name  # type: ignore[no-any-return]


def _is_at(descriptor: int, places: set[Place]) -> bool:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    found = socket.socket(fileno=descriptor)
    try:
        if found.type != socket.SOCK_STREAM:
            return False
        place = place_of(found)
    finally:
        found.detach()
    if isinstance(place, tuple) and any((address, place[1]) in places for address in _ANY_ADDRESS):
        return True
    return place in places


def _let_go_in_child() -> None:
    places = {place for own in _places.values() for place in own}
    _places.clear()
    if not places:
        return
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with one, `socket.socket` would make the parent's sockets non-blocking too
    nothing = os.open(os.devnull, os.O_RDWR)
    try:
        for descriptor in map(int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd")):
            with contextlib.suppress(OSError):
                if _is_at(descriptor, places):
                    os.dup2(nothing, descriptor, inheritable=False)  # its owner may yet close that number
    finally:
        os.close(nothing)
        socket.setdefaulttimeout(default_timeout)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
