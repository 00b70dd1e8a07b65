"""Prometheus metrics, over HTTP. docs/operating/monitoring.md lists them."""

import http.server
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from replay_core.errors import ClosedError, InvalidInputError
from replay_core.protocol.calls import SampleRequest, SampleResult
from replay_core.server.auth import REFUSED_MONITOR
from replay_core.server.service import ServerState

try:
    import prometheus_client as prometheus
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
except ImportError:
    raise InvalidInputError("metrics_port= needs prometheus-client: pip install 'replay-core[metrics]'") from None

_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0)
_OF_TABLES = (
    (GaugeMetricFamily, "items", "size", "Items in the table"),
    (GaugeMetricFamily, "max_items", "max_size", "The table's max_size"),
    (GaugeMetricFamily, "bytes", "bytes", "Bytes of the table's items, as stored"),
    (CounterMetricFamily, "inserted", "num_inserted", "Items inserted"),
    (CounterMetricFamily, "sampled", "num_sampled", "Rows sampled"),
    (CounterMetricFamily, "removed", "num_removed", "Items evicted, used up, deleted or cleared"),
    (GaugeMetricFamily, "leased_items", "leased", "Items that are under a lease now"),
    (GaugeMetricFamily, "pending_steps", "pending_steps", "Steps that wait for their horizon"),
    (CounterMetricFamily, "leases_expired", "num_expired", "Items that came back because their lease ran out"),
)


class Metrics:
    """A server's metrics, for Prometheus.

    Requests are timed as they come. All else is read when Prometheus asks.
    """

    def __init__(self, service: ServerState) -> None:
        self.service = service
        self._latency = prometheus.Histogram(
            "replay_request_seconds", "Time to answer a request", ["call"], buckets=_BUCKETS, registry=None
        )
        self._timers: dict[str, Any] = {}
        self._rows_read_ahead = {(name,): 0 for name in service.engine.tables}
        self._rows_kept = dict(self._rows_read_ahead)
        self._lock = threading.Lock()
        self._process = prometheus.ProcessCollector(registry=None)

    def serve(self, peer: socket.socket) -> None:
        """Answer a scraper."""
        _Page(peer, peer.getpeername(), self)  # type: ignore[arg-type]

    def note_request(self, call: str, seconds: float) -> None:
        if call not in self._timers:
            self._timers[call] = self._latency.labels(call)
        self._timers[call].observe(seconds)

    def note_draw(self, requests: Sequence[SampleRequest], parts: Sequence[SampleResult]) -> None:
        for request, part in zip(requests, parts):
            if request.held is not None:
                with self._lock:
                    self._rows_read_ahead[(request.table,)] += request.rows
                    if part.places is not None:
                        self._rows_kept[(request.table,)] += request.rows - len(part.places)

    def collect(self) -> Iterator[Any]:
        yield from self._of_tables()
        service = self.service
        checkpointer = service.checkpointer
        yield GaugeMetricFamily("replay_stored_bytes", "Bytes of all items", service.engine.store.state.nbytes)
        yield GaugeMetricFamily("replay_connections", "Open client connections", len(service.connections))
        yield CounterMetricFamily("replay_refused_tokens", "Calls refused for their token", service.tokens.refusals)
        if checkpointer.home is not None:
            age = time.time() - checkpointer.saved_at
            yield GaugeMetricFamily("replay_checkpoint_age_seconds", "Since the last checkpoint, or the start", age)
            seconds = checkpointer.save_seconds
            yield GaugeMetricFamily("replay_checkpoint_seconds", "How long the last save took", seconds)
            yield CounterMetricFamily("replay_checkpoint_failures", "Saves that failed", checkpointer.failures)
        yield from self._latency.collect()
        yield from self._process.collect()

    def _of_tables(self) -> Iterator[Any]:
        engine = self.service.engine
        infos = engine.describe()
        for kind, name, attribute, text in _OF_TABLES:
            yield _family(kind, f"table_{name}", text, {(info.name,): getattr(info, attribute) for info in infos})
        with engine.lock:
            waited, waiting = self._read_waits()
        yield _family(CounterMetricFamily, "table_wait_seconds", "Time that calls have waited for the table", waited)
        yield _family(GaugeMetricFamily, "table_waiting_calls", "Calls that wait for the table now", waiting)
        rows = self._rows_read_ahead
        yield _family(CounterMetricFamily, "table_read_ahead_rows", "Rows that loaders had read ahead", rows)
        hits = self._rows_kept
        yield _family(CounterMetricFamily, "table_read_ahead_hits", "Rows read ahead that were handed over", hits)

    def _read_waits(self) -> tuple[dict[Any, float], dict[Any, int]]:
        """The seconds waited so far and the calls that wait now, by table and call."""
        waited = {}
        waiting = {}
        for table in self.service.engine.tables.values():
            for sampling, call in ((True, "sample"), (False, "insert")):
                waited[table.name, call] = table.seconds_waited[sampling]
                waiting[table.name, call] = sum(
                    len(calls) for need, calls in table.waiters.items() if need.sampling == sampling
                )
        return waited, waiting


def _family(kind: Any, name: str, text: str, values: dict[Any, Any]) -> Any:
    family = kind(f"replay_{name}", text, labels=["table", "call"][: len(next(iter(values)))])
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


class _Page(http.server.BaseHTTPRequestHandler):
    """Answers one request for the metrics. prometheus-client's own server checks no token."""

    server: Any  # the `Metrics`
    timeout = 10.0

    def do_GET(self) -> None:
        host = self.client_address[0].removeprefix("::ffff:")
        has_tls = isinstance(self.request, ssl.SSLSocket)
        if not self.server.service.tokens.accepts_monitor(self.headers.get("Authorization", ""), host, has_tls):
            return self.send_error(401, REFUSED_MONITOR)
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            return self.send_error(404)
        try:
            page = prometheus.generate_latest(self.server)
        except ClosedError:
            return self.send_error(503)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *arguments: Any) -> None:
        """A request line may hold anything, even a token."""
