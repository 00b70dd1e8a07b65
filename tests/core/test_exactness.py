"""Read-ahead must not show in the distribution of batches, even when priorities follow from the batches.

Each drawn row is turned into a point within its item's share of [0, 1), under the distribution that holds at the
hand-over. If the draws are exact, the points are independent and uniform, whatever came before.
"""

import numpy as np
import pytest
from scipy import stats

import replay_core as rc

ROWS, STEPS, CAPACITY, EXPONENT = 32, 400, 200, 0.8


class World:
    """Changes a table as a learner and its actors would, and keeps a copy of its priorities."""

    def __init__(self, client, scenario):
        self.client, self.scenario, self.random = client, scenario, np.random.default_rng(0)
        self.priorities = {}  # by key, least recently changed first, which lines up what read-ahead could get wrong
        self.changed, self.numbers = set(), {}
        self.insert(CAPACITY)

    def some_priorities(self, count, step=0):
        if self.scenario == "all zero" and step % 8 < 6:
            return np.zeros(count)
        return self.random.lognormal(0, 1.5, count)

    def note(self, keys, priorities):
        for key, priority in zip(keys.tolist(), priorities.tolist()):
            if self.priorities.get(key) != priority:
                self.priorities.pop(key, None)
                self.priorities[key] = priority
                self.changed.add(key)

    def insert(self, count, step=0):
        numbers, priorities = len(self.numbers) + np.arange(count), self.some_priorities(count, step)
        keys = self.client.insert("t", numbers, priorities=priorities)
        self.numbers.update(zip(keys.tolist(), numbers.tolist()))
        self.note(keys, priorities)
        for key in sorted(self.priorities)[:-CAPACITY]:
            del self.priorities[key]

    def advance(self, step, drawn, update):
        self.changed = set()
        if self.scenario == "all zero" and step % 8 == 0:
            drawn = np.array(list(self.priorities))
        priorities = self.some_priorities(len(drawn), step)
        update(drawn, priorities)
        self.note(drawn, priorities)
        if self.scenario == "clear" and step % 10 == 9:
            self.client.clear("t")
            self.priorities.clear()
            self.insert(CAPACITY // 2)
        elif self.scenario != "updates":
            self.insert(10, step)

    def points(self, batch):
        weights = np.array(list(self.priorities.values())) ** EXPONENT
        chances = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
        place = {key: index for index, key in enumerate(self.priorities)}
        at = [place[key] for key in batch.info.key.tolist()]
        assert batch.data.tolist() == [self.numbers[key] for key in batch.info.key.tolist()]
        np.testing.assert_allclose(batch.info.probability, chances[at], rtol=1e-9)
        return np.cumsum(chances)[at] - self.random.random(len(at)) * chances[at]


def p_value(world, draw, update):
    points = []
    for step in range(STEPS):
        batch = draw()
        points.append(world.points(batch))
        world.advance(step, batch.info.key, update)
    return stats.chisquare(np.histogram(points, 25, (0, 1))[0]).pvalue


def table():
    return rc.Table("t", CAPACITY, sampler=rc.Prioritized(EXPONENT), seed=0)


each_scenario = pytest.mark.parametrize("scenario", ["updates", "eviction", "all zero", "clear"])


@each_scenario
def test_read_ahead_is_exact(serve, scenario):
    client = serve(table())
    world = World(serve.another(client), scenario)
    with client.loader("t", ROWS, prefetch=True) as loader:
        assert p_value(world, loader.__next__, loader.update_priorities) > 1e-3
        assert 0.2 < loader.hit_rate < 0.9  # both the candidates and their replacements were put to the test


@each_scenario
@pytest.mark.parametrize("rule", ["keep if both are unchanged", "redraw only what changed"])
def test_the_same_test_tells_the_right_rule_from_the_obvious_one(scenario, rule):
    with rc.local([table()]) as client:
        world, candidates = World(client, scenario), None

        def is_unchanged(keys):
            return np.array([key in world.priorities and key not in world.changed for key in keys.tolist()])

        def draw():
            nonlocal candidates
            keys = client.sample("t", ROWS).info.key
            if candidates is not None:
                keep = is_unchanged(candidates) & (is_unchanged(keys) | (rule == "redraw only what changed"))
                keys = np.where(keep, candidates, keys)
            candidates = client.sample("t", ROWS).info.key
            return client.get("t", keys)

        p = p_value(world, draw, lambda keys, priorities: client.update_priorities("t", keys, priorities))
    assert p < 1e-12 if rule == "redraw only what changed" else p > 1e-3
