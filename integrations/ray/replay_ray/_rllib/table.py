"""One module's table: the form in which it holds steps, and how its batches come out."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree
from gymnasium.spaces import Box

import replay_core as rc
from replay_ray._rllib import frames

NStep = int | Sequence[int]
Spaces = tuple[Any, Any]  # of observations and of actions
FIELDS = {"obs", "action", "reward", "discount", "next_obs", "terminated", "truncated"}
_LEAST_PRIORITY = 1e-12  # RLlib's own floor


def spans_of(n_step: NStep) -> range:
    """The steps that a transition may span. As in RLlib, a pair is a range without its upper end."""
    if isinstance(n_step, Sequence):
        low, high = n_step
        return range(int(low), int(max(high, low + 1)))
    return range(int(n_step), int(n_step) + 1)


@dataclass(eq=False)
class ModuleTable:
    """The table of one module. `EpisodeBuffer` documents the arguments.

    It holds `rc.Steps`, unless it has finished `rc.Transitions` already or cannot hold steps.

    Attributes:
        takes_priorities: If False, updates of priorities are dropped.
    """

    client: rc.Client
    name: str
    spaces: Spaces
    spans: range
    gamma: float
    normalize_actions: bool
    frame_stack: int | None
    random: np.random.Generator
    timeout: float | None

    def __post_init__(self) -> None:
        self.takes_priorities = True
        self._keys: np.ndarray | None = None  # of the last sample
        self._scale = _scale_of(self.spaces[1]) if self.normalize_actions else None
        self._shapes = {} if self.spaces[0] is None else frames.shapes_in_space(self.spaces[0])  # the module's
        self._holds_steps: bool | None = None

    def info(self) -> rc.TableInfo:
        """Ask the service. It raises `SignatureError` if the table holds other fields than RLlib's."""
        info = self.client.info(self.name, timeout=self.timeout)
        if info.signature is not None:
            self._check_fields(info.signature)
        return info

    def _check_fields(self, nest: Any) -> None:
        if not isinstance(nest, dict) or nest.keys() != FIELDS:
            found = f"the fields {sorted(nest)}" if isinstance(nest, dict) else "items that are not dicts"
            raise rc.SignatureError(f"table {self.name!r} has {found}, but RLlib's buffer uses {sorted(FIELDS)}")

    def holds_steps(self) -> bool:
        """Whether the table holds steps or, while it has neither items nor a signature, is going to."""
        if self._holds_steps is None:
            info = self.info()
            if info.signature is None:
                return info.remover == rc.Fifo() and not info.limiter.keeps_all_items and not info.flexible
            self._holds_steps = info.steps is not None
        return self._holds_steps

    def forget_kind(self) -> None:
        """Ask the service again what the table holds, since a restore may replace it."""
        self._holds_steps = None

    def stored_shapes(self, shapes: frames.Shapes) -> frames.Shapes:
        """The shapes in which observations of these shapes are stored.

        Channels move only where a sample can tell that they did, and where the table does not have them last.
        """
        self._shapes = self._shapes or shapes
        signature = self.info().signature
        if signature is None and not self.holds_steps():
            return shapes
        held = {} if signature is None else frames.shapes_of(signature["obs"])
        stored = dict(shapes)
        for name, shape in shapes.items():
            is_stack = len(shape) == 3 and rc.stack_depth(frames.channels_first(shape), self.frame_stack) > 1
            if is_stack and self._shapes.get(name) == shape and held.get(name) != shape:
                stored[name] = frames.channels_first(shape)
        return stored

    def item_kind(self, stored: frames.Shapes, span: int) -> rc.Steps | rc.Transitions:
        """What to write into the table, for these `stored_shapes`. Only finished transitions depend on `span`."""
        depths = {name: rc.stack_depth(shape, self.frame_stack) for name, shape in stored.items()}
        stacks = {name: depth for name, depth in depths.items() if depth > 1}
        options: dict[str, Any] = {"stacked": bool(stacks), "frame_stack": stacks or None}
        if not self.holds_steps():
            return rc.Transitions(span, self.gamma, **options)
        if self.info().steps is None:  # for programs that take it for a table of transitions; each sample names its own
            options["default_view"] = rc.Transitions(self.spans[0], self.gamma)
        return rc.Steps(horizon=self.spans[-1], **options)

    def in_env_units(self, action: Any) -> Any:
        """The actions that the table holds for those that the module chose."""
        if self._scale is None:
            return action
        middle, half = self._scale
        return (middle + half * action).astype(middle.dtype)

    def in_module_units(self, action: Any) -> Any:
        if self._scale is None:
            return action
        middle, half = self._scale
        return ((action - middle) / half).astype(np.float32)

    def can_sample(self, rows: int) -> bool:
        """Whether it has given a batch before, or could give one now."""
        return self._keys is not None or self.client.can_sample(self.name, rows, timeout=self.timeout)

    def forget_last_sample(self) -> None:
        """After a restore its keys are void, and the table may be empty again."""
        self._keys = None

    def sample(self, rows: int, n_step: NStep | None, gamma: float | None, beta: float) -> dict[str, Any]:
        """A batch as the module takes it, under RLlib's names."""
        gamma = self.gamma if gamma is None else gamma
        batches = [
            self.client.sample(self.name, count, beta=beta, normalize="table", view=view, timeout=self.timeout)
            for count, view in self._draws(rows, spans_of(n_step) if n_step else self.spans, gamma)
        ]
        info, data = batches[0] if len(batches) == 1 else tree.map_structure(_concatenate, *batches)
        self._check_fields(data)
        self._keys = info.key
        return {
            "obs": frames.with_shapes(data["obs"], self._shapes),
            "new_obs": frames.with_shapes(data["next_obs"], self._shapes),
            "actions": self.in_module_units(data["action"]),
            "rewards": data["reward"],
            "terminateds": data["discount"] == 0 if gamma else data["terminated"],
            "truncateds": data["truncated"],
            "weights": info.weight,
            "n_step": _steps_spanned(data["discount"], gamma),
        }

    def _draws(self, rows: int, spans: range, gamma: float) -> list[tuple[int, rc.Transitions | None]]:
        """The rows and the view of each draw. Each row gets a random span, and those of one span are drawn together."""
        if not self.holds_steps():
            if spans != self.spans or gamma != self.gamma:
                raise rc.InvalidInputError(
                    f"table {self.name!r} holds finished transitions, whose returns are summed as steps are added. So "
                    f"it cannot be sampled with another n_step or gamma (n_step={spans[-1]}, gamma={gamma})"
                )
            return [(rows, None)]
        counts = self.random.multinomial(rows, [1 / len(spans)] * len(spans)).tolist()
        return [(count, rc.Transitions(span, gamma)) for span, count in zip(spans, counts) if count]

    def update_priorities(self, priorities: Any) -> None:
        if self._keys is None:
            raise rc.InvalidInputError("there is no sample whose priorities could be updated")
        if self.takes_priorities:
            floored = np.maximum(np.abs(np.asarray(priorities, np.float64)), _LEAST_PRIORITY)
            self.client.update_priorities(self.name, self._keys, floored, timeout=self.timeout)


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays)


def _scale_of(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The middle and half width of the actions that RLlib normalises."""
    if not (isinstance(space, Box) and space.is_bounded() and space.dtype in (np.float32, np.float64)):
        return None
    half = (space.high - space.low) / 2
    return space.low + half, np.where(half > 0, half, 1).astype(half.dtype)


def _steps_spanned(discount: np.ndarray, gamma: float) -> np.ndarray:
    """The `n_step` for which RLlib's `gamma ** n_step` is the stored discount; 1 where that is 0."""
    known = np.where(discount > 0, discount, gamma).astype(np.float64)
    exact = np.log(known) / math.log(gamma) if 0 < gamma < 1 else np.ones(len(known))
    whole = np.maximum(exact.round(), 1)
    if np.abs(gamma**whole - known).max() < 1e-6:
        return whole.astype(np.int64)
    outcome = "keep the discount that they were written with" if 0 < gamma < 1 else "are discounted by it all the same"
    message = f"some items were not written with this algorithm's gamma={gamma}; they {outcome}"
    warnings.warn(message, rc.ReplayWarning, stacklevel=1)
    return exact.astype(np.float32)
