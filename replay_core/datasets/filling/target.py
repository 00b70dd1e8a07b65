"""The table's side of a load: the room that it has, what went in, and taking that back."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_core.api import Client
from replay_core.datasets.columns import leaves_of, size_of
from replay_core.datasets.filling.priorities import LoadPriorities
from replay_core.datasets.progress import ProgressLine
from replay_core.errors import InvalidInputError, ReplayError, UnavailableError, warn
from replay_core.spec.compression import Codecs, codec_for
from replay_core.spec.signature import Signature

_DELETE_KEYS = 2**18
_DELETE_SECONDS = 10.0
_LOST_SERVER_SECONDS = 1.0
_USUAL_COMPRESSION = 12  # of a camera's frames as JPEG
_ADVICE = "enlarge the table, or allow eviction with evict=True"


class LoadTarget:
    """The table that a load fills. It counts the items that go in, and remembers their keys.

    Attributes:
        info: The table as it was before the load.
        capacity: How many items the table can hold.
        room: How many items the load may add.
    """

    def __init__(
        self,
        client: Client,
        table: str,
        priorities: LoadPriorities,
        codecs: Codecs,
        evict: bool,
        shows_progress: bool | None,
        timeout: float | None,
    ) -> None:
        self.client = client
        self.table = table
        self.priorities = priorities
        self.codecs = codecs
        self.timeout = timeout
        self.bulk = client.bulk(table, timeout=timeout)
        self.info = client.info(table, timeout=timeout)
        self.signature = None if self.info.signature is None else Signature.of_spec(self.info.signature)
        self.count = 0
        self._deleted = 0
        self._evict = evict
        self._shows_progress = shows_progress
        self._has_begun = False
        self._shards = len(client.address) if isinstance(client.address, list) else 1
        self.capacity = min(self.info.max_size, self.info.limiter.most_items(self.info.max_size) * self._shards)
        self.room = math.inf if evict else self.capacity - self.info.size - self.info.pending_steps
        # Of each run of keys: its first item's number in the load, and its first key. So memory does not grow by item.
        self._runs = [np.empty((2, 0), np.int64)]

    def run(self, fill: Callable[[], None]) -> int:
        """Call `fill`, and return the number of items. If it fails, they are deleted."""
        try:
            fill()
            self._check_nothing_evicted()
            self.priorities.check_count(self.count)
            return self.count
        except BaseException as error:
            self._undo(error)
            raise

    def progress(self, total: int | None, unit: str = "rows", doing: str = "loading") -> ProgressLine:
        return ProgressLine(f"{doing} {self.table!r}", unit, total, self._shows_progress)

    def expect(self, items: int, item_bytes: int = 0) -> None:
        """Refuse a load of this many items before its first insert, if they cannot go in."""
        self.check_room(items, item_bytes=item_bytes)
        self.priorities.check_count(items)

    def admit(self, items: int, kept_rows: int = 0, batch: Any = None) -> None:
        """Check before a batch that brings the load to so many `items`. `kept_rows` like the batch's will stay."""
        self.check_room(items, so_far=True)
        if self._has_begun:
            self._check_nothing_evicted()
        elif kept_rows:
            self._warn_of_memory(kept_rows, batch)
        self._has_begun = True

    def check_room(self, items: int, *, so_far: bool = False, item_bytes: int = 0) -> None:
        info = self.info
        if items > self.room:
            amount = f"more than {self.room:,}" if so_far else f"{items:,}"
            places = f"{self.capacity:,} places"
            if taken := info.size + info.pending_steps:
                places += f", of which {taken:,} are taken"
            raise InvalidInputError(f"{amount} items do not fit table {self.table!r}, which has {places}: {_ADVICE}")
        if not self._evict and info.max_bytes is not None and items * item_bytes > info.max_bytes - info.bytes:
            raise InvalidInputError(
                f"{items * item_bytes:,} bytes do not fit table {self.table!r}, which holds {info.bytes:,} of its "
                f"max_bytes={info.max_bytes:,}: {_ADVICE}"
            )

    def _warn_of_memory(self, rows: int, batch: Any) -> None:
        """Warn if this many rows like those of `batch` may not fit the service's memory."""
        row_bytes = {name: size_of(column) / len(column) for name, column in leaves_of(batch).items()}
        raw = {name: size for name, size in row_bytes.items() if not codec_for(self.codecs, name)}
        coded_bytes = (sum(row_bytes.values()) - sum(raw.values())) / _USUAL_COMPRESSION
        needed = min(rows * (sum(raw.values()) + coded_bytes), self.info.max_bytes or math.inf)
        free = self.info.service_memory - self.info.service_bytes
        if needed <= free or not self.info.service_memory:  # its items then lie on disk
            return
        largest = max(raw, key=raw.__getitem__, default="")
        warn(
            f"the load into {self.table!r} may not fit in memory: {rows:,} rows take up to {needed / 1e9:,.1f} GB, and "
            f"the service has {free / 1e9:,.1f} GB. Keep images small with compress={{{largest!r}: "
            "rc.Jpeg()}, or keep the table on disk with the service's disk_dir"
        )

    def _check_nothing_evicted(self) -> None:
        """Refuse an eviction that could not be foreseen: by the size of compressed items, or by a full shard."""
        may_evict = self.info.max_bytes is not None or self._shards > 1
        if self._evict or not may_evict or self.info.max_times_sampled or not self._count_removed(self.timeout):
            return
        limit = "one of its shards" if self.info.max_bytes is None else f"its max_bytes={self.info.max_bytes:,}"
        raise InvalidInputError(f"the items do not fit table {self.table!r}: they filled {limit}: {_ADVICE}")

    def _count_removed(self, timeout: float | None) -> int:
        return self.client.info(self.table, timeout=timeout).num_removed - self.info.num_removed - self._deleted

    def delete(self, keys: np.ndarray) -> None:
        """Delete items of this load on purpose, so that they don't count as evicted."""
        self._deleted += self.client.delete(self.table, keys, timeout=self.timeout)

    def note(self, keys: np.ndarray) -> None:
        """Remember that these items went in."""
        if not len(keys):
            return
        if self._shards > 1:
            keys = np.sort(keys)
        is_one_run = keys[-1] - keys[0] == len(keys) - 1  # they rise
        starts = np.zeros(1, int) if is_one_run else np.append(0, np.flatnonzero(np.diff(keys) != 1) + 1)
        self._runs.append(np.array([self.count + starts, keys[starts]]))
        self.count += len(keys)

    def _undo(self, error: BaseException) -> None:
        """Take the items back, and say how that went: in our own error, or else in a warning if not all went well."""
        is_server_lost = isinstance(error, UnavailableError)
        if not self.count and not is_server_lost:
            return
        timeout = _LOST_SERVER_SECONDS if is_server_lost else _DELETE_SECONDS
        outcome = all_is_well = f"the {self.count:,} items that had gone in were taken back"
        stayed = gone = self.count
        try:
            for keys in self._keys():
                gone -= self.client.delete(self.table, keys, timeout=timeout)
                stayed -= len(keys)
            if gone:
                outcome += f", but for {gone:,} that were already evicted or used up"
            if (others := self._count_removed(timeout) - self.count) > 0:
                outcome += f"; {others:,} other items left the table meanwhile"
        except ReplayError as failure:
            if stayed:
                outcome = f"{stayed:,} of the {self.count:,} items that went in stayed, as deleting failed: {failure}"
        if is_server_lost:
            outcome += "; a last batch that the server did not confirm may have gone in too"
        if isinstance(error, ReplayError):
            error.inserted = stayed
            error.args = (f"{error}; {outcome}",)
        elif outcome != all_is_well:
            warn(f"the load into {self.table!r} failed: {outcome}")

    def _keys(self) -> Iterator[np.ndarray]:
        """The keys that went in, in pieces that fit one request."""
        first_numbers, first_keys = np.concatenate(self._runs, axis=1)
        for start in range(0, self.count, _DELETE_KEYS):
            numbers = np.arange(start, min(start + _DELETE_KEYS, self.count))
            runs = np.searchsorted(first_numbers, numbers, "right") - 1
            yield first_keys[runs] + numbers - first_numbers[runs]
