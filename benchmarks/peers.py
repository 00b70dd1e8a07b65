"""The peers' virtual environments. Their pins conflict with each other's and with ours."""

import subprocess
import sys

from benchmarks.workloads import CACHE

REQUIREMENTS = {
    "reverb": ["dm-reverb==0.14.0", "tensorflow-cpu==2.15.1", "numpy<2", "psutil"],
    "cpprb": ["cpprb==11.0.0"],
    "torchrl": ["torchrl==0.14.1", "torch==2.14.1"],
    "flashbax": ["flashbax==0.1.3"],
}
IN_DEV = ("sb3",)  # these come with the dev extra


def python_of(peer):
    """The peer's interpreter, installed on first use; None if it can't be installed here."""
    if peer in IN_DEV:
        return sys.executable
    folder = CACHE / peer
    python = folder / "bin" / "python"
    installed = folder / "installed"
    if not installed.exists():
        print(f"installing {peer} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        result = subprocess.run(
            [python, "-m", "pip", "install", "-q", *REQUIREMENTS[peer]], capture_output=True, text=True
        )
        if result.returncode:
            print(f"{peer} is absent: {result.stderr.strip().splitlines()[-1]}", file=sys.stderr)
            return None
        installed.touch()
    return python
