"""Where a dataset's batches come from."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import replay_core as rc
from replay_torch import _devices, _tensors
from replay_torch._batch import Finish, LazyBatch
from replay_torch._progress import DatasetPlace, DatasetProgress


class DatasetArguments(NamedTuple):
    """What a dataset was given, and is pickled as."""

    client: Any
    table: Any
    batch_size: Any
    device: torch.device | None
    transform: Callable[[rc.Batch], Any] | None
    options: Any  # `LoaderOptions` without `num_batches`, which goes by the pass


class BatchSource:
    """Draws a dataset's batches, and makes tensors of them. Only the process that reads the batches has one."""

    def __init__(self, arguments: DatasetArguments, progress: DatasetProgress, *, is_copy: bool = False) -> None:
        """`is_copy`: the arguments were unpickled, so nobody else holds their client."""
        self.arguments = arguments
        self.progress = progress
        self._client = arguments.client if isinstance(arguments.client, rc.Client) else rc.connect(arguments.client)
        # It takes the updates, and draws all sampled batches, so that `beta`'s count runs on from pass to pass.
        self.loader = self.open_loader()
        owns_client = is_copy or self._client is not arguments.client
        self.owned: rc.Client | rc.Loader = self._client if owns_client else self.loader  # what closes with it
        self._last_read = self.loader

    def open_loader(self, **changes: Any) -> rc.Loader:
        options = {**self.arguments.options, **changes}
        return self._client.loader(self.arguments.table, self.arguments.batch_size, **options)

    def shuffled_loader(self, start: DatasetPlace, **changes: Any) -> rc.Loader:
        """The loader of a pass with `epochs`, which goes on from `start`."""
        seed = self.arguments.options.get("seed")
        if seed is not None:
            seed = int(seed) + start.pass_number
        loader = self.open_loader(seed=seed, start_step=start.batches, **changes)
        if start.loader_state is not None:
            loader.load_state_dict(start.loader_state)
        return loader

    def count_batches(self, num_batches: int | None) -> int | None:
        """The batches that a pass would give now; None if it has no end."""
        count = min(self.loader.count_batches(), math.inf if num_batches is None else num_batches)
        return None if count == math.inf else int(count)

    def sampled_batch(self, place: DatasetPlace) -> LazyBatch:
        """The batch that leads to `place`. It is sampled when it is read."""
        return LazyBatch(draw=functools.partial(self._sample, place))

    def _sample(self, place: DatasetPlace, finish: Finish) -> Any:
        return self.draw(self.loader, lambda batch: self.hand_over(batch, place, finish))

    def draw(self, loader: rc.Loader, convert: Callable[[rc.Batch], Any]) -> Any:
        """Draw from any of the dataset's loaders, after the updates so far."""
        if loader is not self.loader:
            self.loader.flush()
        self._last_read = loader
        return loader.draw(convert)

    def hand_over(self, batch: rc.Batch, place: DatasetPlace, finish: Finish) -> Any:
        """`finish` of the batch as tensors on the device, or of what the transform makes. It moves on to `place`."""
        info = tuple.__new__(type(batch.info), map(torch.from_numpy, batch.info))
        batch = rc.Batch(info, _tensors.from_numpy(batch.data))
        device = self.arguments.device
        if device is not None and device.type != "cpu":
            batch = _devices.move(batch, device)
        before = self.progress.place
        try:
            self.progress.place = place
            return finish(batch if self.arguments.transform is None else self.arguments.transform(batch))
        except BaseException:
            self.progress.place = before
            raise

    def update(self, keys: Any, values: Any, mask: Any) -> None:
        """Write fields back through the loader of the last batch, which alone knows its view and its padding."""
        loader = self._last_read
        loader.update(keys, values, mask=mask)
        if loader is not self.loader:  # a pass's loader may never draw again
            loader.flush()
