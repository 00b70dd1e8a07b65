"""The base of `TrajectoryDataset` and `TimestepDataset`."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
import tree

from replay_reverb._datasets import ops
from replay_reverb._datasets.pipeline import Pipeline
from replay_reverb._datasets.reader import TableSource
from replay_reverb._specs import LeafSpec, dtype_of, shape_of
from replay_reverb._tensorflow import client_of
from replay_tf.autograph import unconverted


class TableDataset(Pipeline):
    """A dataset of `ReplaySample`s from one table.

    Args:
        server_address, table: Strings, or scalar string tensors.
        dtypes, shapes: Two nests of one structure, which `data` then has. Lists become tuples.
        max_in_flight_samples_per_worker, num_workers_per_iterator, max_samples_per_stream: Checked, and without
            effect: nothing is read ahead.
        rate_limiter_timeout_ms: The dataset ends when the limiter has held it this long. -1 is never.
        max_samples: Each pass ends after this many items. -1 is never.
    """

    _timesteps: bool

    @unconverted
    def __init__(
        self,
        server_address: Any,
        table: Any,
        dtypes: Any,
        shapes: Any,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        if max_in_flight_samples_per_worker < 1:
            raise ValueError(
                f"max_in_flight_samples_per_worker is {max_in_flight_samples_per_worker}; it must be at least 1"
            )
        for name, value in (
            ("num_workers_per_iterator", num_workers_per_iterator),
            ("max_samples_per_stream", max_samples_per_stream),
            ("max_samples", max_samples),
        ):
            if value < 1 and value != -1:
                raise ValueError(f"{name} is {value}; it must be at least 1, or -1")
        if rate_limiter_timeout_ms < -1:
            raise ValueError(f"rate_limiter_timeout_ms is {rate_limiter_timeout_ms}; it must be an integer >= -1")
        structure = _lists_to_tuples(dtypes)
        specs = tree.map_structure(_leaf_spec, structure, _lists_to_tuples(shapes))
        source = TableSource(
            server_address,
            table,
            structure=structure,
            specs=tuple(tree.flatten(specs)),
            timesteps=self._timesteps,
            timeout=math.inf if rate_limiter_timeout_ms < 0 else rate_limiter_timeout_ms / 1000,
            max_items=math.inf if max_samples < 0 else max_samples,
        )
        super().__init__(ops.rows(source), source)

    @classmethod
    @unconverted
    def from_table_signature(
        cls,
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: float | None = None,
        max_samples: int = -1,
    ) -> TableDataset:
        """A dataset with the dtypes and shapes of the table's signature.

        Blocks until the server answers, or raises `DeadlineExceededError` after `get_signature_timeout_secs`.
        """
        infos = client_of(server_address).server_info(get_signature_timeout_secs)
        # Programs match on these two messages, so they are worded as Reverb's are.
        if table not in infos:
            raise ValueError(
                f"Server at {server_address} does not contain any table named {table}. "
                f"Found: {', '.join(sorted(infos))}."
            )
        signature = infos[table].signature
        if signature is None:
            raise ValueError(f"Table {table} at {server_address} does not have a signature.")
        return cls(
            server_address,
            table,
            tree.map_structure(lambda spec: tf.as_dtype(dtype_of(spec.dtype)), signature),
            tree.map_structure(lambda spec: tf.TensorShape(spec.shape), signature),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )


def _leaf_spec(dtype: Any, shape: Any) -> LeafSpec:
    return LeafSpec(shape_of(tf.TensorShape(shape)), dtype_of(tf.as_dtype(dtype)))


def _lists_to_tuples(node: Any) -> Any:
    """The nest with tuples for its lists, which tf.data would stack into one tensor."""
    return tree.traverse(lambda each: tuple(each) if isinstance(each, list) else None, node, top_down=False)
