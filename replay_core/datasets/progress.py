"""A line of progress on a terminal."""

import shutil
import sys
import time

_SECONDS_BETWEEN = 0.1


class Progress:
    def __init__(self, what: str, unit: str, total: int | None, show: bool | None) -> None:
        self._what, self._unit, self._total, self._done = what, unit, total, 0
        self._show = (sys.stderr is not None and sys.stderr.isatty()) if show is None else show
        self._started, self._drawn, self._width = time.monotonic(), 0.0, 0

    def advance(self, count: int) -> None:
        self._done += count
        if self._show and time.monotonic() - self._drawn > _SECONDS_BETWEEN:
            self._draw("")

    def _draw(self, end: str) -> None:
        self._drawn = time.monotonic()
        share = f" of {self._total:,} ({self._done / self._total:.0%})" if self._total else ""
        rate = self._done / max(self._drawn - self._started, 1e-6)
        line = f"{self._what}: {self._done:,}{share} {self._unit}, {rate:,.0f} a second".ljust(self._width)
        self._width = len(line)
        print("\r" + line[: shutil.get_terminal_size().columns - 1], end=end, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._show:
            self._draw("\n")
