"""One draw from a client's tables, from its requests to its rows. `sample` and loaders both draw through this."""

from collections.abc import Mapping, Sequence
from math import prod
from threading import get_ident
from types import NoneType
from typing import Any

import numpy as np

from replay_core.client.backlog import NO_OWNER, UpdateOwner
from replay_core.client.batches import Info, as_list, declared_by, info_of, stack
from replay_core.client.handover import Handover
from replay_core.client.hindsight import with_own_goals
from replay_core.client.mixes import check_mix, shape_of, split_rows
from replay_core.client.state import ClientState, check_name
from replay_core.errors import InvalidInputError
from replay_core.gate import gated, run_locked
from replay_core.limits import MAX_BATCH_ROWS, check_int, check_lease
from replay_core.protocol.calls import DrawShape, SampleRequest, SampleResult
from replay_core.protocol.sample_info import INFO_LINES, PROBABILITY, SIZE, importance
from replay_core.spec.batch import Batch, MixedInfo
from replay_core.spec.selectors import Selector
from replay_core.spec.views import Hindsight, View, describe_view, parse_view
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.waiting import Deadline

_MOST_PLANS = 64


class DrawPlan:
    """All that is the same for a run of batches. Beta and the sampler may change with each.

    Every minibatch, which is the last axis of `shape`, holds each table's share, in the order of `tables`.

    Attributes:
        rows: Its rows in the whole batch, for each table that has some.
        bound_shape: By which an embedded service knows the draw, if it may bind it.
        of_items: A mix's tables whose items were cut when written. They are asked for no view.
    """

    def __init__(
        self, client: ClientState, table: Any, batch_size: Any, view: str, by_table: bool, lease: float, packed: bool
    ) -> None:
        self.is_mixed = isinstance(table, Mapping)
        shares = table if self.is_mixed else {check_name(table): 1}
        self.tables = tuple(map(check_name, shares))
        self.shape = shape_of(shares if self.is_mixed else {}, batch_size)
        self.total = check_int("batch_size", prod(self.shape), 1, MAX_BATCH_ROWS)
        self.view = view
        self.lease = lease
        self.is_packed = packed
        self.what = f"sample({self.total}) from {', '.join(map(repr, self.tables))}"
        counts = split_rows(shares, self.shape[-1], may_round=False)
        minibatches = prod(self.shape[:-1])
        self._table_of_row = np.tile(np.arange(len(counts), dtype=np.int32).repeat([*counts.values()]), minibatches)
        self.rows = {name: np.flatnonzero(self._table_of_row == at) for at, name in enumerate(counts) if counts[name]}
        self.row_counts = {name: len(rows) for name, rows in self.rows.items()}
        self.bound_shape: DrawShape | None = None
        if client.embedded and not lease:
            self.bound_shape = tuple((name, counts[name]) for name in self.rows), minibatches, view, by_table
        self.of_items: set[str] = set()
        self._client = client
        self._by_table = by_table
        self._requests = [
            SampleRequest(name, rows, want_floor=by_table, lease=lease, view=view, packed=packed)
            for name, rows in self.row_counts.items()
        ]
        self._checked_at = -1  # the client's `clears`
        # Only a draw that has passed the checks may be bound. These are the classes of its `sampler`.
        self._checked_samplers: set[type] = set() if self.is_mixed else {NoneType}

    @gated
    def sample(
        self,
        handover: Handover,
        beta: float,
        view: View | None,
        sampler: Selector | None,
        deadline: Deadline,
        pad: bool | None,
    ) -> Batch:
        """The general way to the batch of a direct call. Without a value for `pad`, it is a list of items."""
        client = self._client
        if client.backlog.lagging:
            client.backlog.end_lag()
        declared = declared_by(client, self.tables, view, deadline) if self.is_packed else None
        info, blocks = self.draw(beta, sampler, deadline, handover)
        return as_list(info, blocks, view) if pad is None else stack(info, blocks, view, self.shape, declared, pad)

    def draw(
        self,
        beta: float,
        sampler: Selector | None,
        deadline: Deadline,
        handover: Handover,
        owner: UpdateOwner = NO_OWNER,
    ) -> tuple[Info, list[ColumnBlock]]:
        """Deliver what is pending, and draw. Blocks until the tables admit that. A loader names itself as `owner`."""
        backlog = self._client.backlog
        if self.bound_shape:
            if backlog.entries:
                backlog.deliver(deadline)
            if not owner.refusals and (drawn := self.draw_bound(beta, sampler, handover)):
                return drawn
        parts = backlog.sample(self.requests(sampler, deadline), deadline, handover, owner)
        if self.bound_shape and (bound_calls := self._client.backend.bound) is not None:
            bound_calls.note(self.bound_shape)
        return self.join(parts, beta)

    def draw_bound(
        self, beta: float, sampler: Selector | None, handover: Handover | None = None
    ) -> tuple[Info, list[ColumnBlock]] | None:
        """Draw from embedded tables. None if such a draw is not bound, if it must wait, or if anything is pending.

        A draw that uses items up is made only with a `handover`. Any other needs no gate.
        """
        embedded: Any = self._client.backend
        backlog = self._client.backlog
        bound = embedded.engine.bound.get(self.bound_shape)
        if bound is None or backlog.entries or type(sampler) not in self._checked_samplers:
            return None
        backlog.sampling_thread = get_ident()
        if not bound.uses_items_up:
            drawn = run_locked(bound.lock, bound.draw, beta, sampler)
        else:
            drawn = handover and embedded.take_bound(bound, beta, handover)
        if drawn is None:
            return None
        info, block = drawn
        return self._with_tables(info) if self.is_mixed else info, [block]

    def requests(self, sampler: Selector | None, deadline: Deadline) -> list[SampleRequest]:
        """One for each table that gives rows. A mix's first call blocks until all of those have been written to."""
        if self.is_mixed and self._checked_at != (clears := self._client.clears):
            of_items = self.of_items = check_mix(self._client, self.tables, self.rows, self.view, deadline)
            self._requests = [each._replace(view="") if each.table in of_items else each for each in self._requests]
            self._checked_at = clears
            self._checked_samplers.add(NoneType)
        if sampler is None:
            return self._requests
        if type(sampler) not in self._checked_samplers:
            self._check_sampler(sampler, deadline)
        return [each._replace(sampler=sampler) for each in self._requests]

    def _check_sampler(self, sampler: Selector, deadline: Deadline) -> None:
        for table in self.rows:
            if most := self._client.rules(table, deadline).info.max_times_sampled:
                raise InvalidInputError(
                    f"table {table!r} takes no sampler=, since its draws use items up (max_times_sampled={most}), and "
                    "only its own sampler may say which go first"
                )
        if sampler.uses_priorities:
            self._client.note_priorities_used(self.tables)
        self._checked_samplers.add(type(sampler))

    def join(self, parts: Sequence[SampleResult], beta: float) -> tuple[Info, list[ColumnBlock]]:
        """The batch's `info`, and its blocks, each with its rows in the batch, out of the results of `requests`.

        One normaliser serves the weights of all tables, so that it cannot shift the balance between them.
        """
        lines = parts[0].info
        populations = lines[SIZE]
        if len(parts) > 1 or (self._by_table and parts[0].population):
            lines = np.empty((INFO_LINES, self.total), np.int64)
            populations = np.empty(self.total, np.int64)
            for part, rows in zip(parts, self.rows.values()):
                lines[:, rows] = part.info
                populations[rows] = part.population or part.info[SIZE]
        floor = min(part.floor for part in parts) if self._by_table else 0.0
        weights = np.empty(self.total, np.float32)
        importance(populations, lines[PROBABILITY].view(np.float64), beta, self.shape[-1], floor, weights)
        info = info_of(lines, weights)
        blocks = []
        for table, part in zip(self.rows, parts):
            blocks += self.place(table, part)
        return self._with_tables(info) if self.is_mixed else info, blocks

    def place(self, table: str, part: SampleResult) -> list[ColumnBlock]:
        """One table's blocks, at their rows in the batch, and with the fields that the other tables give."""
        blocks = part.data
        if table in self.of_items and isinstance(view := parse_view(self.view), Hindsight):
            blocks = [with_own_goals(block, view) for block in blocks]
        if len(self.rows) == 1 and part.places is None:
            return blocks
        rows = self.rows[table] if part.places is None else self.rows[table][part.places]
        return [block.moved(rows) for block in blocks]

    def _with_tables(self, info: Info) -> MixedInfo:
        return tuple.__new__(MixedInfo, (*info, self._table_of_row.copy()))


def find_plan(
    plans: dict[Any, DrawPlan],
    client: ClientState,
    table: Any,
    batch_size: Any,
    view: View | None = None,
    normalize: str = "batch",
    lease: float | None = None,
    packed: bool = False,
) -> DrawPlan:
    """The plan for these arguments of `sample`. `plans` keeps those of the caller's last draws."""
    if normalize not in ("batch", "table"):
        raise InvalidInputError(f"normalize must be 'batch' or 'table', got {normalize!r}")
    options = describe_view(view), normalize == "table", check_lease(lease), bool(packed)
    if isinstance(table, str):
        tables: object = table
    else:  # a mapping's own `repr` need not show its shares
        tables = tuple(map(repr, table.items())) if isinstance(table, Mapping) else check_name(table)
    name = tables, batch_size if type(batch_size) is int else repr(batch_size), options
    plan = plans.get(name)
    if plan is None:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plan = plans[name] = DrawPlan(client, table, batch_size, *options)
    return plan
