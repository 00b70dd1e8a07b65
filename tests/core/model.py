"""A table in plain Python: what the engine must compute."""

from dataclasses import dataclass

import replay_core as rc

_ORDER = {
    rc.Fifo: lambda item: item.key,
    rc.Lifo: lambda item: -item.key,
    rc.MinHeap: lambda item: (item.priority, item.key),
    rc.MaxHeap: lambda item: (-item.priority, item.key),
}


@dataclass
class Item:
    key: int
    number: int
    text: str
    priority: float
    times: int = 0

    @property
    def nbytes(self):
        return 8 + 4 + len(self.text.encode())  # the number, the reference to the text, and the text


def is_random(selector):
    return type(selector) not in _ORDER


class Model:
    """Where a selector is random, the model is told what the engine chose, and checks that it could have."""

    def __init__(self, config):
        self.config, self.items = config, {}
        self.inserted = self.sampled = self.removed = self.unique = self.nbytes = 0

    def chances(self, selector):
        """The probability of each key that the selector may choose."""
        if not is_random(selector):
            return {min(self.items.values(), key=_ORDER[type(selector)]).key: 1.0}
        weights = {}
        if isinstance(selector, rc.Prioritized):
            weights = {key: item.priority**selector.exponent for key, item in self.items.items() if item.priority}
        weights = weights or dict.fromkeys(self.items, 1.0)
        total = sum(weights.values())
        return {key: weight / total for key, weight in weights.items()}

    def default_priority(self):
        return max((item.priority for item in self.items.values()), default=1.0)

    def fits(self, count=0, nbytes=0):
        limit = self.config.max_bytes
        return len(self.items) + count <= self.config.max_size and (limit is None or self.nbytes + nbytes <= limit)

    def insert(self, item, survivors):
        self.items[item.key] = item
        self.inserted += 1
        self.nbytes += item.nbytes
        while not self.fits():
            victims = [key for key in self.chances(self.config.remover) if key not in survivors]
            assert victims, "the engine evicted too little, or what the remover cannot choose"
            # Of all orders in which these may have gone, smallest first is the last to get within `max_bytes`.
            self.delete(min(victims, key=lambda key: self.items[key].nbytes))

    def draw(self, key):
        """Count one draw, and return the item and the probability that it had."""
        probability, item = self.chances(self.config.sampler)[key], self.items[key]
        self.sampled += 1
        self.unique += item.times == 0
        item.times += 1
        if item.times == self.config.max_times_sampled:
            self.delete(key)
        return item, probability

    def can_sample(self, rows):
        times = self.config.max_times_sampled
        return bool(self.items) and (times is None or sum(times - item.times for item in self.items.values()) >= rows)

    def update(self, key, priority):
        if key in self.items:
            self.items[key].priority = priority
        return key in self.items

    def delete(self, key):
        item = self.items.pop(key, None)
        if item is not None:
            self.removed += 1
            self.nbytes -= item.nbytes
        return item is not None

    def clear(self):
        for key in list(self.items):
            self.delete(key)
        self.unique = 0
