"""Keeps a few large channels from taking the whole range of a MatMul's activations."""

import functools
import math
from typing import Any

import numpy as np

_BLOCK, _SMALLEST_BLOCK = 32, 8
_USUAL = 2  # times the median channel's peak
# At 1, every large channel would end at the grid's edge, and one or another be clamped on most new inputs.
_DAMPING = 0.75
_MOST_IN_FLOAT = 16


@functools.cache
def rotation(width: int) -> Any:
    """Gives an orthogonal matrix that spreads each channel evenly over a block of them, if one fits.

    It is Hadamard's. The signs of its rows are mixed, or it would gather a common offset into one channel.
    """
    if (size := math.gcd(width, _BLOCK)) < _SMALLEST_BLOCK:
        return None
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * int(math.log2(size)))
    signs = (-1) ** np.array([(each & each >> 1).bit_count() for each in range(size)])
    return (signs[:, None] * matrix / math.sqrt(size)).astype(np.float32)


def rotated(weight: Any, matrix: Any) -> Any:
    """Gives the weight that undoes that rotation of its inputs."""
    if matrix is None:
        return weight
    return (matrix.T @ weight.reshape(-1, len(matrix), weight.shape[1])).reshape(weight.shape)


def damping(peaks: Any) -> Any:
    """Gives each channel's divisor, which its weights are multiplied by."""
    return (np.maximum(1, peaks / _largest_usual(peaks)) ** _DAMPING).astype(np.float32)


def largest_channels(peaks: Any) -> Any:
    """Gives the few that are worth multiplying in float."""
    largest = np.argsort(-peaks, kind="stable")[: min(_MOST_IN_FLOAT, len(peaks) // 8)]
    return np.sort(largest[peaks[largest] > _largest_usual(peaks)])


def _largest_usual(peaks: Any) -> Any:
    """A channel with a larger peak is an outlier. Where most were only ever zero, none is."""
    return _USUAL * np.median(peaks) or np.inf
