"""A batch's way from NumPy to the device, with no integer cut short.

JAX's cost goes by the array. So the small arrays travel end to end in one buffer of words, and XLA splits it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import tree_util

import replay_core as rc

_SMALL_BYTES = 2**16  # up to here two more copies cost less than a call of `device_put`, which on the CPU makes none
_SERIAL_KERNELS = 8  # XLA runs more than this on its pool of CPU threads
_form_of = operator.attrgetter("shape", "dtype")

tree_util.register_pytree_with_keys(
    rc.Ragged,
    lambda ragged: ([(tree_util.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "offsets")], None),
    lambda _, children: rc.Ragged(*children),
)


class DeviceArraySpec(NamedTuple):
    """What one of a batch's arrays becomes. Keys become `uint32[..., 2]`, high word first."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: Any = None
    is_key: bool = False


class TransferPlan:
    """How batches of one form travel to the device. Its arrays are known by their places among its leaves.

    Attributes:
        buffered: The arrays in the buffer. One whose form is not the first batch's is left out, so that episodes of
            many lengths compile nothing new.
        apart: Those that travel on their own. Text is in neither list, since no device can hold it.
    """

    def __init__(
        self, batch: rc.Batch, sharding: Any, key_names: Sequence[str], earlier: "TransferPlan | None" = None
    ) -> None:
        """`key_names` are the arrays that hold keys. `earlier` is the plan that this one replaces."""
        paths, self.tree = tree_util.tree_flatten_with_path(batch)
        self.names = [f"batch{tree_util.keystr(path)}" for path, _ in paths]
        self.forms = [_form_of(leaf) for _, leaf in paths]
        self.first_forms: list[Any] = earlier.first_forms if earlier else self.forms
        self.x64 = jax.config.jax_enable_x64
        self.arrays: list[DeviceArraySpec] = []
        self.buffered: list[int] = []
        self.apart: list[int] = []
        self._narrowed: list[int] = []
        fields = tree_util.tree_leaves(batch, lambda node: isinstance(node, rc.Ragged))
        for at, (field, leaf) in enumerate((each, part) for each in fields for part in tree_util.tree_leaves(each)):
            layout = sharding
            if field is not leaf and isinstance(sharding, jax.sharding.NamedSharding):  # its rows do not divide evenly
                layout = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
            array = DeviceArraySpec(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), layout)
            if self.names[at] in key_names and leaf.dtype == np.int64:
                array = DeviceArraySpec((*leaf.shape, 2), np.dtype(np.uint32), layout, is_key=True)
            elif leaf.dtype.kind in "iu" and array.dtype != leaf.dtype and not self.names[at].startswith("batch.info"):
                self._narrowed.append(at)
            self.arrays.append(array)
            is_in_words = field.dtype.kind == "b" or (field.dtype.kind in "iuf" and leaf.itemsize >= 4)
            is_steady = self.forms[at] in self.first_forms[at : at + 1]
            if is_steady and is_in_words and 0 < leaf.nbytes <= _SMALL_BYTES:
                self.buffered.append(at)
            elif field.dtype.kind not in "OUS":
                self.apart.append(at)
        self.is_one_buffer = len(self.buffered) == len(paths)
        self._slots = tuple(self.arrays[at] for at in self.buffered)
        self._record = _record_of(self._slots)
        self.buffer = DeviceArraySpec((self._record.itemsize // 4,), np.dtype(np.uint32))
        self.unpack = functools.partial(_split, self._slots, range(len(self._slots)))  # while JAX traces
        self._unpack_on_device = _compile_split(self._slots)

    def fits(self, leaves: list[np.ndarray], tree: Any) -> bool:
        return tree == self.tree and list(map(_form_of, leaves)) == self.forms

    def pack(self, leaves: list[np.ndarray]) -> np.ndarray:
        """The buffer of a batch. It refuses an integer that does not fit the device's type."""
        for at in self._narrowed:  # without `jax_enable_x64`, JAX would drop the high 32 bits and say nothing
            wide = leaves[at]
            narrow = wide.astype(self.arrays[at].dtype)
            if narrow.astype(wide.dtype).tobytes() != wide.tobytes():
                raise rc.InvalidInputError(
                    f"{self.names[at]} holds {wide[narrow != wide][0]}, which does not fit JAX's {narrow.dtype}: "
                    "turn jax_enable_x64 on, or convert or drop the field with transform="
                )
        buffer = np.empty(self.buffer.shape, np.uint32)
        np.ndarray((), self._record, buffer)[()] = tuple(map(leaves.__getitem__, self.buffered))
        return buffer

    def pick(self, leaves: list[np.ndarray], places: list[int]) -> list[np.ndarray]:
        """Arrays that travel on their own."""
        picked = [(leaves[at], self.arrays[at].is_key) for at in places]
        return [leaf[..., None].view(np.uint32)[..., ::-1] if is_key else leaf for leaf, is_key in picked]

    def put(self, leaves: list[Any], may_compile: bool) -> rc.Batch:
        """The batch on the device."""
        buffer = self.pack(leaves)
        placed: dict[int, Any] = {}
        if may_compile:
            with jax.transfer_guard_host_to_device("allow"):  # this transfer is meant, though it looks implicit
                arrays = self._unpack_on_device(buffer)
            if self.is_one_buffer:
                return self.tree.unflatten(arrays)
            placed.update(zip(self.buffered, arrays))
        apart = self.apart if may_compile else self.buffered + self.apart
        placed.update(zip(apart, jax.device_put(self.pick(leaves, apart), [self.arrays[at].sharding for at in apart])))
        return self.tree.unflatten([placed.get(at, leaf) for at, leaf in enumerate(leaves)])


def _record_of(slots: Sequence[DeviceArraySpec]) -> np.dtype:
    """The buffer as NumPy sees it. A `bool` takes a word, since XLA is slow to split one."""
    stored = [(np.int64, slot.shape[:-1]) if slot.is_key else (slot.dtype, slot.shape) for slot in slots]
    return np.dtype([("", np.float32 if dtype == np.bool_ else dtype, shape) for dtype, shape in stored])


def _split(slots: Sequence[DeviceArraySpec], wanted: range, buffer: Any) -> list[Any]:
    """The `wanted` arrays of a buffer, while JAX traces."""
    fields: Any = _record_of(slots).fields
    arrays = []
    for number in wanted:
        shape, dtype, _, is_key = slots[number]
        field, offset = fields[f"f{number}"]
        words = buffer[offset // 4 : (offset + field.itemsize) // 4]
        words = words.reshape((*shape, 2) if dtype.itemsize == 8 else shape)
        array = words != 0 if dtype == np.bool_ else jax.lax.bitcast_convert_type(words, dtype)
        arrays.append(jax.numpy.flip(array, -1) if is_key else array)
    return arrays


def is_on_lone_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


@functools.lru_cache(maxsize=64)
def _compile_split(slots: tuple[DeviceArraySpec, ...]) -> Callable[[np.ndarray], list[Any]]:
    """The compiled program that splits a buffer into its arrays.

    On a lone CPU, it is shaped to run on the caller's thread, since waking another takes longer than the program.
    XLA allows that for few kernels and little arithmetic. It counts a conditional as one kernel, and a word that is
    read as another type as arithmetic. Most words are floats, so the buffer passes for floats. That is safe only here:
    between devices, a float's bits may change.
    """
    numbers = range(len(slots))
    jit = functools.partial(jax.jit, out_shardings=[slot.sharding for slot in slots])
    if not is_on_lone_cpu():
        return jit(functools.partial(_split, slots, numbers))
    groups = [functools.partial(_split, slots, numbers[at : at + _SERIAL_KERNELS]) for at in numbers[::_SERIAL_KERNELS]]
    compiled = jit(lambda buffer: [x for split in groups for x in jax.lax.cond(buffer[0] == 0, split, split, buffer)])
    return lambda buffer: compiled(buffer.view(np.float32))
