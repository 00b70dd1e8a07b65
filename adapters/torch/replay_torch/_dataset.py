"""`ReplayDataset`: its public methods, its saved state, and the calls that its workers make."""

import copy
import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

import replay_core as rc
from replay_torch import _workers
from replay_torch._batch import LazyBatch
from replay_torch._passes import PassIterator, ShuffledPass
from replay_torch._progress import DatasetPlace, DatasetProgress
from replay_torch._source import BatchSource, DatasetArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPEN_WORKER_PASSES = 8  # nothing tells us when a worker's pass is abandoned, so only the latest are kept
_STATE_VERSION = 1
_Recipe = DatasetArguments  # as released pickles name it


class ReplayDataset(IterableDataset):
    """Fresh batches of tensors. Iterate over it, or over `DataLoader(dataset, batch_size=None)`.

    It yields `LazyBatch`es, so waits and errors come when a batch is first read. Its methods wait and raise as those of
    a `replay_core.Loader` do.

    Args:
        client: A client, or what `replay_core.connect` takes.
        table: A name or a mix, as for `Client.loader`.
        batch_size: Rows, or a shape such as `(20, 256)`.
        device: Where the tensors go.
        transform: A function of the `Batch`, on `device`, whose result takes its place. It runs at the first read.
        options: Those of `Client.loader`. `num_batches` is the length of each pass, and with `packed` a field whose
            length may vary is a jagged tensor.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: rc.Tables,
        batch_size: int | Sequence[int] | None = None,
        *,
        device: torch.device | str | int | None = None,
        transform: Callable[[rc.Batch], Any] | None = None,
        **options: "Unpack[rc.LoaderOptions]",
    ) -> None:
        if transform is not None and not callable(transform):
            raise rc.InvalidInputError(f"transform must be a function of a batch, got {transform!r}")
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise rc.InvalidInputError(f"device {device!r} is not a torch device: {error}") from None
        num_batches = options.pop("num_batches", None)
        self._progress = DatasetProgress()
        source = BatchSource(DatasetArguments(client, table, batch_size, device, transform, options), self._progress)
        source.open_loader(num_batches=num_batches).close()  # lets the core check that option too
        self._num_batches = None if num_batches is None else int(num_batches)
        self._shuffles = options.get("epochs") is not None
        if self._shuffles and source.loader.step:
            self._progress.place = DatasetPlace(batches=source.loader.step, is_resuming=True)
        self._shuffled_passes: dict[int, ShuffledPass] = {}  # those that workers count, by number
        self._own_pass: _workers.WorkerPass | None = None  # in a worker
        # In an unpickled copy, until its first use: the pickled arguments, or why there are none.
        self._state: BatchSource | bytes | str = source
        self._own_address = _workers.register(self)
        self._original_address = self._own_address  # in an unpickled copy, that of the original

    @property
    def _source(self) -> BatchSource:
        if get_worker_info() is not None:
            _workers.refuse()
        if isinstance(self._state, str):
            raise rc.InvalidInputError(f"this copy of a ReplayDataset can only serve DataLoader workers: {self._state}")
        if isinstance(self._state, bytes):
            self._state = BatchSource(pickle.loads(self._state), self._progress, is_copy=True)
        return self._state

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._source.loader.tables

    @property
    def _reader_address(self) -> _workers.DatasetAddress:
        """In a worker: the address of the dataset that this is a copy of."""
        is_spawned = self._own_address.process == os.getpid()
        return self._original_address if is_spawned else self._own_address

    @torch.compiler.disable
    def __iter__(self) -> Iterator[LazyBatch]:
        worker = get_worker_info()
        if worker is None:
            return PassIterator(self._source, self._num_batches, self._shuffles)
        if worker.id > 0:  # placeholders are no work to share
            return iter(())
        self._own_pass = _workers.WorkerPass(self._reader_address)
        return self._own_pass

    def _open_worker_pass(self) -> tuple[int, int, int | None, int]:
        """Start a worker's pass. Returns its number, its first batch, its length, and `beta`'s count at its start."""
        source = self._source
        length = source.count_batches(self._num_batches)
        start = self._progress.peek_start(length)
        if self._shuffles:
            # It has no end, since items may go while placeholders are out.
            self._shuffled_passes[start.pass_number] = ShuffledPass(source, start, epochs=math.inf)
            if len(self._shuffled_passes) > _OPEN_WORKER_PASSES:
                del self._shuffled_passes[next(iter(self._shuffled_passes))]
        return start.pass_number, start.batches, length, source.loader.step - start.batches

    def _shuffled_pass(self, number: int) -> ShuffledPass:
        if number not in self._shuffled_passes:
            raise rc.ClosedError(
                f"this pass is over: the dataset is closed, or {_OPEN_WORKER_PASSES} more have started"
            )
        return self._shuffled_passes[number]

    def _lazy_batch(self, number: int, batches: int, is_last: bool) -> LazyBatch:
        """What a worker's placeholder becomes as it arrives."""
        if is_last and self._progress.place.is_resuming:  # torchdata may skip the rest of a resumed pass, unread
            self._progress.place = self._progress.place._replace(is_resuming=False)
        place = DatasetPlace(number, batches)
        return self._shuffled_pass(number).lazy_batch(place) if self._shuffles else self._source.sampled_batch(place)

    def _worker_state(self, number: int, batches: int, step: int) -> dict[str, Any]:
        """The state as it will be once a worker's placeholders so far have been read."""
        if self._shuffles:
            return self._state_at(DatasetPlace(number, batches, self._shuffled_pass(number).loader_state))
        with self._source.open_loader(start_step=step) as loader:  # what was read ahead will be used up by then
            return self._state_at(DatasetPlace(number, batches, loader.state_dict()))

    def _state_at(self, place: DatasetPlace) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "shuffles": self._shuffles,
            "pass": place.pass_number,
            "batches": place.batches,
            "loader": copy.deepcopy(place.loader_state),
        }

    def state_dict(self) -> dict[str, Any]:
        """The count for `beta`, and the place in the pass after the last batch that was read, as plain values."""
        if get_worker_info() is not None:  # torchdata asks each worker
            return {} if self._own_pass is None else self._own_pass.dataset_state()
        if self._shuffles:
            return self._state_at(self._progress.place)
        return self._state_at(self._progress.place._replace(loader_state=self._source.loader.state_dict()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict`. If that pass was over, the one after it starts."""
        if (worker := get_worker_info()) is not None:
            if worker.id == 0:
                self._reader_address.call("load_state_dict", state)
            return
        source = self._source
        if not isinstance(state, Mapping) or not {"version", "shuffles", "pass", "batches", "loader"} <= state.keys():
            raise rc.InvalidInputError(f"expected what ReplayDataset.state_dict() returns, got {state!r:.200}")
        if state["version"] != _STATE_VERSION:
            raise rc.InvalidInputError(f"this release reads version 1 of a state, not {state['version']!r}")
        if state["shuffles"] != self._shuffles:
            raise rc.InvalidInputError("either this dataset or the one that saved the state has epochs=, but not both")
        place = DatasetPlace(int(state["pass"]), int(state["batches"]), is_resuming=True)
        if self._shuffles:
            place = place._replace(loader_state=copy.deepcopy(state["loader"]))
            source.shuffled_loader(place).close()  # lets the core check the state
        else:
            source.loader.load_state_dict(state["loader"])
        self._progress.place = place

    def __len__(self) -> int:
        if self._num_batches is None or self._shuffles:
            raise TypeError("a ReplayDataset has a length only with num_batches= and without epochs=")
        return self._num_batches

    def __bool__(self) -> bool:
        return True

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Take a snapshot of an update, and return without waiting. The next batch to be read reflects it."""
        self._source.loader.update_priorities(keys, priorities)

    def update(self, keys: Any, values: Any, *, mask: Any = None) -> None:
        """Write fields back, as `Loader.update` does. It waits for the device to compute them."""
        self._source.update(keys, values, mask)

    def ack(self, keys: Any) -> int:
        """End the leases of items that have been dealt with, at once. Returns how many of the keys were leased."""
        return self._source.loader.ack(keys)

    def nack(self, keys: Any) -> int:
        """Put items back in their place, at once. Returns how many of the keys this client still held."""
        return self._source.loader.nack(keys)

    def renew(self, keys: Any, *, lease: float | None = None) -> int:
        """Let leases end `lease` seconds from now, by default the dataset's own. Returns how many were still held."""
        return self._source.loader.renew(keys, lease=lease)

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table."""
        self._source.loader.flush(timeout=timeout)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A client that was passed in stays open."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "ReplayDataset":
        return self

    def __exit__(self, *exception: Any) -> None:
        if isinstance(self._state, BatchSource):
            self._shuffled_passes.clear()
            self._state.owned.__exit__(*exception)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, with the arguments as a pickle of their own, or the reason why they have none.

        A worker needs no argument, so an embedded client or a lambda must not stop it from starting.
        """
        state = self._state
        try:
            if isinstance(state, BatchSource):
                options = {**state.arguments.options, "start_step": state.loader.step}
                state = pickle.dumps(state.arguments._replace(options=options))
            elif isinstance(state, bytes):  # they hold a token if they came from another process, and a file must not
                state = pickle.dumps(pickle.loads(state))
        except Exception as error:
            state = str(error)
        return {**self.__dict__, "_state": state, "_original_address": self._own_address, "_shuffled_passes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_progress=DatasetProgress(), _shuffled_passes={}, _own_pass=None)  # old pickles lack them
        self.__dict__.update(state)
        self._own_address = _workers.register(self)
