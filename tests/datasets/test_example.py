import subprocess
import sys
from pathlib import Path


def test_the_offline_to_online_example_learns():
    example = Path(__file__).parents[2] / "examples" / "offline_to_online.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr  # it fails if the policy misses its goal
    assert "loaded 2000 recorded steps" in done.stdout
