"""How far outputs are from those of eager FP32."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compilespec.runtime.arrays import is_array, to_numpy


def relative_error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 distance of any output. Infinite if a shape or a non-finite value differs."""
    pairs = zip(outputs, expected, strict=True)
    comparable = [pair for pair in pairs if is_array(pair[1]) or isinstance(pair[1], int | float)]
    return max((_distance(_widened(found), _widened(wanted)) for found, wanted in comparable), default=0.0)


def _widened(value: Any) -> Any:
    array = np.asarray(to_numpy(value))
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _distance(found: Any, wanted: Any) -> float:
    if found.shape != wanted.shape:
        return math.inf
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    found, wanted = found[finite], wanted[finite]
    scale = np.abs(wanted).max(initial=0.0) or 1.0  # the squares of large values would overflow
    with np.errstate(all="ignore"):
        distance = np.linalg.norm((found - wanted) / scale) / (np.linalg.norm(wanted / scale) or 1.0)
    return float(distance) if np.isfinite(distance) else math.inf
