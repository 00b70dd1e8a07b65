"""Shuffled batches of a LeRobot video dataset, two frames and 50 actions each: from a table, and from the files.

    python -m benchmarks.lerobot [--root ROOT] [--baseline lerobot|pyav]

Without a root it writes a version 3 dataset of one camera, coded as LeRobot does: AV1 with a key frame every 2 frames.
The baseline is LeRobot's dataset class in a DataLoader with a worker for each core. Without LeRobot it is
a seek and decode with PyAV, on a thread for each core. LeRobot gives float32 images, so against it ours are converted
too. Prints one line of JSON, with medians of interleaved rounds.
"""

import argparse
import importlib.util
import json
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import replay_core as rc

FPS = 30
CHUNK = 50
BATCH = 64
CAMERA = "observation.images.top"
CORES = len(os.sched_getaffinity(0))


def write_dataset(root, episodes, steps, height, width):
    random = np.random.default_rng(0)
    total = episodes * steps
    (video := root / "videos" / CAMERA / "chunk-000" / "file-000.mp4").parent.mkdir(parents=True)
    scene = random.integers(0, 200, (height // 8, width // 8 + 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(video), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.height = height
        stream.width = width
        for index in range(total):
            image = scene[:, index % 64 :][:, :width] + random.integers(0, 8, (height, width, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    index = np.arange(total)
    vectors = {
        name: pa.FixedSizeListArray.from_arrays(random.random(total * 14, np.float32), 14)
        for name in ("observation.state", "action")
    }
    scalars = {
        "timestamp": (index % steps / FPS).astype(np.float32),
        "frame_index": index % steps,
        "episode_index": index // steps,
        "index": index,
        "task_index": index * 0,
    }
    starts = np.arange(episodes) * steps
    described = {"episode_index": np.arange(episodes), "dataset_from_index": starts, "dataset_to_index": starts + steps}
    for name in ("data", f"videos/{CAMERA}"):
        described.update({f"{name}/chunk_index": starts * 0, f"{name}/file_index": starts * 0})
    described[f"videos/{CAMERA}/from_timestamp"] = starts / FPS
    for folder, columns in {"data": {**vectors, **scalars}, "meta/episodes": described}.items():
        (root / folder / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(columns), root / folder / "chunk-000" / "file-000.parquet")
    pd.DataFrame({"task_index": [0]}, index=["look"]).to_parquet(root / "meta" / "tasks.parquet")
    features = {name: {"dtype": "float32", "shape": [14]} for name in vectors}
    features.update({name: {"dtype": column.dtype.name, "shape": [1]} for name, column in scalars.items()})
    features[CAMERA] = {"dtype": "video", "shape": [height, width, 3]}
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "total_episodes": episodes,
        "total_frames": total,
        "total_tasks": 1,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features,
    }
    (root / "meta" / "info.json").write_text(json.dumps(info))


def lerobot_batches(root):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    info = json.loads((root / "meta" / "info.json").read_bytes())
    offsets = {key: [-1 / info["fps"], 0] for key in info["features"] if key.startswith("observation.")}
    offsets["action"] = [step / info["fps"] for step in range(CHUNK)]
    dataset = LeRobotDataset("local/benchmark", root=root, delta_timestamps=offsets)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    loader = torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=CORES, persistent_workers=True)
    return f"LeRobotDataset ({dataset.video_backend})", lambda: iter(loader)


def pyav_batches(root):
    """For the dataset that `write_dataset` makes. The actions are in memory, and each thread keeps the video open."""
    actions = np.stack(pq.read_table(root / "data")["action"].to_numpy())
    random = np.random.default_rng(0)
    opened = threading.local()

    def two_frames(index):
        if not hasattr(opened, "video"):
            opened.video = av.open(str(next(root.rglob("*.mp4"))))
        stream = opened.video.streams.video[0]
        opened.video.seek(int((index - 0.75) / FPS / stream.time_base), stream=stream)
        frames = (frame for frame in opened.video.decode(stream) if frame.time > (index - 1.5) / FPS)
        return [next(frames).to_ndarray(format="rgb24") for _ in range(2)]

    def batches():
        with ThreadPoolExecutor(CORES) as pool:
            while True:
                chosen = random.integers(1, len(actions) - CHUNK, BATCH)
                yield np.array(list(pool.map(two_frames, chosen))), actions[chosen[:, None] + np.arange(CHUNK)]

    return "PyAV seek and decode", batches


def table_batches(client, as_float):
    with client.loader("demos", BATCH, view=rc.Window({"obs": [-1, 0], "action": range(CHUNK)})) as loader:
        for _, data in loader:
            images = data["obs"]["images"].values()
            yield [np.multiply(each, np.float32(1 / 255)) if as_float else each for each in images], data["action"]


def seconds_a_batch(start_batches, count):
    """From the start of an iterator, so that no batch was made while the other side was timed."""
    began = time.perf_counter()
    batches = start_batches()
    for _ in range(count):
        next(batches)
    return (time.perf_counter() - began) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, help="a LeRobot dataset of your own; needs LeRobot")
    parser.add_argument("--baseline", choices=["lerobot", "pyav"])
    parser.add_argument("--episodes", type=int, default=6)
    parser.add_argument("--size", type=int, nargs=2, default=[240, 320], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batches", type=int, default=10, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    uses_lerobot = options.baseline != "pyav" and (options.baseline or importlib.util.find_spec("lerobot"))
    if options.root and not uses_lerobot:
        parser.error("--root needs LeRobot as the baseline")
    with tempfile.TemporaryDirectory() as scratch:
        root = options.root or Path(scratch)
        if options.root is None:
            write_dataset(root, options.episodes, 200, *options.size)
        baseline, their_batches = lerobot_batches(root) if uses_lerobot else pyav_batches(root)
        with rc.open_dataset(root) as dataset:
            frames = dataset.num_rows
        client = rc.local([rc.Table("demos", frames), rc.Table("warm", frames)])
        rc.load(client, "warm", root, item=rc.Steps(), split="0:1")  # kernels and imports are no part of the load
        began = time.perf_counter()
        rc.load(client, "demos", root, item=rc.Steps())
        load_seconds = time.perf_counter() - began
        sides = {"ours": lambda: table_batches(client, bool(uses_lerobot)), "theirs": their_batches}
        times = {name: [] for name in sides}
        for _ in range(options.rounds + 1):
            for name, start_batches in sides.items():
                times[name].append(seconds_a_batch(start_batches, options.batches))
        ours, theirs = (statistics.median(each[1:]) for each in times.values())
        result = {
            "baseline": baseline,
            "frames": frames,
            "load_s": round(load_seconds, 2),
            "table_mb": round(client.info("demos").bytes / 1e6, 1),
            "table_ms_a_batch": round(1000 * ours, 1),
            "baseline_ms_a_batch": round(1000 * theirs, 1),
            "ratio": round(theirs / ours, 1),
        }
        print(json.dumps(result))
        client.close()


if __name__ == "__main__":
    main()
