"""The iterator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import replay_core as rc
from replay_core.client.handover import Handover, hand_over
from replay_core.loader.loader import next_batch
from replay_jax._transfer import Transfer


class ReplayIterator:
    """Fresh batches as pytrees on the device. `info.key` is `uint32[..., 2]`, which `jit` leaves whole.

    Args:
        client: A client, or what `replay_core.connect` takes.
        batch_size: Rows, or a shape such as `(20, 256)` for 20 updates in one `scan`.
        sharding: A device, or a sharding of the batch's axes. By default arrays go to the default device.
        transform: A function from a `Batch` of NumPy arrays to another, which runs before the transfer.
        packed: Give each field whose length may vary as a `Ragged`, which is a pytree, in place of padding it.

    The other options are those of `Client.loader`.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: str | Mapping[str, float],
        batch_size: int | Sequence[int] | None = None,
        *,
        sharding: Any = None,
        transform: Callable[[rc.Batch], rc.Batch] | None = None,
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
        connected = client if isinstance(client, rc.Client) else rc.connect(client)
        self._loader = connected.loader(
            table, batch_size, beta=beta, normalize=normalize, prefetch=prefetch, max_lag=max_lag,
            num_batches=num_batches, start_step=start_step, timeout=timeout, epochs=epochs, drop_last=drop_last,
            seed=seed, lease=lease, view=view, packed=packed,
        )  # fmt: skip
        self._owned: rc.Client | rc.Loader = self._loader if connected is client else connected
        self._transfer = Transfer(sharding, self._loader.batch_shape, packed)
        self._transform = transform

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
        return hand_over(self._draw)

    def _draw(self, handover: Handover) -> rc.Batch:
        batch = next_batch(handover, self._loader)
        if self._transform is not None:
            batch = self._transform(batch)
            if not isinstance(batch, rc.Batch):
                raise rc.InvalidInputError(f"transform must return a Batch, got a {type(batch).__name__}")
            batch = jax.tree_util.tree_map(np.asarray, batch)
        return self._transfer(batch)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Queue an update, without waiting for the device to compute it. Call this outside `jit`."""
        _refuse_tracers("update_priorities", keys, priorities)
        self._loader.update_priorities(keys, priorities)

    def update(self, keys: Any, values: Any, *, mask: Any = None) -> None:
        """Write fields back, as `Loader.update` does. It waits for the device to compute them."""
        _refuse_tracers("update", keys, *jax.tree_util.tree_leaves((values, mask)))
        self._loader.update(keys, values, mask=mask)

    def ack(self, keys: Any) -> int:
        """End the leases of items that have been dealt with, at once. Returns how many of the keys were leased."""
        _refuse_tracers("ack", keys)
        return self._loader.ack(keys)

    def nack(self, keys: Any) -> int:
        """Put items back in their place, at once. Returns how many of the keys this client still held."""
        _refuse_tracers("nack", keys)
        return self._loader.nack(keys)

    def renew(self, keys: Any, *, lease: float | None = None) -> int:
        """Let leases end `lease` seconds from now, by default the iterator's own. Returns how many were still held."""
        _refuse_tracers("renew", keys)
        return self._loader.renew(keys, lease=lease)

    def state_dict(self) -> dict[str, Any]:
        """The count for `beta` and the place in the epochs, as plain numbers and strings."""
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. What was given before it counts toward `num_batches` and `epochs`."""
        self._loader.load_state_dict(state)

    def flush(self, *, timeout: float | None = None) -> None:
        """Block until every update given so far is in the table."""
        self._loader.flush(timeout=timeout)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A client that was passed in stays open."""
        self._owned.close()

    def __enter__(self) -> "ReplayIterator":
        return self

    def __exit__(self, *exception: Any) -> None:
        self._owned.__exit__(*exception)


def _refuse_tracers(call: str, *arguments: Any) -> None:
    if any(isinstance(argument, jax.core.Tracer) for argument in arguments):
        raise rc.InvalidInputError(
            f"{call} was called while JAX traced a function: return its arguments, and call it outside"
        )
