"""An env's spaces, and those whose values vary in length, read without importing Gymnasium."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from replay_core.client.user_columns import as_column, transposed
from replay_core.errors import SignatureError
from replay_core.spec import tree
from replay_core.spec.containers import unwrap
from replay_core.spec.signature import Field, Signature

Path = tuple[Any, ...]


class VaryingPiece:
    """A piece of a step that is stored as arrays whose first axes vary.

    It is one plain "array", or a value of a Gymnasium space: a "graph", a "sequence", or a "stacked sequence", which
    has its elements joined already.
    """

    def __init__(self, spec: Any, form: Literal["array", "graph", "sequence", "stacked sequence"] = "array") -> None:
        self.signature = Signature.of_spec(spec)
        self.form = form

    def empty(self, batch_shape: tuple[int, ...], value: Any) -> Any:
        """Arrays without entries, which stand in for a value when only its nesting and dtypes are wanted."""
        fields: Any = self.signature.fields
        return self.signature.nest([np.zeros((*batch_shape, 0, *field.shape[1:]), field.dtype) for field in fields])

    def has_this_form(self, value: Any, batch_shape: tuple[int, ...]) -> bool:
        """Whether the value is still as its space makes it. The user may have made something else of it."""
        if self.form == "graph":
            for _ in batch_shape:
                if not isinstance(value, (tuple, list)) or not value:
                    return False
                value = value[0]
            return hasattr(value, "edge_links")
        shape = getattr(value, "shape", None)
        if self.form == "array" or shape is None or value.dtype == object or None in shape:
            return True
        is_one_array = self.signature.node.kind == "leaf" and len(shape) > len(batch_shape)
        return is_one_array and tuple(shape[len(batch_shape) + 1 :]) == self.signature.fields[0].shape[1:]

    def split(self, batch_shape: tuple[int, ...], value: Any) -> Any:
        """The piece's nest, with a tuple of each env's array for each field."""
        try:
            values = [value]
            for count in batch_shape:
                if hasattr(values[0], "row_splits") or hasattr(values[0], "is_nested"):
                    values = [as_column(each, "") for each in values]
                if any(len(each) != count for each in values):
                    raise SignatureError(f"values whose length varies need an entry for each of {batch_shape}")
                values = list(itertools.chain.from_iterable(values))
            leaves = list(zip(*map(self._leaves_of, values))) or [()] * len(self.signature.fields)
        except (TypeError, AttributeError) as error:
            raise SignatureError(f"its values are not of the form {self.signature.spec()}: {error}") from None
        return self.signature.nest(leaves)

    def _leaves_of(self, value: Any) -> list[Any]:
        """One env's array for each field. None stands for an empty one."""
        node = self.signature.node
        if self.form == "graph":
            leaves: list[Any] = []
            for key, child in zip(node.keys, node.children):
                part = getattr(value, key)
                leaves += [None for _ in child.paths()] if part is None else tree.flatten_as(child, part)
            return leaves
        if self.form == "sequence" and node.kind != "leaf":
            return list(map(list, transposed(node, value))) if len(value) else [None] * len(self.signature.fields)
        return tree.flatten_as(node, value)


def replaced(nest: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    """A copy of the nest, with `change` applied at the path. A nest without that path stays as it is."""
    if not path:
        return change(nest)
    key = path[0]
    nest = unwrap(nest)
    if key in getattr(nest, "_fields", ()):
        return nest._replace(**{key: replaced(getattr(nest, key), path[1:], change)})
    if isinstance(nest, Mapping) and key in nest:
        return {**nest, key: replaced(nest[key], path[1:], change)}
    if type(nest) in (tuple, list) and isinstance(key, int) and key < len(nest):
        return type(nest)([*nest[:key], replaced(nest[key], path[1:], change), *nest[key + 1 :]])
    return nest


def _children(space: Any) -> Iterator[tuple[Any, Any]] | None:
    """The keys and spaces in a `Dict` or a `Tuple`. None for any other space."""
    spaces = getattr(space, "spaces", None)
    if isinstance(spaces, Mapping):
        return iter(spaces.items())
    if isinstance(spaces, (tuple, list)) and type(space).__name__ != "OneOf":
        return enumerate(spaces)
    return None


def _spec_of(space: Any, name: str) -> Any:
    """A nest of `Field`s for any number of the space's values."""
    if (children := _children(space)) is not None:
        specs = {key: _spec_of(child, name) for key, child in children}
        return specs if isinstance(space.spaces, Mapping) else tuple(specs.values())
    if getattr(space, "shape", None) is None or 0 in space.shape:
        raise SignatureError(f"{name} holds {space}, but a Sequence or a Graph must hold numbers of a fixed shape")
    return Field((None, *space.shape), space.dtype)


def _spec_of_graph(space: Any, name: str) -> Any:
    """A `GraphInstance` of `Field`s, of the library that the space is from."""
    modules = (sys.modules[kind.__module__] for kind in type(space).__mro__)
    graph = next(module.GraphInstance for module in modules if hasattr(module, "GraphInstance"))
    nodes = _spec_of(space.node_space, name)
    if space.edge_space is None:
        return graph(nodes, None, None)
    return graph(nodes, _spec_of(space.edge_space, name), Field((None, 2), np.int32))


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and the env. A wrapper does not pass on the attributes of what it wraps."""
    layers: list[Any] = []
    while env is not None and len(layers) < 100:
        layers.append(env)
        env = getattr(env, "__dict__", {}).get("env")
    return layers


def has_batch_axis(space: Any, count: int) -> bool:
    """Whether the space is one for the values of so many envs."""
    if (children := _children(space)) is not None:
        return all(has_batch_axis(child, count) for _, child in children)
    shape = getattr(space, "shape", None)
    return shape is None or tuple(shape[:1]) == (count,)


def space_of(env: Any, part: str) -> Any:
    """One env's space for "obs" or "action", or None."""
    attribute = {"obs": "observation_space", "action": "action_space"}.get(part)
    if attribute is None:
        return None
    space = getattr(env, attribute, None)
    for layer in layers_of(env):
        if layer is not env and getattr(layer, attribute, None) is not space:  # a wrapper has changed it
            break
        if hasattr(layer, f"single_{attribute}"):
            return getattr(layer, f"single_{attribute}")
    return space


def varying_in(space: Any, name: str, path: Path = ()) -> dict[Path, VaryingPiece]:
    """The `Sequence` and `Graph` spaces within a space, by their paths."""
    if hasattr(space, "feature_space"):
        spec = _spec_of(space.feature_space, name)
        return {path: VaryingPiece(spec, "stacked sequence" if getattr(space, "stack", False) else "sequence")}
    if hasattr(space, "node_space"):
        return {path: VaryingPiece(_spec_of_graph(space, name), "graph")}
    found: dict[Path, VaryingPiece] = {}
    for key, child in _children(space) or ():
        found.update(varying_in(child, f"{name}/{key}", (*path, key)))
    return found
