"""Times the same programs on `replay_reverb` and on real Reverb, in rounds that take turns.

    python -m benchmarks.agents.speed [PROGRAM ...]

Each program runs its server inside its own process, as Acme's and TF-Agents' examples do. Real Reverb listens on every
interface while it runs.
"""

import argparse
import multiprocessing
import statistics
import time

import numpy as np

from benchmarks.agents import stack

UNTIMED_STEPS = 100  # of each round: more than Reverb's pipelines have read ahead since the last one


def tf_agents_step():
    from benchmarks.agents import tf_agents_dqn

    return tf_agents_dqn.Training().step


def acme_learner_step():
    from benchmarks.agents import acme_agents

    environment, agent = acme_agents.make_jax_dqn()
    acme_agents.act(environment, agent, 2000)
    return lambda: agent._learner.step()  # the agent owns the server, so it must live on


def one_item_writer():
    import reverb

    order = reverb.selectors.Fifo()
    table = reverb.Table("replay", reverb.selectors.Uniform(), order, 1000, reverb.rate_limiters.MinSize(1))
    server = reverb.Server([table])
    client = server.localhost_client()
    step = {"obs": np.zeros(17, np.float32), "action": np.zeros(6, np.float32), "reward": np.float32(0)}

    def write(server=server):  # a server stops when it is collected
        with client.trajectory_writer(num_keep_alive_refs=1) as writer:
            writer.append(step)
            writer.create_item("replay", 1.0, {name: column[-1] for name, column in writer.history.items()})

    return write


PROGRAMS = {
    "tf-agents": ("A step of TF-Agents' DQN", tf_agents_step),
    "writer": ("A writer opened for one item", one_item_writer),
    "acme": ("A learner step of Acme's DQN", acme_learner_step),
}


def serve_rounds(module, program, pipe):
    """Answers each number of seconds with the milliseconds a step took, by the clock and of CPU."""
    stack.prepare(module)
    step = PROGRAMS[program][1]()
    pipe.send("ready")
    while True:
        seconds = pipe.recv()
        for _ in range(UNTIMED_STEPS):
            step()
        steps = 0
        start = time.perf_counter()
        cpu_start = time.process_time()
        while (elapsed := time.perf_counter() - start) < seconds:
            step()
            steps += 1
        cpu = time.process_time() - cpu_start
        time.sleep(1)  # so that reading ahead takes nothing from the other side's round
        pipe.send((1000 * elapsed / steps, 1000 * cpu / steps))


def answer(pipe):
    if not pipe.poll(300):
        raise SystemExit("a program has not answered for 300 s")
    return pipe.recv()


def measure(program, rounds, seconds):
    """Each module's times, a pair for each round."""
    context = multiprocessing.get_context("spawn")
    workers = []
    pipes = {}
    try:
        for module in stack.MODULES:
            pipes[module], theirs = context.Pipe()
            worker = context.Process(target=serve_rounds, args=(module, program, theirs))
            worker.start()
            workers.append(worker)
            theirs.close()
        for pipe in pipes.values():
            answer(pipe)
        times = {module: [] for module in pipes}
        for _ in range(rounds):
            for module, pipe in pipes.items():
                pipe.send(seconds)
                times[module].append(answer(pipe))
        return times
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def summary(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"any of {', '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="that each round is timed for")
    args = parser.parse_args()
    if unknown := set(args.programs) - set(PROGRAMS):
        parser.error(f"there is no program called {', '.join(sorted(unknown))}")
    print("| Milliseconds | `replay_reverb` | `reverb` | Times as fast | CPU, `replay_reverb` | CPU, `reverb` |")
    print("|---|--:|--:|--:|--:|--:|")
    for program in args.programs:
        times = measure(program, args.rounds, args.seconds)
        ours, our_cpu = zip(*times["replay_reverb"])
        theirs, their_cpu = zip(*times["reverb"])
        ratio = statistics.median(theirs) / statistics.median(ours)
        cells = [summary(ours), summary(theirs), f"{ratio:.2f}×", summary(our_cpu), summary(their_cpu)]
        print(f"| {PROGRAMS[program][0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
