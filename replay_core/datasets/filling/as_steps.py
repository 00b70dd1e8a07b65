"""A load of steps, which go through the env writer's logic: those that rows make, or those of an export."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_core.datasets.columns import fields_of, is_ragged, is_small, leaves_of, map_named, take
from replay_core.datasets.exports.stored_steps import OF_A_STEP
from replay_core.datasets.filling.as_rows import load_rows
from replay_core.datasets.filling.counting import ItemCounter
from replay_core.datasets.filling.target import LoadTarget
from replay_core.datasets.filling.transforming import Transform, transform_steps
from replay_core.datasets.reading import DatasetReader
from replay_core.datasets.steps.audit import RowAudit
from replay_core.datasets.steps.roles import STORED_ROLES
from replay_core.datasets.steps.splitting import StepBatch
from replay_core.errors import InvalidInputError
from replay_core.spec import arrays, kinds
from replay_core.spec.kinds import Episodes, ItemKind, Sequences, Steps, Transitions
from replay_core.spec.signature import Field


def load_steps(reader: DatasetReader, target: LoadTarget, transform: Transform, kind: ItemKind) -> None:
    """Make items of the rows' steps. An iterator can be read only once, so it is checked as it goes in."""
    source = reader.source
    if target.priorities.column is not None:
        raise InvalidInputError("with item=, priorities cannot be a column: give a function of a batch of items")
    if source.returns is not None and source.returns.n_step > 1:  # such an export can only give the same items again
        if kind != source.returns or transform is not None or reader.options.fields is not None:
            raise InvalidInputError(
                f"its rows are finished n-step transitions, with n_step={source.returns.n_step} and "
                f"gamma={source.returns.gamma}, and not steps. Load them as they are, without item="
            )
        if target.info.steps is not None:
            kinds.check_same_returns(target.info.steps, source.returns)
        load_rows(reader, target, None)
        return
    if target.priorities.given is not None:
        kind = dataclasses.replace(kind, priority=target.priorities)
    audit = RowAudit(_gamma_of(kind, target))
    batches, items = (reader.steps(audit), 0) if source.once else _check_everything(reader, target, kind, audit)
    total = audit.counts["steps"]
    kept = int(total * min(target.capacity / max(items, 1), 1))
    counter = ItemCounter(kind)
    varying: dict[str, Any] = {}
    borrows = not source.once and transform is None
    writer = target.bulk.step_writer(kind, target.note, codecs=target.codecs, declared=varying, borrows=borrows)
    with target.progress(total, "steps") as progress, writer:
        for index, steps in enumerate(each for each in batches if len(each["first"])):
            counter.add(steps)
            steps = transform_steps(steps, transform)
            if not index:
                varying.update(_varying_fields(steps, leaves_of(audit.plan.stored)))
            target.admit(counter.count, kept, {role: steps.get(role) for role in STORED_ROLES})
            writer.write(**_conformed(steps, target.info.signature, kind, reader.layout.keeps_action_axis))
            progress.advance(len(steps["first"]))
    reader.loaded = audit


def _check_everything(
    reader: DatasetReader, target: LoadTarget, kind: ItemKind, audit: RowAudit
) -> tuple[Iterable[StepBatch], int]:
    """Refuse all that can be refused before the first insert. Returns the steps, and the number of their items."""
    only = reader.source.only
    is_read_once = only is not None and is_small(only.data)
    batches = list(reader.steps(audit)) if is_read_once else reader.steps(audit, flags_only=True)
    counter = ItemCounter(kind)
    with target.progress(reader.source.rows, "steps", "checking the data for") as progress:
        for steps in batches:
            counter.add(steps)
            progress.advance(len(steps["first"]))
    target.expect(counter.count)
    return batches if is_read_once else reader.steps(audit), counter.count


def _gamma_of(kind: ItemKind, target: LoadTarget) -> float | None:
    if isinstance(kind, Steps):
        return kinds.default_view_of(target.info.steps or kind).gamma
    return kind.gamma if isinstance(kind, Transitions) else None


def _varying_fields(steps: StepBatch, stored: Mapping[str, Any]) -> dict[str, Field]:
    """The fields whose length differs from step to step. A file's `stored` columns may know more than a batch shows."""
    fields = fields_of({name: column for name, column in leaves_of(steps).items() if is_ragged(column)})
    shapes = {name: getattr(stored.get(name), "cell_shape", None) for name in fields}
    return {name: Field(shapes[name] or each.shape, each.dtype) for name, each in fields.items()}


def _conformed(steps: StepBatch, signature: Any, kind: ItemKind, keeps_action_axis: bool) -> StepBatch:
    """The steps in the table's dtypes, with discrete actions that were saved as a column made plain."""
    wanted = signature if isinstance(signature, Mapping) else {}
    action = steps["action"]
    if isinstance(action, np.ndarray) and action.shape[1:] == (1,):
        field = wanted.get("action")
        if isinstance(field, Field):
            time_axes = 1 if isinstance(kind, (Sequences, Episodes)) else 0
            is_scalar = len(field.shape) == time_axes
        else:
            is_scalar = action.dtype.kind in "iub" and not keeps_action_axis
        if is_scalar:
            steps = {**steps, "action": action[:, 0]}
    for key, like in (("obs", "obs"), ("next_obs", "obs"), ("action", "action"), ("extras", "extras")):
        if key in steps and like in wanted:
            steps = {**steps, key: _cast(key, steps[key], leaves_of(wanted[like]))}
    return steps


def _cast(key: str, nest: Any, fields: Mapping[str, Field]) -> Any:
    """The nest in these fields' dtypes. The table refuses those that it lacks, and the writer checks objects."""

    def cast(name: str, array: np.ndarray) -> np.ndarray:
        if name not in fields or array.dtype == object:
            return array
        return arrays.cast(array, fields[name].dtype, f"{key}/{name}".rstrip("/"))

    return map_named(cast, nest)


def load_exported_steps(reader: DatasetReader, target: LoadTarget, transform: Transform, item: ItemKind | None) -> None:
    """Rebuild the streams of the export of a table of steps. Without other priorities, they get the export's own."""
    source = reader.source
    exported = source.steps
    priorities = target.priorities
    if transform is not None or priorities.column is not None or not isinstance(item, Steps | None):
        raise InvalidInputError(
            "it is the export of a table of steps, so it takes no transform and no column of priorities, and item= "
            "can only be rc.Steps"
        )
    kind = exported.kind if item is None else _with_options(exported.kind, item, target.info.steps)
    priority = item.priority if item and item.priority and priorities.given is None else priorities
    holds_stacks = kind.stacked or kind.frame_stack is not None  # whoever made them
    kind = dataclasses.replace(kind, stacked=holds_stacks, priority=priority)
    total = reader.count_rows() or 0
    target.expect(total)
    written = 0
    deleted = np.empty(0, np.int64)  # the numbers of the steps that go in only for their neighbours' sake
    keys_to_delete = [deleted]

    def note(keys: np.ndarray) -> None:
        start, stop = np.searchsorted(deleted, [target.count, target.count + len(keys)])
        keys_to_delete.append(keys[deleted[start:stop] - target.count])
        target.note(keys)

    codecs = {**target.codecs, **exported.codecs}
    declared = {**leaves_of(source.fields), **exported.coded}
    writer = target.bulk.step_writer(kind, note, streams=exported.streams, codecs=codecs, declared=declared)
    with target.progress(total, "steps") as progress, writer:
        for part, starts, episodes in exported.follow(source.parts()):
            chosen = slice(None) if reader.chosen is None else np.isin(episodes, reader.chosen)
            rows, starts, own_priorities = take((part.data, starts, part.priorities), chosen)
            if not len(starts):
                continue
            if priority is priorities and priorities.given is None:
                priorities.waiting.append(own_priorities)
            deleted = np.append(deleted, written + np.flatnonzero(rows["deleted"]))
            written += len(starts)
            target.admit(written, min(total, target.capacity), {role: rows.get(role) for role in STORED_ROLES})
            writer.write(
                **{name: rows[name] for name in OF_A_STEP},
                first=starts,
                streams=rows["stream"],
                extras=rows.get("extras"),
                discount=rows["discount"],
                shows_discount=exported.shows_discount,
            )
            progress.advance(len(starts))
    if len(deleted):
        target.delete(np.concatenate(keys_to_delete))


def _with_options(exported: Steps, item: Steps, held: Steps | None) -> Steps:
    """An export's kind with the options of `item`, for a table that has `held` such steps."""
    for name in ("frame_stack", "stack_padding", "stacked"):
        if getattr(item, name) not in (getattr(exported, name), getattr(Steps, name)):
            raise InvalidInputError(f"its steps were exported with {name}={getattr(exported, name)!r}, which is final")
    view = item.default_view or (held or exported).default_view
    return dataclasses.replace(exported, horizon=item.horizon, mutable=item.mutable, default_view=view)
