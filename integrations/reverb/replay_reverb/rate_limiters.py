"""Limiters, with Reverb's arguments."""

import logging
import numbers
import sys
from typing import Any

_log = logging.getLogger(__name__)


class RateLimiter:
    """Keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`.

    Below `min_size_to_sample` items, inserts go ahead and samples wait.
    """

    def __init__(self, samples_per_insert: float, min_size_to_sample: int, min_diff: float, max_diff: float) -> None:
        if min_size_to_sample < 1:
            raise ValueError(f"min_size_to_sample is {min_size_to_sample}; it must be at least 1")
        self._samples_per_insert = samples_per_insert
        self._min_size_to_sample = min_size_to_sample
        self._min_diff = min_diff
        self._max_diff = max_diff

    def __repr__(self) -> str:
        return (
            f"RateLimiter(samples_per_insert={self._samples_per_insert:g}, "
            f"min_size_to_sample={self._min_size_to_sample}, "
            f"min_diff={self._min_diff:g}, max_diff={self._max_diff:g})"
        )


class MinSize(RateLimiter):
    """Samples wait for `min_size_to_sample` items. Inserts never wait."""

    def __init__(self, min_size_to_sample: int) -> None:
        super().__init__(1.0, min_size_to_sample, -sys.float_info.max, sys.float_info.max)


class SampleToInsertRatio(RateLimiter):
    """Holds learners and actors to `samples_per_insert`.

    `error_buffer` is the pair `(min_diff, max_diff)`, or one number: the slack on each side of
    `samples_per_insert * min_size_to_sample`.
    """

    def __init__(self, samples_per_insert: float, min_size_to_sample: int, error_buffer: Any) -> None:
        if not samples_per_insert > 0:
            raise ValueError(f"samples_per_insert is {samples_per_insert}; it must be positive")
        start = samples_per_insert * min_size_to_sample
        if isinstance(error_buffer, numbers.Real):
            low = start - float(error_buffer)
            high = start + float(error_buffer)
        else:
            low, high = error_buffer
        super().__init__(samples_per_insert, min_size_to_sample, low, high)

        narrowest = 2 * max(samples_per_insert, 1.0)
        if high - low < narrowest:
            raise ValueError(
                f"error_buffer={error_buffer} allows a range of {high - low:g}; below "
                f"{narrowest:g}, samples and inserts could block each other for ever"
            )
        if low > start:
            raise ValueError(
                f"error_buffer={error_buffer} lies above samples_per_insert * min_size_to_sample "
                f"= {start:g}, so sampling could not begin at min_size_to_sample"
            )
        if high < start:
            _log.warning(
                "error_buffer=%s lies below samples_per_insert * min_size_to_sample = %g: "
                "from min_size_to_sample on, inserts wait until another thread samples",
                error_buffer,
                start,
            )


class Queue(RateLimiter):
    """The limiter of `Table.queue`: at most `size` items are unread."""

    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, size)


class Stack(RateLimiter):
    """The limiter of `Table.stack`: at most `size` items are unread."""

    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, size)
