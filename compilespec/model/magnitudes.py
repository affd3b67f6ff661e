"""Scan a tensor's values in blocks, so that no step needs a second copy of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BLOCK = 1 << 16  # elements; small enough to stay in the processor's cache


def blocks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The values in flat pieces, in any order. An axis made by `expand` is visited once."""
    import numpy as np

    if values.size:
        distinct = values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
        yield from np.nditer(distinct, flags=["external_loop", "buffered"], buffersize=_BLOCK)


def largest_magnitude(values: NDArray[Any]) -> float | None:
    """NaN if any value is; None for an empty tensor."""
    import numpy as np

    is_exact = values.dtype.kind in "biu"  # the magnitude of -128 does not fit in an int8
    peaks = [np.abs(block.astype(np.float64) if is_exact else block).max() for block in blocks(values)]
    return float(np.max(peaks)) if peaks else None
