"""Drawing one batch from several shards.

Rows are first split among the shards by their current mass. Only then does each shard use its candidates: tying a row
to its candidate's shard would keep the old split.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from replay_core.client.shard_pool import tag, untag
from replay_core.engine.calls import Ask, Candidates, Drawn, Standing
from replay_core.kernels.sample_info import KEY, PROBABILITY, SIZE
from replay_core.limits import SHARD_SHIFT
from replay_core.storage.reading import Block

_NO_ROWS = np.empty(0, np.int64)


def shares_of(standings: Mapping[int, Standing]) -> dict[int, float]:
    """Each shard's chance of supplying a row: by priority mass or, where there is none, by size."""
    by_mass = any(standing.mass > 0 for standing in standings.values())
    weights = {shard: standing.mass if by_mass else standing.size for shard, standing in standings.items()}
    total = sum(weights.values())
    return {shard: weight / total for shard, weight in weights.items() if weight > 0}


def make_global(info: np.ndarray, shard: int, share: float, size: int) -> None:
    info[KEY], info[SIZE] = tag(info[KEY], shard), size
    info[PROBABILITY].view(np.float64)[:] *= share


class Split:
    """One table's rows, divided among the shards that can give them, which must be enough."""

    def __init__(self, ask: Ask, standings: Mapping[int, Standing], ordered: bool, random: np.random.Generator) -> None:
        self._ask, self._ordered, self._random = ask, ordered, random
        self._size = sum(standing.size for standing in standings.values())
        able = {shard: standing for shard, standing in standings.items() if standing.drawable}
        self._shares = shares_of(able)
        mass = sum(standing.mass for standing in able.values())
        least = min((standing.least for standing in able.values() if standing.least), default=0.0)
        self._floor = self._size * least / mass if mass else 0.0
        counts = dict.fromkeys(able, 0)
        while left := ask.rows - sum(counts.values()):
            open_shards = {shard: each for shard, each in able.items() if counts[shard] < each.drawable}
            for shard, count in self._divide(left, shares_of(open_shards)).items():
                counts[shard] = min(counts[shard] + count, able[shard].drawable)
        self._ahead = self._divide(ask.ahead, self._shares) if ask.ahead else {}
        self._rows, self.asks = self._place(counts)
        self.is_scarce = sum(standing.drawable for standing in able.values()) < 2 * ask.rows

    def _divide(self, rows: int, shares: Mapping[int, float]) -> dict[int, int]:
        return dict(zip(shares, self._random.multinomial(rows, list(shares.values())).tolist()))

    def _place(self, counts: Mapping[int, int]) -> tuple[dict[int, np.ndarray], dict[int, Ask]]:
        """Give each shard its rows of the batch, at random, and where possible those of its own candidates."""
        ask, held = self._ask, self._ask.held
        order = np.arange(ask.rows) if self._ordered else self._random.permutation(ask.rows)
        kept = dict.fromkeys(counts, _NO_ROWS)
        if held is not None:
            owners = np.where(held.keys > 0, held.keys >> SHARD_SHIFT, -1)[order]
            kept = {shard: order[owners == shard][:count] for shard, count in counts.items()}
            order = self._random.permutation(np.setdiff1d(order, np.concatenate(list(kept.values())), True))
        rows, asks = {}, {}
        for shard, count in counts.items():
            missing = count - len(kept[shard])
            rows[shard], order = np.concatenate([kept[shard], order[:missing]]), order[missing:]
            own = Candidates(untag(held.keys[kept[shard]]), held.stamp[shard]) if held and len(kept[shard]) else None
            if count or self._ahead.get(shard):
                asks[shard] = Ask(ask.table, count, own, self._ahead.get(shard, 0), admitted=True, lease=ask.lease)
        return rows, asks

    def piece(self, shard: int, drawn: Drawn) -> Drawn:
        """One shard's reply, with global keys, probabilities and sizes."""
        share = 1.0 if self._ordered else self._shares.get(shard, drawn.info.shape[1] / self._ask.rows)
        make_global(drawn.info, shard, share, self._size)
        return dataclasses.replace(drawn, floor=self._floor)

    def join(self, parts: Mapping[int, Drawn]) -> Drawn:
        """The batch, out of the `piece` of every shard that was asked."""
        info, read = np.empty((5, self._ask.rows), np.int64), {}
        for shard, drawn in parts.items():
            info[:, self._rows[shard]] = drawn.info
            read[shard] = self._rows[shard] if drawn.places is None else self._rows[shard][drawn.places]
        places = np.sort(np.concatenate(list(read.values())))
        blocks = [
            block.moved(np.searchsorted(places, read[shard]))
            for shard, drawn in parts.items()
            for block in filter(len, drawn.data)
        ]
        guesses = {shard: drawn.ahead for shard, drawn in parts.items() if drawn.ahead is not None}
        keys = np.concatenate([_NO_ROWS, *(tag(guess.keys, shard) for shard, guess in guesses.items())])
        stamps = {shard: guess.stamp for shard, guess in guesses.items()}
        ahead = Candidates(self._random.permutation(keys), stamps) if 0 < len(keys) == self._ask.ahead else None
        return Drawn(info, blocks, None if len(places) == self._ask.rows else places, 0.0, self._floor, ahead)


def concatenate(pieces: Sequence[Drawn]) -> Drawn:
    blocks: list[Block] = []
    start = 0
    for piece in pieces:
        rows = np.arange(start, start + piece.info.shape[1])
        blocks += [block.moved(rows) for block in piece.data if len(block)]
        start += len(rows)
    return Drawn(np.concatenate([piece.info for piece in pieces], axis=1), blocks, None, 0.0, pieces[-1].floor)


def shuffle(drawn: Drawn, random: np.random.Generator) -> Drawn:
    """A whole batch with its rows in random order."""
    places = random.permutation(drawn.info.shape[1])
    info = np.empty_like(drawn.info)
    info[:, places] = drawn.info
    return Drawn(info, [block.moved(places) for block in drawn.data], None, 0.0, drawn.floor)


def cut(drawn: Drawn, start: int, stop: int) -> Drawn:
    """Some consecutive rows of a whole batch."""
    blocks = []
    for block in drawn.data:
        rows = np.arange(len(block)) if block.rows is None else block.rows
        if (inside := (rows >= start) & (rows < stop)).any():
            lengths = {index: each[inside] for index, each in block.lengths.items()}
            blocks.append(
                Block(block.signature, [array[inside] for array in block.arrays], lengths, rows[inside] - start)
            )
    return Drawn(np.ascontiguousarray(drawn.info[:, start:stop]), blocks, None, 0.0, drawn.floor)
