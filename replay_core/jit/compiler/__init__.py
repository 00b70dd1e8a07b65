"""From annotated functions to object files. This is the only code that imports numba, and a warm cache needs none."""

from replay_core.jit.compiler.pipeline import compile_kernel

__all__ = ["compile_kernel"]
