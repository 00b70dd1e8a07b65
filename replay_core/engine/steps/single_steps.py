"""The bound insert into a table of steps that stands in for one of transitions. Each becomes an episode of one step."""

import math
import secrets

import numpy as np

from replay_core.engine.bound.joining import InsertJoined, Joining, plan_joining
from replay_core.engine.index.mutation import NO_ROOM
from replay_core.engine.steps.appending import has_room_for_steps, insert_steps
from replay_core.engine.steps.streams import StepsState
from replay_core.jit import Array, Float32, Record, keeping_gil, kernel
from replay_core.spec.arrays import LARGEST_FLOAT32
from replay_core.spec.kinds import default_view_of
from replay_core.spec.signature import Signature, element_count
from replay_core.storage.items.packed import NO_INT32
from replay_core.storage.steps.rows import REWARD_START, RowFormat, RowHeader, StepStamp
from replay_core.storage.steps.stamped import offsets_in_rows, write_stamps

_SPARE_CHUNKS = 5


class SingleSteps(Record):
    """What makes episodes of one step out of joined transitions."""

    stamps: Array[StepStamp]
    stream: int
    position: int  # of the next episode
    chunk_bytes: int  # at most
    rewards: int  # in a step
    safe_reward: float  # no sum of such rewards overflows
    gamma: Float32  # the view multiplies a step's discount by it


@kernel
def _prepare_steps(steps: StepsState, joining: Joining, single: SingleSteps, count: int) -> bool:
    """Stamp the joined rows. Returns False if the table lacks room, or a reward or a discount needs a closer look."""
    nbytes = count * joining.stride + _SPARE_CHUNKS * single.chunk_bytes
    if not has_room_for_steps(steps, count, 1, 2 * count + _SPARE_CHUNKS, nbytes):
        return False
    faults = 0
    for index in range(count):
        row = joining.data.after(index * joining.stride + steps.row_bytes)
        header = row.cast(RowHeader)[0]
        header.truncated = header.truncated or not header.terminated
        header.discount = header.discount / single.gamma
        faults += int(not 0.0 <= header.discount < math.inf)
        for reward in row.after(REWARD_START).cast(np.float32).part(0, single.rewards):
            faults += int(abs(reward) > single.safe_reward)
    if faults:
        return False
    write_stamps(single.stamps.part(0, count), single.stream, single.position)
    single.position += 2 * count
    return True


_prepare_briefly = keeping_gil(_prepare_steps)
_insert_briefly = keeping_gil(insert_steps)


def bind_single_steps(
    steps: StepsState, rows: RowFormat, chunk_bytes: int, signature: Signature
) -> tuple[Joining, InsertJoined]:
    """Plan the insert of transitions with this `signature`. All their fields lie in the rows."""
    view = default_view_of(rows.kind)
    joining, blobs = plan_joining(signature, offsets_in_rows(rows, signature), rows.row_bytes, blobs_a_row=2)
    stamps = np.zeros(joining.capacity, StepStamp.dtype)
    single = SingleSteps(
        stamps=stamps,
        stream=secrets.randbits(62),
        chunk_bytes=chunk_bytes,
        rewards=element_count(rows.reward.shape),
        safe_reward=LARGEST_FLOAT32 / view.n_step,
        gamma=view.gamma or 1.0,
    )

    def insert(count: int, priorities: np.ndarray) -> tuple[int, int]:
        if not _prepare_briefly(steps, joining, single, count):
            return 0, NO_ROOM
        return _insert_briefly(steps, stamps[:count], blobs, NO_INT32, priorities, -1.0)

    return joining, insert
