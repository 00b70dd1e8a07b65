"""gRPC's standard health checks."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from replay_core.protocol.runtime import grpc
from replay_core.protocol.schema import SERVICE, message_class

_Request, _Response = (message_class(f"grpc.health.v1.HealthCheck{name}") for name in ("Request", "Response"))


def health_handler(authorize: Callable[[Any], None], stopping: threading.Event) -> Any:
    def status(request: Any) -> str:
        if request.service not in ("", SERVICE):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if stopping.is_set() else "SERVING"

    def check(request: Any, context: Any) -> Any:
        authorize(context)
        if status(request) == "SERVICE_UNKNOWN":
            context.abort(grpc.StatusCode.NOT_FOUND, f"the only service here is {SERVICE}")
        return _Response(status=status(request))

    def watch(request: Any, context: Any) -> Iterator[Any]:
        authorize(context)
        yield _Response(status=(first := status(request)))
        while context.is_active() and not stopping.wait(1.0):
            pass
        if status(request) != first:
            yield _Response(status=status(request))

    coding = _Request.FromString, _Response.SerializeToString
    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *coding),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *coding),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
