"""The one ordered queue of a client's pending work."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, Protocol

from replay_core.client.backend import Backend
from replay_core.client.handover import Handover
from replay_core.client.inserter import Rider
from replay_core.errors import InvalidInputError, NotFoundError, ReplayError
from replay_core.protocol import calls
from replay_core.protocol.calls import Blocked, Drawn, SampleRequest, SampleResult, Update
from replay_core.waiting import Deadline, TimedLock


class QueuedWriter(Protocol):
    """A writer that keeps writes back. Each place that it has taken stands for a run of consecutive writes."""

    @property
    def is_quick(self) -> bool:
        """Whether its delivery would wait for no thread, and call no function of the user's."""

    def deliver_at_once(self, place: int) -> bool:
        """`deliver`, for an embedded step that lacks only its priorities. False for anything else."""

    def deliver(self, place: int, deadline: Deadline) -> bool:
        """Block until the writes up to this place are in their tables. Returns False if a limiter holds them."""

    def offer(self, place: int, deadline: Deadline, first: Sequence[Update], rider: Rider) -> bool:
        """Try to send `first`, the place's writes and the rider in one message. Returns whether the writes are in."""

    def wind_down(self) -> bool:
        """One short turn of the close at exit. Returns whether the writer is closed, with or without a loss."""


@dataclass(slots=True, eq=False)
class UpdateOwner:
    """A loader, as its queued updates know it. Whoever delivers them, their errors go to the loader."""

    tables: Sequence[str]
    refusals: list[Exception] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class QueuedUpdate:
    """One call's updates, while they wait in a backlog."""

    owner: UpdateOwner
    updates: Sequence[Update]  # one for each of the owner's tables
    fetch: Callable[[], Sequence[Update]] | None = None  # gives `updates`, while their values are still on a device

    @property
    def is_quick(self) -> bool:
        return self.fetch is None


Entries = dict[int, QueuedUpdate | QueuedWriter]
NO_OWNER = UpdateOwner(())
_NO_TURN = contextlib.nullcontext()


class Backlog:
    """What a client's writers and loaders have accepted and not yet delivered, in the order of their calls.

    Whoever needs an entry delivered, be it a direct call or a writer's thread, first delivers those before it.
    An entry stays until the service has confirmed it. An update may therefore be sent twice, but never after a later
    one. Every change here is one step, so any thread or finalizer may add, without a lock.

    Attributes:
        entries: By place, oldest first. Nothing is pending if it is empty.
        lagging: Each loader's last `max_lag` priority updates, which have no place yet.
        open: For each thread, the place to which a writer may still add, because nothing has to follow it.
        failures: The errors of writers that no call has raised yet. Such a writer keeps a place.
        writer_threads: Their calls come from within a delivery, so they deliver nothing.
        sampling_thread: The last one that has drawn, or has asked whether it could.
    """

    def __init__(self, backend: Backend) -> None:
        self.entries: Entries = {}
        self.lagging: dict[int, QueuedUpdate] = {}
        self.open: dict[int, int] = {}
        self.failures: dict[QueuedWriter, BaseException] = {}
        self.writer_threads: set[int] = set()
        self.sampling_thread: int | None = None
        self.turn = TimedLock()  # held while updates are on their way
        self._backend = backend
        self._places = itertools.count(1)
        self._carrier = Deadline("")  # of the call that has the turn

    def join(self, writer: QueuedWriter) -> int:
        """Give a writer the last place. It may add to it while the place is in `entries`, and `open` for its thread."""
        place = self.open[get_ident()] = next(self._places)
        self.entries[place] = writer
        return place

    def add(self, update: QueuedUpdate, max_lag: int = 0) -> None:
        """Queue an update. With `max_lag`, it gets its place only after so many more from the same owner."""
        owner = update.owner
        for number, earlier in self.lagging.copy().items():  # another loader's must not overwrite this one
            if earlier.owner is not owner and not set(earlier.owner.tables).isdisjoint(owner.tables):
                self.end_lag([number])
        if max_lag:
            self.lagging[next(self._places)] = update
            self.end_lag(_owned(self.lagging, owner)[:-max_lag])
        else:
            self.open.clear()
            self.entries[next(self._places)] = update

    def end_lag(self, numbers: Iterable[int] | None = None) -> None:
        """Give these lagging updates, or all, their places."""
        for number in tuple(self.lagging) if numbers is None else numbers:
            if (update := self.lagging.get(number)) is not None:
                self.open.clear()
                self.entries[next(self._places)] = update
                self.lagging.pop(number, None)

    def count(self, owner: UpdateOwner) -> int:
        """How many of a loader's updates are pending."""
        return len(_owned(self.entries, owner)) + len(_owned(self.lagging, owner))

    def is_quick_to_deliver(self) -> bool:
        """Whether a delivery would wait for no thread and no device, and call no function of the user's."""
        return all(entry.is_quick for entry in self.entries.copy().values())

    def deliver_at_once(self) -> bool:
        """Try `QueuedWriter.deliver_at_once`, if nothing else is pending. Returns whether nothing is left."""
        entries = self._seal()
        if len(entries) == 1:
            ((place, entry),) = entries.items()
            if not isinstance(entry, QueuedUpdate) and entry.deliver_at_once(place):
                self.entries.pop(place, None)
        return not self.entries

    def owners(self) -> set[UpdateOwner]:
        """The loaders that have updates pending."""
        pending = [*self.entries.copy().values(), *self.lagging.copy().values()]
        return {entry.owner for entry in pending if isinstance(entry, QueuedUpdate)}

    def place_all(self, owner: UpdateOwner) -> int:
        """End the lag of a loader's updates. Returns the place of its last one, or 0 if none is pending."""
        self.end_lag(_owned(self.lagging, owner))
        return max(_owned(self.entries, owner), default=0)

    def discard(self, owner: UpdateOwner) -> None:
        """Give up a loader's updates."""
        self._confirm(_owned(self.entries, owner))

    def remove(self, writer: QueuedWriter) -> None:
        """Forget a writer that has closed."""
        self.failures.pop(writer, None)
        self._confirm(place for place, entry in self.entries.copy().items() if entry is writer)

    def deliver(self, deadline: Deadline, through: float = math.inf) -> None:
        """Deliver the entries up to that place, but for writes that a limiter holds."""
        entries = self._seal()
        if through < math.inf:
            entries = {place: entry for place, entry in entries.items() if place <= through}
        self._send(self._deliver_writes(entries, deadline), deadline)

    def deliver_before(self, place: float, deadline: Deadline) -> None:
        """`deliver`, for a writer's thread. Earlier places that are still open are other threads', and can wait."""
        entries = {each: entry for each, entry in self.entries.copy().items() if each < place}
        for each in self.open.copy().values():
            entries.pop(each, None)
        if entries:
            self._send(self._deliver_writes(entries, deadline), deadline)

    def _seal(self) -> Entries:
        """The entries for a call to deliver. No writer adds to them from now on."""
        if get_ident() in self.writer_threads:
            return {}
        entries = self.entries.copy()
        self.open.clear()
        return entries

    def _deliver_writes(self, entries: Entries, deadline: Deadline) -> list[int]:
        """Deliver up to the last write. Returns the places of the updates after it."""
        updates: list[int] = []
        held: dict[QueuedWriter, int] = {}
        for place, entry in entries.items():
            if isinstance(entry, QueuedUpdate):
                updates.append(place)
            elif entry in held:  # its later place stands for both, so the queue stays short
                self.entries.pop(held[entry], None)
                held[entry] = place
            else:
                if updates:
                    self._send(updates, deadline)
                    updates = []
                if entry.deliver(place, deadline):
                    self.entries.pop(place, None)
                else:
                    held[entry] = place
        return updates

    def raise_errors(self, owner: UpdateOwner = NO_OWNER) -> None:
        """Raise, once each, the refusal of one of this loader's updates, or the failure of a writer."""
        if owner.refusals:
            raise owner.refusals.pop(0)
        for writer in tuple(self.failures):
            if get_ident() not in self.writer_threads and (error := self.failures.pop(writer, None)) is not None:
                raise ReplayError(
                    f"a writer of this client has failed, and its last items are lost: {error}"
                ) from error

    def sample(
        self, requests: Sequence[SampleRequest], deadline: Deadline, handover: Handover, owner: UpdateOwner = NO_OWNER
    ) -> list[SampleResult]:
        """Deliver the entries and draw, waiting until the draw is admitted."""
        self.sampling_thread = get_ident()
        while True:
            if self.entries or owner.refusals:
                result = self._deliver_and_draw(Rider(requests, (), handover), deadline, owner)
            else:
                result = self._backend.draw(requests, (), deadline, handover)
            if isinstance(result, Blocked):
                need = next(request.need for request in requests if request.table == result.table)
                self._backend.await_rows(need, result.reason, deadline, in_mix=len(requests) > 1)
            elif result is not None:
                return result

    def _deliver_and_draw(self, rider: Rider, deadline: Deadline, owner: UpdateOwner) -> Drawn | None:
        """Deliver the entries, the last updates in the draw's message. None if one was refused, and nothing drawn."""
        entries = self._seal()
        if self._backend.takes_riders:
            entries = self._ride(entries, rider, deadline, owner)
            if rider.result is not None:
                return rider.result
        places = self._deliver_writes(entries, deadline)
        self._fetch(places)
        if owner.refusals or self.failures:
            self.raise_errors(owner)
        if not places:
            return self._backend.draw(rider.requests, (), deadline, rider.handover)
        self._send(places, deadline, rider)
        return rider.result

    def _ride(self, entries: Entries, rider: Rider, deadline: Deadline, owner: UpdateOwner) -> Entries:
        """Try the draw in one message with the last writes and the updates around them. Returns what is left."""
        places = list(entries)
        later: list[int] = []
        while places and isinstance(entries[places[-1]], QueuedUpdate):
            later.insert(0, places.pop())
        if not places:
            return entries
        last = places.pop()
        writer: Any = entries[last]
        earlier = self._deliver_writes({place: entries[place] for place in places}, deadline) if places else []
        with self._in_turn(deadline) if earlier or later else _NO_TURN:
            first = self._fetch(earlier)
            if later:
                rider.updates = self._fetch(later)
            if not owner.refusals and not self.failures and writer.offer(last, deadline, first, rider):
                if rider.result is not None:
                    self._confirm([*earlier, last, *later])
                    return {}
                self._confirm([last])
        return {place: entries[place] for place in (*earlier, last, *later) if place in self.entries}

    def _send(self, places: Sequence[int], deadline: Deadline, rider: Rider | None = None) -> None:
        """Deliver the updates at these places, and make the rider's draw unless one of them is refused."""
        if not places:
            return
        with self._in_turn(deadline):
            updates = self._fetch(places)
            try:
                if rider is not None:
                    rider.result = self._backend.draw(rider.requests, updates, deadline, rider.handover)
                elif updates:
                    self._backend.run(calls.update(updates), deadline)
            except (InvalidInputError, NotFoundError):
                if not self._send_singly(places, deadline):
                    raise
            self._confirm(places)

    def _in_turn(self, deadline: Deadline) -> TimedLock:
        limit = self._backend.connect_timeout
        turn = self.turn.taken(lambda: deadline.follow(self._carrier, "a loader's earlier updates", limit))
        self._carrier = deadline
        return turn

    def _fetch(self, places: Sequence[int]) -> list[Update]:
        """The updates that are still at these places, on the host. One with bad values is dropped."""
        updates: list[Update] = []
        for place in places:
            entry: Any = self.entries.get(place)
            if entry is None:
                continue
            if (fetch := entry.fetch) is not None:
                try:
                    entry.updates = fetch()
                except Exception as error:
                    self._refuse(place, error)
                    continue
                entry.fetch = None
            updates += entry.updates
        return updates

    def _send_singly(self, places: Sequence[int], deadline: Deadline) -> bool:
        """After a refusal, find its cause and deliver the rest. Returns whether an update was the cause."""
        was_refused = False
        for place in places:
            refusal = None
            for update in self._fetch([place]):
                try:
                    self._backend.run(calls.update([update]), deadline)
                except (InvalidInputError, NotFoundError) as error:
                    refusal = error
            if refusal is not None:
                was_refused = True
                self._refuse(place, refusal)
            self.entries.pop(place, None)
        return was_refused

    def _refuse(self, place: int, error: Exception) -> None:
        entry = self.entries.pop(place, None)
        if isinstance(entry, QueuedUpdate):
            entry.owner.refusals.append(error)

    def _confirm(self, places: Iterable[int]) -> None:
        for place in places:
            self.entries.pop(place, None)


def _owned(entries: Entries | dict[int, QueuedUpdate], owner: UpdateOwner) -> list[int]:
    return [key for key, entry in entries.copy().items() if isinstance(entry, QueuedUpdate) and entry.owner is owner]
