"""What a client owes a shard that is down. It is delivered in order, before any later call reaches that shard."""

import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from replay_core import exiting
from replay_core.client.inserter import PendingItems
from replay_core.client.remote.backend import Remote
from replay_core.client.remote.sessions import Session
from replay_core.errors import InvalidInputError, NotFoundError, ReplayError, UnavailableError, log
from replay_core.limits import SHARD_SHIFT
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, Admission, ServiceCall, Update, Write
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.steps.stamped import opened
from replay_core.waiting import Deadline, TimedLock

MAX_BYTES = 2**26  # for one shard; a call that would add more waits for it
_ENTRY_BYTES = 1024  # what an entry's Python objects cost, roughly
_FIRST_STAND_IN = 2**SHARD_SHIFT - 2**48  # no server's keys come near
_TICK_SECONDS = 0.05
_DOUBT_SECONDS = 10.0
_LEAST_PRUNED = 4096


@dataclasses.dataclass(eq=False)
class OwedCall:
    """A call that a shard is owed. It may be made twice without harm."""

    what: str
    make: Callable[[], ServiceCall[Any]]
    nbytes: int = 0
    session: Session | None = None  # to use, and then close
    is_vital: bool = True  # a close waits for it

    def deliver(self, remote: Remote, deadline: Deadline) -> bool:
        try:
            remote.run(self.make().over(self.session), deadline)
        finally:
            if self.session is not None:
                self.session.close()
        return True


class OwedItems:
    """A write that got no answer. It is repeated under its receipt, so the shard takes each item once.

    Attributes:
        keys: Stand-ins for the keys that the shard has given the items, or will.
    """

    is_vital = True

    def __init__(
        self, lost: ServiceCall[Any], items: PendingItems, admission: Admission, backlog: "ShardBacklog"
    ) -> None:
        packed = items.pack()
        write: Write = lost.arguments[0]
        self.table = write.table
        self.what = f"{len(items)} items for {write.table!r}"
        self.nbytes = len(packed.data)
        self.keys = backlog.new_stand_ins(len(items))
        packed = dataclasses.replace(packed, data=packed.data.copy())
        self._items = opened(packed)
        self._write = write._replace(packed=None, admission=admission, drop=NO_INT32)
        self._real_keys = backlog.real_keys
        self._own_session = secrets.randbits(63) | 1
        self._rest = np.arange(len(items))
        self._receipt = lost.sent_as

    @property
    def is_in_doubt(self) -> bool:
        """Whether the shard has yet to say what became of the first try."""
        return self._receipt[0] != self._own_session

    def deliver(self, remote: Remote, deadline: Deadline) -> bool:
        """Offer the items that are left. Returns False if the table has no room for all of them yet."""
        with contextlib.suppress(MemoryError):
            while len(self._rest):
                is_repeat = self.is_in_doubt
                if not self._offer(remote, deadline) and not is_repeat:
                    break
        return not len(self._rest)

    def _offer(self, remote: Remote, deadline: Deadline) -> int:
        rest = self._rest
        packed = self._items.select(rest).pack()
        write = self._write._replace(packed=packed, priorities=self._write.priorities[rest], receipt=self._receipt)
        first, inserted = remote.run(calls.write(write), deadline)
        self._real_keys.update(zip(self.keys[rest[:inserted]].tolist(), itertools.count(first)))
        self._rest = rest[inserted:]
        self._receipt = self._own_session, self._receipt[1] + 1
        return int(inserted)

    def withdraw(self, keys: np.ndarray | None) -> int:
        """Give up these items, or all, as far as they have yet to go in. Returns their number."""
        is_withdrawn = np.isin(self.keys[self._rest], self.keys if keys is None else keys)
        self._rest = self._rest[~is_withdrawn]
        return int(is_withdrawn.sum())


class HeldLeases:
    """When this client's leases end. An ack that is given in time then counts, however late its shard gets it."""

    def __init__(self) -> None:
        self._ends: dict[tuple[str, int], float] = {}  # by table and key
        self._prune_at = _LEAST_PRUNED

    def start(self, table: str, keys: np.ndarray, seconds: float) -> None:
        now = time.monotonic()
        if len(self._ends) > self._prune_at:
            for lease, end in self._ends.copy().items():
                if end < now:
                    self._ends.pop(lease, None)
            self._prune_at = 2 * len(self._ends) + _LEAST_PRUNED
        self._ends.update({(table, key): now + seconds for key in keys.tolist()})

    def apply(self, update: Update, given_at: float) -> list[int]:
        """Follow an update. Returns the keys that it acknowledges in time."""
        if not self._ends or update.action not in (Action.ACK, Action.NACK, Action.RENEW):
            return []
        held = [key for key in update.keys.tolist() if self._ends.pop((update.table, key), 0.0) > given_at]
        if update.action == Action.RENEW:
            self._ends.update({(update.table, key): given_at + update.seconds for key in held})
        return held if update.action == Action.ACK else []


class ShardBacklog:
    """What is owed to one shard, in order.

    Any thread may `add`. One delivers at a time, and an entry stays until the shard has answered it.
    """

    def __init__(self, shard: int, remote: Remote) -> None:
        self.shard = shard
        self.real_keys: dict[int, int] = {}  # by their stand-ins
        self._remote = remote
        self._entries: dict[Hashable, OwedCall | OwedItems] = {}
        self._refusals: dict[str, None] = {}  # each text once
        self._stand_ins = itertools.count(_FIRST_STAND_IN + secrets.randbits(47))  # apart from other clients'
        self._turn = TimedLock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def name(self) -> str:
        return f"shard {self.shard} at {self._remote.endpoint.address}"

    def add(self, entry: OwedCall | OwedItems, topic: Hashable = None) -> None:
        """Keep an entry for the shard. One with a `topic` replaces the last with that topic."""
        self._entries[topic or entry] = entry
        exiting.at_exit(self._drain_at_exit, exiting.Stage.CATCH_UP)

    def is_full(self) -> bool:
        entries = self._entries.copy().values()
        return sum(entry.nbytes + _ENTRY_BYTES for entry in entries if entry.is_vital) >= MAX_BYTES

    def vital(self) -> list[str]:
        """What would be lost if the client ended now."""
        return [entry.what for entry in self._entries.copy().values() if entry.is_vital]

    def new_stand_ins(self, count: int) -> np.ndarray:
        return np.fromiter(self._stand_ins, np.int64, count)

    def resolve(self, keys: np.ndarray) -> np.ndarray:
        """The shard's own keys, with real ones in place of the stand-ins that have been delivered."""
        if not self.real_keys or keys.max(initial=0) < _FIRST_STAND_IN:
            return keys
        return np.array([self.real_keys.get(key, key) for key in keys.tolist()], np.int64)

    def resolve_updates(self, updates: list[Update]) -> list[Update]:
        return [each._replace(keys=self.resolve(each.keys)) for each in updates] if self.real_keys else updates

    def deliver(self, deadline: Deadline, table: str | None = None, keys: np.ndarray | None = None) -> int:
        """Wait for the shard, and give it everything but the items for which it has no room.

        A `delete` or a `clear` names its `table` and `keys`. Such items are then given up, and their number returned.
        """

        def next_slice() -> float:
            deadline.check_server(f"{self.name} does not answer", since, self._remote.connect_timeout, silent=True)
            return _TICK_SECONDS

        try:
            self._remote.run(calls.status([]), deadline)  # a refused greeting must not pass for a refused entry
            since = time.monotonic()
            with self._turn.taken(next_slice):
                for topic, entry in self._entries.copy().items():
                    if self._offer(entry, deadline) and self._entries.get(topic) is entry:
                        self._entries.pop(topic, None)
                held = [each for each in self._entries.copy().values() if isinstance(each, OwedItems)]
                return sum(each.withdraw(keys) for each in held if each.table == table)
        except UnavailableError as error:
            raise UnavailableError(f"{error}; {self._describe()}") from None

    def _offer(self, entry: OwedCall | OwedItems, deadline: Deadline) -> bool:
        """Deliver one entry. Returns whether the shard has taken all of it, or has refused it."""
        try:
            return entry.deliver(self._remote, deadline)
        except (InvalidInputError, NotFoundError) as error:
            refusal = f"{self.name} came back, and refused {entry.what}: {error}"
            self._refusals[refusal] = None
            log.error("%s", refusal)
            return True

    def drain(self, deadline: Deadline) -> None:
        """Block until nothing vital is left. Then raise what the shard refused, since those calls have returned."""
        while self.vital():
            self.deliver(deadline)
            if self.vital():
                time.sleep(min(deadline.next_slice(f"{self._describe()}, and has no room"), _TICK_SECONDS))
        if refusals := self._refusals:
            self._refusals = {}
            raise ReplayError("; ".join(refusals))

    def _drain_at_exit(self) -> None:
        """The exit hook. Items that were sent and not confirmed are no known loss, so alone they are only logged."""
        entries = self._entries.copy().values()
        is_only_doubt = all(isinstance(each, OwedItems) and each.is_in_doubt for each in entries if each.is_vital)
        seconds = _DOUBT_SECONDS if is_only_doubt else self._remote.connect_timeout
        try:
            self.drain(Deadline("the delivery at exit", seconds))
        except ReplayError as error:
            if is_only_doubt and isinstance(error, UnavailableError):
                log.error("%s, which were sent to it and never confirmed", error)
            else:
                exiting.note_loss(str(error))

    def _describe(self) -> str:
        first, *more = self.vital() or ["nothing"]
        return f"{self.name} is owed {first}" + (f" and {len(more)} later changes" if more else "")

    def forget(self) -> None:
        self._entries.clear()
        exiting.cancel(self._drain_at_exit)
