"""Dividing a batch's rows among shards, and joining what they give.

Rows are first split among the shards by their current mass. Only then does each shard use its candidates: tying a row
to its candidate's shard would keep the old split.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from replay_core.client.sharded.keys import tag, untag
from replay_core.client.sharded.tables import Statuses
from replay_core.limits import SHARD_SHIFT
from replay_core.protocol.calls import NO_KEYS, Candidates, SampleRequest, SampleResult
from replay_core.protocol.sample_info import INFO_LINES, KEY, PROBABILITY, SIZE, floor_of
from replay_core.spec.selectors import Recent, Selector
from replay_core.spec.views import parse_view
from replay_core.storage.batches.reading import ColumnBlock, read
from replay_core.storage.items.packed import NO_INT32, PackedItems

_NO_INFO = np.empty((INFO_LINES, 0), np.int64)
_INTERLEAVE_BYTES = 2**18


def samplers_of(sampler: Selector | None, statuses: Statuses) -> dict[int, Recent]:
    """For `Recent`, each shard's own, which counts a share in proportion to the shard's size. Otherwise empty."""
    if not isinstance(sampler, Recent) or not (size := sum(status.size for status in statuses.values())):
        return {}
    return {shard: sampler.scaled(status.size / size) for shard, status in statuses.items()}


def shares_of(statuses: Statuses) -> dict[int, float]:
    """Each shard's chance of supplying a row: by its sampler's total weight or, where there is none, by its items."""
    weights: dict[int, float] = {shard: status.mass for shard, status in statuses.items() if status.mass > 0}
    weights = weights or {shard: status.population for shard, status in statuses.items() if status.population}
    total = sum(weights.values())
    return {shard: weight / total for shard, weight in weights.items()}


class RowSplit:
    """One table's rows, divided among the shards that can give them, which must be enough.

    Attributes:
        requests: For each shard that gives rows or candidates.
        is_scarce: The shards could not give a second such batch.
    """

    def __init__(
        self,
        request: SampleRequest,
        statuses: Statuses,
        sampler: Selector,
        random: np.random.Generator,
    ) -> None:
        """`sampler` is the one that chooses the rows: the request's, or else the table's."""
        self._request = request
        self._statuses = statuses
        self._ordered = sampler.is_ordered
        self._random = random
        able = self._able = {shard: status for shard, status in statuses.items() if status.drawable}
        shares = self._shares = shares_of(able)
        self.is_scarce = sum(status.drawable for status in able.values()) < 2 * request.rows
        counts = dict.fromkeys(able, 0)
        while True:
            for shard, count in self._divide(request.rows - sum(counts.values()), shares).items():
                counts[shard] = min(counts[shard] + count, able[shard].drawable)
            if sum(counts.values()) == request.rows:
                break
            shares = shares_of({shard: each for shard, each in able.items() if counts[shard] < each.drawable})
        ahead = self._divide(request.ahead, self._shares) if request.ahead else {}
        self._rows, held = self._place(counts)
        samplers = samplers_of(sampler, statuses)
        self.requests = {
            shard: request._replace(
                rows=count,
                held=held.get(shard),
                ahead=ahead.get(shard, 0),
                want_floor=False,
                admitted=True,
                sampler=samplers.get(shard, request.sampler),
            )
            for shard, count in counts.items()
            if count or ahead.get(shard)
        }

    def _divide(self, rows: int, shares: Mapping[int, float]) -> dict[int, int]:
        return dict(zip(shares, self._random.multinomial(rows, list(shares.values())).tolist()))

    def _place(self, counts: Mapping[int, int]) -> tuple[dict[int, np.ndarray], dict[int, Candidates]]:
        """Give each shard its rows of the batch at random. Where possible, those of its own candidates come first."""
        request = self._request
        order = np.arange(request.rows) if self._ordered else self._random.permutation(request.rows)
        kept = dict.fromkeys(counts, NO_KEYS)
        held = {}
        if request.held is not None:
            keys, stamps = request.held
            owners = np.where(keys > 0, keys >> SHARD_SHIFT, -1)[order]
            kept = {shard: order[owners == shard][:count] for shard, count in counts.items()}
            held = {shard: Candidates(untag(keys[own]), stamps[shard]) for shard, own in kept.items() if len(own)}
            order = self._random.permutation(np.setdiff1d(order, np.concatenate(list(kept.values())), True))
        rows = {}
        for shard, count in counts.items():
            fresh = order[: count - len(kept[shard])]
            order = order[len(fresh) :]
            rows[shard] = np.concatenate([kept[shard], fresh]) if shard in held else fresh
        return rows, held

    def join(self, parts: Mapping[int, SampleResult]) -> SampleResult:
        """The batch, out of the replies to `requests`."""
        request = self._request
        rows = [self._rows[shard] for shard in parts]
        shares = [1.0 if self._ordered else self._shares.get(s, len(self._rows[s]) / request.rows) for s in parts]
        statuses = self._statuses.values()
        size = sum(status.size for status in statuses)
        drawn = join(parts, rows, request.rows, shares, size, request.view, has_all_info=True)
        drawn.population = 1 if self._ordered else sum(status.population for status in statuses)
        if request.want_floor:
            least = min((status.least for status in self._able.values() if status.least), default=0.0)
            drawn.floor = floor_of(drawn.population, sum(status.mass for status in self._able.values()), least)
        if request.ahead:
            guesses = {shard: part.ahead for shard, part in parts.items() if part.ahead is not None}
            keys = np.concatenate([NO_KEYS, *(tag(guess.keys, shard) for shard, guess in guesses.items())])
            if len(keys) == request.ahead:
                stamps = {shard: guess.stamp for shard, guess in guesses.items()}
                drawn.ahead = Candidates(self._random.permutation(keys), stamps)
        return drawn


def join(
    parts: Mapping[int, SampleResult],
    rows: Sequence[np.ndarray],
    count: int,
    shares: Sequence[float],
    size: int,
    view: str,
    has_all_info: bool = False,
) -> SampleResult:
    """The shards' results as that of one table of this `size`. Each was asked for its `rows` among `count`.

    `shares` are their chances of supplying a row. A draw `has_all_info`, also of the rows whose data it leaves out.
    """
    filled = [own if part.places is None else own[part.places] for own, part in zip(rows, parts.values())]
    sources, places = _sources_of(filled, count)
    widths = [part.info.shape[1] for part in parts.values()]
    info = np.concatenate([_NO_INFO, *(part.info for part in parts.values())], axis=1)
    info[KEY] = tag(info[KEY], np.array(list(parts), np.int64).repeat(widths))
    info[SIZE] = size
    info[PROBABILITY].view(np.float64)[:] *= np.array(shares).repeat(widths)
    info = info.take(_sources_of(rows, count)[0] if has_all_info and places is not None else sources, axis=1)

    has_keys = view and getattr(parse_view(view), "keys", False)
    if places is None and not has_keys and (whole := _read_as_one([part.data for part in parts.values()], sources)):
        return SampleResult(info, whole)
    blocks = []
    for (shard, part), own in zip(parts.items(), filled):
        for block in filter(len, read(part.data.open()) if isinstance(part.data, PackedItems) else part.data):
            if has_keys:  # those of a window's steps
                keys = block.arrays[block.signature.names.index("key")]
                np.copyto(keys, tag(keys, shard), where=keys != 0)
            blocks.append((block, own))
    whole = _interleave([block for block, _ in blocks], sources)
    moved = (block.moved(own if places is None else places.searchsorted(own)) for block, own in blocks)
    return SampleResult(info, whole or list(moved), places)


def _sources_of(rows: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """For each of these rows in order, its place among them laid end to end. And the rows, unless they are all."""
    joined = np.concatenate([NO_KEYS, *rows])
    sources = np.empty(count, np.int64)
    sources[joined] = np.arange(len(joined))
    if len(joined) == count:
        return sources, None
    joined.sort()
    return sources[joined], joined


def _read_as_one(packs: Sequence[PackedItems], sources: np.ndarray) -> list[ColumnBlock] | None:
    """Read items that came packed in the same layouts together, in their final order. None for any others."""
    if not all(isinstance(each, PackedItems) and each.layouts == packs[0].layouts for each in packs):
        return None
    lengths = np.concatenate([each.lengths for each in packs])
    data = np.concatenate([each.data for each in packs])
    return read(PackedItems(packs[0].layouts, NO_INT32, len(lengths), lengths, data).open().select(sources))


def _interleave(blocks: Sequence[ColumnBlock], sources: np.ndarray) -> list[ColumnBlock] | None:
    """Small blocks of one fixed shape as one. It copies twice, which for them costs less than placing each."""
    if not blocks:
        return None
    signature = blocks[0].signature
    if signature.ragged or signature.nbytes * len(sources) > _INTERLEAVE_BYTES:
        return None
    if not all(block.signature is signature and block.is_plain and block.rows is None for block in blocks):
        return None
    fields = zip(*(block.arrays for block in blocks))
    return [ColumnBlock(signature, [np.concatenate(field).take(sources, axis=0) for field in fields])]
