"""Rounds weights to int8: symmetric, with a scale for each output channel or row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

LARGEST, LARGEST_REDUCED = 127, 63
_LARGEST_ACTIVATION = 255
LARGEST_SUM = 2**30  # of the products, and of a bias, so that both together fit int32
_SMALLEST_SCALE = 1e-12


class Rounded(NamedTuple):
    integers: Any
    scales: Any  # It has the weight's rank.


def for_floats(weight: Any, axes: tuple[int, ...], largest: int = LARGEST, least: Any = 0) -> Rounded:
    """Quantises a weight. `axes` share a scale, which is at least `least`."""
    peaks = np.maximum(weight.max(axes, keepdims=True), -weight.min(axes, keepdims=True))
    scales = np.maximum(np.maximum(peaks / largest, least), _SMALLEST_SCALE).astype(np.float32)
    return Rounded(np.rint(weight / scales).astype(np.int8, order="C"), scales)


def for_matmul(matrix: Any, largest: int) -> Rounded:
    return for_floats(matrix, (0,), largest, _least_scales([matrix.T]))


def for_convolution(weight: Any, groups: int, largest: int, bias: Any = None) -> Rounded:
    """Quantises a convolution's weight.

    `bias` is in steps of the activations. A channel of tiny weights would put it beyond int32.
    """
    is_depthwise = weight.shape[:2] == (groups, 1)  # Its kernels multiply in 16 bits.
    least = 0 if is_depthwise else _least_scales(list(_orders_of_summing(weight)))
    least = least if bias is None else np.maximum(least, np.abs(bias) / LARGEST_SUM)
    axes = tuple(range(1, weight.ndim))
    return for_floats(weight, axes, largest, np.reshape(least, (-1, *(1 for _ in axes))))


def _orders_of_summing(weight: Any) -> Iterator[Any]:
    """Channels come last. ONNX Runtime runs on from one position to the next, and oneDNN pads each."""
    by_position = np.moveaxis(weight, 1, -1)
    yield by_position.reshape(len(weight), -1)
    if weight.shape[1] % 2:
        yield np.pad(by_position, [*[(0, 0)] * (weight.ndim - 1), (0, 1)]).reshape(len(weight), -1)


def _least_scales(orders: list[Any]) -> Any:
    """Without VNNI, a processor adds each two neighbouring products in int16, which saturates.

    It cannot if the two weights add up to no more than one may be. Each order is [outputs, what is summed].
    """
    pairs = [np.abs(each[:, :-1:2] + each[:, 1::2]).max(1, initial=0) / LARGEST for each in orders]
    return np.max([*pairs, np.abs(orders[0]).sum(1) * _LARGEST_ACTIVATION / LARGEST_SUM], 0)
