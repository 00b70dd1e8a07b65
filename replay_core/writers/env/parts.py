"""Checking and casting what users give as a step."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError
from replay_core.jit import ReadOnly, keeping_gil, kernel
from replay_core.spec import arrays, tree
from replay_core.spec.arrays import LARGEST_FLOAT32
from replay_core.spec.signature import Field, Signature
from replay_core.storage.codecs import coding
from replay_core.storage.items.layout import entry_bytes_of, nbytes_of
from replay_core.writers.env.spaces import Path, VaryingPiece, replaced, space_of, varying_in

FLOAT = np.dtype(np.float32)
FLAG = np.dtype(bool)
NO_DISCOUNT = np.float32(1)
_FOUR_VALUES = "an env that returns four values has no such flag"


class CodedFrames(NamedTuple):
    """The codec and the frame of a field that users or files give already coded, as `bytes`."""

    codec: int
    frame: Field
    may_be_empty: bool = False  # for a frame of zeros, as in an export


class StepPart:
    """The observation, the action or the extras of a step.

    The signature is that of the values as they are read. Texts, the pieces that are `varying` in length, and the fields
    that came `coded` are staged as `bytes` objects.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        varying: Mapping[Path, VaryingPiece] | None = None,
        coded: Mapping[str, CodedFrames] | None = None,
    ) -> None:
        self.name = name
        self.signature = signature
        self.varying = varying or {}
        self.coded = coded or {}
        self.names = [f"{name}/{each}" if each else name for each in signature.names]
        first = signature.fields[0]
        self.is_one_array = signature.node.kind == "leaf" and not (arrays.is_text(first.dtype) or varying or coded)
        self._shape: Any = first.shape
        self._dtype = first.dtype if self.is_one_array else np.dtype("V0")

    @classmethod
    def like(cls, name: str, value: Any, batch_shape: tuple[int, ...]) -> "StepPart":
        """The part of a first value, whose arrays start with the axes `batch_shape`."""
        try:
            node, leaves = tree.flatten(value, _is_texts if batch_shape else None)
            fields = []
            for leaf, path in zip(leaves, map(tree.path_name, node.paths())):
                array = arrays.to_numpy(leaf, path)
                if array.shape[: len(batch_shape)] != batch_shape:
                    raise SignatureError(
                        f"{tree.describe(path)} has shape {array.shape}, which must start with {batch_shape}"
                    )
                if array.size:
                    arrays.check_fits_an_item(array[(0,) * len(batch_shape) + (...,)], path)
                fields.append(Field(array.shape[len(batch_shape) :], arrays.dtype_of(array, path)))
            return cls(name, Signature(node, fields))
        except SignatureError as error:
            raise SignatureError(f"{name}: {error}") from None

    def with_dtypes(self, dtypes: Mapping[str, np.dtype]) -> "StepPart":
        fields = tuple(
            field if name in self.coded or name not in dtypes else Field(field.shape, dtypes[name])
            for name, field in zip(self.names, self.signature.fields)
        )
        if fields == self.signature.fields:
            return self
        return StepPart(self.name, Signature(self.signature.node, fields), self.varying, self.coded)

    def loosened(self, value: Any, batch_shape: tuple[int, ...]) -> "StepPart":
        """The part, with a varying length for each field in which a second value has another."""
        if self.varying or self.coded:
            return self
        varying = {}
        fields = list(self.signature.fields)
        other = StepPart.like(self.name, value, batch_shape).signature
        for index, (path, field, second) in enumerate(zip(self.signature.paths, fields, other.fields)):
            loose = Field((None, *field.shape[1:]), field.dtype)
            differs = field.shape[:1] != second.shape[:1] and len(field.shape) == len(second.shape)
            if differs and entry_bytes_of(loose):
                varying[path] = VaryingPiece(loose)
                fields[index] = loose
        return StepPart(self.name, Signature(self.signature.node, fields), varying)

    def columns(self, value: Any, batch_shape: tuple[int, ...]) -> list[np.ndarray]:
        """Its arrays as they are staged: checked and cast, with the axes `batch_shape` made into one."""
        if type(value) is np.ndarray and value.dtype == self._dtype and value.shape == batch_shape + self._shape:
            return [value if len(batch_shape) == 1 else value.reshape(math.prod(batch_shape), *self._shape)]
        try:
            for path, piece in self.varying.items():
                value = replaced(value, path, functools.partial(piece.split, batch_shape))
            leaves = tree.flatten_as(self.signature.node, value)
        except SignatureError as error:
            raise SignatureError(f"{self.name}: {error}") from None
        for index, (field, name) in enumerate(zip(self.signature.fields, self.names)):
            leaf = leaves[index]
            is_ready = type(leaf) is np.ndarray and leaf.dtype == field.dtype != object and len(batch_shape) == 1
            if name in self.coded:
                leaves[index] = _coded_column(leaf, field, self.coded[name], name, batch_shape)
            elif not (is_ready and leaf.shape == batch_shape + field.shape):
                leaves[index] = _column(leaf, field, name, batch_shape)
        return leaves

    def adopt(self, earlier: "StepPart", columns: Sequence[Any]) -> list[np.ndarray]:
        """Columns that an `earlier` guess at this part has made, as this one makes them."""
        adopted = []
        for column, before, field, name in zip(columns, earlier.signature.fields, self.signature.fields, self.names):
            if None in before.shape:
                entry: Any = before.shape[1:]
                column = [np.frombuffer(cell, before.dtype).reshape(-1, *entry) for cell in column]
            adopted.append(column if name in self.coded else _column(column, field, name, (len(column),)))
        return adopted

    def describe(self) -> dict[str, Any]:
        """The part as JSON, for a writer's state."""
        return {
            "signature": self.signature.to_json(),
            "varying": [(path, piece.form != "array") for path, piece in self.varying.items()],
            "coded": {name: (each.codec, each.frame.shape) for name, each in self.coded.items()},
        }

    @classmethod
    def restore(cls, name: str, saved: Mapping[str, Any], env: Any) -> "StepPart":
        """The inverse of `describe`."""
        signature = Signature.from_json(saved["signature"])
        fields = dict(zip(signature.paths, signature.fields))
        of_spaces = varying_in(space_of(env, name), name) if saved["varying"] else {}
        varying = {}
        for keys, is_of_space in saved["varying"]:
            path = tuple(keys)
            if is_of_space and path not in of_spaces:
                raise InvalidInputError(
                    f"the state does not fit this writer: its {name} is of a Sequence or Graph space, so pass the same "
                    "env="
                )
            varying[path] = of_spaces[path] if is_of_space else VaryingPiece(fields[path])
        coded = {field: CodedFrames(codec, Field(shape, np.uint8)) for field, (codec, shape) in saved["coded"].items()}
        return cls(name, signature, varying, coded)


def _column(value: Any, field: Field, name: str, batch_shape: tuple[int, ...]) -> np.ndarray:
    """One of `StepPart.columns`. A field whose length varies comes as an array for each row."""
    if None in field.shape:
        return np.array([_as_blob(cell, field, name) for cell in value], object)
    array = value if type(value) is np.ndarray else arrays.to_numpy(value, name)
    if array.shape != batch_shape + field.shape:
        fault = f"field {name} has shape {array.shape}, expected {batch_shape + field.shape}"
        if array.ndim == len(batch_shape) + len(field.shape) and array.shape[: len(batch_shape)] == batch_shape:
            fault += ". If its length varies, pass env= or give the table a signature with None for that axis"
        raise SignatureError(fault)
    array = arrays.cast(array, field.dtype, name)
    if array.dtype == object:
        array = _encoded(array, name)
    return array if len(batch_shape) == 1 else array.reshape(math.prod(batch_shape), *array.shape[len(batch_shape) :])


def _as_blob(value: Any, field: Field, name: str) -> bytes:
    if value is None:
        return b""
    array = arrays.to_numpy(value, name)
    if array.shape != (0,) and (not array.ndim or array.shape[1:] != field.shape[1:]):
        raise SignatureError(f"field {name} has shape {array.shape}, expected {field.shape}")
    arrays.check_fits_an_item(array, name)
    return arrays.cast(array, field.dtype, name).tobytes()


def _coded_column(value: Any, field: Field, coded: CodedFrames, name: str, batch_shape: tuple[int, ...]) -> np.ndarray:
    stack = field.shape[: len(field.shape) - len(coded.frame.shape)]
    column = _column(value, Field(stack, bytes), name, batch_shape)
    blobs = set(column.flat)
    if coded.may_be_empty:
        blobs.discard(b"")
    shape: Any = coded.frame.shape
    coding.check_coded(coded.codec, list(blobs), shape, nbytes_of(coded.frame), name)
    return column


class StepParts(NamedTuple):
    """What all steps of a writer look like. Its first step fixes that."""

    obs: StepPart
    action: StepPart
    extras: StepPart | None
    reward_shape: tuple[int, ...]
    has_discount: bool
    largest_reward: float = LARGEST_FLOAT32  # of which no item's sum overflows

    def nests(self) -> list[StepPart]:
        return [part for part in (self.obs, self.action, self.extras) if part is not None]

    def columns(
        self, step: tuple[Any, ...], batch_shape: tuple[int, ...], action_shape: tuple[int, ...] | None = None
    ) -> list[np.ndarray]:
        """All of a step's columns but the discount. `action_shape` leads the action and the extras, if it is another.

        `step` holds the observation, the action, the extras, the reward, and the flags terminated and truncated.
        """
        obs, action, extras, reward, terminated, truncated = step
        columns = self.obs.columns(obs, batch_shape) + self.action.columns(action, action_shape or batch_shape)
        if (extras is None) != (self.extras is None):
            raise SignatureError("extras must be given at every step or at none")
        if self.extras is not None:
            columns += self.extras.columns(extras, action_shape or batch_shape)
        columns.append(self.rewards(reward, batch_shape))
        columns.append(scalars("terminated", terminated, batch_shape, FLAG))
        columns.append(scalars("truncated", truncated, batch_shape, FLAG))
        return columns

    def rewards(self, reward: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        if not self.reward_shape:
            return scalars("reward", reward, batch_shape, FLOAT, self.largest_reward)
        array = _as_array("reward", reward)
        shape = batch_shape + self.reward_shape
        if array.shape != shape:
            raise SignatureError(f"reward has shape {array.shape}, expected {shape}")
        rewards = scalars("reward", array, shape, FLOAT, self.largest_reward)
        return rewards.reshape(math.prod(batch_shape), *self.reward_shape)

    def describe(self) -> dict[str, Any]:
        """The parts as JSON, for a writer's state."""
        nests = {part.name: part.describe() for part in self.nests()}
        return {**nests, "reward_shape": self.reward_shape, "has_discount": self.has_discount}

    @classmethod
    def restore(cls, saved: Mapping[str, Any], env: Any) -> "StepParts":
        """The inverse of `describe`."""
        obs, action = (StepPart.restore(name, saved[name], env) for name in ("obs", "action"))
        extras = StepPart.restore("extras", saved["extras"], env) if "extras" in saved else None
        return cls(obs, action, extras, tuple(saved["reward_shape"]), saved["has_discount"])


def reward_shape_of(reward: Any, batch_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one env's reward. A column of rewards, as some envs give, holds scalars."""
    shape = _as_array("reward", reward).shape
    if shape[: len(batch_shape)] != batch_shape or shape[len(batch_shape) :] == (1,):
        return ()
    return shape[len(batch_shape) :]


def discounts(discount: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    array = scalars("discount", discount, batch_shape, FLOAT)
    if not ((array >= 0) & (array < np.inf)).all():
        raise SignatureError(f"discount must be finite and not negative, got {array}")
    return array + np.float32(0)  # no -0.0, which marks a step whose next observation a dataset did not hold


def signed_discounts(discount: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    """`discounts` of recorded steps, in which -0.0 stays."""
    return np.copysign(discounts(discount, batch_shape), scalars("discount", discount, batch_shape, FLOAT))


def _encoded(texts: np.ndarray, name: str) -> np.ndarray:
    try:
        encoded = [str.encode(text) if isinstance(text, str) else bytes(text) for text in texts.flat]
    except UnicodeError as error:
        raise SignatureError(f"{tree.describe(name)} cannot be stored as UTF-8: {error}") from None
    return np.fromiter(encoded, object, len(encoded)).reshape(texts.shape)


def _is_texts(value: Any) -> bool:
    """Whether it is a batch of texts as Gymnasium makes one: a tuple."""
    return type(value) is tuple and len(value) > 0 and all(isinstance(each, (str, bytes)) for each in value)


def _as_array(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, Mapping):
        return arrays.to_numpy(value, name)
    if name == "truncated":
        raise SignatureError(f"truncated must be numbers, got a dict: {_FOUR_VALUES}")
    raise SignatureError(
        f"{name} is a dict of {list(value)!r:.200}, as PettingZoo gives one entry for each agent. Stack the agents' "
        f"values in a fixed order, as in np.array([{name}[agent] for agent in agents]), and write each agent as one "
        "env of a writer with num_envs=len(agents)"
    )


@kernel
def _first_beyond(values: ReadOnly[float], largest: float) -> float:
    """The first finite value that is larger in size, or 0."""
    for value in values:
        if largest < abs(value) < math.inf:
            return value
    return 0.0


# A loop that gives the GIL up for an instant at each step starves other threads: their turn is put off each time.
_first_beyond_with_gil = keeping_gil(_first_beyond)


def scalars(
    name: str, value: Any, batch_shape: tuple[int, ...], dtype: np.dtype, largest: float = LARGEST_FLOAT32
) -> np.ndarray:
    """Rewards or flags as a flat array of `dtype`. Finite floats above `largest` are refused."""
    array = value if type(value) is np.ndarray else _as_array(name, value)
    if array.shape != batch_shape or len(batch_shape) != 1:
        if array.shape not in (batch_shape, (*batch_shape, 1)):
            raise SignatureError(f"{name} has shape {array.shape}, expected {batch_shape}")
        array = array.reshape(-1)
    if array.dtype == dtype and largest == LARGEST_FLOAT32:
        return array
    if array.dtype.kind not in "fiubV":
        hint = f": {_FOUR_VALUES}" if isinstance(array.flat[0], dict) else ""
        raise SignatureError(f"{name} must be numbers, got dtype {array.dtype}{hint}")
    if dtype is FLOAT and (beyond := _first_beyond_with_gil(np.ascontiguousarray(array, np.float64), largest)):
        summed = " in an n-step sum" if abs(beyond) <= LARGEST_FLOAT32 else ""
        raise SignatureError(f"{name} holds {beyond:g}, which does not fit float32{summed}")
    return array.astype(dtype, copy=False)
