"""Where episodes begin: whose a call's rows are, and which of them are steps and which first observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, warn
from replay_core.spec import arrays
from replay_core.writers.env import conventions
from replay_core.writers.env.conventions import NEXT_STEP, SAME_STEP, GameCounters
from replay_core.writers.saved import describe_array, make_array

_UNSURE = "Is the mode right? Mark an end that has no reset with continues="
_NO_ROWS = np.empty(0, np.int64)


class EnvStates:
    """Where each env of a writer stands. Only `note_reset` and `note_steps` move them on, once a call is written.

    Rows are flat here: they hold one or more steps of `envs`, step by step.

    Attributes:
        all: The ids of all envs. A call that names none has this very array as its `envs`.
        waiting: Whether each env waits for an episode's first observation. The kernels of plain steps set it too.
        are_plain: Whether the next step of all envs may be a plain one.
    """

    def __init__(self, env: Any, num_envs: int | None, autoreset: Any) -> None:
        self.num_envs, self.autoreset = conventions.read_env(env, num_envs, autoreset)
        count = self.num_envs or 1
        self.all = np.arange(count, dtype=np.int32)
        self.batch_shape: tuple[int, ...] = () if self.num_envs is None else (count,)
        self.is_ale = conventions.is_ale(env)
        self.waiting = np.ones(count, bool)
        self.are_plain = False
        self._started = np.zeros(count, bool)  # whether the env has ever had a first observation
        self._all_started = False
        self._latest = self.all  # the envs of the last call's rows
        self._games: GameCounters | None = None  # ALE's counters, once they have been seen
        # Of an async pool: the columns of each env's last action, and whether that awaits its answer.
        self._is_pool = False
        self._sent: list[np.ndarray] = []
        self._pending = np.zeros(count, bool)
        self._env = env
        self._is_mode_sure = conventions.tells_mode(env, autoreset)
        self._has_warned = False

    def ids(self, name: str, value: Any) -> np.ndarray:
        """An argument that names envs, checked."""
        ids = arrays.to_numpy(value, name)
        listed = ids.tolist() if ids.ndim == 1 and ids.dtype.kind in "iu" else []
        if not listed or min(listed) < 0 or max(listed) >= len(self.all) or len(set(listed)) < len(listed):
            raise InvalidInputError(f"{name} must be distinct integers from 0 to {len(self.all) - 1}, got {ids}")
        return ids.astype(np.int32)

    def shape_of(self, envs: np.ndarray) -> tuple[int, ...]:
        """The leading axes of one step's values."""
        return self.batch_shape if envs is self.all else envs.shape

    def route(self, info: Any, env_ids: Any, action_ids: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The envs of the results, and those of the actions if they are others."""
        told = info.get("env_id") if isinstance(info, Mapping) else None
        if told is not None and not (np.ndim(told) == 1 and len(told) < len(self.all)):
            told = None  # no async pool
        if env_ids is None and told is None:
            if action_ids is not None:
                raise InvalidInputError("action_ids= needs env_ids=, which says whose results these are")
            return self.all, None
        envs = self.ids("env_ids", told if env_ids is None else env_ids)
        if action_ids is not None:
            return envs, self.ids("action_ids", action_ids)
        if env_ids is None and "episode_frame_number" in info:  # ALE sends actions to the envs that answered last
            return envs, self._latest
        if told is not None or (self.is_ale and len(envs) < len(self.all)):
            raise InvalidInputError(
                "an async pool answers for other envs than it was sent actions for, so say whose the actions are: "
                "action_ids= the ids that they were sent to, or action_ids=env_ids if they are lined up with the "
                "results. With ALE's info, you can instead leave out both"
            )
        return envs, None

    def check_started(self, envs: np.ndarray) -> None:
        """Refuse a step of all envs before their reset. One that names its envs may bring their first observations."""
        if envs is self.all and not self._all_started:
            raise InvalidInputError(f"env {self._started.argmin()} has stepped before writer.reset(obs) was called")

    def pair(
        self, sent_to: np.ndarray, actions: list[np.ndarray], envs: np.ndarray, is_first: np.ndarray
    ) -> list[np.ndarray]:
        """Keep the columns of the actions sent to some envs of a pool. Returns those that `envs` have just finished."""
        lacking = ~self._pending
        lacking[sent_to] = False
        if (stepped := lacking[envs] & ~is_first).any():
            raise InvalidInputError(f"env {envs[stepped.argmax()]} has stepped, but the writer saw no action for it")
        if not self._is_pool:  # the first step may be refused, and the next have other fields
            self._sent = [np.zeros((len(self.all), *column.shape[1:]), column.dtype) for column in actions]
        for kept, column in zip(self._sent, actions):
            kept[sent_to] = column
        return [kept[envs] for kept in self._sent]

    def note_reset(self, envs: np.ndarray, rows: np.ndarray) -> None:
        """Note that `envs` were reset, by a call that had a row for each env of `rows`."""
        self.waiting[envs] = False
        self._started[envs] = True
        self._note_call(rows, self._games and self._games.after(envs, None))

    def note_steps(
        self, envs: np.ndarray, sent_to: np.ndarray | None, waits: np.ndarray, games: GameCounters | None
    ) -> None:
        """Note that `envs` have stepped. `waits` and `games` are from `find`."""
        if envs is self.all:
            self.waiting[:] = waits
        else:
            self.waiting[envs] = waits
            self._started[envs] = True
        if sent_to is not None:
            self._is_pool = True
            self._pending[sent_to] = True
            self._pending[envs] = False
        if not (self.are_plain and envs is self.all and games is None):  # or nothing else has changed
            self._note_call(envs, games)

    def _note_call(self, rows: np.ndarray, games: GameCounters | None) -> None:
        self._latest = rows
        self._games = games
        self._all_started = self._all_started or bool(self._started.all())
        self.are_plain = self._all_started and rows is self.all and games is None

    def find(
        self,
        envs: np.ndarray,
        batch_shape: tuple[int, ...],
        columns: list[np.ndarray],
        continues: np.ndarray | None,
        info: Any,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, GameCounters | None]:
        """Find where episodes start and end in a step's `columns`, by the autoreset mode.

        Returns:
            A flag for each row that is a first observation and no step; the rows that end an episode and yet hold the
            next one's first observation; which of `envs` then wait for one; and ALE's counters then.
        """
        ended = columns[-2] | columns[-1]
        is_first = self.waiting if envs is self.all else self.waiting[envs]
        games = self._games
        counters = None
        if type(info) is dict and "env_id" in info and "episode_frame_number" in info:
            if envs is self.all and games and games.all_go_on(info) and not np.count_nonzero(ended | is_first):
                return is_first, _NO_ROWS, ended, GameCounters(games.began, info["episode_frame_number"].copy())
            games = games or GameCounters(*np.full((2, len(self.all)), -1, np.int64))
            counters = GameCounters.read(info, batch_shape)
            same_game, new_game = games.compare(envs, counters)

        # After an end, the env `waits` for a first observation, or has `restarted` already, or just goes on.
        waits = ended if continues is None else ended & ~continues
        restarted = _NO_ROWS
        if self.autoreset == NEXT_STEP and np.count_nonzero(waits) and conventions.has_final_obs(info):
            raise InvalidInputError(
                "info holds a final observation, as in same-step mode, but autoreset is 'next_step'"
            )
        if self.autoreset == SAME_STEP:
            restarted = (waits if counters is None else waits & ~same_game).nonzero()[0]
            waits = np.zeros(len(ended), bool)

        if len(ended) > len(envs):
            is_first = np.concatenate([is_first, waits[: -len(envs)]])
            waits = waits[-len(envs) :]
        if counters is not None:
            is_first = is_first & ~same_game
        if np.count_nonzero(is_first):
            self._check_firsts(envs, is_first, ended, columns[-3], columns[0] if counters is None else None)
        if counters is not None:  # a reset that the writer was not told of
            is_first |= new_game & ~ended
        return is_first, restarted, waits, games and games.after(envs, counters)

    def _check_firsts(
        self, envs: np.ndarray, is_first: np.ndarray, ended: np.ndarray, reward: np.ndarray, obs: np.ndarray | None
    ) -> None:
        """Refuse a step in a row that must be a first observation."""

        def follow_ends() -> np.ndarray:
            return is_first & np.tile(self._started[envs], len(is_first) // len(envs))

        if self.autoreset != NEXT_STEP and (stepped := follow_ends()).any():
            raise InvalidInputError(
                f"env {envs[stepped.argmax() % len(envs)]} has stepped on after its episode ended: call "
                "writer.reset(obs, mask=...) first, or mark an end that has no reset with continues="
            )
        if np.count_nonzero(ended[is_first]):
            raise InvalidInputError(
                f"env {envs[(ended & is_first).argmax() % len(envs)]} has ended twice in a row, but in next-step mode "
                f"the row after an end is the reset. {_UNSURE}"
            )
        if self.is_ale and obs is not None and conventions.shows_play(self._env, obs[is_first]):
            raise InvalidInputError(
                "ALE has ended an episode without a reset, as it does with life_loss_info=True: pass its info, which "
                "tells a lost life from a new game"
            )
        if not np.count_nonzero(reward[is_first]):  # a reset has no reward, unless that was shaped
            return
        if not self._is_mode_sure and np.count_nonzero(reward[follow_ends()]):
            raise InvalidInputError(
                "the row after an episode's end has a reward, so it is a step, but autoreset='next_step' takes it for "
                "the reset. Give the env's real mode, or mark an end that has no reset with continues=. If the mode is "
                "right and the reward was shaped, pass env=, or give that row a reward of 0"
            )
        if not self._has_warned:
            self._has_warned = True
            warn(f"a row that starts an episode has a reward, which is not stored, since the row is no step. {_UNSURE}")

    def describe(self) -> dict[str, Any]:
        """The envs as JSON, for a writer's state."""
        envs = {
            "started": self._started.tolist(),
            "waiting": self.waiting.tolist(),
            "latest": self._latest.tolist(),
            "games": self._games and np.array(self._games).tolist(),
        }
        sent = {"columns": list(map(describe_array, self._sent)), "pending": self._pending.tolist()}
        return {"envs": envs, "sent": sent if self._is_pool else None}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `describe`, for envs that have not stepped."""
        envs = saved["envs"]
        self._started[:] = envs["started"]
        self._all_started = False
        self.waiting[:] = envs["waiting"]
        if saved["sent"]:
            self._is_pool = True
            self._sent = list(map(make_array, saved["sent"]["columns"]))
            self._pending[:] = saved["sent"]["pending"]
        latest = self.all if envs["latest"] == self.all.tolist() else np.array(envs["latest"], np.int32)
        self._note_call(latest, envs["games"] and GameCounters(*np.array(envs["games"], np.int64)))
