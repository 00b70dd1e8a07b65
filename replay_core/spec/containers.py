"""Other libraries' containers as dicts, without importing those libraries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any


def unwrap(value: Any) -> Any:
    """A `TensorDict`, a tensorclass or a dataclass as a dict of its fields, one level deep. Anything else as it is."""
    convert = _converter(type(value))  # type: ignore[arg-type]
    if convert is None:
        return value
    return convert(value)


@functools.lru_cache(maxsize=1024)
def _converter(kind: type) -> Callable[[Any], Any] | None:
    if any(base.__name__ in ("NonTensorDataBase", "NonTensorData", "NonTensorStack") for base in kind.__mro__):
        return _from_non_tensor
    if hasattr(kind, "to_tensordict"):
        return _from_tensordict
    if dataclasses.is_dataclass(kind) and not _is_leaf(kind):
        return _from_dataclass
    return None


def _is_leaf(kind: type) -> bool:
    """Whether a dataclass stands for one array: it is one, describes one, or is a placeholder of ours."""
    names = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    return "__array__" in names or {"shape", "dtype"} <= names or kind.__module__.startswith("replay_core.")


def _from_tensordict(value: Any) -> dict[str, Any]:
    return dict(value.items())  # iterating would give its rows


def _from_non_tensor(value: Any) -> Any:
    """The text or None that a `TensorDict` has wrapped, and repeated over its batch axes."""
    if value.batch_size and getattr(value, "data", value) is None:
        return None
    return value.tolist()


def _from_dataclass(value: Any) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(value) if not _is_static(field)]
    return {field.name: getattr(value, field.name) for field in fields}


def _is_static(field: dataclasses.Field[Any]) -> bool:
    """Whether Flax, JAX or Equinox has marked the field as a setting, which holds no array."""
    return not field.metadata.get("pytree_node", True) or bool(field.metadata.get("static"))
