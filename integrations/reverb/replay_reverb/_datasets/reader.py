"""One pass over a dataset, in NumPy: what is drawn, when the pass ends, and what the data must look like."""

import collections
import dataclasses
import itertools
import logging
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import replay_core as rc
from replay_core.interrupts import gated
from replay_reverb import _items
from replay_reverb._client_cache import TableSettings, port_of
from replay_reverb._items import INFO_FIELDS, Rows
from replay_reverb._specs import LeafSpec, describe

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_TURN_SECONDS = 0.01
_NOTICE_SECONDS = 10.0
_LAPSE_SECONDS = 2.0  # a reader that is still being asked tries again well within this
_BLOCKED_SAMPLE = re.compile(r"sample\((\d+)\)")

# The reader of each live iterator, by a number that a graph can carry. It is changed and copied in single steps.
readers: dict[int, "TableReader"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class TableSource:
    """What a dataset reads. A row is an item or, with `timesteps`, a step of one."""

    address: Any  # this and `table` may be tensors until an iterator is made
    table: Any
    structure: Any  # of a row's data
    specs: tuple[LeafSpec, ...]  # of that structure's leaves
    timesteps: bool
    timeout: float  # for the limiter, in seconds
    max_items: float
    batched: bool = False  # or else each row is drawn by itself, and leaves without a leading axis
    drop_remainder: bool = False
    in_runs: bool = False  # rows that are drawn together may differ in shape, and leave in runs of like ones
    takes_turns: bool = False  # other readers share the thread, so a wait must not hold them up

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether all rows are sure to have the same shapes."""
        return all(spec.shape is not None and None not in spec.shape for spec in self.specs)


class TableReader:
    """Draws `rows` rows at a time when it is asked. It never waits long, so TensorFlow can cancel between two polls.

    `batch_limits` holds the largest batch of each table, so that the readers of one dataset look it up once.

    Attributes:
        ready: The batches to hand over. Taking one is a single step, so Ctrl-C at any other loses nothing.
        waiting_since: When the table began to hold up the next batch, or None.
    """

    _last_delivery = -math.inf  # by any reader

    def __init__(self, client: rc.Client, source: TableSource, rows: int, batch_limits: dict[Any, float]) -> None:
        self.ready: collections.deque[Rows] = collections.deque()
        self.waiting_since: float | None = None
        self._client = client
        self._source = source
        self._rows = rows
        self._batch_limits = batch_limits
        self._parts: collections.deque[Rows] = collections.deque()  # checked, and waiting for the rest of their batch
        self._items_left = source.max_items
        self._longest_item = 0  # in steps
        self._one_at_a_time = False
        self._inserted_at_timeout = -1
        self._asked_for = 0  # items, at the last try
        self._last_try = -math.inf
        self._deadline = math.inf
        self._next_notice = math.inf

    @gated
    def poll(self) -> None:
        """Tries to get a batch `ready`. If none is and the reader is not waiting either, the pass is over."""
        if not self.ready:
            while count := self._items_wanted():
                self._draw(count)
                if self.waiting_since is not None:
                    return
            self._close_batch()
        TableReader._last_delivery = time.monotonic()

    def _items_wanted(self) -> int:
        """How many items to draw next. 0 once the batch is whole, or the pass is over."""
        source = self._source
        missing = self._rows - sum(len(part[0]) for part in self._parts)
        if missing <= 0:
            return 0
        if self._one_at_a_time or (source.timesteps and not self._longest_item):
            missing = 1  # the first item of timesteps tells how long one is
        elif source.timesteps:
            missing = math.ceil(missing / self._longest_item)
        elif source.drop_remainder and missing > self._items_left:
            return 0  # items that would only be dropped stay in their table
        return int(min(missing, self._items_left))

    def _draw(self, count: int) -> None:
        """One try, which begins a wait, or ends it unless the table holds it up."""
        if self.waiting_since is None:
            self.waiting_since = time.monotonic()
            self._deadline = self.waiting_since + self._source.timeout
            self._next_notice = self.waiting_since + _NOTICE_SECONDS
        try:
            self._asked_for = int(min(count, self._batch_limit()))
            timeout = min(max(self._deadline - time.monotonic(), 0.0), self._poll_seconds())
            self._last_try = time.monotonic()
            batches = _items.draw(self._client, self._source.table, self._asked_for, timeout)
        except (rc.UnavailableError, rc.WaitTimeoutError) as error:
            now = time.monotonic()
            if isinstance(error, rc.UnavailableError):
                self._deadline = now + self._source.timeout  # only the limiter can end the pass
            elif now >= self._deadline:
                self._on_timeout(count)
                self.waiting_since = None
            if self.waiting_since is not None and now >= self._next_notice:
                _log.warning("a dataset has waited %.0f s; at its last try, %s", now - self.waiting_since, error)
                self._next_notice = now + 2 * (now - self.waiting_since)
            return
        self.waiting_since = None
        self._keep(batches)

    def _batch_limit(self) -> float:
        """The most items to draw at once. Looking that up also checks the table's signature."""
        source = self._source
        key = (source.address, source.table)
        if key not in self._batch_limits:
            table = TableSettings(self._client.info(source.table, timeout=_POLL_SECONDS))
            if table.specs:
                _check_signature(source.table, source.specs, table.specs)
            self._batch_limits[key] = table.largest_safe_batch()
        return self._batch_limits[key]

    def _poll_seconds(self) -> float:
        if not self._source.takes_turns:
            return _POLL_SECONDS
        if TableReader._last_delivery > self._last_try:
            return 0.0
        return _TURN_SECONDS  # every reader is held up, so don't spin

    def _on_timeout(self, count: int) -> None:
        """Ends the pass, unless the table can still serve a part of the batch.

        Reverb's timeout is for each item, so a batch that the table can serve in part is not yet the end.
        """
        source = self._source
        if count > 1 and self._client.can_sample(source.table):
            if source.timesteps or not source.drop_remainder:
                self._one_at_a_time = True
                return
            inserted = self._client.info(source.table).num_inserted
            if inserted != self._inserted_at_timeout:
                self._inserted_at_timeout = inserted
                return
        self._items_left = 0

    def _keep(self, batches: list[rc.Batch]) -> None:
        """Turns what was drawn into checked rows. If any fails the check, the draw is dropped."""
        source = self._source
        self._items_left -= self._asked_for
        parts = [_items.as_rows(batch, source.timesteps) for batch in batches]
        for batch, part in zip(batches, parts):
            _check_data(source.table, source.specs, part[INFO_FIELDS:])
            self._longest_item = max(self._longest_item, len(part[0]) // len(batch.info.key))
        self._parts += parts

    def _close_batch(self) -> None:
        """Moves a batch's rows, or those that there are at the end of the pass, to `ready`."""
        source = self._source
        self._one_at_a_time = False
        batch = []
        missing = self._rows
        while missing and self._parts:
            part = self._parts.popleft()
            if len(part[0]) > missing:  # both are copies, since TensorFlow may write into what it is given
                self._parts.appendleft([field[missing:].copy() for field in part])
                part = [field[:missing].copy() for field in part]
            batch.append(part)
            missing -= len(part[0])
        if not batch or (missing and source.drop_remainder):
            return
        if not source.batched:
            self.ready.append([field[0, ...] for field in batch[0]])
        elif len(batch) == 1:
            self.ready.append(batch[0])
        else:
            runs = [_join(*run) for _, run in itertools.groupby(batch, _row_shapes)]
            if len(runs) > 1 and not source.in_runs:
                first, second = map(_row_shapes, runs[:2])
                raise ValueError(f"items that differ cannot share a batch: they have the shapes {first} and {second}")
            self.ready += runs

    def awaited_items(self, address: str, table: str) -> int:
        """How many items the reader waits for in that table of this process's server. 0 if none."""
        source = self._source
        is_waiting = self.waiting_since is not None and time.monotonic() < self._last_try + _LAPSE_SECONDS
        is_that_table = source.table == table and port_of(source.address) == port_of(address)
        return self._asked_for if is_waiting and is_that_table else 0


def smallest_awaited_batch(address: str, state: rc.TableInfo) -> int:
    """The fewest items that a reader waits for in that table of this process's server. 0 if none waits.

    A waiting Reverb dataset takes items one by one, and `Table.can_sample` and `can_insert` show that. Ours takes none
    until its whole batch can be drawn, so those two must know of it. The server knows of the readers in any process,
    but not between two of their polls. This process's are known exactly.
    """
    sizes = [int(match[1]) for match in map(_BLOCKED_SAMPLE.match, state.waiting) if match]
    sizes += [reader.awaited_items(address, state.name) for reader in readers.copy().values()]
    return min(filter(None, sizes), default=0)


def _row_shapes(part: Rows) -> list[tuple[int, ...]]:
    return [field.shape[1:] for field in part[INFO_FIELDS:]]


def _join(*parts: Rows) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return [np.concatenate(field) for field in zip(*parts)]


# Programs match on the messages below, so they are worded as Reverb's are.


def _check_signature(table: str, requested: Sequence[LeafSpec], signature: Sequence[LeafSpec]) -> None:
    if len(requested) != len(signature):
        raise ValueError(
            f"Inconsistent number of tensors requested from table '{table}'.  "
            f"Requested {len(requested)} tensors, but table signature shows {len(signature)} tensors."
        )
    for index, (want, have) in enumerate(zip(requested, signature)):
        if not have.admits(want.shape, want.dtype):
            raise ValueError(
                f"Requested incompatible tensor at flattened index {index} from table '{table}'.  "
                f"Requested (dtype, shape): {want}.  Signature (dtype, shape): {have}."
            )


def _check_data(table: str, specs: Sequence[LeafSpec], data: Rows) -> None:
    if len(specs) != len(data):
        raise ValueError(
            f"Inconsistent number of tensors received from table '{table}'.  "
            f"Specification has {len(specs)} tensors, but data coming from the table shows {len(data)} tensors."
        )
    for index, (spec, column) in enumerate(zip(specs, data)):
        if not spec.admits(column.shape[1:], column.dtype):
            raise ValueError(
                f"Received incompatible tensor at flattened index {index} from table '{table}'.  Specification has "
                f"(dtype, shape): {spec}.  Tensor has (dtype, shape): {describe(column.shape[1:], column.dtype)}."
            )
