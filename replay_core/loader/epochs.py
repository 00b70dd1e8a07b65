"""Shuffled passes over tables, without replacement."""

import math
from collections.abc import Sequence

import numpy as np

from replay_core.batch import MixedInfo, SampleInfo
from replay_core.client import batches
from replay_core.client.backend import LaterUpdates
from replay_core.client.core import Core
from replay_core.engine.calls import NO_KEYS, Update
from replay_core.errors import InvalidInputError
from replay_core.loader.shares import Shares
from replay_core.storage.reading import Block, assemble
from replay_core.waiting import Patience


class Epochs:
    """An epoch covers the items that are live when it starts. Each batch is read when it is handed over."""

    rows_kept = 0

    def __init__(self, core: Core, shares: Shares, epochs: float, drop_last: bool, seed: int | None) -> None:
        if shares.mixed:
            raise InvalidInputError("epochs= passes over one table; a mix of tables is sampled")
        self._core, self._shares, self._table, self._left = core, shares, shares.tables[0], epochs
        self._drop_last = drop_last or len(shares.shape) > 1
        self._random, self._keys = np.random.default_rng(seed), NO_KEYS

    def next(
        self, updates: Sequence[Update], later: LaterUpdates, beta: float, patience: Patience
    ) -> tuple[SampleInfo | MixedInfo, Block]:
        if updates:
            self._core.backend.update(updates, patience)
        while True:
            if not len(self._keys):
                self._start_epoch(patience)
            info, blocks = self._read(patience)
            count = info.shape[1]
            if count == self._shares.total or (count and not self._drop_last):
                return batches.info_of(info), assemble(blocks, count)

    def _start_epoch(self, patience: Patience) -> None:
        if self._left <= 0:
            raise StopIteration
        keys = self._core.backend.keys(self._table, patience)
        needed = self._shares.total if self._drop_last else 1
        if len(keys) < needed:
            raise InvalidInputError(f"table {self._table!r} holds {len(keys)} items, but an epoch needs {needed}")
        self._keys = self._random.permutation(keys)
        self._left -= self._left < math.inf

    def _read(self, patience: Patience) -> tuple[np.ndarray, list[Block]]:
        """The epoch's next live items, up to a batch. A failure leaves the epoch where it was."""
        keys, infos, count = self._keys, [], 0
        blocks: list[Block] = []
        while count < self._shares.total and len(keys):
            wanted = self._shares.total - count
            drawn, keys = self._core.backend.fetch(self._table, keys[:wanted], patience), keys[wanted:]
            rows = np.arange(count, count + drawn.info.shape[1])
            is_whole = not count and drawn.places is None
            blocks += drawn.data if is_whole else [block.moved(rows) for block in drawn.data]
            infos.append(drawn.info)
            count += len(rows)
        self._keys = keys
        return np.concatenate(infos, axis=1), blocks

    def close(self) -> None:
        self._keys = NO_KEYS
