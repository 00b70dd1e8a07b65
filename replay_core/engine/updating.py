"""Updates by key: priorities, written fields, and the ends and renewals of leases."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from replay_core.engine.index import mutation
from replay_core.engine.pieces import has_many_keys, slices
from replay_core.engine.tables import Tables
from replay_core.errors import InvalidInputError
from replay_core.limits import MIN_KEY
from replay_core.protocol.calls import Action, Update
from replay_core.spec.keys import check_priorities


def apply(tables: Tables, updates: Sequence[Update]) -> int:
    """Apply updates, large ones in pieces. Call it without the lock.

    Returns how many keys were live or, for the end of a lease, leased.
    """
    with tables.lock:
        if not has_many_keys(updates):
            return apply_locked(tables, updates)
        checked = [update for update, _ in _plan(tables, updates)]
    count = 0
    for update in checked:
        for rows in slices(len(update.keys)):
            with tables.lock:
                count += apply_locked(tables, [update.select(rows)])
    return count


def _plan(tables: Tables, updates: Sequence[Update]) -> list[tuple[Update, Callable[[], int] | None]]:
    """Check them all, and give each with what writes its fields. NaN and sign were checked where they came in."""
    planned = []
    for update in updates:
        table = tables.live(update.table)
        if table.priority_limit < math.inf:
            check_priorities(update.priorities, table.priority_limit)
        try:
            planned.append((update, table.contents.plan_rewrite(update) if update.action == Action.WRITE else None))
        except InvalidInputError as error:
            if not _is_for_others(tables, update, updates):
                raise table.naming(error) from None
    return planned


def _is_for_others(tables: Tables, update: Update, updates: Sequence[Update]) -> bool:
    """A mix sends its keys to each of its tables, also to one that has none of them and could not be written."""
    is_of_mix = any(each.table != update.table and np.array_equal(each.keys, update.keys) for each in updates)
    return is_of_mix and not tables.live(update.table).look_up(update.keys)[2]


def apply_locked(tables: Tables, updates: Sequence[Update]) -> int:
    is_checked_in_kernel = len(updates) == 1 and updates[0].action == Action.PRIORITIZE
    count = 0
    for update, rewrite in [(updates[0], None)] if is_checked_in_kernel else _plan(tables, updates):
        table = tables.live(update.table)
        if update.action == Action.PRIORITIZE:
            live = table.set_priorities(update.keys, update.priorities)
            if live == mutation.REFUSED:
                check_priorities(update.priorities, table.priority_limit)
                raise table.naming(InvalidInputError(f"keys must be at least {MIN_KEY}, each with a priority"))
            count += live
        elif rewrite is not None:
            count += rewrite()
        elif update.action == Action.ACK:
            count += table.leases.ack(update.keys)
            tables.wake(table)
        elif update.action == Action.NACK:
            count += table.leases.nack(update.keys, update.client)
            tables.wake(table)
        else:
            count += table.leases.renew(update.keys, update.seconds, update.client)
            tables.wake(table, always=True)  # waiters must learn when the new lease expires
    return count
