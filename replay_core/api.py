"""The client that users hold, and the ways to get one. The work of its calls is done in `client/`."""

import functools
import html
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from replay_core.client import batches, by_key
from replay_core.client.draw_plan import DrawPlan, find_plan
from replay_core.client.handover import hand_over
from replay_core.client.inserter import put_pieces
from replay_core.client.signals import save_on_signals
from replay_core.client.state import ClientState, check_name, check_renewal
from replay_core.client.stats import stats_of
from replay_core.client.summary import TableSummary, summarize
from replay_core.client.table_rules import Piece, TableRules
from replay_core.errors import InvalidInputError, ReplayError, log
from replay_core.gate import gated, refuse_reentry, run_locked
from replay_core.limits import (
    MAX_BATCH_ROWS,
    MAX_VERSION,
    check_float,
    check_int,
    check_path,
    check_timeout,
    check_variable_name,
)
from replay_core.loader.loader import Loader
from replay_core.loader.options import LoaderOptions, Tables
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, Need, Update
from replay_core.spec.batch import Batch
from replay_core.spec.compression import Codecs, check_codecs
from replay_core.spec.keys import as_keys, as_places, as_update
from replay_core.spec.selectors import Selector, check_sampler
from replay_core.spec.table import Table, TableInfo
from replay_core.spec.views import View, describe_view
from replay_core.waiting import Deadline

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from replay_core.checkpoint.checkpointer import EmbeddedEnding
    from replay_core.spec.kinds import ItemKind
    from replay_core.writers.bulk import BulkAccess
    from replay_core.writers.env.writer import EnvWriter
    from replay_core.writers.trajectory.writer import TrajectoryWriter

Address = str | Callable[[], str]
_NOTEBOOK_SECONDS = 1.0
_NOTEBOOK_TABLES = 20


class Client:
    """A client of a replay service: embedded, from `local`, or remote, from `connect`. Threads may share it.

    A call first delivers what this client's writers and loaders hold, and then waits for the service. A call that can
    also wait for a limiter says so. Every `timeout` is in seconds: None waits for as long as it takes, and 0 tries
    once.

    A remote client pickles as its address. Its token goes along to another process, and never into a file.

    Any call may raise the errors below. Each method lists only those that are particular to it.

    Raises:
        InvalidInputError: An argument was refused, and nothing has changed.
        NotFoundError: There is no such table.
        WaitTimeoutError: The `timeout` ran out.
        UnavailableError: The server did not answer in time. It may still have carried the call out.
        AuthenticationError: The server refused the token, or its certificate is not trusted.
        OutOfMemoryError: The client or the service ran out of memory.
        ClosedError: The client is closed, or this process is a forked child.
        ReplayError: A writer of this client has failed in the background.
    """

    def __init__(self, state: ClientState, address: Any = None, options: Mapping[str, Any] | None = None) -> None:
        self._state = state
        self._backend = state.backend
        self._plans: dict[Any, DrawPlan] = {}  # of the last draws, by their arguments
        self._address = address
        self._options = dict(options or {})
        self._ending: EmbeddedEnding | None = None  # of an embedded service with a checkpoint folder

    @property
    def address(self) -> Any:
        """What `connect` was given; None if the service is embedded."""
        return self._address

    @property
    def token(self) -> str | None:
        """What `connect` was given, or found in REPLAY_CORE_TOKEN; None if there is none."""
        return self._options.get("token")

    # The calls on tables.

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
        bound_calls = self._backend.bound
        bound = bound_calls.inserts.get(table) if bound_calls and type(table) is str else None
        if bound is not None and compress is None and not self._state.backlog.entries:
            self._state.check_usable()
            if timeout is not None:
                check_timeout(timeout)
            if (keys := bound.insert(data, priorities)) is not None:
                return keys
        return self._insert(table, TableRules.prepare, data, priorities, compress, timeout)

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
        return self._insert(table, TableRules.prepare_items, items, priorities, compress, timeout)

    @gated
    def _insert(
        self,
        table: str,
        prepare: Callable[[TableRules, Any, Any, Codecs], list[Piece]],
        data: Any,
        priorities: Any,
        compress: Codecs | None,
        timeout: float | None,
    ) -> np.ndarray:
        """The general way in. Data that is refused is tried again if the table is not as this client knew it."""
        state = self._state
        codecs = {} if compress is None else check_codecs(compress)
        deadline = state.begin_in_order(f"insert into {table!r}", timeout, ends_lag=False)
        rules = state.rules(table, deadline)
        while True:
            try:
                try:
                    pieces = prepare(rules, data, priorities, {} if rules.stands_in else codecs)
                except InvalidInputError as error:
                    raise type(error)(f"table {table!r}: {error}") from None
                if not rules.stands_in:
                    keys = put_pieces(self._backend.inserter(), table, pieces, deadline)
                break
            except InvalidInputError as error:
                known = rules.info.signature, rules.stands_in
                if error.inserted:
                    raise
                rules = state.rules(table, deadline, refresh=True)  # another's first write or a restart may change them
                if (rules.info.signature, rules.stands_in) == known:
                    raise
        if rules.stands_in:
            from replay_core.writers.env.finished import insert_as_steps

            keys = insert_as_steps(state, table, rules, pieces, codecs, deadline)
        if (bound := self._backend.bound) is not None and rules.layout is not None:
            bound.note_insert(table, rules.layout)  # the next ones may then go straight from their arrays
        return keys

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
            return hand_over(plan.sample, beta, view, sampler, deadline, pad)
        return hand_over(lambda handover: convert(plan.sample(handover, beta, view, sampler, deadline, pad)))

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
        return hand_over(plan.sample, check_float("beta", beta), view, check_sampler(sampler), deadline, None)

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
        if mask is None and type(values) is dict and (bound := self._state.bound_calls(table, keys, timeout)):
            shape = table, describe_view(view), len(keys), tuple(values)
            if (live := run_locked(bound.lock, bound.write, shape, keys, tuple(values.values()))) is not None:
                return live
        return by_key.update(self._state, table, keys, values, view, mask, timeout)

    def ack(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """End the leases of items that have been dealt with, and return how many of the keys were leased.

        The items are then gone for good.
        """
        update = Update(table, as_keys(keys), action=Action.ACK)
        return self._state.run("ack in", table, calls.update([update]), timeout)

    def nack(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """Put items back in their place at once, and return how many of the keys this client still held."""
        update = Update(table, as_keys(keys), action=Action.NACK)
        return self._state.run("nack in", table, calls.update([update]), timeout)

    def renew(self, table: str, keys: Any, *, lease: float, timeout: float | None = None) -> int:
        """Let this client's leases end `lease` seconds from now, and return how many of the keys it still held."""
        update = Update(table, as_keys(keys), action=Action.RENEW, seconds=check_renewal(lease))
        return self._state.run("renew in", table, calls.update([update]), timeout)

    def get(
        self, table: str, keys: Any, *, view: View | None = None, packed: bool = False, timeout: float | None = None
    ) -> Batch:
        """The items with these keys, in that order. No counter moves, and all weights are 1.

        Raises:
            NotFoundError: One of the keys is not live.
        """
        if not packed and (bound := self._state.bound_calls(table, keys, timeout)):
            found = run_locked(bound.lock, bound.read, (table, describe_view(view), len(keys), ()), keys)
            if found is not None:
                return batches.stack(found[0], found[1:], view)
        return by_key.get(self._state, table, keys, view, packed, timeout)

    @gated
    def get_items(self, table: str, keys: Any, *, view: View | None = None, timeout: float | None = None) -> Batch:
        """The items with these keys, as a list in which each has its own shapes. It raises as `get` does."""
        found = by_key.fetch_live(self._state, table, keys, view, timeout)
        return batches.as_list(batches.info_of(found.info), found.data, view)

    def keys(self, table: str, *, at: Any = None, view: View | None = None, timeout: float | None = None) -> np.ndarray:
        """The live keys, oldest first; over shards, shard by shard.

        Args:
            at: Integers of any shape. It gives `keys(table)[at]` without listing the other keys.
            view: With `whole=True`, only the steps whose view is whole count.
        """
        bound = self._state.bound_calls(table, at, timeout) if view is None else None
        if bound and (keys := run_locked(bound.lock, bound.keys_at, table, at)) is not None:
            return keys
        if at is None:
            return self._state.run("keys of", table, calls.keys(table, describe_view(view)), timeout)
        places = as_places(at)
        keys = self._state.run("keys of", table, calls.keys(table, describe_view(view), places.reshape(-1)), timeout)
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
        results = (self._state.run("scan of", table, fetch, timeout) for fetch in fetches)
        live = (found for found in results if found.info.shape[1])
        return (by_key.stack(self._state, table, found, view, packed, timeout) for found in live)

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
        (status,) = self._state.run("can_insert of", table, calls.status([Need(table, sampling=False)], ()), timeout)
        return status.room >= check_int("count", count)

    def delete(self, table: str, keys: Any, *, timeout: float | None = None) -> int:
        """Remove items, and return how many there were. Dead keys are skipped.

        A deleted step is no longer drawn, but the views of other steps still show it.
        """
        return self._state.run("delete from", table, calls.delete(table, as_keys(keys)), timeout)

    @gated
    def clear(self, table: str, *, timeout: float | None = None) -> None:
        """Remove all items and reset the limiter. The signature stays."""
        self._state.run("clear of", table, calls.clear(table), timeout)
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

    def stats(self, table: str, *, fields: str | Sequence[str] | None = None, timeout: float | None = None) -> Any:
        """The `FieldStats` of each numeric field, nested as a step or an item is: `stats["action"].mean`.

        It scans the items that are live now, and counts each step once. No counter moves.

        Args:
            fields: Paths of fields or groups, such as "obs/state". By default all but images.
            timeout: For each wait for the service.

        Raises:
            InvalidInputError: The table is empty or flexible, or holds written `Sequences` that overlap.
        """
        scan = functools.partial(self.scan, table, packed=True, timeout=timeout)
        return stats_of(self.info(table, timeout=timeout), scan, fields)

    # Loaders and writers.

    @gated
    def loader(
        self,
        table: Tables,
        batch_size: int | Sequence[int] | None = None,
        **options: "Unpack[LoaderOptions]",
    ) -> Loader:
        """An iterator of fresh batches. `LoaderOptions` documents the options.

        Making it waits for no items. `Loader` says when its calls wait.

        Args:
            table: As for `sample`. A mix, or any of its shares, may also be a function of the batch count. Such shares
                are rounded to whole rows.
            batch_size: As for `sample`.
        """
        return Loader(self._state, table, batch_size, options)

    @gated
    def env_writer(
        self,
        items: "Mapping[str, ItemKind]",
        *,
        env: Any = None,
        num_envs: int | None = None,
        autoreset: Any = None,
        priority: Callable[[Any], Any] | None = None,
        compress: bool | Sequence[str] | Codecs | None = True,
        max_buffer_bytes: int = 2**25,
        flush_interval: float = 0.05,
        timeout: float | None = None,
    ) -> "EnvWriter":
        """A writer that turns the steps of a vector environment into items. `EnvWriter` documents the options."""
        from replay_core.writers.env.writer import EnvWriter

        return EnvWriter(
            self._state, items, env=env, num_envs=num_envs, autoreset=autoreset, priority=priority, compress=compress,
            max_buffer_bytes=max_buffer_bytes, flush_interval=flush_interval, timeout=timeout,
        )  # fmt: skip

    @gated
    def trajectory_writer(
        self,
        keep: int,
        *,
        bulk: bool = False,
        compress: Codecs | None = None,
        max_buffer_bytes: int = 2**28,
        flush_interval: float = 0.05,
        timeout: float | None = None,
    ) -> "TrajectoryWriter":
        """A writer whose items may take any steps of any columns. `TrajectoryWriter` documents the options."""
        from replay_core.writers.trajectory.writer import TrajectoryWriter

        return TrajectoryWriter(
            self._state, keep, bulk=bulk, compress=compress, max_buffer_bytes=max_buffer_bytes,
            flush_interval=flush_interval, timeout=timeout,
        )  # fmt: skip

    def bulk(self, table: str, *, timeout: float | None = None) -> "BulkAccess":
        """The inserts and reads on which `load` and `export` are built. Making it waits for nothing.

        They deal in the table's stored forms, which may change between releases.
        """
        from replay_core.writers.bulk import BulkAccess

        return BulkAccess(self._state, table, timeout)

    # The calls on the whole service.

    @gated
    def publish(self, name: str, nest: Any, *, timeout: float | None = None) -> int:
        """Make a copy of a nest of arrays, such as a learner's weights, the newest under this name. It needs no table.

        Returns its version: 1, 2, and so on.
        """
        deadline = self._state.begin_in_order(f"publish of {check_variable_name(name)!r}", timeout)
        return self._state.variables.publish(name, nest, deadline)

    @gated
    def latest(self, name: str, *, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest version under this name, and a copy of its nest. Blocks until there is one after `newer_than`.

        It is never older than one that this client has had. One that it has had is not fetched again.

        Raises:
            WaitTimeoutError: No such version was published in time.
        """
        newer_than = check_int("newer_than", newer_than, 0, MAX_VERSION)
        what = f"latest({check_variable_name(name)!r}, newer_than={newer_than})"
        return self._state.variables.latest(name, newer_than, self._state.begin_in_order(what, timeout))

    @gated
    def checkpoint(self, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> Any:
        """Save all tables, and return the checkpoint's path on the server; over shards, a list of paths.

        An embedded client may name a folder instead of using `checkpoint_dir`. That folder then holds all that
        `restore=path` needs, and a later save to it replaces the earlier one.

        It blocks until the checkpoint is on disk. Other calls go on meanwhile.

        Raises:
            CheckpointError: The service has no checkpoint folder, or the save failed. Earlier checkpoints stand.
            WaitTimeoutError: The `timeout` ran out, and the save was abandoned.
        """
        folder = None if path is None else check_path("path", path)
        deadline = self._state.begin("checkpoint", timeout)
        self._state.deliver_all(deadline)
        saved = self._backend.checkpoint(folder, deadline)
        self._state.backlog.raise_errors()  # only now, since a writer's failure is no reason to lose the rest
        return saved

    def checkpoint_on_signal(self, *signals: int, path: str | os.PathLike[str] | None = None) -> None:
        """Save a checkpoint when one of these signals arrives, SIGTERM by default, and then let the signal take effect.

        The program goes on while the save runs. Afterwards the signal's earlier handler is called or, without one, the
        process ends as it would have. Call this on the main thread. `path` is as for `checkpoint`.

        Raises:
            CheckpointError: There is neither a `path` nor a `checkpoint_dir`.
        """
        folder = None if path is None else check_path("path", path)
        self._state.check_usable()
        self._backend.check_can_save(folder)
        first_state = weakref.ref(self._state)  # its loaders and writers may outlive the client
        client = weakref.ref(self)  # which has another state after `take_over`

        def save() -> None:
            for state in (first_state(), getattr(client(), "_state", None)):
                if state is not None and not state.closed:
                    Client(state).checkpoint(folder)
                    return

        save_on_signals(signals or (signal.SIGTERM,), save)

    def close(self, *, checkpoint: bool = True) -> None:
        """Close this client's writers and loaders, which flushes them, and then the client. Embedded tables go.

        An embedded service with a `checkpoint_dir` first saves what has changed, unless `checkpoint` is false.
        Ctrl-C, or a save that fails, leaves the client open, with nothing lost.

        Raises:
            CheckpointError: The last save failed.
            UnavailableError: Items or updates could not be delivered to a server that is away.
        """
        self._close(None, checkpoint)

    @gated
    def _close(self, kind: type[BaseException] | None, checkpoint: bool) -> None:
        """Close the client. With an exception of this `kind` on its way, wait for no table and log what is left."""
        state = self._state
        if state.closed or state.inherited:
            return
        refuse_reentry()
        errors = state.finish(kind)
        for error in errors if kind is not None else ():
            log.warning("the client was closed with work undelivered: %s", error)
        if self._ending is not None:
            self._ending.close(save=checkpoint)
            self._ending = None
        state.close()
        if errors and kind is None:
            raise errors[-1]

    @gated
    def take_over(self, other: "Client") -> None:
        """Close these embedded tables, with their writers and loaders, and go on with those of `other`.

        So a restore can replace the tables of a client that others hold. `other` is closed afterwards. It blocks and
        raises as `close` does.

        Raises:
            InvalidInputError: One of the two clients is not embedded, or they are the same.
        """
        if not isinstance(other, Client) or other is self or not (self._state.embedded and other._state.embedded):
            raise InvalidInputError(f"take_over needs two embedded clients, got {self!r} and {other!r:.200}")
        other._state.check_usable()
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        other.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._close(kind, checkpoint=True)

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_embedded()
        from replay_core.client import tokens  # it loads gRPC

        options = dict(self._options)
        return Client._unpickle, (self._address, options, *tokens.for_pickle(options.pop("token")))

    @classmethod
    def _unpickle(cls, address: Any, options: dict[str, Any], token: str | None, reference: str | None) -> "Client":
        """Connect a client that was pickled. Pickles name this method, so it must not be renamed."""
        from replay_core.client import tokens

        return connect(address, token=tokens.from_pickle(token, reference), **options)

    def __copy__(self) -> "Client":
        self._refuse_embedded()
        return connect(self._address, **self._options)

    def __deepcopy__(self, memo: object) -> "Client":
        return self.__copy__()

    def _refuse_embedded(self) -> None:
        if self._address is None:
            raise InvalidInputError(
                "an embedded client cannot go to another process: serve the tables with rc.Server and use rc.connect"
            )

    def __repr__(self) -> str:
        """The address or the tables. It asks no server, so it never waits."""
        where = "embedded" if self._address is None else f"of {self._address}"
        if self._state.closed:
            where += ", closed"
        elif self._backend.engine is not None and not self._state.inherited:
            where += f", tables {list(self._backend.engine.tables)}"
        return f"<replay_core.Client {where}>"

    def _repr_html_(self) -> str | None:
        """For notebooks: each table's summary, or the plain form if they can't be had at once."""
        try:
            names = list(self.info(timeout=_NOTEBOOK_SECONDS))[:_NOTEBOOK_TABLES]
            parts = [self.summary(name, timeout=_NOTEBOOK_SECONDS)._repr_html_() for name in names]
        except ReplayError:
            return None
        return "<hr>".join([html.escape(repr(self)), *parts])


def local(
    tables: Iterable[Table],
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: float | None = None,
    keep_checkpoints: int = 3,
    restore: str | os.PathLike[str] | None = None,
    disk_dir: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of tables that live in this process. It opens no socket. `Server` documents the options.

    It returns once any checkpoint is restored. On a machine's first run, it also waits for the kernels to compile.

    Raises:
        InvalidInputError: Two tables have one name, or an option is refused.
        CheckpointError: The folder is in use, no checkpoint in it is good, or the checkpoint conflicts with `tables`.
    """
    from replay_core.checkpoint.checkpointer import Checkpointer, EmbeddedEnding
    from replay_core.client.embedded import Embedded

    checkpointer = Checkpointer.start(tables, checkpoint_dir, checkpoint_interval, keep_checkpoints, restore, disk_dir)
    backend = Embedded(checkpointer)
    client = Client(ClientState(backend))
    if checkpointer.home is not None:
        client._ending = EmbeddedEnding(
            checkpointer, client._state, lambda: backend.run(calls.status((), ()), Deadline("close"))
        )
    return client


def open_checkpoint(path: str | os.PathLike[str], *, disk_dir: str | os.PathLike[str] | None = None) -> Client:
    """An embedded client over a checkpoint, or over the newest good one of a folder, with the saved table settings.

    The data is read into memory, or into `disk_dir`. The checkpoint's folder is neither locked nor written to, so a
    running server's may be opened.

    Raises:
        CheckpointError: There is no good checkpoint at `path`.
    """
    from replay_core.checkpoint.checkpointer import Checkpointer, await_dropped_services
    from replay_core.checkpoint.restore import restore
    from replay_core.client.embedded import Embedded

    folder = None if disk_dir is None else check_path("disk_dir", disk_dir)
    await_dropped_services()
    engine = restore(check_path("path", path), None, folder).engine
    return Client(ClientState(Embedded(Checkpointer(engine))))


def connect(
    address: Address | Sequence[Address],
    *,
    token: str | None = None,
    tls: bool | str | os.PathLike[str] = False,
    transport: str = "auto",
    same_host: bool = True,
    connect_timeout: float | None = 60.0,
    on_shard_down: str = "warn",
) -> Client:
    """A client of a server, or of a list of servers as one sharded service. It connects at its first call.

    Args:
        address: "host:port", or a function that returns it and is asked again at each reconnection.
        token: By default that in the variable REPLAY_CORE_TOKEN, if any. It never crosses the wire.
        tls: True to trust the system's authorities, or the path of a PEM file of those to trust.
        transport: "auto" takes the fastest way that works: the server's Unix socket if it is on this host, else a
            direct TCP connection, else gRPC. "tcp" and "grpc" force one.
        same_host: False is the same as `transport="grpc"`.
        connect_timeout: How long a call without a timeout of its own waits for a server that is away.
        on_shard_down: "warn" goes on over the other shards; "raise" makes the call wait for it and then fail.

    Raises:
        InvalidInputError: An address or an option is malformed. A server that is away shows only at the first call.
    """
    from replay_core.client.remote.backend import Remote
    from replay_core.client.remote.sessions import Endpoint
    from replay_core.protocol.credentials import find_token

    options: dict[str, Any] = {
        "token": find_token(token),
        "tls": tls,
        "transport": transport,
        "same_host": same_host,
        "connect_timeout": connect_timeout,
    }
    if on_shard_down not in ("warn", "raise"):
        raise InvalidInputError(f"on_shard_down must be 'warn' or 'raise', got {on_shard_down!r}")
    if isinstance(address, (list, tuple)):
        from replay_core.client.sharded.backend import Sharded

        shards = Sharded([Remote(Endpoint(each, **options)) for each in address], tolerant=on_shard_down == "warn")
        return Client(ClientState(shards), list(address), {**options, "on_shard_down": on_shard_down})
    return Client(ClientState(Remote(Endpoint(address, **options))), address, options)  # type: ignore[arg-type]
