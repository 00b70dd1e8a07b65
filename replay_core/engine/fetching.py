"""Reading the items that a caller names by their keys."""

from typing import TYPE_CHECKING

import numpy as np

from replay_core.engine import batch_checks, sampling
from replay_core.engine.pieces import PIECE_ROWS, Deliver, LargeRead, finish_reads, unpin
from replay_core.engine.sampling import ROW
from replay_core.engine.table import LiveTable
from replay_core.errors import InvalidInputError
from replay_core.protocol.calls import SampleResult
from replay_core.protocol.sample_info import KEY
from replay_core.storage.packed import NO_INT32
from replay_core.sync import complete, ensure

if TYPE_CHECKING:
    from replay_core.engine.engine import Engine
    from replay_core.storage.disk import Disk


def fetch(engine: "Engine", name: str, keys: np.ndarray, view: str, deliver: Deliver) -> SampleResult:
    reads: list[LargeRead] = []

    def choose(table: LiveTable, keys: np.ndarray) -> SampleResult:
        info, found, live = table.look_up(keys, view)
        mass, _ = sampling.measure(table.state, False)
        places = None if live == len(keys) else found[ROW, :live]
        return SampleResult(
            np.ascontiguousarray(info[:, :live]),
            engine.items_found(table, view, found, live, info[KEY, :live]),
            places,
            mass,
        )

    def begin() -> SampleResult:
        table = engine.table(name)
        if engine.is_large(len(keys), _row_bytes(table, len(keys), view)):
            reads.append(LargeRead(table, len(keys), view, lambda rows: choose(table, keys[rows])))
            return reads[0].choose_piece()
        result = choose(table, keys)
        result.data = deliver(result.data)
        return result

    disk = engine.store.disk
    if disk is not None and disk.is_cold:
        _load_nodes(engine, disk, name, keys[:PIECE_ROWS], view)
    try:
        result = engine.lock.run(begin)
        if reads:
            finish_reads(engine, reads, LargeRead.choose_piece, deliver)
        return result
    except BaseException:
        if reads:
            complete(engine.lock.run, unpin, engine, reads)
        raise


def _row_bytes(table: LiveTable, rows: int, view: str) -> int:
    try:
        return batch_checks.check_bytes(table, rows, view)
    except InvalidInputError as error:
        raise table.naming(error) from None


def _load_nodes(engine: "Engine", disk: "Disk", name: str, keys: np.ndarray, view: str) -> None:
    """Steps are cut under the lock, so their nodes are brought from the disk beforehand."""
    store = engine.store
    reader = object()

    def find_nodes() -> tuple[np.ndarray, np.ndarray]:
        table = engine.table(name)
        _row_bytes(table, len(keys), view)
        if table.steps is None:
            return store.blobs, NO_INT32
        store.pin(reader)
        _, found, live = table.look_up(keys, view)
        return store.blobs, table.steps.nodes_around(table.steps.views.get(view), found, live)

    ensure(lambda: disk.load_blobs(*engine.lock.run(find_nodes)), lambda: engine.lock.run(unpin, engine, [reader]))
