"""The tf.data ops that read a table. Each dataset gives `ReplaySample`s, which are drawn when they are asked for."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

import replay_core as rc
from replay_core import interrupts
from replay_reverb._datasets import graph
from replay_reverb._datasets.reader import TableReader, TableSource, readers
from replay_reverb._items import INFO_FIELDS
from replay_reverb._tensorflow import client_of, fail_if_absent, placeholder, text_of
from replay_reverb.replay_sample import ReplaySample, SampleInfo
from replay_tf.autograph import unconverted
from replay_tf.read_ahead import without_read_ahead

_READY, _WAITING, _ENDED, _ABSENT = (np.array(status, np.int32) for status in range(4))
_numbers = itertools.count()


def rows(source: TableSource) -> Any:
    """Rows, each drawn by itself."""
    return _read(source, 1, [], _when_ready)


def batches(source: TableSource, count: int, drop_remainder: bool) -> Any:
    """Batches of `count` rows."""
    source = dataclasses.replace(source, batched=True, drop_remainder=drop_remainder)
    return _read(source, count, [count if drop_remainder else None], _when_ready)


def rows_in_groups(source: TableSource, count: Any, drop_remainder: bool) -> Any:
    """Rows, drawn `count` at a time. That may be a tensor."""
    source = dataclasses.replace(source, batched=True, drop_remainder=drop_remainder, in_runs=True)
    return _read(source, count, [None], _when_ready).unbatch()


def turns(source: TableSource, count: int, drop_remainder: bool, finish: Callable[[Any], Any]) -> Any:
    """A dataset for each short try at the table: `finish` of the `count` rows that it drew, or of none."""

    @unconverted
    def turn(going: Any, ready: Any, sample: ReplaySample) -> Any:
        return finish(tf.data.Dataset.from_tensors(sample).take(tf.cast(ready, tf.int64)).unbatch())

    source = dataclasses.replace(source, batched=True, drop_remainder=drop_remainder, takes_turns=True)
    return _read(source, count, [None], lambda polls: polls.map(turn))


def _when_ready(polls: Any) -> Any:
    """The samples of the polls that have one."""
    polls = polls.filter(unconverted(lambda going, ready, sample: ready))
    return polls.map(unconverted(lambda going, ready, sample: sample))


def _read(source: TableSource, count: Any, leading: list[int | None], select: Callable[[Any], Any]) -> Any:
    """Each iterator opens a `TableReader`, and polls it until it ends. `select` makes the elements from the polls.

    A Python op that blocked could not be cancelled, and would hang a closing session or a dropped iterator.
    """
    dtypes = [*SampleInfo.tf_dtypes(), *(tf.as_dtype(spec.dtype) for spec in source.specs)]
    row_shapes = [()] * INFO_FIELDS + [spec.shape for spec in source.specs]
    nothing = [placeholder(dtype, shape or ()) for dtype, shape in zip(dtypes, row_shapes)]
    batch_limits: dict[Any, float] = {}
    interrupts.arm()

    def open_reader(address: Any, table: Any, count: Any) -> Iterator[int]:
        number = next(_numbers)
        named = dataclasses.replace(source, address=text_of(address), table=text_of(table))
        try:
            readers[number] = TableReader(client_of(address)._native, named, int(count), batch_limits)
            yield number
        finally:
            readers.pop(number, None)

    def read(number: Any) -> list[Any]:
        return poll_once(readers[int(number)], nothing)

    @unconverted
    def poll(number: Any) -> tuple[Any, Any, ReplaySample]:
        status, *tensors = tf.numpy_function(read, [number], [tf.int32, *dtypes])
        status.set_shape(())
        for tensor, shape in zip(tensors, row_shapes):
            tensor.set_shape(tf.TensorShape(leading).concatenate(shape))
        ended = tf.logical_or(tf.equal(status, _ENDED), fail_if_absent(tf.equal(status, _ABSENT), source.table))
        info = SampleInfo(*tensors[:INFO_FIELDS])
        data = tree.unflatten_as(source.structure, tensors[INFO_FIELDS:])
        return tf.logical_not(ended), tf.equal(status, _READY), ReplaySample(info, data)

    @unconverted
    def elements(number: Any) -> Any:
        polls = tf.data.Dataset.from_tensors(number).repeat().map(poll)
        return select(polls.take_while(unconverted(lambda going, ready, sample: going)))

    names = [tf.convert_to_tensor(name, tf.string) for name in (source.address, source.table)]
    numbers = tf.data.Dataset.from_generator(
        open_reader, args=(*names, tf.cast(count, tf.int64)), output_signature=tf.TensorSpec((), tf.int64)
    )
    return without_read_ahead(graph.plain_flat_map(numbers, elements))


def poll_once(reader: TableReader, nothing: list[Any]) -> list[Any]:
    """The outputs of the Python op: a status, and then the rows or `nothing`. It may be called again after an error."""
    try:
        interrupts.interruptibly(_poll, reader)
    except BaseException as error:
        reader.waiting_since = None
        if isinstance(error, rc.NotFoundError):
            return [_ABSENT, *nothing]
        if interrupts.is_exiting():  # an agent's prefetch thread would log an error, but ends in silence
            return [_ENDED, *nothing]
        raise
    if reader.ready:
        return [_READY, *reader.ready.popleft()]
    return [_ENDED if reader.waiting_since is None else _WAITING, *nothing]


def _poll(reader: TableReader) -> None:
    """Polls the reader, and ends its wait if a signal came between two polls."""
    reader.poll()
    if reader.waiting_since is not None and interrupts.signalled_since(reader.waiting_since):
        raise KeyboardInterrupt
