"""The sending half of an env writer: staged entries become blobs, blobs become items, and items are sent."""

import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.client.backend import Rider
from replay_core.errors import OutOfMemoryError
from replay_core.jit import record_address
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec import arrays
from replay_core.spec.keys import as_priorities
from replay_core.spec.kinds import Episodes, ItemKind, Sequences, Steps, Transitions
from replay_core.spec.signature import Field
from replay_core.storage.blobs import LARGEST_SMALL_BLOB, sort_free_ids
from replay_core.storage.coded_stacks import CodedStacks
from replay_core.storage.cutters import CutPlan, check_returns
from replay_core.storage.cutting import Cut
from replay_core.storage.layout import FRAME, TEXT
from replay_core.storage.packed import EpisodeEnd, ItemView
from replay_core.storage.reading import finish, read
from replay_core.storage.stacks import StackWriter
from replay_core.waiting import Deadline
from replay_core.writers.env import entries, step_items
from replay_core.writers.env.entries import END, ENVS, FIRST_FIELD, KINDS, RESET, STEP, Block, GroupPlan, StagedField
from replay_core.writers.env.schema import Group, Schema
from replay_core.writers.env.step_items import BuilderState, Cursor, History, Outbox
from replay_core.writers.worker import Worker

_ITEMS_AT_ONCE = 2**14
_HEAD_BYTES_AT_ONCE = 2**23
_BLOBS_RESERVED = 2**12
# Of a batch for a priority function.
_BATCH_BYTES = 2**25
_EPISODES_AT_ONCE = 16


class _Target:
    """One of the writer's tables."""

    def __init__(self, table: str, kind: ItemKind, plan: CutPlan, priority: Callable[[Any], Any] | None) -> None:
        self.table = table
        self.layouts = (plan.layout,)
        self.priority = kind.priority or priority
        self.outbox = outbox = Outbox(cutter=plan.cutter, length=1, stride=1, is_stream=isinstance(kind, Steps))
        self.items_an_entry = 4
        if isinstance(kind, Transitions):
            outbox.length = kind.n_step
            self.items_an_entry += kind.n_step  # an episode's end completes so many at once
        elif isinstance(kind, Sequences):
            outbox.length = kind.length
            outbox.stride = kind.stride or kind.length
            outbox.burn_in = kind.burn_in
            outbox.pad = kind.pad
            outbox.across_episodes = kind.across_episodes
        elif isinstance(kind, Episodes):
            outbox.length = step_items.WHOLE_EPISODE
        self.refs_an_item = plan.cutter.fixed_refs + (outbox.length + outbox.burn_in) * plan.cutter.step_refs

    def allocate(self, limit: int, num_envs: int) -> None:
        self.heads = np.empty(limit + self.items_an_entry, np.int32)
        self.homes = np.empty(limit + self.items_an_entry, np.int32)
        self.ends = np.empty(limit + 1 if self.outbox.is_stream else 0, EpisodeEnd.dtype)
        self.outbox.heads = self.heads
        self.outbox.homes = self.homes
        self.outbox.ends = self.ends
        self.outbox.cursors = np.zeros(num_envs, Cursor.dtype)


class Builder:
    """Call its methods in the worker's turn. Only `build_here` and `send_here` are safe against Ctrl-C."""

    def __init__(
        self,
        worker: Worker,
        items: Mapping[str, ItemKind],
        schema: Schema,
        num_envs: int,
        priority: Callable[[Any], Any] | None,
    ) -> None:
        self._worker = worker
        self._store = worker.store
        self._schema = schema
        self._stacks: list[StackWriter] = []
        self._coders: dict[int, CodedStacks] = {}  # by their groups' columns
        self._groups = [self._plan_group(group, num_envs) for group in schema.groups]
        self._targets = targets = [
            _Target(table, kind, plan, priority) for (table, kind), plan in zip(items.items(), schema.plans)
        ]
        longest = max(target.refs_an_item for target in targets)
        limit = max(min(_ITEMS_AT_ONCE, _HEAD_BYTES_AT_ONCE // (4 * longest + 4)), 1)
        for target in targets:
            target.allocate(limit, num_envs)
        histories = np.zeros(num_envs, History.dtype)
        histories["last"] = -1
        histories["home"] = np.arange(num_envs)
        weakref.finalize(self, step_items.free_rings, histories).atexit = False
        self.state = BuilderState(
            store=self._store.state,
            groups=np.array([record_address(group) for group in self._groups], np.int64),
            outboxes=np.array([record_address(target.outbox) for target in targets], np.int64),
            width=schema.width,
            obs_width=schema.obs_width,
            deepest=schema.deepest,
            histories=histories,
            first_stream=secrets.randbits(62),
            spreads_episodes=worker.is_bulk,
            entry_refs=np.zeros(schema.width, np.int32),
            cut=Cut(),
            outbox_limit=limit,
            blobs_an_entry=schema.width + 1 + sum(target.items_an_entry for target in targets),
        )
        # Whole blobs and users' functions take Python code that an interrupt could cut short.
        self.can_work_here = not schema.has_whole_blobs and not any(target.priority for target in targets)

    def _plan_group(self, group: Group, num_envs: int) -> GroupPlan:
        fields = StagedField.array(
            StagedField(column=FIRST_FIELD + source.index, cell_bytes=source.nbytes, offset=source.offset)
            for source in group.members
        )
        plan = GroupPlan(is_obs=group.is_obs, column=group.column, width=group.width, size=group.size, fields=fields)
        if group.coder is not None:
            (source,) = group.members
            frame = Field(source.spec.shape[len(source.spec.shape) - source.offset :], source.spec.dtype)
            self._coders[group.column] = CodedStacks(self._store, group.coder, frame, group.cells)
        if group.codec >= TEXT:
            plan.form = entries.TEXTS
        elif group.cells:
            self._stacks.append(
                StackWriter(self._store, num_envs, group.cells, group.size, is_coded=group.codec == FRAME)
            )
            plan.form = entries.STACKS
            plan.stack = self._stacks[-1].state
        return plan

    def confirmed(self, table: str) -> int:
        """How many items have gone into the table."""
        return self._outbox_of(table).confirmed + self._worker.confirmed_so_far(table)

    def unconfirmed(self, table: str) -> int:
        """How many items have been made for the table, and have yet to go in."""
        return self._outbox_of(table).count - self._worker.confirmed_so_far(table)

    def _outbox_of(self, table: str) -> Outbox:
        return next(target.outbox for target in self._targets if target.table == table)

    def take(self, block: Block) -> None:
        """A job: make and send the items that the block's entries complete."""
        self.send()
        state = self.state
        is_last = block.columns[KINDS][-1] == END
        if self._schema.has_whole_blobs:
            block.staged.texts = self._add_whole_blobs(block).reshape(-1)
        while block.staged.count:
            status = step_items.build(state, block.staged)
            if status == step_items.OUT_OF_MEMORY:
                raise OutOfMemoryError("the writer has no memory for more steps")
            if status == step_items.STORE_FULL:
                blobs = min(block.staged.count * state.blobs_an_entry, _BLOBS_RESERVED) + state.blobs_an_entry
                self._store.reserve(blobs, blobs * LARGEST_SMALL_BLOB)
            else:
                self.send()
        if is_last:
            for stacks in self._stacks:
                stacks.forget()
            for coder in self._coders.values():
                coder.forget()
        # Reuse scatters ids, and then every blob is a cache miss. This comes last so that a job starts with its longest
        # kernel, during which a writer that had to wait for room can go on.
        if self._store.state.high <= 8 * block.capacity * state.width:
            sort_free_ids(self._store.state)

    def _add_whole_blobs(self, block: Block) -> np.ndarray:
        """Store texts, varying arrays and coded frames, and return a line of references for each entry."""
        refs = np.zeros((block.capacity, self._schema.width), np.int32)
        for group in self._schema.groups:
            if group.codec < TEXT:
                continue
            (source,) = group.members
            column = block.columns[FIRST_FIELD + source.index]
            wanted = np.flatnonzero(np.isin(block.columns[KINDS], (STEP, RESET) if group.is_obs else STEP))
            if group.coder is None:
                lengths, data = arrays.encode_text(column[wanted], source.name)
                ids = self._store.add(data, lengths).reshape(len(wanted), group.cells)
            else:
                envs = block.columns[ENVS][wanted].tolist()
                ids = self._coders[group.column].add(envs, [column[entry, ...] for entry in wanted.tolist()])
            refs[wanted, group.column : group.column + group.cells] = ids
        return refs

    def send(self) -> None:
        """A job: empty the outboxes, waiting for as long as that takes."""
        worker = self._worker
        for target in self._targets:
            outbox = target.outbox
            check_returns(outbox.cutter)
            if outbox.count:
                step_items.confirm(self.state, outbox, worker.recall((target.table, outbox.ticket)))
            if outbox.count:
                view = ItemView(self._store.blobs, target.heads[: outbox.count], target.layouts)
                priorities = NO_PRIORITIES if target.priority is None else _priorities(target.priority, view)
                worker.put(target.table, view, priorities, target.homes[: outbox.count])
                step_items.confirm(self.state, outbox, outbox.count)
            if outbox.end_count:
                worker.end_episodes(target.table, target.ends[: outbox.end_count].copy())
                self.state.unsent -= outbox.end_count
                outbox.end_count = 0

    def build_here(self, block: Block) -> bool:
        """Build what can be built without a wait or an allocation. Returns whether that was the whole block."""
        return not self.state.unsent and step_items.build(self.state, block.staged) == step_items.ALL_TAKEN

    def send_here(self, deadline: Deadline, rider: Rider | None) -> bool:
        """Offer each table its items once. Returns whether nothing is left; `send` takes care of what is."""
        for target in self._targets:
            outbox = target.outbox
            count = outbox.count
            check_returns(outbox.cutter)
            if count:
                view = ItemView(self._store.blobs, target.heads[:count], target.layouts)
                own = rider if rider is not None and count == self.state.unsent else None  # only with the very last
                ticket = target.table, outbox.ticket
                inserted = self._worker.inserter.offer_once(target.table, view, ticket, deadline, own)
                step_items.confirm(self.state, outbox, inserted)
        return not self.state.unsent


def _priorities(function: Callable[[Any], Any], view: ItemView) -> np.ndarray:
    """Items share their steps but batches don't, so they are read a few at a time."""
    signature = view.layouts[0].signature
    size = _EPISODES_AT_ONCE
    if not signature.ragged:
        size = max(_BATCH_BYTES // max(signature.nbytes, 1), 1)
    parts = []
    for start in range(0, len(view.heads), size):
        (block,) = read(view.select(slice(start, start + size)))
        if not block.is_plain:
            block = finish(block)
        parts.append(as_priorities(function(block.signature.nest(block.arrays)), len(block)))
    return np.concatenate(parts)
