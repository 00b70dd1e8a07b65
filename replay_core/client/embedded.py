"""A service in the client's own process."""

import contextlib
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.handover import Handover, HandoverLog
from replay_core.client.outlet import DirectOutlet
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.engine.checkpoint.saver import Saver
from replay_core.engine.config import TableInfo
from replay_core.engine.engine import Engine
from replay_core.engine.intake import Holds
from replay_core.errors import ClosedError
from replay_core.storage.reading import read
from replay_core.waiting import SLICE, Patience


class Embedded(Backend):
    longest_wait = SLICE

    def __init__(self, engine: Engine, saver: Saver | None = None) -> None:
        """It owns both, and closes them."""
        self._engine = engine
        self._saver = saver or Saver(engine)
        self._handovers = HandoverLog()

    def outlet(self, store: Any = None) -> DirectOutlet:
        engine = self._engine
        holds = Holds()
        return DirectOutlet(
            self, lambda write, patience: engine.write(write, holds), lambda held: engine.release(holds), store
        )

    def draw(
        self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience, handover: Handover
    ) -> list[Drawn] | Blocked:
        self._report()
        draw = functools.partial(self._engine.draw, asks, updates, read)
        return self._handovers.draw(handover, draw, self._report)

    def _report(self) -> None:
        report = self._handovers.due()
        if report is not None:
            self._engine.settle(report.delivered, report.failed)
            self._handovers.confirm(report)

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        return self._engine.update(updates)

    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn:
        return self._engine.fetch(table, keys, read)

    def keys(self, table: str, patience: Patience) -> np.ndarray:
        return self._engine.keys(table)

    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int:
        return self._engine.delete(table, keys)

    def clear(self, table: str, patience: Patience) -> None:
        self._report()
        self._engine.clear(table)

    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]:
        self._report()
        return self._engine.survey(tables, updates)

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        return self._engine.wait(table, sampling, rows, seconds, time.monotonic() - patience.started)

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        self._report()
        return self._engine.describe(tables)

    def check_can_save(self, path: Path | None) -> None:
        self._saver.folder_for(path)

    def checkpoint(self, path: Path | None, patience: Patience) -> str:
        self._report()
        return self._saver.save(path, patience)

    def close(self) -> None:
        with contextlib.suppress(ClosedError):  # from `_Gone`, if this has run before
            self._engine.close()
            self._saver.close()
        self._saver = cast(Saver, _Gone())
        self._engine = cast(Engine, _Gone())


class _Gone:
    """Stands in for a closed engine, so that its memory is freed though the client lives on."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError("the replay service is closed")
