"""`ReplayIterator`: batches as pytrees on the device, inside and outside compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

import replay_core as rc
from replay_jax._callbacks import await_calls, call_host, is_tracing
from replay_jax._transfer import TransferPlan

if TYPE_CHECKING:
    from typing_extensions import Unpack

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_FIXED_SHAPES = "compiled code needs numbers of fixed shapes: drop, encode or pad it with transform="


def _untraced(method: Callable[Concatenate[Any, Arguments], Result]) -> Callable[Concatenate[Any, Arguments], Result]:
    """A method of the loader, whose call comes after those of compiled programs, and cannot be among them."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        await_calls(method.__name__)
        return method(self._loader, *arguments, **options)

    return call


class ReplayIterator:
    """Fresh batches as pytrees on the device. Keys are `uint32[..., 2]`, which `jit` leaves whole.

    Its methods wait and raise as a `Loader`'s do. `sample`, `update_priorities` and `update` also work inside `jit` and
    `scan`, in the program's order, each time that it runs. There an error arrives as the text of JAX's runtime error.

    `ack`, `nack`, `renew`, `flush`, `state_dict` and `load_state_dict` are the loader's own. They work only outside
    `jit`, and first wait for compiled programs that still run.

    Args:
        client: A client, or what `replay_core.connect` takes.
        table: A name or a mix, as for `Client.loader`.
        batch_size: Rows, or a shape such as `(20, 256)` for 20 minibatches that are drawn at one moment.
        sharding: A device, or a sharding of the batch's axes. By default arrays go to the default device.
        transform: A function from a `Batch` of NumPy arrays to another, which runs before the transfer.
        options: Those of `Client.loader`.
    """

    def __init__(
        self,
        client: rc.Client | str | Sequence[str],
        table: rc.Tables,
        batch_size: int | Sequence[int] | None = None,
        *,
        sharding: Any = None,
        transform: Callable[[rc.Batch], rc.Batch] | None = None,
        **options: "Unpack[rc.LoaderOptions]",
    ) -> None:
        if transform is not None and not callable(transform):
            raise rc.InvalidInputError(f"transform must be a function of a batch, got {transform!r}")
        connected = client if isinstance(client, rc.Client) else rc.connect(client)
        self._loader = connected.loader(table, batch_size, **options)
        self._owned: rc.Client | rc.Loader = self._loader if connected is client else connected
        self._transform = transform
        self._sharding = jax.device_put(0, sharding).sharding if isinstance(sharding, jax.Device) else sharding
        self._check_sharding(self._loader.batch_shape, "")
        self._key_names = ["batch.info.key", "batch.data['key']"] if options.get("view") else ["batch.info.key"]
        self._plan: TransferPlan | None = None
        self._may_borrow = False  # the transfer copies every array

    def _check_sharding(self, shape: tuple[int, ...], advice: str) -> None:
        sharding = self._sharding
        if sharding is None:
            return
        if not isinstance(sharding, jax.sharding.Sharding) or not sharding.is_fully_addressable:
            raise rc.InvalidInputError(f"sharding must be a device, or a Sharding of this process's own: {sharding!r}")
        try:
            sharding.shard_shape(shape)
        except Exception as error:  # JAX's class for this differs between its releases
            raise rc.InvalidInputError(f"a batch of shape {shape} does not fit {sharding}{advice}: {error}") from None

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that a mixed batch's `info.table` counts."""
        return self._loader.tables

    @property
    def step(self) -> int:
        """The batch count that `beta` gets next. Save it, and resume with `start_step=`."""
        await_calls()
        return self._loader.step

    def __iter__(self) -> "ReplayIterator":
        return self

    def __next__(self) -> rc.Batch:
        """Blocks until the limiter admits the batch, and the updates that it must reflect have been computed."""
        await_calls("next(), unlike sample(),")
        return self._loader.draw(self._to_device, borrow=self._may_borrow)

    def sample(self) -> rc.Batch:
        """The next batch, inside or outside `jit`. It waits as `next` does, and raises `ClosedError` after the last."""
        if not is_tracing():
            await_calls()
            return self._draw(self._to_device, self._may_borrow)
        return self._trace_sample()

    def _trace_sample(self) -> rc.Batch:
        """Record a call that draws a batch each time that the compiled program runs."""
        example = self._loader.example(stored=self._transform is not None)
        plan = TransferPlan(self._transformed(example), self._sharding, self._key_names)
        fields = jax.tree.leaves(rc.Batch(example.info, self._loader.signature())) if self._transform is None else []
        for name, field in [*zip(plan.names, fields), *zip(plan.names, plan.arrays)]:
            if None in field.shape or field.dtype.kind in "OUS":
                raise rc.InvalidInputError(f"{name} is text or varies in length, but {_FIXED_SHAPES}")
        to_buffers = functools.partial(self._to_buffers, plan)
        draw = functools.partial(self._draw, to_buffers, plan.is_one_buffer and self._transform is None)
        buffer, *apart = call_host(draw, [plan.buffer, *(plan.arrays[at] for at in plan.apart)])
        arrays = dict(zip(plan.buffered + plan.apart, plan.unpack(buffer) + apart))
        leaves = [arrays[at] for at in range(len(arrays))]
        if self._sharding is not None:
            leaves = jax.jit(lambda leaves: leaves, out_shardings=[each.sharding for each in plan.arrays])(leaves)
        return plan.tree.unflatten(leaves)

    def _draw(self, convert: Callable[[rc.Batch], Any], may_borrow: bool) -> Any:
        try:
            return self._loader.draw(convert, borrow=may_borrow)
        except StopIteration:
            raise rc.ClosedError("the iterator has given all the batches that num_batches or epochs allow") from None

    def _transformed(self, batch: rc.Batch) -> rc.Batch:
        if self._transform is None:
            return batch
        batch = self._transform(batch)
        if not isinstance(batch, rc.Batch):
            raise rc.InvalidInputError(f"transform must return a Batch, got a {type(batch).__name__}")
        return jax.tree.map(np.asarray, batch)

    def _to_device(self, batch: rc.Batch) -> rc.Batch:
        batch = self._transformed(batch)
        leaves, tree = jax.tree_util.tree_flatten(batch)
        plan = self._plan
        if plan is None or plan.x64 != jax.config.jax_enable_x64 or not plan.fits(leaves, tree):
            self._check_sharding(batch.info.key.shape, "; drop_last=True leaves out an epoch's short last batch")
            plan = self._plan = TransferPlan(batch, self._sharding, self._key_names, plan)
            self._may_borrow = plan.is_one_buffer and self._transform is None and self._sharding is None
        is_mesh_set = hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty  # its devices may differ
        return plan.put(leaves, may_compile=not self._sharding or not (is_mesh_set or jax.config.jax_disable_jit))

    def _to_buffers(self, plan: TransferPlan, batch: rc.Batch) -> list[np.ndarray]:
        """The arrays that a compiled program gets: the buffer, and then those that travel apart."""
        leaves, tree = jax.tree_util.tree_flatten(self._transformed(batch))
        if not plan.fits(leaves, tree):
            forms = [(leaf.shape, leaf.dtype) for leaf in leaves]
            changes = [f"{name} is {new}" for name, new, old in zip(plan.names, forms, plan.forms) if new != old]
            advice = "pass drop_last=True" if batch.info.key.shape != self._loader.batch_shape else _FIXED_SHAPES
            raise rc.SignatureError(f"the batch is unlike the traced one: {', '.join(changes) or tree}; {advice}")
        return [plan.pack(leaves), *plan.pick(leaves, plan.apart)]

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Give items new priorities, inside or outside `jit`. It does not wait for a device that is still at work."""
        if is_tracing() or isinstance(priorities, jax.core.Tracer):
            call_host(self._loader.update_priorities, [], keys, priorities)
        else:
            await_calls()
            self._loader.update_priorities(keys, priorities)

    def update(self, keys: Any, values: Any, *, mask: Any = None) -> None:
        """Write fields back as `Loader.update` does, inside or outside `jit`. Outside, it waits for the values."""
        if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
            call_host(lambda keys, values, mask: self._loader.update(keys, values, mask=mask), [], keys, values, mask)
        else:
            await_calls()
            self._loader.update(keys, values, mask=mask)

    ack = _untraced(rc.Loader.ack)
    nack = _untraced(rc.Loader.nack)
    renew = _untraced(rc.Loader.renew)
    flush = _untraced(rc.Loader.flush)
    state_dict = _untraced(rc.Loader.state_dict)
    load_state_dict = _untraced(rc.Loader.load_state_dict)

    def close(self) -> None:
        """Flush the updates and stop reading ahead. A client that was passed in stays open."""
        with self._owned:
            await_calls()

    def __enter__(self) -> "ReplayIterator":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        return self.close() if kind is None else self._owned.__exit__(kind, *exception)
