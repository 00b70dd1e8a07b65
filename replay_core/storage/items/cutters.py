"""Planning a kind of item that is cut when it is written: its layout, and the `Cutter` that fills its heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from replay_core.spec import tree
from replay_core.spec.kinds import ItemKind, Sequences, Transitions
from replay_core.spec.paths import check_paths, covers
from replay_core.spec.signature import Field, element_count
from replay_core.storage.items.cutting import (
    AT_FIRST,
    AT_LAST,
    REWARD_START,
    THROUGHOUT,
    Cutter,
    StepHeader,
    TrackSource,
)
from replay_core.storage.items.layout import RAW, VARYING, Layout, LayoutBuilder, nbytes_of
from replay_core.storage.steps.rows import FLAG, FLOAT, BlobField

_IN_HEAD = -1  # the span of a transition's own fields


class CutPlan(NamedTuple):
    """The layout of a kind of item, and the cutter that makes its heads."""

    layout: Layout
    cutter: Cutter


def plan_cut(
    kind: ItemKind, parts: Mapping[str, Any], reward: Field, shows_discount: bool, header_column: int
) -> CutPlan:
    """Plan `Transitions`, `Sequences` or `Episodes`.

    Args:
        parts: "obs", "action" and perhaps "extras", each a nest of `BlobField`s whose tracks are `TrackSource`.
        shows_discount: The env gives its own discount, so sequences have a field for it.
        header_column: Where a position refers to the blob that starts with its `StepHeader`.
    """
    cutter = Cutter(header_column=header_column, return_floats=1 + element_count(reward.shape))
    first_only = kind.first_only if isinstance(kind, Sequences) else ()

    def part(name: str, span: int) -> Any:
        node, fields = tree.flatten(parts[name])
        spans = [AT_FIRST if any(covers(path, field.name) for path in first_only) else span for field in fields]
        spanning = [replace(each, track=replace(each.track, span=n)) for each, n in zip(fields, spans)]
        return tree.builder(node)(spanning)

    def header(span: int, *names: str) -> dict[str, BlobField]:
        fields = {}
        for name in names:
            spec = {"reward": reward, "discount": FLOAT}.get(name, FLAG)
            offset = REWARD_START if name == "reward" else StepHeader.offset_of(name)
            track = TrackSource(header_column, width=1, depth=1, span=span)
            fields[name] = BlobField(name, spec, track, 1, RAW, offset, nbytes_of(spec))
        return fields

    span = AT_FIRST if isinstance(kind, Transitions) else THROUGHOUT
    item = {"obs": part("obs", span), "action": part("action", span)}
    extras = {"extras": part("extras", span)} if "extras" in parts else {}
    if isinstance(kind, Transitions):
        cutter.is_transition = True
        cutter.gamma = kind.gamma
        cutter.steps = np.empty(kind.n_step, np.int64)
        item |= header(_IN_HEAD, "reward", "discount")
        item["next_obs"] = part("obs", AT_LAST)
        item |= header(_IN_HEAD, "terminated", "truncated")
        returns = Transitions(kind.n_step, kind.gamma)
        return _finish(cutter, item | extras, kind.n_step, REWARD_START + nbytes_of(reward), returns)
    check_paths("first_only", first_only, [field.name for field in tree.flatten(parts)[1]])
    item |= header(span, "reward", "terminated", "truncated", "mask")
    if isinstance(kind, Sequences) and kind.across_episodes:
        item |= header(span, "first")
    if shows_discount:
        item |= header(span, "discount")
    return _finish(cutter, item | extras, kind.length + kind.burn_in if isinstance(kind, Sequences) else None, 0, None)


def _finish(cutter: Cutter, item: Any, steps: int | None, inline_bytes: int, returns: Transitions | None) -> CutPlan:
    """Lay out `item`, a nest of `BlobField`s, and give the cutter its tracks. `steps` is None if it varies."""
    node, fields = tree.flatten(item)
    builder = LayoutBuilder(inline=inline_bytes)
    for field in fields:
        track = field.track
        spec = field.spec
        positions = 1
        if track.span == THROUGHOUT:
            positions = (steps or 0) + track.is_obs
            spec = Field((None if steps is None else positions, *spec.shape), spec.dtype)
        if track.span == _IN_HEAD:
            builder.add_inline(spec, field.offset)
        else:
            refs = VARYING if steps is None else positions * field.refs
            builder.add_track(spec, field.codec, field.offset, field.size, refs=refs, source=track)
    layout = builder.build(node, returns)
    tracks = builder.sources
    cutter.tracks = TrackSource.array(tracks)
    cutter.step_refs = sum(each.width * each.depth for each in tracks if each.span == THROUGHOUT)
    cutter.fixed_refs = sum(each.width * each.depth for each in tracks if each.span != THROUGHOUT or each.is_obs)
    cutter.has_track_lengths = steps is None
    cutter.refs_start = layout.refs_start
    return CutPlan(layout, cutter)
