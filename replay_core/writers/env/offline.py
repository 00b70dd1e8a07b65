"""Recorded steps through the env writer's logic, so that offline and online items are alike."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.gate import gated
from replay_core.protocol.calls import Admission
from replay_core.spec.arrays import to_numpy
from replay_core.spec.compression import Codecs
from replay_core.spec.kinds import ItemKind, Steps
from replay_core.spec.signature import Field
from replay_core.writers.env.entries import RESET, STEP, EntryBlock, with_resets
from replay_core.writers.env.parts import FLAG, NO_DISCOUNT, CodedFrames, StepParts, scalars, signed_discounts
from replay_core.writers.env.planning import StepPlanner
from replay_core.writers.env.staging import StepLog
from replay_core.writers.sender import FLUSH_SECONDS

# The discount of a step whose result was not recorded. Nothing bootstraps from its next_obs, and a Window masks it.
UNOBSERVED = np.float32(-0.0)
_BUFFER_BYTES = 2**25
_LEAST_DIRECT_STEPS = 2**13  # fewer do not pay for a job of their own


class FlatWriter:
    """Writes runs of consecutive steps, of one stream or of several, into one table.

    By default a ratio limiter does not hold it. `on_keys` is told of the items as they are confirmed, on the writer's
    thread. As a context manager it ends an open episode as truncated or, after an error, drops what is unsent.
    """

    @gated
    def __init__(
        self,
        client: ClientState,
        table: str,
        kind: ItemKind,
        on_keys: Callable[[np.ndarray], object],
        *,
        streams: int = 1,
        timeout: float | None = None,
        codecs: Codecs | None = None,
        declared: Mapping[str, Field | CodedFrames] | None = None,
        admission: Admission = Admission.BULK,
        borrows: bool = False,
    ) -> None:
        """`declared` has, by name, the fields whose length varies or that come coded. The first write reads it.

        With `borrows`, the caller leaves the arrays that it has written unchanged until the close.
        """
        self._planner = StepPlanner(client, {table: kind}, codecs, timeout, declared=declared)
        self._log = StepLog(client, self, admission, _BUFFER_BYTES, FLUSH_SECONDS, timeout)
        self._log.worker.on_keys = on_keys
        self._streams = streams
        self._borrows = borrows
        self._parts: StepParts | None = None
        self._running = False  # whether the last step has left its episode open

    @gated
    def write(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        next_obs: Any,
        first: Any,
        extras: Any = None,
        discount: Any = None,
        *,
        streams: np.ndarray | None = None,
        shows_discount: bool = False,
    ) -> None:
        """Write a step for each row.

        `first[i]` says that row i starts an episode, and only there is `obs` read. An open one then ends as truncated.
        `streams` has each row's, if there are several. The caller then answers for where their episodes start.
        """
        log = self._log
        batch_shape = to_numpy(first, "first").shape[:1]
        starts = scalars("first", first, batch_shape, FLAG)
        if not len(starts):
            return
        parts = self._parts
        if parts is None:
            parts, schema = self._planner.plan_first((obs, action, extras, reward), batch_shape, None, shows_discount)
            log.plan(self._planner.kinds, schema, self._streams)
        observed = parts.obs.columns(obs, batch_shape)
        columns = parts.columns((next_obs, action, extras, reward, terminated, truncated), batch_shape)
        ended = columns[-2] | columns[-1]
        if streams is None:
            streams = np.zeros(batch_shape, np.int32)
            if (unopened := np.concatenate([[not self._running], ended[:-1]]) & ~starts).any():
                raise InvalidInputError(
                    f"row {unopened.argmax()} follows the end of an episode, but does not start one"
                )
        columns.append(
            np.full(batch_shape, NO_DISCOUNT) if discount is None else signed_discounts(discount, batch_shape)
        )
        self._parts = parts
        if len(starts) >= _LEAST_DIRECT_STEPS and self._write_run(starts, observed, columns):
            self._running = not ended[-1]
            return
        for start in range(0, len(starts), log.block_entries):
            piece = slice(start, start + log.block_entries)
            before = np.flatnonzero(starts[piece])
            envs = streams[piece]
            firsts = [column[piece][before] for column in observed]
            log.append([with_resets(envs, [column[piece] for column in columns], before, envs[before], firsts)])
            self._running = not ended[piece][-1]

    def _write_run(self, starts: np.ndarray, obs: list[np.ndarray], columns: list[np.ndarray]) -> bool:
        """Have the steps go straight into an embedded table's chunks. Returns whether `runs.py` can do that."""
        log = self._log
        tables = log.embedded_tables()
        (target,) = log.builder.targets
        is_plain = isinstance(target.kind, Steps) and not (target.priority or log.builder.state.width)
        if tables is None or not is_plain or self._streams > 1 or not log.worker.is_bulk:
            return False
        if tables[target.table].config.max_bytes:
            return False
        from replay_core.writers.env.runs import append_run  # only programs with long loads compile its kernels

        envs = np.zeros(len(starts), np.int32)
        resets, steps = (
            EntryBlock([envs, np.full(len(starts), kind, np.int8), *map(np.ascontiguousarray, fields)], len(starts))
            for kind, fields in ((RESET, obs), (STEP, columns))
        )
        job = functools.partial(append_run, tables, log.builder, resets, steps, np.ascontiguousarray(starts))
        log.append_job(job, sum(column.nbytes for column in resets.columns + steps.columns))
        if not self._borrows:
            log.flush()
        return True

    def __enter__(self) -> "FlatWriter":
        return self

    @gated
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        """Close. On return no item can go in, and `on_keys` knows of all that did."""
        try:
            if kind is None:
                self._log.close()
        finally:
            self._log.stop(settle=True)
