"""A service on one server, and the calls that are on their way to it."""

import contextlib
import functools
import itertools
import math
import random
import time
from collections.abc import Callable
from typing import Any

from replay_core.client.backend import Backend
from replay_core.client.handover import HandoverLog
from replay_core.client.remote.grpc_link import MAX_REPLY_BYTES
from replay_core.client.remote.inserter import RemoteInserter
from replay_core.client.remote.sessions import Endpoint, Link, SessionPool
from replay_core.client.remote.sockets import host_of
from replay_core.errors import InvalidInputError, ReplayError, UnavailableError, log
from replay_core.gate import handle_signals
from replay_core.protocol import calls, codec, forms, greeting
from replay_core.protocol.calls import ServiceCall
from replay_core.protocol.channel import LinkDown
from replay_core.protocol.credentials import is_loopback
from replay_core.protocol.schema import Reply
from replay_core.threads import NoThreadError
from replay_core.waiting import ANSWER_GRACE, SLICE, Deadline

_FIRST_PAUSE = 0.005  # seconds between tries to connect; it doubles


class Remote(Backend):
    """A service on one server."""

    takes_riders = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connect_timeout = endpoint.connect_timeout
        if not is_loopback(host_of(endpoint.address)):
            self.read_ahead_bytes = 2**18  # a network makes the transfer worth hiding sooner
        self.handovers = HandoverLog()
        self.sessions = SessionPool(endpoint)

    def run(self, call: ServiceCall[Any], deadline: Deadline) -> Any:
        return PendingCall(self, call, deadline).run()

    def send_report(self, deadline: Deadline | None = None) -> None:
        """Tell the server how hand-overs have ended.

        The caller is on its way out, perhaps for Ctrl-C. So it is one try, or none if `deadline` met an absent server.
        """
        if (deadline is None or deadline.unreachable_since is None) and self.handovers.due() is not None:
            self.run(calls.status([]), Deadline("the report of a hand-over", 0.0))

    def inserter(self, store: Any = None) -> RemoteInserter:
        return RemoteInserter(self.run, self.sessions, store)

    def close(self) -> None:
        if self.sessions.is_connected():
            with contextlib.suppress(ReplayError):
                self.send_report()
        self.sessions.close()


class PendingCall:
    """A call on its way to a server, with the news of hand-overs. If the connection is lost, it is sent again.

    Either `run` it, or `try_send` and later `try_receive`, and `run` it only if one of those fails. Call `end` on one
    that is left between the two.
    """

    def __init__(self, remote: Remote, call: ServiceCall[Any], deadline: Deadline) -> None:
        self._remote = remote
        self._call = call
        self._deadline = deadline
        self._report = remote.handovers.due()
        self._draw = 0  # its number as a hand-over
        arguments = call.arguments
        if call.kind.is_draw:
            requests, updates, handover, *rest = arguments
            self._draw = remote.handovers.begin(handover, functools.partial(remote.send_report, deadline))
            arguments = (requests, updates, self._draw, *rest)
        session = self._session = call.session or remote.sessions.take()
        self._borrowed = [] if call.session else [session]  # popped, so that it is never given back twice
        session.serial += 1
        call.sent_as = session.name, session.serial
        self._message, self._payload = codec.put_request(call.kind, session.serial, self._report, arguments)
        self._link: Link | None = None  # taken from the session, while a reply may be on its way
        self._failed_at: float | None = None
        self._may_have_arrived = False
        self.result: Any = None

    def run(self) -> Any:
        pause = _FIRST_PAUSE
        while not self._try(self._exchange):
            self._try(functools.partial(self._sleep, pause))
            pause = min(2 * pause, SLICE)
        return self.result

    def try_send(self) -> bool:
        """Send the call if the session is connected. Returns whether it was sent."""
        return self._session.link is not None and self._try(self._send)

    def try_receive(self) -> bool:
        """Wait for the reply. Returns whether `result` is set.

        It does not poll: among several replies one wake-up counts for little, and the servers may need the core.
        """
        return self._try(self._receive)

    def end(self) -> None:
        self._drop_link()
        if self._borrowed:
            self._remote.sessions.give_back(self._borrowed.pop())

    def _try(self, step: Callable[[], None]) -> bool:
        """Take a step. Returns False if the link failed and another is worth trying. Any other error ends the call."""
        try:
            try:
                step()
                return True
            except (LinkDown, NoThreadError) as error:
                if isinstance(error, NoThreadError) and not self._may_have_arrived:
                    raise  # callers take this to mean that nothing was done
                self._note_lost_link(error)
                return False
        except BaseException as error:
            self._fail(error)
            raise

    def _sleep(self, pause: float) -> None:
        jittered = pause * random.SystemRandom().uniform(0.5, 1)
        time.sleep(max(min(jittered, self._deadline.end - time.monotonic()), 0))

    def _exchange(self) -> None:
        self._send()
        self._receive(may_poll=True)

    def _send(self) -> None:
        session = self._session
        if session.reconnect_at and time.monotonic() > session.reconnect_at:
            session.close()
        link = session.link or session.connect(self._watch)
        session.link = None
        if session.attempt is not None:
            link = session.upgraded(link)
        self._link = link
        self._may_have_arrived = True
        link.send(self._message, self._payload, self._watch)

    def _receive(self, may_poll: bool = False) -> None:
        link = self._link
        assert link is not None
        message, payload = link.receive(MAX_REPLY_BYTES, may_poll, self._watch)
        self._link = None
        self._session.link = link
        self._deadline.unreachable_since = None
        if not message.startswith(forms.MARK):
            raise greeting.error_of(greeting.parse(Reply, message))
        call = self._call
        remote = self._remote
        if self._report is not None:
            remote.handovers.confirm(self._report)
        result = forms.decode(codec.RESULTS[call.kind.result], message, payload)
        if self._borrowed:
            remote.sessions.give_back(self._borrowed.pop())
        if self._draw:
            self._note_drawn(result[1] if call.kind is calls.write_and_draw else result)
        for follower in call.followers:
            result = follower(result)
        self.result = result

    def _note_drawn(self, drawn: calls.Drawn | None) -> None:
        can_undo = False
        if isinstance(drawn, list):
            for part, request in itertools.zip_longest(drawn, self._call.arguments[0]):
                if part is None or request is None or part.info.shape[1] != request.rows:
                    raise InvalidInputError("malformed reply: it does not hold the rows that were asked for")
                can_undo |= part.can_undo
        if not can_undo:
            self._remote.handovers.forget(self._draw)

    def _watch(self, since: float) -> None:
        call = self._call
        silence = dict(zip(call.kind.parameters, call.arguments)).get("seconds", 0.0)  # what is to be expected
        if call.kind is calls.checkpoint and self._deadline.end == math.inf:  # saving takes as long as it takes
            silence = math.inf
        handle_signals(0.0 if silence else ANSWER_GRACE)
        if time.monotonic() - since > silence + SLICE or self._deadline.cancelled():
            reason = f"the server at {self._remote.endpoint.address} does not answer"
            since = self._failed_at or since + min(silence, SLICE)
            self._deadline.check_server(reason, since, self._remote.connect_timeout, silent=True)

    def _note_lost_link(self, error: Exception) -> None:
        self._drop_link()
        address = self._remote.endpoint.address
        if self._failed_at is None:  # an idle connection may simply have gone stale, so one retry is always allowed
            self._failed_at = time.monotonic()
            log.info("no connection to %s (%s); trying again", address, error)
        else:
            reason = f"the server at {address} is unreachable ({error})"
            self._deadline.check_server(reason, self._failed_at, self._remote.connect_timeout)

    def _drop_link(self) -> None:
        link = self._link
        self._link = None
        if link is not None:
            link.close()

    def _fail(self, error: BaseException) -> None:
        remote = self._remote
        self.end()
        if isinstance(error, UnavailableError):  # no use in reporting now
            remote.handovers.fail(self._draw)
        elif self._call.session is not None:  # a rider's caller goes on, and draws again
            remote.handovers.fail(self._draw, functools.partial(remote.send_report, self._deadline))
