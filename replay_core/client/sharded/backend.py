"""Several servers as one service."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.handover import Handover
from replay_core.client.remote.backend import Remote
from replay_core.client.sharded import draws, variables
from replay_core.client.sharded.inserter import ShardedInserter
from replay_core.client.sharded.keys import by_shard, tag, untag
from replay_core.client.sharded.pool import ShardPool
from replay_core.client.sharded.rows import join, samplers_of, shares_of
from replay_core.client.sharded.tables import Statuses, combine, merge
from replay_core.client.sharded.updates import send_updates
from replay_core.errors import UnavailableError
from replay_core.protocol import calls
from replay_core.protocol.calls import Drawn, Need, SampleRequest, SampleResult, ServiceCall, TableStatus, Update
from replay_core.protocol.sample_info import SIZE
from replay_core.spec.keys import check_places
from replay_core.spec.selectors import Recent, Uniform
from replay_core.spec.table import TableInfo
from replay_core.spec.views import ANY_STEP, extent_of, parse_view
from replay_core.waiting import Deadline

_WAIT_SECONDS = 0.05  # shards are waited for together, so one that is ready is noticed only when the others return


class Sharded(Backend):
    """Several servers as one service. The `_on_` method with a call's name makes that call over them."""

    is_sharded = True

    def __init__(self, shards: Sequence[Remote], *, tolerant: bool) -> None:
        self._pool = ShardPool(shards, tolerant)
        self.connect_timeout = shards[0].connect_timeout
        self.read_ahead_bytes = min(shard.read_ahead_bytes for shard in shards)

    def inserter(self, store: object = None) -> ShardedInserter:
        return ShardedInserter(self, self._pool, store)

    def run(self, call: ServiceCall[Any], deadline: Deadline) -> Any:
        return getattr(self, "_on_" + call.kind.name)(deadline, *call.arguments)

    def draw(
        self, requests: Sequence[SampleRequest], updates: Sequence[Update], deadline: Deadline, handover: Handover
    ) -> Drawn:
        return draws.draw(self._pool, requests, updates, deadline, handover)

    def _on_update(self, deadline: Deadline, updates: Sequence[Update]) -> int:
        """Apply the updates, and count the live keys. Those of a shard that is down are not counted."""
        for update in updates:
            self._pool.table(update.table, deadline)
        return sum(send_updates(self._pool, updates, calls.update, deadline).values())

    def _on_fetch_data(self, deadline: Deadline, table: str, keys: np.ndarray, view: str) -> SampleResult:
        return self._on_fetch(deadline, table, keys, view, ask_all=False)

    def _on_fetch(
        self, deadline: Deadline, table: str, keys: np.ndarray, view: str, ask_all: bool = True
    ) -> SampleResult:
        """Read items by key. Probabilities and sizes are right only with `ask_all`, as they depend on all shards."""
        pool = self._pool
        if not len(keys):  # an empty batch with the right fields, from a shard that knows them
            return max(pool.ask_all(calls.fetch(table, keys, view), deadline).values(), key=lambda each: len(each.data))
        rows = by_shard(keys, len(pool.shards))
        by_age: Statuses = {}  # each shard's part of `Recent` follows from all their sizes
        samplers = {}
        if ask_all and isinstance(sampler := pool.table(table, deadline).info.sampler, Recent):
            (by_age,) = draws.survey(pool, [Need(table)], (), deadline, is_brief=True)
            samplers = samplers_of(sampler, by_age)

        def call(shard: int) -> ServiceCall[Any]:
            if shard not in rows:
                return calls.status([Need(table)])
            return calls.fetch(table, self._own_keys(shard, keys[rows[shard]]), view, samplers.get(shard))

        results = pool.ask_all(call, deadline) if ask_all else pool.each(rows, call, deadline)
        for shard in rows.keys() - results.keys():
            raise UnavailableError(f"{deadline.what} needs {pool.backlogs[shard].name}, which is down")
        parts = {shard: results[shard] for shard in rows if results[shard].info.shape[1]}
        if ask_all and len(parts) < len(rows):
            results |= pool.each(rows.keys() - parts.keys(), calls.status([Need(table)]), deadline)
        statuses = {shard: result[0] for shard, result in results.items() if isinstance(result, list)}
        for shard, part in parts.items():
            size = int(part.info[SIZE, 0])
            statuses[shard] = TableStatus(size, part.mass, 0.0, 0, 0, population=size)
        shares = shares_of(by_age or statuses)
        size = sum(status.size for status in statuses.values())
        return join(parts, [rows[s] for s in parts], len(keys), [shares.get(s, 0.0) for s in parts], size, view)

    def _own_keys(self, shard: int, keys: np.ndarray) -> np.ndarray:
        return self._pool.backlogs[shard].resolve(untag(keys))

    def _to_owners(
        self, keys: np.ndarray, make: Callable[[np.ndarray], ServiceCall[Any]], deadline: Deadline
    ) -> list[Any]:
        """The results of a call to each shard that has some of the keys. It waits for one that is down."""
        rows = by_shard(keys, len(self._pool.shards))
        results = self._pool.each(rows, lambda s: make(self._own_keys(s, keys[rows[s]])), deadline, needed=True)
        return list(results.values())

    def _on_keys(self, deadline: Deadline, table: str, view: str = "", at: np.ndarray | None = None) -> np.ndarray:
        """The live keys, shard by shard, and oldest first within each."""
        if at is None:
            results = self._pool.ask_all(calls.keys(table, view), deadline, needed=True)
            return np.concatenate([tag(keys, shard) for shard, keys in results.items()])
        need = Need(table, view=view, sampler=Uniform())
        statuses = self._pool.ask_all(calls.status([need]), deadline, needed=True)
        is_all = extent_of(parse_view(view)) is ANY_STEP
        counts = [status.population + is_all * status.leased for _, (status,) in sorted(statuses.items())]
        starts = np.cumsum([0, *counts])
        places = check_places(at, starts[-1])
        owners = starts.searchsorted(places, "right") - 1

        def call(shard: int) -> ServiceCall[Any]:
            return calls.keys(table, view, places[owners == shard] - starts[shard])

        keys = np.empty(len(at), np.int64)
        for shard, own in self._pool.each(np.unique(owners).tolist(), call, deadline, needed=True).items():
            keys[owners == shard] = tag(own, shard)
        return keys

    def _on_delete(self, deadline: Deadline, table: str, keys: np.ndarray) -> int:
        self._pool.table(table, deadline)
        deleted = 0
        for shard, rows in by_shard(keys, len(self._pool.shards)).items():
            if backlog := self._pool.backlogs[shard]:
                deleted += backlog.deliver(deadline, table, untag(keys[rows]))
        return deleted + sum(self._to_owners(keys, lambda own: calls.delete(table, own), deadline))

    def _on_fetch_packed(self, deadline: Deadline, table: str, keys: np.ndarray, view: str) -> list[SampleResult]:
        return self._to_owners(keys, lambda own: calls.fetch_packed(table, own, view), deadline)

    def _on_clear(self, deadline: Deadline, table: str) -> None:
        # If a shard is away, the call fails before any other is cleared.
        self._pool.ask_all(calls.status([Need(table)]), deadline, needed=True)
        for backlog in filter(None, self._pool.backlogs):
            backlog.deliver(deadline, table)
        self._pool.ask_all(calls.clear(table), deadline, needed=True)

    def _on_tally(self, deadline: Deadline, table: str, writer: int) -> list[int]:
        self.deliver_kept(deadline)
        return list(self._pool.ask_all(calls.tally(table, writer), deadline, needed=True).values())

    def _on_status(
        self, deadline: Deadline, needs: Sequence[Need], updates: Sequence[Update] = ()
    ) -> list[TableStatus]:
        return [combine(statuses) for statuses in draws.survey(self._pool, needs, updates, deadline)]

    def _on_wait(self, deadline: Deadline, need: Need, seconds: float, waited: float) -> TableStatus:
        (statuses,) = draws.survey(self._pool, [need], (), deadline)
        sampling = need.sampling
        whole = combine(statuses)
        if whole.drawable >= need.rows if sampling else whole.room:
            return whole
        samplers = samplers_of(need.sampler or self._pool.table(need.table, deadline).info.sampler, statuses)

        def call(shard: int) -> ServiceCall[Any]:
            more = need
            if sampling and shard in statuses:
                more = need._replace(rows=statuses[shard].drawable + 1, sampler=samplers.get(shard, need.sampler))
            return calls.wait(more, min(seconds, _WAIT_SECONDS), waited)

        whole = combine(self._pool.ask_all(call, deadline))
        # Each shard was asked for one more row, not for the batch, so the draw's own reason is the better one.
        return whole._replace(reason="") if sampling else whole

    def _on_describe(self, deadline: Deadline, tables: Sequence[str]) -> list[TableInfo]:
        return [merge(parts) for parts in self._pool.describe(tables, deadline).values()]

    def _on_publish(self, deadline: Deadline, name: str, variable: calls.Variable) -> int:
        return variables.publish(self._pool, name, variable, deadline)

    def _on_latest(self, deadline: Deadline, request: calls.VariableRequest, seconds: float) -> calls.Variable:
        return variables.latest(self._pool, request, seconds, deadline)

    def _on_checkpoint(self, deadline: Deadline) -> list[str]:
        return list(self._pool.ask_all(calls.checkpoint(), deadline, needed=True).values())

    def deliver_kept(self, deadline: Deadline) -> None:
        self._pool.drain(deadline)

    def close(self) -> None:
        self._pool.close()
