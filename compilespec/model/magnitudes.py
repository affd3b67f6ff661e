"""Read a tensor's values, and scan them in blocks, so that no step needs a second copy of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_NUMPY_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_SMALL_FLOATS = {"bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"}
READABLE_DTYPES = _NUMPY_DTYPES | _SMALL_FLOATS
FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
FP16_OVERFLOW = 65520.0  # from here on, a value rounds to infinity
FP16_UNDERFLOW = 2.0**-25  # up to here, it rounds to zero
_BLOCK = 1 << 16  # elements; small enough to stay in the processor's cache


def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name == "string":  # ONNX Runtime takes and gives text as Python's objects.
        return np.dtype(object)
    if name not in _NUMPY_DTYPES:
        import ml_dtypes  # noqa: F401 (it teaches NumPy the name)

    return np.dtype(name)


def values_of(stored: Any, dtype: str) -> NDArray[Any]:
    """Bytes as a flat array. A float type that NumPy itself lacks is widened to float32."""
    import numpy as np

    values = np.frombuffer(stored, numpy_dtype(dtype))
    return values.astype(np.float32) if dtype in _SMALL_FLOATS else values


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


@dataclass
class Fp16Fit:
    """How a tensor's values fare in float16. One that is infinite already does not overflow."""

    zeros: int = 0
    nonzero: int = 0
    flushed: int = 0
    overflowing: int = 0
    extremes: tuple[float, float] = (math.inf, -math.inf)  # the lowest and highest that overflow


def fit_to_fp16(values: NDArray[Any]) -> Fp16Fit:
    import numpy as np

    fit = Fp16Fit()
    for block in blocks(values):
        magnitudes = np.abs(block)
        tiny = int(np.count_nonzero(magnitudes <= FP16_UNDERFLOW))
        zeros = int(np.count_nonzero(magnitudes == 0)) if tiny else 0
        fit.zeros += zeros
        fit.nonzero += block.size - zeros
        fit.flushed += tiny - zeros
        if magnitudes.max() < FP16_OVERFLOW:
            continue
        beyond = block[(magnitudes >= FP16_OVERFLOW) & np.isfinite(magnitudes)]
        if beyond.size:
            fit.overflowing += beyond.size
            lowest, highest = fit.extremes
            fit.extremes = min(lowest, float(beyond.min())), max(highest, float(beyond.max()))
    return fit
