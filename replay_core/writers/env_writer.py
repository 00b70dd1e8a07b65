"""One call a step for a whole vector environment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.client.core import Core
from replay_core.errors import ClosedError, InvalidInputError, SignatureError, warn
from replay_core.kernels.steps_rows import RESET, STEP
from replay_core.structure.arrays import to_numpy
from replay_core.writers.envs import NEXT_STEP, SAME_STEP, as_in_space, final_observations, read_env
from replay_core.writers.kinds import ItemKind
from replay_core.writers.staging import Part, StepLog, scalars, with_resets

_FLOAT, _FLAG = np.dtype(np.float32), np.dtype(bool)


class EnvWriter:
    """Turns the steps of environments into items. Made by `Client.env_writer`.

    Steps are copied at the call and sent in the background. A call blocks only while the buffer is full, and an error
    of the background surfaces at the next call. A call that raises has written nothing.

    Args:
        items: For each table, the kind of item to make. The tables share their steps.
        env: A Gymnasium env or vector env, from which the number of envs and the autoreset mode are read.
        num_envs: Without `env`. Leave it out for a single env whose values have no batch axis.
        autoreset: Without `env`: "next_step", "same_step" or "disabled".
        priority: A function from a batch of new items to their priorities, for kinds that have none of their own.
        compress: Whether to compress images (uint8 with two or more axes), or the paths of the fields to compress.
        timeout: For each wait: on a full buffer, in `flush` and in `close`, and for a server that is away.
    """

    def __init__(
        self,
        core: Core,
        items: Mapping[str, ItemKind],
        *,
        env: Any = None,
        num_envs: int | None = None,
        autoreset: Any = None,
        priority: Callable[[Any], Any] | None = None,
        compress: bool | Sequence[str] | None = True,
        max_buffer_bytes: int = 2**25,
        timeout: float | None = None,
    ) -> None:
        self.num_envs, self.autoreset = read_env(env, num_envs, autoreset)
        self._env, self._lead = env, () if self.num_envs is None else (self.num_envs,)
        self._all = np.arange(self.num_envs or 1, dtype=np.int32)
        self._started = np.zeros(len(self._all), bool)
        self._waiting = np.ones(len(self._all), bool)  # for the first observation of an episode
        self._all_started = self._doubted = False
        self._log = StepLog(
            core, items, len(self._all),
            priority=priority, compress=compress, max_buffer_bytes=max_buffer_bytes, timeout=timeout,
        )  # fmt: skip
        self._sender = self._log.sender

    def reset(self, obs: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Start episodes at `obs`. An episode that was running ends as truncated.

        With `mask`, `obs` has a row for every env and only the masked ones are reset. With `env_ids`, it has a row
        for each of those.
        """
        envs, lead = self._choose(env_ids)
        with self._sender.lock:
            self._admit()
            part = self._log.parts.get("obs") or Part.like("obs", obs, lead)
            columns = part.columns(obs, lead)
            if mask is not None:
                chosen = scalars("mask", mask, lead, _FLAG)
                envs, columns = envs[chosen], [column[chosen] for column in columns]
            self._log.parts["obs"] = part
            if len(envs):
                self._log.append(envs, RESET, columns)
            self._started[envs], self._waiting[envs] = True, False
            self._all_started = bool(self._started.all())

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        final_obs: Any = None,
        extras: Any = None,
        env_ids: Any = None,
        continues: Any = None,
    ) -> None:
        """Record `action` and what the env returned for it: `writer.step(action, *envs.step(action))`.

        Args:
            final_obs: In same-step mode, the last observations of the episodes that ended, if `info` lacks them.
            extras: Any nest of arrays that belongs to the action, such as log-probabilities or recurrent state.
            env_ids: The env of each row, of all arguments, when only some envs have stepped. An env's first row, if
                it was never reset, is its first observation.
            continues: Marks envs whose end is followed by no reset, as at a lost life. Their next episode starts
                from `obs`.
        """
        envs, lead = (self._all, self._lead) if env_ids is None else self._choose(env_ids)
        self._write(envs, lead, 1, action, obs, reward, terminated, truncated, info, final_obs, extras, continues)

    def steps(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        final_obs: Any = None,
        extras: Any = None,
        continues: Any = None,
    ) -> None:
        """The same as T calls of `step`, for arguments with a leading time axis, as a jitted scan returns them."""
        shape = to_numpy(reward, "reward").shape
        if len(shape) <= len(self._lead):
            raise SignatureError(f"reward has shape {shape}, but steps() needs a time axis before {self._lead}")
        if shape[0]:
            arguments = (action, obs, reward, terminated, truncated, info, final_obs, extras, continues)
            self._write(self._all, (shape[0], *self._lead), shape[0], *arguments)

    def _choose(self, env_ids: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        if env_ids is None:
            return self._all, self._lead
        ids = to_numpy(env_ids, "env_ids")
        is_list = ids.ndim == 1 and ids.dtype.kind in "iu" and len(ids) > 0
        if not is_list or ids.min() < 0 or ids.max() >= len(self._all) or len(np.unique(ids)) < len(ids):
            raise InvalidInputError(f"env_ids must be distinct integers from 0 to {len(self._all) - 1}, got {ids}")
        return ids.astype(np.int32), (len(ids),)

    def _admit(self) -> None:
        self._sender.admit()
        if self._log.finished:
            raise ClosedError("the writer is being closed")

    def _write(
        self, envs: np.ndarray, lead: tuple[int, ...], times: int, action: Any, obs: Any, reward: Any,
        terminated: Any, truncated: Any, info: Any, final_obs: Any, extras: Any, continues: Any,
    ) -> None:  # fmt: skip
        log = self._log
        with self._sender.lock:
            self._admit()
            if not self._all_started and envs is self._all:
                raise InvalidInputError(f"env {self._started.argmin()} has stepped before writer.reset(obs) was called")
            parts = log.parts if "action" in log.parts else self._first_parts(action, obs, extras, lead)
            observed = parts["obs"].columns(obs, lead)
            columns = observed + parts["action"].columns(action, lead)
            if (extras is None) == ("extras" in parts):
                raise SignatureError("extras must be given at every step or at none")
            if extras is not None:
                columns += parts["extras"].columns(extras, lead)
            reward = scalars("reward", reward, lead, _FLOAT)
            terminated, truncated = (
                scalars("terminated", terminated, lead, _FLAG),
                scalars("truncated", truncated, lead, _FLAG),
            )
            columns += (reward, terminated, truncated)

            ended = waits = terminated | truncated
            restarts = ended if self.autoreset == SAME_STEP else None  # rows whose `obs` starts an episode at once
            if continues is not None:
                continues = scalars("continues", continues, lead, _FLAG) & ended
                restarts, waits = ended if restarts is not None else continues, ended & ~continues
            if self.autoreset == SAME_STEP:
                self._put_final_obs(parts["obs"], columns, lead, waits, final_obs, info)
                waits = np.zeros_like(ended)
            elif final_obs is not None or (type(info) is dict and "final_obs" in info):
                raise InvalidInputError(f"a final_obs belongs to same-step mode, but autoreset is {self.autoreset!r}")
            opening = self._waiting if envs is self._all else self._waiting[envs]
            if times > 1:
                opening = np.concatenate([opening, waits[: -len(envs)]])
            if np.count_nonzero(opening):
                self._check_openings(envs, opening, ended, reward)

            if parts is not log.parts:
                log.learn(parts)
            self._append(envs, times, opening, columns, observed, restarts)
            if envs is self._all:
                self._waiting = waits[-len(envs) :] if times > 1 else waits
            else:
                self._waiting[envs], self._started[envs] = waits, True
                self._all_started = bool(self._started.all())

    def _first_parts(self, action: Any, obs: Any, extras: Any, lead: tuple[int, ...]) -> dict[str, Part]:
        parts = {"obs": self._log.parts.get("obs") or Part.like("obs", obs, lead)}
        parts["action"] = as_in_space(Part.like("action", action, lead), self._env)
        if extras is not None:
            parts["extras"] = Part.like("extras", extras, lead)
        return parts

    def _put_final_obs(
        self,
        obs: Part,
        columns: list[np.ndarray],
        lead: tuple[int, ...],
        was_reset: np.ndarray,
        final_obs: Any,
        info: Any,
    ) -> None:
        """Give the rows of episodes that ended their last observation, in place of the next episode's first."""
        if not np.count_nonzero(was_reset):
            return
        if final_obs is None and isinstance(info, Mapping):
            final_obs = info.get("final_obs", info.get("final_observation"))
        if final_obs is None:
            raise InvalidInputError(
                "an episode ended in same-step mode, where obs is already the next episode's, and there is no final "
                "observation: pass the env's info, or final_obs=. If the env has none and next_obs at an end does not "
                "matter, say so with final_obs=obs"
            )
        rows = np.flatnonzero(was_reset)
        for index, finals in enumerate(final_observations(obs, final_obs, lead, rows)):
            columns[index] = columns[index].copy()
            columns[index][rows] = finals

    def _check_openings(self, envs: np.ndarray, opening: np.ndarray, ended: np.ndarray, reward: np.ndarray) -> None:
        """Rows of envs that wait for a first observation must be just that, and not steps."""
        if self.autoreset != NEXT_STEP:
            stepped = opening & np.tile(self._started[envs], len(opening) // len(envs))
            if stepped.any():
                raise InvalidInputError(
                    f"env {envs[stepped.argmax() % len(envs)]} has stepped on after its episode ended: call "
                    "writer.reset(obs, mask=...) first, or mark an end that has no reset with continues="
                )
        if np.count_nonzero(ended[opening]):
            raise InvalidInputError(
                f"env {envs[(ended & opening).argmax() % len(envs)]} has ended twice in a row, but in next-step mode the "
                "row after an end is the reset. Is the mode right? Mark an end that has no reset with continues="
            )
        if not self._doubted and np.count_nonzero(reward[opening]):
            self._doubted = True
            warn(
                "the row after an episode's end has a reward, but in next-step mode it is the reset and is not stored "
                "as a step. Is the mode right? Mark an end that has no reset with continues="
            )

    def _append(
        self, envs: np.ndarray, times: int, opening: np.ndarray, columns: list[np.ndarray],
        observed: list[np.ndarray], restarts: np.ndarray | None,
    ) -> None:  # fmt: skip
        rows = np.flatnonzero(restarts) if restarts is not None else ()
        if times == 1:
            self._log.append(envs, opening, columns)  # True and False are RESET and STEP
            if len(rows):
                self._log.append(envs[rows], RESET, [column[rows] for column in observed])
            return
        entry_envs, kinds = np.tile(envs, times), opening.astype(np.int8)
        if len(rows):
            before = (np.asarray(rows) // len(envs) + 1) * len(envs)
            firsts = [column[rows] for column in observed]
            entry_envs, merged, columns = with_resets(entry_envs, columns, before, entry_envs[rows], firsts)
            merged[merged == STEP] = kinds
            kinds = merged
        for start in range(0, len(kinds), self._log.block_entries):
            piece = slice(start, start + self._log.block_entries)
            self._log.append(entry_envs[piece], kinds[piece], [column[piece] for column in columns])

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every complete item is in its table. Episodes run on."""
        self._sender.flush(timeout)

    def close(self) -> None:
        """End the running episodes as truncated, and flush. If that times out, it can be called again."""
        self._log.close()

    def __enter__(self) -> "EnvWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._log.__exit__(kind, *exception)
