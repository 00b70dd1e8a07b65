"""Sampled batches: read ahead, then claim. docs/freshness.md says why the result is exact."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.batch import MixedInfo, SampleInfo
from replay_core.client import batches
from replay_core.client.backend import LaterUpdates
from replay_core.client.core import Core
from replay_core.engine.calls import NO_PRIORITIES, Ask, Candidates, Drawn, Update
from replay_core.errors import SignatureError
from replay_core.loader.background import Background, Job
from replay_core.loader.shares import Shares
from replay_core.storage.reading import Block, assemble
from replay_core.waiting import Patience

Held = tuple[Block, dict[str, Candidates]]  # a whole batch of candidates, and each table's keys in it
_FETCH_SECONDS = 30.0


class Draws:
    def __init__(self, core: Core, shares: Shares, prefetch: bool | None, by_table: bool) -> None:
        self._core, self._shares, self._prefetch, self._by_table = core, shares, prefetch, by_table
        self._plain = [Ask(table, len(rows), None, 0, by_table) for table, rows in shares.rows.items()]
        self._checked = False
        self._background = Background()
        self._job: Job | None = None
        self.rows_kept = 0

    def next(
        self, updates: Sequence[Update], later: LaterUpdates, beta: float, patience: Patience
    ) -> tuple[SampleInfo | MixedInfo, Block]:
        shares, asks = self._shares, self._plain
        if not self._checked:
            self._check_tables(patience)
        job = self._job
        held: Held | None = job.finish(patience) if job else None
        if self._prefetch:
            asks = [ask._replace(held=held and held[1].get(ask.table), ahead=ask.rows) for ask in asks]
        parts = self._core.backend.sample(asks, updates, patience, later)
        self._job = None  # a candidate is claimed once
        info, is_whole = self._describe(parts, beta), len(parts) == 1 and parts[0].places is None
        block = batches.join(info, parts[0].data if is_whole else self._place(parts, held))
        if self._prefetch:
            candidates = {ask.table: part.ahead for ask, part in zip(asks, parts) if part.ahead is not None}
            if candidates:
                self._job = self._background.submit(
                    functools.partial(_fetch, self._core, shares, candidates, patience.cancelled)
                )
        elif self._prefetch is None:
            nbytes = sum(array.nbytes for array in block.arrays)
            self._prefetch = nbytes >= self._core.backend.read_ahead_bytes
        return info, block

    def _check_tables(self, patience: Patience) -> None:
        """Before anything is drawn, since a batch that can't be stacked would use up queue items."""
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
        self._job = None
        self._background.close()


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
