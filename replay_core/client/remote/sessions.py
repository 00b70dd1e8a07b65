"""Requests that survive a lost connection: a session reconnects, and sends the same request again."""

import contextlib
import random
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from replay_core.client.remote.links import GrpcLink, LinkDown, SocketLink, Watch
from replay_core.errors import InvalidInputError, ReplayError, log, warn
from replay_core.limits import check_timeout
from replay_core.protocol import codec
from replay_core.protocol.credentials import PathLike, channel_credentials, check_token, read_pem
from replay_core.protocol.framing import Payload
from replay_core.protocol.same_host import HAS_SAME_HOST
from replay_core.protocol.schema import FEATURES, PROTOCOL, Reply, Request
from replay_core.sync import Mutex, raise_if_interrupted
from replay_core.threads import NoThreadError
from replay_core.waiting import SLICE, Deadline

Address = str | Callable[[], str]
Link = GrpcLink | SocketLink
_FIRST_PAUSE = 0.005  # seconds between tries to connect; it doubles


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
    """One server, as all sessions of a client see it."""

    def __init__(self, address: Address, access: Access) -> None:
        if not callable(address):
            _check_address(address)
        self.source = address
        self.access = access
        self.address = address if isinstance(address, str) else "an address yet to be looked up"
        self.run_id = 0
        self.shortcut: tuple[str, str, bytes] | None = None  # an address, its Unix socket, and who answered there
        self._lock = Mutex()

    def resolve(self) -> str:
        if callable(self.source):
            try:
                self.address = _check_address(self.source())
            except Exception as error:
                raise LinkDown(f"looking its address up failed: {error}") from None
        return self.address

    def note_welcome(self, welcome: Any) -> None:
        before = self._lock.run(self._swap_run_id, welcome.epoch)
        if before not in (0, welcome.epoch):
            lost = (
                "what followed its last checkpoint" if welcome.restored else "it had no checkpoint, so all that it held"
            )
            warn(f"the server at {self.address} has restarted: {lost} is gone")

    def _swap_run_id(self, run_id: int) -> int:
        before = self.run_id
        self.run_id = run_id
        return before


class Session:
    """Carries one request at a time."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._id = secrets.randbits(63) | 1
        self._serial = 0
        # Set only while the link is greeted and idle. After any error, Ctrl-C too, a reply may still be on its way.
        self._link: Link | None = None
        self._features: Sequence[str] = ()
        self._may_have_arrived = False  # the request under way

    @property
    def is_connected(self) -> bool:
        return self._link is not None

    def call(
        self,
        request: Any,
        payload: Payload,
        deadline: Deadline,
        *,
        expect: float = 0.0,
        needs: str = "",
        receipt: tuple[int, int] | None = None,
    ) -> tuple[Any, np.ndarray]:
        """The reply and its payload.

        The server is expected to be silent for `expect` seconds. It must have the feature that the request `needs`.
        A write's `receipt` takes the place of this session's name and serial.
        """
        self._serial += 1
        self._may_have_arrived = False
        request.lane, request.serial = receipt or (self._id, self._serial)
        message = request.SerializeToString()
        endpoint = self._endpoint
        limit = endpoint.access.connect_timeout
        failed_at = None
        pause = _FIRST_PAUSE

        def watch(since: float) -> None:
            raise_if_interrupted()
            if time.monotonic() - since > expect + SLICE or deadline.cancelled():
                reason = f"the server at {endpoint.address} does not answer"
                deadline.check_server(reason, failed_at or since + min(expect, SLICE), limit, silent=True)

        while True:
            try:
                reply, reply_payload = self._try(message, payload, watch, needs)
            except (LinkDown, NoThreadError) as error:
                if isinstance(error, NoThreadError) and not self._may_have_arrived:
                    raise  # callers take this to mean that nothing was done
                if failed_at is None:  # an idle connection may simply have gone stale, so one retry is always allowed
                    failed_at = time.monotonic()
                    log.info("no connection to %s (%s); trying again", endpoint.address, error)
                else:
                    reason = f"the server at {endpoint.address} is unreachable ({error})"
                    deadline.check_server(reason, failed_at, limit)
                jittered = pause * random.SystemRandom().uniform(0.5, 1)
                time.sleep(max(min(jittered, deadline.end - time.monotonic()), 0))
                pause = min(2 * pause, SLICE)
            else:
                deadline.unreachable_since = None
                if reply.HasField("error"):
                    raise codec.get_error(reply.error)
                return reply, reply_payload

    def _try(self, message: bytes, payload: Payload, watch: Watch, needs: str) -> tuple[Any, np.ndarray]:
        link = self._link or self._connect(watch)
        if needs and needs not in self._features:
            self.close()  # the next server at this address may have it
            raise InvalidInputError(
                f"the server at {self._endpoint.address} is too old for {FEATURES[needs]}: upgrade its replay-core"
            )
        self._link = None
        self._may_have_arrived = True
        answer = self._exchange(link, message, payload, watch)
        self._link = link
        return answer

    def _exchange(self, link: Link, message: bytes, payload: Payload, watch: Watch) -> tuple[Any, np.ndarray]:
        try:
            raw, reply_payload = link.exchange(message, payload, watch)
            return Reply.FromString(raw), reply_payload
        except BaseException as error:
            link.close()
            if isinstance(error, DecodeError):
                raise ReplayError(f"the server at {self._endpoint.address} sent a malformed reply") from None
            raise

    def _connect(self, watch: Watch) -> Link:
        endpoint = self._endpoint
        access = endpoint.access
        address = endpoint.resolve()
        shortcut = endpoint.shortcut
        link: Link | None = None
        if shortcut is not None and shortcut[0] == address:
            link = self._open_socket(*shortcut, watch)
        if link is not None:
            self._link = link
            return link
        over_grpc = GrpcLink(address, access.token, access.credentials())
        welcome = self._greet(over_grpc, "", watch)
        # Another port means a proxy or a tunnel, which whoever chose the address wants used.
        if access.same_host and HAS_SAME_HOST and welcome.socket and address.endswith(f":{welcome.port}"):
            try:
                link = self._open_socket(address, welcome.socket, None, watch)
            except BaseException:
                over_grpc.close()
                raise
        if link is None:
            link = over_grpc
        else:
            over_grpc.close()
        self._link = link
        endpoint.note_welcome(welcome)
        return link

    def _open_socket(self, address: str, name: str, peer: bytes | None, watch: Watch) -> SocketLink | None:
        """Once a server has gone, anyone may take its socket's name, so a remembered one must have the same peer."""
        with contextlib.suppress(LinkDown):
            link = SocketLink(name)
            if peer in (None, link.peer):
                self._greet(link, self._endpoint.access.token or "", watch)
                self._endpoint.shortcut = address, name, link.peer
                return link
            link.close()
        return None

    def _greet(self, link: Link, token: str, watch: Watch) -> Any:
        hello = Request(lane=self._id, hello={"protocol": PROTOCOL, "token": token})
        reply, _ = self._exchange(link, hello.SerializeToString(), (), watch)
        if reply.HasField("error"):
            link.close()
            raise codec.get_error(reply.error)
        self._features = tuple(reply.welcome.features)
        return reply.welcome

    def close(self) -> None:
        link = self._link
        self._link = None
        if link is not None:
            link.close()
