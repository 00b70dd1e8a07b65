"""A `tf.data.Dataset` of whole items."""

import replay_tf  # noqa: F401 (see `_tensorflow`)
from replay_reverb._datasets.table_dataset import TableDataset


class TrajectoryDataset(TableDataset):
    """Yields a `ReplaySample` for each item, with scalar `info`, and reads nothing ahead.

    `.batch(n)`, directly or after `.map`, draws its `n` items in one request.
    """

    _timesteps = False
