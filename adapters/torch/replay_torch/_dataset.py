"""The dataset."""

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
from replay_torch._passes import Pass, Shuffle
from replay_torch._progress import Place, Progress
from replay_torch._source import Recipe, Source

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPEN_WORKER_PASSES = 8  # nothing tells us when a worker's pass is abandoned, so only the latest are kept
_STATE_VERSION = 1
_Recipe = Recipe  # as stored pickles name it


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
        self._progress = Progress()
        source = Source(Recipe(client, table, batch_size, device, transform, options), self._progress)
        source.open_loader(num_batches=num_batches).close()  # lets the core check that option too
        self._num_batches = None if num_batches is None else int(num_batches)
        self._shuffles = options.get("epochs") is not None
        if self._shuffles and source.loader.step:
            self._progress.place = Place(batches=source.loader.step, is_resuming=True)
        self._worker_passes: dict[int, Shuffle] = {}
        self._tokens: _workers.Tokens | None = None  # in a worker: its pass
        # In an unpickled copy, until its first use: the pickled recipe, or why there is none.
        self._state: Source | bytes | str = source
        self._home = _workers.register(self)
        self._sender = self._home  # in an unpickled copy, the home of the original

    @property
    def _source(self) -> Source:
        if get_worker_info() is not None:
            _workers.refuse()
        if isinstance(self._state, str):
            raise rc.InvalidInputError(f"this copy of a ReplayDataset can only serve DataLoader workers: {self._state}")
        if isinstance(self._state, bytes):
            self._state = Source(pickle.loads(self._state), self._progress, is_copy=True)
        return self._state

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._source.loader.tables

    @property
    def _reader(self) -> _workers.Home:
        """In a worker: the original of this copy."""
        is_spawned = self._home.process == os.getpid()
        return self._sender if is_spawned else self._home

    @torch.compiler.disable
    def __iter__(self) -> Iterator[LazyBatch]:
        worker = get_worker_info()
        if worker is None:
            return Pass(self._source, self._num_batches, self._shuffles)
        if worker.id > 0:  # tokens are no work to share
            return iter(())
        self._tokens = _workers.Tokens(self._reader)
        return self._tokens

    def _open_worker_pass(self) -> tuple[int, int, int | None, int]:
        """Returns the pass's number, its first batch, its length, and what `beta`'s count was at its start."""
        source = self._source
        length = source.count_batches(self._num_batches)
        start = self._progress.peek_start(length)
        if self._shuffles:
            # It has no end, since items may go while tokens are out.
            self._worker_passes[start.pass_number] = Shuffle(source, start, epochs=math.inf)
            if len(self._worker_passes) > _OPEN_WORKER_PASSES:
                del self._worker_passes[next(iter(self._worker_passes))]
        return start.pass_number, start.batches, length, source.loader.step - start.batches

    def _worker_pass(self, number: int) -> Shuffle:
        if number not in self._worker_passes:
            raise rc.ClosedError(
                f"this pass is over: the dataset is closed, or {_OPEN_WORKER_PASSES} more have started"
            )
        return self._worker_passes[number]

    def _lazy_batch(self, number: int, batches: int, is_last: bool) -> LazyBatch:
        """What a worker's token becomes as it arrives."""
        if is_last and self._progress.place.is_resuming:  # torchdata may skip the rest of a resumed pass, unread
            self._progress.place = self._progress.place._replace(is_resuming=False)
        place = Place(number, batches)
        return self._worker_pass(number).lazy_batch(place) if self._shuffles else self._source.sampled_batch(place)

    def _worker_state(self, number: int, batches: int, step: int) -> dict[str, Any]:
        if self._shuffles:
            return self._state_at(Place(number, batches, self._worker_pass(number).loader_state))
        with self._source.open_loader(start_step=step) as loader:  # what was read ahead will be used up by then
            return self._state_at(Place(number, batches, loader.state_dict()))

    def _state_at(self, place: Place) -> dict[str, Any]:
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
            return {} if self._tokens is None else self._tokens.dataset_state()
        if self._shuffles:
            return self._state_at(self._progress.place)
        return self._state_at(self._progress.place._replace(loader_state=self._source.loader.state_dict()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state_dict`. If that pass was over, the one after it starts."""
        if (worker := get_worker_info()) is not None:
            if worker.id == 0:
                self._reader.call("load_state_dict", state)
            return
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
        if isinstance(self._state, Source):
            self._worker_passes.clear()
            self._state.owned.__exit__(*exception)

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs nothing of the recipe, so an embedded client or a lambda must not stop it from starting."""
        state = self._state
        try:
            if isinstance(state, Source):
                options = {**state.recipe.options, "start_step": state.loader.step}
                state = pickle.dumps(state.recipe._replace(options=options))
            elif isinstance(state, bytes):  # they hold a token if they came from another process, and a file must not
                state = pickle.dumps(pickle.loads(state))
        except Exception as error:
            state = str(error)
        return {**self.__dict__, "_state": state, "_sender": self._home, "_worker_passes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_progress=Progress(), _worker_passes={}, _tokens=None)  # which older pickles lack
        self.__dict__.update(state)
        self._home = _workers.register(self)
