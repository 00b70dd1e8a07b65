"""The client that users hold, and the ways to get one. It adds to the calls on tables those on a whole service."""

import html
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replay_core.client.client import TableClient
from replay_core.client.inserting import Piece, TableRules
from replay_core.client.signals import save_on_signals
from replay_core.client.state import ClientState
from replay_core.client.stats import stats_of
from replay_core.errors import InvalidInputError, ReplayError, log
from replay_core.gate import gated, refuse_reentry
from replay_core.limits import MAX_VERSION, check_int, check_path, check_variable_name
from replay_core.loader.loader import Loader
from replay_core.loader.options import LoaderOptions, Tables
from replay_core.protocol import calls
from replay_core.spec.compression import Codecs
from replay_core.spec.table import Table
from replay_core.waiting import Deadline

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from replay_core.checkpoint.checkpointer import EmbeddedEnding
    from replay_core.spec.kinds import ItemKind
    from replay_core.writers.bulk import BulkAccess
    from replay_core.writers.env.writer import EnvWriter
    from replay_core.writers.trajectory.writer import TrajectoryWriter

Address = str | Callable[[], str]
_NOTEBOOK_SECONDS = 1.0
_NOTEBOOK_TABLES = 20


class Client(TableClient):
    """A client of a replay service: embedded, from `local`, or remote, from `connect`. Threads may share it.

    A call first delivers what this client's writers and loaders hold, and then waits for the service. A call that can
    also wait for a limiter says so. Every `timeout` is in seconds: None waits for as long as it takes, and 0 tries
    once.

    A remote client pickles as its address. Its token goes along to another process, and never into a file.

    Any call may raise the errors below. Each method lists only those that are particular to it.

    Raises:
        InvalidInputError: An argument was refused, and nothing has changed.
        NotFoundError: There is no such table.
        WaitTimeoutError: The `timeout` ran out.
        UnavailableError: The server did not answer in time. It may still have carried the call out.
        AuthenticationError: The server refused the token, or its certificate is not trusted.
        OutOfMemoryError: The client or the service ran out of memory.
        ClosedError: The client is closed, or this process is a forked child.
        ReplayError: A writer of this client has failed in the background.
    """

    def __init__(self, state: ClientState, address: Any = None, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(state)
        self._address = address
        self._options = dict(options or {})
        self._ending: EmbeddedEnding | None = None  # of an embedded service with a checkpoint folder

    @property
    def address(self) -> Any:
        """What `connect` was given; None if the service is embedded."""
        return self._address

    @property
    def token(self) -> str | None:
        """What `connect` was given, or found in REPLAY_CORE_TOKEN; None if there is none."""
        return self._options.get("token")

    def _insert_as_steps(
        self, table: str, rules: TableRules, pieces: list[Piece], codecs: Codecs, deadline: Deadline
    ) -> np.ndarray:
        from replay_core.writers.env.finished import insert_as_steps

        return insert_as_steps(self._state, table, rules, pieces, codecs, deadline)

    @gated
    def loader(
        self,
        table: Tables,
        batch_size: int | Sequence[int] | None = None,
        **options: "Unpack[LoaderOptions]",
    ) -> Loader:
        """An iterator of fresh batches. `LoaderOptions` documents the options.

        Making it waits for no items. `Loader` says when its calls wait.

        Args:
            table: As for `sample`. A mix, or any of its shares, may also be a function of the batch count. Such shares
                are rounded to whole rows.
            batch_size: As for `sample`.
        """
        return Loader(self._state, table, batch_size, options)

    @gated
    def env_writer(
        self,
        items: "Mapping[str, ItemKind]",
        *,
        env: Any = None,
        num_envs: int | None = None,
        autoreset: Any = None,
        priority: Callable[[Any], Any] | None = None,
        compress: bool | Sequence[str] | Codecs | None = True,
        max_buffer_bytes: int = 2**25,
        flush_interval: float = 0.05,
        timeout: float | None = None,
    ) -> "EnvWriter":
        """A writer that turns the steps of a vector environment into items. `EnvWriter` documents the options."""
        from replay_core.writers.env.writer import EnvWriter

        return EnvWriter(
            self._state, items, env=env, num_envs=num_envs, autoreset=autoreset, priority=priority, compress=compress,
            max_buffer_bytes=max_buffer_bytes, flush_interval=flush_interval, timeout=timeout,
        )  # fmt: skip

    @gated
    def trajectory_writer(
        self,
        keep: int,
        *,
        bulk: bool = False,
        compress: Codecs | None = None,
        max_buffer_bytes: int = 2**28,
        flush_interval: float = 0.05,
        timeout: float | None = None,
    ) -> "TrajectoryWriter":
        """A writer whose items may take any steps of any columns. `TrajectoryWriter` documents the options."""
        from replay_core.writers.trajectory.writer import TrajectoryWriter

        return TrajectoryWriter(
            self._state, keep, bulk=bulk, compress=compress, max_buffer_bytes=max_buffer_bytes,
            flush_interval=flush_interval, timeout=timeout,
        )  # fmt: skip

    def bulk(self, table: str, *, timeout: float | None = None) -> "BulkAccess":
        """The inserts and reads on which `load` and `export` are built. Making it waits for nothing.

        They deal in the table's stored forms, which may change between releases.
        """
        from replay_core.writers.bulk import BulkAccess

        return BulkAccess(self._state, table, timeout)

    def stats(self, table: str, *, fields: str | Sequence[str] | None = None, timeout: float | None = None) -> Any:
        """The `FieldStats` of each numeric field, nested as a step or an item is: `stats["action"].mean`.

        It scans the items that are live now, and counts each step once. No counter moves.

        Args:
            fields: Paths of fields or groups, such as "obs/state". By default all but images.
            timeout: For each wait for the service.

        Raises:
            InvalidInputError: The table is empty or flexible, or holds written `Sequences` that overlap.
        """
        return stats_of(self, table, fields, timeout)

    @gated
    def publish(self, name: str, nest: Any, *, timeout: float | None = None) -> int:
        """Make a copy of a nest of arrays, such as a learner's weights, the newest under this name. It needs no table.

        Returns its version: 1, 2, and so on.
        """
        deadline = self._state.begin_in_order(f"publish of {check_variable_name(name)!r}", timeout)
        return self._state.variables.publish(name, nest, deadline)

    @gated
    def latest(self, name: str, *, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest version under this name, and a copy of its nest. Blocks until there is one after `newer_than`.

        It is never older than one that this client has had. One that it has had is not fetched again.

        Raises:
            WaitTimeoutError: No such version was published in time.
        """
        newer_than = check_int("newer_than", newer_than, 0, MAX_VERSION)
        what = f"latest({check_variable_name(name)!r}, newer_than={newer_than})"
        return self._state.variables.latest(name, newer_than, self._state.begin_in_order(what, timeout))

    @gated
    def checkpoint(self, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> Any:
        """Save all tables, and return the checkpoint's path on the server; over shards, a list of paths.

        An embedded client may name a folder instead of using `checkpoint_dir`. That folder then holds all that
        `restore=path` needs, and a later save to it replaces the earlier one.

        It blocks until the checkpoint is on disk. Other calls go on meanwhile.

        Raises:
            CheckpointError: The service has no checkpoint folder, or the save failed. Earlier checkpoints stand.
            WaitTimeoutError: The `timeout` ran out, and the save was abandoned.
        """
        folder = None if path is None else check_path("path", path)
        deadline = self._state.begin("checkpoint", timeout)
        self._state.deliver_all(deadline)
        saved = self._backend.checkpoint(folder, deadline)
        self._state.backlog.raise_errors()  # only now, since a writer's failure is no reason to lose the rest
        return saved

    def checkpoint_on_signal(self, *signals: int, path: str | os.PathLike[str] | None = None) -> None:
        """Save a checkpoint when one of these signals arrives, SIGTERM by default, and then let the signal take effect.

        The program goes on while the save runs. Afterwards the signal's earlier handler is called or, without one, the
        process ends as it would have. Call this on the main thread. `path` is as for `checkpoint`.

        Raises:
            CheckpointError: There is neither a `path` nor a `checkpoint_dir`.
        """
        folder = None if path is None else check_path("path", path)
        self._state.check_usable()
        self._backend.check_can_save(folder)
        reference = weakref.ref(self._state)

        def save() -> None:
            if (state := reference()) is not None and not state.closed:
                Client(state).checkpoint(folder)

        save_on_signals(signals or (signal.SIGTERM,), save)

    def close(self, *, checkpoint: bool = True) -> None:
        """Close this client's writers and loaders, which flushes them, and then the client. Embedded tables go.

        An embedded service with a `checkpoint_dir` first saves what has changed, unless `checkpoint` is false.
        Ctrl-C, or a save that fails, leaves the client open, with nothing lost.

        Raises:
            CheckpointError: The last save failed.
            UnavailableError: Items or updates could not be delivered to a server that is away.
        """
        self._close(None, checkpoint)

    @gated
    def _close(self, kind: type[BaseException] | None, checkpoint: bool) -> None:
        """While an exception of this `kind` is on its way, it waits for no blocked table, and logs what is left."""
        state = self._state
        if state.closed or state.inherited:
            return
        refuse_reentry()
        errors = state.finish(kind)
        for error in errors if kind is not None else ():
            log.warning("the client was closed with work undelivered: %s", error)
        if self._ending is not None:
            self._ending.close(save=checkpoint)
            self._ending = None
        state.close()
        if errors and kind is None:
            raise errors[-1]

    @gated
    def take_over(self, other: "Client") -> None:
        """Close these embedded tables, with their writers and loaders, and go on with those of `other`.

        So a restore can replace the tables of a client that others hold. `other` is closed afterwards. It blocks and
        raises as `close` does.

        Raises:
            InvalidInputError: One of the two clients is not embedded, or they are the same.
        """
        if not isinstance(other, Client) or other is self or not (self._state.embedded and other._state.embedded):
            raise InvalidInputError(f"take_over needs two embedded clients, got {self!r} and {other!r:.200}")
        other._state.check_usable()
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        other.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._close(kind, checkpoint=True)

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_embedded()
        from replay_core.client import tokens  # it loads gRPC

        options = dict(self._options)
        return Client._unpickle, (self._address, options, *tokens.for_pickle(options.pop("token")))

    @classmethod
    def _unpickle(cls, address: Any, options: dict[str, Any], token: str | None, reference: str | None) -> "Client":
        """Pickles name this method."""
        from replay_core.client import tokens

        return connect(address, token=tokens.from_pickle(token, reference), **options)

    def __copy__(self) -> "Client":
        self._refuse_embedded()
        return connect(self._address, **self._options)

    def __deepcopy__(self, memo: object) -> "Client":
        return self.__copy__()

    def _refuse_embedded(self) -> None:
        if self._address is None:
            raise InvalidInputError(
                "an embedded client cannot go to another process: serve the tables with rc.Server and use rc.connect"
            )

    def __repr__(self) -> str:
        """It asks no server, so it never waits."""
        where = "embedded" if self._address is None else f"of {self._address}"
        if self._state.closed:
            where += ", closed"
        elif self._backend.engine is not None and not self._state.inherited:
            where += f", tables {list(self._backend.engine.tables)}"
        return f"<replay_core.Client {where}>"

    def _repr_html_(self) -> str | None:
        """For notebooks: each table's summary, or the plain form if they can't be had at once."""
        try:
            names = list(self.info(timeout=_NOTEBOOK_SECONDS))[:_NOTEBOOK_TABLES]
            parts = [self.summary(name, timeout=_NOTEBOOK_SECONDS)._repr_html_() for name in names]
        except ReplayError:
            return None
        return "<hr>".join([html.escape(repr(self)), *parts])


def local(
    tables: Iterable[Table],
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: float | None = None,
    keep_checkpoints: int = 3,
    restore: str | os.PathLike[str] | None = None,
    disk_dir: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of tables that live in this process. It opens no socket. `Server` documents the options.

    It returns once any checkpoint is restored. On a machine's first run, it also waits for the kernels to compile.

    Raises:
        InvalidInputError: Two tables have one name, or an option is refused.
        CheckpointError: The folder is in use, no checkpoint in it is good, or the checkpoint conflicts with `tables`.
    """
    from replay_core.checkpoint.checkpointer import Checkpointer, EmbeddedEnding
    from replay_core.client.embedded import Embedded

    checkpointer = Checkpointer.start(tables, checkpoint_dir, checkpoint_interval, keep_checkpoints, restore, disk_dir)
    backend = Embedded(checkpointer)
    client = Client(ClientState(backend))
    if checkpointer.home is not None:
        client._ending = EmbeddedEnding(
            checkpointer, client._state, lambda: backend.run(calls.status((), ()), Deadline("close"))
        )
    return client


def open_checkpoint(path: str | os.PathLike[str], *, disk_dir: str | os.PathLike[str] | None = None) -> Client:
    """An embedded client over a checkpoint, or over the newest good one of a folder, with the saved table settings.

    The data is read into memory, or into `disk_dir`. The checkpoint's folder is neither locked nor written to, so a
    running server's may be opened.

    Raises:
        CheckpointError: There is no good checkpoint at `path`.
    """
    from replay_core.checkpoint.checkpointer import Checkpointer, await_dropped_services
    from replay_core.checkpoint.restore import restore
    from replay_core.client.embedded import Embedded

    folder = None if disk_dir is None else check_path("disk_dir", disk_dir)
    await_dropped_services()
    engine = restore(check_path("path", path), None, folder).engine
    return Client(ClientState(Embedded(Checkpointer(engine))))


def connect(
    address: Address | Sequence[Address],
    *,
    token: str | None = None,
    tls: bool | str | os.PathLike[str] = False,
    transport: str = "auto",
    same_host: bool = True,
    connect_timeout: float | None = 60.0,
    on_shard_down: str = "warn",
) -> Client:
    """A client of a server, or of a list of servers as one sharded service. It connects at its first call.

    Args:
        address: "host:port", or a function that returns it and is asked again at each reconnection.
        token: By default that in the variable REPLAY_CORE_TOKEN, if any. It never crosses the wire.
        tls: True to trust the system's authorities, or the path of a PEM file of those to trust.
        transport: "auto" takes the fastest way that works: the server's Unix socket if it is on this host, else a
            direct TCP connection, else gRPC. "tcp" and "grpc" force one.
        same_host: False is the same as `transport="grpc"`.
        connect_timeout: How long a call without a timeout of its own waits for a server that is away.
        on_shard_down: "warn" goes on over the other shards; "raise" makes the call wait for it and then fail.

    Raises:
        InvalidInputError: An address or an option is malformed. A server that is away shows only at the first call.
    """
    from replay_core.client.remote.backend import Remote
    from replay_core.client.remote.sessions import Endpoint
    from replay_core.protocol.credentials import find_token

    options: dict[str, Any] = {
        "token": find_token(token),
        "tls": tls,
        "transport": transport,
        "same_host": same_host,
        "connect_timeout": connect_timeout,
    }
    if on_shard_down not in ("warn", "raise"):
        raise InvalidInputError(f"on_shard_down must be 'warn' or 'raise', got {on_shard_down!r}")
    if isinstance(address, (list, tuple)):
        from replay_core.client.sharded.backend import Sharded

        shards = Sharded([Remote(Endpoint(each, **options)) for each in address], tolerant=on_shard_down == "warn")
        return Client(ClientState(shards), list(address), {**options, "on_shard_down": on_shard_down})
    return Client(ClientState(Remote(Endpoint(address, **options))), address, options)  # type: ignore[arg-type]
