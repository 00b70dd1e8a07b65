"""A view, made ready for one table's nodes."""

import numpy as np

from replay_core.engine.steps.nodes import NodeFormat
from replay_core.engine.steps.view_kernels import FieldWrite, ViewState
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_ITEM_BYTES
from replay_core.spec.kinds import Sequences, Transitions
from replay_core.spec.paths import covers, matches
from replay_core.spec.views import Hindsight, StoredSteps, View, Window, parse_view
from replay_core.storage.cutters import CutPlan, StepField, plan_cut
from replay_core.storage.cutting import MOST_AGE, Cut

_MOST_KEPT = 32


class ReadyView:
    def __init__(self, view: View | StoredSteps, plan: CutPlan) -> None:
        self.view = view
        self.shows_all = isinstance(view, StoredSteps)
        self.layouts = (plan.layout,)
        self.item_bytes = plan.layout.signature.nbytes
        self.state = state = ViewState(cutter=plan.cutter, cut=Cut(ring_mask=-1), steps=1, after=1)
        if isinstance(view, Sequences):
            state.steps = view.burn_in + view.length
            state.burn_in = view.burn_in
            state.before = view.burn_in
            state.after = view.length
            state.across_episodes = view.across_episodes
        elif isinstance(view, Window):
            offsets = [offset for each in view.fields.values() for offset in each]
            state.before = max(-min(offsets), 0)
            state.after = max(max(offsets) + 1, 1)
        elif isinstance(view, Hindsight):
            state.after = MOST_AGE
            state.has_goal = True
            state.goal_is_final = view.strategy == "final"
            state.share = view.share
        state.head_bytes = plan.layout.refs_start + 4 * sum(plan.layout.tracks)
        if state.head_bytes > MAX_ITEM_BYTES:
            raise InvalidInputError(f"the view refers to too many steps or frames: {state.head_bytes // 4}")

    def set_transitions(self, view: Transitions) -> None:
        self.view = view
        self.state.steps = view.n_step
        self.state.after = view.n_step
        self.state.cutter.gamma = view.gamma

    def plan_write(self, field: StepField) -> tuple[FieldWrite, tuple[int | None, ...]]:
        """Where the field's values go, and the shape that this view gives one row of them."""
        view = self.view
        write = FieldWrite(target=field.offset, size=field.size)
        offsets: list[int] | None = None
        only_offset = 0
        if isinstance(view, Sequences):
            if field.name != "reward" and any(matches(path, field.name) for path in view.first_only):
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


class Views:
    """The views that were last asked for. All `Transitions` share one, so that a schedule costs nothing."""

    def __init__(self, nodes: NodeFormat) -> None:
        self._nodes = nodes
        plan = plan_cut(nodes.step, Transitions())
        plan = plan._replace(layout=plan.layout.nested_as(nodes.transition.signature))
        self._transitions = ReadyView(Transitions(), plan)
        self._transitions_text: str | None = None
        self._others: dict[str, ReadyView] = {}

    def get(self, text: str) -> ReadyView:
        """A `Transitions` view lasts until the next call."""
        if text == self._transitions_text:
            return self._transitions
        if text in self._others:
            return self._others[text]
        view = parse_view(text) if text else self._nodes.kind.default_view or Transitions()
        if isinstance(view, Transitions):
            self._transitions_text = None
            self._transitions.set_transitions(view)
            self._transitions_text = text
            return self._transitions
        if len(self._others) == _MOST_KEPT:
            del self._others[next(iter(self._others))]
        self._others[text] = ReadyView(view, plan_cut(self._nodes.step, view))
        return self._others[text]
