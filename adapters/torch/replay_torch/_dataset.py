"""The dataset."""

import copy
import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

import replay_core as rc
from replay_torch import _workers
from replay_torch._batch import LazyBatch
from replay_torch._passes import SampledPass, ShuffledPass, lazy_draw
from replay_torch._progress import Place, Progress
from replay_torch._source import Source

_OPEN_WORKER_PASSES = 8  # nothing tells us when a worker's pass is abandoned, so only the latest are kept
_STATE_VERSION = 1


class _Recipe(NamedTuple):
    """The arguments of a `Source`. Stored pickles name this class here."""

    client: Any
    table: Any
    batch_size: Any
    device: torch.device | None
    transform: Callable[[rc.Batch], Any] | None
    options: dict[str, Any]


class ReplayDataset(IterableDataset):
    """Fresh batches of tensors. Iterate over it, or over `DataLoader(dataset, batch_size=None)`.

    Args:
        client: A client, or what `replay_core.connect` takes.
        device: Where the tensors go.
        transform: A function of the `Batch`, on `device`, whose result takes its place. It runs at the first read.
        num_batches: The length of each pass over the dataset. By default a pass has no end.
        packed: Give each field whose length may vary as a jagged tensor, in place of padding it.

    The other options are those of `Client.loader`.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        device: torch.device | str | int | None = None,
        transform: Callable[[rc.Batch], Any] | None = None,
        beta: float | Callable[[int], float] = 0.4,
        normalize: str = "batch",
        prefetch: bool | int | None = None,
        max_lag: int = 0,
        num_batches: int | None = None,
        start_step: int = 0,
        timeout: float | None = None,
        epochs: float | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        lease: float | None = None,
        view: rc.View | Callable[[int], rc.View] | None = None,
        packed: bool = False,
    ) -> None:
        if transform is not None and not callable(transform):
            raise rc.InvalidInputError(f"transform must be a function of a batch, got {transform!r}")
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise rc.InvalidInputError(f"device {device!r} is not a torch device: {error}") from None
        options = {
            "beta": beta, "normalize": normalize, "prefetch": prefetch, "max_lag": max_lag, "start_step": start_step,
            "timeout": timeout, "epochs": epochs, "drop_last": drop_last, "seed": seed, "lease": lease, "view": view,
            "packed": packed,
        }  # fmt: skip
        source = Source(client, table, batch_size, device, transform, options)
        source.open_loader(num_batches=num_batches).close()  # lets the core check that option too
        self._num_batches = num_batches
        self._shuffles = epochs is not None
        self._progress = Progress(int(start_step) if self._shuffles else 0)
        # In an unpickled copy, until its first use: the pickled recipe, or why there is none.
        self._state: Source | bytes | str = source
        self._home = _workers.register(self, self._shuffles)
        self._sender = self._home  # in an unpickled copy, the home of the original

    @property
    def _source(self) -> Source:
        if get_worker_info() is not None:
            _workers.refuse()
        if isinstance(self._state, str):
            raise rc.InvalidInputError(f"this copy of a ReplayDataset can only serve DataLoader workers: {self._state}")
        if isinstance(self._state, bytes):
            self._state = Source(*pickle.loads(self._state), is_copy=True)
        return self._state

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._source.loader.tables

    def __iter__(self) -> Iterator[LazyBatch]:
        worker = get_worker_info()
        if worker is None:
            make_pass = ShuffledPass if self._shuffles else SampledPass
            return make_pass(self._source, self._progress, self._num_batches)
        if worker.id > 0:  # tokens are no work to share
            return iter(())
        start = self._progress.peek_start(self._num_batches)
        self._progress = Progress()  # this is the worker's copy, whose later passes are whole
        is_spawned = self._home.process == os.getpid()
        return _workers.tokens(self._sender if is_spawned else self._home, start.batches, self._num_batches)

    def _open_worker_pass(self) -> tuple[int, int, int | None]:
        source = self._source
        length = source.count_batches(self._num_batches)
        start = self._progress.peek_start(length)
        self._progress.note_start(start)
        loader = source.shuffle(start, epochs=math.inf)  # items may go while tokens are out
        source.worker_passes[start.pass_number] = loader
        if len(source.worker_passes) > _OPEN_WORKER_PASSES:
            del source.worker_passes[next(iter(source.worker_passes))]
        return start.pass_number, start.batches, length

    def _lazy_batch(self, number: int | None, index: int) -> LazyBatch:
        source = self._source
        loader = source.loader if number is None else source.worker_passes.get(number)
        if loader is None:
            raise rc.ClosedError(f"this pass over the dataset is over: {_OPEN_WORKER_PASSES} later ones have started")
        return lazy_draw(source, loader, self._progress, Place(number or 0, index + 1))

    def state_dict(self) -> dict[str, Any]:
        """The count for `beta`, and the place in the pass after the last batch that was read, as plain values."""
        if get_worker_info() is not None:  # torchdata asks each worker, but a worker holds no state
            return {}
        place = self._progress.place
        return {
            "version": _STATE_VERSION,
            "shuffles": self._shuffles,
            "pass": place.pass_number,
            "batches": place.batches,
            "loader": copy.deepcopy(place.loader_state) if self._shuffles else self._source.loader.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict`. If that pass was over, the one after it starts."""
        source = self._source
        if not isinstance(state, Mapping) or not {"version", "shuffles", "pass", "batches", "loader"} <= state.keys():
            raise rc.InvalidInputError(f"expected what ReplayDataset.state_dict() returns, got {state!r:.200}")
        if state["version"] != _STATE_VERSION:
            raise rc.InvalidInputError(f"this release reads version 1 of a state, not {state['version']!r}")
        if state["shuffles"] != self._shuffles:
            raise rc.InvalidInputError("either this dataset or the one that saved the state has epochs=, but not both")
        place = Place(int(state["pass"]), int(state["batches"]), is_resuming=True)
        if self._shuffles:
            place = place._replace(loader_state=copy.deepcopy(state["loader"]))
            source.shuffle(place).close()  # lets the core check the state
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
        if isinstance(self._state, Source):
            self._state.worker_passes.clear()
            self._state.owned.__exit__(*exception)

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs nothing of the recipe, so an embedded client or a lambda must not stop it from starting."""
        state = self._state
        try:
            if isinstance(state, Source):
                options = {**state.options, "start_step": state.loader.step}
                state = pickle.dumps(
                    _Recipe(state.given_client, state.table, state.batch_size, state.device, state.transform, options)
                )
            elif isinstance(state, bytes):  # they hold a token if they came from another process, and a file must not
                state = pickle.dumps(pickle.loads(state))
        except Exception as error:
            state = str(error)
        return {**self.__dict__, "_state": state, "_sender": self._home}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._progress = Progress()  # release 0.1.0 pickled none
        self.__dict__.update(state)
        self._home = _workers.register(self, self._shuffles)
