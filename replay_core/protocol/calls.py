"""The calls of a service: the types of their arguments and results, and then the table that declares each call."""

import enum
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from replay_core.spec.ragged import Ragged
from replay_core.spec.selectors import Selector
from replay_core.spec.table import TableInfo
from replay_core.storage.batches.columns import take_rows
from replay_core.storage.items.packed import NO_INT32, ItemView, PackedItems
from replay_core.storage.steps.rows import EpisodeEnd
from replay_core.storage.steps.stamped import StampedRows

Result = TypeVar("Result")
NO_KEYS = np.empty(0, np.int64)
NO_PRIORITIES = np.empty(0, np.float64)
NO_ENDS = np.empty(0, EpisodeEnd.dtype)


class Admission(enum.IntEnum):
    """How a write is to meet its table's limiter."""

    ASK = 0  # the limiter decides
    CONTINUE = 1  # the rest of a call that a ratio limiter has admitted
    BULK = 2  # offline data: a ratio limiter neither holds it nor is put in debt by it


Items = PackedItems | ItemView | StampedRows  # only an embedded writer gives the last two


class Write(NamedTuple):
    """One message of items for a table, which takes as many as it admits."""

    table: str
    packed: Items | None  # None to send just `drop` or `ends`
    priorities: np.ndarray = NO_PRIORITIES  # empty for the largest live priority
    admission: Admission = Admission.ASK
    drop: np.ndarray = NO_INT32  # names of held blobs that the writer is done with
    ends: np.ndarray = NO_ENDS
    receipt: tuple[int, int] | None = None  # a name and a serial, under which the engine remembers the result
    updates: Sequence["Update"] = ()  # that a server applies before it inserts the items
    are_defaults: bool = False  # each of `priorities` is the largest live one of all shards
    writer: int = 0  # a random name, under which the table keeps a tally; 0 for none


class Written(NamedTuple):
    """The first `inserted` items went in, with consecutive keys."""

    first_key: int
    inserted: int


class Action(enum.IntEnum):
    """What an `Update` does to its items."""

    PRIORITIZE = 0
    ACK = 1
    NACK = 2
    WRITE = 3
    RENEW = 4


class FieldValues(NamedTuple):
    """New values of one field, with a row for each key."""

    name: str
    values: np.ndarray | Ragged
    mask: np.ndarray | None = None  # of a window's places as they were drawn: bool [keys, places]

    def select(self, rows: slice | np.ndarray) -> "FieldValues":
        return FieldValues(self.name, take_rows(self.values, rows), None if self.mask is None else self.mask[rows])


class Update(NamedTuple):
    """A change to some items, which can ride with a draw."""

    table: str
    keys: np.ndarray
    priorities: np.ndarray = NO_PRIORITIES  # one for each key, to prioritize
    action: Action = Action.PRIORITIZE
    fields: tuple[FieldValues, ...] = ()  # to write
    view: str = ""  # that gives the fields their shape
    seconds: float = 0.0  # to renew: the leases end so long from now
    client: int = 0  # who sends it; a server fills this in

    def select(self, rows: slice | np.ndarray) -> "Update":
        priorities = self.priorities[rows] if len(self.priorities) else self.priorities
        fields = tuple(field.select(rows) for field in self.fields) if self.fields else ()
        return self._replace(keys=self.keys[rows], priorities=priorities, fields=fields)


class Candidates(NamedTuple):
    """A guess at the next batch, and when it was made."""

    keys: np.ndarray
    stamp: Any  # the engine's (run id, version); over shards, one of those for each


# Each table with its rows in a minibatch; the number of minibatches; the view; and `want_floor`.
DrawShape = tuple[tuple[tuple[str, int], ...], int, str, bool]


class Need(NamedTuple):
    """What a call asks of a table, for its status or a wait."""

    table: str
    rows: int = 0
    sampling: bool = True  # or else inserting
    view: str = ""
    sampler: Selector | None = None


class SampleRequest(NamedTuple):
    """One table's part of a draw."""

    table: str
    rows: int
    held: Candidates | None = None  # whose data the caller has, row by row
    ahead: int = 0  # candidates wanted for the next draw
    want_floor: bool = False
    admitted: bool = False  # part of a batch that was admitted over all shards, so a ratio limiter carries the debt
    lease: float = 0.0  # seconds; 0 for none
    view: str = ""  # from `describe_view`
    sampler: Selector | None = None  # in place of the table's own
    client: int = 0  # who holds the lease; a server fills this in
    packed: bool = False  # the batch is to have no padding, so an embedded service reads none

    @property
    def need(self) -> Need:
        return Need(self.table, self.rows, True, self.view, self.sampler)

    @property
    def is_plain(self) -> bool:
        return not (self.held or self.ahead or self.want_floor or self.lease)


@dataclass(slots=True)
class SampleResult:
    """Rows of one table."""

    info: np.ndarray  # int64 [5, rows], see protocol/sample_info.py
    data: Any  # the items that the caller lacks: `PackedItems` between processes, and Blocks for the client
    places: np.ndarray | None = None  # draw: their rows, None for all. fetch: where each was among the keys asked for.
    mass: float = 0.0  # the sampler's total weight before the draw
    floor: float = 0.0  # the smallest positive `population * probability` in the table, if asked for
    ahead: Candidates | None = None
    can_undo: bool = False  # the service waits to hear whether these rows were handed over
    population: int = 0  # the items that the draw could give; 0 for the table's size


class Blocked(NamedTuple):
    """A draw took nothing, because this table does not admit its part."""

    table: str
    rows: int
    reason: str


class TableStatus(NamedTuple):
    """What a table would admit now."""

    size: int
    mass: float
    least: float  # the smallest positive sampling weight
    drawable: int
    room: int
    reason: str = ""  # why the call that was asked about must wait; empty if it need not
    largest: float = 0.0  # the priority that an insert gets by default
    leased: int = 0  # `size` leaves these items out
    population: int = 0  # the items that the sampler and the view that were asked about can give


class Variable(NamedTuple):
    """One version of a published nest."""

    version: int
    stamp: int  # random; it tells apart what two runs of a server have given the same version
    packed: PackedItems | None  # one item; None where the caller has it, or has not asked for it


NO_VARIABLE = Variable(0, 0, None)


class VariableRequest(NamedTuple):
    """What a reader asks of a variable."""

    name: str
    newer_than: int = 0
    held_version: int = 0  # these two are of the newest that the caller has
    held_stamp: int = 0
    without_data: bool = False

    def is_news(self, variable: Variable) -> bool:
        is_wanted = variable.version > self.newer_than
        return is_wanted and variable.version >= self.held_version and variable.stamp != self.held_stamp


class ServiceCall(Generic[Result]):
    """A call with its arguments, for `Backend.run`.

    Attributes:
        session: The one that must carry it to a server. By default it borrows one.
        sent_as: The name and the serial of the session that last did.
        followers: Each makes the next result of the last, even if the caller has left. Only for calls to one server.
    """

    __slots__ = ("arguments", "followers", "kind", "sent_as", "session")

    def __init__(self, kind: "CallKind[Result]", arguments: tuple[Any, ...]) -> None:
        self.kind = kind
        self.arguments = arguments
        self.session: Any = None
        self.sent_as = (0, 0)
        self.followers: tuple[Callable[[Any], Any], ...] = ()

    def over(self, session: Any) -> "ServiceCall[Result]":
        self.session = session
        return self

    def then(self, follower: Callable[[Result], Any]) -> "ServiceCall[Any]":
        self.followers += (follower,)
        return self


KINDS: dict[str, "CallKind[Any]"] = {}


class CallKind(Generic[Result]):
    """A row of the table of calls. Called with arguments, it gives a `ServiceCall`. Trailing ones may be left out.

    Args:
        name: As the metrics show it.
        parameters: Their names, in order. Each has its form in `codec.PARAMETERS`.
        result: The name of its form in `codec.RESULTS`.
        method: The engine's, if its name differs. A server's `Connection` may have an `_on_` method to use instead.
        is_remembered: A repeat would do harm, so a server answers one from memory.
    """

    def __init__(
        self, name: str, parameters: str, result: str, *, method: str = "", is_remembered: bool = False
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters.split())
        self.result = result
        self.method = method or name
        self.method_of = operator.attrgetter(self.method)
        self.handler = sys.intern(f"_on_{self.method}")
        self.is_remembered = is_remembered
        self.is_draw = "handover" in self.parameters
        KINDS[name] = self

    def __call__(self, *arguments: Any) -> ServiceCall[Result]:
        return ServiceCall(self, arguments)


Drawn = list[SampleResult] | Blocked

# The table of calls. `Engine` documents each. Over shards, the method of `Sharded` with the call's name makes it.
update = CallKind[int]("update", "updates", "count", is_remembered=True)
delete = CallKind[int]("delete", "table keys", "count", is_remembered=True)
clear = CallKind[None]("clear", "table", "nothing", is_remembered=True)
keys = CallKind[np.ndarray]("keys", "table view at", "keys")
status = CallKind[list[TableStatus]]("status", "needs updates is_brief", "statuses")
wait = CallKind[TableStatus]("wait", "need seconds waited", "status")
describe = CallKind[list[TableInfo]]("describe", "tables", "tables")
publish = CallKind[int]("publish", "name variable is_copy", "count", method="variables.publish", is_remembered=True)
latest = CallKind[Variable]("latest", "wanted seconds", "variable", method="variables.latest")
draw = CallKind[Drawn]("draw", "requests updates handover", "drawn", is_remembered=True)
fetch = CallKind[SampleResult]("fetch", "table keys view sampler", "found")
# For a caller that has no use for probabilities and sizes, which spares it the shards that hold no key.
fetch_data = CallKind[SampleResult]("fetch_data", "table keys view sampler", "found", method="fetch")

# Over shards, these give a list of the shards' results.
fetch_packed = CallKind[SampleResult]("fetch_packed", "table keys view sampler", "packed", method="fetch")
tally = CallKind[int]("tally", "table writer", "count")
checkpoint = CallKind[str]("checkpoint", "", "path")

# These go to one server. A write is not remembered, since the engine keeps its receipt.
write = CallKind[Written]("write", "write", "written")
enroll = CallKind[int]("enroll", "", "count")
goodbye = CallKind[None]("goodbye", "", "nothing")
# A shard's part of a batch. A few items that share nothing stay packed, to be read with those of the other shards.
draw_part = CallKind[Drawn]("draw_part", "requests updates handover", "drawn_part", method="draw", is_remembered=True)
# The write comes first. Unless all its items go in, nothing else is done, and the second result is None.
write_and_draw = CallKind[tuple[Written, Drawn | None]](
    "write_and_draw", "requests updates handover write", "written_and_drawn", is_remembered=True
)
