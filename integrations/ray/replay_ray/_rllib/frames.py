"""Where the channels of images lie, so that each frame of a stack is stored once.

RLlib's images have their channels last, and a table shares frames along the first axis. So a stack of `[H, W, 4]` is
stored as `[4, H, W]`, and turned back when it is sampled.
"""

from typing import Any

import numpy as np
import tree
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # of one observation, by paths such as "obs/pixels"


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, ["obs", *path]))


def shapes_of(nest: Any) -> Shapes:
    """The shapes in a nest of spaces or of a table's fields."""
    return {_name(path): tuple(leaf.shape or ()) for path, leaf in tree.flatten_with_path(nest)}


def shapes_in_space(space: Any) -> Shapes:
    return shapes_of(get_base_struct_from_space(space))


def shapes_in_batch(obs: Any) -> Shapes:
    return {name: shape[1:] for name, shape in shapes_of(obs).items()}


def channels_first(shape: Shape) -> Shape:
    return (*shape[-1:], *shape[:-1])


def with_shapes(obs: Any, shapes: Shapes) -> Any:
    """A batch of observations, with each image's channels first or last, as `shapes` has them."""
    if 3 not in map(len, shapes.values()):
        return obs

    def move(path: tuple[Any, ...], leaf: np.ndarray) -> np.ndarray:
        shape = leaf.shape[1:]
        wanted = shapes.get(_name(path), shape)
        if len(shape) != 3 or shape == wanted:
            return leaf
        if channels_first(shape) == wanted:
            return np.moveaxis(leaf, -1, 1)
        return np.moveaxis(leaf, 1, -1) if channels_first(wanted) == shape else leaf

    return tree.map_structure_with_path(move, obs)
