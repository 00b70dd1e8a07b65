"""Our own figures of `benchmarks.run`, on the released commit and on the working tree in turn.

python -m benchmarks.regressions [--rounds 5] [--ways WAY ...] [--workloads NAME ...] [--commit COMMIT]

A ratio is the median over the rounds, and above 1 the working tree is better. The exit code is 1 if any is below 0.95.
"""

import argparse
import contextlib
import statistics
import sys

from benchmarks import release, workloads
from benchmarks.run import OUR_STEPS, OURS, WORKLOADS, Worker

OUR_WORKLOADS = [name for name in WORKLOADS if not name.endswith("_trips")]
WAYS = [*OURS, *OUR_STEPS]
WORST_RATIO = 0.95


def measure_pairs(released, current, workload, rounds):
    """The two figures of each round. Who goes first alternates, so that a drift in speed favours neither."""
    pairs = []
    for number in range(rounds):
        order = (current, released) if number % 2 else (released, current)
        figures = {worker: worker.measure(workload) for worker in order}
        if released.process is None or current.process is None:
            sys.exit(f"{workload} failed")
        if figures[released] is None:  # it has no meaning for this way
            break
        pairs.append((figures[released], figures[current]))
    return pairs


def report(way, workload, pairs):
    """Print a line, and return its ratio."""
    ratios = [now / before for before, now in pairs]
    if workload.endswith("_bytes"):
        ratios = [1 / ratio for ratio in ratios]
    ratio = statistics.median(ratios)
    before, now = map(statistics.median, zip(*pairs))
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    verdict = "worse" if ratio < WORST_RATIO else ""
    print(f"{way:12} {WORKLOADS[workload]:33} {before:12,.0f} {now:12,.0f} {ratio:6.2f} {spread} {verdict}", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--workloads", nargs="+", choices=OUR_WORKLOADS, default=OUR_WORKLOADS)
    parser.add_argument("--commit", default=release.RELEASE)
    options = parser.parse_args()
    workloads.frames()
    tree = workloads.CACHE / f"tree-{options.commit}"
    if not tree.exists():  # it is kept, with its compiled kernels
        release.unpack(options.commit, tree)
    print(f"{'':46} {options.commit:>12} {'now':>12}  ratio")
    ratios = []
    for way in options.ways:
        with contextlib.closing(Worker(way, tree)) as released, contextlib.closing(Worker(way)) as current:
            for workload in options.workloads:
                rounds = 1 if workload.endswith("_bytes") else options.rounds  # memory does not drift
                if pairs := measure_pairs(released, current, workload, rounds):
                    ratios.append(report(way, workload, pairs))
    sys.exit(any(ratio < WORST_RATIO for ratio in ratios))


if __name__ == "__main__":
    main()
