"""The replay buffer."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

import replay_core as rc
from replay_sb3 import _saving, _spaces
from replay_sb3._recorder import Recorder

Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples
_FORMAT = 1
_CPU = torch.device("cpu")


class ReplayBuffer(buffers.ReplayBuffer):
    """For `replay_buffer_class=`, with any observation space. Give its options as `replay_buffer_kwargs`.

    It opens its table at its first use, so loading a model needs neither the server nor the preloaded data.

    Args:
        n_steps: The steps that a transition spans, where its episode has that many left.
        gamma: The algorithm's, for `n_steps` above 1.
        alpha: Draw in proportion to `priority ** alpha`. By default draws are uniform. A served table has its own.
        beta: The exponent of the weights that `sample_weighted` gives. It moves to `final_beta` over the training.
        address: What `rc.connect` takes, or a remote client. By default the table lives in this process.
        table: The table's name.
        frame_stack: The frames in an observation, or in some of its entries. By default images' channels tell.
        compress: Whether to compress images, without loss.
        preload: What `load` takes, for a table that is empty when it is opened.
        timeout: For each wait for the service.
    """

    pos: int
    _horizon: int | str = 1

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        alpha: float | None = None,
        beta: float = 0.4,
        final_beta: float = 1.0,
        address: str | Sequence[str] | rc.Client | None = None,
        table: str = "replay",
        frame_stack: int | Mapping[str, int] | None = None,
        compress: bool = True,
        preload: Any = None,
        timeout: float | None = None,
    ) -> None:
        if isinstance(address, rc.Client) and address.address is None:
            raise rc.InvalidInputError(
                "address= got an embedded client, which model.save could not store: leave it out and use "
                "model.replay_buffer.client, or serve the table with rc.Server"
            )
        rows = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)  # allocates nothing
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.dones: Any = {}  # under `optimize_memory_usage`, `learn` marks a reset here; the recorder sees it anyway
        span = rc.Transitions(n_steps, gamma)  # checks both
        self.n_steps = span.n_step
        self.gamma = span.gamma
        self.beta = beta
        self.final_beta = final_beta
        self.table = table
        sampler = rc.Uniform() if alpha is None else rc.Prioritized(alpha)
        seed = int(np.random.randint(2**31))  # the algorithm's seed has set NumPy's, as the stock buffer relies on
        self._settings = rc.Table(table, rows * n_envs, sampler=sampler, seed=seed)
        depths = _spaces.stack_depths(observation_space, frame_stack)
        self._kind = rc.Steps(horizon=self._horizon, stacked=bool(depths), frame_stack=depths or None)
        self._address = address
        self._compress = compress
        self._preload = preload
        self._timeout = timeout
        self._client: rc.Client | None = None
        self._recorder: Recorder | None = None
        self._loader: rc.Loader | None = None
        self._progress = 0.0

    @property
    def client(self) -> rc.Client:
        """The client of the buffer's table."""
        if self._client is None:
            if self._address is None:
                self._client = rc.local([self._settings])
            elif isinstance(self._address, rc.Client):
                self._client = self._address
            else:
                self._client = rc.connect(self._address)
        if self._preload is not None:
            if not self._client.info(self.table, timeout=self._timeout).size:
                self._load(self._client, self._preload)
            self._preload = None
        return self._client

    def load(self, source: Any) -> int:
        """Add a dataset's episodes, and return the number of steps. It takes what `rc.load` takes.

        The data is as the env gave and took it: continuous actions are scaled, and images transposed, on the way in.
        """
        return self._load(self.client, source)

    def _load(self, client: rc.Client, source: Any) -> int:
        transform = functools.partial(
            _spaces.from_dataset, observation_space=self.observation_space, action_space=self.action_space
        )
        return rc.load(client, self.table, source, item=self._kind, transform=transform, timeout=self._timeout)

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: Sequence[Any]
    ) -> None:
        terminated = np.asarray(done, bool).ravel()
        truncated = None
        if 1 in terminated.tobytes():  # several times quicker than `any`
            truncated = np.zeros(len(terminated), bool)
            if self.handle_timeout_termination:
                for index in terminated.nonzero()[0].tolist():
                    truncated[index] = infos[index].get("TimeLimit.truncated", False)
            terminated = terminated ^ truncated
        self._recorder_for(len(terminated)).add(
            _spaces.as_rows(obs, self.observation_space),
            _spaces.as_rows(action, self.action_space, _spaces.action_dtype(self.action_space)),
            np.asarray(reward, np.float32).ravel(),
            _spaces.as_rows(next_obs, self.observation_space),
            None if truncated is None else (terminated, truncated),
        )
        self.pos = (self.pos + 1) % self.buffer_size
        if self.pos == 0:
            self.full = True

    def _recorder_for(self, num_envs: int) -> Recorder:
        """A saved buffer may be loaded by a model with another number of envs."""
        if self._recorder is None or self._recorder.num_envs != num_envs:
            self._end_episodes()
            writer = self.client.env_writer(
                {self.table: self._kind},
                num_envs=num_envs,
                autoreset="disabled",
                compress=self._compress,
                timeout=self._timeout,
            )
            self._recorder = Recorder(writer, num_envs)
            self.n_envs = num_envs
        return self._recorder

    def _end_episodes(self) -> None:
        if self._recorder is not None:
            self._recorder.writer.close()
            self._recorder = None

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Draw transitions, normalised by `env`. A served table's limiter may make it wait."""
        return self._samples_of(next(self._loader_for(batch_size)).data, env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, progress: float = 0.0
    ) -> tuple[Samples, torch.Tensor, np.ndarray]:
        """As `sample`, with the importance weights, shaped like the rewards, and the keys for `update_priorities`.

        `progress` is the share of the training that is done.
        """
        self._progress = min(max(progress, 0.0), 1.0)
        info, data = next(self._loader_for(batch_size))
        return self._samples_of(data, env), self._tensor(info.weight[:, None]), info.key

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Set the priorities of drawn transitions, without waiting for a device. The next batch reflects them."""
        if self._loader is None:
            self.client.update_priorities(self.table, keys, priorities, timeout=self._timeout)
        else:
            self._loader.update_priorities(keys, priorities)

    def _loader_for(self, batch_size: int) -> rc.Loader:
        if self._loader is None or self._loader.batch_shape != (batch_size,):
            self._close_loader()
            if self._address is None and not self.client.can_sample(self.table):  # it would wait for ever
                raise rc.InvalidInputError(self._why_empty())
            beta = functools.partial(_current_beta, weakref.proxy(self))  # no cycle: a dropped table is freed at once
            is_uniform = self._address is None and isinstance(self._settings.sampler, rc.Uniform)  # so all weigh 1
            self._loader = self.client.loader(
                self.table, batch_size, beta=1.0 if is_uniform else beta, view=self._view(), timeout=self._timeout
            )
        return self._loader

    def _close_loader(self) -> None:
        if self._loader is not None:
            self._loader.close()
            self._loader = None

    def _why_empty(self) -> str:
        return "the replay buffer is empty: add or load steps before sampling"

    def _view(self) -> Any:
        """n steps come as a window: `VecNormalize` clips each reward, so they must be summed after it."""
        if self.n_steps == 1:
            return None
        last = self.n_steps - 1
        return rc.Window({"obs": [0, last + 1], "action": [0], "reward": range(last + 1), "terminated": [last]})

    def _samples_of(self, data: dict[str, Any], env: VecNormalize | None) -> Samples:
        discounts = None
        if self.n_steps == 1:
            obs = data["obs"]
            next_obs = data["next_obs"]
            rewards = data["reward"][:, None]
            if env is not None:
                rewards = self._normalize_reward(rewards, env)
        else:
            obs = _spaces.map_fields(lambda pairs, _: pairs[:, 0], data["obs"], self.observation_space)
            next_obs = _spaces.map_fields(lambda pairs, _: pairs[:, 1], data["obs"], self.observation_space)
            mask = data["mask"]["reward"]
            powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
            rewards = (self._normalize_reward(data["reward"], env) * mask * powers[:-1]).sum(axis=1, keepdims=True)
            discounts = self._tensor(powers[mask.sum(axis=1, keepdims=True)])
        actions = np.asarray(data["action"], _spaces.action_dtype(self.action_space))
        tensor = torch.from_numpy if self.device == _CPU else self._tensor
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(
            self._observations(obs, env, tensor),
            tensor(actions if actions.ndim == 2 else actions.reshape(-1, self.action_dim)),
            self._observations(next_obs, env, tensor),
            tensor(data["terminated"].astype(np.float32).reshape(-1, 1)),
            tensor(rewards),
            discounts,
        )

    def _observations(self, obs: Any, env: VecNormalize | None, tensor: Callable[[np.ndarray], torch.Tensor]) -> Any:
        obs = _spaces.as_trained(obs, self.observation_space)
        if env is not None:
            obs = self._normalize_obs(obs, env)
        return {key: tensor(each) for key, each in obs.items()} if isinstance(obs, dict) else tensor(obs)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        """A batch is ours to keep, so on the CPU it needs no copy."""
        tensor = torch.from_numpy(array)
        return tensor if self.device == _CPU else tensor.to(self.device)

    def size(self) -> int:
        """The steps in the table for each env, as the stock buffer counts."""
        self.flush()
        info = self.client.info(self.table, timeout=self._timeout)
        return -(-(info.size + info.pending_steps) // self.n_envs)

    def flush(self) -> None:
        """Block until every step and priority given so far is in the table."""
        if self._loader is not None:
            self._loader.flush()
        if self._recorder is not None:
            self._recorder.writer.flush()

    def reset(self) -> None:
        """Empty the table: if it is served, for all its clients."""
        self._end_episodes()
        self._close_loader()
        self.client.clear(self.table, timeout=self._timeout)
        buffers.BaseBuffer.reset(self)

    def close(self) -> None:
        """End the running episodes and flush. An embedded table goes. A client that was passed in stays open."""
        self._end_episodes()
        self._close_loader()
        if self._client is not None and self._client is not self._address:
            self._client.close()

    def __getstate__(self) -> dict[str, Any]:
        """An embedded table goes into the pickle. A served one stays with its server, and the pickle names it."""
        files = None
        if self._address is None:
            self.flush()
            files = _saving.save(self.client)
        elif self._loader is not None:
            self._loader.flush()
        attributes = {**self.__dict__, "_client": None, "_recorder": None, "_loader": None}
        return {"format": _FORMAT, "attributes": attributes, "files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise rc.CheckpointError(f"the replay buffer has format {state['format']}; this release reads {_FORMAT}")
        self.__dict__.update(state["attributes"])
        if state["files"] is not None:
            self._client = _saving.restore(self._settings, state["files"])


def _current_beta(buffer: Any, step: int) -> float:
    return buffer.beta + buffer._progress * (buffer.final_beta - buffer.beta)
