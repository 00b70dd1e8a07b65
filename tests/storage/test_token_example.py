import numpy as np

from examples import token_groups


def test_the_policy_learns_from_rewards_that_come_late():
    rewards = token_groups.main()
    assert np.mean(rewards[:3]) < 0.4 and np.mean(rewards[-10:]) > 0.7
