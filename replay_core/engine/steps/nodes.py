"""The format of a table's nodes, which follows from the layout of the transitions that its writers send.

A node has a `StepHeader`, the reward, a version if anything is mutable, the step's and the observation's plain fields,
and last the references of frames, texts and large observations.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay_core.engine.steps.intake import IntakePlan, Move
from replay_core.engine.steps.streams import NO_VERSION
from replay_core.errors import InvalidInputError
from replay_core.limits import MAX_ITEM_BYTES, check_int
from replay_core.spec import tree
from replay_core.spec.paths import covers
from replay_core.spec.signature import Field, Signature
from replay_core.storage.cutters import FLAG, FLOAT, Refs, StepField, StepFormat, nbytes_of
from replay_core.storage.cutting import MOST_AGE, REWARD_START, StepHeader, StepStamp
from replay_core.storage.layout import INLINE, RAW, VARYING, Layout, Place

_LARGEST_COPIED_OBS = 1024  # bytes; a larger one stays a blob of its own, which other tables can share
_PARTS = ("obs", "action", "extras")
_SCALARS = {"discount": FLOAT, "terminated": FLAG, "truncated": FLAG}


@dataclass
class _Leaf:
    """A field of the transition."""

    name: str
    spec: Field
    place: Place


@dataclass
class _Plan:
    """What is gathered while the node's fields are placed."""

    inline: int
    opening: list[Move] = field(default_factory=list)
    step: list[Move] = field(default_factory=list)
    tracks: list[int] = field(default_factory=list)  # the references of each
    numbers: dict[tuple[int | None, int], int] = field(default_factory=dict)  # by the transition's tracks


class NodeFormat:
    """Any `transition` is safe to give: what is not a writer's is refused."""

    def __init__(self, transition: Layout) -> None:
        options = transition.stream
        assert options is not None
        self.transition = transition
        self.kind = options.kind
        leaves = _leaves_by_part(transition)
        (reward,) = leaves["reward"]
        plan = _Plan(REWARD_START + nbytes_of(reward.spec))
        plan.step.append(_copy_of(reward, REWARD_START))
        for name in ("terminated", "truncated"):
            plan.step.append(_copy_of(leaves[name][0], StepHeader.offset_of(name)))
        self.version_offset = NO_VERSION
        if options.kind.mutable:
            self.version_offset = plan.inline
            plan.inline += 4

        places = {}
        for part in ("action", "extras"):
            places[part] = [self._place(plan, leaf, None) for leaf in leaves.get(part, [])]
        places["obs"] = [self._place(plan, *pair) for pair in zip(leaves["next_obs"], leaves["obs"])]
        plan.inline += -plan.inline % 4
        check_int("a step's bytes", plan.inline + 4 * sum(plan.tracks), 0, MAX_ITEM_BYTES)
        starts = [plan.inline + 4 * sum(plan.tracks[:number]) for number in range(len(plan.tracks))]
        for (opening_track, track), number in plan.numbers.items():
            plan.step.append(Move(track=track, takes_refs=True, target=starts[number]))
            if opening_track is not None:
                plan.opening.append(Move(track=opening_track, takes_refs=True, target=starts[number]))

        parts = {}
        for part, node in zip(transition.signature.node.keys, transition.signature.node.children):
            if part in _PARTS:
                fields = [_step_field(*pair, plan, starts) for pair in zip(leaves[part], places[part])]
                parts[part] = tree.builder(node)(fields)
        self.step = StepFormat(parts, reward.spec, options.shows_discount, 2, 0, 1)
        in_order = [(leaf, place) for part in _PARTS for leaf, place in zip(leaves.get(part, []), places[part])]
        signature = Signature.of_spec([leaf.spec for leaf, _ in in_order])
        self.layout = Layout(signature, [place for _, place in in_order], plan.tracks, plan.inline)
        self.mutable = {
            name: each
            for name, each in self.step.fields().items()
            if any(covers(path, name) for path in options.kind.mutable) and _can_be_written(each)
        }
        self.intake = IntakePlan(
            transition=transition.plan,
            node_bytes=plan.inline + 4 * sum(plan.tracks),
            horizon=MOST_AGE if options.kind.horizon == "episode" else options.kind.horizon,
            opening=Move.array(plan.opening),
            step=Move.array(plan.step),
        )

    def _place(self, plan: _Plan, leaf: _Leaf, opening: _Leaf | None) -> Place:
        """Find a field its place in the node. For an observation's field, `leaf` is of `next_obs`."""
        place = leaf.place
        if self._is_copied(place, is_obs=opening is not None):
            if opening is not None and not self._is_copied(opening.place, is_obs=True):
                raise _malformed()
            plan.step.append(_copy_of(leaf, plan.inline))
            if opening is not None:
                plan.opening.append(_copy_of(opening, plan.inline))
            plan.inline += nbytes_of(leaf.spec)
            return Place(INLINE, RAW, plan.inline - nbytes_of(leaf.spec), nbytes_of(leaf.spec))
        lengths = self.transition.tracks
        opening_track = None
        if opening is not None:
            opening_track = opening.place.track
            if (
                opening_track == INLINE
                or opening.place[1:] != place[1:]
                or lengths[opening_track] != lengths[place.track]
            ):
                raise _malformed()
        number = plan.numbers.setdefault((opening_track, place.track), len(plan.tracks))
        if number == len(plan.tracks):
            plan.tracks.append(lengths[place.track])
        return place._replace(track=number)

    def _is_copied(self, place: Place, *, is_obs: bool) -> bool:
        if place.track == INLINE:
            return True
        if place.codec != RAW or self.transition.tracks[place.track] != 1:
            return False
        on_track = sum(other.size for other in self.transition.places if other.track == place.track)
        return not is_obs or on_track <= _LARGEST_COPIED_OBS

    def conflict(self, other: "NodeFormat") -> str | None:
        """Why the steps of `other`, which have the same fields, cannot lie beside these."""
        if self.mutable.keys() != other.mutable.keys():
            return f"its steps have mutable={tuple(self.mutable)}, and these have {tuple(other.mutable)}"
        if self.layout.text != other.layout.text:
            return "its steps were written with other settings of compress, frame_stack or stacked"
        return None


def _malformed() -> InvalidInputError:
    return InvalidInputError("malformed items: they are not the steps of an env writer")


def _leaves_by_part(transition: Layout) -> dict[Any, list[_Leaf]]:
    signature = transition.signature
    leaves: dict[Any, list[_Leaf]] = {key: [] for key in signature.node.keys}
    for path, name, spec, place in zip(signature.paths, signature.names, signature.fields, transition.places):
        if not path:
            raise _malformed()
        leaves[path[0]].append(_Leaf(name, spec, place))
    specs = {part: [leaf.spec for leaf in each] for part, each in leaves.items()}
    is_sound = (
        transition.inline >= StepStamp.dtype.itemsize
        and VARYING not in transition.tracks
        and specs.keys() - {"extras"} == {"obs", "action", "reward", "next_obs", *_SCALARS}
        and specs["obs"] == specs["next_obs"]
        and len(specs["obs"]) > 0
        and [spec.dtype for spec in specs["reward"]] == [np.float32]
        and all(specs[name] == [spec] for name, spec in _SCALARS.items())
        and all(leaves[name][0].place.track == INLINE for name in ("reward", *_SCALARS))
    )
    if not is_sound:
        raise _malformed()
    return leaves


def _copy_of(leaf: _Leaf, target: int) -> Move:
    return Move(track=leaf.place.track, offset=leaf.place.offset, size=leaf.place.size, target=target)


def _step_field(leaf: _Leaf, place: Place, plan: _Plan, starts: list[int]) -> StepField:
    is_obs = covers("obs", leaf.name)
    refs = Refs(0, is_obs=is_obs)
    if place.track != INLINE:
        refs = Refs(0, starts[place.track], plan.tracks[place.track], is_obs)
    return StepField(leaf.name, leaf.spec, refs, place.codec, place.offset, place.size)


def _can_be_written(each: StepField) -> bool:
    """Whether it lies in the node itself, and has no bearing on where episodes begin and end."""
    return each.refs == Refs(0) and each.name not in ("terminated", "truncated", "first", "discount")
