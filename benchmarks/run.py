"""Runs every workload on replay-core and on its peers, interleaved, and prints medians, spread and ratios.

python -m benchmarks.run [--rounds 5] [--subjects NAME ...] [--workloads NAME ...] [--delay MS] [--chart FILE]

Reverb's servers listen on every interface while they run.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys

from benchmarks import peers, relay, release, workloads

WORKLOADS = {
    "step_loop": "Step, prioritized batch and update, loops/s",
    "uniform_loop": "Step and uniform batch, loops/s",
    "vector_loop": "Vector loop, batches/s",
    "atari_32": "Atari loop, batch 32, batches/s",
    "atari_512": "Atari loop, batch 512, batches/s",
    "shards_8": "Vector loop over 8 shards, batches/s",
    "small_inserts": "Inserts of 168 B, a second of the server's CPU",
    "large_inserts": "Inserts of 400 kB, a second of the server's CPU",
    "envs": "64 envs, steps/s",
    "windows": "16 windows of 64, batches/s",
    "written_windows": "Step and 16 windows of 64, loops/s",
    "windows_of_10m": "16 windows of 64 from 10M steps, batches/s",
    "hindsight": "256 hindsight transitions, batches/s",
    "bulk": "Bulk load, rows/s",
    "save": "Checkpoint save, items/s",
    "restore": "Checkpoint restore, items/s",
    "vector_bytes": "Memory, bytes a vector item",
    "step_bytes": "Memory, bytes a step of 96",
    "atari_bytes": "Memory, bytes an Atari step",
    "socket_trips": "Empty round trips/s, Unix socket",
    "grpc_trips": "Empty round trips/s, gRPC stream",
}
# A subject keeps its tables for later workloads, and all together outgrow 23 GB. So subjects start anew before these.
RESTART_BEFORE = ("vector_loop", "shards_8", "envs", "bulk")
OURS = {
    "embedded": "embedded",
    "socket": "served, same host",
    "tcp": "served, direct TCP",
    "tls": "served, TCP + TLS",
    "grpc": "served, gRPC only",
}
OUR_STEPS = {"steps": "embedded, Steps", "steps_socket": "same host, Steps"}
LABELS = {**OURS, **OUR_STEPS}
PEERS = [*peers.REQUIREMENTS, *peers.IN_DEV]
SUBJECTS = [*LABELS, *PEERS, "limits"]


class Worker:
    def __init__(self, name, tree=release.ROOT):
        python, arguments = sys.executable, ["ours", name] if name in OURS else [name]
        if name in OUR_STEPS:
            arguments = ["our_steps", "embedded" if name == "steps" else "socket"]
        if name in PEERS:
            python, arguments = peers.python_of(name), [f"peer_{name}"]
        self.name, self.process, self.version = name, None, None
        self.log = workloads.CACHE / f"{name}.log" if tree == release.ROOT else tree / f"{name}.log"
        if python:
            with open(self.log, "w") as log:
                self.process = subprocess.Popen(
                    [python, "-m", "benchmarks.worker", *arguments],
                    cwd=tree,
                    env={**release.environment(tree), "TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            self.version = self._answer()

    def _answer(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        print(f"{self.name} failed; see {self.log}", file=sys.stderr)
        self.close()
        return None

    def measure(self, workload):
        if self.process is None:
            return None
        with contextlib.suppress(BrokenPipeError):  # it has died, which `_answer` reports
            print(workload, file=self.process.stdin, flush=True)
        return self._answer()

    def close(self):
        process, self.process = self.process, None
        if process:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


def report(title, figures):
    medians = {name: statistics.median(values) for name, values in figures.items()}
    print(f"\n{title}")
    for name, values in figures.items():
        ratios = [f"{medians[name] / medians[peer]:.3g}x {peer}" for peer in PEERS if peer in medians]
        spread = f"({min(values):,.0f} to {max(values):,.0f})"
        print(
            f"  {LABELS.get(name, name):18} {medians[name]:12,.0f} {spread:28} {', '.join(ratios * (name in LABELS))}"
        )
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", help="draw the results to this file")
    parser.add_argument("--delay", type=float, default=0, help="ms that a relay on loopback adds to each round trip")
    options = parser.parse_args()
    os.environ[relay.DELAY_VARIABLE] = str(options.delay)
    workloads.frames()
    results = {}
    with contextlib.ExitStack() as stack:

        def start_workers():
            stack.close()
            return [stack.enter_context(contextlib.closing(Worker(name))) for name in options.subjects]

        workers = start_workers()
        print("; ".join(f"{worker.name}: {worker.version or 'absent'}" for worker in workers))
        for workload in options.workloads:
            if results and workload in RESTART_BEFORE:
                workers = start_workers()
            figures = {}
            for _ in range(options.rounds):
                for worker in workers:
                    if (figure := worker.measure(workload)) is not None:
                        figures.setdefault(worker.name, []).append(figure)
            report(WORKLOADS[workload], figures)
            results[workload] = figures
    (workloads.CACHE / "results.json").write_text(json.dumps(results))
    if options.chart:
        from benchmarks.chart import draw

        draw(results, WORKLOADS, LABELS, options.chart)


if __name__ == "__main__":
    main()
