"""Real server processes, a proxy that cuts connections, and ways to compare services."""

import contextlib
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
MAPPED = "127.0.0.2"  # also loopback, where a test can map a server's ports to the same numbers
_SERVER = """
import signal, sys
import replay_core as rc
{prelude}
signal.signal(signal.SIGTERM, signal.default_int_handler)
server = rc.Server({arguments})
try:
    print(server.address, flush=True)
    while True:
        server.wait(0.1)
except KeyboardInterrupt:
    server.stop(checkpoint=True)
"""


@contextlib.contextmanager
def python(code, *arguments):
    """A child process, which is killed on the way out."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server_process(arguments, prelude=""):
    """`rc.Server(arguments)` in a process that has an `address`, and saves on SIGTERM."""
    with python(_SERVER.format(arguments=arguments, prelude=prelude)) as process:
        process.address = process.stdout.readline().strip()
        assert process.address, "the server did not start"
        yield process


def kill(process, how=signal.SIGKILL):
    process.send_signal(how)
    return process.wait(60)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def plain(value):
    """Nests of arrays as lists, for comparing."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        return [plain(each) for each in value]
    return (str(value.dtype), value.tolist()) if isinstance(value, np.ndarray) else value


def contents(client):
    """All that a client can learn of a service without changing it."""
    infos = client.info()
    return infos, {name: plain(client.get_items(name, client.keys(name))) for name in infos}


class Proxy:
    """Forwards loopback connections. It resets each after a random number of bytes, on average `cut_after`."""

    def __init__(self, port, cut_after=None, seed=0, listen=("127.0.0.1", 0)):
        self._target, self._cut_after, self._random = ("127.0.0.1", port), cut_after, random.Random(seed)
        self._listener = socket.create_server(listen)
        self.address = f"{listen[0]}:{self._listener.getsockname()[1]}"
        self.cuts, self.swallow_requests, self.swallow_replies = 0, False, False
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.socket()
                self._sockets += [near, far]
                if far.connect_ex(self._target):
                    _reset(near)
                    continue
                for source, sink, swallow in ((near, far, "swallow_requests"), (far, near, "swallow_replies")):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    budget = self._random.randrange(2 * self._cut_after) if self._cut_after else 2**62
                    threading.Thread(target=self._pump, args=(source, sink, budget, swallow), daemon=True).start()

    def _pump(self, source, sink, budget, swallow):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if not getattr(self, swallow):
                    sink.sendall(data[:budget])
                budget -= len(data)
                if budget <= 0:
                    self.cuts += 1
                    break
        if not getattr(self, swallow):
            _reset(source)
            _reset(sink)

    def cut(self):
        for each in list(self._sockets):
            _reset(each)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in [self._listener, *self._sockets]:
            _reset(each)
            each.close()


@contextlib.contextmanager
def proxy_of(server, transport, **options):
    """A `Proxy` of the connections that carry the transport's calls, with the `address` to connect to."""
    if transport == "grpc":
        with Proxy(server.port, **options) as proxy:
            yield proxy
        return
    with (
        Proxy(server.port, listen=(MAPPED, server.port)) as way_in,
        Proxy(server.tcp_port, listen=(MAPPED, server.tcp_port), **options) as proxy,
    ):
        proxy.address = way_in.address
        yield proxy


def _reset(connection):
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)


def play(writer, steps, start=0, resume=False):
    """Steps of one env with small frames, in episodes of 7."""

    def observe(step):
        pixels = np.zeros((12, 12), np.uint8)
        pixels[step % 12, step % 5] = step % 251 + 1
        return {"pixels": pixels, "step": np.int32(step)}

    for step in range(start, start + steps):
        if (step == start and not resume) or step % 7 == 0:
            writer.reset(observe(step))
        writer.step(np.int64(step % 3), observe(step + 1), step / 2, step % 7 == 6, False)
