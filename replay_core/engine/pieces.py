"""Cutting calls with very many rows into pieces, between which other calls have the engine's lock."""

import time
from collections.abc import Iterator, Sequence

from replay_core.protocol.calls import Update

MOST_ROWS_AT_ONCE = 2**15  # a call with more goes in pieces
PIECE_ROWS = 2**13


def let_others_in() -> None:
    """Pause between two pieces. Locks are not fair: without a pause, no waiter would get its turn."""
    time.sleep(1e-4)


def slices(count: int) -> Iterator[slice]:
    """The pieces of so many rows: at least one, with a pause between two."""
    if count <= MOST_ROWS_AT_ONCE:
        yield slice(None)
        return
    yield slice(PIECE_ROWS)
    for start in range(PIECE_ROWS, count, PIECE_ROWS):
        let_others_in()
        yield slice(start, start + PIECE_ROWS)


def has_many_keys(updates: Sequence[Update]) -> bool:
    for update in updates:  # `any` would slow every draw
        if len(update.keys) > MOST_ROWS_AT_ONCE:
            return True
    return False
