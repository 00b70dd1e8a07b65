"""Reverb's client."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tree

import replay_core as rc
from replay_reverb import _items
from replay_reverb._client_cache import ClientCache, reverb_errors, seconds
from replay_reverb._item_writer import ItemWriter
from replay_reverb._rules import StructuredWriter
from replay_reverb._specs import as_array
from replay_reverb._step_layout import StepLayout
from replay_reverb._step_writer import Writer
from replay_reverb._table_info import served_table_info
from replay_reverb.reverb_types import TableInfo
from replay_reverb.trajectory_writer import TrajectoryWriter

__all__ = ["Client", "Writer"]

# The bounds of a block of items that `sample` draws in one request.
_BLOCK_ITEMS = 256
_BLOCK_BYTES = 2**22
_BLOCK_SECONDS = 0.01


class Client:
    """A client of the server at `"host:port"`. Threads may share it, and it pickles as its address.

    A call waits for a server that is not up yet, and says so in the log.
    """

    _last_change = -math.inf  # when any client of this process last changed priorities or removed items

    def __init__(self, server_address: str) -> None:
        self._server_address = server_address
        self._cache = ClientCache(server_address)
        self._native = self._cache.native
        self._empty_layout = StepLayout()  # where its trajectory writers start
        self._item_bytes: dict[str, int] = {}  # of each table's last drawn item

    @property
    def server_address(self) -> str:
        """The "host:port" that it was given."""
        return self._server_address

    def insert(self, data: Any, priorities: Mapping[str, float]) -> None:
        """Inserts `data`, as an item of one step, into each table of `priorities`. Blocks until it is in."""
        self._insert(data, list(priorities.items()))

    def _insert(self, data: Any, priorities: Sequence[tuple[str, float]]) -> None:
        if not priorities:
            raise ValueError("priorities must name at least one table")
        step = [as_array(leaf) for leaf in tree.flatten(data)]
        for table, priority in priorities:  # before any table gets the item
            if not 0 <= priority < math.inf:
                raise ValueError(f"table {table!r}: the priority is {priority}; it must be finite and not negative")
            self._cache.table(table).check(step)
        writer = ItemWriter(self._cache, 1)
        try:
            histories = list(map(writer.column, range(len(step))))
            writer.append(dict(enumerate(step)))
            columns = [history[-1:] for history in histories]
            for table, priority in priorities:
                writer.create_item(table, priority, columns, None)
            writer.end_episode(True, None)
        except BaseException:
            writer.close(drop_blocked=True)
            raise

    def sample(
        self, table: str, num_samples: int = 1, *, emit_timesteps: bool = True, unpack_as_table_signature: bool = False
    ) -> Iterator[Any]:
        """Yields `num_samples` items. Blocks while the limiter holds samples.

        Where a draw uses something up, as in a queue, each item is drawn when it is asked for. From other tables they
        come in blocks. What is left of a block is drawn anew after 10 ms, or once this process changes a priority.

        With `emit_timesteps`, an item is a list with a `ReplaySample` for each step; without, it is one `ReplaySample`.
        The data is a flat list, unless `unpack_as_table_signature` is set and the table has a signature.
        """
        if num_samples < 1:
            raise ValueError(f"num_samples is {num_samples}; it must be at least 1")
        unflatten = self._cache.table(table).unflatten if unpack_as_table_signature else list

        def convert(batch: rc.Batch) -> list[Any]:
            columns = _items.leaves_of(batch.data)
            self._item_bytes[table] = max(sum(map(_nbytes, columns)) // len(batch.info.key), 1)
            return _items.as_samples(batch.info, columns, emit_timesteps, unflatten)

        left = num_samples
        keeps_up = True  # whether the caller takes a block's items while they are fresh
        while left:
            count = self._block_size(table, left) if keeps_up else 1
            if count == 1:
                left -= 1
                yield self._draw_one(table, convert)[0]
                continue
            drawn_at = time.perf_counter()
            samples = self._draw_block(table, count, convert)
            stale_at = time.perf_counter() + _BLOCK_SECONDS
            for sample in samples:
                left -= 1
                yield sample
                if Client._last_change >= drawn_at or time.perf_counter() > stale_at:
                    keeps_up = False
                    break

    def _block_size(self, table: str, wanted: int) -> int:
        if wanted == 1 or table not in self._item_bytes or not self._cache.table(table).draws_are_free:
            return 1
        return max(min(wanted, _BLOCK_ITEMS, _BLOCK_BYTES // self._item_bytes[table]), 1)

    @reverb_errors
    def _draw_block(self, table: str, count: int, convert: Callable[[rc.Batch], list[Any]]) -> list[Any]:
        return [sample for batch in _items.draw(self._native, table, count) for sample in convert(batch)]

    @reverb_errors
    def _draw_one(self, table: str, convert: Callable[[rc.Batch], Any]) -> Any:
        """`convert` of a batch of one item, which goes back into its table if that fails or is interrupted."""
        return self._native.sample(table, 1, convert=convert)

    @reverb_errors
    def mutate_priorities(
        self, table: str, updates: Mapping[int, float] | None = None, deletes: Iterable[int] | None = None
    ) -> None:
        """Sets priorities by key, and then deletes keys. Unknown keys are skipped; a bad priority refuses the call."""
        updates = updates or {}
        doomed = _keys(list(() if deletes is None else deletes))
        priorities = np.fromiter(updates.values(), np.float64, len(updates))
        if len(doomed) and (lowest := doomed.min()) < 2**32:  # the engine would refuse it only after the update
            raise ValueError(f"deletes holds {lowest}, but every key is at least 2**32: was it truncated on the way?")
        if updates or not len(doomed):
            self._update(table, _keys(updates), priorities)
        if len(doomed):
            self._change(self._native.delete, table, _items.native_keys(doomed))

    def _update(self, table: str, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._change(self._native.update_priorities, table, _items.native_keys(keys), priorities)

    def _change(self, call: Callable[..., object], *arguments: Any) -> None:
        """Makes a call after which the items that `sample` has drawn and not yielded are stale."""
        try:
            call(*arguments)
        finally:
            Client._last_change = time.perf_counter()

    @reverb_errors
    def reset(self, table: str) -> None:
        """Removes all items, and resets the limiter."""
        self._change(self._native.clear, table)

    @reverb_errors
    def server_info(self, timeout: float | None = None) -> dict[str, TableInfo]:
        """The info of each table, by name. Raises `DeadlineExceededError` after `timeout` seconds."""
        return {name: served_table_info(info) for name, info in self._native.info(timeout=timeout or None).items()}

    def checkpoint(self) -> str:
        """Saves all tables, and returns the checkpoint's path on the server."""
        return str(self._native.checkpoint())

    def writer(
        self,
        max_sequence_length: int,
        delta_encoded: bool = False,
        chunk_length: int | None = None,
        max_in_flight_items: int | None = 25,
    ) -> Writer:
        """A writer of items that are the last few steps, up to `max_sequence_length`.

        There are no chunks, so `delta_encoded` has no effect. `create_item` blocks while more than
        `max_in_flight_items + chunk_length` items are unconfirmed.
        """
        if max_sequence_length < 1:
            raise ValueError(f"max_sequence_length is {max_sequence_length}; it must be at least 1")
        if chunk_length is not None and not 1 <= chunk_length <= max_sequence_length:
            raise ValueError(f"chunk_length is {chunk_length}; it must be from 1 to {max_sequence_length}")
        if max_in_flight_items is not None and max_in_flight_items < 1:
            raise ValueError(f"max_in_flight_items is {max_in_flight_items}; it must be None or at least 1")
        pending = (max_in_flight_items or 2**62) + (chunk_length or min(max_sequence_length, 10))
        return Writer(ItemWriter(self._cache, max_sequence_length), max_sequence_length, pending)

    @reverb_errors
    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True, get_signature_timeout_ms: int | None = None
    ) -> TrajectoryWriter:
        """A writer whose items may take any of the last `num_keep_alive_refs` values of any columns.

        `validate_items` checks each item against its table's signature. `get_signature_timeout_ms`, which Acme 0.4
        passes, bounds the wait for the server.
        """
        if num_keep_alive_refs < 1:
            raise ValueError(f"num_keep_alive_refs is {num_keep_alive_refs}; it must be at least 1")
        if (timeout := seconds(get_signature_timeout_ms)) is not None:
            self._native.info(timeout=timeout)
        return TrajectoryWriter(ItemWriter(self._cache, num_keep_alive_refs), self._empty_layout, validate_items)

    def structured_writer(self, configs: Sequence[Any]) -> StructuredWriter:
        """A writer that makes items as `configs`, from `structured.create_config`, say."""
        return StructuredWriter(configs, self._cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._server_address,)

    def __repr__(self) -> str:
        return f"Client(server_address={self._server_address!r})"


def _keys(keys: Any) -> np.ndarray:
    try:
        return np.fromiter(keys, np.uint64, len(keys))
    except OverflowError:
        raise ValueError(f"keys run from 0 to 2**64 - 1, but these run from {min(keys)} to {max(keys)}") from None


def _nbytes(column: np.ndarray) -> int:
    return sum(map(len, column.flat)) if column.dtype == object else column.nbytes
