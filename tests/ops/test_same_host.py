"""What the same-host path adds to gRPC: shared memory for large replies. And gRPC's frames."""

import fcntl
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import replay_core as rc
from replay_core.protocol import channel, forms, framing, shared_memory
from replay_core.protocol.schema import Frame

WIDTH = channel.SHARED_FROM


def shared_kilobytes():
    """How much of this process's memory files it has read."""
    gc.collect()  # earlier tests' mappings must not go between two readings
    regions = Path("/proc/self/smaps").read_text().split("/memfd:replay-core")[1:]
    return sum(int(region.split("Rss:")[1].split()[0]) for region in regions)


def open_memory_files():
    return [path for path in Path("/proc/self/fd").iterdir() if "memfd:replay-core" in os.path.realpath(path)]


@pytest.fixture
def filled():
    with rc.Server([rc.Table("t", 64)]) as server, rc.connect(server.address) as client:
        yield client, client.insert("t", np.repeat(np.arange(64, dtype=np.uint8)[:, None], WIDTH, axis=1))


@pytest.mark.same_host
def test_large_replies_come_through_shared_memory_and_stay_the_callers(filled):
    client, keys = filled
    before, first = shared_kilobytes(), client.get("t", keys[:8]).data
    assert shared_kilobytes() - before >= 8 * WIDTH // 1024
    client.get("t", keys[8:16])
    assert (first == np.arange(8)[:, None]).all()


def test_threads_never_read_each_others_replies(filled):
    client, keys = filled

    def read(index):
        return all((client.get("t", keys[[index] * 4]).data == index).all() for _ in range(100))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(read, range(8)))


@pytest.mark.same_host
def test_a_python_built_without_memory_files_still_shares_memory(monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if name == "memfd_create" or name.startswith("MFD_") or "SEAL" in name:
                monkeypatch.delattr(module, name)
    with rc.Server([rc.Table("t", 4)]) as server, rc.connect(server.address) as client:
        client.insert("t", np.full((1, WIDTH), 7, np.uint8))
        before = shared_kilobytes()
        assert (client.sample("t", 4).data == 7).all()
        assert shared_kilobytes() - before >= 4 * WIDTH // 1024


def test_where_the_system_refuses_memory_files_replies_take_the_socket(monkeypatch):
    monkeypatch.setattr(shared_memory, "_MFD_CLOEXEC", 2**20)  # a flag that no kernel knows
    before = len(open_memory_files())
    with rc.Server([rc.Table("t", 4)]) as server, rc.connect(server.address) as client:
        client.insert("t", np.full((1, WIDTH), 7, np.uint8))
        assert (client.sample("t", 4).data == 7).all()
        assert len(open_memory_files()) <= before


def test_the_server_maps_no_file_that_could_shrink(monkeypatch):
    real = fcntl.fcntl
    monkeypatch.setattr(fcntl, "fcntl", lambda *call: 0 if call[1] == shared_memory._F_ADD_SEALS else real(*call))
    with rc.Server([rc.Table("t", 4)]) as server, rc.connect(server.address) as client:
        client.insert("t", np.full((1, WIDTH), 7, np.uint8))
        before = shared_kilobytes()
        assert (client.sample("t", 4).data == 7).all()
        assert shared_kilobytes() <= before


def test_replies_that_grow_and_shrink_stay_whole(filled):
    client, keys = filled
    for count in (1, 2, 40, 3, 64, 1):
        assert (client.get("t", keys[-count:]).data == np.arange(64 - count, 64)[:, None]).all()


@pytest.mark.parametrize("size", [0, 100, 2**14, 2**14 + 1, 2**20, 3 * framing.PIECE_BYTES + 1])
def test_frames_carry_a_payload_whole(size):
    payload = np.frombuffer(random.Random(size).randbytes(size), np.uint8)
    message, read = framing.from_frames(framing.to_frames(forms.MARK + b"head", [payload]), 2**30)
    assert (message, read.tobytes()) == (forms.MARK + b"head", payload.tobytes())


def test_a_greetings_frame_is_what_every_protocol_reads():
    (frame,) = framing.to_frames(b"head", [])
    assert frame == Frame(message_size=4, piece=b"head").SerializeToString() == b"\x08\x04\x1a\x04head"
    assert framing.from_frames(iter([frame]), 4)[0] == b"head"
