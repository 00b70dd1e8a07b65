"""The way into a service that every client takes first: gRPC, with its standard health checks."""

import contextlib
import functools
import queue
import threading
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from replay_core.protocol import framing
from replay_core.protocol.channel import LinkDown
from replay_core.protocol.runtime import OPTIONS, claim_grpc, grpc
from replay_core.protocol.schema import SERVICE, message_class
from replay_core.server import binding, forking
from replay_core.server.auth import REFUSED_MONITOR, KeyPair, TokenChecker
from replay_core.server.connection_threads import MAX_CONNECTIONS, keep_running, start_connection
from replay_core.server.service import Connection, ServerState
from replay_core.threads import NoThreadError, start_thread

_GOODBYE_SECONDS = 1.0  # for clients to confirm that they have seen a stop
_STOP_SECONDS = 5.0
_Probe, _Health = (message_class(f"grpc.health.v1.HealthCheck{name}") for name in ("Request", "Response"))


class GrpcListener(futures.Executor):
    """Serves a service's calls and its health checks over gRPC.

    It is gRPC's executor too. Each call gets a thread of its own, so blocked callers never starve the others.
    """

    def __init__(self, service: ServerState, host: str, port: int, key_pair: KeyPair | None) -> None:
        claim_grpc()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # that wait for their thread
        self._loop: threading.Thread | None = None  # the thread of gRPC's loop, once a call has come
        self._stopped = threading.Event()
        # gRPC keeps its handlers in a cycle, which must not hold the tables.
        exchange = grpc.stream_stream_rpc_method_handler(functools.partial(_exchange, weakref.ref(service)))
        handlers = [
            grpc.method_handlers_generic_handler(SERVICE, {"Exchange": exchange}),
            _health_handler(service.tokens, key_pair is not None, service.stopping),
        ]
        options = [*OPTIONS, ("grpc.so_reuseport", 0)]
        new_server = functools.partial(
            grpc.server, self, handlers, options=options, maximum_concurrent_rpcs=MAX_CONNECTIONS
        )
        credentials = None if key_pair is None else grpc.ssl_server_credentials([key_pair])
        self._server, self.port, places = binding.bind_grpc(new_server, host, port, credentials)
        service.welcome["port"] = self.port
        try:
            self._start()
            forking.withhold(self, places)
            start_thread("gRPC listener", keep_running, self._start_next_call, self._stopped)
        except BaseException:
            self.stop()
            raise

    def _start(self) -> None:
        try:
            self._server.start()
        except (RuntimeError, MemoryError) as error:
            self._loop = threading.Thread()  # one that is not alive, as the loop's own is not
            raise NoThreadError(f"cannot start gRPC's thread: {error}") from None

    def has_lost_its_loop(self) -> bool:
        """Whether gRPC's loop has ended, as it does when an allocation fails. No client can connect then."""
        return self._loop is not None and not self._loop.is_alive()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        """Queue a call for a thread. It starts none, since an error here would end gRPC's loop."""
        self._loop = threading.current_thread()
        future: futures.Future[Any] = futures.Future()

        def call() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        self._calls.put(call)
        return future

    def _start_next_call(self) -> None:
        call = self._calls.get()
        try:
            start_connection(call, self._stopped)
        except MemoryError:
            self._calls.put(call)
            raise

    def stop(self) -> None:
        """Close the port.

        Hang up on clients first: if gRPC has to cut a connection itself, the client's gRPC says so on standard error.
        """
        seconds = 0.0 if self.has_lost_its_loop() else _STOP_SECONDS  # only the loop can report the end
        server = self._server
        del self._server  # it refers to this listener
        try:
            server.stop(_GOODBYE_SECONDS).wait(seconds)
        except RuntimeError:  # it has closed its ports, but found no thread on which to wait out the grace
            server.wait_for_termination(_GOODBYE_SECONDS)
        self._stopped.set()
        self._calls.put(bool)  # which wakes the thread that starts calls
        forking.release(self)


def _exchange(reference: Callable[[], ServerState | None], frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
    """Serve one connection."""

    def receive(limit: int, may_poll: bool) -> Any:
        return framing.from_frames(frames, limit)

    if (service := reference()) is None:
        return
    try:
        with contextlib.closing(Connection(service, context.cancel)) as connection:
            for answer in connection.answers(receive, _host_of(context), b""):
                yield from framing.to_frames(*answer)
                del answer  # an idle connection holds no batch
    except (LinkDown, grpc.RpcError, MemoryError) as error:  # a part of an answer may be out, so the client asks again
        error.__traceback__ = None  # gRPC keeps its errors, and these frames lead to the tables


def _host_of(context: Any) -> str:
    """The peer's host, which gRPC names as in `ipv6:%5B::1%5D:50000`."""
    return urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _health_handler(tokens: TokenChecker, has_tls: bool, stopping: threading.Event) -> Any:
    def authorize(context: Any) -> None:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        if not tokens.accepts_monitor(authorization, _host_of(context), has_tls):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSED_MONITOR)

    def status(request: Any) -> str:
        if request.service not in ("", SERVICE):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if stopping.is_set() else "SERVING"

    def check(request: Any, context: Any) -> Any:
        authorize(context)
        if status(request) == "SERVICE_UNKNOWN":
            context.abort(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE}")
        return _Health(status=status(request))

    def watch(request: Any, context: Any) -> Iterator[Any]:
        authorize(context)
        yield _Health(status=(first := status(request)))
        while context.is_active() and not stopping.wait(1.0):
            pass
        if status(request) != first:
            yield _Health(status=status(request))

    coding = _Probe.FromString, _Health.SerializeToString
    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *coding),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *coding),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
