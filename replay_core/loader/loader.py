"""The loader."""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from replay_core.client import batches
from replay_core.client.backlog import QueuedUpdate, UpdateOwner
from replay_core.client.draw_plan import DrawPlan, find_plan
from replay_core.client.field_updates import as_field_update
from replay_core.client.handover import Handover, hand_over
from replay_core.client.state import ClientState, check_renewal
from replay_core.errors import ClosedError, InvalidInputError, ReplayError, log
from replay_core.gate import gated
from replay_core.limits import check_float, check_int, check_timeout
from replay_core.loader import examples
from replay_core.loader.draws import Draws
from replay_core.loader.epochs import Epochs
from replay_core.loader.options import LoaderOptions, Tables, check_options
from replay_core.loader.schedules import Schedule, mix_schedule
from replay_core.loader.updates import from_jax, priority_update, set_at_once
from replay_core.loader.write_back import BatchHistory
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, Need, Update
from replay_core.spec.batch import Batch
from replay_core.spec.keys import as_keys
from replay_core.spec.selectors import check_sampler
from replay_core.spec.views import View, describe_view
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.waiting import Deadline, TimedLock

Result = TypeVar("Result")
_MAX_PENDING_ENTRIES = 1024
_STATE_VERSION = 2  # version 1 lacks `read_ahead`
_INT64 = np.dtype(np.int64)


class Loader:
    """An iterator of batches, each distributed as a direct `sample` made at the moment it is handed over.

    Get one from `Client.loader`. `LoaderOptions` documents the options. Threads may share a loader.

    `next(loader)` blocks and raises as `Client.sample` does, and an error or a timeout leaves the loader usable. Any
    call that reaches the service may raise the errors of `Client`. After `close`, such calls raise `ClosedError`.

    Attributes:
        step: The batch count of the next batch, which is what a schedule gets.
        tables: The tables' names. A mixed batch's `info.table` indexes them.
        batch_shape: The leading axes of every array in a batch.
    """

    def __init__(
        self, client: ClientState, table: Tables, batch_size: int | Sequence[int] | None, options: LoaderOptions
    ) -> None:
        options = check_options(options)
        self.step = check_int("start_step", options["start_step"], 0)
        num_batches = options["num_batches"]
        self._end = math.inf if num_batches is None else self.step + check_int("num_batches", num_batches, 0)
        self._timeout = check_timeout(options["timeout"])
        self._max_lag = check_int("max_lag", options["max_lag"], 0)
        self._client = client
        self._backlog = client.backlog

        self._betas = Schedule(options["beta"], functools.partial(check_float, "beta"))
        self._samplers = Schedule(options["sampler"], check_sampler)
        self._fixed_weighing = None  # beta and the sampler, unless one of them changes
        if self._betas.is_fixed and self._samplers.is_fixed:
            self._fixed_weighing = self._betas.at(0), self._samplers.at(0)
        self._mixes = mix_schedule(table, batch_size)
        self._views = Schedule[View | None](options["view"])
        self._view = self._views.at(0) if self._views.is_fixed else None  # unless it changes
        self._find_plan = functools.partial(
            find_plan, {}, client, normalize=options["normalize"], lease=options["lease"], packed=options["packed"]
        )
        plan = self._plan = self._find_plan(self._mixes.at(self.step), batch_size, self._view)  # of the last draw
        self.tables: tuple[str, ...] = plan.tables
        self.batch_shape: tuple[int, ...] = plan.shape

        if self._samplers.is_fixed and (sampler := self._samplers.at(0)) and sampler.uses_priorities:
            client.note_priorities_used(plan.tables)  # an update may come before the first draw

        self._owner = UpdateOwner(plan.tables)
        self._source: Draws | Epochs
        if (epochs := options["epochs"]) is None:
            self._source = Draws(client, self._owner, options["prefetch"])
        else:
            self._source = Epochs(client, plan, epochs, options["drop_last"], options["seed"], self.step)
        self._history = BatchHistory()
        self._refuses_padding = not options["pad"] and not plan.is_packed
        self._has_updated = False
        self._is_direct = False  # its last draw was from embedded tables, without a lease or read-ahead
        self._may_bind = False  # and the next is like it, so it may be made outside the gate
        self._turn = TimedLock()  # among the threads that draw
        self._lent: tuple[Batch, Callable[[], bool]] | None = None  # what `borrow` returns, and what refills it
        self._lending = TimedLock()  # among the threads that convert that batch
        closed = self._closed = threading.Event()
        self._cancelled = lambda: closed.is_set() or client.closed
        weakref.finalize(self, client.deliver_in_background, self._owner).atexit = False
        client.loaders[id(self)] = self
        client.deliver_at_exit()

    def __repr__(self) -> str:
        state = "closed" if self._cancelled() else f"{self._backlog.count(self._owner)} updates pending"
        return (
            f"<replay_core.Loader of {list(self.tables)}, batches of {self.batch_shape}, at step {self.step}, {state}>"
        )

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        """The next batch. Blocks until the limiter admits it."""
        step = self.step
        try:
            if self._may_bind and (batch := self._turn.try_run(self._draw_bound)):
                return batch
        except BaseException:
            self._step_back(step)
            raise
        return hand_over(self._next)

    def draw(self, convert: Callable[[Batch], Result], *, borrow: bool = False) -> Result:
        """`convert(next(self))`, where the batch counts as handed over only once `convert` has returned.

        If `convert` raises, or Ctrl-C comes, a queue's items go back to their place and the loader stands where it
        stood. It blocks as `next` does, and raises `StopIteration` after the last batch.

        Args:
            borrow: `convert` copies what it needs, so a later draw may overwrite the batch's arrays.
        """
        step = self.step
        try:
            if borrow and self._lent is None and self._may_bind:
                self._lent = self._lend()
            if borrow and self._lent is not None:  # such a draw uses no item up
                converted = self._lending.try_run(lambda: [convert(self.borrow())])
                if converted:
                    return converted[0]
            if self._may_bind and (batch := self._turn.try_run(self._draw_bound)):
                return convert(batch)
        except BaseException:
            self._step_back(step)
            raise
        return hand_over(lambda handover: convert(self._next(handover)))

    def map(self, convert: Callable[[Batch], Result]) -> Iterator[Result]:
        """An iterator of `draw(convert)`. Unlike a generator, it goes on after an error or Ctrl-C."""
        return map(self.draw, itertools.repeat(convert))

    def borrow(self) -> Batch:
        """`next(self)` for a caller that copies what it needs: the next `borrow` may overwrite the batch's arrays.

        A small batch of an embedded table then allocates nothing. Call it from one thread at a time.
        """
        step = self.step
        try:
            if self._lent is not None and step < self._end and not (self._backlog.entries or self._owner.refusals):
                batch, refill = self._lent
                self._client.check_usable()
                if refill():
                    self.step = step + 1
                    return batch
                self._lent = None
        except BaseException:
            self._step_back(step)
            raise
        if self._lent is None and self._may_bind:
            self._lent = self._lend()
        return next(self)

    def _lend(self) -> tuple[Batch, Callable[[], bool]] | None:
        """A batch and the call that refills it. None unless the draw is bound, and its arrays need no reshaping."""
        plan = self._plan
        if self._fixed_weighing is None or plan.view or plan.is_mixed or len(plan.shape) > 1:
            return None
        engine: Any = self._client.backend.engine
        bound = engine.bound.get(plan.bound_shape)
        if not bound or (lent := bound.lend(*self._fixed_weighing)) is None:
            return None
        info, block, refill = lent
        return batches.stack(info, [block], None), refill

    def _draw_bound(self) -> Batch | None:
        """A draw that takes no item away and waits for nothing, so it needs no gate, hand-over or deadline."""
        if self.step >= self._end or self._owner.refusals:
            return None
        self._client.check_usable()
        if self._backlog.entries and not self._backlog.deliver_at_once():
            return None
        beta, sampler = self._fixed_weighing or (self._betas.at(self.step), self._samplers.at(self.step))
        drawn = self._plan.draw_bound(beta, sampler)
        if drawn is None:
            return None
        info, blocks = drawn
        if self._view is not None or self._refuses_padding:
            self._note_batch(self._view, info, blocks[0])
        batch = batches.stack(info, blocks, self._view, self.batch_shape)
        self.step += 1
        return batch

    @gated
    def _next(self, handover: Handover) -> Batch:
        """The general way to a batch."""
        deadline = self._begin(self._plan.what, self._timeout)
        self._warn_of_unused_priorities(deadline)
        with self._turn.taken(lambda: deadline.next_slice("another thread is using the loader")):
            try:
                if self.step >= self._end:
                    raise StopIteration
                view = self._views.at(self.step)
                if not (self._views.is_fixed and self._mixes.is_fixed):
                    self._plan = self._find_plan(self._mixes.at(self.step), self.batch_shape, view)
                plan = self._plan
                declared = batches.declared_by(self._client, self.tables, view, deadline) if plan.is_packed else None
                info, block = self._read(plan, deadline, handover)
            except StopIteration:
                self._deliver(deadline)
                raise
            self._note_batch(view, info, block)
            batch = batches.stack(info, [block], view, plan.shape, declared)
            handover.undos.append(functools.partial(self._step_back, self.step))
            self.step += 1
            return batch

    def _read(self, plan: DrawPlan, deadline: Deadline, handover: Handover) -> tuple[batches.Info, ColumnBlock]:
        source = self._source
        if isinstance(source, Epochs):
            self._backlog.deliver(deadline)
            self._backlog.raise_errors(self._owner)
            return source.next(plan.view, deadline, handover)
        drawn = source.next(plan, self._betas.at(self.step), self._samplers.at(self.step), deadline, handover)
        self._is_direct = bool(plan.bound_shape) and not source.reads_ahead and not self._closed.is_set()
        self._may_bind = self._is_direct and self._views.is_fixed and self._mixes.is_fixed and not plan.is_packed
        return drawn

    def _note_batch(self, view: View | None, info: batches.Info, block: ColumnBlock) -> None:
        """Remember a batch for `update`. Under `pad=False` it may be refused, and its items then go back."""
        if self._refuses_padding and not block.is_plain:
            batches.check_unpadded(block)
        if view is not None or not self._views.is_fixed:
            self._history.add(view, self._plan.view, info.key, block)

    def _step_back(self, step: int) -> None:
        if self.step == step + 1:  # unless another thread has gone on
            self.step = step

    def _begin(self, what: str, timeout: float | None) -> Deadline:
        if self._closed.is_set():
            raise ClosedError("the loader is closed")
        return self._client.begin(what, timeout, self._cancelled)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ClosedError("the loader is closed")
        self._client.check_usable()

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Take a snapshot of an update, and return without waiting for the service or a device.

        It arrives before whatever the client does next, and at the latest at `flush` or `close`. The keys may have any
        shape, and key 0 is skipped. Without `max_lag`, it waits up to 0.5 ms for a JAX array on the CPU.

        Raises:
            InvalidInputError: A priority is negative or not finite. If the values are still on a device, the next
                batch, `flush` or `close` raises this instead, and the update is dropped.
        """
        if type(keys) is not np.ndarray or keys.dtype is not _INT64 or type(priorities) is not np.ndarray:
            keys, priorities = from_jax(keys, priorities, may_wait=not self._max_lag)
        may_skip_queue = self._is_direct and self._has_updated and not self._max_lag
        if not (may_skip_queue and set_at_once(self._client, self.tables, keys, priorities)):
            self._queue_priorities(keys, priorities)

    @gated
    def _queue_priorities(self, keys: Any, priorities: Any) -> None:
        self._check_open()
        self._queue(priority_update(self._owner, keys, priorities), self._max_lag)
        if not self._has_updated:
            self._has_updated = True
            self._warn_of_unused_priorities(None)

    def _queue(self, update: QueuedUpdate, max_lag: int = 0) -> None:
        self._backlog.add(update, max_lag)
        if len(self._backlog.entries) > _MAX_PENDING_ENTRIES:
            self._backlog.deliver(self._begin("the loader's update", self._timeout))

    def _warn_of_unused_priorities(self, deadline: Deadline | None) -> None:
        """Warn if no selector reads the updates. The first update can't wait to look, so later calls do."""
        if self._has_updated:
            self._client.warn_of_unused_priorities(self.tables, deadline)

    @gated
    def update(self, keys: Any, values: Any, *, mask: Any = None) -> None:
        """Write new values into stored fields, as `Client.update` does. It arrives as `update_priorities` does.

        The values have the shape that the keys' batch had, and the places that it masked are skipped. A batch that
        the loader no longer remembers may need its `mask`.
        """
        self._check_open()
        is_field = functools.partial(self._client.has_field, self.tables, self._timeout)
        flat, fields = as_field_update(keys, values, mask, is_field)
        if self._history.recent:
            fields, view = self._history.as_given(keys, flat, fields)
        else:
            view = describe_view(self._views.at(self.step))
        updates = [
            Update(table, flat, action=Action.WRITE, fields=fields, view="" if table in self._plan.of_items else view)
            for table in self.tables
        ]
        self._queue(QueuedUpdate(self._owner, updates))

    def ack(self, keys: Any) -> int:
        """End the leases of items that have been dealt with, at once. Returns how many of the keys were leased."""
        return self._change_leases(keys, Action.ACK)

    def nack(self, keys: Any) -> int:
        """Put items back in their place, at once. Returns how many of the keys this client still held."""
        return self._change_leases(keys, Action.NACK)

    def renew(self, keys: Any, *, lease: float | None = None) -> int:
        """Let leases end `lease` seconds from now, by default the loader's own. Returns how many were still held."""
        seconds = check_renewal((self._plan.lease or None) if lease is None else lease)
        return self._change_leases(keys, Action.RENEW, seconds)

    @gated
    def _change_leases(self, keys: Any, action: Action, seconds: float = 0.0) -> int:
        deadline = self._begin(f"the loader's {action.name.lower()}", self._timeout)
        keys = as_keys(keys)
        self._backlog.deliver(deadline)
        self._backlog.raise_errors()  # the items' results may be what a failed writer has lost
        updates = [Update(table, keys, action=action, seconds=seconds) for table in self.tables]
        return self._client.backend.run(calls.update(updates), deadline)

    @gated
    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table.

        Raises:
            WaitTimeoutError: The `timeout`, by default the loader's own, ran out. The updates are still sent.
            InvalidInputError: The table refused one of the updates.
        """
        deadline = self._begin("the loader's flush", self._timeout if timeout is None else timeout)
        self._deliver(deadline)
        self._warn_of_unused_priorities(deadline)

    def _deliver(self, deadline: Deadline) -> None:
        if last := self._backlog.place_all(self._owner):
            self._backlog.deliver(deadline, last)
        if self._owner.refusals:
            raise self._owner.refusals.pop(0)

    @gated
    def signature(self) -> Any:
        """The nest of `Field`s for one row of the next batch, or None while no table can tell. It waits for no insert.

        For a mix, it is that of the table in which the most axes may vary.
        """
        deadline = self._begin("the loader's signature", self._timeout)
        signature = examples.next_signature(self._client, self._plan, self._views.at(self.step), deadline)
        return None if signature is None else signature.spec()

    @gated
    def example(self, *, stored: bool = False) -> Batch:
        """A batch like the next, for a compiler to trace with. Nothing is drawn, and no counter moves.

        It holds zeros or, with `stored`, copies of the newest item. It waits for the signature, or for that item.
        """
        deadline = self._begin("the loader's example", self._timeout)
        view = self._views.at(self.step)
        while (batch := examples.example(self._client, self._plan, view, stored, deadline)) is None:
            self._client.backend.await_rows(Need(self.tables[0], 1), "no table has an item yet", deadline)
        return batch

    @gated
    def count_batches(self) -> float:
        """How many batches all of `epochs` would give if they started now; `math.inf` for a loader that samples.

        Raises `InvalidInputError` if the table holds too few items for an epoch.
        """
        if not isinstance(self._source, Epochs):
            return math.inf
        deadline = self._begin("the loader's count", self._timeout)
        self._backlog.deliver(deadline)
        return self._source.count_batches(describe_view(self._views.at(self.step)), deadline)

    @gated
    def state_dict(self) -> dict[str, Any]:
        """Where this loader stands, as plain numbers and strings. It never waits.

        It has the batch count, and either the place in the epochs or the keys that were read ahead.
        """
        state = {"version": _STATE_VERSION, "step": self.step, "epochs": None, "read_ahead": None}
        return {**state, self._source.state_key: self._source.state()}

    @gated
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. What was given before it counts toward `num_batches` and `epochs`.

        Raises:
            InvalidInputError: The state is damaged or of a later release, or only one of the two loaders has `epochs`.
        """
        if not isinstance(state, Mapping) or not {"version", "step", "epochs"} <= state.keys():
            raise InvalidInputError(f"expected what a loader's state_dict() returns, got {state!r:.200}")
        if state["version"] not in (1, _STATE_VERSION):
            raise InvalidInputError(
                f"this release reads versions 1 to {_STATE_VERSION} of a state, not {state['version']!r}"
            )
        step = check_int("the state's step", state["step"], 0)
        if isinstance(self._source, Epochs) != (state["epochs"] is not None):
            raise InvalidInputError("either this loader or the one that saved the state has epochs=, but not both")
        self._source.load_state(state.get(self._source.state_key))
        self._is_direct = self._may_bind = False
        self.step = step

    @property
    def hit_rate(self) -> float:
        """The share of rows so far that read-ahead had ready."""
        source = self._source
        return source.rows_kept / max(source.rows_given, 1) if isinstance(source, Draws) else 0.0

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A `next` that waits in another thread raises `ClosedError`.

        It blocks and raises as `flush` does.
        """
        self._close(self._timeout)

    @gated
    def _close(self, timeout: float | None) -> None:
        """Close the loader. Updates that do not arrive in time stay in the client's queue."""
        if self._client.inherited:
            return
        self._closed.set()
        self._is_direct = self._may_bind = False
        self._lent = None
        if isinstance(self._source, Draws):
            self._source.close()
        if not self._client.closed:
            self._deliver(self._client.begin("the loader's last flush", timeout))

    def __enter__(self) -> "Loader":
        return self

    @gated
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
            return
        try:
            self._close(0.0)
        except ReplayError as error:
            if not issubclass(kind, SystemExit):  # which may stand for success, so the exit tries again
                self._backlog.discard(self._owner)
            log.warning("the loader's last updates were not delivered: %s", error)
