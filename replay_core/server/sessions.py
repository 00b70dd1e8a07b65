"""What a server remembers of its clients, so that a request that is sent again is not carried out twice."""

import collections
import threading
import time
from dataclasses import dataclass, field

from replay_core.protocol.channel import Payload

Answer = tuple[bytes, Payload]
# For sessions that are not connected, and whose clients have not said goodbye.
_KEEP_SECONDS = 3600.0
_KEEP_SESSIONS = 4096
_KEEP_BATCH_BYTES = 2**23  # of all their batches together; a draw whose batch is gone is made again
_RECEIPTS_OF_A_SESSION = 16  # older ones are left to the engine's own limit


@dataclass(eq=False)
class ServedSession:
    """The server's side of a session: its last answer, kept in case that never arrived."""

    client: int
    name: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    serial: int = -1
    answer: Answer | None = None
    receipts: list[int] = field(default_factory=list)  # the names under which the engine remembers its writes
    connections: int = 0
    left_at: float = 0.0

    def note_receipt(self, name: int) -> None:
        if name not in self.receipts:
            self.receipts = [*self.receipts, name][-_RECEIPTS_OF_A_SESSION:]


class Sessions:
    """The sessions of all clients."""

    def __init__(self) -> None:
        self._all: dict[int, ServedSession] = {}
        # Those that are not connected, oldest first, each with the bytes of a batch that it keeps.
        self._gone: dict[ServedSession, int] = {}
        self._connections: collections.Counter[int] = collections.Counter()  # by client
        self._closed_clients: set[int] = set()  # that still have a connection
        self._lock = threading.Lock()

    def join(self, client: int, name: int) -> ServedSession:
        with self._lock:
            session = self._all.setdefault(name, ServedSession(client, name))
            self._gone.pop(session, None)
            session.connections += 1
            self._connections[session.client] += 1
            return session

    def note_goodbye(self, session: ServedSession) -> None:
        """Forget the session's client once its last connection ends. Until then, one could bring a repeated request."""
        with self._lock:
            self._closed_clients.add(session.client)

    def leave(self, session: ServedSession) -> list[int]:
        """Note the end of a connection. Returns the receipts that nobody will ask for again."""
        client = session.client
        with self._lock:
            session.connections -= 1
            if not session.connections:
                self._keep(session)
            self._connections[client] -= 1
            if self._connections[client]:
                return []
            del self._connections[client]
            if client not in self._closed_clients:
                return []
            self._closed_clients.remove(client)
            own = [each for each in self._gone if each.client == client]
            for each in own:
                self._forget(each)
            return [name for each in own for name in each.receipts]

    def _keep(self, session: ServedSession) -> None:
        if session.answer is None and not session.receipts:
            self._forget(session)
            return
        message, payload = session.answer or (b"", ())
        session.left_at = time.monotonic()
        self._gone[session] = len(message) + sum(map(len, payload)) if payload else 0
        while len(self._gone) > _KEEP_SESSIONS or session.left_at - next(iter(self._gone)).left_at > _KEEP_SECONDS:
            self._forget(next(iter(self._gone)))
        excess = sum(self._gone.values()) - _KEEP_BATCH_BYTES if payload else 0
        for oldest, nbytes in self._gone.items():
            if excess <= 0:
                break
            if nbytes:
                oldest.answer = None
                self._gone[oldest] = 0
                excess -= nbytes

    def _forget(self, session: ServedSession) -> None:
        del self._all[session.name]
        self._gone.pop(session, None)
