"""What the machine allows: a bare copy, bare gathers with no priorities, and empty round trips to another process."""

import contextlib
import functools
import multiprocessing
import queue
import socket
from concurrent import futures

import grpc
import numpy as np

from benchmarks import workloads as w


def echo(pipe, peer):
    server = grpc.server(futures.ThreadPoolExecutor(2))
    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: (each for each in requests))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("limits", handlers)])
    pipe.send(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    with contextlib.suppress(OSError):
        while byte := peer.recv(1):
            peer.send(byte)


class Subject:
    version = f"NumPy {np.__version__}, grpcio {grpc.__version__}"

    def __init__(self):
        self.rows, self.random = w.vector_rows(w.ITEMS), np.random.default_rng(0)
        context = multiprocessing.get_context("spawn")
        (pipe, theirs), (self.socket, peer) = context.Pipe(), socket.socketpair()
        context.Process(target=echo, args=(theirs, peer), daemon=True).start()
        self.port = pipe.recv()

    @functools.cached_property
    def stacks(self):
        stacks = w.frame_stacks()
        return {"obs": stacks[:-1].copy(), "next_obs": stacks[1:].copy()}

    def gather(self, columns, batch):
        outs = [column[:batch].copy() for column in columns.values()]  # new arrays would cost page faults

        def take():
            rows = self.random.integers(len(columns["obs"]), size=batch)
            return [column.take(rows, 0, out, "clip") for column, out in zip(columns.values(), outs)]

        return w.rate(take)

    def bulk(self):
        return w.load_rate(w.ITEMS, lambda: [column.copy() for column in self.rows.values()])

    def vector_loop(self):
        return self.gather(self.rows, w.BATCH)

    def atari_32(self):
        return self.gather(self.stacks, 32)

    def atari_512(self):
        return self.gather(self.stacks, 512)

    def socket_trips(self):
        return w.rate(lambda: (self.socket.send(b"x"), self.socket.recv(1)))

    def grpc_trips(self):
        requests = queue.SimpleQueue()
        with grpc.insecure_channel(f"127.0.0.1:{self.port}") as channel:
            replies = channel.stream_stream("/limits/Echo")(iter(requests.get, None))
            return w.rate(lambda: (requests.put(b"x"), next(replies)))
