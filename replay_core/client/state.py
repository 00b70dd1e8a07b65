"""What a client shares with its loaders and writers."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from replay_core.client.backend import Backend, Rider
from replay_core.client.handover import Handover
from replay_core.client.inserting import TableRules
from replay_core.client.variables import HeldVariables
from replay_core.errors import ClosedError, InvalidInputError, warn
from replay_core.protocol.calls import Blocked, SampleRequest, SampleResult, Update
from replay_core.waiting import Deadline

_process = os.getpid()


def _note_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Closable(Protocol):
    def close(self) -> None: ...

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None: ...


class Writer(Closable, Protocol):
    def flush_before_read(self, deadline: Deadline, rider: Rider | None = None) -> None:
        """Send what has been written, unless a limiter holds it."""


class ClientState:
    def __init__(self, backend: Backend, embedded: bool) -> None:
        self.backend = backend
        self.variables = HeldVariables(backend)
        self.closed = False
        self._embedded = embedded
        # These two are changed and copied in single steps, so they need no lock.
        self.writers: dict[int, weakref.ref[Writer]] = {}
        self._loaders: dict[int, weakref.ref[Closable]] = {}
        self._process = _process if embedded else None  # a remote client that was never used can cross a fork
        self._rules: dict[str, TableRules] = {}
        self._updated: set[tuple[str, ...]] = set()  # what `warn_of_unused_priorities` has looked at
        self._is_closed = _flag_of(self)

    def check_usable(self) -> None:
        if self._process != _process:
            if self._process is not None:
                advice = "serve the tables with rc.Server, and " if self._embedded else ""
                raise ClosedError(
                    f"this client belongs to process {self._process} and cannot be used in a forked child: {advice}"
                    "start the child with the 'spawn' method, as in multiprocessing.get_context('spawn')"
                )
            self._process = _process
        if self.closed:
            raise ClosedError("the client is closed")

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy, which must leave the original's connections alone."""
        return self._process not in (None, _process)

    def begin(self, what: str, timeout: float | None, cancelled: Callable[[], object] | None = None) -> Deadline:
        """Start a call."""
        if self.closed or self._process != _process:
            self.check_usable()
        return Deadline(what, timeout, cancelled or self._is_closed)

    def flush_before_read(self, deadline: Deadline) -> None:
        """Make this client's own writes visible to the read that follows."""
        for reference in tuple(self.writers.values()):
            if (writer := reference()) is not None:
                writer.flush_before_read(deadline)

    def flush_and_draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> list[SampleResult] | Blocked:
        """`flush_before_read` and the backend's `draw`, which rides with the last writer's items if it can."""
        rider = Rider(requests, updates, handover)
        writers = self.live_writers()
        for writer in writers:
            writer.flush_before_read(deadline, rider if writer is writers[-1] else None)
        return rider.result or self.backend.draw(requests, updates, deadline, handover)

    def add_writer(self, writer: Writer) -> None:
        self.writers[id(writer)] = weakref.ref(writer, functools.partial(self.writers.pop, id(writer)))

    def add_loader(self, loader: Closable) -> None:
        self._loaders[id(loader)] = weakref.ref(loader, functools.partial(self._loaders.pop, id(loader)))

    def remove_writer(self, writer: Writer) -> None:
        self.writers.pop(id(writer), None)

    def live_writers(self) -> list[Writer]:
        return [writer for reference in self.writers.copy().values() if (writer := reference()) is not None]

    def live_loaders(self) -> list[Closable]:
        return [loader for reference in self._loaders.copy().values() if (loader := reference()) is not None]

    def close(self) -> None:
        """It may run twice."""
        self.closed = True
        self.backend.close()
        self.variables.forget()

    def rules(self, table: str, deadline: Deadline, refresh: bool = False) -> TableRules:
        rules = self._rules.get(check_name(table))
        if rules is None or refresh or not rules.is_final:
            rules = self._rules[table] = TableRules(self.backend.describe([table], deadline)[0], self.backend)
        return rules

    def warn_of_unused_priorities(self, tables: Sequence[str], deadline: Deadline | None) -> bool:
        """Warn, once, if no selector of these tables reads priorities. Returns whether it could tell.

        Without a deadline it goes only by what this client knows already, and so never waits.
        """
        tables = tuple(tables)
        if tables in self._updated:
            return True
        infos = []
        for table in tables:
            if table in self._rules:
                infos.append(self._rules[table].info)
            elif deadline is not None:
                infos.append(self.rules(table, deadline).info)
            else:
                return False
        self._updated.add(tables)
        if not any(info.sampler.uses_priorities or info.remover.uses_priorities for info in infos):
            info = infos[0]
            warn(
                f"update_priorities changes no draw from table {info.name!r}: its sampler {info.sampler} and its "
                f"remover {info.remover} ignore priorities. To sample by them, give it sampler=rc.Prioritized()"
            )
        return True


def check_name(table: str) -> str:
    if not isinstance(table, str):
        raise InvalidInputError(f"a table is named by a string, got {table!r:.200}")
    return table


def _flag_of(state: ClientState) -> Callable[[], bool]:
    reference = weakref.ref(state)  # no cycle, so that a dropped client frees its tables at once
    return lambda: getattr(reference(), "closed", True)
