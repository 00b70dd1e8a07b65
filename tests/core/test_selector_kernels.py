"""The sum tree, the extremes, the heaps and the weights, each against a plain twin."""

import bisect
import itertools

import numpy as np
import pytest

import replay_core as rc
from replay_core.engine.index import mutation, sampling
from replay_core.protocol import sample_info

SIZES = [1, 6, 7, 15, 63, 300, 700, 5000]  # around the edges of blocks, and up to five levels deep


def churn(sampler, size, new_priorities):
    """Yields the client and its live table after each of a series of random changes."""
    random = np.random.default_rng(size)
    with rc.local([rc.Table("t", size, sampler=sampler, remover=rc.Uniform(), seed=size)]) as client:
        for _ in range(30):
            count = int(np.ceil(size ** random.random()))
            client.insert("t", np.zeros(count), priorities=new_priorities(random, count))
            keys = client.keys("t")
            chosen = random.choice(keys, int(np.ceil((3 * size) ** random.random())))
            client.update_priorities("t", chosen, new_priorities(random, len(chosen)))
            client.delete("t", random.choice(keys[1:], len(keys) // 8))
            yield client, client._backend._engine.tables["t"]


def whole_numbers(random, count):
    return random.integers(0, 1000, count) * (random.random(count) < 0.7)


def heavy_tails(random, count):
    return random.lognormal(0, 20, count) * (random.random(count) < 0.7)


def slot_priorities(table):
    items = table.slots.items[: table.state.high]
    return np.where(items["key"] != 0, items["priority"], 0.0)


def splitmix(state):
    while True:
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield ((bits ^ bits >> 31) >> 11) / 2**53


@pytest.mark.parametrize("size", SIZES)
def test_the_sum_tree_draws_what_a_search_of_running_sums_does(size):
    for client, table in churn(rc.Prioritized(1.0), size, whole_numbers):  # whole numbers add up without rounding
        sums = list(itertools.accumulate(slot_priorities(table).tolist()))
        if sums[-1]:
            units = itertools.islice(splitmix(table.state.random), 300)
            slots = [bisect.bisect_right(sums, unit * sums[-1]) for unit in units]
            assert client.sample("t", 300).info.key.tolist() == table.slots.items["key"][slots].tolist()


@pytest.mark.parametrize("size", SIZES)
def test_each_node_of_the_sum_tree_is_the_sum_of_its_leaves(size):
    for _, table in churn(rc.Prioritized(0.6), size, heavy_tails):
        mass, _ = sampling.measure(table.state, False)
        expected = slot_priorities(table) ** 0.6
        assert mass == pytest.approx(expected.sum(), rel=1e-12)
        tree = table.state.sampler.tree
        for start, end in itertools.pairwise(tree.level_starts):
            expected = np.pad(expected, (0, end - start - len(expected)))
            nodes = list(tree.nodes.part(start, end - start))
            np.testing.assert_allclose(nodes, expected, rtol=1e-12)
            expected = expected.reshape(-1, 8).sum(1)
        assert len(expected) == 1


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("new_priorities", [whole_numbers, heavy_tails])
def test_the_extremes_are_the_largest_and_the_smallest_positive_priority(size, new_priorities):
    for client, table in churn(rc.Prioritized(1.0), size, new_priorities):
        for _ in range(3):
            plain = slot_priorities(table)
            _, least = sampling.measure(table.state, True)
            assert mutation.largest_priority(table.state) == plain.max()
            assert least == min(plain[plain > 0], default=0.0)
            if plain.any():  # the hard case: the extremes themselves go
                ends = [plain.argmax(), np.where(plain > 0, plain, np.inf).argmin()]
                client.update_priorities("t", table.slots.items["key"][ends], [np.median(plain), 0])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("sampler, sign", [(rc.MinHeap(), 1), (rc.MaxHeap(), -1)])
def test_a_heap_gives_its_items_in_sorted_order(size, sampler, sign):
    for step, (client, _) in enumerate(churn(sampler, size, whole_numbers)):
        info = client.get("t", client.keys("t")).info
        expected = [key for _, key in sorted(zip(sign * info.priority, info.key))]
        for key in expected[: 3 if step < 29 else None]:
            assert client.sample("t", 1).info.key[0] == key
            client.delete("t", key)


@pytest.mark.parametrize("beta", [0.0, 0.05, 0.4, 1.0, 2.0])
def test_weights_follow_their_formula(beta):
    random = np.random.default_rng(0)
    info, weights = np.zeros((5, 600), np.int64), np.empty(600, np.float32)
    info[sample_info.SIZE] = random.integers(1, 10**6, 600)
    info.view(np.float64)[sample_info.PROBABILITY] = probability = 10 ** random.uniform(-60, 0, 600)
    plain = ((info[sample_info.SIZE] * probability) ** -beta).reshape(-1, 6)
    sample_info.importance(info[sample_info.SIZE], probability, beta, 6, 0.0, weights)
    np.testing.assert_allclose(weights, (plain / plain.max(1, keepdims=True)).ravel(), rtol=1e-5, atol=1e-37)
    sample_info.importance(info[sample_info.SIZE], probability, beta, 6, 1e-61, weights)
    np.testing.assert_allclose(weights, plain.ravel() / 1e-61**-beta, rtol=1e-5, atol=1e-37)
