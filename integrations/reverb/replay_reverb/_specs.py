"""Shapes and dtypes as Reverb sees them, with or without TensorFlow."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

import replay_core as rc

Shape = tuple[int | None, ...] | None
TEXT = np.dtype(object)
_TF_NAMES = {"float16": "half", "float32": "float", "float64": "double", "object": "string"}


@dataclasses.dataclass(frozen=True)
class LeafSpec:
    """One leaf of a signature. A shape of `None` has any rank; `bounds` are kept, not checked."""

    shape: Shape
    dtype: np.dtype
    name: str | None = None
    bounds: tuple[Any, Any] | None = None
    tensorflow: bool = False

    @classmethod
    def of(cls, spec: Any, *, tensorflow: bool = False) -> LeafSpec:
        """Reads a `tf.TensorSpec`, a `replay_core.Field`, or anything with a shape and a dtype."""
        if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
            raise ValueError(f"a signature's leaves need a shape and a dtype, but one is {spec!r}")
        tensorflow |= hasattr(spec.dtype, "as_numpy_dtype")
        bounds = None
        if tensorflow and hasattr(spec, "minimum"):
            bounds = np.asarray(spec.minimum).tolist(), np.asarray(spec.maximum).tolist()
        name = getattr(spec, "name", None)
        return cls(shape_of(spec.shape), dtype_of(spec.dtype), name, bounds, tensorflow)

    def admits(self, shape: Shape, dtype: np.dtype) -> bool:
        """Whether some array fits both this spec and the given shape and dtype."""
        if dtype != self.dtype:
            return False
        if shape == self.shape or shape is None or self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            a is None or b is None or a == b for a, b in zip(shape, self.shape, strict=True)
        )

    def public(self) -> Any:
        """A `tf.TensorSpec` if one is wanted and can be had, or else a `replay_core.Field`."""
        if not self.tensorflow:
            return self._as_field()
        try:
            import tensorflow as tf
            from tensorflow.python.framework.tensor_spec import BoundedTensorSpec
        except ModuleNotFoundError:
            return self._as_field()
        if self.bounds is None:
            return tf.TensorSpec(self.shape, self.dtype, self.name)
        return BoundedTensorSpec(self.shape, self.dtype, *self.bounds, name=self.name)

    def _as_field(self) -> rc.Field | LeafSpec:
        if self.shape is None:  # a `Field` needs a rank
            return self
        return rc.Field(self.shape, bytes if self.dtype == TEXT else self.dtype)

    def __str__(self) -> str:
        return describe(self.shape, self.dtype)


Spec = LeafSpec  # users' pickles may name it so


def shape_of(shape: Any) -> Shape:
    """A `tf.TensorShape` or a sequence of sizes, as a tuple."""
    if shape is None or getattr(shape, "rank", 0) is None:
        return None
    if hasattr(shape, "as_list"):
        shape = shape.as_list()
    return tuple(None if size is None or size < 0 else int(size) for size in shape)


def dtype_of(dtype: Any) -> np.dtype:
    """A TensorFlow or NumPy dtype, or its name, as a NumPy dtype. All text is `object`."""
    if isinstance(dtype, str) and dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16 and the like)
    found: np.dtype = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    if found.kind in "OSUT":
        return TEXT
    return found


def dtype_name(dtype: np.dtype) -> str:
    """A dtype as TensorFlow's errors spell it."""
    return _TF_NAMES.get(dtype.name, dtype.name)


def shape_name(shape: Shape) -> str:
    """A shape as TensorFlow's errors spell it."""
    if shape is None:
        return "<unknown>"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def describe(shape: Shape, dtype: np.dtype) -> str:
    """A dtype and a shape, for an error."""
    return f"({dtype_name(dtype)}, {shape_name(shape)})"


def as_array(value: Any) -> np.ndarray:
    """`value` as Reverb would store it: its own dtype, and text as UTF-8 bytes."""
    array = np.asarray(value)
    if array.dtype.kind not in "OSUTMmV":
        return array
    if array.dtype.kind in "OSUT":
        # A NumPy string type would drop trailing zero bytes.
        items = [value] if isinstance(value, (str, bytes)) else array.ravel().tolist()
        if all(isinstance(item, (str, bytes)) for item in items):
            coded = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
            return np.array(coded, dtype=object).reshape(array.shape)
    elif array.dtype.type.__module__ == "ml_dtypes":
        return array
    raise TypeError(f"only numbers, bools and text can be stored, not {value!r:.80}")
