"""A batch's way from NumPy to the device, with no integer cut short."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import replay_core as rc

_SMALL_BYTES = 2**17  # up to here a copy costs less than a call of `device_put`, which on the CPU makes none


jax.tree_util.register_pytree_with_keys(
    rc.Ragged,
    lambda ragged: ([(jax.tree_util.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "offsets")], None),
    lambda _, children: rc.Ragged(*children),
)


def _is_ragged(value: Any) -> bool:
    return isinstance(value, rc.Ragged)


def split_keys(keys: np.ndarray) -> np.ndarray:
    """int64 keys as `uint32[..., 2]`: the high word, then the low."""
    return keys.astype(">u8").view(">u4").astype(np.uint32).reshape(*keys.shape, 2)


def _replay_batch(arrays: list[Any]) -> list[Any]:
    return arrays


_PASS_THROUGH = jax.jit(_replay_batch, donate_argnums=0)


def _on_one_device(device: Any) -> Any:
    if hasattr(jax.sharding, "make_single_device_sharding"):  # JAX 0.12 deprecates the class
        return jax.sharding.make_single_device_sharding(device)
    return jax.sharding.SingleDeviceSharding(device)


class Transfer:
    """`device_put` runs Python for each array, so the small ones go together, as the arguments of a compiled identity.

    That compiles for each set of shapes. An array whose shape differs from the first batch's is therefore left to
    `device_put`, and episodes of many lengths compile nothing.
    """

    def __init__(self, sharding: Any, batch_shape: Sequence[int], packed: bool) -> None:
        self._is_leaf = _is_ragged if packed else None
        if isinstance(sharding, jax.Device):
            sharding = _on_one_device(sharding)
        self._sharding = sharding
        self._batch_shape = tuple(batch_shape)
        self._small: dict[int, tuple[int, ...]] | None = None  # by leaf: the shape that the first batch had
        self._pass_through = _PASS_THROUGH
        if sharding is not None:
            if not isinstance(sharding, jax.sharding.Sharding):
                raise rc.InvalidInputError(f"sharding must be a jax.sharding.Sharding or a device, got {sharding!r}")
            if not sharding.is_fully_addressable:
                raise rc.InvalidInputError(
                    "sharding spans other processes' devices: give each process an iterator over its own devices"
                )
            self._check_rows(self._batch_shape, "")
            self._pass_through = jax.jit(_replay_batch, donate_argnums=0, in_shardings=sharding, out_shardings=sharding)

    def _check_rows(self, shape: tuple[int, ...], advice: str) -> None:
        try:
            self._sharding.shard_shape(shape)
        except Exception as error:  # JAX's class for this differs between its releases
            raise rc.InvalidInputError(
                f"a batch of shape {shape} cannot be laid out as {self._sharding}{advice}: {error}"
            ) from None

    def __call__(self, batch: rc.Batch) -> rc.Batch:
        info = batch.info
        if self._sharding is not None and info.key.shape != self._batch_shape:
            self._check_rows(info.key.shape, "; drop_last=True leaves out an epoch's short last batch")
        batch = rc.Batch(type(info)(split_keys(info.key), *info[1:]), batch.data)
        leaves, tree = jax.tree_util.tree_flatten(batch, self._is_leaf)
        if self._small is None:
            self._small = {at: leaf.shape for at, leaf in enumerate(leaves) if leaf.nbytes <= _SMALL_BYTES}
        can_compile = self._sharding is None or not _is_mesh_set()  # that mesh may have other devices than ours
        together: list[int] = []
        alone: list[int] = []
        for at, leaf in enumerate(leaves):
            dtype = leaf.dtype
            if dtype.kind == "O":  # text, which no device can hold
                continue
            if type(leaf) is rc.Ragged:
                leaves[at] = self._put_ragged(leaf, batch, at)
                continue
            if dtype.itemsize == 8 and dtype.kind in "iu" and at >= len(info):
                leaves[at] = self._fit_integers(leaf, batch, at)
            if can_compile and self._small.get(at) == leaf.shape:
                together.append(at)
            else:
                alone.append(at)
        if together:
            for at, array in zip(together, self._put_together([leaves[at] for at in together])):
                leaves[at] = array
        if alone:
            for at, array in zip(alone, jax.device_put([leaves[at] for at in alone], self._sharding)):
                leaves[at] = array
        if isinstance(leaves[0], jax.core.Tracer):
            raise rc.InvalidInputError(
                "a batch was drawn while JAX traced a function, where it would become a constant: "
                "call next() outside and pass the batch in"
            )
        return tree.unflatten(leaves)

    def _put_ragged(self, ragged: rc.Ragged, batch: rc.Batch, at: int) -> rc.Ragged:
        """Its rows do not divide evenly among devices, so each device gets all of them."""
        sharding = self._sharding
        if isinstance(sharding, jax.sharding.NamedSharding):
            sharding = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
        fitted = jax.tree_util.tree_map(lambda array: self._fit_integers(array, batch, at), ragged)
        return jax.device_put(fitted, sharding)

    def _fit_integers(self, array: np.ndarray, batch: rc.Batch, at: int) -> np.ndarray:
        """Without `jax_enable_x64`, JAX would drop the high 32 bits and say nothing."""
        if array.dtype.kind not in "iu":
            return array
        fitted = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if fitted is not array and (cut := fitted != array).any():
            path = jax.tree_util.keystr(jax.tree_util.tree_leaves_with_path(batch, self._is_leaf)[at][0])
            raise rc.InvalidInputError(
                f"batch{path} holds {array[cut][0]}, which does not fit JAX's {fitted.dtype}: "
                "turn jax_enable_x64 on, or convert or drop the field with transform="
            )
        return fitted

    def _put_together(self, small: list[np.ndarray]) -> list[Any]:
        with jax.transfer_guard_host_to_device("allow"):  # this transfer is meant, though it looks implicit
            arrays = self._pass_through(small)
        if isinstance(arrays[0], np.ndarray):  # under `jax.disable_jit`, and in a trace of JAX 0.4
            return jax.device_put(arrays, self._sharding)
        return arrays


def _is_mesh_set() -> bool:
    return hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty
