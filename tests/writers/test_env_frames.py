"""Frames come back exactly, whatever they show, and cost little."""

import numpy as np
import pytest

import replay_core as rc
from tests.writers.counters import contents, single, table


def stored_bytes(frames, kind=None, **options):
    count = len(frames) - 1
    with rc.local([table()]) as client:
        with single(client, kind or rc.Transitions(), **options) as writer:
            writer.reset(frames[0])
            writer.steps(np.zeros(count, int), frames[1:], *np.zeros((3, count)))
        got = contents(client)["next_obs"]
        np.testing.assert_array_equal(got if got.shape == frames[1:].shape else got[:, -1], frames[1:])
        return client.info("t").bytes


def noise(count, shape=(84, 84), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def bands(count, width, seed=0):
    """Unrelated frames, each with runs of one colour."""
    return noise(count, (96 * 96 // width,), seed).repeat(width, 1).reshape(count, 96, 96)


@pytest.mark.parametrize("shape", [(84, 84), (64, 64, 3), (41, 41), (16, 16)])
@pytest.mark.parametrize("depth", [None, 4])
def test_noise_costs_at_most_two_percent_more_than_raw(shape, depth):
    frames, kind = noise(100, shape), rc.Transitions(frame_stack=depth)
    assert frames.nbytes < stored_bytes(frames, kind) <= 1.02 * stored_bytes(frames, kind, compress=False)


@pytest.mark.parametrize("plain", [1, 3, 33, 34, 35, 80])
def test_noise_after_plain_frames(plain):
    frames = np.concatenate([bands(plain, 512), noise(5, (96, 96)), bands(plain, 32), noise(5, (96, 96), seed=1)])
    assert stored_bytes(frames) < frames.nbytes


def test_frames_that_have_little_in_common_still_shrink_on_their_own():
    frames = bands(200, 48)
    assert stored_bytes(frames) < 0.25 * frames.nbytes


def test_a_sprite_over_changing_scenery_costs_a_fraction():
    frames = noise(4).repeat(100, 0)
    for time, frame in enumerate(frames):
        frame[time % 80 : time % 80 + 4, 8:12] = 255
    assert stored_bytes(frames) < 0.06 * frames.nbytes


def test_other_fields_are_compressed_when_named():
    depths = np.ones((100, 40, 40), np.float32)
    depths[np.arange(100), np.arange(100) % 40] = np.nan
    assert stored_bytes(depths, compress=["obs"]) < 0.1 * depths.nbytes < depths.nbytes < stored_bytes(depths)
