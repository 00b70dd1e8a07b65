"""Small RLlib configs that train in a second or so, and ways to look at what they did."""


def dqn(env="CartPole-v1", *, envs=1, capacity=5000, **training):
    from ray.rllib.algorithms.dqn import DQNConfig

    return _shrink(DQNConfig(), env, envs, capacity, training).rl_module(
        model_config={"fcnet_hiddens": [16], "head_fcnet_hiddens": [16]}
    )


def sac(env="Pendulum-v1", *, envs=1, capacity=5000, **training):
    from ray.rllib.algorithms.sac import SACConfig

    return _shrink(SACConfig(), env, envs, capacity, training).rl_module(model_config={"fcnet_hiddens": [16]})


def _shrink(config, env, envs, capacity, training):
    training = {"num_steps_sampled_before_learning_starts": 32, "train_batch_size_per_learner": 16, **training}
    return (
        config.environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs, rollout_fragment_length=8)
        .training(replay_buffer_config={"capacity": capacity}, **training)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=128)
        .debugging(seed=1)
    )


def everything(client, table="replay", view=None):
    return client.get(table, client.keys(table), view=view)


def steps_sampled(result):
    return result["env_runners"]["num_env_steps_sampled_lifetime"]
