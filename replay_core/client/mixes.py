"""Batches from several tables: how the rows are shared out, and whether the tables can share a batch."""

import math
from collections.abc import Collection, Mapping, Sequence

from replay_core.client.hindsight import transition_of
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.limits import check_float, check_int
from replay_core.protocol import calls
from replay_core.protocol.calls import NO_KEYS, Need
from replay_core.spec.kinds import Sequences, Transitions, default_view_of
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.views import Hindsight, parse_view
from replay_core.waiting import Deadline


def shape_of(shares: Mapping[str, float], batch_size: int | Sequence[int] | None) -> tuple[int, ...]:
    """The leading axes of a batch. Without a `batch_size`, the shares are rows."""
    if batch_size is None:
        if not shares:
            raise InvalidInputError("a draw needs a table and a batch_size, or a dict of tables and their rows")
        batch_size = sum(check_int(f"the rows from {name!r}", rows, 0) for name, rows in shares.items())
    axes = batch_size if isinstance(batch_size, Sequence) and batch_size else [batch_size]
    return tuple(check_int("batch_size", axis) for axis in axes)


def split_rows(shares: Mapping[str, float], minibatch: int, *, may_round: bool) -> dict[str, int]:
    """Each table's rows. If it `may_round`, the rows that are left over go to the largest remainders."""
    weights = {name: check_float(f"the share of {name!r}", share) for name, share in shares.items()}
    if not (total := sum(weights.values())):
        raise InvalidInputError(f"a mix needs a table whose share is above 0, got {dict(shares)}")
    exact = {name: minibatch * weight / total for name, weight in weights.items()}
    if not may_round and any(abs(rows - round(rows)) > 1e-6 for rows in exact.values()):
        raise InvalidInputError(f"the shares {dict(shares)} do not split a minibatch of {minibatch} into whole rows")
    counts = {name: math.floor(rows) for name, rows in exact.items()}
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[: minibatch - sum(counts.values())]:
        counts[name] += 1
    return counts


def signature_in_view(client: ClientState, table: str, view: str, deadline: Deadline) -> Signature | None:
    """The signature of the rows that a table gives under a view. None while it cannot tell."""
    if not view:
        return client.rules(table, deadline).signature
    for block in client.backend.run(calls.fetch(table, NO_KEYS, view), deadline).data:
        return transition_of(block.signature) if isinstance(parse_view(view), Hindsight) else block.signature
    return None


def check_mix(
    client: ClientState, tables: Sequence[str], drawn: Collection[str], view: str, deadline: Deadline
) -> set[str]:
    """Refuse tables that differ in their fields, n or gamma. Returns those whose items were cut when written.

    It blocks until each table that is `drawn` from has been written to, which tells what it holds.
    A table whose share is 0 counts once it has been written to, since a schedule may come to it.
    """
    infos = {table: client.rules(table, deadline, refresh=True).info for table in tables}
    for table in drawn:
        while not _tells_kind(infos[table]):
            if not view:  # declared signatures may tell at once
                _check_fields({name: client.rules(name, deadline).signature for name in drawn})
            client.backend.await_rows(Need(table, 1), f"table {table!r} is empty", deadline, in_mix=True)
            infos = {name: client.rules(name, deadline, refresh=True).info for name in tables}
    infos = {table: info for table, info in infos.items() if _tells_kind(info)}
    of_items = {table for table, info in infos.items() if info.steps is None}
    shown = parse_view(view)
    if view and len(of_items) == len(infos):  # none can make the view, so only a writer's record shows that it is there
        for table, info in infos.items():
            if not isinstance(shown, Transitions) or info.transitions != Transitions(shown.n_step, shown.gamma):
                raise InvalidInputError(
                    f"view= needs a table of rc.Steps in the mix, and the items of {table!r} were cut when written"
                )
    elif of_items and isinstance(shown, Sequences) and shown.whole:
        raise InvalidInputError(f"whole=True needs rc.Steps, and the windows of {min(of_items)!r} may be padded")
    _check_fields({name: signature_in_view(client, name, "" if name in of_items else view, deadline) for name in infos})
    _check_returns({table: _returns_of(info, view) for table, info in infos.items()})
    return of_items


def _tells_kind(info: TableInfo) -> bool:
    """Whether the table shows what it holds. A table of items knows their returns only while it has some."""
    return info.steps is not None or info.size > 0


def _check_fields(signatures: dict[str, Signature | None]) -> None:
    known = [(table, signature) for table, signature in signatures.items() if signature]
    for table, signature in known[1:]:
        if (conflict := known[0][1].conflict(signature)) and signature.conflict(known[0][1]):
            raise SignatureError(f"table {table!r} cannot be mixed with {known[0][0]!r}: {conflict}")


def _returns_of(info: TableInfo, view: str) -> Transitions | None:
    """The n and gamma of a table's rows. None if they have no return, or if `insert` has given them."""
    if info.steps is None:
        return info.transitions
    default = default_view_of(info.steps)
    shown = parse_view(view) if view else default
    if isinstance(shown, Hindsight):
        return Transitions(1, default.gamma if shown.gamma is None else shown.gamma)
    return Transitions(shown.n_step, shown.gamma) if isinstance(shown, Transitions) else None


def _check_returns(returns: dict[str, Transitions | None]) -> None:
    known = {table: (each.n_step, each.gamma) for table, each in returns.items() if each}
    if len(set(known.values())) > 1:
        gives = ", ".join(f"{table!r} gives n_step={n} and gamma={gamma}" for table, (n, gamma) in known.items())
        raise InvalidInputError(
            f"the tables of a mix must give the same returns, but {gives}. Tables of rc.Steps give any, with "
            "view=rc.Transitions(n_step, gamma); other tables give those that they were written with"
        )
