"""The columns of a `TrajectoryWriter`, whose structure grows with its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tree

from replay_reverb._structures import Path, builder, children, replace_children

_MOST_FORMS = 64


def _union(old: Any, new: Any, path: Path = ()) -> Any:
    """An outline with the leaves of both."""
    mine = children(old)
    theirs = children(new)
    if mine is None and theirs is None:
        return old
    if mine == {} and theirs:
        return new
    if mine is None or theirs is None:
        raise ValueError(f"field {path} is a single value in one step and a structure in another")
    merged = mine | theirs | {key: _union(mine[key], theirs[key], (*path, key)) for key in mine.keys() & theirs}
    if len(merged) == len(mine):
        return replace_children(old, merged.get)
    if isinstance(old, Mapping):
        return dict.fromkeys(old) | merged
    if len(merged) > len(theirs):  # only a mapping can take any key; otherwise the wider container must hold them all
        raise ValueError(f"field {path} was a {type(old).__name__} and is now a {type(new).__name__} with other fields")
    return replace_children(new, merged.get)


def _form_of(node: Any) -> Any:
    """A key that is equal for nests of one structure. It costs far less than their paths."""
    if not tree.is_nested(node):
        return None
    if isinstance(node, dict):
        return node.__class__, *node, *map(_form_of, node.values())
    if isinstance(node, (tuple, list)):
        return node.__class__, *map(_form_of, node)
    return node.__class__, *(path for path, _ in tree.flatten_with_path(node))


class StepLayout:
    """The numbered columns of a writer's steps so far. It never changes, so writers of like steps share it.

    Attributes:
        paths: Of each column, by its number.
        nest: Nests the columns like all steps together. It is `None` before the first step.
    """

    def __init__(self, paths: tuple[Path, ...] = (), outline: Any = None) -> None:
        self.paths = paths
        self.nest = None if outline is None else builder(outline)
        self._outline = outline
        self._known: dict[Any, tuple[StepLayout | None, list[int]]] = {}  # None stands for this one, to make no cycle

    def with_paths(self, paths: Sequence[Path]) -> StepLayout:
        """A layout that has a column for each of these paths too."""
        return StepLayout(tuple(dict.fromkeys([*self.paths, *paths])), self._outline)

    def fit(self, step: Any) -> tuple[StepLayout, list[int]]:
        """The layout that also holds this step, and the column of each of the step's leaves."""
        form = _form_of(step)
        known = self._known.get(form)
        if known is None:
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            known = self._known[form] = self._grow(step)
        return known[0] or self, known[1]

    def _grow(self, step: Any) -> tuple[StepLayout | None, list[int]]:
        paths = [path for path, _ in tree.flatten_with_path(step)]
        numbers = {path: number for number, path in enumerate(dict.fromkeys([*self.paths, *paths]))}
        columns = [numbers[path] for path in paths]
        outline = tree.unflatten_as(step, columns)
        if self._outline is not None:
            if set(columns) <= set(tree.flatten(self._outline)):
                return None, columns
            outline = _union(self._outline, outline)
        return StepLayout(tuple(numbers), outline), columns
