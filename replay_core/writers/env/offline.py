"""Recorded steps through the env writer's logic, so that offline and online items are alike."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.protocol.calls import Admission
from replay_core.spec.arrays import to_numpy
from replay_core.spec.kinds import ItemKind
from replay_core.writers.env.parts import FLAG, FLOAT, Part, scalars
from replay_core.writers.env.staging import StepLog, with_resets


class FlatWriter:
    """Takes runs of consecutive steps of one stream. A ratio limiter does not hold it.

    `on_keys(table, keys)` is told of the items as they are confirmed, on the writer's thread. As a context manager it
    closes or, after an error, aborts.
    """

    def __init__(
        self,
        client: ClientState,
        items: Mapping[str, ItemKind],
        *,
        priority: Callable[[Any], Any] | None = None,
        on_keys: Callable[[str, np.ndarray], None] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._log = StepLog(
            client, items, 1,
            priority=priority, compress=True, max_buffer_bytes=2**25, timeout=timeout, admission=Admission.BULK,
        )  # fmt: skip
        self._sender = self._log.sender
        self._parts: list[Part] = []
        self._running = False  # whether an episode is open
        self._sender.worker.on_keys = on_keys
        weakref.finalize(self, self._sender.close_in_background).atexit = False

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
    ) -> None:
        """`first[i]` says that row i starts an episode, and only there is `obs` read. An open one ends as truncated."""
        log = self._log
        lead = to_numpy(first, "first").shape[:1]
        starts = scalars("first", first, lead, FLAG)
        if not len(starts):
            return
        results = [scalars("reward", reward, lead, FLOAT)]
        results += [scalars("terminated", terminated, lead, FLAG), scalars("truncated", truncated, lead, FLAG)]
        ended = results[1] | results[2]
        if (unopened := np.concatenate([[not self._running], ended[:-1]]) & ~starts).any():
            raise InvalidInputError(f"row {unopened.argmax()} follows the end of an episode, but does not start one")
        values = [obs, action] if extras is None else [obs, action, extras]
        parts = self._parts or log.plan([Part.like(*pair, lead) for pair in zip(("obs", "action", "extras"), values)])
        if len(parts) != len(values):
            raise SignatureError("extras must be given at every step or at none")
        observed = parts[0].columns(obs, lead)
        values[0] = next_obs
        columns = [column for part, value in zip(parts, values) for column in part.columns(value, lead)] + results
        for start in range(0, len(starts), log.block_entries):
            piece = slice(start, start + log.block_entries)
            before = np.flatnonzero(starts[piece])
            envs = np.zeros(len(starts[piece]), np.int32)
            firsts = [column[piece][before] for column in observed]
            entries = with_resets(envs, [column[piece] for column in columns], before, envs[before], firsts)
            log.append([entries], self._commit, parts, not ended[piece][-1])

    def _commit(self, parts: list[Part], running: bool) -> None:
        self._parts = parts
        self._running = running

    def flush(self, timeout: float | None = None) -> None:
        """Block until every complete item is in its table, and `on_keys` knows of it."""
        self._sender.flush(timeout)

    def close(self) -> None:
        """End an open episode as truncated, and flush."""
        self._sender.close()

    def abort(self) -> None:
        """Drop what is unsent. On return no further item can go in, and `on_keys` knows of all that did."""
        self._sender.stop(settle=True)

    def __enter__(self) -> "FlatWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self.abort()
