"""What the int8 forms of all operators share: the grids of activations, and the stored weights."""

from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.int8 import Ranges, weights
from compilespec.graphs.int8.sites import Site, sources
from compilespec.graphs.onnx.editing import Editor, replace_value
from compilespec.spec.sections import Quantization

MIDDLE = np.uint8(128)  # the zero point of values of both signs
_TINY = 1e-30  # the peak of a row of zeros


class Rewriter:
    def __init__(self, model: ir.Model, quantization: Quantization, ranges: Ranges) -> None:
        self.graph, self.edit = model.graph, Editor(model, "int8")
        self.largest = weights.LARGEST_REDUCED if quantization.reduce_range else weights.LARGEST
        named = ir.convenience.create_value_mapping(model.graph) if ranges else {}
        self.ranges = {named[name]: np.array(each, np.float32) for name, each in ranges.items()}
        self.steps: dict[ir.Value, float] = {}  # of each value that is on a static grid
        self.rounded: dict[ir.Value, ir.Value] = {}  # what stands in for an activation that is rounded whole
        self.stored: dict[tuple[Any, ...], Any] = {}  # so that a weight that is read twice is stored once
        self.sizes: dict[object, ir.Value] = {}  # the same, for the shapes of results

    def peaks(self, value: ir.Value, axes: int) -> ir.Value:
        """Gives the largest magnitude over the last axes, or NaN, which a maximum alone would lose."""
        op, over = self.edit.op, self.edit.over_last_axis
        peaks = op("Max", over("ReduceMax", value, axes), op("Neg", over("ReduceMin", value, axes)), _TINY)
        return op("Add", peaks, op("Mul", over("ReduceSum", value, axes), 0.0))

    def integer_bias(self, bias: Any, steps: Any) -> ir.Value:
        return self.dequantized(
            self.edit.constant(np.rint(bias / steps.ravel()).astype(np.int32)), steps, axis=0
        )

    def on_grid(self, value: ir.Value, extremes: Any) -> ir.Value:
        low, high = float(extremes.min()), float(extremes.max())
        step = max((high - low) / 255, 1e-20)
        op, grid = self.edit.op, (step, np.uint8(round(-low / step)))
        self.steps[rounded := op("DequantizeLinear", op("QuantizeLinear", value, *grid), *grid)] = step
        return rounded

    def dequantized(self, integers: ir.Value, scales: Any, axis: int) -> ir.Value:
        assert integers.dtype is not None
        zeros = np.zeros(scales.size, integers.dtype.numpy())
        return self.edit.op("DequantizeLinear", integers, scales.ravel(), zeros, axis=axis)

    def named(self, site: Site, integers: Any) -> ir.Value:
        return self.edit.constant(integers, f"{next(sources(site.node.inputs[site.index])).name}_int8")

    def replace(self, site: Site, core: ir.Value, result: ir.Value) -> None:
        """Replaces an operator. The node that gives `core` now does its work, and takes its name."""
        old, node, heir = site.node.outputs[0], site.node, core.producer()
        assert heir is not None
        heir.name, node.name = node.name, None
        heir.metadata_props.update(node.metadata_props)
        replace_value(old, result)
        if old in self.ranges:
            self.ranges[result] = self.ranges[old]
        self.graph.remove(node, safe=True)
