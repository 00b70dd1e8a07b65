"""Fitting an env writer's steps to its tables: the form of their parts, the kinds to write, and the schema."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from replay_core.client.state import ClientState, check_name
from replay_core.client.table_rules import TableRules
from replay_core.errors import InvalidInputError, SignatureError
from replay_core.gate import gated
from replay_core.spec import arrays, tree
from replay_core.spec.compression import Codecs, Jpeg, check_codecs, codec_for
from replay_core.spec.kinds import Episodes, ItemKind, Sequences, Steps, Transitions, check_same_returns
from replay_core.spec.paths import covers, is_under
from replay_core.spec.signature import Field, Signature
from replay_core.storage.codecs import coding
from replay_core.storage.items.layout import JPEG, entry_bytes_of
from replay_core.writers.env.conventions import as_in_space
from replay_core.writers.env.parts import CodedFrames, StepPart, StepParts, reward_shape_of
from replay_core.writers.env.schema import RowPlan, Schema, is_stacked
from replay_core.writers.env.spaces import Path, VaryingPiece, replaced, space_of, varying_in

_MOST_SCHEMAS = 64
_schemas: dict[object, Schema] = {}  # by all that they follow from, since making one takes a millisecond


class StepPlanner:
    """Knows an env writer's tables and options. Making it refuses those that no step could put right.

    Lengths vary where the `env`'s space or a table's signature says so. A dataset has instead `declared`, by name, its
    fields that vary or come coded.
    """

    def __init__(
        self,
        client: ClientState,
        items: Mapping[str, ItemKind],
        compress: bool | Sequence[str] | Codecs | None,
        timeout: float | None,
        *,
        priority: Callable[[Any], Any] | None = None,
        env: Any = None,
        declared: Mapping[str, Field | CodedFrames] | None = None,
    ) -> None:
        _check_kinds(items)
        self.kinds = {check_name(table): kind for table, kind in items.items()}
        for table, kind in self.kinds.items() if priority is not None else ():
            with_priority = dataclasses.replace(kind, priority=priority)  # which checks it
            self.kinds[table] = kind if kind.priority else with_priority
        self._client = client
        self._timeout = timeout
        self._env = env
        self._declared = {} if declared is None else declared
        self._codecs = check_codecs(compress) if isinstance(compress, Mapping) else {}
        self._compress = True if isinstance(compress, Mapping) else _as_compress(compress)
        self._look()  # refuses an unknown table

    def _ask(self, table: str, refresh: bool = False) -> TableRules:
        return self._client.rules(table, self._client.begin("the writer's look at its tables", self._timeout), refresh)

    def _look(self) -> None:
        """Learn how the tables stand now. Another's write may have given one its signature."""
        self._rules = {table: self._ask(table) for table in self.kinds}
        self._signatures = {
            table: rules.signature
            for table, rules in self._rules.items()
            if rules.signature and not rules.info.flexible
        }

    @gated
    def obs_like(self, obs: Any, batch_shape: tuple[int, ...]) -> StepPart:
        """The observation's part, from a reset that comes before the first step."""
        self._look()
        return self._part_like("obs", obs, batch_shape)

    def plan_first(
        self,
        step: tuple[Any, ...],
        batch_shape: tuple[int, ...],
        action_shape: tuple[int, ...] | None,
        has_discount: bool,
        first_obs: StepPart | None = None,
    ) -> tuple[StepParts, Schema]:
        """Plan from the first step, given as to `StepParts.columns`, and perhaps from an earlier `obs_like`."""
        self._look()
        obs, action, extras, reward, *_ = step
        if first_obs is not None and all(rules.info.flexible for rules in self._rules.values()):
            first_obs = first_obs.loosened(obs, batch_shape)
        parts = StepParts(
            obs=first_obs or self._part_like("obs", obs, batch_shape),
            action=self._part_like("action", action, action_shape or batch_shape),
            extras=None if extras is None else self._part_like("extras", extras, action_shape or batch_shape),
            reward_shape=reward_shape_of(reward, batch_shape),
            has_discount=has_discount,
        )
        return self._plan(parts)

    def plan_saved(self, described: Mapping[str, Any]) -> tuple[StepParts, Schema]:
        """Plan from the parts in a writer's state."""
        self._look()
        return self._plan(StepParts.restore(described, self._env))

    def _part_like(self, name: str, value: Any, batch_shape: tuple[int, ...]) -> StepPart:
        varying = self._find_varying(name, value, batch_shape)
        for path, piece in varying.items():
            value = replaced(value, path, functools.partial(piece.empty, batch_shape))
        part = StepPart.like(name, value, batch_shape)
        fields = list(part.signature.fields)
        coded = {}
        for index, (path, full_name, field) in enumerate(zip(part.signature.paths, part.names, fields)):
            frames = self._declared.get(full_name)
            if any(path[: len(each)] == each for each in varying):
                fields[index] = Field((None, *field.shape[1:]), field.dtype)
            elif (
                frames is None and field.dtype == arrays.BYTES and isinstance(codec_for(self._codecs, full_name), Jpeg)
            ):
                blobs = arrays.to_numpy(tree.flatten_as(part.signature.node, value)[index], full_name)
                frames = self._jpegs_like(blobs, full_name, len(field.shape))
            if isinstance(frames, CodedFrames):
                coded[full_name] = frames
                fields[index] = Field((*field.shape, *frames.frame.shape), frames.frame.dtype)
        if varying or coded:
            part = StepPart(name, Signature(part.signature.node, fields), varying, coded)
        return part if self._env is None else as_in_space(part, self._env)

    def _jpegs_like(self, blobs: np.ndarray, name: str, stack_axes: int) -> CodedFrames:
        like = next((field.shape[stack_axes:] for _, each, field in self._table_fields() if each == name), None)
        shape = coding.shape_of_jpeg(blobs.flat[0] if blobs.size else b"", like, name)
        return CodedFrames(JPEG, Field(shape, np.uint8))

    def _table_fields(self) -> list[tuple[Path, str, Field]]:
        """One step's fields as the tables have them, where no stack is in the way."""
        found = []
        for table, signature in self._signatures.items():
            kind = self.kinds[table]
            first_only = getattr(kind, "first_only", ())
            for path, name, field in zip(signature.paths, signature.names, signature.fields):
                if path[:1] == ("obs",) and is_stacked(kind, name):
                    continue
                has_time = isinstance(kind, (Sequences, Episodes)) and not any(covers(p, name) for p in first_only)
                found.append((path, name, Field(field.shape[1:], field.dtype) if has_time else field))
        return found

    def _find_varying(self, name: str, value: Any, batch_shape: tuple[int, ...]) -> dict[Path, VaryingPiece]:
        """The pieces of a part whose length varies, by their paths in it."""
        stated: list[tuple[Path, Any]] = []
        if self._declared:
            paths = tree.flatten({name: value})[0].paths()
            stated = [(path, self._declared.get(tree.path_name(path))) for path in paths]
        elif any(signature.ragged for signature in self._signatures.values()):
            fields = self._table_fields()
            fixed = [each for _, each, field in fields if not entry_bytes_of(field)]  # one table may keep it to a shape
            for path, each, field in fields:
                if not codec_for(self._codecs, each) and not any(is_under(other, each) for other in fixed):
                    stated.append((path, field))
        candidates = varying_in(space_of(self._env, name), name)
        for path, field in stated:
            is_array = isinstance(field, Field) and entry_bytes_of(field) and path[:1] == (name,)
            if is_array and not any(path[1 : len(each) + 1] == each for each in candidates):
                candidates[path[1:]] = VaryingPiece(field)
        found = {}
        for path, piece in candidates.items():
            values: list[Any] = []
            replaced(value, path, values.append)
            if values and piece.has_this_form(values[0], batch_shape):
                found[path] = piece
        return found

    def _kind_to_write(self, table: str, kind: ItemKind) -> ItemKind:
        """The kind, with the `default_view` of a table of steps. A table that has one takes transitions as steps."""
        if not isinstance(kind, (Steps, Transitions)):
            return kind
        info = self._rules[table].info
        # The first write has fixed the default view for good, unless a server starts anew. A clear frees the rest.
        is_fixed = self._client.embedded and info.num_inserted and (info.steps is None or isinstance(kind, Steps))
        steps = info.steps if is_fixed else self._ask(table, refresh=True).info.steps
        if steps is None:
            return kind
        try:
            check_same_returns(steps, kind.default_view if isinstance(kind, Steps) else kind)
        except InvalidInputError as error:
            raise InvalidInputError(f"table {table!r}: {error}") from None
        if steps.default_view is None:
            return kind
        if isinstance(kind, Steps):
            return dataclasses.replace(kind, default_view=steps.default_view)
        if isinstance(steps.horizon, int) and steps.horizon < kind.n_step:
            steps = dataclasses.replace(steps, horizon=kind.n_step)
        if kind.frame_stack is None and not kind.stacked and steps.stacked:  # the writer's values are the same
            return dataclasses.replace(steps, priority=kind.priority)
        return dataclasses.replace(
            steps, **{each.name: getattr(kind, each.name) for each in dataclasses.fields(ItemKind)}
        )

    def _plan(self, parts: StepParts) -> tuple[StepParts, Schema]:
        """The parts with the dtypes that the tables already have, and how such steps are stored."""
        self.kinds = {table: self._kind_to_write(table, kind) for table, kind in self.kinds.items()}
        dtypes: dict[str, np.dtype] = {}
        for signature in reversed(self._signatures.values()):
            dtypes.update((name, field.dtype) for name, field in zip(signature.names, signature.fields))
        typed: dict[str, Any] = {part.name: part.with_dtypes(dtypes) for part in parts.nests()}
        parts = parts._replace(**typed, largest_reward=min(map(largest_reward, self.kinds.values())))
        kinds = [dataclasses.replace(kind, priority=None) if kind.priority else kind for kind in self.kinds.values()]
        options = repr((kinds, self._compress, self._codecs, parts.reward_shape, parts.has_discount))
        forms = [self._signatures[table].form() if table in self._signatures else None for table in self.kinds]
        name = options, *forms, *map(_form_of, parts.nests())
        if (schema := _schemas.get(name)) is None:
            if len(_schemas) >= _MOST_SCHEMAS:
                _schemas.clear()
            schema = _schemas[name] = self._make_schema(parts, kinds)
        return parts, schema

    def _make_schema(self, parts: StepParts, kinds: list[ItemKind]) -> Schema:
        """A schema whose items nest as those of their tables do. Refuses items that a table cannot take."""
        schema = Schema(parts, kinds, self._compress, self._codecs)
        for index, (table, plan) in enumerate(zip(self.kinds, schema.plans)):
            if (wanted := self._signatures.get(table)) is None:
                continue
            if isinstance(plan, RowPlan):
                signature = plan.signature.nested_as(wanted)
                schema.plans[index] = plan._replace(signature=signature)
            else:
                layout = plan.layout.nested_as(wanted)
                signature = layout.signature
                schema.plans[index] = plan._replace(layout=layout)
            if conflict := wanted.conflict(signature):
                raise SignatureError(f"table {table!r} cannot take the writer's items: {conflict}")
        return schema


def _form_of(part: StepPart) -> object:
    return part.name, part.signature.form(), *part.coded.items()


def _check_kinds(items: Any) -> None:
    kinds = items.values() if isinstance(items, Mapping) else ()
    if not kinds or not all(isinstance(kind, (Steps, Transitions, Sequences, Episodes)) for kind in kinds):
        raise InvalidInputError(f"items must be a dict such as {{'replay': rc.Transitions()}}, got {items!r}")
    if any(isinstance(kind, Sequences) and (kind.whole or kind.keys) for kind in kinds):
        raise InvalidInputError(
            "whole= and keys= are options of a view: write rc.Steps(), and draw with view=rc.Sequences(...). "
            "A writer of rc.Sequences leaves out an episode's padded last window with pad=False"
        )


def largest_reward(kind: ItemKind) -> float:
    """The largest reward of which the kind's n-step sums fit float32."""
    view = kind.default_view if isinstance(kind, Steps) else kind
    if not isinstance(view, Transitions):
        return arrays.LARGEST_FLOAT32
    return arrays.LARGEST_FLOAT32 / float(np.sum(view.gamma ** np.arange(view.n_step)))


def _as_compress(compress: Any) -> bool | Sequence[str]:
    if compress is None:
        return True
    if isinstance(compress, str):
        return [compress]
    if not isinstance(compress, (bool, Sequence)):
        raise InvalidInputError(
            f"compress must be True, False or a list of paths, or a dict of codecs by path, got {compress!r}"
        )
    return compress if isinstance(compress, bool) else list(compress)
