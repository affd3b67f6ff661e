"""The integer forms of a convolution."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from compilespec.graphs.int8 import weights
from compilespec.graphs.int8.rewriter import MIDDLE, Rewriter
from compilespec.graphs.int8.sites import Site, integer_results
from compilespec.graphs.onnx.editing import constant_of, made_by
from compilespec.graphs.onnx.graph import FLOAT


def keep_as_integers(rewriter: Rewriter, sites: Collection[Site]) -> None:
    integer = {site.node for site in sites}
    for value, bounded in integer_results(rewriter.graph, sites).items():
        if (extremes := rewriter.ranges[bounded]).any():
            rounded = rewriter.edit.follow(value, lambda each: rewriter.on_grid(each, extremes))
            rewriter.rounded[rounded], rewriter.ranges[rounded] = rounded, extremes
            for node, index in list(rounded.uses()):
                if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node not in integer:
                    # Or stock ONNX Runtime would quantise it, for standing between two roundings.
                    node.replace_input_with(index, rewriter.edit.before(node).op("Max", rounded))


def static_convolution(rewriter: Rewriter, site: Site) -> None:
    op, get, bias = rewriter.edit.before(site.node).op, site.node.attributes, constant_of(site.bias)
    if site.operand not in rewriter.rounded:
        rewriter.rounded[site.operand] = rewriter.on_grid(site.operand, rewriter.ranges[site.operand])
    step = np.float32(rewriter.steps[operand := rewriter.rounded[site.operand]])
    in_steps = None if bias is None else bias / step
    integers, scales = weights.for_convolution(
        site.weight, get.get_int("group", 1), rewriter.largest, in_steps
    )
    inputs = [operand, rewriter.dequantized(rewriter.named(site, integers), scales, axis=0)]
    inputs += [] if bias is None else [rewriter.integer_bias(bias, step * scales)]
    rewriter.replace(site, core := op("Conv", *inputs, **get), core)


def dynamic_convolution(rewriter: Rewriter, site: Site) -> None:
    """Rewrites a convolution for dynamic activations, with a scale for each item of the batch."""
    op, get, rank = rewriter.edit.before(site.node).op, site.node.attributes, site.weight.ndim
    steps, zero = (255, np.uint8(0)) if _is_rectified(site.operand) else (weights.LARGEST, MIDDLE)
    peaks = rewriter.peaks(site.operand, rank - 1)
    operand = op("QuantizeLinear", op("Div", site.operand, peaks), 1 / steps, zero)
    integers, scales = weights.for_convolution(site.weight, get.get_int("group", 1), rewriter.largest)
    core = op("ConvInteger", operand, rewriter.named(site, integers), zero, **get)
    by_channel = (-1, *[1] * (rank - 2))
    result = op("Mul", op("Cast", core, to=FLOAT), op("Mul", peaks, scales.reshape(by_channel) / steps))
    bias = constant_of(site.bias)
    rewriter.replace(site, core, result if bias is None else op("Add", result, bias.reshape(by_channel)))


def _is_rectified(value: ir.Value | None) -> bool:
    pool = made_by(value, "MaxPool")
    return _is_rectified(pool.inputs[0]) if pool else made_by(value, "Relu") is not None
