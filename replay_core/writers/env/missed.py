"""The calls of an env writer that raised. Their envs have moved on, so the next step may not follow the last one.

`values` are a step's observation, action and reward, as they were given.
"""

import contextlib
import hashlib
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError
from replay_core.spec import arrays, tree

_MOST_COMPARED = 2**27  # numbers in one array


class MissedCall(NamedTuple):
    """A call that raised, and whose envs have neither repeated it nor been reset."""

    envs: np.ndarray
    cause: str
    digests: tuple[bytes, ...] = ()  # of the first values of a call that repeats it; empty if none can

    def concerns(self, envs: np.ndarray) -> bool:
        return bool(np.isin(self.envs, envs).any())

    def is_repeated_by(self, values: tuple[Any, ...]) -> bool:
        return bool(self.digests) and self.digests == _digests(values[: len(self.digests)])

    def describe(self) -> dict[str, Any]:
        """The call as JSON, for a writer's state."""
        return {"envs": self.envs.tolist(), "cause": self.cause, "digests": [each.hex() for each in self.digests]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "MissedCall":
        """The inverse of `describe`."""
        return cls(np.array(saved["envs"], np.int32), saved["cause"], tuple(map(bytes.fromhex, saved["digests"])))


def note_miss(misses: list[MissedCall], envs: np.ndarray, error: BaseException, values: tuple[Any, ...] = ()) -> None:
    """Add a call for `envs` that raised. Without `values`, only a reset mends it."""
    earlier = [each for each in misses if each.concerns(envs)]
    miss = MissedCall(envs, f"a call that raised {type(error).__name__}")
    misses[:] = [*without_envs(misses, envs), miss]
    if not isinstance(error, Exception):  # Ctrl-C may have come after the step was written
        return
    if not all(each.is_repeated_by(values) for each in earlier):
        return
    if isinstance(error, InvalidInputError):  # the repeat will have something else put right
        values = values[:1]
    misses[-1] = miss._replace(digests=_digests(values))


def check_repeat(misses: list[MissedCall], envs: np.ndarray, values: tuple[Any, ...]) -> None:
    """Refuse a step of `envs`, unless it repeats what they have missed."""
    for miss in misses:
        if miss.concerns(envs) and not miss.is_repeated_by(values):
            raise InvalidInputError(
                f"the writer has missed a step of env {np.intersect1d(miss.envs, envs)[0]}, in {miss.cause}, and "
                "this step would be joined to the one before that: call writer.reset(obs) with the envs' current "
                "observations, and then step on"
            )


def without_envs(misses: list[MissedCall], envs: np.ndarray) -> list[MissedCall]:
    """What the other envs have missed."""
    rests = [miss._replace(envs=np.setdiff1d(miss.envs, envs)) for miss in misses]
    return [miss for miss in rests if len(miss.envs)]


def _digests(values: tuple[Any, ...]) -> tuple[bytes, ...]:
    """A hash of each value, or none if they cannot be read."""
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
