"""Checking users' arrays against a table, so that a refused insert changes nothing."""

import functools
from typing import Any

import numpy as np

from replay_core.client.pending import PendingColumns
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec.arrays import encode_text
from replay_core.spec.keys import as_priorities, check_priorities
from replay_core.spec.selectors import priority_limit
from replay_core.spec.signature import Field, Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.tree import Node
from replay_core.storage.layout import TEXT, Layout, flat_layout


@functools.lru_cache(maxsize=1024)
def _layout(node: Node, fields: tuple[Field, ...], names: str) -> Layout:
    return flat_layout(Signature(node, fields))


class TableRules:
    """What a client remembers of a table: the things that do not change while it lives."""

    def __init__(self, info: TableInfo) -> None:
        self.info = info
        self.signature = None if info.signature is None else Signature.of_spec(info.signature)
        self.is_final = self.signature is not None or info.flexible
        self.priority_limit = priority_limit(info.sampler, info.remover)
        self._layout = flat_layout(self.signature) if self.signature and not self.signature.ragged else None

    def prepare(self, data: Any, priorities: Any) -> tuple[PendingColumns, np.ndarray]:
        signature = self.signature or Signature.of_batch(data)
        columns, layout = signature.columns(data), self._layout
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
