"""Does freshness matter? Prioritized replay on the Blind Cliffwalk of Schaul et al. (2016), with stale batches.

python -m benchmarks.cliffwalk [--seeds 20] [--chart FILE]

In each of n states one action leads on and the other ends the episode; only the last right action is rewarded. The
memory holds the transitions of all 2**n action sequences. Tabular Q-learning runs until its mean squared error
against the true values is under 1e-3. A batch that is k steps stale was drawn k updates before it is used.
"""

import argparse
import collections

import numpy as np

import replay_core as rc

STEP_SIZE, MAX_UPDATES = 0.25, 200_000
CONDITIONS = {"fresh": 0, "2 steps stale": 2, "52 steps stale": 52, "uniform": None}


def transitions(states, random):
    """Rows of (state, action), where action 1 leads on. State s is visited by 2**(n - s) of the sequences."""
    pairs = np.array([(state, action) for state in range(states) for action in (0, 1)])
    return random.permutation(np.repeat(pairs, 2 ** (states - 1 - pairs[:, 0]), axis=0))


def updates_to_converge(states, batch_size, lag, seed):
    random, gamma = np.random.default_rng(seed), 1 - 1 / states
    memory, q = transitions(states, random), np.zeros((states + 1, 2))
    q[:states] = random.normal(0, 0.1, (states, 2))
    truth = np.stack([np.zeros(states), gamma ** np.arange(states - 1, -1, -1)], axis=1)
    table = rc.Table("t", len(memory), sampler=rc.Uniform() if lag is None else rc.Prioritized(1.0), seed=seed)
    with rc.local([table]) as client, client.loader("t", batch_size) as loader:
        client.insert("t", memory)
        drawn = collections.deque(next(loader) for _ in range(lag or 0))
        for update in range(1, MAX_UPDATES):
            drawn.append(next(loader))
            info, rows = drawn.popleft()
            state, action = rows.T
            target = action * ((state == states - 1) + gamma * q[state + 1].max(axis=1))
            errors = target - q[state, action]
            q[state, action] += STEP_SIZE * errors  # rows of one state and action make the same step, once
            loader.update_priorities(info.key, np.abs(errors) + 1e-4)
            if np.mean((q[:states] - truth) ** 2) < 1e-3:
                return update
    return MAX_UPDATES


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (batch_size, by_condition) in zip(figure.subplots(1, len(results)), results.items()):
        for name, by_states in by_condition.items():
            sizes = [2 ** (states + 1) - 2 for states in by_states]
            low, median, high = np.percentile(list(by_states.values()), [25, 50, 75], axis=1)
            axes.loglog(sizes, median, marker="o", label=name)
            axes.fill_between(sizes, low, high, alpha=0.2)
        axes.set(title=f"Batch size {batch_size}", xlabel="transitions in memory", ylabel="updates to converge")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--chart")
    options, results = parser.parse_args(), {}
    for batch_size in (1, 32):
        for name, lag in CONDITIONS.items():
            by_states = results.setdefault(batch_size, {})[name] = {
                states: [updates_to_converge(states, batch_size, lag, seed) for seed in range(options.seeds)]
                for states in (4, 6, 8, 10, 12)
            }
            cells = [
                "n={}: {:.0f} ({:.0f} to {:.0f})".format(states, *np.percentile(counts, [50, 25, 75]))
                for states, counts in by_states.items()
            ]
            print(f"batch {batch_size}, {name}: {'; '.join(cells)}", flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
