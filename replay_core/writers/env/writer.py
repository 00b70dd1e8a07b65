"""The env writer, which takes one call a step for a whole vector environment."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.gate import gated
from replay_core.protocol.calls import Admission
from replay_core.spec import arrays
from replay_core.spec.compression import Codecs
from replay_core.spec.kinds import Episodes, ItemKind, Sequences
from replay_core.writers import saved
from replay_core.writers.env.boundaries import EnvStates
from replay_core.writers.env.conventions import (
    FINAL_OBS_KEYS,
    NEXT_STEP,
    SAME_STEP,
    final_obs_in,
    has_final_obs,
    with_final_obs,
)
from replay_core.writers.env.entries import RESET, STEP, Entries, with_resets
from replay_core.writers.env.missed import MissedCall, check_repeat, note_miss, without_envs
from replay_core.writers.env.parts import FLAG, NO_DISCOUNT, StepPart, StepParts, discounts, scalars
from replay_core.writers.env.plain import TAKEN, TO_CONVERT
from replay_core.writers.env.planning import StepPlanner
from replay_core.writers.env.schema import Schema
from replay_core.writers.env.staging import StepLog
from replay_core.writers.sender import FLUSH_SECONDS


class EnvWriter:
    """Turns the steps of environments into items. Get one from `Client.env_writer`; use it from one thread at a time.

    Steps are copied at the call, into an embedded table or into a buffer that is sent in the background. A call blocks
    only while that is full, and an error of the background surfaces at the next call. A call that raises has written
    nothing; one that Ctrl-C interrupts has written all or nothing. After a step that raised, repeat it or call `reset`;
    after Ctrl-C, call `reset`. Any other step is refused, since it would be joined across the one that is missing.
    A writer that is dropped closes itself.

    Args:
        items: For each table, the kind of item to make. The tables share their steps.
        env: An env or vector env, from which the number of envs and the autoreset mode are read.
        num_envs: Without `env`. Leave it out for a single env whose values have no batch axis.
        autoreset: Without `env`: "next_step", "same_step" or "disabled".
        priority: A function from a batch of new items to their priorities, for kinds that have none of their own.
        compress: Whether to compress images (uint8 with two or more axes), or the paths of the fields to compress.
            Or codecs by path, as in `{"obs/camera": rc.Jpeg()}`, with other images compressed as by default.
        max_buffer_bytes: Calls block while this much is waiting to be sent.
        flush_interval: Seconds after which what has gathered is sent; `math.inf` for no timer.
        timeout: For each wait: on a full buffer, in `flush` and in `close`, and for a server that is away.

    Raises:
        NotFoundError: There is no such table. This shows when the writer is made.
        InvalidInputError: A step contradicts the autoreset mode or follows a missed one, or a table holds other items.
        SignatureError: A value does not have the shape or dtype that the first step or the table fixed.
        WaitTimeoutError: A limiter held the items for the whole `timeout`. Nothing is lost, and the call can be made
            again.
        UnavailableError: The server was away for `timeout`, or else for the client's `connect_timeout`. Nothing is
            lost.
        ClosedError: The writer is closed.
    """

    def __init__(
        self,
        client: ClientState,
        items: Mapping[str, ItemKind],
        *,
        env: Any = None,
        num_envs: int | None = None,
        autoreset: Any = None,
        priority: Callable[[Any], Any] | None = None,
        compress: bool | Sequence[str] | Codecs | None = True,
        max_buffer_bytes: int = 2**25,
        flush_interval: float = FLUSH_SECONDS,
        timeout: float | None = None,
    ) -> None:
        self._states = EnvStates(env, num_envs, autoreset)
        self.num_envs = self._states.num_envs
        self.autoreset = self._states.autoreset
        # The log must not refer to the planner, whose env may refer to this writer, which would then never be dropped.
        self._planner = StepPlanner(client, items, compress, timeout, priority=priority, env=env)
        self._log = StepLog(client, self, Admission.ASK, max_buffer_bytes, flush_interval, timeout)
        saved.give_name(self._log)
        self._env = env
        self._items = dict(items)
        self._misses: list[MissedCall] = []
        self._obs: StepPart | None = None  # from the first reset on
        self._parts: StepParts | None = None  # from the first step on
        self._early: list[Entries] = []  # resets from before the first step, which fixes the log's fields
        self._has_windows = any(isinstance(kind, (Sequences, Episodes)) for kind in items.values())

    def reset(self, obs: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Start episodes at `obs`. An episode that was running ends as truncated.

        With `mask`, `obs` has a row for every env and only the masked ones are reset. With `env_ids`, it has a row
        for each of those.
        """
        states = self._states
        rows = states.all if env_ids is None else states.ids("env_ids", env_ids)
        batch_shape = states.shape_of(rows)
        mask = None if mask is None else _flags("mask", mask, batch_shape)
        chosen = slice(None) if mask is None else mask
        try:
            part = self._obs or self._planner.obs_like(obs, batch_shape)
            columns = part.columns(obs, batch_shape)
            direct = self._log.direct if self._parts and rows is states.all and states.are_plain else None
            self._log.client.check_usable()
            if direct is None or not direct.reset(columns, mask):
                self._stage_reset(part, [column[chosen] for column in columns], rows[chosen], rows)
        except BaseException as error:
            note_miss(self._misses, rows[chosen], error)
            raise
        if self._misses:
            self._misses = without_envs(self._misses, rows[chosen])

    @gated
    def _stage_reset(self, obs: StepPart, columns: list[np.ndarray], envs: np.ndarray, rows: np.ndarray) -> None:
        if self._parts:
            self._log.append([(envs, RESET, columns)])
        else:
            self._log.check(self._log.timeout)
            self._log.check_running()
            self._early.append((envs, RESET, [column.copy() for column in columns]))
        self._obs = obs
        self._states.note_reset(envs, rows)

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
        continues: Any = None,
        discount: Any = None,
        env_ids: Any = None,
        action_ids: Any = None,
    ) -> None:
        """Record `action` and what the env returned for it: `writer.step(action, *envs.step(action))`.

        A reward may have any fixed shape for each env, such as one number for each agent or objective.

        It blocks only while the writer's buffer is full. `EnvWriter` lists its errors.

        Args:
            final_obs: In same-step mode, the last observations of the episodes that ended, if `info` lacks them.
            extras: Any nest of arrays that belongs to the action, such as log-probabilities or recurrent state.
            continues: Marks envs whose end is followed by no reset, as at a lost life. Their next episode starts
                from `obs`.
            discount: The env's own discount for this step, which multiplies gamma; 1 if left out. Windows have a field
                for it if the first step gives one.
            env_ids: The env of each row, when only some envs have stepped. An env's first row, if it was never reset,
                is its first observation.
            action_ids: The envs that `action` and `extras` were sent to, if those are not `env_ids`, as in an async
                pool. The writer keeps each action until its env answers.
        """
        envs = self._states.all
        sent_to = None
        step = (obs, action, extras, reward, terminated, truncated)
        try:
            if env_ids is not None or action_ids is not None or (type(info) is dict and "env_id" in info):
                envs, sent_to = self._states.route(info, env_ids, action_ids)
            elif discount is None and continues is None and final_obs is None and self._try_plain(step, info):
                return
            self._write(envs, self._states.shape_of(envs), sent_to, step, info, final_obs, continues, discount)
        except BaseException as error:
            self._note_miss(env_ids, envs, error, (obs, action, reward))
            raise

    def _try_plain(self, step: tuple[Any, ...], info: Any) -> bool:
        """Write a step of all envs, if it is plain. Returns whether it was."""
        if self._parts is None or self._misses or not self._states.are_plain:
            return False
        if type(info) is dict:
            if not FINAL_OBS_KEYS.isdisjoint(info):
                return False
        elif info is not None and self.autoreset == NEXT_STEP and has_final_obs(info):
            return False
        log = self._log
        plain = log.plain
        direct = log.direct
        if direct is not None and direct.has_priority and not direct.takes_turns():
            direct = None
        obs, action, extras, reward, terminated, truncated = step
        if type(action) is int and plain.has_int_action and action.bit_length() < 64:
            action = np.int64(action)
        values: tuple[Any, ...] = (obs, action, reward, terminated, truncated)
        if not plain.is_flat or extras is not None:
            values = (*plain.leaves_of(obs, action, extras), reward, terminated, truncated)
        status = log.append_plain(values, direct)
        if status == TO_CONVERT:
            status = log.append_plain(plain.convert((obs, action, *step[2:])), direct)
        return status == TAKEN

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
        discount: Any = None,
        env_ids: Any = None,
    ) -> None:
        """The same as T calls of `step`, for arguments with a leading time axis, as a jitted scan returns them.

        With `env_ids`, the second axis has just those envs.
        """
        envs = self._states.all
        try:
            reward = arrays.to_numpy(reward, "reward")
            if env_ids is not None:
                envs, _ = self._states.route(info, env_ids, None)
            shape = self._states.shape_of(envs)
            if reward.ndim <= len(shape):
                raise SignatureError(f"reward has shape {reward.shape}, but steps() needs a time axis before {shape}")
            if not len(reward):
                return
            if self._parts and self._log.direct:  # or blocks would pile up, and the process would keep their memory
                self._log.catch_up()
            step = (obs, action, extras, reward, terminated, truncated)
            self._write(envs, (len(reward), *shape), None, step, info, final_obs, continues, discount)
        except BaseException as error:
            self._note_miss(env_ids, envs, error, (obs, action, reward))
            raise

    def _note_miss(self, env_ids: Any, envs: np.ndarray, error: BaseException, values: tuple[Any, ...]) -> None:
        """Note a step that raised, which may have been before it read its `env_ids`."""
        with contextlib.suppress(InvalidInputError):
            envs = self._states.ids("env_ids", env_ids)
        note_miss(self._misses, envs, error, values)

    @gated
    def _write(
        self,
        envs: np.ndarray,
        batch_shape: tuple[int, ...],
        sent_to: np.ndarray | None,
        step: tuple[Any, ...],
        info: Any,
        final_obs: Any,
        continues: Any,
        discount: Any,
    ) -> None:
        """Write any `step`, given as to `StepParts.columns`. `batch_shape` holds one or more steps of `envs`."""
        states = self._states
        if not states.are_plain:
            states.check_started(envs)
        action_shape = None if sent_to is None else sent_to.shape
        parts = self._parts
        if parts is None:  # if this step is refused, the next one plans anew
            parts, schema = self._planner.plan_first(step, batch_shape, action_shape, discount is not None, self._obs)
            self._plan_log(parts, schema)
        columns = parts.columns(step, batch_shape, action_shape)
        if discount is not None and self._has_windows and not parts.has_discount:
            raise SignatureError("Sequences and Episodes have a field for discount= only if the first step gives one")
        discount = NO_DISCOUNT if discount is None else discounts(discount, batch_shape)
        if continues is not None:
            continues = _flags("continues", continues, batch_shape)
        if self.autoreset != SAME_STEP and (final_obs is not None or (type(info) is dict and "final_obs" in info)):
            raise InvalidInputError(f"a final_obs belongs to same-step mode, but autoreset is {self.autoreset!r}")

        is_first, restarted, waits, games = states.find(envs, batch_shape, columns, continues, info)
        observed = columns[: len(parts.obs.names)]
        if len(restarted):
            final_obs = final_obs_in(info) if final_obs is None else final_obs
            columns[: len(observed)] = with_final_obs(parts.obs, observed, batch_shape, restarted, final_obs)
        if self._misses:
            self._log.check(self._log.timeout)  # a failure that lasts says more than its consequence
            check_repeat(self._misses, envs, (step[0], step[1], step[3]))
        if sent_to is not None:
            acted = slice(len(observed), -3)
            columns[acted] = states.pair(sent_to, columns[acted], envs, is_first)
        columns.append(discount)
        entries = _entries(envs, is_first, columns, restarted, observed)
        if self._early:
            assert self._obs is not None
            entries[:0] = [(ids, RESET, parts.obs.adopt(self._obs, each)) for ids, _, each in self._early]
        self._log.append(entries)
        states.note_steps(envs, sent_to, waits, games)
        if self._parts is None:
            self._parts = parts
            self._obs = parts.obs
            self._early = []
        if self._misses:
            self._misses = [miss for miss in self._misses if not miss.concerns(envs)]

    def _plan_log(self, parts: StepParts, schema: Schema) -> None:
        self._log.plan(self._planner.kinds, schema, len(self._states.all))
        self._log.plan_plain(parts, self._states)

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every complete item is in its table. Episodes run on.

        Raises:
            WaitTimeoutError: The `timeout`, by default the writer's own, ran out. The items are still sent.
        """
        self._log.flush(timeout)

    @gated
    def state_dict(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What a new writer needs to go on with the running episodes, as plain numbers and strings.

        It blocks as `flush` does, and changes nothing else. Make a checkpoint before this writer's next call: the state
        fits only tables that have had just what the writer has sent so far.

        Raises:
            ReplayError: A limiter holds items back until this very thread samples.
        """
        log = self._log
        content = saved.describe_writer(log, self._describe_settings(), self._items, timeout)
        content |= self._states.describe()
        content["misses"] = [miss.describe() for miss in self._misses]
        if self._parts is not None:
            from replay_core.writers.env import histories  # only programs that save a writer compile its kernels

            log.check_running()
            content["parts"] = self._parts.describe()
            with log.turn("the writer's state_dict", timeout):
                content["log"] = histories.describe_builder(log.builder)
        elif self._obs is not None:
            content["obs"] = self._obs.describe()
            content["resets"] = [
                {"envs": envs.tolist(), "columns": list(map(saved.describe_array, columns))}
                for envs, _, columns in self._early
            ]
        return saved.seal("env_writer", content)

    @gated
    def load_state_dict(self, state: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Go on from a `state_dict`, in place of the first `reset`. It waits only to ask the tables how they stand.

        Raises:
            InvalidInputError: The writer has stepped already; the state is damaged, or of a writer with other settings;
                or the tables are not those of the checkpoint that was made with it. The writer stays as it was.
        """
        log = self._log
        content = saved.unseal("env_writer", state, log, self._describe_settings(), self._parts is None, timeout)
        if "parts" in content:
            from replay_core.writers.env import histories

            parts, schema = self._planner.plan_saved(content["parts"])
            self._plan_log(parts, schema)
            with log.turn("the writer's load_state_dict", timeout):
                histories.restore_builder(log.builder, content["log"])
            self._parts = parts
            self._obs = parts.obs
        else:
            self._obs = StepPart.restore("obs", content["obs"], self._env) if "obs" in content else None
        self._early = [
            (np.array(each["envs"], np.int32), RESET, list(map(saved.make_array, each["columns"])))
            for each in content.get("resets", ())
        ]
        self._states.restore(content)
        self._misses = list(map(MissedCall.restore, content["misses"]))
        saved.resume(log, content)

    def _describe_settings(self) -> dict[str, Any]:
        return {"num_envs": self.num_envs, "autoreset": self.autoreset, **saved.describe_kinds(self._items)}

    def close(self) -> None:
        """End the running episodes as truncated, and flush. If that times out, it can be called again."""
        self._log.close()

    def __repr__(self) -> str:
        envs = f"{self.num_envs or 1} envs in {self.autoreset} mode"
        kinds = {table: type(kind).__name__ for table, kind in self._items.items()}
        return f"<replay_core.EnvWriter of {envs} into {kinds}, {self._log.describe()}>"

    def __enter__(self) -> "EnvWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._log.__exit__(kind, *exception)


def _entries(
    envs: np.ndarray, is_first: np.ndarray, columns: list[Any], restarted: np.ndarray, observed: list[np.ndarray]
) -> list[Entries]:
    """An entry for each row, and after each step one for each env that it has `restarted`."""
    if len(is_first) == len(envs):
        entries: list[Entries] = [(envs, is_first, columns)]  # True and False are RESET and STEP
        if len(restarted):
            entries.append((envs[restarted], RESET, [column[restarted] for column in observed]))
        return entries
    row_envs = np.tile(envs, len(is_first) // len(envs))
    if not len(restarted):
        return [(row_envs, is_first, columns)]
    before = (restarted // len(envs) + 1) * len(envs)
    firsts = [column[restarted] for column in observed]
    entry_envs, kinds, merged = with_resets(row_envs, columns, before, row_envs[restarted], firsts)
    kinds[kinds == STEP] = is_first
    return [(entry_envs, kinds, merged)]


def _flags(name: str, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """An argument with a flag for each env, checked. A list of env numbers could pass for one, and is refused."""
    array = arrays.to_numpy(value, name)
    if array.dtype.kind in "iu" and array.size and not 0 <= array.min() <= array.max() <= 1:
        raise InvalidInputError(f"{name} must have a flag for each env, got {array}")
    return scalars(name, array, batch_shape, FLAG)
