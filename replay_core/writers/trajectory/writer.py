"""The general writer, whose items may take any steps of any columns."""

import math
from collections.abc import Mapping
from typing import Any

from replay_core.client.state import ClientState, check_name
from replay_core.errors import InvalidInputError
from replay_core.gate import gated
from replay_core.limits import check_int, check_timeout
from replay_core.protocol.calls import Admission
from replay_core.spec.compression import Codecs, check_codecs
from replay_core.writers import saved
from replay_core.writers.sender import FLUSH_SECONDS
from replay_core.writers.trajectory.items import KnownTable, measure
from replay_core.writers.trajectory.sending import TrajectorySender
from replay_core.writers.trajectory.steps import ColumnHistory, KeptSteps


class TrajectoryWriter:
    """Keeps the latest steps as columns, and makes items that refer to them. A step is sent and stored once.

    Get one from `Client.trajectory_writer`, and use it from one thread at a time. Items are sent in the background: by
    size, on a timer, and before the same client samples. A writer that is dropped still sends what it has.

    Args:
        keep: How many of its newest values each column keeps for items to use.
        bulk: The steps are recorded data: a ratio limiter neither holds their items nor asks for samples of them.
        compress: Codecs by the paths of a step's fields, as in `{"obs/camera": rc.Jpeg()}`.
        max_buffer_bytes: `append` and `create_item` block while this much is waiting to be sent.
        flush_interval: Seconds after which what has gathered is sent; `math.inf` for no timer.
        timeout: For each call that waits. Nothing is lost when it runs out.

    Raises:
        WaitTimeoutError: A limiter held the items for the whole `timeout`. They are still sent.
        UnavailableError: The server was away for `timeout`, or else for the client's `connect_timeout`.
        ClosedError: The writer is closed.
    """

    def __init__(
        self,
        client: ClientState,
        keep: int,
        *,
        bulk: bool = False,
        compress: Codecs | None = None,
        max_buffer_bytes: int = 2**28,
        flush_interval: float = FLUSH_SECONDS,
        timeout: float | None = None,
    ) -> None:
        keep = check_int("keep", keep)
        codecs = check_codecs(compress)
        admission = Admission.BULK if bulk else Admission.ASK
        self._steps = KeptSteps(keep, codecs)
        self._sender = TrajectorySender(client, self, self._steps, admission, max_buffer_bytes, flush_interval, timeout)
        self._targets: dict[str, KnownTable] = {}
        self._settings = {"keep": keep, "compress": {path: type(codec).__name__ for path, codec in codecs.items()}}
        self._earlier_tables: list[str] = []  # of the writer whose state was loaded
        saved.give_name(self._sender)

    @property
    def history(self) -> Any:
        """The columns, nested like all steps so far together.

        Index one by step with an integer, a slice or a list, to get a `TrajectoryColumn`.
        """
        return self._steps.history()

    @property
    def episode_steps(self) -> int:
        """The steps completed since the last `end_episode`."""
        return self._steps.completed

    @gated
    def append(self, step: Any, *, partial: bool = False) -> None:
        """Copy a nest of values into the columns. Any field may be new, left out or None.

        With `partial`, the step stays open, and the next `append` adds other fields to it.

        It blocks while the writer's buffer is full.

        Raises:
            InvalidInputError: A field already has a value in the open step, or is nested differently than before.
        """
        self._sender.stage(self._steps.write, self._steps.read(step), partial)

    def create_item(self, table: str, item: Any, *, priority: float | None = None) -> None:
        """Queue an item: a nest of `TrajectoryColumn`s, which are cast to the table's signature.

        `priority` defaults to the largest live one. The item is checked now, and goes in as the limiter admits it.

        It blocks while the writer's buffer is full. An item that is refused changes nothing.

        Raises:
            NotFoundError: There is no such table.
            InvalidInputError: One of the steps is no longer kept.
            SignatureError: The item does not fit the table's signature.
        """
        target = self._targets.get(check_name(table)) or self._find(table)
        try:
            if priority is not None and not (type(priority) is float and 0 <= priority < target.rules.priority_limit):
                priority = float(target.rules.check_priorities(priority, 1)[0])
            plan, cells = target.prepare(item, self._steps.episode)
            nbytes = plan.nbytes or measure(cells)
            if nbytes > (limit := target.rules.info.max_bytes or math.inf):
                raise InvalidInputError(f"the item takes {nbytes} bytes, but max_bytes is {limit}")
        except InvalidInputError as error:
            raise type(error)(f"table {table!r}: {error}") from None
        self._sender.stage(self._sender.add, (plan, cells, priority))

    @gated
    def _find(self, table: str) -> KnownTable:
        client = self._sender.client
        rules = client.rules(table, client.begin(f"create_item in {table!r}", self._sender.timeout))
        if not self._targets:
            self._steps.warn_of_unused_codecs()
        self._targets[table] = KnownTable(rules, self._steps)
        return self._targets[table]

    @gated
    def configure(self, path: tuple[Any, ...], *, keep: int) -> ColumnHistory:
        """Give one column its own `keep`, before or after its first value, and return its history.

        `path` holds the keys that lead to it in a step, such as `("obs", "pixels")`.
        """
        if not isinstance(path, tuple):
            raise InvalidInputError(f"path must be a tuple of keys, such as ({path!r},), got {path!r}")
        keep = check_int("keep", keep)
        column = self._steps.column(path)
        with self._sender.lock:
            column.keep = keep
            column.trim(keep)
        return column

    @gated
    def flush(self, *, max_pending: int = 0, timeout: float | None = None) -> None:
        """Block until all but `max_pending` of the items are in their tables. After a timeout they are still sent."""
        if check_int("max_pending", max_pending, 0) and self._sender.count_unconfirmed() <= max_pending:
            self._sender.check()
            return  # sending now would only make the messages small
        self._sender.flush(check_timeout(timeout), max_pending)

    @gated
    def end_episode(self, *, clear: bool = True) -> None:
        """Close any open step and begin a new episode. Unless `clear` is false, no later item can reach back."""
        self._sender.check()
        with self._sender.lock:
            self._steps.end_episode(clear)

    @gated
    def state_dict(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The history, as plain numbers and strings. It blocks and raises as an env writer's `state_dict` does."""
        content = saved.describe_writer(self._sender, self._settings, [*self._earlier_tables, *self._targets], timeout)
        return saved.seal("trajectory_writer", {**content, "history": self._steps.describe()})

    @gated
    def load_state_dict(self, state: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Go on from a `state_dict`, before the first `append`. It waits and raises as an env writer's does."""
        content = saved.unseal("trajectory_writer", state, self._sender, self._settings, self._steps.is_new, timeout)
        self._steps.restore(content["history"])
        self._earlier_tables = list(content["progress"]["tallies"])
        saved.resume(self._sender, content)

    def close(self, *, drop_blocked: bool = False) -> None:
        """Flush, and end the writer. If the flush times out, the writer stays open.

        With `drop_blocked`, items that a limiter or an absent server holds up are soon dropped, and that is logged.
        """
        self._sender.close(failing=drop_blocked)

    def __repr__(self) -> str:
        return f"<replay_core.TrajectoryWriter at step {self.episode_steps} of its episode, {self._sender.describe()}>"

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._sender.__exit__(kind)
