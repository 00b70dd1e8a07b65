"""A service in the client's own process."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from replay_core.client.backend import Backend
from replay_core.client.outlet import DirectOutlet
from replay_core.engine.calls import Ask, Blocked, Drawn, Standing, Update
from replay_core.engine.config import TableInfo
from replay_core.engine.engine import Engine
from replay_core.engine.intake import Holds
from replay_core.errors import ClosedError
from replay_core.storage.reading import read
from replay_core.waiting import SLICE, Patience


class Embedded(Backend):
    longest_wait = SLICE

    def __init__(self, engine: Engine, close: Callable[[], None]) -> None:
        """`close` shuts the engine down."""
        self._engine, self._close = engine, close

    def outlet(self, store: Any = None) -> DirectOutlet:
        engine, holds = self._engine, Holds()
        release = (lambda: None) if store is None else (lambda: engine.release(holds))
        return DirectOutlet(self, lambda write, patience: engine.write(write, holds), release, store)

    def draw(self, asks: Sequence[Ask], updates: Sequence[Update], patience: Patience) -> list[Drawn] | Blocked:
        return self._engine.draw(asks, updates, read)

    def update(self, updates: Sequence[Update], patience: Patience) -> int:
        return self._engine.update(updates)

    def fetch(self, table: str, keys: np.ndarray, patience: Patience) -> Drawn:
        return self._engine.fetch(table, keys, read)

    def keys(self, table: str, patience: Patience) -> np.ndarray:
        return self._engine.keys(table)

    def delete(self, table: str, keys: np.ndarray, patience: Patience) -> int:
        return self._engine.delete(table, keys)

    def clear(self, table: str, patience: Patience) -> None:
        self._engine.clear(table)

    def survey(self, tables: Sequence[str], updates: Sequence[Update], patience: Patience) -> list[Standing]:
        return self._engine.survey(tables, updates)

    def wait(self, table: str, sampling: bool, rows: int, seconds: float, patience: Patience) -> Standing:
        return self._engine.wait(table, sampling, rows, seconds, time.monotonic() - patience.started)

    def describe(self, tables: Sequence[str], patience: Patience) -> list[TableInfo]:
        return self._engine.describe(tables)

    def checkpoint(self, patience: Patience) -> str:
        return self._engine.checkpoint()

    def close(self) -> None:
        self._close()
        self._engine, self._close = cast(Engine, _Gone()), lambda: None


class _Gone:
    """Stands in for a closed engine, so that its memory is freed though the client lives on."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError("the replay service is closed")
