"""The files that commit 2158061 wrote open whole, and show what they showed then. They are never written again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.checkpoint import step_migration
from tests.compat import specimens, stored, stored_adapters
from tests.compat.processes import Process

FOLDER = Path(__file__).with_name("released-2158061")
CHECKPOINTS = ["checkpoint-00000001.ckpt", "checkpoint-00000002.ckpt"]
EXPORTS = sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.glob("*/exports/*"))


def assert_as_recorded(actual, service, *part):
    stored.assert_as_recorded(actual, FOLDER / service / "expected.npz.xz", *part)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("service", stored.SERVICES)
def test_a_checkpoint_opens(service, checkpoint):
    path = FOLDER / service / "checkpoints" / checkpoint
    assert f"format-{path.read_bytes()[12]}" == service
    with rc.open_checkpoint(path) as client:
        assert_as_recorded(stored.state(client), service, checkpoint)


@pytest.mark.parametrize("service", stored.SERVICES)
def test_a_server_goes_on_in_the_folder(service, tmp_path):
    folder = shutil.copytree(FOLDER / service / "checkpoints", tmp_path / "folder")
    tables, _ = stored.SERVICES[service]
    for _ in range(2):  # the second start has only what today's code saved
        with rc.Server(tables(), checkpoint_dir=folder, keep_checkpoints=1) as server:
            with rc.connect(server.address) as client:
                assert_as_recorded(stored.state(client), service, CHECKPOINTS[-1])
            server.checkpoint()


@pytest.mark.parametrize("service", stored.SERVICES)
def test_a_checkpoint_has_the_steps_that_no_view_showed(service, tmp_path):
    with rc.open_checkpoint(FOLDER / service / "checkpoints") as client:
        for path in (FOLDER / service / "exports").glob("*.npz"):
            rc.export(client, path.stem, tmp_path / path.name)
            assert_as_recorded(
                stored.contents_of_export(tmp_path / path.name, path.stem), service, "exports", path.stem
            )


def test_restored_steps_are_written_to_and_leave_in_their_turn():
    with rc.local(stored.plain_tables(), restore=FOLDER / "format-2" / "checkpoints") as client:
        old = client.keys("vector")
        client.update("vector", old, {"reward": np.arange(len(old))}, view=rc.Transitions())
        assert client.get("vector", old, view=rc.Transitions()).data["reward"].tolist() == list(range(len(old)))
        kind = client.info("vector").steps
        stored.Envs(client, {"vector": kind}, [40], stored.vectors, stored.with_state, first=2000).run(40)
        data = client.get("vector", client.keys("vector")).data
        assert data["obs"]["count"].tolist() == list(range(2000, 2040))


@pytest.mark.parametrize("service", stored.SERVICES)
def test_steps_are_converted_whole_across_the_edges_of_chunks(service, monkeypatch):
    monkeypatch.setattr(step_migration, "MOST_CHUNK_BITS", 1)
    monkeypatch.setattr(step_migration, "_BYTES_AT_ONCE", 500)
    with rc.open_checkpoint(FOLDER / service / "checkpoints") as client:
        assert_as_recorded(stored.state(client), service, CHECKPOINTS[-1])
        for name in client.info():
            client.clear(name)
        assert client.info(name).service_rows == 0


@pytest.mark.parametrize("service", ["format-2", "format-3"])
def test_todays_writers_write_to_restored_tables_as_to_new_ones(service):
    tables, fill = stored.SERVICES[service]
    shown = []
    for restore in (None, FOLDER / service / "checkpoints"):
        with rc.local(tables(), restore=restore) as client:
            for envs in fill(client):
                envs.run(60)
                envs.writer.close()
            names = [name for name, info in client.info().items() if info.steps is not None]
            shown.append(stored.flatten({name: stored.contents(client, name).get("views", {}) for name in names}))
    np.testing.assert_equal(*shown)


def test_variables():
    with rc.open_checkpoint(FOLDER / "format-4" / "checkpoints") as client:
        version, weights = client.latest("weights", timeout=0)
    assert version == 2
    np.testing.assert_equal(weights, {"layers": [np.full((2, 3), 2), np.arange(4)], "name": "policy"})


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_loads(export):
    path = FOLDER / export
    assert_as_recorded(stored.contents_of_export(path, path.stem), path.parts[-3], "exports", path.stem)


@pytest.mark.parametrize(("table", "version"), stored.EXPORTS_IN_EVERY_FORMAT.items())
def test_every_version_of_export_is_there_in_every_format(table, version):
    (path,) = FOLDER.glob(f"*/exports/{table}.parquet")
    assert path.with_suffix(".h5").exists()
    with np.load(path.with_suffix(".npz")) as file:
        assert json.loads(file["replay_core.json"])["version"] == version


def test_pickles_of_views_codecs_and_ragged_batches():
    objects = pickle.loads((FOLDER / "newer.pickle").read_bytes())
    info = objects.pop("info")
    assert info.steps == rc.Steps(horizon=2, mutable="reward")
    assert "pending_steps=" in repr(info)  # reads every field, so one that came later needs a default
    assert [row.tolist() for row in objects.pop("batch").data["tokens"]] == [[1, 2], []]
    assert objects == stored.newer_objects()


@pytest.mark.parametrize("name", ["sampling loader", "shuffling loader", "sampling dataset", "shuffling dataset"])
def test_a_reader_goes_on_from_its_state(name):
    recorded = json.loads((FOLDER / "states.json").read_text())[name]
    with stored.readers(FOLDER) as readers:
        readers[name].load_state_dict(recorded["state"])
        rest = [batch.info.key.tolist() for batch in readers[name]]
    assert len(rest) == len(recorded["rest"]) > 0
    if name.startswith("shuffling"):
        assert rest == recorded["rest"]


@pytest.mark.parametrize("name", ["vectors", "pictures", "hindsight"])
def test_a_stable_baselines3_buffer(name):
    model = stored_adapters.sb3_model(name)
    if name == "vectors":
        model = type(model).load(FOLDER / "sb3" / "vectors.zip", model.get_env())
        assert model.num_timesteps > 0
    model.load_replay_buffer(FOLDER / "sb3" / f"{name}.pkl", truncate_last_traj=False)
    client = model.replay_buffer.client
    assert_as_recorded(stored.state(client), "sb3", name)
    inserted = client.info("replay").num_inserted
    model.learn(24).replay_buffer.flush()
    assert client.info("replay").num_inserted == inserted + 24


def test_a_stable_baselines3_buffer_that_names_a_server():
    recorded = (FOLDER / "sb3" / "address.txt").read_text()
    with rc.Server([rc.Table("replay", 24, sampler=rc.Prioritized())], token=specimens.TOKEN) as server:
        content = (FOLDER / "sb3" / "served.pkl").read_bytes()
        model = stored_adapters.sb3_model("served")
        model.replay_buffer = pickle.loads(content.replace(recorded.encode(), f"127.0.0.1:{server.port:05}".encode()))
        with model.learn(24).replay_buffer.client as client:
            assert client.address.endswith(str(server.port))
            assert client.info("replay").num_sampled > 0


def test_rllibs_checkpoints(tmp_path):
    with Process() as process:
        process.call("tests.compat.stored_adapters:check_rllib", FOLDER / "rllib", tmp_path)
