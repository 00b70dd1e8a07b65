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
from replay_core.client.draw_plan import DrawPlan
from replay_core.client.handover import Handover
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.protocol import calls
from replay_core.protocol.calls import NO_KEYS
from replay_core.storage.batches.reading import ColumnBlock, assemble
from replay_core.waiting import Deadline


class _Epoch:
    """One pass: its number, the keys that it covers, oldest first, and their `order`. Number 0 has no keys."""

    def __init__(self, number: int, keys: np.ndarray, random_state: Mapping[str, Any]) -> None:
        self.number = number
        self.keys = keys
        self.random_state = random_state
        generator = np.random.default_rng(0)
        generator.bit_generator.state = random_state
        self.order = generator.permutation(keys)
        self.next_random_state = generator.bit_generator.state

    @functools.cached_property
    def saved(self) -> dict[str, Any]:
        """The epoch for a state. Keys mostly count up, so their differences compress to a few bytes a thousand."""
        differences = np.diff(self.keys, prepend=0).astype("<i8")
        return {
            "keys": base64.b64encode(zlib.compress(differences.tobytes())).decode(),
            "random": json.dumps(self.random_state),  # its integers are too wide for most formats
            "started": self.number,
        }


class _EpochPlace(NamedTuple):
    """Where a loader stands in its epochs."""

    epoch: _Epoch
    keys_given: int = 0
    batches_to_skip: int = 0
    was_loaded: bool = False  # and has not yet been compared with the table


class Epochs:
    """A loader's source of shuffled passes over a table.

    An epoch covers the items that its view can draw when it starts. Each batch is read when it is handed over.
    """

    state_key = "epochs"

    def __init__(
        self, client: ClientState, plan: DrawPlan, epochs: float, drop_last: bool, seed: int | None, start_step: int
    ) -> None:
        if plan.is_mixed:
            raise InvalidInputError("epochs= passes over one table; a mix of tables is sampled")
        self._backend = client.backend
        (self._table,) = plan.tables
        self._rows = plan.total
        self._least_rows = plan.total if drop_last or len(plan.shape) > 1 else 1
        self._epochs = epochs if epochs == math.inf else check_int("epochs", epochs)
        generator = np.random.default_rng(None if seed is None else check_int("seed", seed, 0))
        self._place = _EpochPlace(_Epoch(0, NO_KEYS, generator.bit_generator.state), batches_to_skip=start_step)

    def next(self, view: str, deadline: Deadline, handover: Handover) -> tuple[batches.Info, ColumnBlock]:
        """Read the next batch. Raises `StopIteration` after the last epoch."""
        handover.undos.append(functools.partial(setattr, self, "_place", self._place))
        if self._place.was_loaded:
            self._match_table(view, deadline)
        while True:
            if self._place.keys_given >= len(self._place.epoch.keys):
                self._start_epoch(view, deadline)
            lines, blocks = self._read(view, deadline)
            if lines.shape[1] >= self._least_rows:
                return batches.info_of(lines), assemble(blocks, lines.shape[1])

    def count_batches(self, view: str, deadline: Deadline) -> float:
        return self._epochs * self._batches_of(self._backend.run(calls.keys(self._table, view), deadline))

    def _batches_of(self, keys: np.ndarray) -> int:
        least = self._least_rows
        if len(keys) < least:
            raise InvalidInputError(f"table {self._table!r} holds {len(keys)} items, but an epoch needs {least}")
        return (len(keys) - least) // self._rows + 1

    def _start_epoch(self, view: str, deadline: Deadline) -> None:
        epoch = self._place.epoch
        if epoch.number >= self._epochs:
            raise StopIteration
        keys = self._backend.run(calls.keys(self._table, view), deadline)
        epochs_to_skip, batches_to_skip = divmod(self._place.batches_to_skip, self._batches_of(keys))
        if epoch.number + epochs_to_skip >= self._epochs:
            raise StopIteration
        for _ in range(epochs_to_skip + 1):  # a skipped epoch moves the generator too
            epoch = _Epoch(epoch.number + 1, keys, epoch.next_random_state)
        self._place = _EpochPlace(epoch, batches_to_skip * self._rows)

    def _match_table(self, view: str, deadline: Deadline) -> None:
        """Fit a loaded place to the table. If that was filled anew, its items stand for the saved ones, by age."""
        epoch = self._place.epoch
        if self._place.keys_given < len(epoch.keys):
            keys = self._backend.run(calls.keys(self._table, view), deadline)
            if not np.isin(epoch.keys, keys).any():
                epoch = _Epoch(epoch.number, keys, epoch.random_state)
        self._place = self._place._replace(epoch=epoch, was_loaded=False)

    def _read(self, view: str, deadline: Deadline) -> tuple[np.ndarray, list[ColumnBlock]]:
        """The epoch's next live items, up to a batch."""
        epoch, given, *_ = self._place
        count = 0
        lines = []
        blocks: list[ColumnBlock] = []
        while count < self._rows and given < len(epoch.keys):
            keys = epoch.order[given : given + self._rows - count]
            found = self._backend.run(calls.fetch(self._table, keys, view), deadline)
            given += len(keys)
            rows = np.arange(count, count + found.info.shape[1])
            is_whole = not count and found.places is None
            blocks += found.data if is_whole else [block.moved(rows) for block in found.data]
            lines.append(found.info)
            count += len(rows)
        self._place = _EpochPlace(epoch, given)
        return np.concatenate(lines, axis=1), blocks

    def state(self) -> dict[str, Any]:
        """The place, as plain numbers and strings."""
        epoch, keys_given, batches_to_skip, _ = self._place
        return {**epoch.saved, "keys_given": keys_given, "batches_to_skip": batches_to_skip}

    def load_state(self, saved: Any) -> None:
        """The inverse of `state`."""
        try:
            keys = np.frombuffer(zlib.decompress(base64.b64decode(saved["keys"])), "<i8").cumsum()
            epoch = _Epoch(check_int("started", saved["started"], 0), keys, json.loads(saved["random"]))
            keys_given = check_int("keys_given", saved["keys_given"], 0)
            batches_to_skip = check_int("batches_to_skip", saved["batches_to_skip"], 0)
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise InvalidInputError(f"the state's place in the epochs is damaged: {error!r}") from None
        self._place = _EpochPlace(epoch, keys_given, batches_to_skip, was_loaded=True)
