"""A client's shards: which are down, and how a call goes on without those."""

import contextlib
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from replay_core.client.remote.backend import Remote
from replay_core.client.sharded.backlog import HeldLeases, OwedCall, OwedItems, ShardBacklog
from replay_core.client.sharded.rounds import ShardDeadline, run_round
from replay_core.client.sharded.tables import ShardedTable, check_alike
from replay_core.errors import InvalidInputError, ReplayError, ReplayWarning, UnavailableError, log, warn
from replay_core.limits import MAX_SHARDS
from replay_core.protocol import calls
from replay_core.protocol.calls import Need, ServiceCall, TableStatus
from replay_core.spec.table import TableInfo
from replay_core.threads import NoThreadError, Workers, start_thread
from replay_core.waiting import Deadline

# Told of a shard that is down, and of its call if that was sent and may have arrived.
OnMissed = Callable[[int, ServiceCall[Any] | None], None]
_NOT_CALLED = UnavailableError("the shard is known to be down")  # never raised
_PROBE_SECONDS = 0.25
_PROBE_TIMEOUT = 8.0  # short of the time after which a wait is logged


class ShardPool:
    """A client's shards, with what it owes each, and what it knows of their tables."""

    def __init__(self, shards: Sequence[Remote], tolerant: bool) -> None:
        addresses = [shard.endpoint.source for shard in shards]
        if not 0 < len(shards) <= MAX_SHARDS or any(addresses.count(each) > 1 for each in addresses):
            raise InvalidInputError(f"a sharded service needs 1 to {MAX_SHARDS} different addresses, got {addresses}")
        self.shards = shards
        self.backlogs = [ShardBacklog(shard, remote) for shard, remote in enumerate(shards)]
        self.tolerant = tolerant and len(shards) > 1
        self.down: dict[int, str] = {}  # with the reason
        self.closed = False
        self.leases = HeldLeases()
        self._tables: dict[str, ShardedTable] = {}
        self._workers = Workers("shard call")

    def up(self, deadline: Deadline) -> list[int]:
        """The shards that are up. Waits if there is none."""
        since = time.monotonic()
        while not (up := [shard for shard in range(len(self.shards)) if shard not in self.down]):
            reason = f"every shard is down: {'; '.join(self.down.copy().values())}"
            deadline.check_server(reason, since, self.shards[0].connect_timeout)
            time.sleep(0.02)
        deadline.unreachable_since = None
        return up

    def ask_all(
        self, make: ServiceCall[Any] | Callable[[int], ServiceCall[Any]], deadline: Deadline, *, needed: bool = False
    ) -> dict[int, Any]:
        """Call all shards that are up, or all if they are `needed`. Returns results by shard, from at least one."""
        while True:
            shards = range(len(self.shards)) if needed else self.up(deadline)
            if results := self.each(shards, make, deadline, needed=needed):
                return results

    def status(self, table: str, deadline: Deadline) -> dict[int, TableStatus]:
        """The table's status on every shard that is up."""
        results = self.ask_all(calls.status([Need(table)]), deadline)
        return {shard: status for shard, (status,) in results.items()}

    def describe(self, names: Sequence[str], deadline: Deadline) -> dict[str, dict[int, TableInfo]]:
        """Each table's parts on the shards that are up, after checking that they can act as one."""
        by_run: dict[int, Any] = {}
        by_name: dict[str, dict[int, TableInfo]] = {}
        for shard, infos in self.ask_all(calls.describe(names), deadline).items():
            endpoint = self.shards[shard].endpoint
            if (twin := by_run.setdefault(endpoint.run_id, endpoint)) is not endpoint:
                raise InvalidInputError(f"{twin.address} and {endpoint.address} are the same server")
            for info in infos:
                by_name.setdefault(info.name, {})[shard] = info
        for parts in by_name.values():
            check_alike(parts)
        return by_name

    def table(self, name: str, deadline: Deadline) -> ShardedTable:
        """What is known of a table. The shards are asked only if one is up that has yet to describe it."""
        known = self._tables.get(name)
        if known is None or (len(known.parts) < len(self.shards) and set(self.up(deadline)) - known.parts.keys()):
            parts = self.describe([name], deadline)[name]
            known = self._tables[name] = ShardedTable({**known.parts, **parts} if known else parts)
        return known

    def each(
        self,
        shards: Iterable[int],
        make: ServiceCall[Any] | Callable[[int], ServiceCall[Any]],
        deadline: Deadline,
        *,
        needed: bool = False,
        on_missed: OnMissed | None = None,
    ) -> dict[int, Any]:
        """Send each shard the call, or its own, and then read every reply.

        Shards that are down are left out, unless `needed`. A shard gets its backlog before its call is made.
        A caller whose calls change something gives `on_missed`, to `owe` what did not arrive.
        """
        optional = self.tolerant and not needed
        outcomes: dict[int, Any] = dict.fromkeys(sorted(shards), _NOT_CALLED)  # or a result, or an error
        made = {}
        for shard in outcomes:
            backlog = self.backlogs[shard]
            if optional and shard in self.down:
                if on_missed is None or not backlog.is_full():
                    continue
                backlog.deliver(deadline)
            elif backlog:
                try:
                    backlog.deliver(ShardDeadline(deadline, optional, deadline.cancelled))
                except UnavailableError as error:
                    outcomes[shard] = error
                    continue
            made[shard] = make if isinstance(make, ServiceCall) else make(shard)
        # A session that gets no answer is not used again, so that no later request replaces its receipt.
        lent = [shard for shard, call in made.items() if call.session is None] if on_missed else []
        for shard in lent:
            made[shard].session = self.shards[shard].sessions.take()
        try:
            run_round(self.shards, made, deadline, optional, self._workers, outcomes)
        finally:
            for shard in lent:
                if not isinstance(outcomes[shard], UnavailableError):
                    self.shards[shard].sessions.give_back(made[shard].session)
        results = {shard: each for shard, each in outcomes.items() if not isinstance(each, BaseException)}
        for shard in results if needed else ():
            self.down.pop(shard, None)
        if len(results) < len(outcomes):
            errors = {shard: each for shard, each in outcomes.items() if shard not in results}
            self._handle_misses(errors, made, optional, on_missed)
        deadline.unreachable_since = None
        return results

    def _handle_misses(
        self,
        errors: dict[int, Exception],
        made: dict[int, ServiceCall[Any]],
        optional: bool,
        on_missed: OnMissed | None,
    ) -> None:
        """Mark shards as down and owe them what they missed. Only then warn or raise, since a warning may raise too."""
        gone = [shard for shard, error in errors.items() if optional and isinstance(error, UnavailableError)]
        newly_down = [shard for shard in gone if errors[shard] is not _NOT_CALLED and shard not in self.down]
        for shard in newly_down:
            self.down[shard] = str(errors[shard])
            if not self._start_probe(shard):
                self.down.pop(shard, None)  # nobody would notice its return, so each call tries it
        if on_missed is not None:
            for shard in gone:
                on_missed(shard, made.get(shard))
        for shard in newly_down:
            name = self.backlogs[shard].name
            warn(f"{name} is down, and work goes on over the others until it is back: {errors[shard]}")
        for shard, error in errors.items():
            if shard not in gone:
                raise error

    def drain(self, deadline: Deadline) -> None:
        """Drain every backlog, and raise for those that fail. After one has timed out, the rest get a single try."""
        errors: list[ReplayError] = []
        for backlog in self.backlogs:
            try:
                backlog.drain(deadline)
            except ReplayError as error:
                errors.append(error)
                if isinstance(error, TimeoutError):
                    deadline = Deadline(deadline.what, 0.0)
        if errors:
            raise type(errors[0])("; ".join(map(str, errors)))

    def owe(self, shard: int, entry: OwedCall | OwedItems, topic: Hashable = None) -> None:
        """Have the shard given this when it is back."""
        self.backlogs[shard].add(entry, topic)
        if shard not in self.down:  # its probe has ended meanwhile
            self._start_probe(shard)

    def _start_probe(self, shard: int) -> bool:
        with contextlib.suppress(NoThreadError):
            start_thread("shard probe", _probe, weakref.ref(self), self.backlogs[shard])
            return True
        return False

    def close(self) -> None:
        self.closed = True
        self._workers.close()
        for backlog, shard in zip(self.backlogs, self.shards):
            backlog.forget()
            shard.close()


def _probe(reference: "weakref.ref[ShardPool]", backlog: ShardBacklog) -> None:
    """Wait for a shard, and deliver its backlog. It keeps no dropped client alive, but delivers what that owes."""

    def unwanted() -> bool:
        pool = reference()
        return not backlog.vital() if pool is None else pool.closed

    while not unwanted():
        try:
            backlog.deliver(Deadline("a probe", _PROBE_TIMEOUT, unwanted))
        except (ReplayError, MemoryError, ReplayWarning):  # the warning of a restart, where warnings are errors
            pass
        else:
            if getattr(reference(), "down", {}).pop(backlog.shard, None) is not None:
                log.info("%s is back", backlog.name)
            if not backlog:
                return
        time.sleep(_PROBE_SECONDS)
