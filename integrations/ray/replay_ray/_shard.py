"""The actor that holds one shard's server."""

import logging
import os
import socket
import threading
from typing import Any

import ray

import replay_core as rc

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_log = logging.getLogger("replay_core")


class ShardActor:
    """The actor that runs one server.

    Ray never runs a constructor again once it has raised. So after a restart, a shard keeps trying by itself.

    What stops it then tends to pass: the lock of a process on a lost node, or a shared folder that is not mounted yet.
    """

    def __init__(self, tables: list[rc.Table], loopback: bool, port: int, options: dict[str, Any]) -> None:
        self._tables = tables
        self._host = "127.0.0.1" if loopback else ray.util.get_node_ip_address()
        self._port = port
        self._options = options
        self._server: rc.Server | None = None
        self._obstacle = ""
        self._stopped = threading.Event()
        self._starting = threading.Lock()
        self._start(is_restart=ray.get_runtime_context().was_current_actor_reconstructed)
        threading.Thread(target=self._watch, name="replay-core shard", daemon=True).start()

    def _start(self, *, is_restart: bool) -> None:
        # Restarting on the same port lets clients outside Ray, which cannot ask for the address, reconnect.
        port = free_port(self._host, self._port)
        try:
            self._server = rc.Server(self._tables, host=self._host, port=port, **self._options)
        except (rc.ReplayError, OSError, MemoryError) as error:
            if not is_restart:
                raise
            if str(error) != self._obstacle:
                _log.warning("a shard cannot restart yet, and keeps trying: %s", error)
            self._obstacle = str(error)

    def _watch(self) -> None:
        """Try until the server runs. If it then stops itself, end the actor's process, so that Ray restarts it."""
        pause = _FIRST_PAUSE_SECONDS
        while self._server is None:
            self._stopped.wait(pause)
            with self._starting:
                if self._stopped.is_set():
                    return
                self._start(is_restart=True)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        try:
            self._server.wait()
        except (rc.ReplayError, OSError):
            os._exit(1)

    def address(self) -> str:
        """Where the server listens. It raises `UnavailableError` while a restart is held up."""
        if self._server is None:
            raise rc.UnavailableError(f"the shard cannot restart yet: {self._obstacle}")
        return str(self._server.address)

    def stop(self) -> None:
        self._stopped.set()
        with self._starting:
            if self._server is not None:
                self._server.stop()


def free_port(host: str, wanted: int = 0) -> int:
    """`wanted` if it is free, else 0; or any free port, if none is wanted."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, wanted), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        return 0
