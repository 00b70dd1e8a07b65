"""Checking users' arrays against a table, so that a refused insert changes nothing."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_core.client.pending import PendingColumns
from replay_core.errors import InvalidInputError, SignatureError, warn
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec.arrays import encode_text, to_numpy
from replay_core.spec.keys import as_priorities, check_priorities
from replay_core.spec.selectors import priority_limit
from replay_core.spec.signature import Field, Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.tree import Node, builder, flatten, flatten_as, path_name
from replay_core.storage.layout import TEXT, Layout, flat_layout

Piece = tuple[PendingColumns, np.ndarray]  # items and their priorities


@functools.lru_cache(maxsize=1024)
def _layout(node: Node, fields: tuple[Field, ...], names: str) -> Layout:
    return flat_layout(Signature(node, fields))


def _looks_like_items(data: Any) -> bool:
    if type(data) is not list or not data:
        return False
    first = flatten(data[0])[0]
    return first.kind in ("dict", "namedtuple") and all(flatten(each)[0] == first for each in data[1:])


def _form_of(item: tuple[Node, list[np.ndarray]]) -> tuple[Node, list[Any]]:
    node, leaves = item
    return node, [(leaf.shape, leaf.dtype) for leaf in leaves]


class TableRules:
    """What a client remembers of a table: the things that do not change while it lives."""

    def __init__(self, info: TableInfo) -> None:
        self.info = info
        self.signature = None if info.signature is None else Signature.of_spec(info.signature)
        self.is_final = self.signature is not None or info.flexible
        self.priority_limit = priority_limit(info.sampler, info.remover)
        self._layout = flat_layout(self.signature) if self.signature and not self.signature.ragged else None

    def prepare(self, data: Any, priorities: Any) -> tuple[PendingColumns, np.ndarray]:
        signature = self.signature
        if signature is None:
            return self._prepare_first(data, priorities)
        return self._prepare(signature, data, priorities)

    def prepare_items(self, items: Sequence[Any], priorities: Any) -> list[Piece]:
        """A piece for each run of items that can be stacked. In a table without a signature, the first sets it."""
        if not isinstance(items, (list, tuple)) or hasattr(items, "_fields"):
            raise InvalidInputError(f"insert_items takes a list of items, got a {type(items).__name__}")
        checked = self.check_priorities(priorities, len(items))
        rules = self
        pieces: list[Piece] = []
        done = 0
        for (node, _), run in itertools.groupby(map(self._leaves_of, items), _form_of):
            data = builder(node)([np.stack(column) for column in zip(*(leaves for _, leaves in run))])
            signature = rules.signature or Signature.of_batch(data)
            pending, _ = rules._prepare(signature, data, None)
            pieces.append((pending, checked[done : done + len(pending)]))
            done += len(pending)
            if not rules.is_final:
                rules = TableRules(dataclasses.replace(self.info, signature=signature.spec()))
        return pieces

    def _leaves_of(self, item: Any) -> tuple[Node, list[np.ndarray]]:
        if self.signature is None:
            node, leaves = flatten(item)
        else:
            node = self.signature.node
            leaves = flatten_as(node, item)
        return node, [to_numpy(leaf, path_name(path)) for leaf, path in zip(leaves, node.paths())]

    def _prepare_first(self, data: Any, priorities: Any) -> tuple[PendingColumns, np.ndarray]:
        """For a table without a signature, where nothing else can show that a list of items was meant."""
        if not _looks_like_items(data):
            return self._prepare(Signature.of_batch(data), data, priorities)
        advice = (
            f"insert takes a list of {len(data)} like dicts as one nest, whose arrays' first axis counts the items. "
            "If each dict is an item, use insert_items"
        )
        try:
            pending, checked = self._prepare(Signature.of_batch(data), data, priorities)
        except SignatureError as error:
            raise SignatureError(f"{error}; {advice}") from None
        if not self.info.flexible:
            warn(f"table {self.info.name!r} gets its signature from {len(pending)} items: {advice}")
        return pending, checked

    def _prepare(self, signature: Signature, data: Any, priorities: Any) -> tuple[PendingColumns, np.ndarray]:
        columns = signature.columns(data)
        layout = self._layout
        if layout is None:
            fields = tuple(Field(column.shape[1:], field.dtype) for column, field in zip(columns, signature.fields))
            layout = _layout(signature.node, fields, repr(signature.node))  # nodes compare without order and names
        pending = PendingColumns(layout, columns)
        if layout.tracks and pending.chunk() < len(pending):  # later chunks must not be refused after the first went in
            for column, place, name in zip(columns, layout.places, signature.names):
                for start in range(0, len(column) if place.codec == TEXT else 0, 1024):
                    encode_text(column[start : start + 1024], name)
            limit = min(self.info.max_bytes or MAX_ITEM_BYTES, MAX_ITEM_BYTES)
            if (largest := pending.sizes().max()) > limit:
                raise InvalidInputError(f"an item takes {largest} bytes, but the limit is {limit}")
        return pending, self.check_priorities(priorities, len(pending))

    def check_priorities(self, priorities: Any, count: int) -> np.ndarray:
        if priorities is None:
            return NO_PRIORITIES
        checked = as_priorities(priorities, count)
        if self.priority_limit < np.inf:
            check_priorities(checked, self.priority_limit)
        return checked
