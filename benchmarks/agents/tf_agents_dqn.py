"""TF-Agents' DQN on CartPole, with its Reverb buffer, observer and dataset."""

import reverb
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.drivers import py_driver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks import q_network
from tf_agents.policies import py_tf_eager_policy
from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

BATCH = 64


class Training:
    """Each `step` acts once, stores that, and learns from one batch."""

    def __init__(self):
        environment = suite_gym.load("CartPole-v1")
        specs = tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
        self.agent = dqn_agent.DqnAgent(
            specs.time_step_spec(),
            specs.action_spec(),
            q_network.QNetwork(specs.observation_spec(), specs.action_spec(), fc_layer_params=(100, 50)),
            tf.keras.optimizers.Adam(1e-3),
            td_errors_loss_fn=common.element_wise_squared_loss,
            train_step_counter=tf.Variable(0, dtype=tf.int64),
        )
        self.agent.initialize()
        self._train = common.function(self.agent.train)

        table = reverb.Table(
            "replay",
            sampler=reverb.selectors.Uniform(),
            remover=reverb.selectors.Fifo(),
            max_size=100_000,
            rate_limiter=reverb.rate_limiters.MinSize(1),
            signature=tensor_spec.add_outer_dim(tensor_spec.from_spec(self.agent.collect_data_spec)),
        )
        self._server = reverb.Server([table])
        buffer = reverb_replay_buffer.ReverbReplayBuffer(
            self.agent.collect_data_spec, "replay", sequence_length=2, local_server=self._server
        )
        observer = reverb_utils.ReverbAddTrajectoryObserver(buffer.py_client, "replay", sequence_length=2)
        policy = py_tf_eager_policy.PyTFEagerPolicy(self.agent.collect_policy, use_tf_function=True)
        self._driver = py_driver.PyDriver(environment, policy, [observer], max_steps=1)
        self._time_step = environment.reset()
        for _ in range(100):
            self._act()
        observer.flush()
        dataset = buffer.as_dataset(sample_batch_size=BATCH, num_steps=2, num_parallel_calls=3)
        self._batches = iter(dataset.prefetch(3))

    def _act(self):
        self._time_step, _ = self._driver.run(self._time_step)

    def step(self):
        self._act()
        experience, _ = next(self._batches)
        self._train(experience)


def train():
    """Returns how many steps the learner took."""
    training = Training()
    for _ in range(500):
        training.step()
    return int(training.agent.train_step_counter)
