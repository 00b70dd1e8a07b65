"""A client's connections to one server: the way in over gRPC, and the move to a direct one."""

import contextlib
import hmac
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from replay_core.client.remote.grpc_link import GrpcLink, WrongService
from replay_core.client.remote.sockets import Route, host_of, open_channel
from replay_core.errors import ClosedError, InvalidInputError, ReplayError, log, warn
from replay_core.gate import call_back
from replay_core.limits import check_timeout
from replay_core.protocol import calls, codec, greeting
from replay_core.protocol.channel import Channel, LinkDown, Watch
from replay_core.protocol.credentials import PathLike, channel_credentials, find_token, read_pem
from replay_core.protocol.schema import Reply, Request
from replay_core.protocol.shared_memory import HAS_SAME_HOST
from replay_core.threads import NoThreadError, Task, start_thread

Address = str | Callable[[], str]
Link = Channel | GrpcLink  # one connection to a server. After any error it is of no further use.
_MAX_GREETING_BYTES = 2**10
_GOODBYE_SECONDS = 0.25
_SILENT_SECONDS = 5.0  # of a port for direct TCP, which a firewall may drop
_SILENT_SECONDS_IN_A_CALL = 0.5  # of one that has worked; gRPC is there to fall back on
_PAUSE_SECONDS = 60.0  # after that port or the Unix socket has failed, until it is tried again
_IDLE_SESSIONS = 64


def check_address(address: Any) -> str:
    match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address) if isinstance(address, str) else None
    if match is None or not 0 < int(match[1]) < 2**16:
        raise InvalidInputError(f"an address looks like 'host:port', got {address!r}")
    return match[0]


class Endpoint:
    """One server, as all sessions of a client see it. `connect` documents the options."""

    def __init__(
        self,
        address: Address,
        token: str | None = None,
        tls: bool | PathLike = False,
        transport: str = "auto",
        same_host: bool = True,
        connect_timeout: float | None = 60.0,
    ) -> None:
        check_timeout(connect_timeout, "connect_timeout")
        if transport not in ("auto", "tcp", "grpc"):
            raise InvalidInputError(f"transport must be 'auto', 'tcp' or 'grpc', got {transport!r}")
        if transport == "tcp" and not same_host:
            raise InvalidInputError("same_host=False keeps to gRPC; transport='tcp' alone keeps off the Unix socket")
        if not isinstance(tls, bool):
            read_pem("tls", tls)
        self.source = address
        self.address = "an address yet to be looked up" if callable(address) else check_address(address)
        self.token = find_token(token)
        self.tls = tls
        self.transport = transport if same_host else "grpc"
        self.connect_timeout = connect_timeout
        self.run_id = 0
        self.route: Route | None = None  # that of the last direct connection
        self.tcp_failures: dict[tuple[str, int], float] = {}  # when it last failed, under the address and the run id
        self._lock = threading.Lock()
        self._random_name = secrets.randbits(64)

    @property
    def client_name(self) -> int:
        """The name under which the server keeps this client's leases. Forked copies of a client each have their own."""
        return self._random_name ^ os.getpid()

    def resolve(self) -> str:
        if callable(self.source):
            try:
                self.address = check_address(call_back(self.source))
            except Exception as error:
                raise LinkDown(f"looking its address up failed: {error}") from None
        return self.address

    def note_welcome(self, welcome: Any) -> None:
        with self._lock:
            before = self.run_id
            self.run_id = welcome.run_id
        if before not in (0, welcome.run_id):
            lost = (
                "what followed its last checkpoint" if welcome.restored else "it had no checkpoint, so all that it held"
            )
            warn(f"the server at {self.address} has restarted: {lost} is gone")


class Session:
    """A series of requests, one at a time, that outlives its connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.name = secrets.randbits(63) | 1
        self.serial = 0
        # Set only while the link is greeted and idle. After any error, a reply may still be on its way.
        self.link: Link | None = None
        self.attempt: Task[Channel | None] | None = None  # at direct TCP, while the link is gRPC's
        self.reconnect_at = 0.0  # when to try the Unix socket again, if the link only stands in for it; or else 0
        self.lacks_thread = False  # which was why the last `connect` failed

    def connect(self, watch: Watch) -> Link:
        """Make a new link, and greet the server over it. Raises `LinkDown` if a later try may work."""
        self.close()
        self.reconnect_at = 0.0
        self.lacks_thread = False
        address = self.endpoint.resolve()
        self.link = self._reconnect_directly(address, watch)
        return self.link or self._enter_by_grpc(address, watch)

    def _reconnect_directly(self, address: str, watch: Watch) -> Channel | None:
        """A link by the route that an earlier connection has found, if the same run of the server is still there."""
        route = self.endpoint.route
        if route is None or route.address != address:
            return None
        try:
            return self._open(route, _impatient(watch, _SILENT_SECONDS_IN_A_CALL) if route.is_tcp else watch)
        except (LinkDown, ReplayError) as error:
            if route.is_tcp:  # a failure of any kind sends the next ones through gRPC
                self.endpoint.route = None
            if isinstance(error, ReplayError):
                raise
            return None

    def _enter_by_grpc(self, address: str, watch: Watch) -> Link:
        try:
            over_grpc = GrpcLink(address, channel_credentials(self.endpoint.tls), self)
        except NoThreadError:
            self.lacks_thread = True
            raise
        try:
            welcome = self._greet(over_grpc, b"", watch)
            link = self.link = self._move_on(address, welcome, watch) or over_grpc
        except WrongService as error:
            if self.endpoint.run_id:  # ours was there, so a proxy or another program may only be standing in for it
                raise
            raise InvalidInputError(str(error)) from None
        finally:
            if self.link is not over_grpc:
                over_grpc.close()
        self.endpoint.note_welcome(welcome)
        return link

    def _move_on(self, address: str, welcome: Any, watch: Watch) -> Channel | None:
        """The link that takes the place of gRPC's at once, if any."""
        endpoint = self.endpoint
        if endpoint.transport == "tcp":
            if not welcome.tcp_port:
                raise InvalidInputError(f"the server at {address} offers no transport='tcp': it has that turned off")
            return self._open_tcp(address, welcome, watch)
        # Another port means a proxy or a tunnel, which whoever chose the address wants used.
        if endpoint.transport == "grpc" or not address.endswith(f":{welcome.port}"):
            return None
        if HAS_SAME_HOST and welcome.socket:
            try:
                return self._open(Route(address, welcome.secret, socket.AF_UNIX, "\0" + welcome.socket), watch)
            except LinkDown as error:
                if not isinstance(error.__cause__, ConnectionRefusedError):  # which means that it is on another host
                    log.info("the Unix socket of the server at %s has failed for now: %s", address, error)
                    self.reconnect_at = time.monotonic() + _PAUSE_SECONDS
        failed_at = endpoint.tcp_failures.get((address, welcome.run_id), -math.inf)
        if welcome.tcp_port and time.monotonic() - failed_at > _PAUSE_SECONDS:
            self._attempt_tcp(address, welcome)
        return None

    def _attempt_tcp(self, address: str, welcome: Any) -> None:
        """Try direct TCP on a thread, so that no call waits. A channel that nobody takes closes as it is dropped."""

        def watch(since: float) -> None:
            if self.attempt is None or self.attempt.done is not done:
                raise ClosedError("the connection is no longer wanted")

        def attempt() -> Channel | None:
            try:
                return self._open_tcp(address, welcome, watch)
            except (LinkDown, ReplayError, MemoryError) as error:
                if not isinstance(error, ClosedError):
                    log.info("staying on gRPC with the server at %s: %s", address, error)
                return None

        self.attempt = Task(attempt)
        done = self.attempt.done
        try:
            start_thread("direct connection", self.attempt.run)
        except NoThreadError:
            self.attempt = None

    def upgraded(self, link: Link) -> Link:
        """The direct link in place of this one, once the attempt has made it."""
        attempt = self.attempt
        if attempt is None or not attempt.done.is_set():
            return link
        self.attempt = None
        direct = attempt.result()
        if direct is None:
            return link
        assert isinstance(link, GrpcLink)
        link.close(wait=False)
        return direct

    def _open_tcp(self, address: str, welcome: Any, watch: Watch) -> Channel:
        """A direct TCP connection to the first of the host's addresses that answers."""
        failure: Exception | None = None
        try:
            found = socket.getaddrinfo(host_of(address), welcome.tcp_port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            found = []
            failure = error
        for family, _, _, _, place in found:
            try:
                return self._open(Route(address, welcome.secret, family, place), _impatient(watch, _SILENT_SECONDS))
            except LinkDown as error:
                failure = error
        self.endpoint.tcp_failures = {(address, welcome.run_id): time.monotonic()}
        raise LinkDown(f"no direct connection to its port {welcome.tcp_port}: {failure}")

    def _open(self, route: Route, watch: Watch) -> Channel:
        """A direct connection that is greeted. Later ones take the same route, unless it only stands in."""
        channel, route = open_channel(route, self.endpoint.tls, watch)
        try:
            self._greet(channel, route.secret, watch)
        except BaseException:
            channel.close()
            raise
        if not self.reconnect_at:
            self.endpoint.route = route
        return channel

    def _greet(self, link: Link, secret: bytes, watch: Watch) -> Any:
        """Greet the server, and return its welcome. Over gRPC, `secret` is empty."""
        nonce = secrets.token_bytes(greeting.NONCE_BYTES)
        hello = {"protocol": greeting.PROTOCOL, "client": self.endpoint.client_name, "nonce": nonce}
        try:
            reply = ask(link, Request(session=self.name, hello=hello), watch)
        except InvalidInputError:
            if not secret:
                raise
            reply = Reply()  # the peer speaks another language, so it has proved nothing
        nonces = nonce + reply.challenge.nonce
        if secret and not hmac.compare_digest(reply.challenge.proof, greeting.server_proof(secret, nonces)):
            raise LinkDown("someone other than the server answers there")
        if reply.protocol != greeting.PROTOCOL:
            raise greeting.protocol_mismatch(reply.protocol or 1, greeting.PROTOCOL)  # protocol 1 lacks the field
        if reply.HasField("challenge"):
            token = self.endpoint.token if reply.challenge.wants_token else None
            reply = ask(link, Request(proof={"proof": greeting.client_proof(secret, token, nonces)}), watch)
        if reply.HasField("error"):
            raise greeting.error_of(reply)
        return reply.welcome

    def say_goodbye(self) -> None:
        """Let the server forget the whole client. One brief try: what it keeps otherwise is small and bounded."""
        assert self.link is not None
        watch = _impatient(lambda since: None, _GOODBYE_SECONDS)
        with contextlib.suppress(LinkDown, ReplayError, MemoryError):
            self.link.send(*codec.put_request(calls.goodbye, 0, None, ()), watch)
            self.link.receive(_MAX_GREETING_BYTES, True, watch)

    def close(self) -> None:
        link = self.link
        self.link = None
        self.attempt = None
        if link is not None:
            link.close()


class SessionPool:
    """A client's idle sessions with one server. Each concurrent call takes one, so one that waits holds up no other."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.idle: list[Session] = []
        self._endpoint = endpoint
        self._is_closed = False

    def take(self) -> Session:
        try:
            return self.idle.pop()
        except IndexError:
            return Session(self._endpoint)

    def give_back(self, session: Session) -> None:
        if len(self.idle) >= _IDLE_SESSIONS:
            session.close()
            return
        self.idle.append(session)
        if self._is_closed:  # asked only now, since another thread's `close` may have just passed
            self.close_idle()

    def is_connected(self) -> bool:
        return any(session.link is not None for session in self.idle.copy())

    def close(self) -> None:
        self._is_closed = True
        self.close_idle(with_goodbye=True)

    def close_idle(self, with_goodbye: bool = False) -> None:
        with contextlib.suppress(IndexError):
            while True:
                with contextlib.closing(self.idle.pop()) as session:
                    if with_goodbye and session.link is not None:
                        with_goodbye = False
                        session.say_goodbye()


def ask(link: Link, request: Any, watch: Watch) -> Any:
    """One exchange of a greeting."""
    link.send(request.SerializeToString(), (), watch)
    return greeting.parse(Reply, link.receive(_MAX_GREETING_BYTES, True, watch)[0])


def _impatient(watch: Watch, seconds: float) -> Watch:
    """A watch that also gives a connection up after so long a silence."""

    def watch_briefly(since: float) -> None:
        watch(since)
        if time.monotonic() - since > seconds:
            raise LinkDown("it does not answer")

    return watch_briefly
