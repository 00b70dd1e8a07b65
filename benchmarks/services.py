"""replay-core in this process, or with its server in another."""

import atexit
import contextlib
import datetime
import functools
import multiprocessing
import os
import shutil
import tempfile
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil

import replay_core as rc
from benchmarks import relay
from benchmarks import workloads as w

WAYS = ("embedded", "socket", "tcp", "grpc")  # and "tls", which is direct TCP too


def table(max_size=w.ITEMS):
    return rc.Table("t", max_size, sampler=rc.Prioritized(w.EXPONENT))


@functools.cache
def identity():
    """The options of a server with a new self-signed certificate for loopback."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=replay")
    now = datetime.datetime.now(datetime.timezone.utc)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address(host)) for host in ("127.0.0.1", relay.HOST)])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
    pem = serialization.Encoding.PEM
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    (folder / "cert").write_bytes(builder.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"tls_cert": folder / "cert", "tls_key": folder / "key"}


def _serve(max_size, options, pipe):
    with rc.Server([table(max_size)], **options) as server, contextlib.suppress(EOFError):
        pipe.send([server.port, server.tcp_port])
        pipe.recv()


@contextlib.contextmanager
def server(max_size=w.ITEMS, **options):
    """The address and the process of a new server."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(max_size, options, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        with relay.delayed(*ours.recv()) as address:
            yield address, psutil.Process(process.pid)
    finally:
        ours.close()
        process.join()


def server_for(way, max_size=w.ITEMS):
    return server(max_size, **(identity() if way == "tls" else {}))


def connect(way, address):
    options = {"tls": identity()["tls_cert"]} if way == "tls" else {}
    if way in ("tcp", "tls"):
        return rc.connect(address, transport="tcp", **options)
    return rc.connect(address, same_host=way == "socket", **options)


@contextlib.contextmanager
def service(way, max_size=w.ITEMS):
    """A connected client of a new table "t", and the process that holds it."""
    if way == "embedded":
        with rc.local([table(max_size)]) as client:
            yield client, psutil.Process(os.getpid())
    else:
        with server_for(way, max_size) as (address, process), connect(way, address) as client:
            client.info()
            yield client, process


@contextlib.contextmanager
def shards(way, count):
    """A client of a new table "t" over so many servers, and their processes."""
    with contextlib.ExitStack() as stack:
        addresses, processes = zip(*(stack.enter_context(server_for(way, w.ITEMS // count)) for _ in range(count)))
        yield stack.enter_context(connect(way, addresses)), processes


def write_frames(client, frames):
    zero = np.zeros(len(frames) - 1, np.int64)
    with client.env_writer({"t": rc.Transitions(frame_stack=4)}, autoreset="disabled") as writer:
        writer.reset(frames[0])
        for start in range(0, len(zero), 100):
            none = zero[start : start + 100]
            writer.steps(none, frames[start + 1 : start + 101], none, none, none)


def write_steps(client, kind, rows, repeats=1):
    """One env's steps, in episodes. Returns a function that writes one more, for as long as it is kept."""
    writer = client.env_writer({"t": kind}, num_envs=1, autoreset="disabled")
    obs, action, reward = (rows[name][:, None] for name in ("obs", "action", "reward"))
    no = np.zeros((w.EPISODE_STEPS, 1), bool)
    for start in list(range(0, len(obs), w.EPISODE_STEPS)) * repeats:
        episode = slice(start, start + w.EPISODE_STEPS)
        writer.reset(obs[start])
        writer.steps(action[episode], obs[episode], reward[episode], no, no)
    writer.flush()
    return functools.partial(writer.step, action[0], obs[0], reward[0], no[0], no[0])


def step_loop_rate(client, step):
    """Turns a second of one env step, a fresh batch that reflects it, and its update if the table has priorities."""
    priorities = w.priorities(w.BATCH)

    def uniform_turn():
        step()
        next(loader)

    def prioritized_turn():
        step()
        loader.update_priorities(next(loader).info.key, priorities())

    with client.loader("t", w.BATCH, beta=w.BETA) as loader:
        is_uniform = client.info("t").sampler == rc.Uniform()
        return w.rate(uniform_turn if is_uniform else prioritized_turn, finish=loader.flush)


def loop_rate(client, batch, seconds=1.0):
    """Fresh batches a second, each followed by a priority update."""
    priorities = w.priorities(batch)
    with client.loader("t", batch, beta=w.BETA) as loader:
        return w.rate(lambda: loader.update_priorities(next(loader).info.key, priorities()), seconds, loader.flush)
