"""Replacing bytes by what they differ from a guess by, which leaves a compressor small numbers. All sums wrap.

*By stride*, the guess is the byte so far before. *As a photo*, RGB pixels become three planes: green, red less green,
and blue less the mean of the two. Each is guessed from the pixels to the left, above, and above on either side.
"""

import numpy as np

from replay_core.jit import Bytes, ReadOnlyBytes, inlined, kernel


def differences(data: np.ndarray, stride: int) -> np.ndarray:
    out = data.copy()
    out[stride:] -= data[:-stride]
    return out


@kernel
def add_up(given: ReadOnlyBytes, stride: int, out: Bytes) -> None:
    """The inverse of `differences`, for arrays of one length."""
    for index in range(min(stride, len(out))):
        out[index] = given[index]
    for start in range(stride, len(out), stride):
        line = out.part(start, min(stride, len(out) - start))
        before = out.after(start - stride)
        own = given.after(start)
        for index in range(len(line)):
            line[index] = (before[index] + own[index]) & 255


@inlined
def _colors(pixels: ReadOnlyBytes, pixel: int) -> tuple[int, int, int]:
    red = int(pixels[3 * pixel])
    green = int(pixels[3 * pixel + 1])
    return green, red - green, int(pixels[3 * pixel + 2]) - ((red + green) >> 1)


@inlined
def _guess(pixels: ReadOnlyBytes, width: int, row: int, column: int) -> tuple[int, int, int]:
    """Guess a pixel's colors from earlier pixels. At an edge the guess is one neighbour."""
    pixel = row * width + column
    if pixel == 0:
        return 0, 0, 0
    if column == 0:
        return _colors(pixels, pixel - width)
    if row == 0 or column == width - 1:
        return _colors(pixels, pixel - 1)
    left = _colors(pixels, pixel - 1)
    above = _colors(pixels, pixel - width)
    ahead = _colors(pixels, pixel - width + 1)
    behind = int(pixels[3 * (pixel - width - 1) + 1])
    return (
        (5 * left[0] + 4 * above[0] + ahead[0] - 2 * behind + 4) >> 3,
        (3 * left[1] + 3 * above[1] + 2 * ahead[1] + 4) >> 3,
        (3 * left[2] + 3 * above[2] + 2 * ahead[2] + 4) >> 3,
    )


@kernel
def split_photo(pixels: ReadOnlyBytes, width: int, planes: Bytes) -> None:
    """Turn whole rows of pixels into three planes of differences, which take as many bytes."""
    count = len(pixels) // 3
    for row in range(count // width):
        for column in range(width):
            pixel = row * width + column
            own = _colors(pixels, pixel)
            guess = _guess(pixels, width, row, column)
            planes[pixel] = (own[0] - guess[0]) & 255
            planes[count + pixel] = (own[1] - guess[1]) & 255
            planes[2 * count + pixel] = (own[2] - guess[2]) & 255


@kernel
def join_photo(planes: ReadOnlyBytes, width: int, pixels: Bytes) -> None:
    """The inverse of `split_photo`."""
    count = len(pixels) // 3
    for row in range(count // width):
        for column in range(width):
            pixel = row * width + column
            guess = _guess(pixels, width, row, column)
            green = (planes[pixel] + guess[0]) & 255
            red = (planes[count + pixel] + guess[1] + green) & 255
            pixels[3 * pixel] = red
            pixels[3 * pixel + 1] = green
            pixels[3 * pixel + 2] = (planes[2 * count + pixel] + guess[2] + ((red + green) >> 1)) & 255
