"""A large write is copied into the store's pages, and checked there, without the engine's lock."""

import dataclasses
from typing import TYPE_CHECKING

from replay_core.engine.intake import HeldBlobs, Intake, check_write
from replay_core.engine.intake_kernels import Desk, Receipt, drop_held
from replay_core.engine.table import LiveTable
from replay_core.errors import ReplayError
from replay_core.protocol.calls import Write, count_items
from replay_core.storage.packed import NO_INT32, PackedItems
from replay_core.storage.space_kernels import Claim, claim_room, end_claim
from replay_core.sync import ensure

if TYPE_CHECKING:
    from replay_core.engine.engine import Engine

_LEAST_MEAN_FOR_STEPS = 2048  # bytes of a blob; rows are copied into chunks, and would only leave gaps


def write_large(
    engine: "Engine", write: Write, packed: PackedItems, held: HeldBlobs, session: int, serial: int
) -> Receipt:
    """Whatever goes wrong before the insert is met again the usual way, which also keeps a receipt."""
    begun: list[_LargeWrite] = []

    def begin() -> None:
        table = engine.table(write.table)
        is_repeated = session and serial <= engine.receipts.get(session, (-1,))[0]
        if not is_repeated and _is_worth_it(table, write, packed):
            begun.append(_LargeWrite(table, engine.intake, write, packed, held))
            begun[0].begin()

    def finish(rest: Write, desk: Desk) -> Receipt:
        receipt = engine.write_locked(rest, held, session, serial, desk)
        end()
        return receipt

    def end() -> None:
        if begun:
            begun[0].end()
            begun.clear()

    def try_it() -> Receipt | None:
        try:
            engine.lock.run(begin)
            if not begun:
                return None
            rest = begun[0].copy_and_check()
        except (ReplayError, MemoryError):
            return None
        return engine.lock.run(finish, rest, begun[0].desk)

    receipt = ensure(try_it, lambda: begun and engine.lock.run(end))
    if receipt is None:
        return engine.lock.run(engine.write_locked, write, held, session, serial, None)
    return receipt


def _is_worth_it(table: LiveTable, write: Write, packed: PackedItems) -> bool:
    """With the lock held. Bytes that lie in place fill no holes, and those that don't stay leave gaps."""
    state = table.state
    count = count_items(packed)
    evicts = table.size + count > state.max_size or state.nbytes + len(packed.data) > state.max_bytes
    if table.store.state.refills and (evicts or state.max_times):
        return False
    has_steps = any(layout.stream for layout in packed.layouts)
    if has_steps and (not packed.shared or len(packed.data) < _LEAST_MEAN_FOR_STEPS * len(packed.lengths)):
        return False
    admission = table.admission
    return not admission.may_block_inserts or admission.room(write.admission) >= count


class _LargeWrite:
    """Call `begin` and `end` with the lock held, and `copy_and_check` without. `end` may be called at any point."""

    def __init__(self, table: LiveTable, intake: Intake, write: Write, packed: PackedItems, held: HeldBlobs) -> None:
        self._table = table
        self._intake = intake
        self._write = write
        self._packed = packed
        self._held = held
        self._claim = Claim()
        self.desk = intake.borrow_desk(len(packed.lengths))
        self._is_desk_returned = False

    def begin(self) -> None:
        store = self._table.store
        nbytes = len(self._packed.data)
        drop_held(store.state, self._write.drop, self._held.ids)
        if len(self._packed.names):  # the check reads the blobs that were sent before
            store.pin(self)
        self._blobs = store.blobs
        store.space.reserve(nbytes)
        claim_room(store.space.state, self._claim, nbytes)
        self._data = store.space.bytes_at(self._claim.address, nbytes)

    def copy_and_check(self) -> Write:
        """Returns what is left to do, with the items on `desk`."""
        self._data[:] = self._packed.data
        packed = dataclasses.replace(self._packed, data=self._data)
        check_write(self._table, self._write, packed, self._held, self._blobs, self.desk)
        return self._write._replace(packed=packed, drop=NO_INT32)

    def end(self) -> None:
        store = self._table.store
        end_claim(store.space.state, self._claim)
        store.unpin(self)
        store.thaw()
        if not self._is_desk_returned:
            self._is_desk_returned = True
            self._intake.return_desk(self.desk)
