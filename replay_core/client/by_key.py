"""Reading and writing items by their keys, the general way. A call that repeats is noted, so that it can be bound."""

import functools
from typing import Any

import numpy as np

from replay_core.client import batches
from replay_core.client.field_updates import as_field_update
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError, NotFoundError
from replay_core.gate import gated
from replay_core.protocol import calls
from replay_core.protocol.calls import Action, SampleResult, Update
from replay_core.spec.batch import Batch
from replay_core.spec.keys import as_keys
from replay_core.spec.kinds import Sequences
from replay_core.spec.views import View, Window, describe_view
from replay_core.storage.batches.reading import empty_block


@gated
def get(client: ClientState, table: str, keys: Any, view: View | None, packed: bool, timeout: float | None) -> Batch:
    """As `Client.get`."""
    found = fetch_live(client, table, keys, view, timeout)
    if not packed and (bound := client.bound_calls(table, keys, None)):
        bound.note_by_key((table, describe_view(view), len(keys), ()))
    if not found.data and view is None:
        signature = client.rules(table, client.begin(f"get from {table!r}", timeout)).signature
        found.data = [empty_block(signature)] if signature else []
    return stack(client, table, found, view, packed, timeout)


def fetch_live(client: ClientState, table: str, keys: Any, view: View | None, timeout: float | None) -> SampleResult:
    """The items with these keys, which must all be live."""
    keys = as_keys(keys)
    found = client.run("get from", table, calls.fetch(table, keys, describe_view(view)), timeout)
    if found.places is not None:
        dead = np.delete(keys, found.places)
        raise NotFoundError(f"table {table!r} has no item with key {dead[0]} ({len(dead)} of the keys are not live)")
    return found


@gated
def stack(
    client: ClientState, table: str, found: SampleResult, view: View | None, packed: bool, timeout: float | None
) -> Batch:
    """The batch of the items that a fetch has found."""
    info = batches.info_of(found.info)
    if not found.data:  # nothing has come yet that would tell the fields
        return Batch(info, None)
    if not packed:
        return batches.stack(info, found.data, view)
    declared = batches.declared_by(client, [table], view, client.begin(f"get from {table!r}", timeout))
    return batches.stack(info, found.data, view, declared=declared)


@gated
def update(
    client: ClientState, table: str, keys: Any, values: Any, view: View | None, mask: Any, timeout: float | None
) -> int:
    """As `Client.update`."""
    if mask is not None and not isinstance(view, (Sequences, Window)):
        raise InvalidInputError("mask= goes with a Sequences or a Window view; to skip rows, leave their keys out")
    flat, fields = as_field_update(keys, values, mask, functools.partial(client.has_field, [table], timeout))
    write = Update(table, flat, action=Action.WRITE, fields=fields, view=describe_view(view))
    live = client.run("update of", table, calls.update([write]), timeout)
    if mask is None and (bound := client.bound_calls(table, keys, None)):
        bound.note_by_key((table, write.view, len(keys), tuple(field.name for field in fields)))
    return live
