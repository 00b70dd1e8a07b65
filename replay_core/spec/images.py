"""Telling images, and stacks of them, by their shapes. A wrong guess of a stack costs only memory."""

from collections.abc import Sequence

import numpy as np

from replay_core.spec.signature import element_count

MOST_CHANNELS = 24  # an axis up to this long is taken for channels or frames, and a longer one for a height or a width
SMALLEST_IMAGE = 1600  # bytes; below this, a coded frame's second reference can cost a stack more than 2%
_COLOURS = 3
_IMAGE_VALUES = 1600


def is_image(shape: tuple[int | None, ...], dtype: np.dtype) -> bool:
    """Whether a field of this shape and dtype is taken to hold pixels."""
    if dtype in (np.uint8, np.uint16):
        return len(shape) >= 2
    return len(shape) >= 3 and element_count(shape) >= _IMAGE_VALUES


def has_planes_first(shape: Sequence[int]) -> bool:
    """Whether the first axis holds an image's channels or a stack's frames, before a height and a width."""
    sides = sum(length > MOST_CHANNELS for length in shape[1:])
    return sides >= 2 and 0 < shape[0] <= MOST_CHANNELS


def stack_depth(shape: Sequence[int], frames: int | None = None) -> int:
    """The frames that an observation of this shape is taken to stack on its first axis; 1 if it is no stack of images.

    `[K, H, W, C]` and `[K, C, H, W]` hold K frames. `[C, H, W]` holds C / 3 colour frames if 3 divides C, and else C
    grey ones. K and C may be up to 24, and H and W must be larger. The result suits `frame_stack=` with `stacked=True`.

    Args:
        shape: That of one observation, or of one of its fields.
        frames: How many frames `[C, H, W]` holds, if that is known. It counts where it divides C.
    """
    if not has_planes_first(shape):
        return 1
    planes = shape[0]
    if len(shape) > 3:
        return planes
    if frames is not None and planes % frames == 0:
        return frames
    return planes // _COLOURS if planes % _COLOURS == 0 else planes
