import re
import subprocess
import sys

import pytest

from tests.adapters.scripts import ROOT, run


@pytest.mark.parametrize("framework", ["torch", "tf", "jax"])
def test_dqn_learns_cartpole(framework, tmp_path):
    script = ROOT / "examples" / f"dqn_{framework}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert float(re.search(r"mean return ([\d.]+)", done.stdout)[1]) >= 195


def test_torchrls_collector_and_loss_learn_through_a_table():
    output = run("import sys; from examples import dqn_torchrl; sys.exit(dqn_torchrl.main())")
    assert float(re.search(r"mean return ([\d.]+)", output)[1]) >= 100


def test_an_example_that_falls_short_says_so():
    script = "from examples import dqn_jax; dqn_jax.MAX_STEPS = 10; print(dqn_jax.main())"
    assert run(script).split()[-1] == "1"
