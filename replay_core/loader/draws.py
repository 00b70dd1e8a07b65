"""Sampled batches: read ahead, then claim. docs/freshness.md says why the result is exact."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.client import batches
from replay_core.client.backlog import UpdateOwner
from replay_core.client.handover import Handover
from replay_core.client.state import ClientState
from replay_core.errors import SignatureError, WaitTimeoutError
from replay_core.loader.mix import BatchMix
from replay_core.protocol.calls import NO_PRIORITIES, Candidates, DrawShape, SampleRequest, SampleResult
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.batch import MixedInfo, SampleInfo
from replay_core.storage.reading import Block, assemble
from replay_core.threads import Task, Workers
from replay_core.waiting import Deadline

Held = tuple[Block, dict[str, Candidates]]  # a whole batch of candidates, and each table's keys in it
_FETCH_SECONDS = 30.0
_READ_AHEAD_TICK = 0.1


class Draws:
    def __init__(self, client: ClientState, mix: BatchMix, prefetch: bool | None, by_table: bool, lease: float) -> None:
        self._client = client
        self._mix = mix
        self._prefetch = prefetch
        self._by_table = by_table
        self._plain = [
            SampleRequest(table, len(rows), want_floor=by_table, lease=lease) for table, rows in mix.rows.items()
        ]
        self._view: str | None = None  # of the last batch
        self._checked = False
        self._workers = Workers("read-ahead")
        self._read_ahead: Task[Held | None] | None = None
        self.rows_kept = 0
        self.shape: DrawShape | None = None  # of the last batch's draw, if that may be bound
        self._may_bind = client.embedded and not lease and not mix.mixed

    def next(
        self, owner: UpdateOwner, beta: float, view: str, deadline: Deadline, handover: Handover
    ) -> tuple[SampleInfo | MixedInfo, Block]:
        if not self._checked:
            self._check_tables(deadline)
        is_new_view = view != self._view and self._change_view(view)
        if self.shape is not None:
            self._client.backlog.deliver(deadline)
            if not owner.refusals and (drawn := self._client.backlog.draw_bound(self.shape, beta)):
                return drawn
        task = self._read_ahead
        held = None if task is None else self._await_read_ahead(task, deadline)
        requests = self._plain
        reads_ahead = self._prefetch and not is_new_view  # a view that changes at every batch would waste it
        if reads_ahead:
            requests = [
                request._replace(held=held and held[1].get(request.table), ahead=request.rows) for request in requests
            ]
        try:
            parts = self._client.backlog.sample(requests, deadline, handover, owner)
        except WaitTimeoutError:  # the candidates were not looked at, so the next call may claim them
            raise
        except BaseException:
            self._read_ahead = None
            raise
        self._read_ahead = None  # a candidate is claimed once
        info = self._describe(parts, beta)
        is_whole = len(parts) == 1 and parts[0].places is None
        if is_whole and len(parts[0].data) == 1 and parts[0].data[0].rows is None:
            (block,) = parts[0].data
        else:
            block = batches.join(info, parts[0].data if is_whole else self._place(parts, held))
        if reads_ahead:
            candidates = {request.table: part.ahead for request, part in zip(requests, parts) if part.ahead is not None}
            if candidates:
                fetch = functools.partial(_fetch, self._client, self._mix, candidates, view, deadline.cancelled)
                self._read_ahead = self._workers.submit(fetch)
        elif self._prefetch is None:
            nbytes = sum(array.nbytes for array in block.arrays)
            self._prefetch = nbytes >= self._client.backend.read_ahead_bytes
        if self._may_bind and not self._prefetch:
            self.shape = self._mix.tables[0], self._mix.total, view, self._mix.shape[-1], self._by_table
            self._client.backlog.note_draw(self.shape)
        return info, block

    def _change_view(self, view: str) -> bool:
        """Returns whether a batch was drawn before. What was read ahead in its view is dropped."""
        had_one = self._view is not None
        self._read_ahead = None
        self._plain = [request._replace(view=view) for request in self._plain]
        self.shape = None
        self._view = view
        return had_one

    def _await_read_ahead(self, task: Task[Held | None], deadline: Deadline) -> Held | None:
        """None if it failed or outlasts the caller's time. The caller then reads for itself, and meets any fault."""
        while not task.done.wait(_READ_AHEAD_TICK):
            if deadline.cancelled() or deadline.is_spent():
                return None
        return task.result() if task.error is None else None

    def _check_tables(self, deadline: Deadline) -> None:
        """Refuse a mix whose batches could never be stacked, and find out whether read-ahead can be used."""
        rules = {table: self._client.rules(table, deadline) for table in self._mix.rows}
        known = [(table, each.signature) for table, each in rules.items() if each.signature]
        if any(each.info.flexible for each in rules.values()):
            self._prefetch = False
        for table, signature in known[1:]:
            if (conflict := known[0][1].conflict(signature)) and signature.conflict(known[0][1]):
                raise SignatureError(f"table {table!r} cannot be mixed with {known[0][0]!r}: {conflict}")
        self._checked = all(each.is_final for each in rules.values())

    def _place(self, parts: Sequence[SampleResult], held: Held | None) -> list[Block]:
        blocks = []
        kept = 0
        for part, rows in zip(parts, self._mix.rows.values()):
            kept += 0 if part.places is None else len(rows) - len(part.places)
            blocks += [block.moved(rows if part.places is None else rows[part.places]) for block in part.data]
        self.rows_kept += kept
        return [held[0], *blocks] if held and kept else blocks

    def _describe(self, parts: Sequence[SampleResult], beta: float) -> SampleInfo | MixedInfo:
        mix = self._mix
        info = parts[0].info
        floors = batches.floors_of(parts[0]) if self._by_table else NO_PRIORITIES
        if len(parts) > 1:
            info = np.empty((INFO_LINES, mix.total), np.int64)
            if self._by_table:
                floors = np.empty(mix.total)
            for part, rows in zip(parts, mix.rows.values()):
                info[:, rows] = part.info
                if self._by_table:
                    floors[rows] = batches.floors_of(part)
        described = batches.info_of(info, batches.weights_of(info, beta, mix.shape[-1], floors))
        return MixedInfo(*described, mix.table_of_row.copy()) if mix.mixed else described

    def close(self) -> None:
        self._may_bind = False
        self.shape = None
        self._read_ahead = None
        self._workers.close()


def _fetch(
    client: ClientState, mix: BatchMix, candidates: dict[str, Candidates], view: str, cancelled: Callable[[], object]
) -> Held | None:
    """Read the candidates' data. Rows of items that have died stay unwritten; the claim replaces them."""
    blocks: list[Block] = []
    held = {}
    timeout = min(client.backend.connect_timeout or _FETCH_SECONDS, _FETCH_SECONDS)
    for table, (keys, stamp) in candidates.items():
        drawn = client.backend.fetch_data(table, keys, client.begin("read-ahead", timeout, cancelled), view)
        rows = mix.rows[table]
        if drawn.places is not None:  # also those of a shard that is down: it must not pass for held when it is back
            found = np.zeros_like(keys)
            rows = rows[drawn.places]
            found[drawn.places] = keys[drawn.places]
            keys = found
        held[table] = Candidates(keys, stamp)
        blocks += drawn.data if len(rows) == mix.total else [block.moved(rows) for block in drawn.data]
    return (assemble(blocks, mix.total), held) if blocks else None
