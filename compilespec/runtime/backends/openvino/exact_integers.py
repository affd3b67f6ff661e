"""OpenVINO does much of its integer arithmetic in float32. This finds the calls that would show it.

The largest magnitude of each integer input is carried through the operators that depend on it.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

_IN_FLOAT32, _IN_INT32 = 2**24, 2**31 - 1
_INTEGER_KERNELS = frozenset(
    """
    Abs Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Clamp CumSum Equal Greater GreaterEqual Less LessEqual
    Maximum Minimum Multiply Negative NonZero NotEqual Pad Roll ScatterElementsUpdate ScatterNDUpdate
    ScatterProduct ScatterSum ScatterUpdate Select Sign Subtract TopK
    """.split()  # noqa: SIM905
)
_MOVING = frozenset(
    """
    Broadcast Concat Convert ConvertLike Gather GatherElements GatherND Reshape Result Slice Split Squeeze
    StridedSlice Tile Transpose Unsqueeze VariadicSplit Identity
    """.split()  # noqa: SIM905
)
_FIRST_ONLY = _MOVING - {"Concat"} | {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "CumSum", "TopK"}
_COMBINING = {"sum": "ScatterSum", "mean": "ScatterSum", "prod": "ScatterProduct"}
# An operator's kind, its name, how many values it may add up (0 if dynamic), and its operands: an
# earlier step's position, or a constant's magnitude as a float.
Step = tuple[str, str, int, list[int | float]]


def input_index(port: Any) -> int:
    """Finds an input's position by its name, as OpenVINO drops an input that nothing reads."""
    for name in port.names:
        if name.startswith("input:"):
            return int(name.partition(":")[2])
    raise ValueError("it renamed an input, so calls could not pass that input")


def integer_steps(model: Any) -> list[Step]:
    steps: list[Step] = []
    positions: dict[str, int] = {}
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        sources = op.input_values()[: 1 if kind in _FIRST_ONLY else None]
        counted = 0
        if kind.startswith("Scatter") and (combines := _COMBINING.get(op.get_attributes().get("reduction"))):
            kind, sources, counted = combines, [sources[0], sources[2]], 2  # the target and the updates
        sources = [each.get_node() for each in sources if _is_wide_integer(each)]
        if kind == "Parameter" and _is_wide_integer(op.output(0)):
            steps.append((kind, str(input_index(op.output(0))), 0, []))
        elif kind != "ShapeOf" and any(each.get_name() in positions for each in sources):
            shape = op.get_input_partial_shape(counted)
            operands = [positions.get(each.get_name(), _magnitude(each)) for each in sources]
            steps.append(
                (
                    kind,
                    op.get_friendly_name(),
                    math.prod(shape.to_shape()) if shape.is_static else 0,
                    operands,
                )
            )
        else:
            continue
        positions[op.get_name()] = len(steps) - 1
    return steps


class ExactIntegers:
    """Raises for a call that would show it. One that is no larger than an earlier one is not traced again."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.inputs = [int(name) for kind, name, *_ in steps if kind == "Parameter"]
        self._accepted = [-1] * (len(self.inputs) + 1)

    def __call__(self, values: Sequence[Any]) -> None:
        import numpy as np

        magnitudes, largest = [], 1
        for array in (np.asarray(values[index]) for index in self.inputs):
            low, high = int(array.min(initial=0)), int(array.max(initial=0))
            if low < -_IN_INT32 - 1 or high > _IN_INT32:
                raise ValueError("an input holds a number beyond int32, which OpenVINO computes in")
            magnitudes.append(max(high, -low))
            largest = max(largest, array.size)
        if any(map(operator.gt, [*magnitudes, largest], self._accepted)):
            _require_exact(self._steps, iter(magnitudes), largest)
            self._accepted = [*magnitudes, largest]


def _require_exact(steps: Sequence[Step], magnitudes: Iterator[int], largest: int) -> None:
    bounds: list[float] = []
    for kind, name, count, operands in steps:
        if kind == "Parameter":
            bounds.append(next(magnitudes))
            continue
        sizes = [bounds[each] if isinstance(each, int) else each for each in operands]
        bounds.append(_bound(kind, sizes, count or largest))
        limit = _IN_INT32 if kind in _INTEGER_KERNELS or kind in _MOVING else _IN_FLOAT32
        if max(bounds[-1], *sizes) > limit:
            raise ValueError(
                f"on these inputs {name.removeprefix('node_')} may meet integers beyond {limit:,}, "
                "which OpenVINO gets wrong; add that operator to fusion.blocklist"
            )


def _bound(kind: str, sizes: Sequence[float], count: int) -> float:
    if kind in ("Add", "Subtract"):
        return sum(sizes)
    if kind == "Multiply":
        return math.prod(sizes)
    if kind == "ScatterSum":
        return sizes[0] + sizes[-1] * count
    if kind == "ScatterProduct":
        return sizes[0] * _bound("ReduceProd", sizes[-1:], count)
    if kind in ("Power", "ReduceProd", "BitwiseLeftShift"):
        base, exponent = (
            (2, sizes[-1])
            if kind == "BitwiseLeftShift"
            else (sizes[0], count if kind == "ReduceProd" else sizes[-1])
        )
        return math.exp(min(exponent * math.log(max(base, 1)), 99)) * (
            sizes[0] if kind == "BitwiseLeftShift" else 1
        )
    if kind in ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "Sign", "NonZero"):
        return 1
    if kind in ("ReduceSum", "CumSum", "MatMul", "Einsum", "Convolution", "GroupConvolution"):
        return math.prod(sizes) * count
    return max(sizes)


def _is_wide_integer(output: Any) -> bool:
    return bool(output.get_element_type().is_integral() and output.get_element_type().bitwidth >= 32)


def _magnitude(node: Any) -> float:
    """Gives a constant's largest magnitude. Sizes, and values that mean "no limit", count as small."""
    if node.get_type_name() != "Constant" or not node.data.size:
        return 1.0
    largest = max(float(node.data.max()), -float(node.data.min()))
    return largest if largest < 2**31 - 1 else 1.0
