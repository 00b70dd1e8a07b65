"""How a dataset was read as steps, in words."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.options import ALIGNMENTS
from replay_core.datasets.steps import left_out
from replay_core.datasets.steps.audit import RowAudit
from replay_core.datasets.steps.splitting import StepBatch
from replay_core.datasets.steps.step_plan import StepPlan
from replay_core.errors import InvalidInputError, printable

_SHOWN_STEPS = 3
_SHOWN_VALUES = 3


def describe(audit: RowAudit, batches: Iterator[StepBatch]) -> list[tuple[str, str]]:
    """Labels and their texts: the layout, each role's column, the counts and the first steps."""
    if not audit.counts["steps"]:
        raise InvalidInputError("no row starts a step")
    plan = audit.plan
    alignment = plan.options.alignment or plan.alignment
    lines = [("layout", plan.layout.name), ("alignment", f"{alignment}: {ALIGNMENTS[alignment]}")]
    for role, paths in _roles(plan).items():
        nest = plan.stored.get(role)
        lines.append((role, paths if nest is None else f"{paths}  {_describe_columns(nest)}"))
    lines.append(("counts" if audit.is_strict else "first batch", _counts(audit)))
    texts = (_describe_step(steps, row) for steps in batches for row in range(len(steps["first"])))
    return lines + [(f"step {index}", text) for index, text in enumerate(itertools.islice(texts, _SHOWN_STEPS))]


def in_short(audit: RowAudit) -> str:
    """The layout, the counts and the roles, in two lines."""
    plan = audit.plan
    heading = f"read as {plan.layout.name}, {plan.options.alignment or plan.alignment}-aligned: {_counts(audit)}"
    return heading + "\n" + printable("; ".join(f"{role}: {paths}" for role, paths in _roles(plan).items()))


def _roles(plan: StepPlan) -> dict[str, str]:
    roles = {role: ", ".join(columns.list_paths(plan.roles[role])) for role in plan.columns}
    roles.setdefault("reward", "zeros")
    roles.setdefault("next_obs", "the next row's obs")
    roles["left out"] = columns.listing(list(left_out.unused(plan))) or "nothing"
    return roles


def _counts(audit: RowAudit) -> str:
    text = "{steps:,} steps in {episodes:,} episodes: {terminated:,} terminated, {truncated:,} truncated"
    if audit.counts["closing"]:
        text += "; {closing:,} rows only give a final observation"
    return text.format_map(audit.counts)


def _describe_columns(nest: Any) -> str:
    """The dtypes and shapes, such as "float32[17]", or "{pixels: uint8[64, 64], speed: float32[]}"."""
    texts = {}
    for name, column in columns.leaves_of(nest).items():
        dtype = getattr(column.dtype, "name", None) or str(column.dtype)
        texts[name] = dtype.removeprefix("torch.").replace("object", "text") + str(list(column.shape[1:]))
    if "" in texts:
        return texts[""]
    return "{" + columns.listing([f"{name}: {text}" for name, text in texts.items()]) + "}"


def _describe_step(steps: StepBatch, row: int) -> str:
    parts = [f"{role} {_values(steps[role], row)}" for role in ("obs", "action", "reward", "next_obs")]
    parts += [flag for flag in ("terminated", "truncated") if steps[flag][row]]
    return ", ".join(parts)


def _values(nest: Any, row: int) -> str:
    """A row's first values. Of a nest, those of the smallest column, which is the most telling."""
    if isinstance(nest, (Mapping, tuple, list)):
        name, column = min(columns.leaves_of(nest).items(), key=lambda pair: pair[1].size or np.inf)
        return f"{name}={_values(column, row)}"
    cell = nest[row, ...]
    values = cell.flat[:_SHOWN_VALUES].tolist()
    texts = [f"{value:.4g}" if isinstance(value, float) else f"{value!r:.24}" for value in values]
    if not cell.ndim:
        return texts[0]
    if cell.size > _SHOWN_VALUES:
        texts.append("...")
    return f"[{' '.join(texts)}]"
