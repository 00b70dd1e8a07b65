"""Checking users' arrays against a table, so that a refused insert changes nothing."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client import user_columns
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec import arrays
from replay_core.spec.compression import Codec, Codecs, Jpeg, codec_for
from replay_core.spec.keys import as_priorities, check_priorities
from replay_core.spec.paths import check_paths
from replay_core.spec.ragged import Ragged, offsets_of
from replay_core.spec.selectors import priority_limit
from replay_core.spec.signature import Field, Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.tree import Node, describe, flatten, flatten_as, path_name
from replay_core.storage.batches.columns import RowList, lengths_of, packed
from replay_core.storage.codecs import coding
from replay_core.storage.items.flat import PendingColumns, flat_layout
from replay_core.storage.items.layout import ARRAY, JPEG, Layout, entry_bytes_of

Piece = tuple[PendingColumns, np.ndarray]  # items and their priorities
_ALL = slice(None)


@functools.lru_cache(maxsize=1024)
def _layout(node: Node, fields: tuple[Field, ...], codecs: tuple[Any, ...], names: str) -> Layout:
    """The items' layout. `names` is only for the cache, since nodes compare without their order and names."""
    return flat_layout(Signature(node, fields), codecs)


def _form_of(item: Any) -> tuple[Node, list[Any]]:
    """An item's nesting, ranks and dtypes. Items of one form differ at most in their lengths."""
    node, leaves = flatten(item)
    fields = [
        user_columns.field_of(RowList([leaf]), path_name(path), False) for leaf, path in zip(leaves, node.paths())
    ]
    return node, [(len(field.shape), field.dtype) for field in fields]


class TableRules:
    """What a client remembers of a table: the things that do not change while it lives."""

    def __init__(self, info: TableInfo) -> None:
        self.info = info
        self.signature = None if info.signature is None else Signature.of_spec(info.signature)
        self.is_final = self.signature is not None or info.flexible
        self.stands_in = info.steps is not None and info.steps.default_view is not None  # for a table of transitions
        self.priority_limit = priority_limit(info.sampler, info.remover)
        self.layout: Layout | None = None  # for all items of the signature, once one has been checked

    def prepare(
        self, data: Any, priorities: Any, codecs: Codecs, declared: Signature | None = None, is_from_file: bool = False
    ) -> list[Piece]:
        """Check a batch. If the table has no signature, a dataset may have `declared` which axes vary."""
        layout = self.layout
        if layout is not None and not layout.signature.ragged and not codecs:
            try:
                columns = layout.signature.columns(data)
            except SignatureError:
                pass  # the general way knows more forms of columns, and says what is wrong
            else:
                pending = PendingColumns(layout, columns)
                if layout.tracks:
                    self._check_whole([pending])
                return [(pending, self.check_priorities(priorities, len(columns[0])))]
        signature = self.signature or declared
        if signature is not None:
            if signature.node.kind == "dict" and type(data) is list:
                keys = list(signature.node.keys)
                raise SignatureError(f"the data is of type list, expected a dict of {keys}. insert_items takes a list")
            runs = self._runs(signature.node, flatten_as(signature.node, data), signature, codecs)
        else:
            if not is_from_file:
                user_columns.refuse_lists_of_items(data)
            runs = self._runs(*flatten(data), None, codecs)
        return self._with_priorities(runs, priorities)

    def prepare_items(self, items: Sequence[Any], priorities: Any, codecs: Codecs) -> list[Piece]:
        """Check a list of single items. In a table without a signature, the first one sets it."""
        if not isinstance(items, (list, tuple)) or hasattr(items, "_fields"):
            raise InvalidInputError(f"insert_items takes a list of items, got a {type(items).__name__}")
        runs = []
        if items and self.info.flexible and self.signature is None:
            for (node, _), alike in itertools.groupby(user_columns.with_empty_arrays(items), _form_of):
                runs += self._runs(node, user_columns.transposed(node, list(alike)), None, codecs)
        elif items:
            node = self.signature.node if self.signature else flatten(items[0])[0]
            runs = self._runs(node, user_columns.transposed(node, items), self.signature, codecs)
        return self._with_priorities(runs, priorities)

    def _with_priorities(self, runs: list[PendingColumns], priorities: Any) -> list[Piece]:
        self._check_whole(runs)
        if len(runs) == 1:
            return [(runs[0], self.check_priorities(priorities, len(runs[0])))]
        ends = list(itertools.accumulate(map(len, runs), initial=0))
        checked = self.check_priorities(priorities, ends[-1])
        return [(pending, checked[start:end]) for pending, start, end in zip(runs, ends, ends[1:])]

    def _runs(self, node: Node, leaves: list[Any], signature: Signature | None, codecs: Codecs) -> list[PendingColumns]:
        """Check the items, and put them in their stored form, in runs of one layout."""
        names = signature.names if signature else [path_name(path) for path in node.paths()]
        varies = [None in field.shape for field in signature.fields] if signature else [False] * len(names)
        columns = list(map(user_columns.as_column, leaves, names, varies))
        files: dict[int, RowList | None] = {}
        own_codecs: tuple[Codec | None, ...] = ()
        if codecs:
            check_paths("compress", codecs, names)
            own_codecs = tuple(codec_for(codecs, name) for name in names)
        for index, codec in enumerate(own_codecs):
            if isinstance(codec, Jpeg):
                field = signature.fields[index] if signature else None
                columns[index], files[index] = user_columns.find_jpegs(columns[index], field, names[index])
        if signature is None:
            may_differ = itertools.repeat(self.info.flexible)
            signature = Signature(node, list(map(user_columns.field_of, columns, names, may_differ)))
        user_columns.check_item_bytes(columns, signature.fields, own_codecs)
        each_codec = own_codecs or itertools.repeat(None)
        columns = list(map(user_columns.check_column, columns, signature.fields, names, each_codec))
        for column, name in zip(columns, names):
            if len(column) != len(columns[0]):
                raise SignatureError(
                    f"{describe(name)} has {len(column)} rows, but {describe(names[0])} has {len(columns[0])}"
                )
        runs = []
        for layout, rows in self._lay_out(signature, columns, own_codecs):
            stored = []
            for index, (column, codec) in enumerate(itertools.zip_longest(columns, own_codecs)):
                if rows is not _ALL:
                    column = column[rows]
                if codec is None or layout.places[index].codec < JPEG:
                    stored.append(_stored(layout, index, column))
                else:
                    own = files.get(index)
                    stored.append(_coded(layout, index, column, codec, own and own[rows]))
            runs.append(PendingColumns(layout, stored))
        return runs

    def _check_whole(self, runs: list[PendingColumns]) -> None:
        """Refuse an item that is too large now, since no later message may be refused after the first went in."""
        if len(runs) > 1 or (runs and runs[0].chunk() < len(runs[0])):
            for pending in runs:
                pending.check(min(self.info.max_bytes or MAX_ITEM_BYTES, MAX_ITEM_BYTES))

    def _lay_out(
        self, signature: Signature, columns: list[Any], codecs: tuple[Codec | None, ...]
    ) -> list[tuple[Layout, slice]]:
        """The layouts, each with its rows. One serves all lengths, but for later axes of text and of coded stacks."""
        node = signature.node
        in_layout = _fields_with_shapes_in_layout(signature, codecs) if signature.ragged else []
        if not in_layout:
            if signature is not self.signature or codecs:
                return [(_layout(node, signature.fields, codecs, repr(node)), _ALL)]
            self.layout = self.layout or flat_layout(signature)
            return [(self.layout, _ALL)]
        if not self.is_final:  # the first layout would fix their shapes
            raise SignatureError(
                "these items differ in shape, so the table needs flexible=True, or a signature with None for such axes"
            )
        runs = []
        start = 0
        for shapes, members in itertools.groupby(zip(*([row.shape for row in columns[index]] for index in in_layout))):
            fields = list(signature.fields)
            for index, shape in zip(in_layout, shapes):
                fields[index] = Field(shape, fields[index].dtype)
            stop = start + len(list(members))
            runs.append((_layout(node, tuple(fields), codecs, repr(node)), slice(start, stop)))
            start = stop
        return runs

    def check_priorities(self, priorities: Any, count: int) -> np.ndarray:
        if priorities is None:
            return NO_PRIORITIES
        checked = as_priorities(priorities, count)
        if self.priority_limit < np.inf:
            check_priorities(checked, self.priority_limit)
        return checked


def _fields_with_shapes_in_layout(signature: Signature, codecs: Sequence[Codec | None]) -> list[int]:
    """The texts and coded stacks that vary on a later axis. No one `flat_layout` holds all their shapes."""
    found = []
    for index, (field, name, codec) in enumerate(itertools.zip_longest(signature.fields, signature.names, codecs)):
        is_in_cells = arrays.is_text(field.dtype)
        if codec is not None:
            is_in_cells = coding.frame_axes(codec, field, name) < len(field.shape)
        if is_in_cells and None in field.shape[1:]:
            found.append(index)
    return found


def _stored(layout: Layout, index: int, column: Any) -> Any:
    """A checked column as `PendingColumns` takes it."""
    field = layout.signature.fields[index]
    if None not in field.shape:
        return column if isinstance(column, np.ndarray) else packed(list(column), field.shape, field.dtype)
    if layout.places[index].codec == ARRAY and not entry_bytes_of(layout.cells[index]):
        return np.array([lengths_of(row, field.shape) + row.tobytes() for row in column], object)
    if isinstance(column, np.ndarray):
        axis = field.shape.index(None) + 1
        lengths = np.full(column.shape[:axis], column.shape[axis])
        return Ragged(column.reshape(lengths.sum(), *column.shape[axis + 1 :]), offsets_of(lengths))
    return column


def _coded(layout: Layout, index: int, column: Any, codec: Codec, files: list[np.ndarray] | None) -> Any:
    """`_stored`, with each frame as its blob. `files` are each row's, if they came coded."""
    frame = layout.cells[index]
    if None in frame.shape:
        rows = list(column)
        blobs = [each.item() for each in files] if files else coding.encode(codec, rows)
        return np.array([lengths_of(row, frame.shape) + blob for row, blob in zip(rows, blobs)], object)
    if files:
        return packed(files, layout.gathered[index].shape, arrays.BYTES)
    column = _stored(layout, index, column)
    values = column.values if isinstance(column, Ragged) else column
    batch_shape = values.shape[: values.ndim - len(frame.shape)]
    frames = values.astype(frame.dtype, copy=False).reshape(-1, *frame.shape)
    coded = np.array(coding.encode(codec, frames), object).reshape(batch_shape)
    return Ragged(coded, column.offsets) if isinstance(column, Ragged) else coded
