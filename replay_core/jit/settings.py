"""The environment variables that decide how kernels run. They are read once, at import."""

import os

_CODE_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT", "NUMBA_LOOP_VECTORIZE")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in ("", "0")


CHECK_BOUNDS = _is_on("REPLAY_CORE_CHECK_BOUNDS")
INTERPRETED = _is_on("NUMBA_DISABLE_JIT")
# Those of numba's settings that change the machine code.
CODE_SETTINGS = {name: os.environ[name] for name in _CODE_VARIABLES if name in os.environ}
