"""A table at a glance, as text and as HTML for notebooks."""

import html
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replay_core.client import batches
from replay_core.client.backend import Backend
from replay_core.limits import SHARD_SHIFT
from replay_core.protocol import calls
from replay_core.spec.arrays import dtype_name
from replay_core.spec.signature import Signature
from replay_core.spec.table import TableInfo
from replay_core.spec.views import Window, describe_view
from replay_core.waiting import Deadline

_BINS = 20
_MOST_ITEMS_READ = 4096
_MOST_BYTES_READ = 2**25
_BAR_PIXELS = 60
_SMALLEST_VIEW = describe_view(Window({"first": [0]}))


class Histogram(NamedTuple):
    """Counts in bins, and the edges of those, as `np.histogram` gives them."""

    counts: np.ndarray
    edges: np.ndarray


@dataclass(frozen=True, repr=False)
class TableSummary:
    """A table at a glance, from `Client.summary`.

    Attributes:
        priority: Of up to 4,096 items from all over the table; fewer if they are large.
        age: Of all items, in inserts into the service or shard since.
    """

    info: TableInfo
    priority: Histogram
    age: Histogram

    def _fields(self) -> list[tuple[str, str]]:
        if self.info.signature is None:
            return []
        signature = Signature.of_spec(self.info.signature)
        pairs = zip(signature.names, signature.fields)
        return [(name or "(item)", f"{dtype_name(field.dtype)} {field.shape}") for name, field in pairs]

    def _fill(self) -> str:
        info = self.info
        return f"{info.size:,} of {info.max_size:,} items ({info.size / info.max_size:.0%}), {info.bytes:,} bytes"

    def __repr__(self) -> str:
        lines = [f"table {self.info.name!r}: {self._fill()}"]
        lines += [f"  {name!r}: {spec}" for name, spec in self._fields()]
        for title, histogram in (("priority", self.priority), ("age", self.age)):
            if histogram.counts.any():
                lines.append(f"  {title} from {_range_of(histogram)}: {histogram.counts.tolist()}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        info = self.info
        rules = f"sampler {info.sampler}, remover {info.remover}, limiter {info.limiter}"
        rows = "".join(
            f"<tr><td>{html.escape(name)}</td><td>{html.escape(spec)}</td></tr>" for name, spec in self._fields()
        )
        return (
            # These classes keep Jupyter from reading a name with dollar signs as a formula.
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(info.name)}</b> '
            f'<progress value="{info.size}" max="{info.max_size}"></progress> {self._fill()}'
            f"<br>{html.escape(rules)}<table>{rows}</table>"
            f"{_bars('priority', self.priority)}{_bars('age, in inserts', self.age)}</div>"
        )


def _range_of(histogram: Histogram) -> str:
    return f"{histogram.edges[0]:.4g} to {histogram.edges[-1]:.4g}"


def _bars(title: str, histogram: Histogram) -> str:
    if not histogram.counts.any():
        return ""
    heights = np.ceil(histogram.counts / histogram.counts.max() * _BAR_PIXELS)
    bars = "".join(
        f'<div title="{count} from {edge:.4g}" style="width:9px;height:{height:.0f}px;background:#1f6fb2"></div>'
        for count, edge, height in zip(histogram.counts, histogram.edges, heights)
    )
    return (
        '<div style="display:inline-block;margin-right:2em">'
        f'<div style="display:flex;gap:1px;align-items:flex-end;height:{_BAR_PIXELS}px">{bars}</div>'
        f"{title}: {_range_of(histogram)}</div>"
    )


def summarize(backend: Backend, table: str, deadline: Deadline) -> TableSummary:
    """What `Client.summary` returns."""
    (info,) = backend.run(calls.describe([table]), deadline)
    keys = backend.run(calls.keys(table), deadline)
    view = ""
    item_bytes = info.bytes // max(info.size, 1)
    if info.steps is not None:
        view = _SMALLEST_VIEW
        item_bytes = 1
    elif info.signature is not None:
        item_bytes = max(item_bytes, Signature.of_spec(info.signature).nbytes)
    count = min(len(keys), _MOST_ITEMS_READ, max(_MOST_BYTES_READ // max(item_bytes, 1), 1))
    chosen = keys[np.linspace(0, len(keys) - 1, count).astype(int)]
    priorities = batches.info_of(backend.run(calls.fetch(table, chosen, view), deadline).info).priority
    return TableSummary(info, _histogram(priorities), _histogram(_ages(keys)))


def _histogram(values: np.ndarray) -> Histogram:
    if len(values) and values.max() - values.min() <= 1e-9 * values.max():  # too close together for bins
        return Histogram(np.array([len(values)]), np.array([values.min(), values.max()]))
    return Histogram(*np.histogram(values, _BINS))


def _ages(keys: np.ndarray) -> np.ndarray:
    """Each item's age in inserts. Keys count a shard's inserts, but leap at a restart."""
    ages = [np.empty(0, np.int64)]
    for own in np.split(keys, np.flatnonzero(np.diff(keys >> SHARD_SHIFT)) + 1):
        gaps = np.diff(own, append=own[-1:])
        gaps[gaps >= 2**31] = 1
        ages.append(np.cumsum(gaps[::-1]))
    return np.concatenate(ages)
