"""Where a dataset's batches come from."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import replay_core as rc
from replay_torch import _devices, _tensors
from replay_torch._batch import Finish, LazyBatch
from replay_torch._progress import Place, Progress


class Recipe(NamedTuple):
    """What a dataset was given, and is pickled as. Stored pickles name this class here."""

    client: Any
    table: Any
    batch_size: Any
    device: torch.device | None
    transform: Callable[[rc.Batch], Any] | None
    options: Any  # `LoaderOptions` without `num_batches`, which goes by the pass


class Source:
    """The loaders of a dataset. Only the process that reads the batches has one."""

    def __init__(self, recipe: Recipe, progress: Progress, *, is_copy: bool = False) -> None:
        """An unpickled copy has a client that nobody else holds, and so closes it."""
        self.recipe = recipe
        self.progress = progress
        self._client = recipe.client if isinstance(recipe.client, rc.Client) else rc.connect(recipe.client)
        # It takes the updates, and draws all sampled batches, so that `beta`'s count runs on from pass to pass.
        self.loader = self.open_loader()
        owns_client = is_copy or self._client is not recipe.client
        self.owned: rc.Client | rc.Loader = self._client if owns_client else self.loader
        self._last_read = self.loader

    def open_loader(self, **changes: Any) -> rc.Loader:
        return self._client.loader(self.recipe.table, self.recipe.batch_size, **{**self.recipe.options, **changes})

    def shuffled_loader(self, start: Place, **changes: Any) -> rc.Loader:
        """The loader of a pass with `epochs`, which goes on from `start`."""
        seed = self.recipe.options.get("seed")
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

    def sampled_batch(self, place: Place) -> LazyBatch:
        """The batch that leads to `place`. It is sampled when it is read."""
        return LazyBatch(draw=functools.partial(self._sample, place))

    def _sample(self, place: Place, finish: Finish) -> Any:
        return self.draw(self.loader, lambda batch: self.hand_over(batch, place, finish))

    def draw(self, loader: rc.Loader, convert: Callable[[rc.Batch], Any]) -> Any:
        if loader is not self.loader:
            self.loader.flush()
        self._last_read = loader
        return loader.draw(convert)

    def hand_over(self, batch: rc.Batch, place: Place, finish: Finish) -> Any:
        """`finish` of the batch as tensors on the device, or of what the transform makes. It moves on to `place`."""
        info = tuple.__new__(type(batch.info), map(torch.from_numpy, batch.info))
        batch = rc.Batch(info, _tensors.from_numpy(batch.data))
        device = self.recipe.device
        if device is not None and device.type != "cpu":
            batch = _devices.move(batch, device)
        before = self.progress.place
        try:
            self.progress.place = place
            return finish(batch if self.recipe.transform is None else self.recipe.transform(batch))
        except BaseException:
            self.progress.place = before
            raise

    def update(self, keys: Any, values: Any, mask: Any) -> None:
        """Only the loader that gave a batch knows its view and its padding. A pass's loader may never draw again."""
        loader = self._last_read
        loader.update(keys, values, mask=mask)
        if loader is not self.loader:
            loader.flush()
