"""Trains each agent in a process of its own, and fails if one crashes, hangs or never learns from a batch.

    python -m benchmarks.agents.train [AGENT ...] [--module reverb]

Real Reverb listens on every interface while it runs.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.agents import stack

AGENTS = ("acme-jax-dqn", "acme-tf-dqn", "acme-tf-d4pg", "acme-tf-impala", "acme-tf-r2d2", "tf-agents-dqn")
LEAST_LEARNER_STEPS = 10


def train_here(name, module, seconds):
    faulthandler.dump_traceback_later(seconds, exit=True)  # the watchdog, which shows where each thread is
    stack.prepare(module)
    if name == "tf-agents-dqn":
        from benchmarks.agents import tf_agents_dqn

        print(tf_agents_dqn.train())
    else:
        from benchmarks.agents import acme_agents

        print(acme_agents.train(name))


def passes(name, module, seconds):
    command = [sys.executable, "-m", __spec__.name, name, "--module", module, "--seconds", str(seconds), "--here"]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as home:  # where Acme's agents keep snapshots
        environment = {**os.environ, "HOME": home}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds + 60)
    if result.returncode or "Traceback" in result.stderr:
        print(f"{name}: FAILED with status {result.returncode}\n{result.stderr}", flush=True)
        return False
    steps = int(result.stdout.split()[-1])
    if steps < LEAST_LEARNER_STEPS:
        print(f"{name}: FAILED, since its learner took only {steps} steps", flush=True)
        return False
    print(f"{name}: {steps} learner steps, {time.monotonic() - start:.0f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", default=AGENTS, help=f"any of {', '.join(AGENTS)}")
    parser.add_argument("--module", choices=stack.MODULES, default="replay_reverb")
    parser.add_argument("--seconds", type=int, default=300, help="how long one agent may take")
    parser.add_argument("--here", action="store_true", help="train the first agent in this process")
    args = parser.parse_args()
    if unknown := set(args.agents) - set(AGENTS):
        parser.error(f"there is no agent called {', '.join(sorted(unknown))}")
    if args.here:
        train_here(args.agents[0], args.module, args.seconds)
    elif failed := [name for name in args.agents if not passes(name, args.module, args.seconds)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
