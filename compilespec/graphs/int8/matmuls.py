"""The integer forms of a MatMul: between QuantizeLinear and DequantizeLinear, which runtimes fuse."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.int8 import outliers, weights
from compilespec.graphs.int8.rewriter import MIDDLE, Rewriter
from compilespec.graphs.int8.sites import Site
from compilespec.graphs.onnx.editing import constant_of, only_reader


def rewrite_matmuls(rewriter: Rewriter, sites: Sequence[Site], is_static: bool) -> None:
    """Rewrites MatMuls for integer activations. Those with one operand share its quantisation."""
    by_operand: dict[ir.Value, list[Site]] = defaultdict(list)
    peaks: dict[ir.Value | None, Any] = {}  # by weight, so that one which several layers share has one form
    for site in sites:
        by_operand[site.operand].append(site)
        if is_static:
            own = np.abs(rewriter.ranges[site.operand]).max(0) * np.ones(len(site.matrix), np.float32)
            peaks[site.node.inputs[1]] = np.maximum(own, peaks.get(site.node.inputs[1], 0))
    for alike in by_operand.values():
        if is_static:
            _static_matmuls(rewriter, alike, np.max([peaks[each.node.inputs[1]] for each in alike], 0))
        else:
            _dynamic_matmuls(rewriter, alike)


def _dynamic_matmuls(rewriter: Rewriter, sites: Sequence[Site]) -> None:
    """Scales each row to one fixed grid, so that no other row affects its result."""
    op, operand = rewriter.edit.before(sites[0].node).op, sites[0].operand
    if (rotation := outliers.rotation(len(sites[0].matrix))) is not None:
        blocks = op("MatMul", op("Reshape", operand, [-1, len(rotation)]), rotation)
        operand = _in_rows_of(rewriter, operand, blocks, len(sites[0].matrix))
    peaks = rewriter.peaks(operand, 1)
    grid = 1 / weights.LARGEST, MIDDLE
    rounded = op("DequantizeLinear", op("QuantizeLinear", op("Div", operand, peaks), *grid), *grid)
    for site in sites:
        rewriter.edit.before(site.node)
        weight = _matrix(rewriter, site, None, lambda each: outliers.rotated(each, rotation))
        core = op("MatMul", rounded, rewriter.dequantized(*weight, axis=1))
        rewriter.replace(site, core, _plus_bias(rewriter, site, op("Mul", core, peaks)))


def _static_matmuls(rewriter: Rewriter, sites: Sequence[Site], peaks: Any) -> None:
    """Large channels are damped, or else multiplied apart, whichever passes over fewer values.

    Each is a Gemm, whose integer kernel adds the bias too.
    """
    op, operand, width = rewriter.edit.before(sites[0].node).op, sites[0].operand, len(sites[0].matrix)
    extremes, factors, apart = rewriter.ranges[operand], np.ones(width, np.float32), np.array([], np.int64)
    rows = op("Reshape", operand, [-1, width])
    if sum(each.matrix.shape[1] for each in sites) >= width:
        factors = outliers.damping(peaks)
        rounded = rewriter.on_grid(
            op("Mul", rows, 1 / factors) if factors.max() > 1 else rows, extremes / factors
        )
    else:
        apart = outliers.largest_channels(peaks)
        factors[apart] = 0  # so it does no harm that the grid clamps them
        rounded = rewriter.on_grid(rows, extremes * factors)
    large = op("Gather", rows, apart, axis=1) if len(apart) else None
    for site in sites:
        rewriter.edit.before(site.node)
        bias, step = _take_bias(site), np.float32(rewriter.steps[rounded])
        integers, scales = _matrix(rewriter, site, factors.tobytes(), lambda each: each * factors[:, None])
        inputs = [rewriter.dequantized(integers, scales, axis=1)]
        if bias is not None and (np.abs(bias / (step * scales)) < weights.LARGEST_SUM).all():
            inputs.append(rewriter.integer_bias(bias, step * scales))
            bias = None
        result = core = op("Gemm", rounded, *inputs)
        if large is not None:
            result = op("Gemm", large, site.matrix[apart], result)
        result = _in_rows_of(rewriter, operand, result, scales.size)
        rewriter.replace(
            site, core, _plus_bias(rewriter, site, result if bias is None else op("Add", result, bias))
        )


def _matrix(
    rewriter: Rewriter, site: Site, form: object, change: Callable[[Any], Any]
) -> tuple[ir.Value, Any]:
    """Gives the integers and the scales of a changed weight. `form` names the change."""
    key = site.node.inputs[1], site.summed_axes, site.node.attributes.get_float("alpha", 1), form
    if key not in rewriter.stored:
        integers, scales = weights.for_matmul(change(site.matrix), rewriter.largest)
        rewriter.stored[key] = rewriter.named(site, integers), scales
    return rewriter.stored[key]  # type: ignore[no-any-return]


def _in_rows_of(rewriter: Rewriter, operand: ir.Value, rows: ir.Value, width: int) -> ir.Value:
    """Gives `rows` the leading axes of `operand`. Sizes are read once for each shape that is known."""
    op, shape = rewriter.edit.op, operand.shape if operand.producer() else None
    leading = None if shape is None or shape.has_unknown_dim() else tuple(shape[:-1])
    if leading is not None and sum(not isinstance(each, int) for each in leading) <= 1 and 0 not in leading:
        return op("Reshape", rows, [*(each if isinstance(each, int) else -1 for each in leading), width])
    if (key := (leading or operand, width)) not in rewriter.sizes:
        rewriter.sizes[key] = op("Concat", op("Slice", op("Shape", operand), [0], [-1]), [width], axis=0)
    return op("Reshape", rows, rewriter.sizes[key], allowzero=1)


def _plus_bias(rewriter: Rewriter, site: Site, value: ir.Value) -> ir.Value:
    if (bias := site.bias) is None:
        return value
    factor = site.node.attributes.get_float("beta", 1)
    return rewriter.edit.op(
        "Add", value, bias if factor == 1 else rewriter.edit.op("Mul", bias, float(factor))
    )


def _take_bias(site: Site) -> Any:
    """Takes a constant for each output out of the graph: a Gemm's own, or one that is added to a MatMul."""
    node, [result], shape = site.node, site.node.outputs, site.matrix.shape[1:]
    if site.bias is not None:
        if (bias := constant_of(site.bias)) is None or bias.shape != shape:
            return None
        node.resize_inputs(2)
        return bias * np.float32(node.attributes.get_float("beta", 1))
    if (add := only_reader(result)) is None or add.op_type != "Add" or add.graph is not node.graph:
        return None
    bias = constant_of(add.inputs[add.inputs[0] is result])
    if bias is None or bias.shape != shape:
        return None
    add.op_type = "Identity"
    add.replace_input_with(0, result)
    add.resize_inputs(1)
    return bias.copy()
