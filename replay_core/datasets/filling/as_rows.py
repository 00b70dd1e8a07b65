"""A load without `item=`: each row becomes an item."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_core.datasets.columns import count_rows, fields_of, is_ragged, leaves_of, map_named
from replay_core.datasets.filling.target import LoadTarget
from replay_core.datasets.filling.transforming import Transform, transform_rows
from replay_core.datasets.reading import DatasetReader
from replay_core.errors import InvalidInputError
from replay_core.spec.compression import codec_for
from replay_core.spec.paths import check_paths
from replay_core.spec.signature import Signature


def load_rows(reader: DatasetReader, target: LoadTarget, transform: Transform) -> None:
    """Make an item of each row."""
    info = target.info
    if reader.options.alignment is not None:
        raise InvalidInputError("alignment= says how rows make steps, so it needs item=")
    reader.partition_keys = ()
    if isinstance(info.signature, Mapping) and transform is None:
        reader.partition_keys = tuple(name for name in reader.source.partition_keys if name not in info.signature)
    takes_one_shape = not info.flexible and not (target.signature and target.signature.ragged)
    rows = reader.count_rows(are_alike=takes_one_shape and transform is None)
    if transform is None and _can_stay_packed(reader, target):
        _insert_packed(reader.source.packed, target)
        return
    if rows and transform is None:
        signature = target.signature or Signature.of_spec(reader.row_fields())
        target.expect(rows, item_bytes=0 if signature.ragged or target.codecs else signature.nbytes)
    elif rows and rows > target.room:  # the transform may leave rows out
        target.check_room(sum(count_rows(transform_rows(data, transform, True)) for data, _ in reader.rows()))
    _insert_rows(reader, target, transform, rows)


def _can_stay_packed(reader: DatasetReader, target: LoadTarget) -> bool:
    packed = reader.source.packed
    if packed is None or reader.options.fields is not None or reader.chosen is not None:
        return False
    if target.priorities.column is not None or callable(target.priorities.given) or target.info.steps is not None:
        return False
    coded = packed.coded_names()
    if not coded.issuperset(name for name in packed.signature.names if codec_for(target.codecs, name)):
        if coded:
            raise InvalidInputError(f"compress= can add no fields to an export that holds {sorted(coded)} coded")
        return False
    check_paths("compress", target.codecs, packed.signature.names)
    return target.info.flexible or packed.fits(target.signature)


def _insert_packed(packed: Any, target: LoadTarget) -> None:
    """Insert a packed export's items as they are stored."""

    def admit(own_priorities: np.ndarray) -> np.ndarray:
        count = len(own_priorities)
        target.admit(target.count + count)
        progress.advance(count)
        return own_priorities if target.priorities.given is None else target.priorities.take(count)

    target.expect(packed.items)
    with target.progress(packed.items) as progress:
        packed.insert(target.bulk, target.note, admit)


def _insert_rows(reader: DatasetReader, target: LoadTarget, transform: Transform, rows: int | None) -> None:
    format = reader.source.format
    returns = reader.source.returns if transform is None and reader.options.fields is None else None
    known_fields = functools.cache(reader.row_fields)
    declared = None
    with target.progress(rows) as progress:
        for data, priorities in reader.rows(target.priorities.column):
            count = count_rows(data)
            if (declared is None or target.info.flexible) and any(map(is_ragged, leaves_of(data).values())):
                declared = _with_varying_axes(data, format, known_fields)
            data = transform_rows(data, transform, copy=format in ("arrays", "batches"))
            if kept := count_rows(data):
                if target.priorities.given is not None:
                    priorities = target.priorities(data)
                elif priorities is not None and kept != count:
                    raise InvalidInputError("a transform that changes the number of rows needs priorities= to match")
                target.admit(target.count + kept, min((rows or 0) * kept // count, target.capacity), data)
                target.bulk.insert(
                    data, priorities, target.note, codecs=target.codecs, declared=declared, returns=returns
                )
            progress.advance(count)


def _with_varying_axes(data: Any, format: str, known_fields: Callable[[], Any]) -> Signature:
    """The signature of a batch in which some axes vary. A file may know more of that than the batch shows."""
    if format == "export":
        return Signature.of_spec(known_fields())
    known = leaves_of(known_fields()) if format in ("parquet", "arrow", "lerobot") else {}
    return Signature.of_spec(map_named(known.get, fields_of(data)))
