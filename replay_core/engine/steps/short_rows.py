"""The windows that were read before all their steps had arrived. Writing one back needs its mask."""

import numpy as np

from replay_core.engine.index.slots import find
from replay_core.engine.index.state import NO_SLOT
from replay_core.engine.steps.streams import StepsState, episode_end, index_of, positions_of
from replay_core.engine.steps.view_kernels import ViewState
from replay_core.errors import InvalidInputError
from replay_core.jit import Array, ReadOnly, kernel

_FEWEST_TO_PRUNE = 1024


@kernel
def _measure(steps: StepsState, view: ViewState, keys: ReadOnly[int], shown: Array[int], may_grow: Array[bool]) -> None:
    """Count the steps that the view shows from each key's on, and tell whether more may arrive."""
    for row in range(len(keys)):
        slot = find(steps.table, keys[row])
        if slot == NO_SLOT:
            continue
        item = steps.table.items[slot]
        stream = steps.streams[item.layout]
        index = index_of(stream, item.head)
        end = min(index + view.after, stream.count - 1)
        if not view.across_episodes:
            end = episode_end(positions_of(stream), index, end)
        shown[row] = end - index
        may_grow[row] = end - index < view.after and end == stream.count - 1


class ShortRows:
    """The engine holds its lock around every call here."""

    def __init__(self, steps: StepsState) -> None:
        self._steps = steps
        self._shown: dict[int, int] = {}  # by key: the fewest steps that its window was read with
        self._prune_at = _FEWEST_TO_PRUNE

    def _measure(self, view: ViewState, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shown = np.zeros(len(keys), np.int64)
        may_grow = np.zeros(len(keys), bool)
        _measure(self._steps, view, keys, shown, may_grow)
        return shown, may_grow

    def note_read(self, view: ViewState, keys: np.ndarray) -> None:
        shown, may_grow = self._measure(view, keys)
        for row in may_grow.nonzero()[0].tolist():
            self._shown.setdefault(int(keys[row]), int(shown[row]))
        if len(self._shown) > self._prune_at:
            live, _ = self._measure(view, np.fromiter(self._shown, np.int64))
            self._shown = {key: count for (key, count), is_live in zip(self._shown.items(), live) if is_live}
            self._prune_at = 2 * len(self._shown) + _FEWEST_TO_PRUNE

    def check_unmasked(self, view: ViewState, keys: np.ndarray, last_offset: int) -> None:
        """Refuse to write where a reader saw padding, and a step has since arrived."""
        if self._shown.keys().isdisjoint(keys.tolist()):
            return
        shown, _ = self._measure(view, keys)
        for key, now in zip(keys.tolist(), shown.tolist()):
            if self._shown.get(key, now) < min(now, last_offset + 1):
                raise InvalidInputError(
                    f"the window of key {key} was read with padding where steps have since arrived, and this update "
                    'would overwrite those: pass its batch\'s mask, as in update(..., mask=data["mask"])'
                )

    def note_written(self, keys: np.ndarray) -> None:
        for key in self._shown.keys() & keys.tolist():
            del self._shown[key]
