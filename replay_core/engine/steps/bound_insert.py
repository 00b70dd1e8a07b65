"""The bound insert of finished transitions into a table of steps that stands in for one of those."""

import math
import secrets
from typing import Any

import numpy as np

from replay_core.engine.bound_insert import BoundInsert, Joining, join_columns
from replay_core.engine.mutation import NO_ROOM
from replay_core.engine.steps import appending
from replay_core.engine.steps.contents import StepContents
from replay_core.jit import Array, Float32, Objects, Record, keeping_gil, kernel
from replay_core.spec.arrays import LARGEST_FLOAT32
from replay_core.spec.kinds import default_view_of
from replay_core.spec.signature import element_count
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.steps.rows import REWARD_START, RowHeader, StepStamp
from replay_core.storage.steps.stamped import offsets_in_rows, write_stamps

_SPARE_CHUNKS = 5


class SingleSteps(Record):
    """What makes episodes of one step out of joined transitions."""

    stamps: Array[StepStamp]
    stream: int
    position: int  # of the next episode
    row_bytes: int
    rewards: int  # in a step
    safe_reward: float  # no sum of such rewards overflows
    gamma: Float32  # the view multiplies a step's discount by it


@kernel
def _join_steps(joining: Joining, steps: SingleSteps, columns: Objects) -> int:
    """`join_columns`, which also gives 0 if a reward or a discount needs a closer look."""
    count = join_columns(joining, columns)
    faults = 0
    for index in range(count):
        row = joining.data.after(index * joining.stride + steps.row_bytes)
        header = row.cast(RowHeader)[0]
        header.truncated = header.truncated or not header.terminated
        header.discount = header.discount / steps.gamma
        faults += int(not 0.0 <= header.discount < math.inf)
        for reward in row.after(REWARD_START).cast(np.float32).part(0, steps.rewards):
            faults += int(abs(reward) > steps.safe_reward)
    write_stamps(steps.stamps.part(0, count), steps.stream, steps.position)
    return 0 if faults else count


_join_with_gil = keeping_gil(_join_steps)
_has_room = keeping_gil(appending.has_room_for_steps)
_insert_steps = keeping_gil(appending.insert_steps)


class BoundStepInsert(BoundInsert):
    """For steps whose fields all lie in their rows."""

    def _plan(self) -> None:
        assert isinstance(self._table.contents, StepContents)
        self._contents = self._table.contents
        rows = self._contents.rows
        view = default_view_of(rows.kind)
        self._plan_joining(offsets_in_rows(rows, self._layout.signature), rows.row_bytes, 2)
        self._stamps = np.zeros(self._joining.capacity, StepStamp.dtype)
        self._steps = SingleSteps(
            stamps=self._stamps,
            stream=secrets.randbits(62),
            row_bytes=rows.row_bytes,
            rewards=element_count(rows.reward.shape),
            safe_reward=LARGEST_FLOAT32 / view.n_step,
            gamma=view.gamma or 1.0,
        )

    def _join(self, columns: tuple[Any, ...]) -> int:
        return _join_with_gil(self._joining, self._steps, columns)

    def _append(self, count: int, priorities: np.ndarray) -> tuple[int, int]:
        contents = self._contents
        nbytes = count * self._joining.stride + _SPARE_CHUNKS * contents.chunk_bytes
        if not _has_room(contents.state, count, 1, 2 * count + _SPARE_CHUNKS, nbytes):
            return 0, NO_ROOM
        self._steps.position += 2 * count
        stamps = self._stamps[:count]
        return _insert_steps(contents.state, stamps, self._blobs, NO_INT32, priorities, -1.0)
