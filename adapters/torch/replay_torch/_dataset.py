"""The dataset."""

import contextlib
import functools
import itertools
import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

import replay_core as rc
from replay_torch import _tensors, _workers
from replay_torch._batch import LazyBatch

_OPEN_WORKER_PASSES = 8  # nothing tells us when a worker's pass is abandoned, so only the latest are kept


class _Recipe(NamedTuple):
    client: Any
    table: Any
    batch_size: Any
    device: torch.device | None
    transform: Callable[[rc.Batch], Any] | None
    options: dict[str, Any]


class _Source:
    """The loaders of a dataset. Only the process that reads the batches has one."""

    def __init__(self, recipe: _Recipe, num_batches: int | None) -> None:
        self.recipe, self.stack = recipe, contextlib.ExitStack()
        client = recipe.client
        self.client = client if isinstance(client, rc.Client) else self.stack.enter_context(rc.connect(client))
        self._open(num_batches=num_batches).close()  # lets the core check every option
        # It takes the updates, and draws all sampled batches, so that `beta`'s count runs on from pass to pass.
        self.loader = self.stack.enter_context(self._open())
        self.numbers = itertools.count()
        self.worker_passes: dict[int, rc.Loader] = {}

    def _open(self, **changes: Any) -> rc.Loader:
        return self.client.loader(self.recipe.table, self.recipe.batch_size, **{**self.recipe.options, **changes})

    def shuffle(self, number: int, **changes: Any) -> rc.Loader:
        seed = self.recipe.options.get("seed")
        return self._open(seed=None if seed is None else int(seed) + number, **changes)

    def count_epoch_batches(self) -> int | None:
        options, table, shape = self.recipe.options, self.loader.tables[0], self.loader.batch_shape
        items, rows = len(self.client.keys(table, timeout=options.get("timeout"))), math.prod(shape)
        whole = options.get("drop_last") or len(shape) > 1
        if items < (needed := rows if whole else 1):
            raise rc.InvalidInputError(f"table {table!r} holds {items} items, but an epoch needs {needed}")
        each = items // rows if whole else -(-items // rows)
        return None if options["epochs"] == math.inf else int(options["epochs"]) * each

    def read(self, loader: rc.Loader) -> rc.Batch:
        if loader is not self.loader:
            self.loader.flush()
        return next(loader)

    def draw(self, loader: rc.Loader) -> Any:
        return self.convert(self.read(loader))

    def convert(self, batch: rc.Batch) -> Any:
        info, data = batch
        batch = rc.Batch(info._make(map(torch.from_numpy, info)), _tensors.map_leaves(_tensors.from_numpy, data))
        device, transform = self.recipe.device, self.recipe.transform
        if device is not None and device.type != "cpu":
            batch = _tensors.map_leaves(functools.partial(_tensors.move, device), batch)
        return batch if transform is None else transform(batch)


class ReplayDataset(IterableDataset):
    """Fresh batches of tensors. Iterate over it, or over `DataLoader(dataset, batch_size=None)`.

    Args:
        client: A client, or what `replay_core.connect` takes.
        device: Where the tensors go.
        transform: A function of the `Batch`, on `device`, whose result takes its place. It runs at the first read.
        num_batches: The length of each pass over the dataset. By default a pass has no end.
        **options: The other options of `Client.loader`.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        device: torch.device | str | int | None = None,
        transform: Callable[[rc.Batch], Any] | None = None,
        num_batches: int | None = None,
        **options: Any,
    ) -> None:
        if transform is not None and not callable(transform):
            raise rc.InvalidInputError(f"transform must be a function of a batch, got {transform!r}")
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise rc.InvalidInputError(f"device {device!r} is not a torch device: {error}") from None
        self._num_batches, self._shuffles = num_batches, options.get("epochs") is not None
        # In an unpickled copy, until its first use: the pickled recipe, or why there is none.
        self._state: _Source | bytes | str = _Source(
            _Recipe(client, table, batch_size, device, transform, options), num_batches
        )
        self._home = self._sender = _workers.register(self, self._shuffles)

    @property
    def _source(self) -> _Source:
        if get_worker_info() is not None:
            _workers.refuse()
        if isinstance(self._state, str):
            raise rc.InvalidInputError(f"this copy of a ReplayDataset can only serve DataLoader workers: {self._state}")
        if isinstance(self._state, bytes):
            self._state = _Source(pickle.loads(self._state), self._num_batches)
        return self._state

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._source.loader.tables

    def __iter__(self) -> Iterator[LazyBatch]:
        worker = get_worker_info()
        if worker is None:
            return self._epochs(self._source) if self._shuffles else self._samples(self._source)
        home = self._sender if self._home.process == os.getpid() else self._home  # spawned, or else forked
        return _workers.tokens(home, self._num_batches) if worker.id == 0 else iter(())  # tokens are no work to share

    def _samples(self, source: _Source) -> Iterator[LazyBatch]:
        draw = functools.partial(source.draw, source.loader)
        for _ in itertools.count() if self._num_batches is None else range(self._num_batches):
            yield LazyBatch(draw)
        source.loader.flush()

    def _epochs(self, source: _Source) -> Iterator[LazyBatch]:
        """These are read at once, since only reading tells whether there is another batch."""
        with source.shuffle(next(source.numbers), num_batches=self._num_batches) as loader:
            while True:
                try:
                    batch = source.read(loader)
                except StopIteration:
                    return
                yield LazyBatch(functools.partial(source.convert, batch))

    def _open_worker_pass(self) -> tuple[int, int | None]:
        source = self._source
        counts = [int(count) for count in (source.count_epoch_batches(), self._num_batches) if count is not None]
        number = next(source.numbers)
        source.worker_passes[number] = source.shuffle(number, epochs=math.inf)  # items may go while tokens are out
        if len(source.worker_passes) > _OPEN_WORKER_PASSES:
            del source.worker_passes[min(source.worker_passes)]
        return number, min(counts, default=None)

    def _lazy_batch(self, number: int | None) -> LazyBatch:
        source = self._source
        loader = source.loader if number is None else source.worker_passes.get(number)
        if loader is None:
            raise rc.ClosedError(f"this pass over the dataset is over: {_OPEN_WORKER_PASSES} later ones have started")
        return LazyBatch(functools.partial(source.draw, loader))

    def __len__(self) -> int:
        if self._num_batches is None or self._shuffles:
            raise TypeError("a ReplayDataset has a length only with num_batches= and without epochs=")
        return self._num_batches

    def __bool__(self) -> bool:
        return True

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Take a snapshot of an update, and return without waiting. The next batch to be read reflects it."""
        self._source.loader.update_priorities(keys, priorities)

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table."""
        self._source.loader.flush(timeout=timeout)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A client that was passed in stays open."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "ReplayDataset":
        return self

    def __exit__(self, *exception: Any) -> None:
        if isinstance(self._state, _Source):
            self._state.worker_passes.clear()
            self._state.stack.__exit__(*exception)

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs nothing of the recipe, so an embedded client or a lambda must not stop it from starting."""
        state = self._state
        if isinstance(state, _Source):
            options = {**state.recipe.options, "start_step": state.loader.step}
            try:
                state = pickle.dumps(state.recipe._replace(options=options))
            except Exception as error:
                state = str(error)
        return {**self.__dict__, "_state": state, "_sender": self._home}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._home = _workers.register(self, self._shuffles)
