"""Moving a whole dataset into or out of one table."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_core.client.inserter import Inserter, PendingItems
from replay_core.client.state import ClientState
from replay_core.errors import InvalidInputError
from replay_core.gate import gated
from replay_core.protocol import calls
from replay_core.protocol.calls import Admission, SampleResult
from replay_core.spec.compression import Codecs
from replay_core.spec.kinds import ItemKind, Transitions
from replay_core.spec.signature import Signature
from replay_core.spec.views import View, describe_view
from replay_core.storage.items.packed import ItemView
from replay_core.storage.pool.store import BlobStore
from replay_core.writers.env.finished import insert_as_steps
from replay_core.writers.env.offline import FlatWriter

OnKeys = Callable[[np.ndarray], None]


class BulkAccess:
    """One table's inserts and reads for `load` and `export`. A ratio limiter neither holds its inserts nor counts them.

    An insert waits only for a full queue. It tells `on_keys` of every item that went in, even if it then fails.
    """

    def __init__(self, client: ClientState, table: str, timeout: float | None) -> None:
        self._client = client
        self._table = table
        self._timeout = timeout
        self._what = f"load into {table!r}"

    @gated
    def insert(
        self,
        data: Any,
        priorities: Any,
        on_keys: OnKeys,
        *,
        codecs: Codecs,
        declared: Signature | None = None,
        returns: Transitions | None = None,
    ) -> None:
        """Insert a batch of rows. A dataset may have `declared` which axes vary, and know the n and gamma."""
        client = self._client
        deadline = client.begin(self._what, self._timeout)
        rules = client.rules(self._table, deadline)
        try:
            pieces = rules.prepare(data, priorities, {} if rules.stands_in else codecs, declared, is_from_file=True)
        except InvalidInputError as error:
            raise type(error)(f"table {self._table!r}: {error}") from None
        if rules.stands_in:  # a table of steps that takes finished transitions
            deadline = client.begin(self._what, self._timeout)
            insert_as_steps(
                client, self._table, rules, pieces, codecs, deadline, admission=Admission.BULK, on_keys=on_keys
            )
            return
        for pending, checked in pieces:
            self._put(
                client.backend.inserter(), pending.as_transitions(returns) if returns else pending, checked, on_keys
            )

    @contextlib.contextmanager
    def packed_inserter(self, store: BlobStore, on_keys: OnKeys) -> Iterator[Callable[[ItemView, Any], None]]:
        """A function that inserts stored items with their priorities. Each blob of `store` is sent only once."""
        inserter = self._client.backend.inserter(store)

        @gated
        def insert(items: ItemView, priorities: Any) -> None:
            rules = self._client.rules(self._table, self._client.begin(self._what, self._timeout))
            self._put(inserter, items, rules.check_priorities(priorities, len(items.heads)), on_keys)

        with contextlib.ExitStack() as stack:
            stack.callback(gated(inserter.close))
            yield insert

    def _put(self, inserter: Inserter, pending: PendingItems, priorities: np.ndarray, on_keys: OnKeys) -> None:
        keys = np.zeros(len(pending), np.int64)
        deadline = self._client.begin(self._what, self._timeout)
        try:
            inserter.put(self._table, pending, priorities, keys, deadline, Admission.BULK)
        finally:
            on_keys(keys if keys.all() else keys[keys != 0])

    def step_writer(self, kind: ItemKind, on_keys: OnKeys, **options: Any) -> FlatWriter:
        """A writer that makes items of recorded steps. It takes the options of `FlatWriter`."""
        return FlatWriter(self._client, self._table, kind, on_keys, timeout=self._timeout, **options)

    @gated
    def fetch(self, keys: np.ndarray, view: View | None = None, *, packed: bool = False) -> list[SampleResult]:
        """The live items among these keys, in blocks that keep each item's shapes, or `packed` as they are stored."""
        deadline = self._client.begin(f"export of {self._table!r}", self._timeout)
        if packed:
            return self._client.backend.run_on_each(calls.fetch_packed(self._table, keys, ""), deadline)
        return [self._client.backend.run(calls.fetch(self._table, keys, describe_view(view)), deadline)]
