"""Hindsight's "final" goal is that of an episode that has ended."""

import numpy as np

import replay_core as rc


def test_a_running_episode_has_no_final_goal(serve_both):
    def obs(place):
        return {"achieved_goal": np.float32([place]), "desired_goal": np.float32([-1])}

    def goals():
        return client.get("t", client.keys("t"), view=view).data["obs"]["desired_goal"][:, 0].tolist()

    client = serve_both(rc.Table("t", 100))
    view = rc.Hindsight(reward=lambda achieved, goal: (achieved == goal).all(-1), share=1, strategy="final")
    with client.env_writer({"t": rc.Steps()}, autoreset="disabled") as writer:
        for first, ends in ((0, True), (10, False)):
            writer.reset(obs(first))
            writer.step(0, obs(first + 1), 0.0, False, False)
            writer.step(0, obs(first + 2), 0.0, ends, False)
        assert goals() == [2, 2, -1, -1]
    assert goals() == [2, 2, 12, 12]
