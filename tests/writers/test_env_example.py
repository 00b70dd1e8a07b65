import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "actors_and_learner.py"


@pytest.mark.slow
def test_actors_and_a_learner_cross_the_lake():
    ended = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    inserted, sampled, result = map(int, re.findall(r"\d+", ended.stdout))
    assert 25_000 < inserted <= 32_000 and 3.5 < sampled / inserted < 4.1 and result == 1
