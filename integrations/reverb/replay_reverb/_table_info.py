"""Limiters and table states, between Reverb's terms and the native ones."""

import sys

import tree

import replay_core as rc
from replay_reverb import rate_limiters
from replay_reverb._specs import Spec
from replay_reverb._structure_codec import signature_of
from replay_reverb.cc import schema_pb2
from replay_reverb.pybind import selector_of
from replay_reverb.rate_limiters import RateLimiter
from replay_reverb.reverb_types import TableInfo


def native_limiter(limiter: RateLimiter, max_size: int, max_times_sampled: int) -> rc.Limiter:
    """The native limiter that admits the same calls."""
    ratio = limiter._samples_per_insert
    size = limiter._min_size_to_sample
    low = limiter._min_diff
    high = limiter._max_diff
    if (ratio, low, high) == (1, -sys.float_info.max, sys.float_info.max):
        return rc.MinSize(size)
    if (ratio, size, low, max_times_sampled) == (1, 1, 0, 1) and 1 <= high <= max_size and high == int(high):
        return rc.Queue(int(high))  # counts the items themselves, so that a delete frees a place
    return rc.RateLimiter(ratio, size, low, high, exact=True)


def _reverb_limiter(native: rc.Limiter) -> RateLimiter:
    """The inverse of `native_limiter`."""
    if isinstance(native, rc.RateLimiter):
        return RateLimiter(native.samples_per_insert, native.min_size, native.min_diff, native.max_diff)
    if isinstance(native, rc.Queue):
        return rate_limiters.Queue(native.size)
    return rate_limiters.MinSize(native.least_size())


def table_info(table: rc.Table | rc.TableInfo) -> TableInfo:
    """What a server says of a table, in Reverb's terms. An `rc.Table` has only settings, so its counters are 0."""
    limiter = _reverb_limiter(table.limiter)
    signature = signature_of(table)
    return TableInfo(
        name=table.name,
        sampler_options=schema_pb2.KeyDistributionOptions(**selector_of(table.sampler)._options),
        remover_options=schema_pb2.KeyDistributionOptions(**selector_of(table.remover)._options),
        max_size=table.max_size,
        max_times_sampled=table.max_times_sampled or 0,
        rate_limiter_info=schema_pb2.RateLimiterInfo(
            samples_per_insert=limiter._samples_per_insert,
            min_size_to_sample=limiter._min_size_to_sample,
            min_diff=limiter._min_diff,
            max_diff=limiter._max_diff,
            insert_stats={"completed": getattr(table, "limiter_inserts", 0)},
            sample_stats={"completed": getattr(table, "limiter_samples", 0)},
        ),
        signature=None if signature is None else tree.map_structure(Spec.public, signature),
        current_size=getattr(table, "size", 0),
        num_episodes=getattr(table, "num_episodes", 0),
        num_deleted_episodes=getattr(table, "num_deleted_episodes", 0),
        num_unique_samples=getattr(table, "num_unique_sampled", 0),
        table_worker_time=schema_pb2.TableWorkerTime(),
    )
