"""What a loader's next batch will look like, found out without a draw."""

import numpy as np

from replay_core.client import batches
from replay_core.client.draw_plan import DrawPlan
from replay_core.client.mixes import signature_in_view
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.protocol import calls
from replay_core.protocol.sample_info import INFO_LINES
from replay_core.spec.batch import Batch, MixedInfo
from replay_core.spec.signature import Signature
from replay_core.spec.views import View, describe_view
from replay_core.storage.batches.reading import ColumnBlock
from replay_core.waiting import Deadline


def next_signature(client: ClientState, plan: DrawPlan, view: View | None, deadline: Deadline) -> Signature | None:
    """The signature of a row, from the table in which the most axes may vary. None if no table can tell yet."""
    views = _views_by_table(client, plan, view, deadline)
    known = filter(None, (signature_in_view(client, table, text, deadline) for table, text in views.items()))
    return max(known, key=lambda each: sum(field.shape.count(None) for field in each.fields), default=None)


def example(client: ClientState, plan: DrawPlan, view: View | None, stored: bool, deadline: Deadline) -> Batch | None:
    """As `Loader.example`, or None if no table can give one yet."""

    def stack(lines: np.ndarray, blocks: list[ColumnBlock], shown: View | None) -> Batch:
        info = batches.info_of(lines)
        described = MixedInfo(*info, np.zeros(plan.total, np.int32)) if plan.is_mixed else info
        declared = batches.declared_by(client, plan.tables, view, deadline) if plan.is_packed else None
        return batches.stack(described, blocks, shown, plan.shape, declared)

    if not stored and (signature := next_signature(client, plan, view, deadline)):
        shapes = [[1 if length is None else length for length in field.shape] for field in signature.fields]
        zeros = [np.zeros((plan.total, *shape), field.dtype) for shape, field in zip(shapes, signature.fields)]
        return stack(np.zeros((INFO_LINES, plan.total), np.int64), [ColumnBlock(signature, zeros)], None)
    for table, text in _views_by_table(client, plan, view, deadline).items():
        try:
            keys = client.backend.run(calls.keys(table, "", np.full(plan.total, -1)), deadline)
        except InvalidInputError:  # it is empty
            continue
        found = client.backend.run(calls.fetch(table, keys, text), deadline)
        if found.places is None:  # or else the item has just left
            return stack(found.info, found.data, view if text else None)
    return None


def _views_by_table(client: ClientState, plan: DrawPlan, view: View | None, deadline: Deadline) -> dict[str, str]:
    """The view in which each table is read now. In a mix, items that were cut when written already have its shape."""
    client.backlog.deliver(deadline)
    views = {}
    for table in plan.tables:
        info = client.rules(table, deadline, refresh=True).info
        views[table] = "" if plan.is_mixed and info.steps is None and info.num_inserted else describe_view(view)
    return views
