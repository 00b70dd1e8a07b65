"""A `tf.data.Dataset` of the steps of items."""

import replay_tf  # noqa: F401 (see `_tensorflow`)
from replay_reverb._datasets.table_dataset import TableDataset


class TimestepDataset(TableDataset):
    """Yields a `ReplaySample` for each step of an item, then draws the next item.

    `shapes` describe one step, and `max_samples` counts items. `.batch(n)` draws the items for
    its `n` steps together; steps that are left over open the next batch.
    """

    _timesteps = True
