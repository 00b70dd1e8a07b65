"""A subclass of a selector or a limiter is obeyed, or refused with the reason."""

import contextlib

import numpy as np
import pytest

import replay_core as rc
from tests.compat.processes import Process
from tests.compat.specimens import Warmup
from tests.core.support import eventually, numbers


class SmallBatches(rc.MinSize):
    def drawable(self, counts):
        return min(super().drawable(counts), 2)


class LateStart(rc.MinSize):
    def least_size(self):
        return 5


class Eager(rc.MinSize):
    def drawable(self, counts):
        return 100


class CappedSize(rc.MinSize):
    def room(self, counts):
        return max(3 - counts.size, 0)


class CappedRatio(rc.RateLimiter):
    def __init__(self):
        super().__init__(1, 1, -1000, 1000)

    def room(self, counts):
        return max(3 - counts.size, 0)


class CappedQueue(rc.Queue):
    def room(self, counts):
        return max(3 - counts.size, 0)


class RatioPreset(rc.RateLimiter):
    def __init__(self):
        super().__init__(1, 2, -10, 10)


@pytest.fixture(params=["embedded", "served", "sharded"])
def open_table(request):
    with contextlib.ExitStack() as stack:

        def open_table(limiter, **options):
            tables = [rc.Table("t", 100, limiter=limiter)]
            if request.param == "embedded":
                return stack.enter_context(rc.local(tables, **options))
            address = stack.enter_context(rc.Server(tables, **options)).address
            return stack.enter_context(rc.connect([address] if request.param == "sharded" else address))

        yield open_table


@pytest.mark.parametrize("role", ["sampler", "remover"])
@pytest.mark.parametrize("base", [rc.Selector, rc.Uniform, rc.Prioritized, rc.Fifo, rc.MaxHeap])
def test_a_subclass_of_a_selector_is_refused(role, base):
    with pytest.raises(rc.InvalidInputError, match=rf"{role} must be one of .*Mine.*would ignore a subclass"):
        rc.Table("t", 10, **{role: type("Mine", (base,), {})()})


def test_a_limiter_with_no_built_in_base_is_refused():
    with pytest.raises(rc.InvalidInputError, match=r"derive from MinSize, Queue or RateLimiter, got Mine"):
        rc.Table("t", 10, limiter=type("Mine", (rc.Limiter,), {})())


def test_an_override_of_drawable_is_obeyed(open_table):
    client = open_table(SmallBatches())
    client.insert("t", numbers(10))
    assert len(client.sample("t", 2).info.key) == 2
    assert not client.can_sample("t", 3)
    with pytest.raises(rc.WaitTimeoutError):
        client.sample("t", 3, timeout=0)
    with client.loader("t", 3, prefetch=True, timeout=0) as loader, pytest.raises(rc.WaitTimeoutError):
        next(loader)


def test_an_override_of_least_size_is_obeyed_after_a_restore(open_table, tmp_path):
    with rc.local([rc.Table("t", 100, limiter=LateStart())], checkpoint_dir=tmp_path) as first:
        first.insert("t", numbers(4))
        saved = first.checkpoint()
    client = open_table(LateStart(), restore=saved)
    assert not client.can_sample("t")
    client.insert("t", numbers(1))
    assert client.can_sample("t")


def test_no_limiter_opens_an_empty_table(open_table):
    with pytest.raises(rc.WaitTimeoutError):
        open_table(Eager()).sample("t", 1, timeout=0)


def insert(client):
    client.insert("t", numbers(5), timeout=0)


def write_steps(client):
    with client.env_writer({"t": rc.Transitions()}, autoreset="disabled") as writer:
        writer.reset(np.float32(0))
        for step in range(5):
            writer.step(step, np.float32(step), 1.0, False, False)
        writer.flush(timeout=0.5)


def write_trajectories(client):
    with client.trajectory_writer(1) as writer:
        for step in range(5):
            writer.append({"x": step})
            writer.create_item("t", {"x": writer.history["x"][-1]})
        writer.flush(timeout=0.5)


@pytest.mark.filterwarnings("ignore::replay_core.ReplayWarning")
@pytest.mark.parametrize("write", [insert, write_steps, write_trajectories])
@pytest.mark.parametrize("limiter", [CappedSize(), CappedRatio(), CappedQueue(100)], ids=repr)
def test_an_override_of_room_is_obeyed(open_table, limiter, write):
    client = open_table(limiter)
    with pytest.raises(rc.WaitTimeoutError):
        write(client)
    assert eventually(lambda: client.info("t").size) == 3


def test_a_client_learns_the_name_of_a_custom_limiter_and_the_settings_of_a_preset():
    tables = [rc.Table("custom", 10, limiter=CappedQueue(5)), rc.Table("preset", 10, limiter=Warmup())]
    with rc.Server(tables) as server, rc.connect(server.address) as client:
        assert client.info("custom").limiter.name == "CappedQueue"
        assert client.info("custom").limiter.most_items(10) == 5
        assert client.info("preset").limiter == rc.MinSize(3)


def split_among_ray_shards():
    """In a process with Ray's loopback settings."""
    import replay_ray
    from replay_ray._splitting import part_of

    custom = rc.Table("t", 10, limiter=CappedSize())
    with pytest.raises(rc.InvalidInputError, match=r"CappedSize overrides.*num_shards=1"):
        replay_ray.serve([custom], num_shards=2)
    assert part_of(custom, 0, 1).limiter == CappedSize()
    return part_of(rc.Table("t", 10, limiter=RatioPreset()), 0, 2).limiter


def test_ray_splits_a_preset_and_refuses_to_split_an_override():
    with Process() as process:
        assert process.call("tests.compat.test_subclasses:split_among_ray_shards") == rc.RateLimiter(1, 1, -5, 5)
