"""The iterator."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import replay_core as rc
from replay_jax._transfer import Transfer


class ReplayIterator:
    """Fresh batches as pytrees on the device. `info.key` is `uint32[..., 2]`, which `jit` leaves whole.

    Args:
        client: A client, or what `replay_core.connect` takes.
        batch_size: Rows, or a shape such as `(20, 256)` for 20 updates in one `scan`.
        sharding: A device, or a sharding of the batch's axes. By default arrays go to the default device.
        transform: A function from a `Batch` of NumPy arrays to another, which runs before the transfer.
        **options: The other options of `Client.loader`.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        sharding: Any = None,
        transform: Callable[[rc.Batch], rc.Batch] | None = None,
        **options: Any,
    ) -> None:
        if transform is not None and not callable(transform):
            raise rc.InvalidInputError(f"transform must be a function of a batch, got {transform!r}")
        with contextlib.ExitStack() as stack:
            if not isinstance(client, rc.Client):
                client = stack.enter_context(rc.connect(client))
            self._loader = stack.enter_context(client.loader(table, batch_size, **options))
            self._transfer, self._transform = Transfer(sharding, self._loader.batch_shape), transform
            self._stack = stack.pop_all()

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._loader.tables

    @property
    def step(self) -> int:
        """The batch count that `beta` gets next. Save it, and resume with `start_step=`."""
        return self._loader.step

    def __iter__(self) -> "ReplayIterator":
        return self

    def __next__(self) -> rc.Batch:
        """Blocks until the limiter admits the batch, and the updates that it must reflect have been computed."""
        batch = next(self._loader)
        if self._transform is not None:
            batch = self._transform(batch)
            if not isinstance(batch, rc.Batch):
                raise rc.InvalidInputError(f"transform must return a Batch, got a {type(batch).__name__}")
            batch = jax.tree_util.tree_map(np.asarray, batch)
        return self._transfer(batch)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Queue an update, without waiting for the device to compute it. Call this outside `jit`."""
        if isinstance(keys, jax.core.Tracer) or isinstance(priorities, jax.core.Tracer):
            raise rc.InvalidInputError(
                "update_priorities was called while JAX traced a function: return the priorities, and call it outside"
            )
        self._loader.update_priorities(keys, priorities)

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table."""
        self._loader.flush(timeout=timeout)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A client that was passed in stays open."""
        self._stack.close()

    def __enter__(self) -> "ReplayIterator":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)
