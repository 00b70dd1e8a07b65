"""Acme's single-process agents on its fake environments. Each makes its own server, adder and dataset."""

from unittest import mock

import acme
import haiku as hk
import numpy as np
import sonnet as snt
from acme.agents.jax import dqn as jax_dqn
from acme.agents.tf import d4pg, dqn, impala, r2d2
from acme.jax import networks as jax_networks
from acme.jax import utils as jax_utils
from acme.testing import fakes
from acme.tf import networks
from acme.utils import loggers

ACTIONS = 5
EPISODE_STEPS = 50
QUIET = loggers.NoOpLogger()


def discrete_environment():
    return fakes.DiscreteEnvironment(
        num_actions=ACTIONS, num_observations=10, obs_shape=(17,), obs_dtype=np.float32, episode_length=EPISODE_STEPS
    )


def make_jax_dqn(**settings):
    environment = discrete_environment()
    spec = acme.make_environment_spec(environment)
    mlp = hk.without_apply_rng(hk.transform(lambda obs: hk.nets.MLP([64, 64, ACTIONS])(obs)))
    example = jax_utils.add_batch_dim(jax_utils.zeros_like(spec.observations))
    network = jax_networks.FeedForwardNetwork(lambda key: mlp.init(key, example), mlp.apply)
    agent = jax_dqn.DQN(spec, network, **settings)
    agent._learner._logger = QUIET  # it takes no logger, and its own writes files
    return environment, agent


def make_tf_dqn():
    environment = discrete_environment()
    spec = acme.make_environment_spec(environment)
    network = snt.nets.MLP([64, 64, ACTIONS])
    return environment, dqn.DQN(spec, network, logger=QUIET, checkpoint=False)


def make_tf_d4pg():
    environment = fakes.ContinuousEnvironment(episode_length=EPISODE_STEPS, bounded=True)
    spec = acme.make_environment_spec(environment)
    policy = snt.Sequential([snt.nets.MLP([64, spec.actions.shape[0]]), networks.TanhToSpec(spec.actions)])
    critic = snt.Sequential(
        [networks.CriticMultiplexer(), snt.nets.MLP([64, 64]), networks.DiscreteValuedHead(-100.0, 100.0, 51)]
    )
    return environment, d4pg.D4PG(spec, policy, critic, logger=QUIET, checkpoint=False)


def make_tf_impala():
    environment = discrete_environment()
    spec = acme.make_environment_spec(environment)
    network = snt.DeepRNN([snt.LSTM(16), networks.PolicyValueHead(ACTIONS)])
    return environment, impala.IMPALA(spec, network, sequence_length=5, sequence_period=5, logger=QUIET)


class RecurrentQ(networks.RNNCore):
    def __init__(self):
        super().__init__(name="recurrent_q")
        self._state = snt.DeepRNN([snt.LSTM(16), snt.Linear(ACTIONS)])

    def __call__(self, observation, state):
        return self._state(observation, state)

    def initial_state(self, batch_size, **options):
        return self._state.initial_state(batch_size)

    def unroll(self, observations, state, length):
        return snt.static_unroll(self._state, observations, state, length)


def make_tf_r2d2():
    environment = discrete_environment()
    spec = acme.make_environment_spec(environment)
    agent = r2d2.R2D2(
        spec,
        RecurrentQ(),
        burn_in_length=2,
        trace_length=6,
        replay_period=4,
        min_replay_size=100,
        logger=QUIET,
        checkpoint=False,
    )
    return environment, agent


AGENTS = {
    "acme-jax-dqn": lambda: make_jax_dqn(samples_per_insert=32.0),
    "acme-tf-dqn": make_tf_dqn,
    "acme-tf-d4pg": make_tf_d4pg,
    "acme-tf-impala": make_tf_impala,
    "acme-tf-r2d2": make_tf_r2d2,
}


def act(environment, agent, steps):
    acme.EnvironmentLoop(environment, agent, logger=QUIET).run(num_steps=steps)


def train(name):
    """Runs the agent for 2,000 steps of its environment, and returns how many steps its learner took."""
    environment, agent = AGENTS[name]()
    with mock.patch.object(agent._learner, "step", wraps=agent._learner.step) as step:
        act(environment, agent, 2000)
    return step.call_count
