"""Shuffled passes over tables, without replacement."""

import functools
from typing import Any

import numpy as np

from replay_core.client import batches
from replay_core.client.backend import UpdateSource
from replay_core.client.handover import Handover
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.loader.mix import BatchMix
from replay_core.protocol.calls import NO_KEYS
from replay_core.spec.batch import MixedInfo, SampleInfo
from replay_core.storage.reading import Block, assemble
from replay_core.waiting import Deadline


class Epochs:
    """An epoch covers the items that are live when it starts. Each batch is read when it is handed over."""

    rows_kept = 0

    def __init__(self, client: ClientState, mix: BatchMix, epochs: float, drop_last: bool, seed: int | None) -> None:
        if mix.mixed:
            raise InvalidInputError("epochs= passes over one table; a mix of tables is sampled")
        self._client = client
        self._mix = mix
        self._table = mix.tables[0]
        self._epochs_left = epochs
        self._drop_last = drop_last or len(mix.shape) > 1
        self._random = np.random.default_rng(seed)
        self._keys = NO_KEYS  # those that the epoch has yet to give

    def next(
        self, updates: UpdateSource, beta: float, deadline: Deadline, handover: Handover
    ) -> tuple[SampleInfo | MixedInfo, Block]:
        if due := updates.due():
            self._client.backend.update(due, deadline)
            updates.confirm()
        position = self._keys, self._epochs_left, self._random.bit_generator.state
        handover.on_failure(functools.partial(self._go_back, *position))
        while True:
            if not len(self._keys):
                self._start_epoch(deadline)
            info, blocks = self._read(deadline)
            count = info.shape[1]
            if count == self._mix.total or (count and not self._drop_last):
                return batches.info_of(info), assemble(blocks, count)

    def _go_back(self, keys: np.ndarray, epochs_left: float, random_state: Any) -> None:
        self._keys = keys
        self._epochs_left = epochs_left
        self._random.bit_generator.state = random_state

    def _start_epoch(self, deadline: Deadline) -> None:
        if self._epochs_left <= 0:
            raise StopIteration
        keys = self._client.backend.keys(self._table, deadline)
        needed = self._mix.total if self._drop_last else 1
        if len(keys) < needed:
            raise InvalidInputError(f"table {self._table!r} holds {len(keys)} items, but an epoch needs {needed}")
        self._keys = self._random.permutation(keys)
        self._epochs_left -= 1  # math.inf stays infinite

    def _read(self, deadline: Deadline) -> tuple[np.ndarray, list[Block]]:
        """The epoch's next live items, up to a batch."""
        keys = self._keys
        count = 0
        infos = []
        blocks: list[Block] = []
        while count < self._mix.total and len(keys):
            wanted = self._mix.total - count
            drawn = self._client.backend.fetch(self._table, keys[:wanted], deadline)
            keys = keys[wanted:]
            rows = np.arange(count, count + drawn.info.shape[1])
            is_whole = not count and drawn.places is None
            blocks += drawn.data if is_whole else [block.moved(rows) for block in drawn.data]
            infos.append(drawn.info)
            count += len(rows)
        self._keys = keys
        return np.concatenate(infos, axis=1), blocks

    def close(self) -> None:
        self._keys = NO_KEYS
