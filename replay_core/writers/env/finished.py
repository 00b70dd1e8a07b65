"""`insert` into a table of steps that stands in for one of transitions. Each item becomes an episode of one step."""

import dataclasses
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay_core.client.state import ClientState
from replay_core.client.table_rules import Piece, TableRules
from replay_core.errors import InvalidInputError, ReplayError
from replay_core.protocol.calls import NO_KEYS, Admission
from replay_core.spec import arrays
from replay_core.spec.compression import Codecs
from replay_core.spec.kinds import Steps, default_view_of
from replay_core.spec.paths import covers
from replay_core.spec.signature import Signature
from replay_core.storage.items.packed import NO_INT32, PackedItems
from replay_core.storage.items.packed_kernels import interleave
from replay_core.storage.steps.rows import StepStamp
from replay_core.storage.steps.stamped import offsets_in_rows, stamp_episodes
from replay_core.waiting import Deadline
from replay_core.writers.env.offline import FlatWriter
from replay_core.writers.env.parts import StepPart, StepParts, signed_discounts
from replay_core.writers.env.planning import largest_reward
from replay_core.writers.env.schema import RowPlan, Schema

_MESSAGE_BYTES = 2**20


class EpisodePacker:
    """Makes the rows of one table's steps out of columns, unless those refer to blobs."""

    def __init__(self, steps: Steps, signature: Signature) -> None:
        self.kind = dataclasses.replace(steps, stacked=steps.stacked or steps.frame_stack is not None)  # whole stacks
        self._signature = signature
        spec = _by_name(signature.spec())
        obs, action = (StepPart(name, Signature.of_spec(spec[name])) for name in ("obs", "action"))
        extras = StepPart("extras", Signature.of_spec(spec["extras"])) if "extras" in spec else None
        self._parts = StepParts(obs, action, extras, spec["reward"].shape, False, largest_reward(steps))
        (plan,) = Schema(self._parts, [self.kind], True, {}).plans
        assert isinstance(plan, RowPlan)
        self.rows = plan.rows
        self._offsets = offsets_in_rows(plan.rows, signature)
        self._stream = secrets.randbits(62)
        self._position = 0  # if episodes arrive in another order, the table starts a new stream

    def as_episodes(self, columns: Sequence[Any]) -> list[Any]:
        """Checked columns of transitions, with the flags and discounts of steps that end their episodes."""
        named = dict(zip(self._signature.names, columns))
        batch_shape = (len(columns[0]),)
        gamma = default_view_of(self.kind).gamma  # the view multiplies a step's discount by it
        named["reward"] = self._parts.rewards(named["reward"], batch_shape)
        named["discount"] = signed_discounts(named["discount"] / (gamma or 1.0), batch_shape)
        named["truncated"] = np.asarray(named["truncated"], bool) | ~np.asarray(named["terminated"], bool)
        return list(named.values())

    def pack(self, columns: Sequence[np.ndarray]) -> PackedItems:
        count = len(columns[0])
        row_bytes = self.rows.row_bytes
        data = np.zeros(2 * count * row_bytes, np.uint8)
        for column, field, offset in zip(columns, self._signature.fields, self._offsets):
            interleave(arrays.as_bytes(column.astype(field.dtype, copy=False)), count, offset, 2 * row_bytes, data)
        stamps = np.empty(count, StepStamp.dtype)
        stamp_episodes(stamps, self._stream, self._position)
        self._position += 2 * count
        lengths = np.full(2 * count, row_bytes, np.int32)
        return PackedItems((self.rows.layout,), NO_INT32, 2 * count, lengths, data, NO_INT32, stamps)


@dataclasses.dataclass
class PendingEpisodes:
    """Episodes of one step as checked columns, which are packed a chunk at a time."""

    packer: EpisodePacker
    columns: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.columns[0])

    def select(self, chosen: slice | np.ndarray) -> "PendingEpisodes":
        return PendingEpisodes(self.packer, [column[chosen] for column in self.columns])

    def chunk(self) -> int:
        return max(_MESSAGE_BYTES // (2 * self.packer.rows.row_bytes + StepStamp.dtype.itemsize), 1)

    def pack(self) -> PackedItems:
        return self.packer.pack(self.columns)


_packers: "weakref.WeakKeyDictionary[TableRules, EpisodePacker]" = weakref.WeakKeyDictionary()


def insert_as_steps(
    client: ClientState,
    table: str,
    rules: TableRules,
    pieces: Sequence[Piece],
    codecs: Codecs,
    deadline: Deadline,
    *,
    admission: Admission = Admission.ASK,
    on_keys: Callable[[np.ndarray], object] = lambda keys: None,
) -> np.ndarray:
    """Insert transitions, and return their keys. The table's `default_view` shows rewards and discounts as given.

    `on_keys` is told of all items that go in, even if the call then fails.
    """
    assert rules.info.steps is not None and rules.signature is not None
    if rules.signature.ragged:
        raise InvalidInputError(f"table {table!r} holds rc.Steps of varying lengths, which only a writer can add")
    if not pieces:
        return np.empty(0, np.int64)
    ((pending, priorities),) = pieces  # items of one shape have one layout
    if (packer := _packers.get(rules)) is None:
        packer = _packers[rules] = EpisodePacker(rules.info.steps, rules.signature)
    columns = packer.as_episodes(pending.columns)
    inserted = [NO_KEYS]  # 0 stands for an item that has not gone in
    deadline.what = f"insert({len(pending)}) into {table!r}"
    try:
        if codecs or packer.rows.layout.tracks:  # a writer makes the blobs
            kind = dataclasses.replace(packer.kind, priority=_dealing(priorities) if len(priorities) else None)
            timeout = None if deadline.end == np.inf else max(deadline.end - time.monotonic(), 0)
            codecs = {path: codec for path, codec in codecs.items() if not covers("next_obs", path)}
            writer = FlatWriter(
                client, table, kind, inserted.append, timeout=timeout, codecs=codecs, admission=admission
            )
            with writer:
                writer.write(**_by_name(rules.signature.nest(columns)), first=np.ones(len(pending), bool))
        else:
            inserted = [np.zeros(len(pending), np.int64)]
            episodes = PendingEpisodes(packer, columns)
            client.backend.inserter().put(table, episodes, priorities, inserted[0], deadline, admission)
    except ReplayError as error:
        error.inserted = int(sum(map(np.count_nonzero, inserted)))
        raise
    finally:
        keys = np.concatenate(inserted)
        on_keys(keys[keys != 0])
    return keys


def _by_name(transition: Any) -> dict[str, Any]:
    """A transition as a dict. A table's signature may have made a namedtuple of it."""
    return transition if isinstance(transition, dict) else transition._asdict()


def _dealing(priorities: np.ndarray) -> Callable[[Any], np.ndarray]:
    """A priority function that gives out these values in turn."""

    def deal(batch: Any) -> np.ndarray:
        nonlocal priorities
        taken, priorities = np.split(priorities, [len(_by_name(batch)["reward"])])
        return taken

    return deal
