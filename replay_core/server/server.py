"""The server."""

import contextlib
import functools
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Sized

import replay_core.checkpoint.steps
import replay_core.engine.steps.contents
import replay_core.engine.subsets.chooser  # noqa: F401 - their kernels compile now, and not at a client's first step
from replay_core import exiting
from replay_core.checkpoint.checkpointer import Checkpointer
from replay_core.errors import ClosedError, InvalidInputError, OutOfMemoryError, ReplayError, log
from replay_core.gate import gated, handle_signals, on_main_thread
from replay_core.limits import check_int, check_path, check_timeout
from replay_core.protocol.credentials import PathLike, is_loopback
from replay_core.protocol.shared_memory import HAS_SAME_HOST
from replay_core.server import binding
from replay_core.server.auth import TokenChecker, load_tls
from replay_core.server.connection_threads import RETRY_SECONDS, keep_running
from replay_core.server.grpc_listener import GrpcListener
from replay_core.server.service import ServerState
from replay_core.server.sockets import SocketListener, bind_same_host, serve_client
from replay_core.spec.table import Table
from replay_core.threads import start_thread
from replay_core.waiting import TICK, Deadline, TimedLock

_FAILURE = "gRPC's loop has ended, as it does when the server runs out of memory or threads"


class Server:
    """Serves tables, from the moment it is made until `stop`.

    It returns once any checkpoint is restored and the port is open.

    Args:
        tables: The `Table`s to serve.
        port: 0 picks a free one; `address` tells which.
        host: Where to listen. Beyond loopback this needs a `token`, or `allow_unauthenticated=True`.
        token: Every client must prove that it has it. By default that in the variable REPLAY_CORE_TOKEN, if any.
        allow_unauthenticated: Listen beyond loopback without a token. Anyone who reaches the port has full access.
        tls_cert: A PEM file with the certificate chain. The server then speaks only TLS.
        tls_key: A PEM file with the certificate's key.
        same_host: Offer clients on this host a Unix socket, which is faster than gRPC. False serves gRPC alone.
        tcp: Offer other clients a direct TCP connection, which is also faster than gRPC. It has the same `host`, token
            and TLS.
        tcp_port: For that connection. 0 picks one; `tcp_port` tells which.
        checkpoint_dir: Where checkpoints go. The server starts from the newest good one, and saves when it ends.
        checkpoint_interval: Seconds from the end of one automatic checkpoint to the start of the next.
        keep_checkpoints: How many checkpoints to keep. Older ones are removed.
        restore: Start from this checkpoint instead: its path, its name in `checkpoint_dir`, or another folder.
        disk_dir: Keep the data in files there, and only the indexes in memory. The files end with the process.
        metrics_port: Serve Prometheus metrics on this port of `host`. 0 picks one; `metrics_port` tells which.

    Attributes:
        address: The "host:port" that `connect` takes.
        port: The port of that address.
        tcp_port: The port for direct TCP, or None.
        metrics_port: The port for metrics, or None.

    Raises:
        InvalidInputError: It cannot listen on a port, `host` needs a token, or an option is refused.
        CheckpointError: The folder is in use, no checkpoint in it is good, or the checkpoint conflicts with `tables`.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        token: str | None = None,
        allow_unauthenticated: bool = False,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        same_host: bool = True,
        tcp: bool = True,
        tcp_port: int = 0,
        checkpoint_dir: PathLike | None = None,
        checkpoint_interval: float | None = None,
        keep_checkpoints: int = 3,
        restore: PathLike | None = None,
        disk_dir: PathLike | None = None,
        metrics_port: int | None = None,
    ) -> None:
        tokens = TokenChecker(token)
        host = _check_host(host, guarded=tokens.has_token or allow_unauthenticated is True)
        port = check_int("port", port, 0, 65535)
        tcp_port = check_int("tcp_port", tcp_port, 0, 65535)
        if tcp_port and not (tcp and same_host):
            raise InvalidInputError("tcp_port= is for direct TCP, which tcp=False or same_host=False turns off")
        tls, key_pair = (None, None) if tls_cert is None and tls_key is None else load_tls(tls_cert, tls_key)
        if metrics_port is not None:
            from replay_core.server.metrics import Metrics

            metrics_port = check_int("metrics_port", metrics_port, 0, 65535)
        checkpointer = Checkpointer.start(
            tables, checkpoint_dir, checkpoint_interval, keep_checkpoints, restore, disk_dir
        )
        checkpointer.engine.prepare_to_serve()
        service = self._service = ServerState(checkpointer, tokens)
        self._has_folder = checkpointer.home is not None
        self._listeners = contextlib.ExitStack()
        self._stopping = TimedLock()
        self._stopped = threading.Event()
        self._has_failed = False
        self._pid = os.getpid()
        self.metrics_port: int | None = None
        self.tcp_port: int | None = None
        serve = functools.partial(serve_client, service)
        try:
            if metrics_port is not None:
                service.metrics = Metrics(service)
                sockets, self.metrics_port = binding.bind_tcp(host, metrics_port, port)
                self._listeners.callback(SocketListener(sockets, service.metrics.serve, tls).stop)
            if same_host and HAS_SAME_HOST:
                unix, service.welcome["socket"] = bind_same_host()
                self._listeners.callback(SocketListener([unix], serve, None).stop)
            if same_host and tcp:
                sockets, self.tcp_port = binding.bind_tcp(host, tcp_port, port)
                self._listeners.callback(SocketListener(sockets, serve, tls).stop)
                service.welcome["tcp_port"] = self.tcp_port
            listener = GrpcListener(service, host, port, key_pair)
            self._listeners.callback(listener.stop)
            self.port = listener.port
            self.address = binding.join(socket.gethostname() if host in ("0.0.0.0", "::") else host, self.port)
            start_thread("watch", keep_running, functools.partial(self._watch, service, listener), service.stopping)
        except BaseException:
            with contextlib.closing(checkpointer), self._listeners:
                service.stop(drain=False)
            raise
        exiting.at_exit(self.stop, exiting.Stage.SAVE)
        log.info("serving the tables %s at %s", list(checkpointer.engine.tables), self.address)
        if tokens.has_token and tls is None and not is_loopback(host):
            log.warning("without tls_cert and tls_key, the data crosses the network unencrypted")

    @gated
    def checkpoint(self, path: PathLike | None = None, *, timeout: float | None = None) -> str:
        """Save all tables while serving goes on, and return the checkpoint's path.

        With `path`, save to that folder instead of `checkpoint_dir`. It then holds all that `restore=path` needs.

        Raises:
            CheckpointError: There is no folder to save to, or the save failed. Earlier checkpoints stand.
            WaitTimeoutError: The checkpoint was not on disk within `timeout` seconds, and was abandoned.
            ClosedError: The server is stopped.
        """
        service: ServerState | None = getattr(self, "_service", None)
        if service is None or self._pid != os.getpid():
            raise ClosedError("the server is stopped, or belongs to another process")
        folder = None if path is None else check_path("path", path)
        return service.checkpointer.save(folder, Deadline("checkpoint", timeout))

    @gated
    def stop(self, *, checkpoint: bool | None = None) -> str | None:
        """Stop serving, save, and let go of the tables. Returns the checkpoint's path, if one was written.

        A server with a `checkpoint_dir` saves all that it has confirmed to any client. If that fails or is interrupted
        the tables are kept, so that `stop` can be called again.

        Args:
            checkpoint: Whether to save. By default, if items, priorities or variables have changed since the last save.

        Raises:
            CheckpointError: The save failed.
        """
        if self._pid != os.getpid() or self._stopped.is_set():
            return None
        if self._stopping.is_mine():  # a signal handler has interrupted a stop, which goes on once it returns
            return None
        deadline = Deadline("stop()")
        with self._stopping.taken(lambda: deadline.next_slice("another thread is stopping it")):
            if self._stopped.is_set():
                return None
            path = None
            checkpointer = self._service.checkpointer
            saves = self._has_folder and bool(checkpoint or checkpoint is None)
            self._service.stop(drain=saves)
            self._listeners.close()
            if saves:
                path = checkpointer.save() if checkpoint else checkpointer.save_changes()
            checkpointer.close()
            exiting.cancel(self.stop)
            del self._service
            self._stopped.set()
        log.info("stopped serving at %s", self.address)
        return path

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server is stopped. Returns False if `timeout` seconds pass first.

        If SIGTERM would end the process meanwhile, a server with a `checkpoint_dir` first stops and saves.

        Raises:
            OutOfMemoryError: The server ran out of memory or threads where gRPC cannot recover. It has then stopped
                itself, and saved if it has a `checkpoint_dir`.
        """
        seconds = check_timeout(timeout)
        end = math.inf if seconds is None else time.monotonic() + seconds
        if not self._has_folder or not on_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return self._wait_until(end, ())
        received: list[int] = []
        try:
            signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
            self._wait_until(end, received)
            if received:
                exiting.run()  # the process's writers deliver, and all its services save
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            exiting.run()  # for a signal that came as the wait ended
            signal.raise_signal(signal.SIGTERM)
        return self._stopped.is_set()

    @gated
    def _wait_until(self, end: float, signals: Sized) -> bool:
        while not self._stopped.wait(min(end - time.monotonic(), TICK)):
            handle_signals()
            if self._has_failed:
                self.stop()  # it waits for the save, or tries a failed one again
            elif signals or time.monotonic() >= end:
                return False
        if self._has_failed:
            raise OutOfMemoryError(_FAILURE)
        return True

    def _watch(self, service: ServerState, listener: GrpcListener) -> None:
        """Wait a moment, and end slow greetings. If no client can connect any more, stop, and save to any folder."""
        service.stopping.wait(RETRY_SECONDS)
        service.end_slow_greetings()
        if not listener.has_lost_its_loop() or service.stopping.is_set():
            return
        self._has_failed = True
        log.error("%s; stopping", _FAILURE)
        try:
            self.stop()
        except (ReplayError, OSError, MemoryError) as error:
            log.error("the tables could not be saved; stop() tries again: %r", error)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<replay_core.Server at {self.address}>"


def _check_host(host: str, guarded: bool) -> str:
    if not isinstance(host, str) or not host.strip("[]") or "/" in host or host.count(":") == 1:
        raise InvalidInputError(f"host must be a name or an IP address, without a port, got {host!r}")
    host = host.strip("[]")
    if not guarded and not is_loopback(host):
        raise InvalidInputError(
            f"host={host!r} would open the tables to other machines: give a token or set REPLAY_CORE_TOKEN, or pass "
            "allow_unauthenticated=True"
        )
    return host
