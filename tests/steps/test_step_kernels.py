"""Damaged steps, in a request or in a checkpoint, are refused or are safe to use."""

import contextlib
import json
import random
import shutil
import struct
import zlib

import numpy as np
import pytest

import replay_core as rc
from replay_core.checkpoint import files
from replay_core.engine.engine import Engine
from replay_core.spec.views import describe_view
from replay_core.storage.batches.delivery import read
from tests.ops import wire
from tests.ops.mangling import mangle_bytes, mangle_json
from tests.steps.test_step_model import Run
from tests.steps.test_step_services import FORMAT_2

TABLE = rc.Table("t", 12, sampler=rc.Prioritized())
VIEWS = [
    rc.Transitions(n_step=3),
    rc.Sequences(4, burn_in=2, across_episodes=True),
    rc.Window({"obs": [-3, 5], "action": [0]}),
    rc.Hindsight(achieved="obs/goal", desired="obs/wanted", reward=np.equal),
]
pytestmark = pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")


def play(client):
    run = Run(3)
    run.has_pixels = True
    run.has_text = False
    run.kind = run.model.kind = rc.Steps(horizon=2, mutable="extras", frame_stack={"pixels": 2})
    run.open(client)
    for _ in range(8):
        run.step()
        client.can_sample("t")
    keys = client.keys("t")
    client.delete("t", keys[:1])
    client.sample("t", 3, view=VIEWS[2])
    view = rc.Sequences(2)
    client.update("t", keys[:2], {"extras/state": np.ones((2, 2, 2))}, view=view, mask=np.ones((2, 2)))
    return run


def read_all_and_clear(engine):
    for view in VIEWS:
        with contextlib.suppress(rc.InvalidInputError):  # a field may have another name by now
            engine.fetch("t", engine.keys("t"), describe_view(view), read)
    engine.clear("t")
    assert engine.store.state.live == 0


def test_mangled_requests(monkeypatch, caplog):
    with monkeypatch.context() as patch, rc.Server([TABLE]) as server, rc.connect(server.address) as client:
        requests, _ = wire.record_traffic(patch)
        play(client).close()
    rng = random.Random(0)
    refused = []
    for _ in range(150):
        engine = Engine([TABLE])
        refused += wire.replay_mangled(engine, requests, 0.4, rng)
        read_all_and_clear(engine)
    assert 0.05 < np.mean(refused) < 0.8 and "a request failed" not in caplog.text


@pytest.mark.parametrize("is_old", [False, True])
def test_mangled_checkpoints(tmp_path, is_old):
    if is_old:
        shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)
    else:
        with rc.local([TABLE]) as client:
            run = play(client)
            client.checkpoint(tmp_path)
            run.close()
    path = tmp_path / "checkpoint-00000001.ckpt"
    whole = path.read_bytes()
    end = 24 + struct.unpack_from("<Q", whole, 16)[0]
    segment = tmp_path / "rows-00000001.seg"
    blobs = segment.read_bytes()
    opened = 0
    for seed in range(600):
        rng = random.Random(seed)
        manifest = json.loads(whole[24:end])
        body = mangle_bytes(whole[end:], rng) if seed % 4 < 2 else whole[end:]
        segment.write_bytes(mangle_bytes(blobs, rng) if seed % 4 == 2 else blobs)
        manifest["segments"][0]["crc32"] = zlib.crc32(segment.read_bytes())
        if seed % 4 == 3:
            manifest["tables"][0]["steps"] = mangle_json(manifest["tables"][0]["steps"], rng)
        path.write_bytes(b"".join(files.checkpoint_parts(manifest, [np.frombuffer(body, np.uint8)])))
        with contextlib.suppress(rc.CheckpointError), rc.open_checkpoint(path) as client:
            opened += 1
            read_all_and_clear(client._backend._engine)
    assert 100 < opened < 500
