"""Writes the checkpoint in `tests/reverb/checkpoint/`. With real Reverb, from the project's root:

python -m tests.reverb.oracle.checkpoint
"""

import shutil
from pathlib import Path

import numpy as np

from tests.reverb.oracle.support import serving, table

FOLDER = Path(__file__).parents[1] / "checkpoint"


def tables(reverb):
    ratio = reverb.rate_limiters.SampleToInsertRatio(2, 2, 30)
    return [table(reverb, "replay", limiter=ratio), reverb.Table.queue("q", 10)]


def fill(client):
    with client.trajectory_writer(4) as writer:
        writer.configure(("obs",), num_keep_alive_refs=4, max_chunk_length=3)
        for step in range(12):
            writer.append({"obs": np.full(500, step, np.float32), "done": step == 11, "text": "é" * 20 * step})
            if step >= 3:
                obs, done, text = (writer.history[name] for name in ("obs", "done", "text"))
                writer.create_item("replay", step, [obs[-4:], done[-1], text[-2:]])
    with client.writer(3, delta_encoded=True) as writer:
        for value in (200, 3, 255):
            writer.append(
                [np.full(2, value, np.uint8), -value, np.full(1, -value), np.full(2, value, np.float16), np.zeros(0)]
            )
        writer.create_item("q", 3, 0.5)
    client.insert(7, {"q": 2.0})


if __name__ == "__main__":
    import reverb

    with serving(reverb, *tables(reverb)) as client:
        fill(client)
        shutil.copytree(client.checkpoint(), FOLDER, dirs_exist_ok=True)
