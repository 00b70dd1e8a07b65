"""From RLlib's chunks of episodes to items with the fields of `replay_core.Transitions`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.utils.spaces.space_utils import batch as stack

from replay_ray._rllib.nests import join, take

_MAX_OPEN = 2**16  # episodes of runners that died are never continued, so the oldest are closed beyond this many


class Run(NamedTuple):
    """Consecutive steps of one episode, with one more observation than the rest."""

    obs: Any
    action: Any
    reward: np.ndarray
    end: int  # the episode's step count after the run
    terminated: bool = False
    truncated: bool = False


def _column(buffer: Any) -> Any:
    if buffer.finalized:
        return take(buffer.data, slice(buffer.lookback, None))
    return stack(buffer.data[buffer.lookback :])


def _run_of(chunk: Any) -> Run:
    terminated = bool(chunk.is_terminated)
    columns = _column(chunk.observations), _column(chunk.actions), _column(chunk.rewards)
    return Run(*columns, chunk.t, terminated, bool(chunk.is_truncated))


class Cutter:
    """Makes one item of every step. An open episode's last steps wait here until enough have followed them."""

    def __init__(self, n_step: int | Sequence[int], gamma: float, seed: int | None) -> None:
        # As in RLlib, a pair is a range without its upper end.
        low, high = n_step if isinstance(n_step, Sequence) else (n_step, n_step + 1)
        self._shortest, self._longest = int(low), int(max(high - 1, low))
        self._gamma, self._random = gamma, np.random.default_rng(seed)
        self._open: dict[str, Run] = {}

    def cut(self, chunks: Sequence[Any]) -> dict[str, Any] | None:
        """The items that these chunks complete, or None."""
        ready: list[tuple[Run, int]] = []  # and how many of its steps start an item now
        for chunk in chunks:
            if not len(chunk):
                continue
            run, before = _run_of(chunk), self._open.pop(chunk.id_, None)
            if before is not None and before.end == chunk.t_started:
                run = run._replace(
                    obs=join([take(before.obs, slice(-1)), run.obs]),
                    action=join([before.action, run.action]),
                    reward=np.concatenate([before.reward, run.reward]),
                )
            elif before is not None:  # a chunk was lost, and no item may span the gap
                ready.append((before, len(before.reward)))
            steps = len(run.reward)
            count = steps if run.terminated or run.truncated else max(steps - self._longest + 1, 0)
            if count:
                ready.append((run, count))
            if count < steps:
                rest = np.arange(count, steps + 1)  # indexing by an array copies, so the chunk is let go
                self._open[chunk.id_] = Run(
                    take(run.obs, rest), take(run.action, rest[:-1]), run.reward[rest[:-1]], run.end
                )
        while len(self._open) > _MAX_OPEN:
            run = self._open.pop(next(iter(self._open)))
            ready.append((run, len(run.reward)))
        return self._items(ready)

    def drain(self) -> dict[str, Any] | None:
        """The waiting steps, as items that span the steps known so far."""
        runs, self._open = self._open.values(), {}
        return self._items([(run, len(run.reward)) for run in runs])

    def _items(self, ready: list[tuple[Run, int]]) -> dict[str, Any] | None:
        if not ready:
            return None
        runs, counts = [run for run, _ in ready], np.array([count for _, count in ready])
        lengths = np.array([len(run.reward) for run in runs])
        ends, owner = lengths.cumsum(), np.arange(len(runs)).repeat(counts)
        step = np.arange(len(owner)) + (ends - lengths - counts.cumsum() + counts)[owner]  # among all runs' steps
        left = ends[owner] - step
        if self._shortest == self._longest:
            span = np.minimum(left, self._longest)
        else:
            span = np.minimum(left, self._random.integers(self._shortest, self._longest + 1, len(step)))
        rewards = join([run.reward for run in runs]).astype(np.float64)
        reward = rewards[step]
        for ahead in range(1, self._longest):
            within = np.flatnonzero(span > ahead)
            reward[within] += self._gamma**ahead * rewards[step[within] + ahead]
        last = span == left
        terminated = last & np.array([run.terminated for run in runs])[owner]
        obs, first = join([run.obs for run in runs]), step + owner  # each earlier run has one extra observation
        return {
            "obs": take(obs, first),
            "action": take(join([run.action for run in runs]), step),
            "reward": reward.astype(np.float32),
            "discount": (self._gamma**span * ~terminated).astype(np.float32),
            "next_obs": take(obs, first + span),
            "terminated": terminated,
            "truncated": last & np.array([run.truncated for run in runs])[owner],
        }
