"""Recorded steps through the env writer's logic, so that offline and online items are alike."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.client.core import Core
from replay_core.engine.calls import Admission
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.structure.arrays import to_numpy
from replay_core.writers.kinds import ItemKind
from replay_core.writers.staging import Part, StepLog, scalars, with_resets


class FlatWriter:
    """Takes runs of consecutive steps of one stream. A ratio limiter does not hold it.

    `on_keys(table, keys)` is told of the items as they are confirmed, on the writer's thread.
    """

    def __init__(
        self,
        core: Core,
        items: Mapping[str, ItemKind],
        *,
        priority: Callable[[Any], Any] | None = None,
        on_keys: Callable[[str, np.ndarray], None] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._log = StepLog(
            core,
            items,
            1,
            priority=priority,
            compress=True,
            max_buffer_bytes=2**25,
            timeout=timeout,
            admission=Admission.BULK,
        )
        self._log.sender.on_keys = on_keys
        self._running = False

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
        """`first[i]` says that row i starts an episode; one still open then ends as truncated. Only there is `obs` read."""
        log, lead = self._log, to_numpy(first, "first").shape[:1]
        starts = scalars("first", first, lead, bool)
        if not len(starts):
            return
        results = [scalars("reward", reward, lead, np.float32)]
        results += [scalars("terminated", terminated, lead, bool), scalars("truncated", truncated, lead, bool)]
        ended = results[1] | results[2]
        if (unopened := np.concatenate([[not self._running], ended[:-1]]) & ~starts).any():
            raise InvalidInputError(f"row {unopened.argmax()} follows the end of an episode, but does not start one")
        values = {"obs": next_obs, "action": action, **({} if extras is None else {"extras": extras})}
        parts = log.parts or {
            name: Part.like(name, obs if name == "obs" else each, lead) for name, each in values.items()
        }
        if parts.keys() != values.keys():
            raise SignatureError("extras must be given at every step or at none")
        columns = [column for name, part in parts.items() for column in part.columns(values[name], lead)] + results
        observed = parts["obs"].columns(obs, lead)
        with log.sender.lock:
            if not log.parts:
                log.learn(parts)
        for start in range(0, len(starts), log.block_entries):
            piece = slice(start, start + log.block_entries)
            before, envs = np.flatnonzero(starts[piece]), np.zeros(len(starts[piece]), np.int32)
            firsts = [column[piece][before] for column in observed]
            entries = with_resets(envs, [column[piece] for column in columns], before, envs[before], firsts)
            with log.sender.lock:
                log.sender.admit()
                log.append(*entries)
        self._running = not ended[-1]

    def flush(self) -> None:
        self._log.sender.flush()

    def close(self) -> None:
        """End an open episode as truncated, and flush."""
        self._log.close()

    def abort(self) -> None:
        """Stop without sending what is still buffered."""
        self._log.sender.stop()
        self._log.close()
