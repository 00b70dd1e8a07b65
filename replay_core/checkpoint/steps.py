"""The streams of a table of `Steps`, saved and restored. docs/checkpoints.md describes the format."""

from typing import Any

import numpy as np

from replay_core.checkpoint import step_kernels as kernels
from replay_core.checkpoint.files import Damaged, Reader
from replay_core.checkpoint.kernels import MALFORMED, OUT_OF_MEMORY, are_blobs
from replay_core.checkpoint.step_kernels import DELETED, DRAWABLE, PENDING, SavedStream
from replay_core.engine.index.state import RETIRED, WAITING
from replay_core.engine.layouts import Layouts
from replay_core.engine.steps.nodes import NodeFormat
from replay_core.engine.steps.store import StepStore
from replay_core.engine.steps.streams import POSITION_MASK, Position, link_steps
from replay_core.engine.table import LiveTable
from replay_core.errors import OutOfMemoryError
from replay_core.limits import MAX_TABLE_ITEMS, check_int
from replay_core.storage.cutting import MOST_AGE
from replay_core.storage.layout import parse_layout
from replay_core.storage.packed import NO_INT32
from replay_core.storage.plans import count_well_formed


class StepsCopy:
    """Make it with the engine's lock held, as the store is frozen."""

    def __init__(self, table: LiveTable, steps: StepStore) -> None:
        state = steps.state
        self.node_layout = steps.nodes.layout
        self.stages = np.empty(table.state.high - 1, np.int8)
        self.streams = np.zeros(state.stream_high, SavedStream.dtype)
        self.positions = np.empty(int(steps.streams["count"][: state.stream_high].sum()), Position.dtype)
        kernels.copy_steps(state, self.stages, self.streams, self.positions)
        self.entry = {
            "transition": steps.nodes.transition.text,
            "streams": len(self.streams),
            "positions": len(self.positions),
            "random": state.random,
        }

    def mark_blobs(self, blobs: np.ndarray, marks: np.ndarray) -> None:
        kernels.mark_nodes(self.positions, blobs, self.node_layout.plan, marks)

    def body(self) -> list[np.ndarray]:
        return [each.view(np.uint8) for each in (self.stages, self.streams, self.positions)]


class SavedSteps:
    """What follows a table's slots in a checkpoint."""

    def __init__(self, entry: dict[str, Any], reader: Reader, slots: int) -> None:
        transition = parse_layout(entry["transition"])
        if not transition.stream:
            raise ValueError("a table of steps has the layout of other items")
        self.nodes = NodeFormat(transition)
        self._random = check_int("random", entry["random"], -(2**63), 2**63 - 1)
        self._stages = np.concatenate([[DRAWABLE], reader.read(slots, np.int8)])
        self.streams = reader.read(check_int("streams", entry["streams"], 1, MAX_TABLE_ITEMS), SavedStream.dtype)
        self._positions = reader.read(check_int("positions", entry["positions"], 0, 2**32), Position.dtype)

    def are_sound(self, items: np.ndarray, order: np.ndarray) -> bool:
        """Whether the streams are whole, and the items, oldest first, are just their steps."""
        counts = self.streams["count"]
        ages = self._positions["age"].astype(np.int64)
        if counts[0] or counts.min() < 0 or counts.max() > len(ages) or counts.sum() != len(ages) or 1 in counts:
            return False
        ends = np.cumsum(counts)
        starts = ends - counts
        stream_of = np.repeat(np.arange(len(counts)), counts)
        has_step = np.append((stream_of[1:] == stream_of[:-1]) & (ages[1:] != 0), False)[: len(ages)]
        stepped = np.flatnonzero(has_step)
        follows_step = np.append(False, has_step)[: len(ages)]
        by_stream = order[np.argsort(items["layout"][order], kind="stable")]
        expected_heads = (
            self.streams["oldest"][stream_of[stepped]] + stepped - starts[stream_of[stepped]]
        ) & POSITION_MASK
        return bool(
            ages.min(initial=0) >= 0
            and (has_step | follows_step).all()
            and np.array_equal(ages[stepped + 1], np.minimum(ages[stepped] + 1, MOST_AGE))
            and np.array_equal(items["layout"][by_stream], stream_of[stepped])
            and np.array_equal(items["head"][by_stream], expected_heads)
            and np.isin(self._stages, (DRAWABLE, PENDING, DELETED)).all()
        )

    def attach(self, table: LiveTable, items: np.ndarray, order: np.ndarray, layouts: Layouts) -> None:
        """Move the steps in, once the store has the blobs."""
        store = table.store
        layout = self.nodes.layout
        nodes = np.ascontiguousarray(self._positions["node"])
        is_sound = are_blobs(store.state, nodes) and len(np.unique(nodes)) == len(nodes)
        if not is_sound or count_well_formed(store.blobs, store.state.high - 1, nodes, layout.plans, NO_INT32) < len(
            nodes
        ):
            raise Damaged(f"a step of table {table.name!r} does not follow its layout")
        steps = table.begin_steps(self.nodes.transition, layouts.number)
        steps.state.random = self._random
        stages = self._stages[order]
        items["older"][order[stages == PENDING]] = WAITING
        items["older"][order[stages == DELETED]] = RETIRED
        table.state.waiting = int(np.count_nonzero(stages == PENDING))
        table.state.retired = int(np.count_nonzero(stages == DELETED))
        table.slots.adopt(items, order[stages == DRAWABLE])
        table.slots.reserve_uses()
        steps.reserve(len(self.streams))
        status = kernels.fill_streams(steps.state, self.streams, self._positions)
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(f"no memory for the steps of table {table.name!r}")
        if status == MALFORMED:
            raise Damaged(f"a step of table {table.name!r} refers to a blob that is not there")
        link_steps(steps.state, order)

    @staticmethod
    def fit(steps: StepStore) -> None:
        """Bring a restored table within bounds that may be tighter than the saved ones."""
        kernels.evict(steps.state)
