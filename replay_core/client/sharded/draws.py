"""Drawing one batch from several shards.

Rows are first split among the shards by their current mass. Only then does each shard use its candidates: tying a row
to its candidate's shard would keep the old split.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from replay_core.client.sharded.pool import tag, untag
from replay_core.limits import SHARD_SHIFT
from replay_core.protocol.calls import Candidates, SampleRequest, SampleResult, TableStatus
from replay_core.protocol.sample_info import INFO_LINES, KEY, PROBABILITY, SIZE
from replay_core.storage.reading import Block

_NO_ROWS = np.empty(0, np.int64)


def shares_of(statuses: Mapping[int, TableStatus]) -> dict[int, float]:
    """Each shard's chance of supplying a row: by priority mass or, where there is none, by size."""
    by_mass = any(status.mass > 0 for status in statuses.values())
    weights = {shard: status.mass if by_mass else status.size for shard, status in statuses.items()}
    total = sum(weights.values())
    return {shard: weight / total for shard, weight in weights.items() if weight > 0}


def make_global(info: np.ndarray, shard: int, share: float, size: int) -> None:
    info[KEY] = tag(info[KEY], shard)
    info[SIZE] = size
    info[PROBABILITY].view(np.float64)[:] *= share


class Split:
    """One table's rows, divided among the shards that can give them, which must be enough."""

    def __init__(
        self, request: SampleRequest, statuses: Mapping[int, TableStatus], ordered: bool, random: np.random.Generator
    ) -> None:
        self._request = request
        self._ordered = ordered
        self._random = random
        self._size = sum(status.size for status in statuses.values())
        able = {shard: status for shard, status in statuses.items() if status.drawable}
        self._shares = shares_of(able)
        mass = sum(status.mass for status in able.values())
        least = min((status.least for status in able.values() if status.least), default=0.0)
        self._floor = self._size * least / mass if mass else 0.0
        counts = dict.fromkeys(able, 0)
        while left := request.rows - sum(counts.values()):
            open_shards = {shard: each for shard, each in able.items() if counts[shard] < each.drawable}
            for shard, count in self._divide(left, shares_of(open_shards)).items():
                counts[shard] = min(counts[shard] + count, able[shard].drawable)
        self._ahead = self._divide(request.ahead, self._shares) if request.ahead else {}
        self._rows, self.requests = self._place(counts)
        self.is_scarce = sum(status.drawable for status in able.values()) < 2 * request.rows

    def _divide(self, rows: int, shares: Mapping[int, float]) -> dict[int, int]:
        return dict(zip(shares, self._random.multinomial(rows, list(shares.values())).tolist()))

    def _place(self, counts: Mapping[int, int]) -> tuple[dict[int, np.ndarray], dict[int, SampleRequest]]:
        """Give each shard its rows of the batch, at random, and where possible those of its own candidates."""
        request = self._request
        held = request.held
        order = np.arange(request.rows) if self._ordered else self._random.permutation(request.rows)
        kept = dict.fromkeys(counts, _NO_ROWS)
        if held is not None:
            owners = np.where(held.keys > 0, held.keys >> SHARD_SHIFT, -1)[order]
            kept = {shard: order[owners == shard][:count] for shard, count in counts.items()}
            order = self._random.permutation(np.setdiff1d(order, np.concatenate(list(kept.values())), True))
        rows = {}
        requests = {}
        for shard, count in counts.items():
            missing = count - len(kept[shard])
            rows[shard] = np.concatenate([kept[shard], order[:missing]])
            order = order[missing:]
            own = Candidates(untag(held.keys[kept[shard]]), held.stamp[shard]) if held and len(kept[shard]) else None
            if count or self._ahead.get(shard):
                requests[shard] = SampleRequest(
                    request.table,
                    count,
                    own,
                    self._ahead.get(shard, 0),
                    admitted=True,
                    lease=request.lease,
                    view=request.view,
                )
        return rows, requests

    def piece(self, shard: int, drawn: SampleResult) -> SampleResult:
        """One shard's reply, with global keys, probabilities and sizes."""
        share = 1.0 if self._ordered else self._shares.get(shard, drawn.info.shape[1] / self._request.rows)
        make_global(drawn.info, shard, share, self._size)
        return dataclasses.replace(drawn, floor=self._floor)

    def join(self, parts: Mapping[int, SampleResult]) -> SampleResult:
        """The batch, out of the `piece` of every shard that was asked."""
        info = np.empty((INFO_LINES, self._request.rows), np.int64)
        read = {}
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
        ahead = Candidates(self._random.permutation(keys), stamps) if 0 < len(keys) == self._request.ahead else None
        return SampleResult(
            info, blocks, None if len(places) == self._request.rows else places, 0.0, self._floor, ahead
        )


def concatenate(pieces: Sequence[SampleResult]) -> SampleResult:
    blocks: list[Block] = []
    start = 0
    for piece in pieces:
        rows = np.arange(start, start + piece.info.shape[1])
        blocks += [block.moved(rows) for block in piece.data if len(block)]
        start += len(rows)
    return SampleResult(np.concatenate([piece.info for piece in pieces], axis=1), blocks, None, 0.0, pieces[-1].floor)


def shuffle(drawn: SampleResult, random: np.random.Generator) -> SampleResult:
    """A whole batch with its rows in random order."""
    places = random.permutation(drawn.info.shape[1])
    info = np.empty_like(drawn.info)
    info[:, places] = drawn.info
    return SampleResult(info, [block.moved(places) for block in drawn.data], None, 0.0, drawn.floor)


def cut(drawn: SampleResult, start: int, stop: int) -> SampleResult:
    """Some consecutive rows of a whole batch."""
    blocks = []
    for block in drawn.data:
        rows = np.arange(len(block)) if block.rows is None else block.rows
        if (inside := (rows >= start) & (rows < stop)).any():
            blocks.append(block.select(inside, rows[inside] - start))
    return SampleResult(np.ascontiguousarray(drawn.info[:, start:stop]), blocks, None, 0.0, drawn.floor)
