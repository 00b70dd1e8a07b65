"""A relay on loopback that holds every byte for a while, in place of a network. Needs only the standard library.

It ends each TCP connection itself, so it adds delay, but neither loss nor a limit on bandwidth or on the window.
"""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time

HOST = "127.0.0.2"
DELAY_VARIABLE = "BENCH_DELAY_MS"  # added to each round trip


@contextlib.contextmanager
def delayed(port, *others):
    """The address at which to reach a port of 127.0.0.1. The `others` are relayed under their own numbers."""
    delay = float(os.environ.get(DELAY_VARIABLE, 0))
    if not delay:
        yield f"127.0.0.1:{port}"
        return
    command = [sys.executable, __file__, *map(str, (delay / 2000, port, *others))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def take(source, held, seconds):
    with contextlib.suppress(OSError):
        while data := source.recv(2**18):
            held.put((time.perf_counter() + seconds, data))
    held.put(None)


def give(sink, held):
    with contextlib.suppress(OSError):
        for due, data in iter(held.get, None):
            if (left := due - time.perf_counter()) > 0:
                time.sleep(left)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def accept(listener, port, seconds):
    while True:
        near = listener.accept()[0]
        far = socket.create_connection(("127.0.0.1", port))
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            held = queue.SimpleQueue()
            start(take, source, held, seconds)
            start(give, sink, held)


def main(seconds, port, *others):
    for other in map(int, others):
        start(accept, socket.create_server((HOST, other)), other, float(seconds))
    listener = socket.create_server((HOST, 0))
    start(accept, listener, int(port), float(seconds))
    print(f"{HOST}:{listener.getsockname()[1]}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
