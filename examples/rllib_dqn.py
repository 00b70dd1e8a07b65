"""RLlib's DQN learns CartPole from a replay-core buffer, on a new local Ray.

python examples/rllib_dqn.py              # the table is embedded in the algorithm
python examples/rllib_dqn.py --shards 2   # it is served by two Ray actors
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import replay_core as rc


def keep_ray_on_this_host(home: str) -> None:
    """By default Ray probes outside addresses as it starts. It reads these settings when it is imported."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    )


def train(address: object, target: float, max_steps: int, seed: int) -> bool:
    """Whether the mean return reached the target."""
    from ray.rllib.algorithms.dqn import DQNConfig

    import replay_ray

    config = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=4, rollout_fragment_length=8)
        .rl_module(model_config={"fcnet_hiddens": [64], "head_fcnet_hiddens": [64], "fcnet_activation": "relu"})
        .training(
            replay_buffer_config={"capacity": 50_000, "alpha": 0.6, "beta": 0.4},
            n_step=5,
            lr=2e-3,
            train_batch_size_per_learner=128,
            num_steps_sampled_before_learning_starts=500,
            target_network_update_freq=250,
            epsilon=[(0, 1.0), (4000, 0.02)],
        )
        .reporting(
            min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1000, metrics_num_episodes_for_smoothing=10
        )
        .debugging(seed=seed)
    )
    algo = replay_ray.use_replay(config, address).build_algo()
    try:
        steps, score = 0, 0.0
        while steps < max_steps and not score >= target:
            result = algo.train()["env_runners"]
            steps, score = int(result["num_env_steps_sampled_lifetime"]), result.get("episode_return_mean", score)
            print(f"{steps} steps: mean return {score:.0f}, {len(algo.local_replay_buffer)} items", flush=True)
        return score >= target
    finally:
        algo.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", type=int, default=0, help="0 embeds the table")
    parser.add_argument("--target", type=float, default=150, help="stop at this mean return")
    parser.add_argument("--max-steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        keep_ray_on_this_host(stack.enter_context(tempfile.TemporaryDirectory()))
        import ray
        import torch

        import replay_ray

        torch.set_num_threads(1)  # the network is too small to gain from more
        ray.init(address="local", include_dashboard=False)
        stack.callback(ray.shutdown)
        service = None
        if args.shards:
            table = rc.Table("replay", 50_000, sampler=rc.Prioritized(0.6))
            service = stack.enter_context(replay_ray.serve([table], num_shards=args.shards))
        if not train(service, args.target, args.max_steps, args.seed):
            sys.exit(f"the mean return did not reach {args.target:g} in {args.max_steps} steps")


if __name__ == "__main__":
    main()
