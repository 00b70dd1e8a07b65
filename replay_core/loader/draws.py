"""Sampled batches: read ahead, then claim. docs/freshness.md says why the result is exact."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.batch import MixedInfo, SampleInfo
from replay_core.client import batches
from replay_core.client.backend import UpdateSource
from replay_core.client.core import Core
from replay_core.client.handover import Handover
from replay_core.engine.calls import NO_PRIORITIES, Ask, Candidates, Drawn
from replay_core.errors import SignatureError, WaitTimeoutError
from replay_core.loader.shares import Shares
from replay_core.storage.reading import Block, assemble
from replay_core.threads import Task, Workers
from replay_core.waiting import Patience

Held = tuple[Block, dict[str, Candidates]]  # a whole batch of candidates, and each table's keys in it
_FETCH_SECONDS = 30.0
_READ_AHEAD_TICK = 0.1


class Draws:
    def __init__(self, core: Core, shares: Shares, prefetch: bool | None, by_table: bool, lease: float) -> None:
        self._core = core
        self._shares = shares
        self._prefetch = prefetch
        self._by_table = by_table
        self._plain = [Ask(table, len(rows), want_floor=by_table, lease=lease) for table, rows in shares.rows.items()]
        self._checked = False
        self._workers = Workers("read-ahead")
        self._read_ahead: Task[Held | None] | None = None
        self.rows_kept = 0

    def next(
        self, updates: UpdateSource, beta: float, patience: Patience, handover: Handover
    ) -> tuple[SampleInfo | MixedInfo, Block]:
        if not self._checked:
            self._check_tables(patience)
        held = self._await_read_ahead(patience)
        asks = self._plain
        if self._prefetch:
            asks = [ask._replace(held=held and held[1].get(ask.table), ahead=ask.rows) for ask in asks]
        try:
            parts = self._core.backend.sample(asks, patience, handover, updates)
        except WaitTimeoutError:  # the candidates were not looked at, so the next call may claim them
            raise
        except BaseException:
            self._read_ahead = None
            raise
        self._read_ahead = None  # a candidate is claimed once
        info = self._describe(parts, beta)
        is_whole = len(parts) == 1 and parts[0].places is None
        block = batches.join(info, parts[0].data if is_whole else self._place(parts, held))
        if self._prefetch:
            candidates = {ask.table: part.ahead for ask, part in zip(asks, parts) if part.ahead is not None}
            if candidates:
                fetch = functools.partial(_fetch, self._core, self._shares, candidates, patience.cancelled)
                self._read_ahead = self._workers.submit(fetch)
        elif self._prefetch is None:
            nbytes = sum(array.nbytes for array in block.arrays)
            self._prefetch = nbytes >= self._core.backend.read_ahead_bytes
        return info, block

    def _await_read_ahead(self, patience: Patience) -> Held | None:
        """None if it failed or outlasts the caller's time. The caller then reads for itself, and meets any fault."""
        task = self._read_ahead
        if task is None:
            return None
        while not task.done.wait(_READ_AHEAD_TICK):
            if patience.cancelled() or patience.is_spent():
                return None
        return task.result() if task.error is None else None

    def _check_tables(self, patience: Patience) -> None:
        """Refuse a mix whose batches could never be stacked, and find out whether read-ahead can be used."""
        rules = {table: self._core.rules(table, patience) for table in self._shares.rows}
        known = [(table, each.signature) for table, each in rules.items() if each.signature]
        # Only first axes are cut back after a repair, so a replaced candidate could leave its padding on the others.
        pads_inside = any(None in field.shape[1:] for _, signature in known for field in signature.fields)
        if pads_inside or any(each.info.flexible for each in rules.values()):
            self._prefetch = False
        for table, signature in known[1:]:
            if (conflict := known[0][1].conflict(signature)) and signature.conflict(known[0][1]):
                raise SignatureError(f"table {table!r} cannot be mixed with {known[0][0]!r}: {conflict}")
        self._checked = all(each.is_final for each in rules.values())

    def _place(self, parts: Sequence[Drawn], held: Held | None) -> list[Block]:
        blocks, kept = [], 0
        for part, rows in zip(parts, self._shares.rows.values()):
            kept += 0 if part.places is None else len(rows) - len(part.places)
            blocks += [block.moved(rows if part.places is None else rows[part.places]) for block in part.data]
        self.rows_kept += kept
        return [held[0], *blocks] if held and kept else blocks

    def _describe(self, parts: Sequence[Drawn], beta: float) -> SampleInfo | MixedInfo:
        shares, info = self._shares, parts[0].info
        floors = batches.floors_of(parts[0]) if self._by_table else NO_PRIORITIES
        if len(parts) > 1:
            info, floors = np.empty((5, shares.total), np.int64), np.empty(shares.total * self._by_table)
            for part, rows in zip(parts, shares.rows.values()):
                info[:, rows] = part.info
                if self._by_table:
                    floors[rows] = batches.floors_of(part)
        described = batches.info_of(info, batches.weights_of(info, beta, shares.shape[-1], floors))
        return MixedInfo(*described, shares.table_of_row.copy()) if shares.mixed else described

    def close(self) -> None:
        self._read_ahead = None
        self._workers.close()


def _fetch(
    core: Core, shares: Shares, candidates: dict[str, Candidates], cancelled: Callable[[], object]
) -> Held | None:
    """Read the candidates' data. Rows of items that have died stay unwritten; the claim replaces them."""
    blocks: list[Block] = []
    held, timeout = {}, min(core.backend.connect_timeout or _FETCH_SECONDS, _FETCH_SECONDS)
    for table, (keys, stamp) in candidates.items():
        drawn, rows = core.backend.fetch(table, keys, core.begin("read-ahead", timeout, cancelled)), shares.rows[table]
        if drawn.places is not None:  # also those of a shard that is down: it must not pass for held when it is back
            found, rows = np.zeros_like(keys), rows[drawn.places]
            found[drawn.places] = keys[drawn.places]
            keys = found
        held[table] = Candidates(keys, stamp)
        blocks += drawn.data if len(rows) == shares.total else [block.moved(rows) for block in drawn.data]
    return (assemble(blocks, shares.total), held) if blocks else None
