"""Sampled batches: read ahead, then claim. docs/reference/freshness.md says why the result is exact."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client import batches
from replay_core.client.backlog import UpdateOwner
from replay_core.client.draw_plan import DrawPlan
from replay_core.client.handover import Handover
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError, WaitTimeoutError
from replay_core.gate import handle_signals
from replay_core.limits import SHARD_SHIFT, check_int
from replay_core.protocol import calls
from replay_core.protocol.calls import Candidates, SampleRequest
from replay_core.spec.selectors import Selector
from replay_core.spec.settings import describe_rule, make_rule
from replay_core.storage.batches.reading import ColumnBlock, assemble
from replay_core.threads import Task, Workers
from replay_core.waiting import TICK, Deadline

Held = tuple[ColumnBlock | None, dict[str, Candidates]]  # a whole batch of candidates, and each table's keys in it
_FETCH_SECONDS = 30.0
# Read-ahead hides only the copying, and chooses each row twice. So a batch of more rows must be larger in proportion.
_READ_AHEAD_ROWS = 4096


class Draws:
    """A loader's source of sampled batches.

    Attributes:
        reads_ahead: None until the size of the first batch has decided it.
        rows_given: By draws that were made here, and not bound.
        rows_kept: Those of them that read-ahead had ready.
    """

    state_key = "read_ahead"

    def __init__(self, client: ClientState, owner: UpdateOwner, prefetch: bool | int | None) -> None:
        self.reads_ahead = prefetch
        self.rows_given = 0
        self.rows_kept = 0
        self._client = client
        self._owner = owner
        self._goes_by_size = prefetch is None
        self._workers = Workers("read-ahead")
        # Each table's rows, the view, the sampler and `is_sharded`. Candidates serve only the draw that they are from.
        self._last_draw: tuple[dict[str, int], str, Selector | None, bool] | None = None
        self._candidates: dict[str, Candidates] = {}  # by table
        self._read_ahead: Task[Held] | None = None  # which fetches their data

    def next(
        self, plan: DrawPlan, beta: float, sampler: Selector | None, deadline: Deadline, handover: Handover
    ) -> tuple[batches.Info, ColumnBlock]:
        """Draw the next batch. Blocks until the tables admit it."""
        client = self._client
        for table in () if self.rows_given else plan.tables:
            if client.rules(table, deadline).info.flexible:
                self.reads_ahead = False
        draw = plan.row_counts, plan.view, sampler, client.backend.is_sharded
        is_worth_it = self.reads_ahead and self._last_draw in (None, draw)  # not for a draw that changes at each batch
        self._last_draw = draw
        if is_worth_it:
            info, block = self._claim(plan, beta, sampler, deadline, handover)
        else:
            if self._candidates:
                self._drop_candidates()
            info, blocks = plan.draw(beta, sampler, deadline, handover, self._owner)
            block = blocks[0] if len(blocks) == 1 and blocks[0].rows is None else batches.join(info, blocks)
        if self.reads_ahead is None:
            least_bytes = client.backend.read_ahead_bytes * max(plan.total / _READ_AHEAD_ROWS, 1)
            self.reads_ahead = sum(array.nbytes for array in block.arrays) >= least_bytes
        self.rows_given += plan.total
        return info, block

    def _claim(
        self, plan: DrawPlan, beta: float, sampler: Selector | None, deadline: Deadline, handover: Handover
    ) -> tuple[batches.Info, ColumnBlock]:
        """Draw a batch that keeps what it can of the candidates, and start to read the next ones."""
        requests = plan.requests(sampler, deadline)
        if self._read_ahead is None:
            self._start_reading(plan, requests, deadline)  # those of a loaded state
        data, held = self._await_read_ahead(deadline)
        requests = [request._replace(held=held.get(request.table), ahead=request.rows) for request in requests]
        try:
            parts = self._client.backlog.sample(requests, deadline, handover, self._owner)
        except WaitTimeoutError:  # the candidates were not looked at, so the next call may claim them
            raise
        except BaseException:
            self._drop_candidates()
            raise
        self._drop_candidates()  # a candidate is claimed once
        info, blocks = plan.join(parts, beta)
        if data is not None and (kept := plan.total - sum(map(len, blocks))):
            self.rows_kept += kept
            blocks = [data, *blocks]
        block = batches.join(info, blocks)
        self._candidates = {table: part.ahead for table, part in zip(plan.rows, parts) if part.ahead is not None}
        self._start_reading(plan, requests, deadline)
        return info, block

    def _start_reading(self, plan: DrawPlan, requests: Sequence[SampleRequest], deadline: Deadline) -> None:
        if wanted := [(each, self._candidates[each.table]) for each in requests if each.table in self._candidates]:
            fetch = functools.partial(_fetch, self._client, plan, wanted, deadline.cancelled)
            self._read_ahead = self._workers.submit(fetch)

    def _await_read_ahead(self, deadline: Deadline) -> Held:
        """What was read ahead, or nothing if that fails or is too late. The caller's own read then meets any fault."""
        task = self._read_ahead
        while task is not None and not task.done.wait(TICK):
            handle_signals()
            if deadline.cancelled() or deadline.is_spent():
                task = None
        return (None, {}) if task is None or task.error is not None else task.result()

    def _drop_candidates(self) -> None:
        self._candidates = {}
        self._read_ahead = None

    def state(self) -> str | None:
        """All that read-ahead has decided of the next batch, as JSON. None before the first batch."""
        if self._last_draw is None:
            return None
        rows, view, sampler, is_sharded = self._last_draw
        draw = rows, view, sampler and describe_rule(sampler), is_sharded
        candidates = {table: (keys.tolist(), stamp) for table, (keys, stamp) in self._candidates.items()}
        return json.dumps({"reads_ahead": self.reads_ahead, "draw": draw, "candidates": candidates})

    def load_state(self, text: str | None) -> None:
        """The inverse of `state`."""
        draw = None
        candidates = {}
        try:
            saved: Any = {"reads_ahead": None, "draw": None} if text is None else json.loads(text)
            reads_ahead = saved["reads_ahead"]
            if saved["draw"] is not None:
                rows, view, sampler, is_sharded = saved["draw"]
                draw = rows, view, sampler and make_rule(**sampler), is_sharded
                for table, (keys, stamp) in saved["candidates"].items():
                    candidates[table] = Candidates(np.array(keys, np.int64).reshape(rows[table]), _as_stamp(stamp))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise InvalidInputError(f"the state's read_ahead is damaged: {error!r:.200}") from None
        self._last_draw = draw
        self._candidates = candidates
        self._read_ahead = None
        if self._goes_by_size:
            self.reads_ahead = reads_ahead

    def close(self) -> None:
        self._drop_candidates()
        self._workers.close()


def _as_stamp(saved: Any) -> Any:
    if isinstance(saved, dict):
        return {int(shard): _as_stamp(each) for shard, each in saved.items()}
    run_id, version = saved
    return check_int("a run id", run_id, 0, 2**64 - 1), check_int("a version", version, 0, 2**62)


def _fetch(
    client: ClientState,
    plan: DrawPlan,
    wanted: Sequence[tuple[SampleRequest, Candidates]],
    cancelled: Callable[[], object],
) -> Held:
    """Read the candidates' data. Rows of items that have died stay unwritten; the claim replaces them."""
    blocks: list[ColumnBlock] = []
    held = {}
    timeout = min(client.backend.connect_timeout or _FETCH_SECONDS, _FETCH_SECONDS)
    for request, (keys, stamp) in wanted:
        deadline = client.begin("read-ahead", timeout, cancelled)
        found = client.backend.run(calls.fetch_data(request.table, keys, request.view), deadline)
        if found.places is not None:  # also those of a shard that is down: it must not pass for held when it is back
            live = keys[found.places]
            keys = keys >> SHARD_SHIFT << SHARD_SHIFT | 1  # no item's key, but its shard's: the split must not change
            keys[found.places] = live
        held[request.table] = Candidates(keys, stamp)
        blocks += plan.place(request.table, found)
    return assemble(blocks, plan.total) if blocks else None, held
