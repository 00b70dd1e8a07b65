"""Requests that survive a lost connection: a lane reconnects, and sends the same request again."""

import contextlib
import random
import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.errors import InvalidInputError, ReplayError, log, warn
from replay_core.limits import check_timeout
from replay_core.transport import codec
from replay_core.transport.access import PathLike, channel_credentials, check_token, read_pem
from replay_core.transport.framing import Payload
from replay_core.transport.links import GrpcLink, LinkDown, SocketLink, Watch
from replay_core.transport.listeners import SocketListener
from replay_core.transport.schema import PROTOCOL, Reply, Request
from replay_core.waiting import SLICE, Patience

Address = str | Callable[[], str]


@dataclass(frozen=True, repr=False)
class Access:
    """How to reach a server; the options of `connect`."""

    token: str | None = None
    tls: bool | PathLike = False
    same_host: bool = True
    connect_timeout: float | None = 60.0

    def __post_init__(self) -> None:
        check_timeout(self.connect_timeout, "connect_timeout")
        check_token(self.token)
        if not isinstance(self.tls, bool):
            read_pem("tls", self.tls)

    def credentials(self) -> Any:
        return channel_credentials(self.tls)


def _check_address(address: Any) -> str:
    match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address) if isinstance(address, str) else None
    if match is None or not 0 < int(match[1]) < 2**16:
        raise InvalidInputError(f"an address looks like 'host:port', got {address!r}")
    return match[0]


class Endpoint:
    """One server, as all lanes of a client see it."""

    def __init__(self, address: Address, access: Access) -> None:
        if not callable(address):
            _check_address(address)
        self.source, self.access = address, access
        self.address = address if isinstance(address, str) else "an address yet to be looked up"
        self.epoch = 0
        self.shortcut: tuple[str, str, bytes] | None = None  # an address, its Unix socket, and who answered there
        self._lock = threading.Lock()

    def resolve(self) -> str:
        if callable(self.source):
            try:
                self.address = _check_address(self.source())
            except Exception as error:
                raise LinkDown(f"looking its address up failed: {error}") from None
        return self.address

    def note_welcome(self, welcome: Any) -> None:
        with self._lock:
            before, self.epoch = self.epoch, welcome.epoch
        if before not in (0, welcome.epoch):
            lost = (
                "what followed its last checkpoint" if welcome.restored else "it had no checkpoint, so all that it held"
            )
            warn(f"the server at {self.address} has restarted: {lost} is gone")


class Lane:
    """Carries one request at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._id, self._serial = endpoint, secrets.randbits(63) | 1, 0
        self._link: GrpcLink | SocketLink | None = None

    def call(
        self, request: Any, payload: Payload, patience: Patience, *, expect: float = 0.0, resume: bool = False
    ) -> tuple[Any, np.ndarray]:
        """The reply and its payload. The server is expected to be silent for `expect` seconds.

        With `resume`, the request takes the place of the last one, whose reply never came.
        """
        self._serial += not resume
        request.lane, request.serial = self._id, self._serial
        message, endpoint = request.SerializeToString(), self._endpoint
        limit, failed_at, pause = endpoint.access.connect_timeout, None, 0.005

        def watch(since: float) -> None:
            if time.monotonic() - since > expect + SLICE or patience.cancelled():
                reason = f"the server at {endpoint.address} does not answer"
                patience.check_server(reason, failed_at or since + min(expect, SLICE), limit, silent=True)

        while True:
            try:
                if self._link is None:
                    self._connect(watch)
                reply = self._exchange(message, payload, watch)
            except LinkDown as error:
                if failed_at is None:
                    failed_at = time.monotonic()
                    log.info("no connection to %s (%s); trying again", endpoint.address, error)
                if pause > 0.005:  # an idle connection may simply have gone stale, so one retry is always allowed
                    patience.check_server(
                        f"the server at {endpoint.address} is unreachable ({error})", failed_at, limit
                    )
                time.sleep(
                    max(min(pause * random.SystemRandom().uniform(0.5, 1), patience.deadline - time.monotonic()), 0)
                )
                pause = min(2 * pause, SLICE)
            else:
                patience.unreachable_since = None
                return reply

    def _exchange(self, message: bytes, payload: Payload, watch: Watch) -> tuple[Any, np.ndarray]:
        link, self._link = self._link, None  # after any error, Ctrl-C too, a reply may still be on its way
        if link is None:
            raise LinkDown("the connection was closed")
        try:
            raw, reply_payload = link.exchange(message, payload, watch)
            reply = Reply.FromString(raw)
        except BaseException as error:
            link.close()
            if isinstance(error, DecodeError):
                raise ReplayError(f"the server at {self._endpoint.address} sent a malformed reply") from None
            raise
        self._link = link
        if reply.HasField("error"):
            raise codec.get_error(reply.error)
        return reply, reply_payload

    def _connect(self, watch: Watch) -> None:
        endpoint = self._endpoint
        address, access, shortcut = endpoint.resolve(), endpoint.access, endpoint.shortcut
        if shortcut is not None and shortcut[0] == address and self._take_socket(*shortcut, watch):
            return
        self._link = over_grpc = GrpcLink(address, access.token, access.credentials())
        welcome = self._greet("", watch)
        # Another port means a proxy or a tunnel, which whoever chose the address wants used.
        if access.same_host and SocketListener.available and welcome.socket and address.endswith(f":{welcome.port}"):
            try:
                if not self._take_socket(address, welcome.socket, None, watch):
                    self._link = over_grpc
            finally:
                if self._link is not over_grpc:
                    over_grpc.close()
        endpoint.note_welcome(welcome)

    def _take_socket(self, address: str, name: str, peer: bytes | None, watch: Watch) -> bool:
        """Once a server has gone, anyone may take its socket's name, so a remembered one must have the same peer."""
        with contextlib.suppress(LinkDown):
            link = SocketLink(name)
            if peer in (None, link.peer):
                self._link = link
                self._greet(self._endpoint.access.token or "", watch)
                self._endpoint.shortcut = address, name, link.peer
                return True
            link.close()
        return False

    def _greet(self, token: str, watch: Watch) -> Any:
        hello = Request(lane=self._id, hello={"protocol": PROTOCOL, "token": token})
        try:
            return self._exchange(hello.SerializeToString(), (), watch)[0].welcome
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()
