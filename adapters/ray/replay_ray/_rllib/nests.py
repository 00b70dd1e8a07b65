"""Nests of arrays, as RLlib makes them of dict and tuple spaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tree


def take(nest: Any, rows: Any) -> Any:
    return nest[rows] if isinstance(nest, np.ndarray) else tree.map_structure(lambda leaf: leaf[rows], nest)


def join(nests: Sequence[Any]) -> Any:
    if len(nests) == 1:
        return nests[0]
    if isinstance(nests[0], np.ndarray):
        return np.concatenate(nests)
    return tree.map_structure(lambda *leaves: np.concatenate(leaves), *nests)
