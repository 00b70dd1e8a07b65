"""The sending half of an env writer: staged entries become blobs, blobs become items, and items are sent."""

import secrets
import weakref
from collections.abc import Mapping

import numpy as np

from replay_core.client.inserter import Rider
from replay_core.errors import OutOfMemoryError
from replay_core.jit import keeping_gil, record_address
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec.kinds import ItemKind, Steps
from replay_core.spec.signature import Field
from replay_core.storage.codecs.coded_stacks import CodedStacks
from replay_core.storage.codecs.stacks import StackWriter
from replay_core.storage.items.cutters import CutPlan
from replay_core.storage.items.cutting import Cut
from replay_core.storage.items.layout import FRAME, TEXT
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, sort_free_ids
from replay_core.waiting import Deadline
from replay_core.writers.env import entries, step_items
from replay_core.writers.env.entries import (
    END,
    ENVS,
    FIRST_FIELD,
    KINDS,
    RESET,
    STEP,
    EntryBlock,
    GroupPlan,
    StagedField,
)
from replay_core.writers.env.outboxes import Outbox
from replay_core.writers.env.schema import Group, RowPlan, Schema
from replay_core.writers.env.step_items import BuilderState, History
from replay_core.writers.env.targets import ItemTarget, Priority, StepTarget, Target
from replay_core.writers.worker import Worker

_ITEMS_AT_ONCE = 2**14
_ROWS_AT_ONCE = 2**12  # of steps without blobs; so many stay in the cache
_OUTBOX_BYTES = 2**23
_BLOBS_RESERVED = 2**12
_FEW_ENTRIES = 64
_build_briefly = keeping_gil(step_items.build)


def _outboxes_of(targets: list[Target], kind: type[Target]) -> np.ndarray:
    return np.array([record_address(target.outbox) for target in targets if isinstance(target, kind)], np.int64)


class Builder:
    """Makes an env writer's items out of its entries, and sends them.

    Call its methods in the worker's turn.
    """

    def __init__(
        self,
        worker: Worker,
        items: Mapping[str, ItemKind],
        schema: Schema,
        num_envs: int,
        priority: Priority | None,
    ) -> None:
        self._worker = worker
        self._store = worker.store
        self.schema = schema
        self._stacks: list[StackWriter] = []
        self._coders: dict[int, CodedStacks] = {}  # by their groups' columns
        self._groups = [self._plan_group(group, num_envs) for group in schema.groups]
        self.targets = targets = [
            self._target(table, kind, plan, kind.priority or priority)
            for (table, kind), plan in zip(items.items(), schema.plans)
        ]
        most = _ITEMS_AT_ONCE if schema.width else max(_ROWS_AT_ONCE, num_envs)
        limit = max(min(most, _OUTBOX_BYTES // max(target.item_bytes for target in targets)), 1)
        for target in targets:
            target.allocate(limit, num_envs)
        self.histories = histories = np.zeros(num_envs, History.dtype)
        histories["last"] = -1
        histories["home"] = np.arange(num_envs)
        weakref.finalize(self, step_items.free_rings, histories).atexit = False
        self.state = BuilderState(
            store=self._store.state,
            groups=np.array([record_address(group) for group in self._groups], np.int64),
            item_outboxes=_outboxes_of(targets, ItemTarget),
            step_outboxes=_outboxes_of(targets, StepTarget),
            width=schema.width,
            obs_width=schema.obs_width,
            deepest=schema.deepest,
            histories=histories,
            first_stream=secrets.randbits(62),
            spreads_episodes=worker.is_bulk,
            entry_refs=np.zeros(schema.width, np.int32),
            cut=Cut(record_width=schema.width + 1),
            outbox_limit=limit,
            blobs_an_entry=schema.width and schema.width + 1 + sum(target.items_an_entry for target in targets),
        )
        self.can_work_here = not schema.has_coders  # coding takes long

    def _target(self, table: str, kind: ItemKind, plan: CutPlan | RowPlan, priority: Priority | None) -> Target:
        if isinstance(plan, CutPlan):
            return ItemTarget(table, self._store, priority, kind, plan)
        assert isinstance(kind, Steps)
        return StepTarget(table, self._store, priority, kind, plan, self.schema.sources)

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
            plan.form = entries.CODED
        elif group.codec >= TEXT:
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
        return next(target.outbox for target in self.targets if target.table == table)

    def take(self, block: EntryBlock) -> None:
        """A job: make and send the items that the block's entries complete."""
        self.send()
        state = self.state
        is_last = block.columns[KINDS][-1] == END
        if self.schema.has_coders:
            block.staged.coded = self._code_frames(block).reshape(-1)
        while block.staged.count:
            status = step_items.build(state, block.staged)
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

    def _code_frames(self, block: EntryBlock) -> np.ndarray:
        """Store the frames that have a codec, and return a line of references for each entry."""
        refs = np.zeros((block.capacity, self.schema.width), np.int32)
        for group in self.schema.groups:
            if group.coder is not None:
                column = block.columns[FIRST_FIELD + group.members[0].index]
                wanted = np.flatnonzero(np.isin(block.columns[KINDS], (STEP, RESET) if group.is_obs else STEP))
                envs = block.columns[ENVS][wanted].tolist()
                ids = self._coders[group.column].add(envs, [column[entry, ...] for entry in wanted.tolist()])
                refs[wanted, group.column : group.column + group.cells] = ids
        return refs

    def has_unsent(self) -> bool:
        for target in self.targets:
            if target.outbox.count or len(target.ends()):
                return True
        return self.state.is_out_of_memory

    def send(self) -> None:
        """A job: empty the outboxes, waiting for as long as that takes."""
        worker = self._worker
        if self.state.is_out_of_memory:
            raise OutOfMemoryError("the writer has no memory for more steps")
        for target in self.targets:
            outbox = target.outbox
            if outbox.count:
                target.confirm(worker.recall((target.table, outbox.ticket)))
            if outbox.count:
                worker.put(target.table, target.pending(), target.priorities(), target.homes[: outbox.count])
                target.confirm(outbox.count)
            if len(ends := target.ends()):
                worker.end_episodes(target.table, ends)
                target.confirm_ends()

    def build_here(self, block: EntryBlock) -> bool:
        """Build what can be built without a wait or an allocation. Returns whether that was the whole block."""
        is_brief = block.staged.count <= _FEW_ENTRIES and not self.schema.width
        build = _build_briefly if is_brief else step_items.build
        return not self.has_unsent() and build(self.state, block.staged) == step_items.ALL_TAKEN

    def send_here(self, deadline: Deadline, rider: Rider | None) -> bool:
        """Offer each table its items once. Returns whether nothing is left; `send` takes care of what is."""
        is_all_sent = True
        for target in self.targets:
            outbox = target.outbox
            ends = target.ends()
            if outbox.count:
                is_last = is_all_sent and target is self.targets[-1] and not len(ends)
                priorities = NO_PRIORITIES if target.priority is None else self._worker.run_here(target.priorities)
                if priorities is None:
                    return False
                ticket = target.table, outbox.ticket
                inserted = self._worker.inserter.offer_once(
                    target.table, target.pending(), priorities, ticket, deadline, rider if is_last else None
                )
                target.confirm(inserted)
            if len(ends) and not outbox.count:
                self._worker.inserter.end_episodes(target.table, ends, deadline)
                target.confirm_ends()
            is_all_sent &= not outbox.count
        return is_all_sent
