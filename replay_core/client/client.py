"""The calls on tables, the same whether the service is embedded, remote or sharded."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from replay_core.client import batches
from replay_core.client.draw_plan import DrawPlan, find_plan
from replay_core.client.handover import Handover, hand_over
from replay_core.client.inserting import Piece, TableRules
from replay_core.client.state import ClientState, check_name, check_renewal
from replay_core.client.summary import TableSummary, summarize
from replay_core.client.views import as_field_update
from replay_core.errors import InvalidInputError, NotFoundError, ReplayError
from replay_core.gate import gated, run_locked
from replay_core.limits import MAX_BATCH_ROWS, check_float, check_int, check_timeout
from replay_core.protocol import calls
from replay_core.protocol.calls import NO_KEYS, Action, Admission, Need, SampleResult, ServiceCall, Update
from replay_core.spec.batch import Batch
from replay_core.spec.compression import Codecs, check_codecs
from replay_core.spec.keys import as_keys, as_places, as_update
from replay_core.spec.kinds import Sequences
from replay_core.spec.selectors import Selector, check_sampler
from replay_core.spec.table import TableInfo
from replay_core.spec.views import View, Window, describe_view
from replay_core.storage.batches.reading import empty_block
from replay_core.waiting import Deadline

Result = TypeVar("Result")


class TableClient:
    """The calls on tables. Each first delivers what this client's writers and loaders hold.

    Safe to share between threads. Every `timeout` is in seconds; None waits for as long as the table needs.
    """

    def __init__(self, state: ClientState) -> None:
        self._state = state
        self._backend = state.backend
        self._plans: dict[tuple[Any, ...], DrawPlan] = {}  # of the last draws, by their arguments

    def insert(
        self,
        table: str,
        data: Any,
        *,
        priorities: Any = None,
        compress: Codecs | None = None,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Add items, and return their int64 keys. Blocks while the table's limiter holds inserts.

        The leading axis of every array in `data` counts the items. Where the signature has `None`, a field may also be
        a list of arrays or a `Ragged`. An error that cuts the call short tells in `inserted` how many items went in.

        Args:
            data: A nest of NumPy, torch, TensorFlow or JAX arrays. They are copied during the call.
            priorities: A number for each item, or one for all. By default the largest live priority.
            compress: Codecs by path, as in `{"obs/camera": rc.Jpeg()}`.

        Raises:
            SignatureError: The data does not fit the table's signature.
            WaitTimeoutError: The limiter held some items for the whole `timeout`.
        """
        inserts = self._backend.bound_inserts
        bound = inserts.get(table) if inserts and type(table) is str else None
        if bound is not None and compress is None and not self._state.backlog.entries:
            self._state.check_usable()
            if timeout is not None:
                check_timeout(timeout)
            if (keys := bound.insert(data, priorities)) is not None:
                return keys
        codecs = {} if compress is None else check_codecs(compress)
        return self._insert(table, lambda rules, codecs: rules.prepare(data, priorities, codecs), codecs, timeout)

    def insert_items(
        self,
        table: str,
        items: Sequence[Any],
        *,
        priorities: Any = None,
        compress: Codecs | None = None,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Add a list of single items, and return their keys. It blocks and raises as `insert` does.

        The items' lengths may differ where the signature has `None`.
        """
        codecs = check_codecs(compress)
        return self._insert(
            table, lambda rules, codecs: rules.prepare_items(items, priorities, codecs), codecs, timeout
        )

    @gated
    def _insert(
        self, table: str, prepare: Callable[[TableRules, Codecs], list[Piece]], codecs: Codecs, timeout: float | None
    ) -> np.ndarray:
        deadline = self._state.begin_in_order(f"insert into {table!r}", timeout, ends_lag=False)
        rules = self._state.rules(table, deadline)
        while True:
            keys = NO_KEYS
            try:
                try:
                    pieces = prepare(rules, {} if rules.stands_in else codecs)
                except InvalidInputError as error:
                    raise type(error)(f"table {table!r}: {error}") from None
                if rules.stands_in:
                    break
                keys = np.zeros(sum(len(pending) for pending, _ in pieces), np.int64)
                deadline.what = f"insert({len(keys)}) into {table!r}"
                inserter = self._backend.inserter()
                done = 0
                for pending, checked in pieces:
                    admission = Admission.CONTINUE if done else Admission.ASK
                    inserter.put(table, pending, checked, keys[done : done + len(pending)], deadline, admission)
                    done += len(pending)
                self._bind_insert(table, rules)
                return keys
            except ReplayError as error:
                error.inserted = int(np.count_nonzero(keys))
                if isinstance(error, InvalidInputError) and not error.inserted:
                    known = rules.info.signature, rules.stands_in
                    rules = self._state.rules(table, deadline, refresh=True)
                    if (rules.info.signature, rules.stands_in) != known:  # by another's first write, or a restart
                        continue
                elif len(keys):
                    error.args = (f"{error}; {error.inserted} of {len(keys)} items went in",)
                raise
        keys = self._insert_as_steps(table, rules, pieces, codecs, deadline)
        self._bind_insert(table, rules)
        return keys

    def _bind_insert(self, table: str, rules: TableRules) -> None:
        """After an insert, so that an embedded table may take the next ones straight from the caller's arrays."""
        if (inserts := self._backend.bound_inserts) is not None and rules.layout is not None:
            inserts.note(table, rules.layout)

    def _insert_as_steps(
        self, table: str, rules: TableRules, pieces: list[Piece], codecs: Codecs, deadline: Deadline
    ) -> np.ndarray:
        """That needs a writer, so `Client` does it."""
        raise NotImplementedError

    def sample(
        self,
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        beta: float = 0.4,
        normalize: str = "batch",
        view: View | None = None,
        sampler: Selector | None = None,
        pad: bool = True,
        packed: bool = False,
        lease: float | None = None,
        timeout: float | None = None,
        convert: Callable[[Batch], Batch] | None = None,
    ) -> Batch:
        """Draw a batch. Blocks until the table's limiter admits it, and with `whole=True` until a view is whole.

        Args:
            table: A name, or a mix: a dict of names and their rows in each minibatch. With a `batch_size`, the dict's
                values are shares of its last axis. The tables must give the same fields, n and gamma.
            batch_size: Rows, or a shape such as `(20, 256)`: 20 minibatches, each with its weights normalised.
            beta: `info.weight` is `(table_size * probability) ** -beta`, over its largest value.
            normalize: Where that largest value is sought: in the "batch", or in the "table" or tables.
            view: What a table of `Steps` gives of each drawn step; by default its `default_view`.
            sampler: Chooses this batch in place of the table's own. A table whose draws use items up refuses it.
            pad: Items of different lengths are padded with zeros to the longest. False raises `SignatureError`.
            packed: Pad nothing, and give each field that may vary as a `Ragged`.
            lease: The items are hidden from other draws, and go back to their place after that many seconds unless
                `ack` is given their keys. The table must give each item once, as a queue does.
            convert: Its result takes the batch's place. If it raises, a queue's items go back, as in `Loader.draw`.

        Raises:
            WaitTimeoutError: The table did not admit the batch in time. Nothing was taken from it.
            InvalidInputError: The table can never serve this batch, such as 11 rows from a queue of 10.
            SignatureError: The drawn items cannot be stacked. The error's `items` holds them.
        """
        plan = find_plan(self._plans, self._state, table, batch_size, view, normalize, lease, packed)
        beta = check_float("beta", beta)
        sampler = check_sampler(sampler)
        deadline = self._state.begin(plan.what, timeout)
        may_bind = plan.bound_shape and not packed and not self._state.backlog.lagging
        if may_bind and (drawn := plan.draw_bound(beta, sampler)):  # it takes no item away, and so needs no gate
            batch = batches.stack(drawn[0], drawn[1], view, plan.shape, None, pad)
            return batch if convert is None else convert(batch)
        if convert is None:
            return hand_over(self._sample, plan, beta, view, sampler, deadline, pad)
        return hand_over(lambda handover: convert(self._sample(handover, plan, beta, view, sampler, deadline, pad)))

    def sample_items(
        self,
        table: str | Mapping[str, float],
        batch_size: int | None = None,
        *,
        beta: float = 0.4,
        normalize: str = "batch",
        view: View | None = None,
        sampler: Selector | None = None,
        lease: float | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draw a batch whose `data` is a list of items, each with its own shapes. It blocks as `sample` does."""
        rows = None if batch_size is None else check_int("batch_size", batch_size)
        plan = find_plan(self._plans, self._state, table, rows, view, normalize, lease)
        deadline = self._state.begin(plan.what, timeout)
        return hand_over(self._sample, plan, check_float("beta", beta), view, check_sampler(sampler), deadline, None)

    @gated
    def _sample(
        self,
        handover: Handover,
        plan: DrawPlan,
        beta: float,
        view: View | None,
        sampler: Selector | None,
        deadline: Deadline,
        pad: bool | None,
    ) -> Batch:
        """The general way to a batch. Without a value for `pad`, it is a list of items."""
        if self._state.backlog.lagging:
            self._state.backlog.end_lag()
        declared = batches.declared_by(self._state, plan.tables, view, deadline) if plan.is_packed else None
        info, blocks = plan.draw(beta, sampler, deadline, handover)
        if pad is None:
            return batches.as_list(info, blocks, view)
        return batches.stack(info, blocks, view, plan.shape, declared, pad)

    @gated
    def _run(self, what: str, table: str, call: ServiceCall[Result], timeout: float | None) -> Result:
        """Make a call on a table, after all that is pending. `what` ends where the table's name goes."""
        return self._backend.run(call, self._state.begin_in_order(f"{what} {check_name(table)!r}", timeout))

    @gated
    def update_priorities(self, table: str, keys: Any, priorities: Any, *, timeout: float | None = None) -> int:
        """Set priorities, and return how many of the keys were live.

        The keys may have any shape. Key 0, which stands for a window's padding, is skipped. Among duplicate keys the
        last one wins.

        Raises:
            InvalidInputError: A priority is negative or not finite, or a key was truncated to 32 bits.
        """
        update = Update(check_name(table), *as_update(keys, priorities))
        deadline = self._state.begin_in_order("update_priorities", timeout)
        self._state.warn_of_unused_priorities((table,), deadline)
        return self._backend.run(calls.update((update,)), deadline)

    def update(
        self,
        table: str,
        keys: Any,
        values: Any,
        *,
        view: View | None = None,
        mask: Any = None,
        timeout: float | None = None,
    ) -> int:
        """Write new values into stored fields, and return how many of the keys were live. The later value wins.

        Args:
            values: Fields by path, such as `{"extras/state": h}`, or nested, with a row for each key. In a table of
                `Steps` they must be `mutable`; inserted items take any field of numbers. One whose length varies
                keeps its lengths, and is given as `insert` takes it, or padded with zeros.
            view: Gives the values their shape. Places that are padding are skipped.
            mask: The batch's `mask`, by which places are skipped whose steps have arrived only since the draw.
                Without it, an update that would write such a place is refused.

        Raises:
            InvalidInputError: A field cannot be written, or the update needs a `mask`.
            SignatureError: A value has the wrong shape or dtype.
        """
        if mask is None and type(values) is dict and (bound := self._state.by_key(table, keys, timeout)):
            shape = table, describe_view(view), len(keys), tuple(values)
            if (live := run_locked(bound.lock, bound.write, shape, keys, tuple(values.values()))) is not None:
                return live
        return self._update(table, keys, values, view, mask, timeout)

    @gated
    def _update(self, table: str, keys: Any, values: Any, view: View | None, mask: Any, timeout: float | None) -> int:
        if mask is not None and not isinstance(view, (Sequences, Window)):
            raise InvalidInputError("mask= goes with a Sequences or a Window view; to skip rows, leave their keys out")
        flat, fields = as_field_update(keys, values, mask, functools.partial(self._state.has_field, [table], timeout))
        update = Update(table, flat, action=Action.WRITE, fields=fields, view=describe_view(view))
        live = self._run("update of", table, calls.update([update]), timeout)
        if mask is None and (bound := self._state.by_key(table, keys, None)):
            bound.note_by_key((table, update.view, len(keys), tuple(field.name for field in fields)))
        return live

    def ack(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """End the leases of items that have been dealt with, and return how many of the keys were leased.

        The items are then gone for good.
        """
        return self._run("ack in", table, calls.update([Update(table, as_keys(keys), action=Action.ACK)]), timeout)

    def nack(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """Put items back in their place at once, and return how many of the keys this client still held."""
        return self._run("nack in", table, calls.update([Update(table, as_keys(keys), action=Action.NACK)]), timeout)

    def renew(self, table: str, keys: Any, *, lease: float, timeout: float | None = None) -> int:
        """Let this client's leases end `lease` seconds from now, and return how many of the keys it still held."""
        update = Update(table, as_keys(keys), action=Action.RENEW, seconds=check_renewal(lease))
        return self._run("renew in", table, calls.update([update]), timeout)

    def get(
        self, table: str, keys: Any, *, view: View | None = None, packed: bool = False, timeout: float | None = None
    ) -> Batch:
        """The items with these keys, in that order. No counter moves, and all weights are 1.

        Raises:
            NotFoundError: One of the keys is not live.
        """
        if not packed and (bound := self._state.by_key(table, keys, timeout)):
            found = run_locked(bound.lock, bound.read, (table, describe_view(view), len(keys), ()), keys)
            if found is not None:
                return batches.stack(found[0], found[1:], view)
        return self._get(table, keys, view, packed, timeout)

    @gated
    def get_items(self, table: str, keys: Any, *, view: View | None = None, timeout: float | None = None) -> Batch:
        """The items with these keys, as a list in which each has its own shapes. It raises as `get` does."""
        found = self._fetch(table, as_keys(keys), view, timeout)
        return batches.as_list(batches.info_of(found.info), found.data, view)

    @gated
    def _get(self, table: str, keys: Any, view: View | None, packed: bool, timeout: float | None) -> Batch:
        found = self._fetch(table, as_keys(keys), view, timeout)
        if not packed and (bound := self._state.by_key(table, keys, None)):
            bound.note_by_key((table, describe_view(view), len(keys), ()))
        if not found.data and view is None:
            signature = self._state.rules(table, self._state.begin(f"get from {table!r}", timeout)).signature
            found.data = [empty_block(signature)] if signature else []
        return self._stack(table, found, view, packed, timeout)

    def _fetch(self, table: str, keys: np.ndarray, view: View | None, timeout: float | None) -> SampleResult:
        """The items with these keys, which must all be live."""
        found = self._run("get from", table, calls.fetch(table, keys, describe_view(view)), timeout)
        if found.places is not None:
            dead = np.delete(keys, found.places)
            raise NotFoundError(
                f"table {table!r} has no item with key {dead[0]} ({len(dead)} of the keys are not live)"
            )
        return found

    @gated
    def _stack(self, table: str, found: SampleResult, view: View | None, packed: bool, timeout: float | None) -> Batch:
        info = batches.info_of(found.info)
        if not found.data:  # nothing has come yet that would tell the fields
            return Batch(info, None)
        if not packed:
            return batches.stack(info, found.data, view)
        deadline = self._state.begin(f"get from {table!r}", timeout)
        return batches.stack(info, found.data, view, declared=batches.declared_by(self._state, [table], view, deadline))

    def keys(self, table: str, *, at: Any = None, view: View | None = None, timeout: float | None = None) -> np.ndarray:
        """The live keys, oldest first; over shards, shard by shard.

        Args:
            at: Integers of any shape. It gives `keys(table)[at]` without listing the other keys.
            view: With `whole=True`, only the steps whose view is whole count.
        """
        bound = self._state.by_key(table, at, timeout) if view is None else None
        if bound and (keys := run_locked(bound.lock, bound.keys_at, table, at)) is not None:
            return keys
        if at is None:
            return self._run("keys of", table, calls.keys(table, describe_view(view)), timeout)
        places = as_places(at)
        keys = self._run("keys of", table, calls.keys(table, describe_view(view), places.reshape(-1)), timeout)
        return keys.reshape(places.shape)

    def scan(
        self,
        table: str,
        *,
        batch_size: int = 1024,
        view: View | None = None,
        packed: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Batch]:
        """The items that are live now, in batches, oldest first. Items removed meanwhile are left out.

        So are the steps that a view with `whole=True` would not draw.
        """
        size = check_int("batch_size", batch_size, 1, MAX_BATCH_ROWS)
        text = describe_view(view)
        keys = self.keys(table, view=view, timeout=timeout)
        fetches = (calls.fetch(table, keys[start : start + size], text) for start in range(0, len(keys), size))
        results = (self._run("scan of", table, fetch, timeout) for fetch in fetches)
        return (self._stack(table, found, view, packed, timeout) for found in results if found.info.shape[1])

    @gated
    def can_sample(
        self,
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        view: View | None = None,
        sampler: Selector | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Whether `sample` would return now without waiting. From one table, `batch_size` is 1 by default."""
        if isinstance(table, Mapping) or isinstance(batch_size, Sequence):
            rows = find_plan(self._plans, self._state, table, batch_size).row_counts
        else:
            rows = {check_name(table): 1 if batch_size is None else check_int("batch_size", batch_size)}
        needs = [Need(name, count, True, describe_view(view), check_sampler(sampler)) for name, count in rows.items()]
        deadline = self._state.begin_in_order(f"can_sample of {', '.join(map(repr, rows))}", timeout)
        self._state.backlog.sampling_thread = threading.get_ident()
        statuses = self._backend.run(calls.status(needs, ()), deadline)
        return all(status.drawable >= need.rows for need, status in zip(needs, statuses))

    def can_insert(self, table: str, count: int = 1, *, timeout: float | None = None) -> bool:
        """Whether an insert of `count` items would go in now without waiting."""
        (status,) = self._run("can_insert of", table, calls.status([Need(table, sampling=False)], ()), timeout)
        return status.room >= check_int("count", count)

    def delete(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """Remove items, and return how many there were. Dead keys are skipped.

        A deleted step is no longer drawn, but the views of other steps still show it.
        """
        return self._run("delete from", table, calls.delete(table, as_keys(keys)), timeout)

    @gated
    def clear(self, table: str, *, timeout: float | None = None) -> None:
        """Remove all items and reset the limiter. The signature stays."""
        self._run("clear of", table, calls.clear(table), timeout)
        self._state.clears += 1

    @overload
    def info(self, table: str, *, timeout: float | None = None) -> TableInfo: ...

    @overload
    def info(self, table: None = None, *, timeout: float | None = None) -> dict[str, TableInfo]: ...

    @gated
    def info(self, table: str | None = None, *, timeout: float | None = None) -> TableInfo | dict[str, TableInfo]:
        """The settings and state of one table or, without a name, of all tables by name."""
        names = [] if table is None else [check_name(table)]
        infos = self._backend.run(calls.describe(names), self._state.begin_in_order("info", timeout))
        return {info.name: info for info in infos} if table is None else infos[0]

    @gated
    def summary(self, table: str, *, timeout: float | None = None) -> TableSummary:
        """The table's fields, fill and bytes, with histograms of priority and of age in inserts.

        A notebook shows it as HTML. No counter moves.
        """
        return summarize(self._backend, table, self._state.begin_in_order(f"summary of {check_name(table)!r}", timeout))
