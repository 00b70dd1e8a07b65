"""Reading one view of a table of steps. The engine holds its lock around every call here."""

import functools
from collections.abc import Callable

import numpy as np

from replay_core.engine.field_writes import FieldWrite
from replay_core.engine.index.sampling import SLOT
from replay_core.engine.steps import locating
from replay_core.engine.steps.locating import ViewState
from replay_core.engine.steps.streams import StepsState, keep_serials
from replay_core.engine.steps.write_back import ShortRows
from replay_core.errors import InvalidInputError, OutOfMemoryError
from replay_core.jit import keeping_gil
from replay_core.limits import MAX_TABLE_ITEMS
from replay_core.spec.kinds import Sequences, Transitions
from replay_core.spec.paths import covers
from replay_core.spec.views import Hindsight, StoredSteps, View, Window
from replay_core.storage.batches.columns import Shape, check_batch_bytes
from replay_core.storage.pool.store import BlobStore
from replay_core.storage.steps.rows import RowField
from replay_core.storage.steps.step_columns import BRIEF_BYTES, NO_STEPS, LocatedSteps, arrange_columns
from replay_core.storage.steps.views import ViewPlan

_BYTES_A_SUMMED_STEP = 64
_locate_briefly = keeping_gil(locating.locate)


class StepReader:
    """A view, with its plans for reading one table's rows and for writing them back. It has an `ItemReader`'s calls."""

    arrange = staticmethod(arrange_columns)

    def __init__(
        self,
        view: View | StoredSteps,
        plan: ViewPlan,
        default_gamma: float,
        steps: StepsState,
        store: BlobStore,
        short_rows: ShortRows | None,
    ) -> None:
        """`short_rows` is None unless some field can be written."""
        self.view = view
        self.layout = plan.layout
        self.shows_all = isinstance(view, StoredSteps)
        self.has_goals = isinstance(view, Hindsight)
        self.gives_refs = bool(plan.layout.tracks)
        self.item_bytes = plan.layout.signature.nbytes
        self._plan = plan
        self._steps = steps
        self._table = steps.table
        self._store = store
        self._writes: dict[str, tuple[FieldWrite, Shape]] = {}  # by the name of a field of fixed shape
        self.state = state = ViewState(steps=steps, plan=plan.record, after=1, shows_all=self.shows_all)
        if isinstance(view, Transitions):
            state.n_step = view.n_step
            state.gamma = view.gamma
            state.after = view.n_step
        elif isinstance(view, Sequences):
            state.before = view.burn_in
            state.after = view.length
            state.across_episodes = view.across_episodes
        elif isinstance(view, Window):
            offsets = [offset for each in view.fields.values() for offset in each]
            state.before = max(-min(offsets), 0)
            state.after = max(max(offsets) + 1, 1)
            state.masks_observations = True
        elif isinstance(view, Hindsight):
            state.n_step = 1
            state.gamma = default_gamma if view.gamma is None else view.gamma
            state.before = MAX_TABLE_ITEMS if view.strategy == "episode" else 0
            state.after = MAX_TABLE_ITEMS
            state.has_goal = True
            state.goal_is_final = view.strategy == "final"
            state.share = view.share
        elif isinstance(view, StoredSteps):
            state.n_step = 1
        else:
            raise TypeError(f"StepReader does not know how far {view!r} reads")
        self.summed_bytes = _BYTES_A_SUMMED_STEP * max(state.n_step - 1, 0)
        self.note_read = functools.partial(short_rows.note_read, state) if short_rows and not state.n_step else None

    def row_bytes(self) -> int:
        return self.item_bytes

    def spots(self) -> int:
        return self._plan.record.width + self._summed_steps()

    def _summed_steps(self) -> int:
        """The most steps that one of the view's returns is summed from."""
        return min(self.state.n_step, max(self._table.next_serial - self._table.oldest_serial, 1))

    def _prepare_keys(self) -> None:
        if self._plan.record.key_count and not self._steps.keeps_serials and not keep_serials(self._steps):
            raise OutOfMemoryError("no memory to find the keys of a window's steps")

    def list_changed(self, version: int, found: np.ndarray, listed: int) -> int:
        return locating.list_changed(self._steps, self.state, version, found, listed)

    def locate(self, keys: np.ndarray, found: np.ndarray, count: int) -> LocatedSteps:
        self._prepare_keys()
        n_step = self._summed_steps()
        words = count * self._plan.record.width
        check_batch_bytes(8 * (words + count * n_step))
        lines = np.empty(words, np.int64)
        summed = np.empty(count * n_step, np.int64) if n_step else NO_STEPS
        locate = _locate_briefly if lines.nbytes + summed.nbytes <= BRIEF_BYTES // 8 else locating.locate
        locate(self._steps, self.state, found[SLOT, :count], lines, summed)
        if self.note_read is not None:
            self.note_read(keys)
        return LocatedSteps(self._plan, lines, self._store.blobs, summed, self.state.gamma)

    def bind(self, count: int) -> Callable[..., bool]:
        self._prepare_keys()
        state = self.state
        if len(state.lines) < count * self._plan.record.width:
            state.summed = np.empty(count * state.n_step, np.int64)
            state.lines = np.empty(count * self._plan.record.width, np.int64)
        return locating.draw_steps

    def plan_write(self, field: RowField) -> tuple[FieldWrite, Shape]:
        """Where the field's values go, and the shape that this view gives one row of them."""
        if None in field.spec.shape:  # its plan will get the lengths of one update
            return self._plan_write(field)
        if field.name not in self._writes:
            self._writes[field.name] = self._plan_write(field)
        return self._writes[field.name]

    def _plan_write(self, field: RowField) -> tuple[FieldWrite, Shape]:
        view = self.view
        write = FieldWrite(target=field.offset, size=field.size)
        offsets: list[int] | None = None
        only_offset = 0
        if isinstance(view, Sequences):
            if field.name != "reward" and any(covers(path, field.name) for path in view.first_only):
                only_offset = -view.burn_in
                write.starts_late = True
            else:
                offsets = list(range(-view.burn_in, view.length))
        elif isinstance(view, Window):
            offsets = next((list(each) for path, each in view.fields.items() if covers(path, field.name)), None)
            if offsets is None:
                raise InvalidInputError(f"the Window has no field {field.name}, so there is no shape to write it in")
        elif field.name == "reward" and not (isinstance(view, Transitions) and view.n_step == 1):
            raise InvalidInputError("this view's reward is not one step's own: write it under rc.Transitions()")
        if offsets is None:
            write.offsets = np.array([only_offset], np.int64)
            return write, field.spec.shape
        write.offsets = np.array(offsets, np.int64)
        return write, (len(offsets), *field.spec.shape)
