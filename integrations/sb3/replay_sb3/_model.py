"""The model that a buffer serves, whose n and gamma it follows.

Stable-Baselines3 tells a custom buffer neither. So the buffer finds the model among its callers.
"""

import sys
import weakref
from collections.abc import Container
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import replay_core as rc

_MODEL_METHODS = frozenset({"_setup_model", "load_replay_buffer", "_store_transition", "train"})  # that use a buffer
_DEFAULT_GAMMA = 0.99  # of every algorithm


def calling_model(methods: Container[str], likely: Any = None) -> Any:
    """The model in one of whose `methods` this call is made, or None. The `likely` one is recognised sooner."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name in methods:
            model = frame.f_locals.get("self")
            if model is not None and (model is likely or isinstance(model, OffPolicyAlgorithm)):
                return model
        frame = frame.f_back
    return None


class NStepSettings:
    """The `n_steps` and `gamma` of a buffer. Whichever was set last holds: the buffer's own, or its model's.

    It refers to the model weakly, so a dropped model frees its table at once.

    Attributes:
        has_changed_model: Whether it follows another model than its first.
    """

    def __init__(self, n_steps: int | None = None, gamma: float | None = None) -> None:
        """The arguments are the buffer's options, if it was given them."""
        self.set(1 if n_steps is None else n_steps, _DEFAULT_GAMMA if gamma is None else gamma)
        self._given_n_steps = n_steps
        self._given_gamma = gamma
        self._model: weakref.ref[Any] | None = None
        self.has_changed_model = False
        self._seen: tuple[Any, Any] = (None, None)  # the model's values at the last look

    def set(self, n_steps: int, gamma: float) -> None:
        checked = rc.Transitions(n_steps, gamma)
        self.n_steps = checked.n_step
        self.gamma = checked.gamma

    def follow(self) -> "NStepSettings":
        """Take up what has changed: which model calls, or its values."""
        model = None if self._model is None else self._model()
        caller = calling_model(_MODEL_METHODS, model)
        if caller is not None and caller is not model:
            self._join(caller)
        elif model is not None and self._seen != (model.n_steps, model.gamma):
            n_steps = self.n_steps if model.n_steps == self._seen[0] else model.n_steps
            gamma = self.gamma if model.gamma == self._seen[1] else model.gamma
            self.set(n_steps, gamma)
            self._seen = (model.n_steps, model.gamma)
        return self

    def _join(self, model: Any) -> None:
        """Follow this model from now on. The first one may yield to the buffer's own options."""
        is_first = self._model is None
        option = model.replay_buffer_kwargs.get("n_steps")
        if is_first and self._given_n_steps not in (None, option):  # the user's own code has made the buffer
            n_steps = self.n_steps
        elif model.n_steps != 1:
            n_steps = model.n_steps
        else:
            n_steps = option or (self.n_steps if is_first else 1)
        may_set_gamma = model.gamma == _DEFAULT_GAMMA and not model._n_updates
        if is_first and may_set_gamma and self._given_gamma is not None and n_steps > 1:
            model.gamma = self.gamma  # training uses only the buffer's, and a load keeps only the model's
        self.set(n_steps, model.gamma)
        self._seen = (model.n_steps, model.gamma)
        self.has_changed_model = not is_first
        self._model = weakref.ref(model)
