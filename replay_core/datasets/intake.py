"""The table's side of a load: the room that it has, what went in, and taking that back."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_core.client.backend import PendingItems
from replay_core.client.client import TableClient
from replay_core.client.inserting import TableRules
from replay_core.datasets import ragged
from replay_core.datasets.columns import count_rows, map_leaves
from replay_core.errors import InvalidInputError, ReplayError, SignatureError, UnavailableError, warn
from replay_core.protocol.calls import Admission
from replay_core.spec import tree
from replay_core.spec.signature import Signature

_DELETE_KEYS = 2**18
_DELETE_SECONDS = 10.0
_INTERRUPT_GRACE = 0.25
_ADVICE = "enlarge the table, or allow eviction with evict=True"


class Intake:
    """A context manager: if its block fails, the items that it was told of are deleted."""

    def __init__(self, client: TableClient, table: str, evict: bool, timeout: float | None) -> None:
        self.client, self.table, self.timeout, self._evict = client, table, timeout, evict
        self.info = info = client.info(table, timeout=timeout)
        self._shards = len(address) if isinstance(address := getattr(client, "address", None), list) else 1
        self._capacity = min(info.max_size, info.limiter.most_items(info.max_size) * self._shards)
        self.room = math.inf if evict else self._capacity - info.size
        self.count = 0
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []  # first keys and lengths, so memory does not grow by item

    def check_room(self, items: int, *, so_far: bool = False, item_bytes: int = 0) -> None:
        info = self.info
        if items > self.room:
            held = f", of which {info.size:,} are taken" if info.size else ""
            amount = f"more than {self.room:,}" if so_far else f"{items:,}"
            raise InvalidInputError(
                f"{amount} items do not fit table {self.table!r}, which has {self._capacity:,} places{held}: {_ADVICE}"
            )
        if not self._evict and info.max_bytes is not None and items * item_bytes > info.max_bytes - info.bytes:
            raise InvalidInputError(
                f"{items * item_bytes:,} bytes do not fit table {self.table!r}, which holds {info.bytes:,} of its "
                f"max_bytes={info.max_bytes:,}: {_ADVICE}"
            )

    def check_nothing_evicted(self) -> None:
        """For what cannot be foreseen: the size of compressed items, and how items spread over shards."""
        may_evict = self.info.max_bytes is not None or self._shards > 1
        if may_evict and not self._evict and not self.info.max_times_sampled and self._removed():
            limit = "one of its shards" if self.info.max_bytes is None else f"its max_bytes={self.info.max_bytes:,}"
            raise InvalidInputError(f"the items do not fit table {self.table!r}: they filled {limit}: {_ADVICE}")

    def _removed(self) -> int:
        return self.client.info(self.table, timeout=self.timeout).num_removed - self.info.num_removed

    def note(self, keys: np.ndarray) -> None:
        if len(keys):
            keys = np.sort(keys) if self._shards > 1 else keys
            starts = np.append(0, np.flatnonzero(np.diff(keys) != 1) + 1)
            self._runs.append((keys[starts], np.diff(starts, append=len(keys))))
            self.count += len(keys)

    def insert(self, data: Any, priorities: Any, declared: Signature | None) -> None:
        """`declared` is the dataset's own signature, which tells the axes that vary."""
        state = self.client._state
        rules = state.rules(self.table, state.begin(f"load into {self.table!r}", self.timeout))
        try:
            loads = _prepare(rules, data, priorities, declared)
        except InvalidInputError as error:
            raise type(error)(f"table {self.table!r}: {error}") from None
        for pending, checked in loads:
            self.check_room(self.count + len(pending), so_far=True)
            keys = np.zeros(len(pending), np.int64)
            with _interrupt_held() as interrupted:
                deadline = state.begin(f"load into {self.table!r}", self.timeout, lambda: state.closed or interrupted())
                try:
                    state.backend.inserter().put(self.table, pending, checked, keys, deadline, Admission.BULK)
                finally:
                    self.note(keys if keys.all() else keys[keys != 0])

    def __enter__(self) -> "Intake":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        in_doubt = isinstance(error, UnavailableError)
        if error is None or not (self.count or in_doubt):
            return
        stayed, outcome = self._take_back(1.0 if in_doubt else _DELETE_SECONDS)
        if in_doubt:
            outcome += "; a last batch that the server did not confirm may have gone in too"
        if isinstance(error, ReplayError):
            error.inserted, error.args = stayed, (f"{error}; {outcome}",)
        elif outcome != self._all_back():  # the user's own error, or Ctrl-C, is passed on as it is
            warn(f"the load into {self.table!r} failed: {outcome}")

    def _all_back(self) -> str:
        return f"the {self.count:,} items that had gone in were taken back"

    def _take_back(self, timeout: float) -> tuple[int, str]:
        handled = deleted = 0
        try:
            for keys in self._keys():
                deleted += self.client.delete(self.table, keys, timeout=timeout)
                handled += len(keys)
            removed = self.client.info(self.table, timeout=timeout).num_removed - self.info.num_removed - self.count
        except ReplayError as error:
            if stayed := self.count - handled:
                return (
                    stayed,
                    f"{stayed:,} of the {self.count:,} items that went in stayed, as deleting failed: {error}",
                )
            removed = 0
        outcome = self._all_back()
        if deleted < self.count:
            outcome += f", but for {self.count - deleted:,} that were already evicted or used up"
        return 0, outcome + (f"; {removed:,} other items left the table meanwhile" if removed > 0 else "")

    def _keys(self) -> Iterator[np.ndarray]:
        pending, count = [], 0
        for index, (firsts, lengths) in enumerate(self._runs, 1):
            pending.append(np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum()))
            count += len(pending[-1])
            if count >= _DELETE_KEYS or index == len(self._runs):
                yield np.concatenate(pending)
                pending, count = [], 0


def _prepare(
    rules: TableRules, data: Any, priorities: Any, declared: Signature | None
) -> list[tuple[PendingItems, np.ndarray]]:
    if not any(map(ragged.is_ragged, tree.flatten(data)[1])):
        return [rules.prepare(data, priorities)]
    count, signature = count_rows(data), rules.signature or declared
    checked = rules.check_priorities(priorities, count)
    if signature is not None and ragged.varies_in_length_only(signature):
        return [(ragged.PendingRagged.of(signature, tree.flatten_as(signature.node, data)), checked)]
    if not rules.is_final:
        raise SignatureError(
            "these items differ in shape, so the table needs flexible=True, or a signature with None for such axes"
        )

    def alone(row: int) -> Any:
        return map_leaves(lambda column: column[row][None] if ragged.is_ragged(column) else column[row : row + 1], data)

    return [(rules.prepare(alone(row), None)[0], checked[row : row + 1]) for row in range(count)]


@contextlib.contextmanager
def _interrupt_held() -> Iterator[Callable[[], bool]]:
    """Put Ctrl-C off until the block ends, or items could go in whose keys nobody learns.

    Yields a function that says when a wait has to give up.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield bool
        return
    pressed: list[float] = []
    signal.signal(signal.SIGINT, lambda *_: pressed.append(time.monotonic()))
    try:
        yield lambda: bool(pressed) and time.monotonic() - pressed[0] > _INTERRUPT_GRACE
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt from None
