"""One pass over a dataset, in NumPy: what is drawn, when the pass ends, and what the data must look like."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import replay_core as rc
from replay_reverb._connection import signature_of
from replay_reverb._items import count_steps, leaves_of
from replay_reverb._specs import Spec, describe
from replay_reverb._table_info import largest_safe_batch
from replay_reverb.client import Client

Rows = list[np.ndarray[Any, Any]]  # the fields of `SampleInfo` and then the data, each with a leading axis

_log = logging.getLogger(__name__)
_POLL_SECONDS, _NOTICE_SECONDS = 0.25, 10.0
_INFO_FIELDS = 5


@dataclasses.dataclass(frozen=True)
class Request:
    """What a dataset asks for. A row is an item or, with `timesteps`, a step of one."""

    specs: tuple[Spec, ...]  # of one row
    timesteps: bool
    timeout: float  # for the limiter, in seconds
    max_items: float
    rows: int = 1
    drop_remainder: bool = False


class Reader:
    """Draws nothing until it is asked, and never waits long, so that TensorFlow can cancel between two calls."""

    def __init__(self, client: Client, table: str, request: Request) -> None:
        self._native, self._table, self._request = client._native, table, request
        self._items_left = request.max_items
        self._parts: list[Rows] = []  # drawn, and not handed over
        self._rows = 0
        self._longest = 0  # item seen, in steps
        self._most = 0.0  # items to a request; 0 until the table has been looked at
        self._singly = False
        self._inserted = -1  # the table's count when time last ran out
        self._deadline = self._notice = math.inf
        self.waiting_since: float | None = None

    def read(self) -> Rows | None:
        """The next batch, or an empty list at the end. None means that the table has yet to admit it."""
        request = self._request
        while self._rows < request.rows and (count := self._items_wanted()):
            if self.waiting_since is None:
                now = self.waiting_since = time.monotonic()
                self._deadline, self._notice = now + request.timeout, now + _NOTICE_SECONDS
            try:
                self._draw(count)
            except rc.UnavailableError as error:
                self._deadline = time.monotonic() + request.timeout  # only the limiter can end the pass
                self._note_wait(error)
                return None
            except rc.WaitTimeoutError as error:
                if time.monotonic() < self._deadline:
                    self._note_wait(error)
                    return None
                self._on_timeout(count)
            self.waiting_since = None
        return self._take()

    def _items_wanted(self) -> int:
        request, missing = self._request, self._request.rows - self._rows
        if request.timesteps:
            missing = math.ceil(missing / self._longest) if self._longest else 1
        elif request.drop_remainder and missing > self._items_left:
            return 0  # items that would only be dropped stay in their table
        return int(min(1 if self._singly else missing, self._items_left))

    def _draw(self, count: int) -> None:
        if not self._most:
            info = self._native.info(self._table, timeout=_POLL_SECONDS)
            if signature := signature_of(info):
                _check_signature(self._table, self._request.specs, signature.flat)
            self._most = largest_safe_batch(info)
        count = int(min(count, self._most))
        timeout = min(max(self._deadline - time.monotonic(), 0.0), _POLL_SECONDS)
        try:
            info, data = self._native.sample(self._table, count, pad=False, timeout=timeout)
            parts = [[*_info_of(info), *leaves_of(data)]]
        except rc.SignatureError as error:
            if not self._request.timesteps:
                self._items_left -= count
                raise
            info, items = error.items
            fields = _info_of(info)
            parts = [
                [*(field[row : row + 1] for field in fields), *(leaf[None] for leaf in leaves_of(item))]
                for row, item in enumerate(items)
            ]
        self._items_left -= count
        for part in map(self._steps_of, parts) if self._request.timesteps else parts:
            _check_data(self._table, self._request.specs, part[_INFO_FIELDS:])
            self._parts.append(part)
            self._rows += len(part[0])

    def _steps_of(self, items: Rows) -> Rows:
        data = items[_INFO_FIELDS:]
        steps = count_steps([column[0, ...] for column in data])
        self._longest = max(self._longest, steps)
        return [field.repeat(steps) for field in items[:_INFO_FIELDS]] + [
            column.reshape(len(column) * steps, *column.shape[2:]) for column in data
        ]

    def _note_wait(self, reason: Exception) -> None:
        now = time.monotonic()
        if self.waiting_since is not None and now >= self._notice:
            waited = now - self.waiting_since
            _log.warning("a dataset has waited %.0f s; at its last try, %s", waited, reason)
            self._notice = now + 2 * waited

    def _on_timeout(self, count: int) -> None:
        """Reverb's timeout is for each item, so a batch that the table can serve in part is not yet the end."""
        if count == 1 or not self._native.can_sample(self._table):
            self._items_left = 0
        elif self._request.timesteps or not self._request.drop_remainder:
            self._singly = True
        else:
            before, self._inserted = self._inserted, self._native.info(self._table).num_inserted
            if before == self._inserted:
                self._items_left = 0

    def _take(self) -> Rows:
        wanted, parts = self._request.rows, self._parts
        rows, self._parts, self._rows, self._singly = self._rows, [], 0, False
        if rows == 0 or (rows < wanted and self._request.drop_remainder):
            return []
        whole = parts[0] if len(parts) == 1 else [np.concatenate(field) for field in zip(*parts)]
        if rows <= wanted:
            return whole
        self._parts, self._rows = [[field[wanted:] for field in whole]], rows - wanted
        return [field[:wanted].copy() for field in whole]


def _info_of(info: rc.SampleInfo) -> Rows:
    times = info.times_sampled.astype(np.int32)
    return [info.key.view(np.uint64), info.probability, info.table_size, info.priority, times]


# Programs match on the messages below, so they are worded as Reverb's are.


def _check_signature(table: str, requested: Sequence[Spec], signature: Sequence[Spec]) -> None:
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


def _check_data(table: str, specs: Sequence[Spec], data: Rows) -> None:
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
