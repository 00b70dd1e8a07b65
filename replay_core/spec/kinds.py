"""The kinds of item that an env writer can make of steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_WINDOW_STEPS, check_flag, check_float, check_int
from replay_core.spec.options import explains_options
from replay_core.spec.paths import as_paths

MAX_STACK = 1024


class Implied(int):
    """The value of an option that was left out, and follows from another."""


@dataclass(frozen=True, kw_only=True)
class ItemKind:
    """The options that all kinds share.

    Args:
        frame_stack: Give each observation as a stack of its last frames: a new axis before the frame's own, oldest
            first. A number stacks every field of the observation; a dict such as `{"pixels": 4}` stacks some.
        stack_padding: What stands before an episode's first frame: that "first" frame, or "zeros".
        stacked: The env makes the stacks itself, on a field's first axis. Each frame is stored once, and reads give
            exactly what the env gave. `frame_stack` then says which fields are stacks; without it, all are.
        priority: A function from a batch of new items to their priorities. It runs on the writer's thread, or on that
            of a client call that needs the pending items.
    """

    frame_stack: int | Mapping[str, int] | None = None
    stack_padding: str = "first"
    stacked: bool = False
    priority: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.frame_stack, Mapping):
            as_paths("the keys of frame_stack", list(self.frame_stack))
        if self.frame_stack is not None:
            for depth in self.frame_stack.values() if isinstance(self.frame_stack, Mapping) else [self.frame_stack]:
                check_int("frame_stack", depth, 1, MAX_STACK)
        if self.stack_padding not in ("first", "zeros"):
            raise InvalidInputError(f"stack_padding must be 'first' or 'zeros', got {self.stack_padding!r}")
        if self.priority is not None and not callable(self.priority):
            raise InvalidInputError(f"priority must be a function of a batch of items, got {self.priority!r}")


@explains_options(n="write n_step=", n_steps="write n_step=", discount="write gamma=")
@dataclass(frozen=True)
class Transitions(ItemKind):
    """One item for every step: `obs, action, reward, discount, next_obs, terminated, truncated`, and `extras`.

    An item spans k steps, where k is `n_step` or what is left of the episode. `reward` is the sum of
    `gamma ** i * r[i]`, and `discount` is `gamma ** k`, or 0 if the episode terminated. An env's own discount
    multiplies `gamma` at its step.

    Args:
        n_step: The number of steps whose rewards are summed.
        gamma: The discount for each step.
        whole: In a view: draw only steps whose return has `n_step` steps, or ends with its episode.
    """

    n_step: int = 1
    gamma: float = 0.99
    _: KW_ONLY
    whole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "whole", check_flag("whole", self.whole))
        object.__setattr__(self, "n_step", check_int("n_step", self.n_step, 1, MAX_WINDOW_STEPS))
        object.__setattr__(self, "gamma", check_float("gamma", self.gamma, 0, 1))


@explains_options(period="write stride=", strict_length="write whole=True in a view, or pad=False for a writer")
@dataclass(frozen=True)
class Sequences(ItemKind):
    """Windows of steps: `obs, action, reward, terminated, truncated, mask`, and `extras`, with a time axis.

    `obs` has one more step than the rest. Padding is zeros, where `mask` is false.

    Args:
        length: Steps in a window, after the burn-in.
        stride: Steps from one window's start to the next; by default `length`.
        burn_in: Earlier steps put in front of each window, as padding where the episode has none.
        pad: At an episode's end, add a padded window if some steps are in none yet. False drops those steps.
        across_episodes: Windows run on into the next episode, and a field `first` marks each episode's first step.
            An episode's final observation takes a step of its own, with `mask` false.
        first_only: Paths such as "extras/state", kept only for an item's first step and without a time axis.
        whole: In a view: draw only windows that have no padding.
        keys: In a view: add a field `key` with each step's key, which is 0 where `mask` is false.
    """

    length: int
    _: KW_ONLY
    stride: int | None = None
    burn_in: int = 0
    pad: bool = True
    across_episodes: bool = False
    first_only: Sequence[str] | str = ()
    whole: bool = False
    keys: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("whole", "keys"):
            object.__setattr__(self, name, check_flag(name, getattr(self, name)))
        object.__setattr__(self, "length", check_int("length", self.length, 1, MAX_WINDOW_STEPS))
        object.__setattr__(self, "stride", _steps_or("stride", self.stride, self.length))
        object.__setattr__(self, "burn_in", check_int("burn_in", self.burn_in, 0, MAX_WINDOW_STEPS))
        object.__setattr__(self, "first_only", as_paths("first_only", self.first_only))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.stride == self.length:  # older pickles do not say whether it was left out
            self.__dict__["stride"] = Implied(self.length)


@explains_options()
@dataclass(frozen=True)
class Episodes(ItemKind):
    """One item for each episode, with the fields of `Sequences`. A batch is padded to its longest episode."""


_RETURNS_HINT = (
    "write rc.Steps(default_view=rc.Transitions(n_step=3, gamma=0.99)), or write rc.Steps() and draw with "
    "view=rc.Transitions(n_step=3, gamma=0.99)"
)
_WINDOW_HINT = "write rc.Steps(), and draw with view=rc.Sequences(length, burn_in=0, whole=False)"


@explains_options(
    n_step=_RETURNS_HINT, gamma=_RETURNS_HINT, length=_WINDOW_HINT, burn_in=_WINDOW_HINT, whole=_WINDOW_HINT
)
@dataclass(frozen=True)
class Steps(ItemKind):
    """One item for every step, kept in order, so that each draw can choose its own view of the steps around it.

    Args:
        horizon: A step can be drawn once this many steps from it on, or its episode's end, have arrived.
            "episode" waits for the end. By default it is the `n_step` of the table's `default_view`.
        mutable: Paths such as "extras/state", of the fields that `update` may write.
        default_view: The `Transitions` that a draw gives if it names no view. The table then also takes writers and
            inserts of `Transitions`, and stores them as steps, so it can stand in for a table of those. The table's
            first write fixes it.

    Raises:
        InvalidInputError: At the first write, if the table is a queue, is flexible, has a remover other than `Fifo`, or
            is smaller than the horizon.
    """

    horizon: int | str | None = None
    mutable: Sequence[str] | str = ()
    _: KW_ONLY
    default_view: Transitions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.horizon, str) and self.horizon != "episode":
            raise InvalidInputError(f"horizon must be a number of steps or 'episode', got {self.horizon!r}")
        object.__setattr__(self, "mutable", as_paths("mutable", self.mutable))
        view = self.default_view
        if view is not None and not (isinstance(view, Transitions) and view == Transitions(view.n_step, view.gamma)):
            raise InvalidInputError(f"default_view must be rc.Transitions(n_step, gamma), got {view!r}")
        if self.horizon != "episode":
            object.__setattr__(self, "horizon", _steps_or("horizon", self.horizon, default_view_of(self).n_step))


def _steps_or(name: str, given: Any, implied: int) -> int:
    if given is None or isinstance(given, Implied):
        return Implied(implied)
    return check_int(name, given, 1, MAX_WINDOW_STEPS)


_ONE_STEP = Transitions()


def default_view_of(kind: Steps) -> Transitions:
    """What a draw gives if it names no view."""
    return kind.default_view or _ONE_STEP


def check_same_returns(held: Steps, asked: Transitions | None) -> None:
    """Refuse a write into a table of `held` steps that asks for another n or gamma than the table's."""
    view = default_view_of(held)
    if asked is not None and (asked.n_step, asked.gamma) != (view.n_step, view.gamma):
        raise InvalidInputError(
            f"it holds rc.Steps, which its first write set to be drawn with n_step={view.n_step} and "
            f"gamma={view.gamma}, but this write asks for n_step={asked.n_step} and gamma={asked.gamma}. Write "
            f"rc.Steps(), and draw with view=rc.Transitions({asked.n_step}, {asked.gamma})"
        )


def describe_steps(kind: Steps) -> dict[str, Any]:
    """The kind as JSON, without its priority function."""
    frame_stack: Any = kind.frame_stack
    if isinstance(frame_stack, Mapping):
        frame_stack = {path: int(depth) for path, depth in frame_stack.items()}
    elif frame_stack is not None:
        frame_stack = int(frame_stack)
    described = {
        "horizon": kind.horizon,
        "mutable": list(kind.mutable),
        "frame_stack": frame_stack,
        "stack_padding": kind.stack_padding,
        "stacked": bool(kind.stacked),
    }
    if kind.default_view is not None:
        described["default_view"] = [kind.default_view.n_step, kind.default_view.gamma]
    return described


def make_steps(described: Any) -> Steps:
    """The inverse of `describe_steps`. Anything else raises ValueError, TypeError or KeyError."""
    options = {name: described[name] for name in describe_steps(Steps())}
    if "default_view" in described:
        options["default_view"] = Transitions(*described["default_view"])
    return Steps(**options)
