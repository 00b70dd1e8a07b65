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
from replay_core.client.handover import Handover, hand_over
from replay_core.client.mix import BatchMix
from replay_core.client.state import ClientState, check_renewal
from replay_core.client.views import as_field_update, finish_block
from replay_core.errors import ClosedError, InvalidInputError, ReplayError, log
from replay_core.gate import gated, run_locked
from replay_core.limits import check_float, check_int, check_lease, check_timeout
from replay_core.loader.draws import Draws
from replay_core.loader.epochs import Epochs
from replay_core.loader.forms import BatchForms
from replay_core.loader.options import LoaderOptions, Tables, with_defaults
from replay_core.loader.schedules import Schedule, mix_schedule
from replay_core.loader.updates import from_jax, priority_update
from replay_core.loader.views import BatchView, ViewSchedule
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, Need, Update
from replay_core.spec.batch import Batch, MixedInfo, SampleInfo
from replay_core.spec.keys import as_keys
from replay_core.spec.selectors import check_sampler
from replay_core.spec.signature import Signature
from replay_core.storage.batches.reading import Block, finish
from replay_core.waiting import Deadline, TimedLock

Result = TypeVar("Result")
_MAX_PENDING_ENTRIES = 1024
_STATE_VERSION = 2  # version 1 lacks `read_ahead`
_MOST_KEYS_AT_ONCE = 2**13  # more are queued, and the engine takes them in pieces
_INT64 = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)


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
        self,
        client: ClientState,
        table: Tables,
        batch_size: int | Sequence[int] | None,
        options: LoaderOptions,
    ) -> None:
        options = with_defaults(options)
        self.step = check_int("start_step", options["start_step"], 0)  # the batch count of the next batch
        self._mixes = mix_schedule(table, batch_size, self.step)
        mix = self._mixes.at(self.step)
        self.tables: tuple[str, ...] = mix.tables
        self.batch_shape: tuple[int, ...] = mix.shape
        num_batches = options["num_batches"]
        self._end = math.inf if num_batches is None else self.step + check_int("num_batches", num_batches, 0)
        self._client = client
        self._timeout = check_timeout(options["timeout"])
        self._max_lag = check_int("max_lag", options["max_lag"], 0)
        self._betas = Schedule(options["beta"], functools.partial(check_float, "beta"))
        self._samplers = Schedule(options["sampler"], check_sampler)
        self._fixed_weighing = None  # beta and the sampler, unless one of them changes
        if self._betas.is_fixed and self._samplers.is_fixed:
            self._fixed_weighing = self._betas.at(0), self._samplers.at(0)
        self._views = ViewSchedule(options["view"])
        self._packed = options["packed"]
        self._may_differ = options["pad"] or self._packed  # whether the items of a batch may differ in length
        self._is_steady = self._views.is_fixed and self._mixes.is_fixed and not self._packed  # one plan serves all
        self._lease = options["lease"]
        self._source = _open_source(client, mix, options, self.step)
        self._what = mix.what
        self._is_mixed = mix.mixed
        self._owner = UpdateOwner(mix.tables)
        self._backlog = client.backlog
        self._turn = TimedLock()  # among the threads that draw
        self._rows = 0
        self._lent: tuple[Batch, Callable[[], bool]] | None = None  # what `borrow` returns, and what refills it
        self._lending = TimedLock()  # among the threads that convert that batch
        self._owes_priority_check = False
        self._has_checked_priorities = False
        closed = self._closed = threading.Event()
        self._cancelled = lambda: closed.is_set() or client.closed
        weakref.finalize(self, client.deliver_in_background, self._owner).atexit = False
        client.add_loader(self)

    def __repr__(self) -> str:
        is_closed = self._closed.is_set() or self._client.closed
        state = "closed" if is_closed else f"{self._backlog.count(self._owner)} updates pending"
        return (
            f"<replay_core.Loader of {list(self.tables)}, batches of {self.batch_shape}, at step {self.step}, {state}>"
        )

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        """Blocks until the limiter admits the batch."""
        step = self.step
        try:
            if self._source.shape and (batch := self._turn.try_run(self._draw_bound)):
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
            if borrow and self._lent is None and self._source.shape:
                self._lent = self._lend()
            if borrow and self._lent is not None:  # such a draw uses no item up
                converted = self._lending.try_run(lambda: [convert(self.borrow())])
                if converted:
                    return converted[0]
            if self._source.shape and (batch := self._turn.try_run(self._draw_bound)):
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
            is_pending = self._backlog.entries or self._owner.refusals or self._owes_priority_check
            if self._lent is not None and not is_pending and step < self._end:
                batch, refill = self._lent
                self._client.check_usable()
                if refill():
                    self.step = step + 1
                    return batch
                self._lent = None
        except BaseException:
            self._step_back(step)
            raise
        if self._lent is None and self._source.shape:
            self._lent = self._lend()
        return next(self)

    def _lend(self) -> tuple[Batch, Callable[[], bool]] | None:
        """None unless the draw is bound, and its arrays are the batch as they are."""
        if not self._is_steady or self._fixed_weighing is None:
            return None
        if self._views.is_in_use or self._is_mixed or len(self.batch_shape) > 1:
            return None
        draws: Any = self._client.backend.bound_draws
        bound = draws and draws.get(self._source.shape)
        if not bound or (lent := bound.lend(*self._fixed_weighing)) is None:
            return None
        info, block, refill = lent
        return Batch(info, block.signature.nest(block.arrays)), refill

    def _draw_bound(self) -> Batch | None:
        """A draw that takes no item away and waits for nothing, so it needs no gate, hand-over or deadline."""
        if not self._is_steady or self.step >= self._end or self._owner.refusals or self._owes_priority_check:
            return None
        self._client.check_usable()
        if self._backlog.entries and not self._backlog.deliver_at_once():
            return None
        source: Any = self._source
        beta, sampler = self._fixed_weighing or (self._betas.at(self.step), self._samplers.at(self.step))
        drawn = self._backlog.draw_bound(source.shape, beta, sampler)
        if drawn is None:
            return None
        info, block = drawn
        batch = self._finish(source.plan.with_tables(info) if self._is_mixed else info, block, self._views.latest, ())
        self.step += 1
        return batch

    @gated
    def _next(self, handover: Handover) -> Batch:
        deadline = self._begin(self._what, self._timeout)
        if self._owes_priority_check:
            self._check_priorities_count(deadline)
        with self._turn.taken(lambda: deadline.next_slice("another thread is using the loader")):
            try:
                if self.step >= self._end:
                    raise StopIteration
                view = self._views.at(self.step)
                declared = batches.declared_by(self._client, self.tables, view.view, deadline) if self._packed else ()
                info, block = self._read(view.text, deadline, handover)
            except StopIteration:
                self._deliver(deadline)
                raise
            batch = self._finish(info, block, view, declared)
            handover.undos.append(functools.partial(self._step_back, self.step))
            self.step += 1
            return batch

    def _read(self, view: str, deadline: Deadline, handover: Handover) -> tuple[SampleInfo | MixedInfo, Block]:
        if isinstance(self._source, Epochs):
            return self._source.next(self._owner, view, deadline, handover)
        step = self.step
        mix = self._mixes.at(step)
        return self._source.next(
            self._owner, mix, view, self._samplers.at(step), self._betas.at(step), deadline, handover
        )

    def _finish(
        self, info: SampleInfo | MixedInfo, block: Block, view: BatchView, declared: Sequence[Signature]
    ) -> Batch:
        if self._views.is_in_use:
            block = finish_block(block, view.view)
            self._views.note_batch(view, info.key, block)
        if self._packed or not block.is_plain:
            if not self._may_differ:
                batches.check_unpadded(block)
            block = finish(block, self._packed, declared)
        self._rows += len(info.key)
        batch = tuple.__new__(Batch, (info, block.signature.nest(block.arrays)))
        return batch if len(self.batch_shape) == 1 else batches.reshape(batch, block, self.batch_shape)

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
        if self._source.shape and self._has_checked_priorities and not self._max_lag and self._apply(keys, priorities):
            return
        self._queue_priorities(keys, priorities)

    @gated
    def _queue_priorities(self, keys: Any, priorities: Any) -> None:
        self._check_open()
        self._backlog.add(priority_update(self._owner, keys, priorities), self._max_lag)
        if not self._has_checked_priorities:
            self._check_priorities_count(None)
        self._flush_if_many()

    def _apply(self, keys: Any, priorities: Any) -> bool:
        """Update an embedded table now, if nothing is pending and the values are valid arrays on the host."""
        backlog = self._backlog
        if type(keys) is not np.ndarray or type(priorities) is not np.ndarray or backlog.entries or backlog.lagging:
            return False
        self._client.check_usable()
        engine: Any = self._client.backend.engine
        if priorities.dtype is _FLOAT32:
            priorities = priorities.astype(np.float64)
        if keys.ndim > 1 and keys.shape == priorities.shape:
            keys = keys.ravel()
            priorities = priorities.ravel()
        try:
            for table in self.tables:
                set_priorities = engine.tables[table].set_priorities
                if len(keys) > _MOST_KEYS_AT_ONCE or run_locked(engine.lock, set_priorities, keys, priorities) < 0:
                    return False
        except TypeError:  # the kernel takes only flat arrays of int64 and float64
            return False
        return True

    def _check_priorities_count(self, deadline: Deadline | None) -> None:
        self._owes_priority_check = False  # so that a check that fails holds up no later batch
        self._has_checked_priorities = self._client.warn_of_unused_priorities(self.tables, deadline)
        self._owes_priority_check = not self._has_checked_priorities

    @gated
    def update(self, keys: Any, values: Any, *, mask: Any = None) -> None:
        """Write new values into stored fields, as `Client.update` does. It arrives as `update_priorities` does.

        The values have the shape that the keys' batch had, and the places that it masked are skipped. A batch that
        the loader no longer remembers may need its `mask`.
        """
        self._check_open()
        flat, fields = as_field_update(
            keys, values, mask, functools.partial(self._client.has_field, self.tables, self._timeout)
        )
        fields, view = self._views.as_given(keys, flat, fields, self.step)
        of_items = self._source.plan.of_items if isinstance(self._source, Draws) else ()
        updates = [
            Update(table, flat, action=Action.WRITE, fields=fields, view="" if table in of_items else view)
            for table in self.tables
        ]
        self._backlog.add(QueuedUpdate(self._owner, updates))
        self._flush_if_many()

    def ack(self, keys: Any) -> int:
        """End the leases of items that have been dealt with, at once. Returns how many of the keys were leased."""
        return self._change_leases(keys, Action.ACK)

    def nack(self, keys: Any) -> int:
        """Put items back in their place, at once. Returns how many of the keys this client still held."""
        return self._change_leases(keys, Action.NACK)

    def renew(self, keys: Any, *, lease: float | None = None) -> int:
        """Let leases end `lease` seconds from now, by default the loader's own. Returns how many were still held."""
        return self._change_leases(keys, Action.RENEW, check_renewal(self._lease if lease is None else lease))

    @gated
    def _change_leases(self, keys: Any, action: Action, seconds: float = 0.0) -> int:
        deadline = self._begin(f"the loader's {action.name.lower()}", self._timeout)
        keys = as_keys(keys)
        self._backlog.deliver(deadline)
        self._backlog.raise_errors()  # the items' results may be what a failed writer has lost
        updates = [Update(table, keys, action=action, seconds=seconds) for table in self.tables]
        return self._client.backend.run(calls.update(updates), deadline)

    def _flush_if_many(self) -> None:
        if len(self._backlog.entries) > _MAX_PENDING_ENTRIES:
            self._backlog.deliver(self._begin("the loader's update", self._timeout))

    @gated
    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table.

        Raises:
            WaitTimeoutError: The `timeout`, by default the loader's own, ran out. The updates are still sent.
            InvalidInputError: The table refused one of the updates.
        """
        deadline = self._begin("the loader's flush", self._timeout if timeout is None else timeout)
        self._deliver(deadline)
        if self._owes_priority_check:
            self._check_priorities_count(deadline)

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
        signature = self._forms(deadline).signature()
        return None if signature is None else signature.spec()

    @gated
    def example(self, *, stored: bool = False) -> Batch:
        """A batch like the next, for a compiler to trace with. Nothing is drawn, and no counter moves.

        It holds zeros or, with `stored`, copies of the newest item. It waits for the signature, or for that item.
        """
        deadline = self._begin("the loader's example", self._timeout)
        while (batch := self._forms(deadline).example(self.batch_shape, self._packed, stored)) is None:
            self._client.backend.await_rows(Need(self.tables[0], 1), "no table has an item yet", deadline)
        return batch

    def _forms(self, deadline: Deadline) -> BatchForms:
        self._backlog.deliver(deadline)
        return BatchForms(self._client, self.tables, self._is_mixed, self._views.at(self.step), deadline)

    @gated
    def count_batches(self) -> float:
        """How many batches all of `epochs` would give if they started now; `math.inf` for a loader that samples.

        Raises `InvalidInputError` if the table holds too few items for an epoch.
        """
        if not isinstance(self._source, Epochs):
            return math.inf
        deadline = self._begin("the loader's count", self._timeout)
        self._backlog.deliver(deadline)
        return self._source.count_batches(self._views.at(self.step).text, deadline)

    @gated
    def state_dict(self) -> dict[str, Any]:
        """Where this loader stands, as plain numbers and strings. It never waits.

        It has the batch count, and either the place in the epochs or the keys that were read ahead.
        """
        source = self._source
        place = source.place() if isinstance(source, Epochs) else None
        read_ahead = None if isinstance(source, Epochs) else source.describe()
        return {"version": _STATE_VERSION, "step": self.step, "epochs": place, "read_ahead": read_ahead}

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
        if isinstance(self._source, Epochs):
            self._source.go_to(state["epochs"])
        else:
            self._source.resume(state.get("read_ahead"))
        self.step = step

    @property
    def hit_rate(self) -> float:
        """The share of rows so far that read-ahead had ready."""
        return self._source.rows_kept / max(self._rows, 1)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A `next` that waits in another thread raises `ClosedError`.

        It blocks and raises as `flush` does.
        """
        self._close(self._timeout)

    @gated
    def _close(self, timeout: float | None) -> None:
        """Updates that do not arrive in time stay in the client's queue."""
        if self._client.inherited:
            return
        self._closed.set()
        self._source.close()
        self._lent = None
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


def _open_source(client: ClientState, mix: BatchMix, options: LoaderOptions, start_step: int) -> Draws | Epochs:
    by_table = batches.wants_floor(options["normalize"])
    prefetch = options["prefetch"]
    if prefetch is not None and not isinstance(prefetch, bool):
        prefetch = check_int("prefetch", prefetch, 0) > 0
    epochs = options["epochs"]
    drop_last = options["drop_last"]
    seed = options["seed"]
    lease = options["lease"]
    if epochs is None:
        if drop_last or seed is not None:
            raise InvalidInputError("drop_last and seed go with epochs=; sampling is seeded by the table")
        return Draws(client, mix, prefetch, by_table, check_lease(lease), bool(options["packed"]))
    if lease is not None:
        raise InvalidInputError("lease= goes with sampling; epochs= reads items without taking them")
    if options["sampler"] is not None:
        raise InvalidInputError("sampler= goes with sampling; epochs= gives every item once")
    count = epochs if epochs == math.inf else check_int("epochs", epochs)
    seed = None if seed is None else check_int("seed", seed, 0)
    return Epochs(client, mix, count, drop_last, seed, start_step)
