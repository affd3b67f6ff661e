"""How large a value is, leaving out what is meant to be huge: infinities, and masks such as -3.4e38."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compilespec.model.masks import stored_as_mask

_MASK_SCALING = 64  # a mask is still known for one after a division by this much, as by sqrt(head size)


@dataclass(frozen=True)
class Magnitude:
    peak: float = 0.0
    mask_floor: float = math.inf  # elements at least this large belong to a mask
    has_masked_row: bool = False


def measure(
    arrays: Sequence[Any], inputs: Sequence[Magnitude], limit: float, brings_mask: Callable[[], bool] | None
) -> Magnitude:
    """Measures an operator's float32 results or, with no `brings_mask`, an input or a weight."""
    peak = max((_peak(each, math.inf) for each in arrays), default=0.0)
    if peak <= limit:
        return Magnitude(peak)
    floor = min((each.mask_floor for each in inputs), default=math.inf)
    own_floor = max(min(limit, peak / 2), peak / _MASK_SCALING)
    is_stored = brings_mask is None
    if (not brings_mask or brings_mask()) and all(_is_mask(each, own_floor, is_stored) for each in arrays):
        floor = min(floor, own_floor)
    if peak < floor:
        return Magnitude(peak)
    rows = (each for each in arrays if each.ndim > 1 and each.shape[-1] > 1)
    has_masked_row = any((abs(each) >= floor).all(axis=-1).any() for each in rows)
    return Magnitude(max(_peak(each, floor) for each in arrays), floor, has_masked_row)


def _peak(array: Any, below: float) -> float:
    largest = max(abs(float(array.min(initial=0))), abs(float(array.max(initial=0))))
    if largest < below:  # false for NaN
        return largest
    sizes = abs(array)
    return float(np.max(sizes, initial=0, where=sizes < below))


def _is_mask(array: Any, floor: float, is_stored: bool) -> bool:
    """A mask is one huge value, repeated, that comes from the model's code, a weight or an input."""
    huge = array[(abs(array) >= floor) & np.isfinite(array)]
    if not huge.size or huge.min() != huge.max():
        return False
    nonzero = int(np.count_nonzero(array))
    return not is_stored or bool(
        stored_as_mask(float(huge[0]), huge.size, nonzero=nonzero, zeros=array.size - nonzero)
    )
