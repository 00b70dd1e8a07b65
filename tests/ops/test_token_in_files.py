"""A client's token goes with it to other processes, and into no file."""

import base64
import copy
import json
import multiprocessing
import pickle
import zipfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import replay_core as rc
from tests.core.support import LONG, run_python

TOKEN = "open-sesame"
LOAD = """
import pickle, sys, replay_core as rc
try:
    print(pickle.loads(open(sys.argv[1], "rb").read()).info("replay").size)
except rc.AuthenticationError:
    print("refused")
"""


@pytest.fixture
def client(monkeypatch):
    monkeypatch.delenv("REPLAY_CORE_TOKEN", raising=False)
    with rc.Server([rc.Table("replay", 99)], token=TOKEN) as server, rc.connect(server.address, token=TOKEN) as client:
        yield client


@pytest.mark.parametrize("sharded", [False, True])
def test_a_pickle_holds_no_token_and_a_load_takes_the_variables(client, tmp_path, monkeypatch, sharded):
    saved = rc.connect([client.address], token=TOKEN) if sharded else client
    (tmp_path / "client").write_bytes(pickle.dumps(saved))
    assert TOKEN.encode() not in (tmp_path / "client").read_bytes()
    assert run_python(LOAD, tmp_path / "client") == "refused\n"
    monkeypatch.setenv("REPLAY_CORE_TOKEN", TOKEN)
    assert run_python(LOAD, tmp_path / "client") == "0\n"
    assert TOKEN.encode() not in pickle.dumps(rc.connect(client.address))


def test_copies_within_the_process_keep_the_token(client, monkeypatch):
    copies = [pickle.loads(pickle.dumps(client))]
    monkeypatch.setenv("REPLAY_CORE_TOKEN", "that-of-another-service")
    for each in [*copies, copy.copy(client), copy.deepcopy([client])[0]]:
        with each:
            assert each.info("replay").size == 0


def insert_and_pickle(client):
    client.insert("replay", np.arange(1))
    return pickle.dumps(client)


def test_spawned_processes_get_the_token_and_leave_it_out_of_their_pickles(client, monkeypatch):
    monkeypatch.setenv("REPLAY_CORE_TOKEN", "that-of-another-service")
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=insert_and_pickle, args=(client,))
    child.start()
    child.join(5 * LONG)
    with ProcessPoolExecutor(1, context) as pool:
        assert TOKEN.encode() not in pool.submit(insert_and_pickle, client).result(5 * LONG)
    assert client.info("replay").size == 2


def read_and_save(dataset, path):
    import torch

    torch.save(dataset, path)
    return [batch.data.tolist() for batch in dataset]


def test_a_torch_dataset_works_in_a_child_and_is_saved_without_the_token(client, tmp_path):
    from replay_torch import ReplayDataset

    client.insert("replay", [7])
    with ReplayDataset(client, "replay", 2, num_batches=1) as dataset:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(read_and_save, dataset, tmp_path / "child.pt").result(5 * LONG) == [[7, 7]]
        assert read_and_save(copy.deepcopy(dataset), tmp_path / "copy.pt") == [[7, 7]]
    for path in tmp_path.iterdir():
        assert client.address.encode() in path.read_bytes()
        assert TOKEN.encode() not in path.read_bytes()


def test_stable_baselines3_saves_no_token(client, tmp_path, monkeypatch):
    from tests.compat.stored_adapters import sb3_model

    model = sb3_model("served", address=client).learn(4)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    model.replay_buffer.close()
    with zipfile.ZipFile(tmp_path / "model.zip") as file:
        described = file.read("data")
    options = base64.b64decode(json.loads(described)["replay_buffer_kwargs"][":serialized:"])
    for content in described, options, (tmp_path / "buffer.pkl").read_bytes():
        assert client.address.encode() in content
        assert TOKEN.encode() not in content
    monkeypatch.setattr("replay_core.client.tokens._references", {})  # as in another process
    monkeypatch.setenv("REPLAY_CORE_TOKEN", TOKEN)
    loaded = type(model).load(tmp_path / "model.zip", model.get_env())
    assert loaded.replay_buffer.size() == 4
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    assert loaded.replay_buffer.size() == 4
