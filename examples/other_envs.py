"""Writing the steps of a PettingZoo parallel env, and of a dm_env environment."""

import numpy as np

import replay_core as rc


def write_pettingzoo_episode(writer, env, policy, seed=None):
    """Each agent is one env of the writer, which has `num_envs=len(env.possible_agents), autoreset="disabled"`.

    An agent that dies ends its own episode, while the others go on.
    """
    ids = {agent: index for index, agent in enumerate(env.possible_agents)}

    def stack(values, agents):
        return np.stack([values[agent] for agent in agents])

    obs, _ = env.reset(seed=seed)
    playing = set()
    while env.agents:
        agents = list(env.agents)
        if new := [agent for agent in agents if agent not in playing]:
            writer.reset(stack(obs, new), env_ids=[ids[agent] for agent in new])
        actions = {agent: policy(agent, obs[agent]) for agent in agents}
        obs, *results, _ = env.step(actions)
        columns = [stack(values, agents) for values in (actions, obs, *results)]
        writer.step(*columns, env_ids=[ids[agent] for agent in agents])
        playing = set(agents) & set(env.agents)


def write_dm_env_episode(writer, env, policy):
    """The writer has `autoreset="disabled"`. A last step with a discount above 0 is a time limit."""
    time_step = env.reset()
    writer.reset(time_step.observation)
    while not time_step.last():
        action = policy(time_step.observation)
        time_step = env.step(action)
        terminated = time_step.last() and time_step.discount == 0
        truncated = time_step.last() and not terminated
        writer.step(action, time_step.observation, time_step.reward, terminated, truncated, discount=time_step.discount)


if __name__ == "__main__":
    import pettingzoo

    game = pettingzoo.make("parallel", "butterfly/knights_archers_zombies")
    with rc.local([rc.Table("replay", 100_000)]) as client:
        options = {"num_envs": len(game.possible_agents), "autoreset": "disabled"}
        with client.env_writer({"replay": rc.Steps()}, **options) as steps:
            write_pettingzoo_episode(steps, game, lambda agent, obs: game.action_space(agent).sample())
        print(f"{client.info('replay').size} steps")
