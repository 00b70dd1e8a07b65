"""What dm-tree lacks: one level of a nest, and a quick way to fill one structure many times.

Reverb stores an item as a flat list in dm-tree's order, so that order is part of its interface.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tree

Path = tuple[Any, ...]
Builder = Callable[[Sequence[Any]], Any]


def children(node: Any) -> dict[Any, Any] | None:
    """The keys and values directly inside `node`, in flat order, or `None` for a leaf."""
    if not tree.is_nested(node):
        return None
    outermost = replace_children(node, lambda key: 0)
    return {key: child for (key,), child in tree.flatten_with_path_up_to(outermost, node, check_types=False)}


def replace_children(node: Any, child: Callable[[Any], Any]) -> Any:
    """A container like `node`, with `child(key)` at each key."""
    return tree.traverse_with_path(lambda path, _: child(*path) if path else None, node)


def builder(outline: Any) -> Builder:
    """A function that nests values as `outline`, whose leaves are their indexes. The usual containers are quick."""
    kind = type(outline)
    if kind is int:
        return operator.itemgetter(outline)
    if kind is dict:
        named = [(key, builder(child)) for key, child in outline.items()]
        return lambda values: {key: build(values) for key, build in named}
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        make = getattr(kind, "_make", kind)
        parts = list(map(builder, outline))
        return lambda values: make([build(values) for build in parts])
    return lambda values: tree.map_structure(values.__getitem__, outline)
