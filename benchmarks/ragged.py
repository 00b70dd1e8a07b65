"""Ragged items beside fixed ones of the same bytes, and coded photos beside the bare decoder. Embedded.

    python -m benchmarks.ragged [--rounds 15]

Prints lines of JSON. The subjects of a comparison take turns, and each time is the median of the rounds.

Ragged: 256 items of int32 tokens and a reward, with lengths uniform from 1 to twice the mean. The fixed items go in as
one array, by `insert`, and also as a list, by `insert_items`. All tables are full, so inserts evict.

Photos: 224 x 224 crops of matplotlib's sample photo, with Gaussian noise of deviation 2. A batch is 256 distinct ones.
The bare decoder fills a ready array from the same files, on as many threads.
"""

import argparse
import functools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg
from matplotlib import cbook

import replay_core as rc
from replay_core.storage.coding import count_threads

ROWS = 256
SIDE = 224
PHOTOS = 1024


def microseconds(calls, rounds, repeats):
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append(1e6 * (time.perf_counter() - started) / repeats)
    return {name: round(statistics.median(each[1:]), 1) for name, each in times.items()}


def ragged(mean, rounds):
    random = np.random.default_rng(0)
    halves = random.integers(1, 2 * mean, ROWS // 2)
    lengths = random.permutation(np.concatenate([halves, 2 * mean - halves]))
    rewards = random.random(ROWS, np.float32)
    fixed = {"tokens": random.integers(0, 50_000, (ROWS, mean), np.int32), "reward": rewards}
    packed = {**fixed, "tokens": rc.Ragged(fixed["tokens"].reshape(-1), np.append(0, np.cumsum(lengths)))}
    fixed_items, ragged_items = (
        [{"tokens": tokens.copy(), "reward": reward} for tokens, reward in zip(batch["tokens"], rewards)]
        for batch in (fixed, packed)
    )
    tables = [
        rc.Table(name, 16 * ROWS, signature={"tokens": rc.Field((length,), "int32"), "reward": rc.Field((), "float32")})
        for name, length in (("fixed", mean), ("ragged", None))
    ]
    with rc.local(tables) as client:
        calls = {
            "fixed_insert": lambda: client.insert("fixed", fixed),
            "ragged_insert": lambda: client.insert("ragged", packed),
            "fixed_insert_items": lambda: client.insert_items("fixed", fixed_items),
            "ragged_insert_items": lambda: client.insert_items("ragged", ragged_items),
            "fixed_sample": lambda: client.sample("fixed", ROWS),
            "ragged_sample": lambda: client.sample("ragged", ROWS, packed=True),
        }
        times = microseconds(calls, rounds, 40)
    ratios = {call: times[f"ragged_{call}"] / times[f"fixed_{call}"] for call in ("insert", "insert_items", "sample")}
    ratios["insert_items_to_fixed_insert"] = times["ragged_insert_items"] / times["fixed_insert"]
    return {"mean_tokens": mean, "us": times, "ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}


def noisy_photos():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = simplejpeg.decode_jpeg(file.read())
    random = np.random.default_rng(0)
    photos = np.empty((PHOTOS, SIDE, SIDE, 3), np.uint8)
    for out in photos:
        top, left = (random.integers(length - SIDE) for length in photo.shape[:2])
        noise = 2 * random.standard_normal(out.shape, np.float32)
        out[:] = (photo[top : top + SIDE, left : left + SIDE] + noise).round().clip(0, 255)
    return photos


def frames(rounds):
    photos = noisy_photos()
    files = [simplejpeg.encode_jpeg(photo, 90, colorsubsampling="420") for photo in photos[:ROWS]]
    out = np.empty_like(photos[:ROWS])
    threads = count_threads()

    def decode_from(first):
        for row in range(first, ROWS, threads):
            simplejpeg.decode_jpeg(files[row], buffer=out[row])

    codecs = {"jpeg": rc.Jpeg(90), "zstd": rc.Zstd()}
    result = {"threads": threads}
    with rc.local([rc.Table(name, PHOTOS) for name in codecs]) as client, ThreadPoolExecutor(threads) as pool:
        calls = {"bare_jpeg": lambda: list(pool.map(decode_from, range(threads)))}
        for name, codec in codecs.items():
            started = time.perf_counter()
            keys = client.insert(name, {"camera": photos}, compress={"camera": codec})
            result[f"{name}_insert_us_a_frame"] = round(1e6 * (time.perf_counter() - started) / PHOTOS)
            result[f"{name}_times_smaller"] = round(photos.nbytes / client.info(name).bytes, 2)
            calls[name] = functools.partial(client.get, name, keys[:ROWS])
        times = microseconds(calls, rounds, 3)
    return {**result, "batch_us": times, "jpeg_to_bare": round(times["jpeg"] / times["bare_jpeg"], 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    for mean in (64, 512, 4096):
        print(json.dumps(ragged(mean, rounds)), flush=True)
    print(json.dumps(frames(rounds)))


if __name__ == "__main__":
    main()
