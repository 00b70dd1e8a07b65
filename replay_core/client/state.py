"""What a client shares with its loaders and writers."""

import _thread
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core import exiting
from replay_core.client.backend import Backend
from replay_core.client.backlog import Backlog, QueuedWriter, UpdateOwner
from replay_core.client.table_rules import TableRules
from replay_core.client.variables import HeldVariables
from replay_core.errors import ClosedError, InvalidInputError, ReplayError, log, warn
from replay_core.gate import gated, refuse_reentry
from replay_core.limits import check_lease
from replay_core.protocol import calls
from replay_core.protocol.calls import Result, ServiceCall
from replay_core.waiting import Deadline

if TYPE_CHECKING:
    from replay_core.engine.bound.calls import BoundCalls

_INT64 = np.dtype(np.int64)
_process = os.getpid()
_with_work: "weakref.WeakSet[ClientState]" = weakref.WeakSet()  # the clients that have had a writer or a loader
_owing: set["ClientState"] = set()  # those with a dropped loader's updates, which may have been dropped themselves


def _note_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class ClientState:
    """What a client shares with its loaders and writers: its backend, its backlog, and what it knows of tables."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.backlog = Backlog(backend)
        self.variables = HeldVariables(backend)
        self.closed = False
        self.clears = 0  # after each, a table may be filled with other returns
        self.embedded = backend.engine is not None
        # By their ids. These two are changed and copied in single steps, so they need no lock.
        self.writers = weakref.WeakValueDictionary[int, QueuedWriter]()
        self.loaders = weakref.WeakValueDictionary[int, Any]()
        self._process = _process if self.embedded else None  # a remote client that was never used can cross a fork
        self._rules: dict[str, TableRules] = {}
        self._updated: set[tuple[str, ...]] = set()  # what `warn_of_unused_priorities` has looked at
        reference = weakref.ref(self)  # no cycle, so that a dropped client frees its tables at once
        self._is_closed = lambda: getattr(reference(), "closed", True)

    def check_usable(self) -> None:
        """Raise `ClosedError` after a close, or in a forked child."""
        if self._process != _process:
            if self._process is not None:
                advice = "serve the tables with rc.Server, and " if self.embedded else ""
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
        refuse_reentry()
        return Deadline(what, timeout, cancelled or self._is_closed)

    def begin_in_order(self, what: str, timeout: float | None, *, ends_lag: bool = True) -> Deadline:
        """Start a direct call, which comes after all that this client's writers and loaders have been given."""
        deadline = self.begin(what, timeout)
        backlog = self.backlog
        if backlog.lagging and ends_lag:
            backlog.end_lag()
        if backlog.entries:
            backlog.deliver(deadline)
            backlog.raise_errors()
        return deadline

    @gated
    def run(self, what: str, table: str, call: ServiceCall[Result], timeout: float | None) -> Result:
        """Make a call on a table, after all that is pending. `what` ends where the table's name goes."""
        return self.backend.run(call, self.begin_in_order(f"{what} {check_name(table)!r}", timeout))

    def bound_calls(self, table: object, numbers: Any, timeout: float | None) -> "BoundCalls | None":
        """An embedded service's bound calls, if nothing is pending and a kernel can take these keys or places."""
        if type(numbers) is not np.ndarray or numbers.dtype != _INT64 or numbers.strides != (8,):
            return None
        if self.closed or self._process != _process or self.backlog.entries or self.backlog.lagging:
            return None
        bound = self.backend.bound
        if bound is None or type(table) is not str:
            return None
        if timeout is not None:
            self.begin("a call by key", timeout)  # which checks it
        return bound

    def deliver_all(self, deadline: Deadline) -> None:
        """Deliver all that is pending, lagging updates too, and raise no writer's error."""
        self.backlog.end_lag()
        self.backlog.deliver(deadline)

    def deliver_in_background(self, owner: UpdateOwner) -> None:
        """Start to deliver a dropped loader's updates. The collector may call this while its thread holds any lock."""
        if not self.closed and not self.inherited and (self.backlog.place_all(owner) or owner.refusals):
            _owing.add(self)
            with contextlib.suppress(RuntimeError, MemoryError):
                _thread.start_new_thread(self._deliver_dropped, (owner,))

    def _deliver_dropped(self, owner: UpdateOwner) -> None:
        with contextlib.suppress(ReplayError):  # they stay queued, for the client's next call or the exit
            self.backlog.deliver(self.begin("a dropped loader's flush", None), self.backlog.place_all(owner))
            if not self.backlog.owners():
                _owing.discard(self)
        log_refusals(owner)

    def add_writer(self, writer: QueuedWriter) -> None:
        self.writers[id(writer)] = writer
        self.deliver_at_exit()

    def remove_writer(self, writer: QueuedWriter) -> None:
        self.writers.pop(id(writer), None)

    def deliver_at_exit(self) -> None:
        _with_work.add(self)
        exiting.at_exit(_deliver_everything, exiting.Stage.DELIVER)

    def finish(self, kind: type[BaseException] | None = None) -> list[Exception]:
        """Close the loaders and writers, and deliver all that is pending. Returns the errors of those that could not.

        While an exception of this `kind` is on its way, little waits for a table or a server.
        """
        errors = []
        for each in live(self.loaders) + live(self.writers):
            try:
                each.__exit__(kind)
            except Exception as error:
                errors.append(error)
        is_urgent = errors or (kind is not None and not issubclass(kind, SystemExit))
        try:
            deadline = self.begin("the client's close", 0.0 if is_urgent else None)
            if self.backlog.owners():
                self.deliver_all(deadline)
            self.backend.deliver_kept(deadline)
        except ReplayError as error:
            errors.insert(0, error)
        return errors

    def close(self) -> None:
        self.closed = True
        _owing.discard(self)
        self.backend.close()
        self.variables.forget()

    def rules(self, table: str, deadline: Deadline, refresh: bool = False) -> TableRules:
        """What this client knows of a table. It asks the service until the table's first write has fixed that."""
        rules = self._rules.get(check_name(table))
        if rules is None or refresh or not rules.is_final:
            if self.backlog.entries:  # a pending write may be the one that fixes them
                self.backlog.deliver(deadline)
            rules = self._rules[table] = TableRules(self.backend.run(calls.describe([table]), deadline)[0])
        return rules

    def has_field(self, tables: Sequence[str], timeout: float | None, name: str) -> bool:
        """Whether the signature of one of these tables has a field with that path."""
        signatures = (self.rules(table, self.begin(f"the look at {table!r}", timeout)).signature for table in tables)
        return any(name in signature.names for signature in signatures if signature)

    def note_priorities_used(self, tables: tuple[str, ...]) -> None:
        """Note that a draw's own sampler reads the priorities of these tables, so updates of them need no warning."""
        self._updated.update([tables, *((table,) for table in tables)])

    def warn_of_unused_priorities(self, tables: tuple[str, ...], deadline: Deadline | None) -> None:
        """Warn, once, if no selector of these tables reads priorities.

        Without a deadline it goes only by what this client knows already, and so never waits.
        """
        if tables in self._updated:
            return
        for table in tables:
            if table not in self._rules:
                if deadline is None:
                    return
                self.rules(table, deadline)
        self._updated.add(tables)
        infos = [self._rules[table].info for table in tables]
        if not any(info.sampler.uses_priorities or info.remover.uses_priorities for info in infos):
            info = infos[0]
            warn(
                f"update_priorities changes no draw from table {info.name!r}: its sampler {info.sampler} and its "
                f"remover {info.remover} ignore priorities. To sample by them, give the table or the draw "
                "sampler=rc.Prioritized()"
            )


def live(objects: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    """The dictionary's values. Unlike `values`, it is safe while another thread adds one."""
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]


def log_refusals(owner: UpdateOwner) -> None:
    """Log the refused updates of a loader that has no call left to raise them."""
    while owner.refusals:
        log.error("a loader's update was refused: %s", owner.refusals.pop(0))


def _deliver_everything() -> None:
    """The exit hook. Writers take turns, since a consumer may be waiting for any of them."""
    clients = [client for client in tuple(_with_work) if not client.closed and not client.inherited]
    writers = [writer for client in clients for writer in live(client.writers)]
    while writers := [writer for writer in writers if not writer.wind_down()]:
        pass
    for client in clients:
        owners = client.backlog.owners()
        try:
            client.deliver_all(client.begin("the delivery at exit", exiting.PATIENCE_SECONDS))
        except ReplayError as error:
            if not client.closed:
                exiting.note_loss(f"a loader's last updates were not delivered: {error}")
        for owner in owners:
            log_refusals(owner)


def check_name(table: str) -> str:
    if not isinstance(table, str):
        raise InvalidInputError(f"a table is named by a string, got {table!r:.200}")
    return table


def check_renewal(lease: float | None) -> float:
    if lease is None:
        raise InvalidInputError("renew needs lease=, the seconds from now after which the leases end")
    return check_lease(lease)
