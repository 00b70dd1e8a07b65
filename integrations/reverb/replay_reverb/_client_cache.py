"""What a client keeps for itself and its writers, and native errors and timeouts as Reverb's."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import tree

import replay_core as rc
from replay_reverb import errors
from replay_reverb._specs import LeafSpec, describe
from replay_reverb._structure_codec import signature_of
from replay_reverb._structures import Builder, builder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_MOST_IDLE_WRITERS = 4

# For the port of each `Server` of this process, the latest clients to write, which it lets deliver as it stops.
# They are kept alive, since a program's `main` drops its writers and its server together.
writing_clients: dict[str, collections.deque[rc.Client]] = {}


def reverb_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Gives the function's native errors Reverb's types. Refused input is a `ValueError` in both."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except rc.NotFoundError as error:
            raise RuntimeError(str(error)) from error
        except (rc.WaitTimeoutError, rc.UnavailableError) as error:
            raise errors.DeadlineExceededError(str(error)) from error

    return call


def port_of(address: str) -> str:
    """The port of "host:port". It tells this process's servers apart, whatever a client calls the host."""
    return address.rpartition(":")[2]


def seconds(timeout_ms: float | None) -> float | None:
    """A timeout of Reverb's in seconds. Its own are in milliseconds, and a negative one means none."""
    if timeout_ms is None or timeout_ms < 0:
        return None
    return timeout_ms / 1000


class TableSettings:
    """What a client needs to know of a table, none of which changes.

    Attributes:
        specs: The leaves of its signature, with their paths for names. Empty if it has no signature.
        unflatten: Nests a flat item as the signature. Without one, it gives a list.
        draws_are_free: Whether a draw uses nothing up, and is independent of the others.
    """

    def __init__(self, info: rc.TableInfo) -> None:
        self._info = info
        self.specs: list[LeafSpec] = []
        self.unflatten: Builder = list
        if (signature := signature_of(info)) is not None:
            leaves = tree.flatten_with_path(signature)
            self.specs = [dataclasses.replace(spec, name="/".join(map(str, path))) for path, spec in leaves]
            self.unflatten = builder(tree.unflatten_as(signature, range(len(leaves))))
        is_random = isinstance(info.sampler, (rc.Uniform, rc.Prioritized))
        self.draws_are_free = is_random and isinstance(info.limiter, rc.MinSize) and not info.max_times_sampled

    def check(self, columns: Sequence[Any]) -> None:
        """Refuses a flat item, whose columns have shapes and dtypes, unless the signature admits it."""
        if self.specs and len(columns) != len(self.specs):
            raise self._refusal(f"it has {len(columns)} columns and the signature {len(self.specs)}")
        for index, (spec, column) in enumerate(zip(self.specs, columns)):
            if not spec.admits(column.shape, column.dtype):
                found = describe(column.shape, column.dtype)
                raise self._refusal(f"column {index} ({spec.name}) is {found}, expected {spec}")

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"table {self._info.name!r}: the item is inconsistent with the table signature: {problem}")

    def native_item(self, columns: list[Any]) -> Any:
        """A flat item as the table takes it. Only one that was made natively wants a structure."""
        structure = self._info.signature
        return columns if structure is None else tree.unflatten_as(structure, columns)

    def largest_safe_batch(self) -> float:
        """The most rows that the table is sure to admit at once, given enough inserts.

        Reverb serves a batch item by item, so its programs may ask for more than that.
        """
        limiter = self._info.limiter
        most = math.inf
        if isinstance(limiter, rc.Queue):
            most = limiter.size
        elif self._info.max_times_sampled:
            # Nothing holds inserts back, so a table that had to fill up for a batch would evict unread items.
            most = max(self._info.max_size // 2, 1)
        if isinstance(limiter, rc.RateLimiter) and limiter.exact:
            # Inserts stop once one more would pass `max_diff`, which may leave the balance that far below it.
            reach = limiter.max_diff - limiter.min_diff - limiter.samples_per_insert
            most = min(most, max(reach, 1))
        return most


class ClientCache:
    """A native client, with the tables that it has looked up and its idle writers.

    Like Reverb's client, it waits for its server for as long as it takes.

    Attributes:
        idle_writers: Native writers to use again: Reverb programs open one for an item, and a new one costs a thread.
            Every change of it is one step, so it needs no lock. A writer that falls out of it closes itself.
    """

    def __init__(self, address: str) -> None:
        self.native = rc.connect(address, connect_timeout=None)
        self.idle_writers: collections.deque[rc.TrajectoryWriter] = collections.deque(maxlen=_MOST_IDLE_WRITERS)
        self._port = port_of(self.native.address)
        self._tables: dict[str, TableSettings] = {}

    def take_writer(self) -> rc.TrajectoryWriter:
        """An idle native writer or else a new one, at the start of an episode and with no steps."""
        try:
            writer = self.idle_writers.pop()
            writer.end_episode()
        except (IndexError, rc.ReplayError):  # there is none, or it has failed since
            return self.native.trajectory_writer(1)
        return writer

    def note_unsent_items(self) -> None:
        """Has a server of this process let the client deliver before it stops."""
        clients = writing_clients.get(self._port)
        if clients is not None and self.native not in clients.copy():
            clients.append(self.native)

    def table(self, name: str) -> TableSettings:
        """The table of that name. It asks the server the first time."""
        if name not in self._tables:
            try:
                self._tables[name] = TableSettings(self.native.info(name))
            except rc.NotFoundError as error:  # where Reverb looks a table up on the client's side, this is its type
                raise ValueError(str(error)) from None
        return self._tables[name]
