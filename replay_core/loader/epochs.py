"""Shuffled passes over tables, without replacement."""

import base64
import functools
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_core.client import batches
from replay_core.client.backlog import UpdateOwner
from replay_core.client.handover import Handover
from replay_core.client.mix import BatchMix
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.protocol import calls
from replay_core.protocol.calls import NO_KEYS
from replay_core.spec.batch import SampleInfo
from replay_core.storage.batches.reading import Block, assemble
from replay_core.waiting import Deadline


class _Epoch:
    """The keys that an epoch covers, oldest first, and the generator's state before it shuffled them."""

    def __init__(self, keys: np.ndarray, random_state: Mapping[str, Any]) -> None:
        self.keys = keys
        self.random_state = random_state

    @functools.cached_property
    def saved(self) -> dict[str, str]:
        """Keys mostly count up, so their differences compress to a few bytes for each thousand."""
        differences = np.diff(self.keys, prepend=0).astype("<i8")
        return {
            "keys": base64.b64encode(zlib.compress(differences.tobytes())).decode(),
            "random": json.dumps(self.random_state),  # its integers are too wide for most formats
        }

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "_Epoch":
        differences = np.frombuffer(zlib.decompress(base64.b64decode(saved["keys"])), "<i8")
        epoch = cls(np.cumsum(differences), json.loads(saved["random"]))
        epoch.generator()  # checks the state
        return epoch

    def generator(self) -> np.random.Generator:
        generator = np.random.default_rng(0)
        generator.bit_generator.state = self.random_state
        return generator


class _EpochPlace(NamedTuple):
    """Where a loader stands in its epochs."""

    epoch: _Epoch  # before the first one, it has no keys
    epochs_started: int
    keys_left: np.ndarray  # those that the epoch has yet to give, in order
    next_random_state: Mapping[str, Any]
    batches_to_skip: int = 0
    was_loaded: bool = False  # and has not yet been compared with the table


class Epochs:
    """A loader's source of shuffled passes over a table.

    An epoch covers the items that its view can draw when it starts. Each batch is read when it is handed over.
    """

    shape = None  # no draw of its is bound
    rows_kept = 0

    def __init__(
        self, client: ClientState, mix: BatchMix, epochs: float, drop_last: bool, seed: int | None, start_step: int
    ) -> None:
        if mix.mixed:
            raise InvalidInputError("epochs= passes over one table; a mix of tables is sampled")
        self._client = client
        self._mix = mix
        self._table = mix.tables[0]
        self._epochs = epochs
        self._drop_last = drop_last or len(mix.shape) > 1
        random_state = np.random.default_rng(seed).bit_generator.state
        self._place = _shuffled(_Epoch(NO_KEYS, random_state), 0)._replace(batches_to_skip=start_step)

    def next(self, owner: UpdateOwner, view: str, deadline: Deadline, handover: Handover) -> tuple[SampleInfo, Block]:
        self._client.backlog.deliver(deadline)
        self._client.backlog.raise_errors(owner)
        handover.undos.append(functools.partial(setattr, self, "_place", self._place))
        if self._place.was_loaded:
            self._match_table(view, deadline)
        while True:
            if not len(self._place.keys_left):
                self._start_epoch(view, deadline)
            info, blocks = self._read(view, deadline)
            count = info.shape[1]
            if count == self._mix.total or (count and not self._drop_last):
                return batches.info_of(info), assemble(blocks, count)

    def count_batches(self, view: str, deadline: Deadline) -> float:
        return self._epochs * self._batches_of(self._client.backend.run(calls.keys(self._table, view), deadline))

    def _batches_of(self, keys: np.ndarray) -> int:
        rows = self._mix.total
        needed = rows if self._drop_last else 1
        if len(keys) < needed:
            raise InvalidInputError(f"table {self._table!r} holds {len(keys)} items, but an epoch needs {needed}")
        return len(keys) // rows if self._drop_last else math.ceil(len(keys) / rows)

    def _start_epoch(self, view: str, deadline: Deadline) -> None:
        place = self._place
        if place.epochs_started >= self._epochs:
            raise StopIteration
        keys = self._client.backend.run(calls.keys(self._table, view), deadline)
        epochs_to_skip, batches_to_skip = divmod(place.batches_to_skip, self._batches_of(keys))
        if place.epochs_started + epochs_to_skip >= self._epochs:
            raise StopIteration
        for _ in range(epochs_to_skip + 1):  # a skipped epoch moves the generator too
            place = _shuffled(_Epoch(keys, place.next_random_state), place.epochs_started + 1)
        self._place = place._replace(keys_left=place.keys_left[batches_to_skip * self._mix.total :])

    def place(self) -> dict[str, Any]:
        place = self._place
        return {
            **place.epoch.saved,
            "started": place.epochs_started,
            "keys_given": len(place.epoch.keys) - len(place.keys_left),
            "batches_to_skip": place.batches_to_skip,
        }

    def go_to(self, saved: Mapping[str, Any]) -> None:
        try:
            place = _shuffled(_Epoch.load(saved), check_int("started", saved["started"], 0))
            keys_left = place.keys_left[check_int("keys_given", saved["keys_given"], 0) :]
            batches_to_skip = check_int("batches_to_skip", saved["batches_to_skip"], 0)
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise InvalidInputError(f"the state's place in the epochs is damaged: {error!r}") from None
        self._place = place._replace(keys_left=keys_left, batches_to_skip=batches_to_skip, was_loaded=True)

    def _match_table(self, view: str, deadline: Deadline) -> None:
        """A table that was filled anew has other keys. Its items then stand for the saved ones, oldest to oldest."""
        place = self._place._replace(was_loaded=False)
        if len(place.keys_left):
            keys = self._client.backend.run(calls.keys(self._table, view), deadline)
            if not np.isin(place.epoch.keys, keys).any():
                keys_given = len(place.epoch.keys) - len(place.keys_left)
                place = _shuffled(_Epoch(keys, place.epoch.random_state), place.epochs_started)
                place = place._replace(keys_left=place.keys_left[keys_given:])
        self._place = place

    def _read(self, view: str, deadline: Deadline) -> tuple[np.ndarray, list[Block]]:
        """The epoch's next live items, up to a batch."""
        keys = self._place.keys_left
        count = 0
        infos = []
        blocks: list[Block] = []
        while count < self._mix.total and len(keys):
            wanted = self._mix.total - count
            drawn = self._client.backend.run(calls.fetch(self._table, keys[:wanted], view), deadline)
            keys = keys[wanted:]
            rows = np.arange(count, count + drawn.info.shape[1])
            is_whole = not count and drawn.places is None
            blocks += drawn.data if is_whole else [block.moved(rows) for block in drawn.data]
            infos.append(drawn.info)
            count += len(rows)
        self._place = self._place._replace(keys_left=keys)
        return np.concatenate(infos, axis=1), blocks

    def close(self) -> None:
        """It holds nothing of the service's, and keeps its place for `state_dict`."""


def _shuffled(epoch: _Epoch, epochs_started: int) -> _EpochPlace:
    """The place at the start of an epoch."""
    generator = epoch.generator()
    order = generator.permutation(epoch.keys)
    return _EpochPlace(epoch, epochs_started, order, generator.bit_generator.state)
