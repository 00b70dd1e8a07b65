"""Rows that a shard has used up for a batch that failed, and is too old to take back."""

import functools
import itertools

from replay_core.client.handover import Handover
from replay_core.client.sharded.draws import cut
from replay_core.errors import warn
from replay_core.protocol.calls import SampleResult


class Leftovers:
    """They are the only copy of their items, so they go into the client's next batch."""

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[str, SampleResult]] = {}  # by a number that gives their order
        self._numbers = itertools.count()

    def count(self, table: str) -> int:
        return sum(piece.info.shape[1] for name, piece in self._pieces.copy().values() if name == table)

    def keep_on_failure(self, table: str, piece: SampleResult, handover: Handover) -> None:
        self._keep_on_failure(next(self._numbers), table, piece, handover)

    def _keep_on_failure(self, number: int, table: str, piece: SampleResult, handover: Handover) -> None:
        keep = functools.partial(self._pieces.setdefault, number, (table, piece))
        handover.on_failure(keep)
        if handover.failed:  # a thread that calls a shard can outlive its caller
            keep()

    def take(self, table: str, rows: int, handover: Handover) -> list[SampleResult]:
        """Up to `rows` rows, oldest first."""
        taken = []
        for number, (name, piece) in sorted(self._pieces.copy().items()):
            if name != table or not rows or self._pieces.pop(number, None) is None:
                continue
            size = piece.info.shape[1]
            if size > rows:
                self._pieces[next(self._numbers)] = table, cut(piece, rows, size)
                piece = cut(piece, 0, rows)
            self._keep_on_failure(number, table, piece, handover)
            taken.append(piece)
            rows -= piece.info.shape[1]
        return taken

    def forget(self, table: str) -> None:
        for number, (name, _) in self._pieces.copy().items():
            if name == table:
                self._pieces.pop(number, None)

    def close(self) -> None:
        for table in {name for name, _ in self._pieces.copy().values()}:
            count = self.count(table)
            self.forget(table)
            warn(f"{count} items were taken from {table!r} for a batch that was never completed")
