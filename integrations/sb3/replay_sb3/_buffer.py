"""The replay buffer."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

import replay_core as rc
from replay_sb3 import _saving, _spaces, _stock
from replay_sb3._model import NStepSettings, calling_model
from replay_sb3._recorder import TransitionRecorder
from replay_sb3._samples import SampleConverter, Samples

_FORMAT = 2  # format 1 lacks the recorder's state
_OPEN_PARTS = ("_client", "_recorder", "_loader", "_loader_settings", "_converter", "_returns")  # no pickle holds them


class ReplayBuffer(buffers.ReplayBuffer):
    """A buffer for `replay_buffer_class=`, with any observation space. Give its options as `replay_buffer_kwargs`.

    It opens its table at its first use, so loading a model needs neither the server nor the preloaded data.
    It follows the `n_steps` and `gamma` of the model that made it, loaded it or last used it.

    Args:
        handle_timeout_termination: As in the stock buffer.
        n_steps: The steps that a transition spans, if its episode has that many left. For a model whose own is 1.
        gamma: For `n_steps` above 1. It becomes the model's, if that is untrained and has the default.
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
    # A loaded buffer takes these from the one that it replaces.
    _model_settings: tuple[str, ...] = ("beta", "final_beta", "handle_timeout_termination")
    _client: rc.Client | None = None
    _recorder: TransitionRecorder | None = None
    _loader: rc.Loader | None = None
    _loader_settings: tuple[Any, ...]
    _converter: SampleConverter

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
        n_steps: int | None = None,
        gamma: float | None = None,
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
        self._returns = NStepSettings(n_steps, gamma).follow()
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
        self._progress = 0.0

    @property
    def n_steps(self) -> int:
        """The steps that the next batch's transitions span. Setting it holds until the model's changes."""
        return self._returns.follow().n_steps

    @n_steps.setter
    def n_steps(self, n_steps: int) -> None:
        self._returns.set(n_steps, self.gamma)

    @property
    def gamma(self) -> float:
        """The discount of the next batch's n-step returns. Setting it holds until the model's changes."""
        return self._returns.follow().gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._returns.set(self.n_steps, gamma)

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
        """Add the steps of a stock replay buffer, or of what `rc.load` takes, and return their number.

        A dataset is as the env gave and took it: continuous actions are scaled, and images transposed, on the way in.
        Steps that do not fit the spaces raise `SignatureError`.
        """
        return self._load(self.client, source)

    def _load(self, client: rc.Client, source: Any) -> int:
        if isinstance(source, ReplayBuffer):
            raise rc.InvalidInputError("this buffer is one of replay_sb3 already: assign it to model.replay_buffer")
        if not isinstance(source, buffers.ReplayBuffer):
            transform = functools.partial(_spaces.from_dataset, self.observation_space, self.action_space)
            return rc.load(client, self.table, source, item=self._kind, transform=transform, timeout=self._timeout)
        _stock.check_spaces(source, self.observation_space, self.action_space)
        recorder = self._new_recorder(client, source.n_envs)
        with recorder.writer:
            steps = _stock.record_all(source, recorder)
        rows = self.pos + steps // self.n_envs
        self.full |= rows >= self.buffer_size
        self.pos = rows % self.buffer_size
        return steps

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: Sequence[Any]
    ) -> None:
        """Store a transition of each env. It waits only while a served table's limiter has let the writer fill up."""
        num_envs = done.size if isinstance(done, np.ndarray) else np.size(done)  # the first is quicker
        if self._recorder is None or self._recorder.num_envs != num_envs:  # a model with other envs may have loaded it
            self._detach()
            self._returns.follow()
            self._recorder = self._new_recorder(self.client, num_envs)
            self.n_envs = num_envs
        self._recorder.add(obs, next_obs, action, reward, done, infos if self.handle_timeout_termination else ())
        self.pos += 1
        if self.pos >= self.buffer_size:
            self.pos = 0
            self.full = True

    def _new_recorder(self, client: rc.Client, num_envs: int) -> TransitionRecorder:
        writer = client.env_writer(
            {self.table: self._kind},
            num_envs=num_envs,
            autoreset="disabled",
            compress=self._compress,
            timeout=self._timeout,
        )
        return TransitionRecorder(writer, num_envs, self.observation_space, self.action_space)

    def _detach(self) -> None:
        """End the running episodes, and close the writer and the loader. The table may then be replaced."""
        if self._recorder is not None:
            self._recorder.writer.close()
            self._recorder = None
        self._close_loader()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Draw transitions, normalised by `env`.

        A served table's limiter may make it wait. An empty embedded table raises `InvalidInputError`.
        """
        loader = self._loader_for(batch_size)
        if env is None and self._converter.may_copy:
            return self._converter.copy(loader.borrow().data)
        return self._converter.samples(next(loader).data, env, self._returns.gamma)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, progress: float = 0.0
    ) -> tuple[Samples, torch.Tensor, np.ndarray]:
        """As `sample`, with the importance weights, shaped like the rewards, and the keys for `update_priorities`.

        `progress` is the share of the training that is done.
        """
        self._progress = min(max(progress, 0.0), 1.0)
        info, data = next(self._loader_for(batch_size, is_weighted=True))
        samples = self._converter.samples(data, env, self._returns.gamma)
        return samples, self._converter.tensor(info.weight.reshape(-1, 1)), info.key

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Set the priorities of drawn transitions, without waiting for a device. The next batch reflects them."""
        if isinstance(priorities, torch.Tensor) and priorities.is_cpu and priorities.dtype is torch.float32:
            priorities = priorities.detach().numpy()  # an embedded table takes that during the call
        if self._loader is None:
            self.client.update_priorities(self.table, keys, priorities, timeout=self._timeout)
        else:
            self._loader.update_priorities(keys, priorities)

    def _loader_for(self, batch_size: int, is_weighted: bool = False) -> rc.Loader:
        """The loader for the next batch. It is opened anew when a setting has changed."""
        returns = self._returns.follow()
        ignores_priorities = returns.has_changed_model and not is_weighted  # another model's would bias its batches
        settings = (batch_size, returns.n_steps, self.device, ignores_priorities)
        if self._loader is None or settings != self._loader_settings:
            self._close_loader()
            self._loader = self._new_loader(batch_size, rc.Uniform() if ignores_priorities else None)
            self._loader_settings = settings
        return self._loader

    def _new_loader(self, batch_size: int, sampler: rc.Selector | None) -> rc.Loader:
        n_steps = self._returns.n_steps
        info = self.client.info(self.table, timeout=self._timeout)
        if self._address is None and not info.size:  # a draw would wait for ever
            raise rc.InvalidInputError("the replay buffer is empty: add or load steps before sampling")
        self._converter = SampleConverter(
            self.observation_space, self.action_space, self.device, batch_size, n_steps, info.signature
        )
        beta: Any = functools.partial(_current_beta, weakref.proxy(self))  # no cycle: a dropped table is freed at once
        if self._address is not None:
            sampler = None  # the server's settings hold
        if isinstance(sampler or info.sampler, rc.Uniform):
            beta = 1.0  # all rows weigh 1
        view = self._view(n_steps)
        return self.client.loader(self.table, batch_size, beta=beta, view=view, sampler=sampler, timeout=self._timeout)

    def _view(self, n_steps: int) -> rc.View | None:
        """What `SampleConverter` reads. n steps come as a window: `VecNormalize` clips each reward before the sum."""
        if n_steps == 1:
            return None
        return rc.Window({"obs": [0, n_steps], "action": [0], "reward": range(n_steps), "terminated": [n_steps - 1]})

    def _close_loader(self) -> None:
        if self._loader is not None:
            self._loader.close()
            self._loader = None

    def _prioritize(self, alpha: float) -> None:
        """Make an embedded uniform table draw by priority. Its running episodes end."""
        if self._address is None and isinstance(self._settings.sampler, rc.Uniform):
            self._detach()
            settings = dataclasses.replace(self._settings, sampler=rc.Prioritized(alpha))
            self._client = _saving.restore(settings, _saving.save(self.client))
            self._settings = settings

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
        self._detach()
        self.client.clear(self.table, timeout=self._timeout)
        buffers.BaseBuffer.reset(self)

    def close(self) -> None:
        """End the running episodes and flush. An embedded table goes. A client that was passed in stays open."""
        self._detach()
        if self._client is not None and self._client is not self._address:
            self._client.close()

    def __getstate__(self) -> dict[str, Any]:
        """An embedded table goes into the pickle. A served one stays with its server, and the pickle names it."""
        files = None
        recorder = None
        if self._address is None:
            recorder = self._recorder and self._recorder.state_dict()
            files = _saving.save(self.client)
        elif self._loader is not None:
            self._loader.flush()
        attributes = {name: value for name, value in vars(self).items() if name not in _OPEN_PARTS}
        attributes.update(n_steps=self.n_steps, gamma=self.gamma)
        return {"format": _FORMAT, "attributes": attributes, "files": files, "recorder": recorder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise rc.CheckpointError(f"the buffer has format {state['format']}; this release reads up to {_FORMAT}")
        attributes = dict(state["attributes"])
        self._returns = NStepSettings()
        self._returns.set(attributes.pop("n_steps"), attributes.pop("gamma"))
        self.__dict__.update(attributes)
        if (model := calling_model({"load_replay_buffer"})) is not None:
            self._take_settings_of(model)
        if state["files"] is not None:
            self._client = _saving.restore(self._settings, state["files"])
            if saved := state.get("recorder"):
                self._recorder = self._new_recorder(self._client, saved["num_envs"])
                self._recorder.load_state_dict(saved)

    def _take_settings_of(self, model: Any) -> None:
        """Draw as the model that loads this buffer says. The file gives only the steps."""
        _stock.check_spaces(self, model.observation_space, model.action_space)
        replaced = model.replay_buffer
        if isinstance(replaced, her.HerReplayBuffer) and not isinstance(self, her.HerReplayBuffer):
            raise rc.InvalidInputError("the model trains with hindsight, but the file is not of a HerReplayBuffer")
        sampler: rc.Selector = rc.Uniform()
        self._returns = NStepSettings().follow()
        if isinstance(replaced, ReplayBuffer):
            sampler = replaced._settings.sampler
            self._returns.set(replaced.n_steps, replaced.gamma)
            self.__dict__.update({name: getattr(replaced, name) for name in replaced._model_settings})
        self._settings = dataclasses.replace(self._settings, sampler=sampler)


def _current_beta(buffer: Any, step: int) -> float:
    return buffer.beta + buffer._progress * (buffer.final_beta - buffer.beta)
