"""The server."""

import atexit
import ipaddress
import os
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from replay_core.engine.checkpoint.keeper import Keeper
from replay_core.engine.config import Table
from replay_core.errors import ClosedError, InvalidInputError
from replay_core.limits import check_int, check_timeout
from replay_core.transport.listeners import GrpcListener, SocketListener
from replay_core.transport.runtime import grpc
from replay_core.transport.service import Service


class Server:
    """Serves tables over gRPC, from the moment it is made until `stop`.

    Args:
        port: 0 picks a free one; `address` tells which.
        host: Where to listen. Beyond loopback this needs a `token`, or `allow_unauthenticated=True`.
        tls_cert, tls_key: PEM files. With them the server speaks only TLS.
        same_host: Offer clients on this host a Unix socket, which is faster than gRPC.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        token: str | None = None,
        allow_unauthenticated: bool = False,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        same_host: bool = True,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_interval: float | None = None,
        keep_checkpoints: int = 3,
        restore: str | os.PathLike[str] | None = None,
    ) -> None:
        host = host.strip("[]")
        if token is None and not allow_unauthenticated and not is_loopback(host):
            raise InvalidInputError(
                f"host={host!r} would open the tables to other machines: give a token, or allow_unauthenticated=True"
            )
        if (tls_cert is None) != (tls_key is None):
            raise InvalidInputError("TLS needs both tls_cert and tls_key")
        credentials = None
        if tls_cert is not None and tls_key is not None:
            credentials = grpc.ssl_server_credentials([(Path(tls_key).read_bytes(), Path(tls_cert).read_bytes())])
        self._keeper: Keeper | None = Keeper(tables, checkpoint_dir, checkpoint_interval, keep_checkpoints, restore)
        service = Service(self._keeper.engine, token)
        service.welcome["restored"] = self._keeper.restored
        bracketed = f"[{host}]" if ":" in host else host
        listener = GrpcListener(service, bracketed, check_int("port", port, 0, 65535), credentials)
        self.port = service.welcome["port"] = listener.port
        self.address = f"{socket.gethostname() if host in ('0.0.0.0', '::') else bracketed}:{self.port}"
        self._listeners: list[Any] = [listener]
        if same_host and SocketListener.available:
            self._listeners.append(SocketListener(service))
            service.welcome["socket"] = self._listeners[-1].name
        self._stopped, self._pid = threading.Event(), os.getpid()
        for each in self._listeners:
            each.start()
        atexit.register(self.stop)

    def checkpoint(self) -> str:
        """Save all tables while serving goes on, and return the checkpoint's path."""
        if self._keeper is None:
            raise ClosedError("the server is stopped")
        return self._keeper.save()

    def stop(self, *, checkpoint: bool = False) -> str | None:
        """Stop serving, and let go of the tables."""
        keeper = self._keeper
        if self._pid != os.getpid() or keeper is None:
            return None
        atexit.unregister(self.stop)
        keeper.engine.close()
        while self._listeners:
            self._listeners.pop().stop()
        path = keeper.save() if checkpoint and keeper.has_folder else None
        keeper.close()
        self._keeper = None
        self._stopped.set()
        return path

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server is stopped. Returns False if `timeout` seconds pass first."""
        return self._stopped.wait(check_timeout(timeout))

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<replay_core.Server at {self.address}>"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
