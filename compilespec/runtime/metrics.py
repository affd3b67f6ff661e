"""How far one result is from another, by each `metric`. All in NumPy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import Model
from compilespec.runtime.arrays import Results, is_array, to_numpy
from compilespec.runtime.calls import Interface

# The error that rounding can account for.
EXPLAINED = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 5e-2}
FAR_BEYOND = 10  # times that: a result is wrong, whatever its author would tolerate
TUNE = "`compilespec tune` finds the operators to keep in float32"


class Distance(NamedTuple):
    error: float
    where: str  # "the output logits"

    def beyond(self, tolerance: float, hint: str | None, lead: str = "") -> SpecError:
        message = f"{lead}the error of {self.where} against the reference is {self.error:.3g}"
        message += f", beyond the tolerance of {tolerance:g}"
        return SpecError(error("tolerance-exceeded", message, ("tolerance",), hint=hint))


def largest_error(outputs: Sequence[Any], expected: Sequence[Any], metric: str = "relative_l2") -> float:
    """Of any output. Infinite if a shape or a non-finite value differs."""
    pairs = zip(outputs, expected, strict=True)
    comparable = [pair for pair in pairs if is_array(pair[1]) or isinstance(pair[1], int | float)]
    return max((_distance(found, wanted, metric) for found, wanted in comparable), default=0.0)


def worst_result(
    model: Model,
    interface: Interface,
    found: Results,
    expected: Results,
    before: Mapping[str, Any],
    metric: str,
) -> Distance:
    """Among a call's outputs and writes. What one side did not write has the value that it had `before`."""

    def distances() -> Iterator[Distance]:
        for name, one, other in zip(interface.output_names, found.outputs, expected.outputs, strict=True):
            label = f"the output {name}" if name != "output_0" or found.outputs[1:] else "the output"
            yield Distance(largest_error([one], [other], metric), label)
        weights = {weight.input: weight.name for weight in model.weights}
        for name in found.written | expected.written:
            one, other = (side.written.get(name, before.get(name)) for side in (found, expected))
            distance = math.inf if one is None else largest_error([one], [other], metric)
            yield Distance(distance, f"what is written to {weights.get(name, name)}")

    return max(distances(), key=lambda each: each.error, default=Distance(0.0, "the output"))


def count_rows(outputs: Sequence[Any]) -> int:
    """How many `top1` takes its share of, in the output that has the fewest."""
    arrays = [to_numpy(each) for each in outputs if is_array(each)]
    counts = (each.size if each.dtype.kind in "biu" else len(_rows(each)) for each in arrays if each.size > 1)
    return min(counts, default=1)


def widened(value: Any) -> Any:
    array = np.asarray(to_numpy(value))
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _distance(given: Any, reference: Any, metric: str) -> float:
    found, wanted = widened(given), widened(reference)
    if found.shape != wanted.shape:
        return math.inf
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    if not np.isfinite(found[finite]).all():
        return math.inf
    if not finite.any():
        return 0.0
    if metric == "top1" and np.asarray(to_numpy(reference)).dtype.kind in "biu":  # They are labels already.
        return float(np.mean(found != wanted))
    if metric == "top1" and wanted.size > 1:
        return float(np.mean(_rows(found).argmax(1) != _rows(wanted).argmax(1)))
    found[~finite] = wanted[~finite] = 0
    # A lone value has neither a direction nor a rank.
    measure = _MEASURES.get(metric, _relative_l2) if wanted.size > 1 or metric == "max_abs" else _relative_l2
    with np.errstate(all="ignore"):
        distance = float(measure(found, wanted))
    return distance if math.isfinite(distance) else math.inf


def _rows(array: Any) -> Any:
    """Along the last axis that is longer than 1, so that a column of scores is one row."""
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
