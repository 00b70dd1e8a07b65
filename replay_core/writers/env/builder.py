"""The sending half of an env writer: staged entries become blobs, blobs become items, and items are sent."""

import secrets
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_core.client.inserter import Rider
from replay_core.errors import OutOfMemoryError
from replay_core.jit import keeping_gil, record_address
from replay_core.protocol.calls import NO_PRIORITIES
from replay_core.spec.kinds import ItemKind
from replay_core.spec.signature import Field
from replay_core.storage.codecs.coded_stacks import CodedStacks
from replay_core.storage.codecs.stacks import StackState, StackWriter
from replay_core.storage.items.cutting import Cut
from replay_core.storage.items.layout import FRAME, TEXT
from replay_core.storage.pool.blobs import LARGEST_SMALL_BLOB, sort_free_ids
from replay_core.waiting import Deadline
from replay_core.writers.env import step_items
from replay_core.writers.env.entries import END, ENVS, KINDS, RESET, STEP, EntryBlock
from replay_core.writers.env.schema import RowPlan, Schema, StepField
from replay_core.writers.env.step_items import BuilderState, EnvHistory
from replay_core.writers.env.targets import ItemTarget, StepTarget, Target
from replay_core.writers.worker import Worker

_ITEMS_AT_ONCE = 2**14
_ROWS_AT_ONCE = 2**12  # of steps without blobs; so many stay in the cache
_BLOBS_RESERVED = 2**12
_FEW_ENTRIES = 64
_NO_STACK = StackState()
_build_briefly = keeping_gil(step_items.build)


def _addresses(records: Iterable[Any]) -> np.ndarray:
    return np.array(list(map(record_address, records)), np.int64)


class ItemBuilder:
    """Makes an env writer's items out of its entries, and sends them.

    Call its methods in the worker's turn.
    """

    def __init__(self, worker: Worker, items: Mapping[str, ItemKind], schema: Schema, num_envs: int) -> None:
        self.worker = worker
        self.schema = schema
        store = worker.store
        self._stacks: list[StackWriter] = []
        stack_states = [_NO_STACK] * len(schema.groups)
        for number, group in enumerate(schema.groups):
            if group.cells and group.codec < TEXT:
                self._stacks.append(
                    StackWriter(store, num_envs, group.cells, group.size, is_coded=group.codec == FRAME)
                )
                stack_states[number] = self._stacks[-1].state
        self._coders: list[tuple[StepField, CodedStacks]] = []
        for field in schema.fields:
            if field.coder is not None:
                frame = Field(field.spec.shape[len(field.spec.shape) - field.offset :], field.spec.dtype)
                self._coders.append((field, CodedStacks(store, field.coder, frame, field.group.cells)))
        most = _ITEMS_AT_ONCE if schema.width else max(_ROWS_AT_ONCE, num_envs)
        self.targets: list[Target] = []
        for (table, kind), plan in zip(items.items(), schema.plans):
            if isinstance(plan, RowPlan):
                self.targets.append(StepTarget(table, kind, store, most, num_envs, plan))
            else:
                self.targets.append(ItemTarget(table, kind, store, most, num_envs, plan))
        self.histories = histories = np.zeros(num_envs, EnvHistory.dtype)
        histories["last"] = -1
        histories["home"] = np.arange(num_envs)
        weakref.finalize(self, step_items.free_rings, histories).atexit = False
        self.state = BuilderState(
            store=store.state,
            groups=_addresses(schema.groups),
            stacks=_addresses(stack_states),
            item_outboxes=_addresses(each.outbox for each in self.targets if isinstance(each, ItemTarget)),
            step_outboxes=_addresses(each.outbox for each in self.targets if isinstance(each, StepTarget)),
            width=schema.width,
            obs_width=schema.obs_width,
            deepest=schema.deepest,
            histories=histories,
            first_stream=secrets.randbits(62),
            spreads_episodes=worker.is_bulk,
            entry_refs=np.zeros(schema.width, np.int32),
            cut=Cut(record_width=schema.width + 1),
            outbox_limit=min(target.limit for target in self.targets),
            blobs_an_entry=schema.width and schema.width + 1 + sum(target.items_an_entry for target in self.targets),
        )

    def take(self, block: EntryBlock) -> None:
        """A job: make and send the items that the block's entries complete."""
        self.send()
        state = self.state
        store = self.worker.store
        if self._coders:
            block.staged.coded = self._code_frames(block).reshape(-1)
        while block.staged.count:
            if step_items.build(state, block.staged) == step_items.STORE_FULL:
                blobs = min(block.staged.count * state.blobs_an_entry, _BLOBS_RESERVED) + state.blobs_an_entry
                store.reserve(blobs, blobs * LARGEST_SMALL_BLOB)
            else:
                self.send()
        if block.columns[KINDS][-1] == END:
            for stacks in self._stacks:
                stacks.forget()
            for _, coder in self._coders:
                coder.forget()
        # Reuse scatters ids, and then every blob is a cache miss. This comes last so that a job starts with its longest
        # kernel, during which a writer that had to wait for room can go on.
        if store.state.high <= 8 * block.capacity * state.width:
            sort_free_ids(store.state)

    def _code_frames(self, block: EntryBlock) -> np.ndarray:
        """Store the frames that have a codec, and return a line of references for each entry."""
        refs = np.zeros((block.capacity, self.schema.width), np.int32)
        for field, coder in self._coders:
            group = field.group
            wanted = np.flatnonzero(np.isin(block.columns[KINDS], (STEP, RESET) if group.is_obs else STEP))
            stacks = [block.columns[field.column][entry, ...] for entry in wanted.tolist()]
            ids = coder.add(block.columns[ENVS][wanted].tolist(), stacks)
            refs[wanted, group.column : group.column + group.cells] = ids
        return refs

    def has_unsent(self) -> bool:
        for target in self.targets:
            if target.outbox.count or target.outbox.end_count:
                return True
        return self.state.is_out_of_memory

    def send(self) -> None:
        """A job: empty the outboxes, waiting for as long as that takes."""
        worker = self.worker
        if self.state.is_out_of_memory:
            raise OutOfMemoryError("the writer has no memory for more steps")
        for target in self.targets:
            outbox = target.outbox
            if outbox.count:  # a reader's offer may have been cut short
                target.confirm(worker.retry(worker.inserter.recall, (target.table, outbox.ticket), worker.deadline))
            if outbox.count:
                worker.put(target.table, target.pending(), target.priorities(), target.homes[: outbox.count])
                target.confirm(outbox.count)
            if outbox.end_count:
                worker.retry(self._send_ends, target, worker.deadline)

    def _send_ends(self, target: Target, deadline: Deadline) -> None:
        self.worker.inserter.end_episodes(target.table, target.ends[: target.outbox.end_count].copy(), deadline)
        target.outbox.end_count = 0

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
            if outbox.count:
                is_last = is_all_sent and target is self.targets[-1] and not outbox.end_count
                priorities = NO_PRIORITIES if target.priority is None else self.worker.run_here(target.priorities)
                if priorities is None:
                    return False
                ticket = target.table, outbox.ticket
                inserted = self.worker.inserter.offer_once(
                    target.table, target.pending(), priorities, ticket, deadline, rider if is_last else None
                )
                target.confirm(inserted)
            if outbox.end_count and not outbox.count:
                self._send_ends(target, deadline)
            is_all_sent &= not outbox.count
        return is_all_sent
