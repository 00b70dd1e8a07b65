"""Calls to the host from compiled code, made in the program's order."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

import replay_core as rc
from replay_core import interrupts
from replay_jax._transfer import DeviceArraySpec, is_on_lone_cpu

_SCAN_GRADIENT_RULES = ("_scan_partial_eval", "_scan_known_hoisting")  # those of JAX that hoist a loop's calls
_any_were_traced = False


@functools.cache
def _order() -> Any:
    """The effect by which JAX keeps all ordered `io_callback`s in order."""
    (effect,) = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects
    return effect


class _TraceProbe(Primitive):
    """An operation that does nothing. It has a result only under a trace, where it stays as a mark."""

    def get_bind_params(self, params: Any) -> Any:
        """JAX calls this when it transforms a traced function."""
        if any(frame.f_code.co_name in _SCAN_GRADIENT_RULES for frame, _ in traceback.walk_stack(None)):
            raise rc.InvalidInputError(
                "this JAX cannot differentiate a scan that samples or updates: it would move the draw out of the "
                "loop, and repeat one batch. Take the gradient inside the scan, or scan over a batch of shape (n, rows)"
            )
        return super().get_bind_params(params)


_probe = _TraceProbe("replay_core_probe")
_probe.def_impl(lambda: None)
_probe.def_effectful_abstract_eval(lambda: (jax.core.ShapedArray((), np.bool_), {_order()}))  # so that it is kept
mlir.register_lowering(_probe, mlir.lower_fun(lambda: False, multiple_results=False))


def is_tracing() -> bool:
    """Whether operations are being recorded for later, as in `jit` and `scan`."""
    return _probe.bind() is not None


def _lower_call(context: Any, *operands: Any, function: Callable[..., Any], results: Any) -> Any:
    token = context.tokens_in.get(_order())
    values, token, _ = mlir.emit_python_callback(
        context, function, token, list(operands), context.avals_in, context.avals_out, has_side_effect=True
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_order(): token})))
    return values


# An ordered `io_callback` that hands over NumPy arrays. JAX's own first makes device arrays of them, which takes longer
# than a draw. It serves a lone CPU device, which needs no sharding rule.
_call = Primitive("replay_core_call")
_call.multiple_results = True
_call.def_impl(lambda *operands, function, results: function(*map(np.asarray, operands)))
_call.def_effectful_abstract_eval(lambda *operands, function, results: (results, {_order()}))
mlir.register_lowering(_call, _lower_call)


def call_host(function: Callable[..., Any], results: Sequence[DeviceArraySpec], *arguments: Any) -> Any:
    """Have the compiled program call `function(*arguments)`, with NumPy's arrays in place of JAX's.

    Other leaves stay on the host, so int64 keys stay whole. Returns the function's arrays, which have these forms.
    """
    global _any_were_traced
    _any_were_traced = True
    interrupts.arm()
    leaves, tree = jax.tree_util.tree_flatten(arguments)
    operands = [jax.lax.stop_gradient(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
    constants = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]

    def call(*arrays: Any) -> Sequence[np.ndarray]:
        remaining = map(np.asarray, arrays)
        given = tree.unflatten([next(remaining) if leaf is None else leaf for leaf in constants])
        return interrupts.interruptibly(function, *given) or []

    forms = [jax.core.ShapedArray(each.shape, each.dtype) for each in results]
    if is_on_lone_cpu() and jax.__version_info__ > (0, 4, 30):  # that release's tokens have another form
        return _call.bind(*operands, function=call, results=tuple(forms))
    return jax.jit(functools.partial(io_callback, call, forms, ordered=True))(*operands)  # jit: for JAX 0.4's grad


def await_calls(call: str = "") -> None:
    """Block until the compiled programs that this thread has started have made their calls.

    It raises, once, the error of one that failed after JAX had returned from it. A named `call` is refused in a trace.
    """
    if call and is_tracing():
        raise rc.InvalidInputError(f"{call} inside jit would run once and leave a constant: call it outside")
    try:
        if _any_were_traced:
            jax.effects_barrier()
    except Exception:
        from jax._src.dispatch import runtime_tokens  # or else JAX would fail all later programs with the same error

        runtime_tokens.clear()
        raise
