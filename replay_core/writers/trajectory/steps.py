"""Sorting the values of nested steps into columns, whose structure may grow."""

import collections
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay_core.errors import InvalidInputError, SignatureError, warn
from replay_core.limits import MAX_FIELDS
from replay_core.spec import arrays, tree
from replay_core.spec.compression import Codecs, codec_for
from replay_core.spec.paths import covers
from replay_core.spec.tree import Node, describe, path_name
from replay_core.writers.saved import describe_array, make_array
from replay_core.writers.trajectory.history import Cell, CellKind, TrajectoryColumn, snapshot

Path = tuple[Any, ...]


class ColumnHistory:
    """One field over time. It indexes like a list of all steps, those without a value or no longer kept being None."""

    __slots__ = ("_steps", "cells", "keep", "kind", "name", "path")

    def __init__(self, path: Path, steps: "KeptSteps", keep: int) -> None:
        self.path = path
        self.name = path_name(path)
        self.keep = keep
        self.kind = CellKind((), np.dtype(float))  # of the newest value that is not text
        self.cells: collections.OrderedDict[int, Cell] = collections.OrderedDict()  # by step
        self._steps = steps

    def trim(self, count: int) -> None:
        """Expire all but the newest `count` values. Those that items refer to are retired."""
        cells = self.cells
        retired = self._steps.retired
        while len(cells) > count:
            oldest = next(iter(cells))
            cell = cells[oldest]
            cell.owner = None
            if cell.used:
                retired[cell] = None
            if cell.casts:
                retired.update(dict.fromkeys(cell.casts.values()))
            del cells[oldest]

    def __len__(self) -> int:
        return self._steps.count

    def __iter__(self) -> Iterator[Cell | None]:
        return map(self.cells.get, range(self._steps.count))

    def __getitem__(self, index: int | slice | list[int]) -> TrajectoryColumn:
        if type(index) is int and index < 0:
            cell = self.cells.get(self._steps.count + index)
            if cell is not None:
                return TrajectoryColumn((cell,), squeeze=True)
        path = (*self.path, index)
        if isinstance(index, slice):
            return TrajectoryColumn(map(self.cells.get, self._span(index)), path=path)
        if isinstance(index, list):
            return TrajectoryColumn(map(self._at, index), path=path)
        return TrajectoryColumn((self._at(index),), squeeze=True, path=path)

    def _at(self, index: Any) -> Cell | None:
        step = operator.index(index)
        steps = self._steps.count
        if step >= steps:
            raise IndexError(f"{describe(self.name)} has {steps} steps, so there is no step {step}")
        return self.cells.get(step + steps if step < 0 else step)

    def _span(self, index: slice) -> range:
        steps = self._steps.count
        if index.start is not None and index.start < -steps:  # a list would quietly give a shorter item
            raise InvalidInputError(
                f"{describe(self.name)} has only {steps} steps, so the last {-index.start} cannot be taken"
            )
        return range(steps)[index]

    def __repr__(self) -> str:
        return f"<history of {describe(self.name)}: {len(self)} steps, {len(self.cells)} kept>"


class KeptSteps:
    """The columns of a writer. It is the `owner` of their cells, which tells those from another writer's.

    Attributes:
        count: The steps since the history was last cleared, an open one included.
        completed: The steps of this episode.
        episode: A byte that all items of this episode refer to, which is how a table counts its episodes.
        retired: The cells whose blobs can go, in order and each once. The sender takes them out.
        appended: About how many bytes were added since the sender last handed items over.
    """

    def __init__(self, keep: int, codecs: Codecs) -> None:
        self.count = 0
        self.completed = 0
        self.episode = _new_episode()
        self.retired: dict[Cell, None] = {}
        self.appended = 0
        self._is_open = False  # whether the next values join the newest step
        self._codecs = codecs
        self._keep = keep
        self._columns: dict[Path, ColumnHistory] = {}  # those that are only configured, too
        self._seen: dict[Path, ColumnHistory] = {}
        self._node = Node("none")  # the union of all steps' structures
        self._nest = tree.builder(self._node)
        self._flat: list[ColumnHistory] = []

    @property
    def is_new(self) -> bool:
        """Whether no step has been given."""
        return not self._flat

    def history(self) -> Any:
        if not self._flat:
            raise InvalidInputError("the writer has no history before its first append")
        return self._nest(self._flat)

    def warn_of_unused_codecs(self) -> None:
        """Warn of paths in `compress` that name no column. One may yet appear, so this is no error."""
        names = [column.name for column in self._flat]
        for path in self._codecs:
            if not any(covers(path, name) for name in names):
                warn(f"compress names {path!r}, but the steps so far have the fields {names}")

    def column(self, path: Path) -> ColumnHistory:
        if path not in self._columns:
            self._columns[path] = ColumnHistory(path, self, self._keep)
        return self._columns[path]

    def read(self, step: Any) -> list[tuple[ColumnHistory, Cell]]:
        """Check and copy a step's values. A step that is refused leaves no trace."""
        cells = self._read_flat(step) if type(step) is dict else None
        if cells is None:
            node, leaves = tree.flatten(step)
            paths = list(node.paths())
            values = [
                snapshot(leaf, name, codec_for(self._codecs, name)) for leaf, name in zip(leaves, map(path_name, paths))
            ]
            self._refuse_repeats([self._seen[path] for path in paths if path in self._seen])
            if not all(path in self._seen for path in paths):
                self._grow(node)
            cells = []
            for path, (kind, data) in zip(paths, values):
                column = self._seen[path]
                cells.append((column, Cell(kind, data, self, column)))
                if not arrays.is_text(kind.dtype):
                    column.kind = kind
        elif self._is_open:
            self._refuse_repeats([column for column, _ in cells])
        return cells

    def _read_flat(self, step: dict[Any, Any], prefix: Path = ()) -> list[tuple[ColumnHistory, Cell]] | None:
        """The usual step, quickly: dicts of known columns, with numbers like their last. None for any other."""
        cells = []
        for key, value in step.items():
            column = self._seen.get((*prefix, key))
            if column is None:
                inner = self._read_flat(value, (*prefix, key)) if type(value) is dict and len(prefix) < 8 else None
                if inner is None:
                    return None
                cells += inner
                continue
            if type(value) is not np.ndarray:
                if not isinstance(value, (np.generic, int, float)):
                    return None
                value = np.asarray(value)
            kind = column.kind
            if value.shape != kind[0] or value.dtype != kind[1]:
                return None
            cells.append((column, Cell(kind, value.tobytes(), self, column)))
        return cells

    def _refuse_repeats(self, columns: list[ColumnHistory]) -> None:
        for column in columns if self._is_open else ():
            if self.count - 1 in column.cells:
                raise InvalidInputError(f"{describe(column.name)} already has a value in the open step")

    def _grow(self, node: Node) -> None:
        union = _union(self._node, node, ())
        paths = list(union.paths())
        if len(paths) > MAX_FIELDS:
            raise SignatureError(f"a writer may have {MAX_FIELDS} columns")
        self._node = union
        self._nest = tree.builder(union)
        self._seen = {path: self.column(path) for path in paths}
        self._flat = list(self._seen.values())

    def write(self, cells: list[tuple[ColumnHistory, Cell]], partial: bool) -> None:
        """Add what `read` returned. Call it with the sender's lock held."""
        if not self._is_open:
            self.count += 1
        if not partial:
            self.completed += 1
        self._is_open = partial
        nbytes = 0
        for column, cell in cells:
            column.cells[self.count - 1] = cell
            if len(column.cells) > column.keep:
                column.trim(column.keep)
            nbytes += len(cell.data) if type(cell.data) is bytes else sum(map(len, cell.data.flat))
        self.appended += nbytes

    def describe(self) -> dict[str, Any]:
        """The columns and the count of steps, as JSON."""
        columns = [
            {
                "path": column.path,
                "keep": column.keep,
                "values": [(step, describe_array(cell.as_given())) for step, cell in column.cells.items()],
            }
            for column in self._columns.values()
        ]
        counts = {"steps": self.count, "completed": self.completed, "is_open": self._is_open}
        return {"tree": tree.to_json(self._node), "columns": columns, **counts}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `describe`, for columns that have no values."""
        self._grow(tree.from_json(saved["tree"]))
        for each in saved["columns"]:
            column = self.column(tuple(each["path"]))
            column.keep = each["keep"]
            codec = codec_for(self._codecs, column.name)
            for step, value in each["values"]:
                column.cells[step] = Cell(*snapshot(make_array(value), column.name, codec), self, column)
        self.count = saved["steps"]
        self.completed = saved["completed"]
        self._is_open = saved["is_open"]

    def end_episode(self, clear: bool) -> None:
        """Close any open step, and begin a new episode. Call it with the sender's lock held."""
        self._is_open = False
        self.completed = 0
        if clear:
            for column in self._flat:
                column.trim(0)
            self.count = 0
        if self.episode.used:
            self.retired[self.episode] = None
        self.episode = _new_episode()


def _new_episode() -> Cell:
    return Cell(CellKind((), np.dtype(np.uint8)), b"\0", None)


def _union(old: Node, new: Node, path: Path) -> Node:
    if old == new or not any(True for _ in new.paths()):
        return old
    if not any(True for _ in old.paths()):
        return new
    named = {old.kind, new.kind} <= {"dict", "namedtuple"}
    if not named and not {old.kind, new.kind} <= {"tuple", "list"}:
        kinds = ["value" if node.kind == "leaf" else node.kind for node in (old, new)]
        raise SignatureError(
            f"{describe(path_name(path))} was a {kinds[0]} in an earlier step, and is now a {kinds[1]}"
        )
    children: dict[Any, Node] = dict(zip(old.keys, old.children))
    for key, child in zip(new.keys, new.children):
        children[key] = _union(children[key], child, (*path, key)) if key in children else child
    if named and (old.kind == "dict" or len(children) > len(old.keys)):
        keys = tree.flatten(dict.fromkeys(children))[0].keys
        shown = tuple(dict.fromkeys([*(old.shown or old.keys), *(new.shown or new.keys)]))
        return Node("dict", keys, tuple(children[key] for key in keys), shown=shown)
    return Node(old.kind, tuple(children), tuple(children.values()), old.name)
