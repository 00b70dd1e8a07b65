"""Tables and the server."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import shutil
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tree

import replay_core as rc
from replay_reverb import _structure_codec, _table_info, item_selectors, rate_limiters
from replay_reverb._client_cache import writing_clients
from replay_reverb._datasets.reader import smallest_awaited_batch
from replay_reverb._specs import LeafSpec
from replay_reverb.client import Client
from replay_reverb.platform.default import checkpointers
from replay_reverb.pybind import ItemSelector
from replay_reverb.rate_limiters import RateLimiter
from replay_reverb.reverb_types import TableInfo

_log = logging.getLogger(__name__)
_HOSTS_THAT_ANSWER_AT_LOCALHOST = ("127.0.0.1", "localhost", "0.0.0.0", "::", "[::]")
_STOP_SECONDS = 1.0
_MOST_WRITING_CLIENTS = 32
_MOST_ITEMS = 2**31 - 2  # the engine's limit; Reverb programs write larger numbers for "no limit"


class TableExtensionBase:
    """The base of Reverb's extensions, for annotations only. Those are C++ objects, and a table refuses them."""


class Table:
    """A table's settings and, once a `Server` has it, a live view of it.

    Args:
        max_times_sampled: An item is removed after this many draws. Below 1, there is no limit.
        extensions: Must be empty.
        signature: A nest of `tf.TensorSpec`s, or of `replay_core.Field`s, which writers check their items against.
    """

    _core_client: rc.Client | None = None  # of the running server
    _last_state: rc.TableInfo | None = None  # as that server stopped

    def __init__(
        self,
        name: str,
        sampler: ItemSelector,
        remover: ItemSelector,
        max_size: int,
        rate_limiter: RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence[TableExtensionBase] = (),
        signature: Any = None,
    ) -> None:
        if not name:
            raise ValueError("a table needs a name")
        if max_size < 1:
            raise ValueError(f"table {name!r}: max_size is {max_size}; it must be at least 1")
        if extensions:
            raise NotImplementedError(f"table {name!r}: replay_reverb does not support table extensions")
        for role, value, kind in (
            ("sampler", sampler, ItemSelector),
            ("remover", remover, ItemSelector),
            ("rate_limiter", rate_limiter, RateLimiter),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"table {name!r}: {role} must be a replay_reverb {kind.__name__}, not {value!r}")
        self._name = name
        self._sampler = sampler
        self._remover = remover
        self._rate_limiter = rate_limiter
        self._max_size = int(max_size)
        self._max_times_sampled = int(max_times_sampled)
        self._signature = None
        specs = None
        if signature is not None and tree.flatten(signature):
            self._signature = signature
            specs = tree.map_structure(LeafSpec.of, signature)
        self._metadata = _structure_codec.write_metadata(specs)

    @classmethod
    def queue(
        cls, name: str, max_size: int, extensions: Sequence[TableExtensionBase] = (), signature: Any = None
    ) -> Table:
        """First in, first out. Each item is read once, and inserts wait while the queue is full."""
        order = item_selectors.Fifo()
        return cls(name, order, order, max_size, rate_limiters.Queue(max_size), 1, extensions, signature)

    @classmethod
    def stack(
        cls, name: str, max_size: int, extensions: Sequence[TableExtensionBase] = (), signature: Any = None
    ) -> Table:
        """Last in, first out. Each item is read once, and inserts wait while the stack is full."""
        order = item_selectors.Lifo()
        return cls(name, order, order, max_size, rate_limiters.Stack(max_size), 1, extensions, signature)

    @property
    def name(self) -> str:
        """The table's name."""
        return self._name

    @property
    def info(self) -> TableInfo:
        """The settings, and the counters as they are now."""
        return _table_info.table_info(
            self._name,
            self._sampler,
            self._remover,
            self._rate_limiter,
            self._max_size,
            self._max_times_sampled,
            _structure_codec.read_metadata(self._metadata),
            self._state(),
        )

    def can_sample(self, num_samples: int) -> bool:
        """Whether the limiter allows that many samples now. As in Reverb, `max_times_sampled` plays no part.

        It is false while a dataset lacks items for its batch: Reverb's would have taken all there are.
        """
        state = self._state()
        limiter = self._rate_limiter
        if state is None or state.size < limiter._min_size_to_sample:
            return False
        return self._balance(state) - num_samples >= limiter._min_diff and not self._unmet_demand(state)

    def can_insert(self, num_inserts: int) -> bool:
        """Whether the limiter allows that many inserts now, were a waiting dataset to take what it can."""
        state = self._state()
        limiter = self._rate_limiter
        size = 0
        balance = 0.0
        if state is not None:
            size = state.size
            balance = self._balance(state)
        if size + num_inserts <= limiter._min_size_to_sample:
            return True
        if state and size >= limiter._min_size_to_sample and balance > limiter._min_diff:
            balance -= int(min(self._unmet_demand(state), balance - limiter._min_diff))
        return balance + num_inserts * limiter._samples_per_insert <= limiter._max_diff

    def replace(
        self,
        name: str | None = None,
        sampler: ItemSelector | None = None,
        remover: ItemSelector | None = None,
        max_size: int | None = None,
        rate_limiter: RateLimiter | None = None,
        max_times_sampled: int | None = None,
        extensions: Sequence[TableExtensionBase] | None = None,
        signature: Any = None,
    ) -> Table:
        """A new, empty table with this one's settings, except for those given."""
        return Table(
            self._name if name is None else name,
            sampler or self._sampler,
            remover or self._remover,
            self._max_size if max_size is None else max_size,
            rate_limiter or self._rate_limiter,
            self._max_times_sampled if max_times_sampled is None else max_times_sampled,
            extensions or (),
            self._signature if signature is None else signature,
        )

    def _state(self) -> rc.TableInfo | None:
        client = self._core_client
        if client is not None:
            with contextlib.suppress(rc.ClosedError):  # the server was stopped meanwhile
                return client.info(self._name)
        return self._last_state

    def _balance(self, state: rc.TableInfo) -> float:
        """The quantity that the limiter keeps within its bounds."""
        if isinstance(state.limiter, rc.Queue):
            return state.size
        return state.limiter_inserts * self._rate_limiter._samples_per_insert - state.limiter_samples

    def _unmet_demand(self, state: rc.TableInfo) -> int:
        """The size of the smallest batch that a reader waits for, if the table can't serve it yet. Otherwise 0."""
        client = self._core_client
        with contextlib.suppress(rc.ClosedError):  # the server was stopped meanwhile
            if client is not None:
                awaited = smallest_awaited_batch(client.address, state)
                if awaited and not client.can_sample(self._name, awaited):
                    return awaited
        return 0

    def _native(self) -> rc.Table:
        max_size = min(self._max_size, _MOST_ITEMS)
        max_times = max(self._max_times_sampled, 0)
        return rc.Table(
            self._name,
            max_size,
            sampler=self._sampler._native,
            remover=self._remover._native,
            limiter=_table_info.native_limiter(self._rate_limiter, max_size, max_times),
            max_times_sampled=max_times or None,
            # Reverb's signature describes an item to one writer and a step to another, so the writers check it.
            flexible=True,
            metadata=self._metadata,
        )

    def __repr__(self) -> str:
        return (
            f"Table(name={self._name!r}, sampler={self._sampler}, remover={self._remover}, max_size={self._max_size}, "
            f"rate_limiter={self._rate_limiter}, max_times_sampled={self._max_times_sampled})"
        )


class Server:
    """Serves tables until `stop`, or until it is collected.

    Args:
        port: By default, a free one.
        host: Where to listen: by default `$REPLAY_REVERB_HOST`, or else loopback. Beyond loopback, the server and its
            clients need the same `$REPLAY_CORE_TOKEN`, unless `allow_unauthenticated` is set.
    """

    def __init__(
        self,
        tables: Sequence[Table] | None = None,
        port: int | None = None,
        checkpointer: checkpointers.CheckpointerBase | None = None,
        *,
        host: str | None = None,
        allow_unauthenticated: bool = False,
    ) -> None:
        self._tables = list(tables or ())
        if not self._tables:
            raise ValueError("a server needs at least one table")
        names = collections.Counter(table.name for table in self._tables)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"each table needs a name of its own, but several are called {', '.join(repeated)}")
        folders = (checkpointer or checkpointers.default_checkpointer()).internal_checkpointer()
        is_new = not _has_checkpoint(folders.path)
        if is_new and any(Path(folders.path).glob("*/tables.tfrecord")):
            raise ValueError(  # starting empty would look like a restore
                f"{folders.path} holds checkpoints of real Reverb: give the server a new folder, and bring the items "
                "over with replay_reverb.load_checkpoint"
            )
        self._server = _NativeServer(
            self._tables,
            temporary_folder=None if checkpointer else folders.path,
            host=host or os.environ.get("REPLAY_REVERB_HOST") or "127.0.0.1",
            port=port or 0,
            allow_unauthenticated=allow_unauthenticated,
            checkpoint_dir=folders.path,
            restore=folders.fallback_path if is_new and folders.fallback_path else None,
        )
        # At exit the native server stops itself, and no finalizer runs after that.
        weakref.finalize(self, self._server.shut_down_in_background).atexit = False

    @property
    def port(self) -> int:
        """The port on which it listens."""
        return int(self._server.port)

    def localhost_client(self) -> Client:
        """A new client of this server."""
        return Client(self._server.local_address)

    def wait(self) -> None:
        """Blocks until another thread stops the server. Ctrl-C stops it too."""
        try:
            self._server.wait()
        except KeyboardInterrupt:
            self.stop()
            raise

    def stop(self) -> None:
        """Stops serving, after this process's writers have sent what they can. A table's `info` keeps its values."""
        self._server.shut_down()

    def __repr__(self) -> str:
        return f"Server(port={self.port}, tables={self._tables})"


class _NativeServer(rc.Server):
    """The native server of a `Server`, which may be collected first. Like Reverb's, it saves only when asked to."""

    def __init__(self, tables: list[Table], temporary_folder: str | None, host: str, **options: Any) -> None:
        self._reverb_tables = tables
        self._temporary_folder = temporary_folder
        self._own_process = os.getpid()
        self._is_stopped = False
        try:
            super().__init__([table._native() for table in tables], host=host, **options)
        except BaseException:
            self._remove_temporary_folder()
            raise
        self.local_address = f"localhost:{self.port}" if host in _HOSTS_THAT_ANSWER_AT_LOCALHOST else self.address
        self._core_client = rc.connect(self.local_address, connect_timeout=None)
        writing_clients[str(self.port)] = collections.deque(maxlen=_MOST_WRITING_CLIENTS)
        for table in tables:
            table._core_client = self._core_client

    def stop(self, *, checkpoint: bool | None = False) -> None:
        """Stops without saving. The exit calls it too."""
        super().stop(checkpoint=False)
        self._is_stopped = True
        self._remove_temporary_folder()

    def _remove_temporary_folder(self) -> None:
        """Removes the default checkpointer's folder, unless `checkpoint` has given out a path in it."""
        folder = self._temporary_folder
        if folder and self._own_process == os.getpid() and not _has_checkpoint(folder):
            shutil.rmtree(folder, ignore_errors=True)

    def shut_down(self) -> None:
        """Leaves the tables their last state, and stops. Every step can be made twice, should Ctrl-C cut it short."""
        if self._own_process != os.getpid():
            return
        states = {}
        if not self._is_stopped:
            for client in tuple(writing_clients.pop(str(self.port), ())):
                try:
                    client.info(timeout=5)  # any call first delivers what the client's writers hold
                except rc.ReplayError as error:
                    _log.warning("the server stops without a writer's last items: %s", error)
            with contextlib.suppress(rc.ReplayError):
                states = self._core_client.info(timeout=5)
        for table in self._reverb_tables:
            if table._core_client is self._core_client:
                table._last_state = states.get(table.name)
                table._core_client = None
        self._core_client.close()
        self.stop()

    def shut_down_in_background(self) -> None:
        """Shuts down on a new thread: the collector may run in one of the server's, which `stop` would wait for.

        The wait frees the port for the caller's next server. The thread is no daemon, so exit does not overtake it.
        """
        if self._own_process != os.getpid() or self._is_stopped:
            return
        thread = threading.Thread(target=self.shut_down, name="replay-core stop", daemon=False)
        with contextlib.suppress(RuntimeError, MemoryError):  # the interpreter is ending, so the server stops itself
            thread.start()
            thread.join(_STOP_SECONDS)


def _has_checkpoint(folder: str) -> bool:
    return any(Path(folder).glob("checkpoint-*.ckpt"))
