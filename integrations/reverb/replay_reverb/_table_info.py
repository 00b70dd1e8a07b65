"""Limiters and table states, between Reverb's terms and the native ones."""

import sys
from typing import Any

import tree

import replay_core as rc
from replay_reverb import rate_limiters
from replay_reverb._specs import LeafSpec
from replay_reverb._structure_codec import signature_of
from replay_reverb.cc import schema_pb2
from replay_reverb.pybind import ItemSelector, selector_of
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


def served_table_info(state: rc.TableInfo) -> TableInfo:
    """What a server says of a table, in Reverb's terms."""
    return table_info(
        state.name,
        selector_of(state.sampler),
        selector_of(state.remover),
        _reverb_limiter(state.limiter),
        state.max_size,
        state.max_times_sampled or 0,
        signature_of(state),
        state,
    )


def table_info(
    name: str,
    sampler: ItemSelector,
    remover: ItemSelector,
    limiter: RateLimiter,
    max_size: int,
    max_times_sampled: int,
    signature: Any,
    state: rc.TableInfo | None,
) -> TableInfo:
    """The info of a table with these settings and this nest of `LeafSpec`s. Without a `state`, it is empty."""
    return TableInfo(
        name=name,
        sampler_options=schema_pb2.KeyDistributionOptions(**sampler._options),
        remover_options=schema_pb2.KeyDistributionOptions(**remover._options),
        max_size=max_size,
        max_times_sampled=max_times_sampled,
        rate_limiter_info=schema_pb2.RateLimiterInfo(
            samples_per_insert=limiter._samples_per_insert,
            min_size_to_sample=limiter._min_size_to_sample,
            min_diff=limiter._min_diff,
            max_diff=limiter._max_diff,
            insert_stats={"completed": state.limiter_inserts if state else 0},
            sample_stats={"completed": state.limiter_samples if state else 0},
        ),
        signature=None if signature is None else tree.map_structure(LeafSpec.public, signature),
        current_size=state.size if state else 0,
        num_episodes=state.num_episodes if state else 0,
        num_deleted_episodes=state.num_deleted_episodes if state else 0,
        num_unique_samples=state.num_unique_sampled if state else 0,
        table_worker_time=schema_pb2.TableWorkerTime(),
    )
