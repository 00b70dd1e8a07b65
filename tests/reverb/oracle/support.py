"""Shared by the programs, which see only the `reverb` module that they are given."""

import contextlib
import hashlib
import json

import numpy as np


@contextlib.contextmanager
def serving(reverb, *tables, **options):
    """A client of a new server with `tables`, or with one queue named "q"."""
    server = reverb.Server(list(tables) or [reverb.Table.queue("q", 1000)], **options)
    try:
        yield server.localhost_client()
    finally:
        server.stop()


def table(reverb, name="t", sampler=None, remover=None, max_size=100, limiter=None, **options):
    return reverb.Table(
        name,
        sampler or reverb.selectors.Uniform(),
        remover or reverb.selectors.Fifo(),
        max_size,
        limiter or reverb.rate_limiters.MinSize(1),
        **options,
    )


def drain(client, name="q", **options):
    """The data of every item in a queue."""
    size = client.server_info()[name].current_size
    samples = client.sample(name, size, emit_timesteps=False, **options) if size else ()
    return [sample.data for sample in samples]


def outcome(function, *args, **kwargs):
    """The call's result, or the first class of its error that a Reverb program could name."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        known = (
            kind for kind in type(error).__mro__ if not kind.__module__.startswith(("replay_core", "replay_reverb._"))
        )
        return f"raises {next(known).__name__}"


def refusal(function, *args, **kwargs):
    """Like `outcome`, for a call whose result is of no interest."""
    return outcome(lambda: (function(*args, **kwargs), "accepted")[1])


def plain(value):
    """`value` as JSON that still tells apart its containers, dtypes and shapes."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, (np.ndarray, np.generic)):
        return f"{value.dtype}{list(value.shape)} {value.tolist()}"
    if isinstance(value, dict):
        return {str(key): plain(value[key]) for key in sorted(value, key=str)}
    if hasattr(value, "_fields"):
        return {type(value).__name__: plain(value._asdict())}
    if isinstance(value, tuple):
        return {"tuple": plain(list(value))}
    if isinstance(value, list):
        return [plain(child) for child in value]
    return value if isinstance(value, (str, bool, int, float, type(None))) else repr(value)


def digest(values):
    """A count and a hash, for results too long to keep."""
    return f"{len(values)} results, {hashlib.sha256(json.dumps(plain(values)).encode()).hexdigest()[:16]}"
