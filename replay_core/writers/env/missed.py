"""The calls of an env writer that raised. Their envs have moved on, so the next step may not follow the last one."""

import contextlib
import hashlib
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import arrays, tree

_MOST_COMPARED = 2**27  # numbers in one array


class Miss(NamedTuple):
    """One call that raised."""

    envs: np.ndarray  # those that have not been reset since
    cause: str
    digests: tuple[bytes, ...] = ()  # of the first values of a call that repeats it; empty if none can

    def is_repeated_by(self, values: tuple[Any, ...]) -> bool:
        return bool(self.digests) and self.digests == _digests(values[: len(self.digests)])


class Misses:
    """The calls that raised, and whose envs have neither repeated them nor been reset.

    `values` are a step's observation, action and reward, as they were given.
    """

    def __init__(self) -> None:
        self.open: list[Miss] = []

    def note(self, envs: np.ndarray, error: BaseException, values: tuple[Any, ...] = ()) -> None:
        """Note that a call for `envs` raised. Without `values`, only a reset mends that."""
        miss = Miss(envs, f"a call that raised {type(error).__name__}")
        earlier = self.open
        self.open = [*_without(earlier, envs), miss]
        if not isinstance(error, Exception):  # Ctrl-C may have come after the step was written
            return
        if any(not each.is_repeated_by(values) for each in _concerning(earlier, envs)):
            return
        if isinstance(error, InvalidInputError):  # the repeat will have something else put right
            values = values[:1]
        self.open = [*self.open[:-1], miss._replace(digests=_digests(values))]

    def check(self, envs: np.ndarray, values: tuple[Any, ...]) -> None:
        """Refuse a step of `envs`, unless it repeats what they have missed."""
        for miss in _concerning(self.open, envs):
            if not miss.is_repeated_by(values):
                raise InvalidInputError(
                    f"the writer has missed a step of env {np.intersect1d(miss.envs, envs)[0]}, in {miss.cause}, and "
                    "this step would be joined to the one before that: call writer.reset(obs) with the envs' current "
                    "observations, and then step on"
                )

    def forget_repeated(self, envs: np.ndarray) -> None:
        self.open = [miss for miss in self.open if not np.isin(miss.envs, envs).any()]

    def forget_reset(self, envs: np.ndarray) -> None:
        self.open = _without(self.open, envs)

    def describe(self) -> list[dict[str, Any]]:
        """As JSON, for a writer's state."""
        return [
            {"envs": miss.envs.tolist(), "cause": miss.cause, "digests": [each.hex() for each in miss.digests]}
            for miss in self.open
        ]

    def restore(self, saved: list[dict[str, Any]]) -> None:
        """The inverse of `describe`."""
        self.open = [
            Miss(np.array(each["envs"], np.int32), each["cause"], tuple(map(bytes.fromhex, each["digests"])))
            for each in saved
        ]


def _concerning(misses: list[Miss], envs: np.ndarray) -> list[Miss]:
    return [miss for miss in misses if np.isin(miss.envs, envs).any()]


def _without(misses: list[Miss], envs: np.ndarray) -> list[Miss]:
    rests = [miss._replace(envs=np.setdiff1d(miss.envs, envs)) for miss in misses]
    return [miss for miss in rests if len(miss.envs)]


def _digests(values: tuple[Any, ...]) -> tuple[bytes, ...]:
    """Empty if the values cannot be read."""
    with contextlib.suppress(Exception):
        return tuple(map(_digest, values))
    return ()


def _digest(nest: Any) -> bytes:
    """A hash of the nest's numbers and texts. It leaves out shapes, dtypes and keys, which a repeat may put right."""
    digest = hashlib.blake2b()
    for leaf in tree.flatten(nest)[1]:
        array = arrays.to_numpy(leaf)
        if array.size > _MOST_COMPARED:
            raise InvalidInputError("the values are too many to compare")
        if array.dtype.kind in "fiubV":
            digest.update(array.astype(np.float64).tobytes())
        elif array.dtype == object and not all(isinstance(each, (str, bytes)) for each in array.flat):
            digest.update(b"".join(map(_digest, array.flat)))
        else:
            digest.update(repr(array.ravel().tolist()).encode())
    return digest.digest()
