"""How far one result is from another, by each `metric`. All in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import as_array, is_array, is_text, to_numpy


def largest_error(outputs: Sequence[Any], expected: Sequence[Any], metric: str = "relative_l2") -> float:
    return max((distance(*pair, metric) for pair in zip(outputs, expected, strict=True)), default=0.0)


def count_rows(output: Any, counted: Any = None) -> int:
    """Counts what `top1` takes its share of: the labels, or the rows of scores."""
    array = np.asarray(to_numpy(output))
    counted = np.broadcast_to(True if counted is None else counted, array.shape)
    return int(np.sum(counted if array.dtype.kind in "biu" or array.size < 2 else _rows(counted).any(1)))


def widened(value: Any) -> Any:
    array = np.asarray(to_numpy(value))
    if is_text(array):  # It is never NaN.
        return np.zeros(array.shape)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def distance(given: Any, reference: Any, metric: str, counted: Any = None) -> float:
    """Measures one result against the reference's. Another shape, NaN or infinity is infinitely far.

    `counted` broadcasts to their shape, and is false where they are padding.
    """
    given, reference = as_array(given), as_array(reference)
    if is_text(reference):  # Labels are right or wrong.
        is_alike = np.shape(given) == reference.shape
        return float(np.sum(given != reference) / max(reference.size, 1)) if is_alike else math.inf
    if not is_array(reference) and not isinstance(reference, int | float):  # None, or text
        return 0.0
    if given is None:
        return math.inf
    found, wanted = widened(given), widened(reference)
    if found.shape != wanted.shape:
        return math.inf
    if counted is not None:  # Both get what is equal in both, and is never the largest.
        found, wanted = (np.where(counted, each, -np.inf) for each in (found, wanted))
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    if not np.isfinite(found[finite]).all():
        return math.inf
    if not finite.any():
        return 0.0
    if metric == "top1" and np.asarray(to_numpy(reference)).dtype.kind in "biu":  # They are labels already.
        return float(np.sum(found != wanted) / count_rows(reference, counted))
    if metric == "top1" and wanted.size > 1:
        return float(
            np.sum(_rows(found).argmax(1) != _rows(wanted).argmax(1)) / count_rows(reference, counted)
        )
    found[~finite] = wanted[~finite] = 0
    # A lone value has neither a direction nor a rank.
    measure = _MEASURES.get(metric, _relative_l2) if wanted.size > 1 or metric == "max_abs" else _relative_l2
    with np.errstate(all="ignore"):
        measured = float(measure(found, wanted))
    return measured if math.isfinite(measured) else math.inf


def _rows(array: Any) -> Any:
    """Splits along the last axis that is longer than 1, so that a column of scores is one row."""
    return array.reshape(-1, array.squeeze().shape[-1])


def _relative_l2(found: Any, wanted: Any) -> Any:
    scale = np.abs(wanted).max() or 1.0  # the squares of large values would overflow
    return np.linalg.norm((found - wanted) / scale) / (np.linalg.norm(wanted / scale) or 1.0)


def _cosine(found: Any, wanted: Any) -> Any:
    def directions(array: Any) -> Any:
        rows = _rows(array)
        rows = rows / np.abs(rows).max(1, keepdims=True)
        return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    one, other = directions(found), directions(wanted)
    # Half the squared distance is 1 minus the cosine, and is exact near 0. A row of zeros has no direction.
    apart = np.linalg.norm(one - other, axis=1) ** 2 / 2
    return np.where(one.any(1) == other.any(1), apart, 1.0).max()


_MEASURES: dict[str, Callable[[Any, Any], Any]] = {
    "max_abs": lambda found, wanted: np.abs(found - wanted).max(),
    "cosine": _cosine,
}
