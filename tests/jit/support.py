"""Fresh processes, since the settings of kernels are read at import."""

import os
import subprocess
import sys
from pathlib import Path

from tests.core.support import LONG

ROOT = Path(__file__).parents[2]
MODES = {
    "compiled": {},
    "checked": {"REPLAY_CORE_CHECK_BOUNDS": "1"},
    "interpreted": {"NUMBA_DISABLE_JIT": "1"},
}


def python(*arguments, cwd=ROOT, package=ROOT, code=0, **variables):
    """The finished process. It imports `replay_core` from the folder `package`, and gets the variables."""
    environment = {
        **os.environ,
        "REPLAY_CORE_CHECK_BOUNDS": "0",
        "NUMBA_DISABLE_JIT": "0",
        "PYTHONPATH": str(package),
        "PYTHONDONTWRITEBYTECODE": "1",  # Python would miss an edit within the same second
        **{name: str(value) for name, value in variables.items()},
    }
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=5 * LONG)
    assert result.returncode == code, result.stderr[-4000:]
    return result


def notices(result):
    return result.stderr.count("replay-core: compiling kernels")
