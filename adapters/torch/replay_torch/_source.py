"""Where a dataset's batches come from."""

import math
from collections.abc import Callable
from typing import Any

import torch

import replay_core as rc
from replay_core.client.handover import Handover
from replay_core.loader.loader import next_batch
from replay_torch import _devices, _tensors
from replay_torch._progress import Place


class Source:
    """The loaders of a dataset. Only the process that reads the batches has one."""

    def __init__(
        self,
        client: Any,
        table: Any,
        batch_size: Any,
        device: torch.device | None,
        transform: Callable[[rc.Batch], Any] | None,
        options: dict[str, Any],
        *,
        is_copy: bool = False,
    ) -> None:
        """An unpickled copy has a client that nobody else holds, and so closes it."""
        self.given_client = client
        self.table = table
        self.batch_size = batch_size
        self.device = device
        self.transform = transform
        self.options = options
        self._client = client if isinstance(client, rc.Client) else rc.connect(client)
        # It takes the updates, and draws all sampled batches, so that `beta`'s count runs on from pass to pass.
        self.loader = self.open_loader()
        owns_client = is_copy or self._client is not client
        self.owned: rc.Client | rc.Loader = self._client if owns_client else self.loader
        self._last_read = self.loader
        self.worker_passes: dict[int, rc.Loader] = {}

    def open_loader(self, **changes: Any) -> rc.Loader:
        return self._client.loader(self.table, self.batch_size, **{**self.options, **changes})

    def shuffle(self, start: Place, **changes: Any) -> rc.Loader:
        seed = self.options.get("seed")
        if seed is not None:
            seed = int(seed) + start.pass_number
        loader = self.open_loader(seed=seed, start_step=start.batches, **changes)
        if start.loader_state is not None:
            loader.load_state_dict(start.loader_state)
        return loader

    def count_batches(self, num_batches: int | None) -> int | None:
        """The batches that a shuffled pass would give now; None if it has no end."""
        table = self.loader.tables[0]
        items = len(self._client.keys(table, timeout=self.options.get("timeout")))
        rows = math.prod(self.loader.batch_shape)
        only_whole = self.options.get("drop_last") or len(self.loader.batch_shape) > 1
        needed = rows if only_whole else 1
        if items < needed:
            raise rc.InvalidInputError(f"table {table!r} holds {items} items, but an epoch needs {needed}")
        if self.options["epochs"] == math.inf:
            return None if num_batches is None else int(num_batches)
        per_epoch = items // rows if only_whole else math.ceil(items / rows)
        count = int(self.options["epochs"]) * per_epoch
        return count if num_batches is None else min(count, int(num_batches))

    def read(self, loader: rc.Loader, handover: Handover) -> rc.Batch:
        if loader is not self.loader:
            self.loader.flush()
        self._last_read = loader
        return next_batch(handover, loader)

    def update(self, keys: Any, values: Any, mask: Any) -> None:
        """Only the loader that gave a batch knows its view and its padding. A pass's loader may never draw again."""
        loader = self._last_read
        loader.update(keys, values, mask=mask)
        if loader is not self.loader:
            loader.flush()

    def convert(self, batch: rc.Batch) -> Any:
        info = type(batch.info)(*map(torch.from_numpy, batch.info))
        batch = rc.Batch(info, _tensors.map_leaves(_tensors.from_numpy, batch.data, keeps_groups=True))
        if self.device is not None and self.device.type != "cpu":
            batch = _devices.move(batch, self.device)
        if self.transform is None:
            return batch
        return self.transform(batch)
