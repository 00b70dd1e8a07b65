"""Writers, datasets and adapters over shards."""

import numpy as np
import pytest

import replay_core as rc


def play(writer, envs, steps):
    """Each observation is its env's number and the step. No episode ends."""

    def observe(step):
        return np.stack([np.arange(envs), np.full(envs, step)], 1)

    writer.reset(observe(0))
    for step in range(steps):
        writer.step(np.zeros(envs, int), observe(step + 1), np.ones(envs), np.zeros(envs, bool), np.zeros(envs, bool))
        if step % 7 == 0:
            writer.flush()


def everything(client, table):
    return client.get(table, client.keys(table)).data


def test_an_envs_steps_stay_together_in_every_table(shards):
    service = shards(rc.Table("t", 1000), rc.Table("s", 1000), count=3)
    items = {"t": rc.Transitions(frame_stack=2), "s": rc.Sequences(4, stride=1, pad=False)}
    with service.client.env_writer(items, num_envs=6, autoreset="next_step") as writer:
        play(writer, 6, 30)
    assert service.sizes("t") == [60] * 3 and service.sizes("s") == [54] * 3
    owned = []
    for part in service.parts:
        steps, windows = everything(part, "t"), everything(part, "s")["obs"]
        owned += set(steps["obs"][:, -1, 0])
        assert set(windows[:, 0, 0]) == set(steps["obs"][:, -1, 0]) and (np.diff(windows, axis=1) == [0, 1]).all()
        assert (steps["next_obs"][:, 0] == steps["obs"][:, 1]).all()
    assert sorted(owned) == list(range(6))


def test_one_env_fills_every_shard_and_its_own_client_sees_its_steps(shards):
    service = shards(rc.Table("t", 80), count=3)
    with service.client.env_writer({"t": rc.Transitions()}, num_envs=1, autoreset="next_step") as writer:
        play(writer, 1, 210)
        assert service.client.sample("t", 1).info.table_size == 210
    assert service.sizes() == [70] * 3
    assert sorted(everything(service.client, "t")["obs"][:, 1]) == list(range(210))


def test_a_writer_overflows_into_the_queues_that_have_room(shards):
    service = shards(rc.Table.queue("t", 20))
    with service.client.env_writer({"t": rc.Transitions()}, num_envs=3, autoreset="next_step", timeout=20) as writer:
        play(writer, 3, 13)
    assert len({tuple(obs) for obs in service.client.sample("t", 39, timeout=0).data["obs"]}) == 39


def test_a_trajectory_writer(shards):
    service = shards(rc.Table("t", 80))
    with service.client.trajectory_writer(3) as writer:
        for step in range(102):
            writer.append({"x": step})
            if step >= 2:
                writer.create_item("t", {"window": writer.history["x"][-3:]})
    assert service.sizes() == [50, 50]
    assert sorted(everything(service.client, "t")["window"].tolist()) == [[i, i + 1, i + 2] for i in range(100)]


@pytest.mark.parametrize("item", [None, rc.Transitions()], ids=["rows", "steps"])
def test_a_dataset_can_fill_the_whole_service_past_a_ratio_and_be_exported(shards, tmp_path, item):
    service = shards(rc.Table("t", 333, limiter=rc.SampleToInsertRatio(1, 1, 2)), count=3)
    steps = np.arange(999, dtype=np.float32)
    source = {
        "observations": steps, "next_observations": steps + 1, "actions": steps, "rewards": steps,
        "terminals": steps % 9 == 8,
    }  # fmt: skip
    assert rc.load(service.client, "t", source, item=item) == 999
    assert service.sizes() == [333] * 3
    rc.export(service.client, "t", tmp_path / "all.npz")
    with rc.local([rc.Table("t", 999)]) as copy:
        rc.load(copy, "t", tmp_path / "all.npz")
        assert sorted(everything(copy, "t")["reward" if item else "rewards"]) == steps.tolist()


def test_the_framework_adapters_are_fresh_across_shards(shards):
    import replay_jax
    import replay_tf
    import replay_torch

    service = shards(rc.Table("t", 10, sampler=rc.Prioritized(1)))
    keys = service.client.insert("t", np.arange(2, dtype=np.int32), priorities=[1, 0])
    for make in (replay_torch.ReplayDataset, replay_jax.ReplayIterator, replay_tf.replay_dataset):
        for step, (info, data) in zip(range(4), make(service.addresses, "t", 4, prefetch=True)):
            assert np.asarray(data).tolist() == [step % 2] * 4
            service.client.update_priorities("t", keys, 1)
            assert service.client.update_priorities("t", info.key, 0) == 4  # the shard's bits survive the framework
