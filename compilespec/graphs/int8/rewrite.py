"""Rewrites an ONNX graph for int8, in the forms that runtimes fuse into integer kernels."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from compilespec.graphs.int8 import (
    CONVOLUTION,
    EMBEDDING,
    MATMUL,
    RECURRENT,
    Left,
    Ranges,
    Tally,
    outliers,
    weights,
)
from compilespec.graphs.int8.sites import Site, find_sites, in_int8, integer_results, sources
from compilespec.graphs.onnx.editing import Editor, constant_of, hand_over, made_by, with_opset
from compilespec.graphs.onnx.graph import ADDRESS, FLOAT, float_weights, remove_unused
from compilespec.spec.sections import Quantization

_OPSET = 14  # the first with a scale for each channel, in which Reshape takes an empty axis too
_TINY = 1e-30  # the peak of a row of zeros
_MIDDLE, _ZERO = np.uint8(128), np.uint8(0)


def quantize(
    model: ir.Model, quantization: Quantization, kept: Collection[str], ranges: Callable[[ir.Model], Ranges]
) -> tuple[ir.Model, Tally]:
    """Uses the model up. `kept` has operators' addresses. `ranges` is called only if it is needed."""
    mode, tally = quantization.activations, Tally()
    if mode != "float":
        _spell_out_transposes(model := with_opset(model, _OPSET))
    LiftConstantsToInitializersPass()(model)
    stored = {value: tensor.size for value, tensor in float_weights(model.graph).items()}
    sites, reasons = [], dict[ir.Value, str]()
    for site in find_sites(model):
        if why := site.objection or (site.address in kept and "it is kept in float"):
            reasons |= dict.fromkeys(sources(site.node.inputs[site.index]), why)
        else:
            sites.append(site)
        if not site.objection:
            sizes = tally.kept if why else tally.changed
            sizes[site.address] = sizes.get(site.address, 0) + site.weight.size
    tally.summing = sum(site.kind != EMBEDDING for site in sites)
    taken = {each for site in sites for each in sources(site.node.inputs[site.index])}
    is_calibrated = mode == "static" and any(site.kind in (MATMUL, CONVOLUTION) for site in sites)
    rewriter = _Rewriter(model, quantization, ranges(model) if is_calibrated else {})
    rewriter.rewrite(sites)
    remove_unused(model.graph)
    model.graph.sort()  # What is shared may have been made for a later reader.
    tally.int8, tally.calibrated, tally.only_zero = list(in_int8(model.graph)), *rewriter.calibrated()
    tally.left = [_left(each, size, reasons) for each, size in stored.items() if each.is_initializer()]
    tally.size = sum(size for each, size in stored.items() if each in taken and not each.is_initializer())
    return model, tally


def _spell_out_transposes(model: ir.Model) -> None:
    """Has every product's channels in its operand's last axis."""
    for node in [
        each for each in model.graph if each.op_type == "Gemm" and each.attributes.get_int("transA")
    ]:
        node.replace_input_with(0, Editor(model, "int8").before(node).op("Transpose", node.inputs[0]))
        del node.attributes["transA"]


def _left(weight: ir.Value, size: int, reasons: Mapping[ir.Value, str]) -> Left:
    reader = next(iter(weight.consumers()), None)
    if reader is None or reader.graph is not weight.graph:
        why = "a branch or a loop reads it" if reader else "it is an output"
    else:
        why = f"{reader.op_type} has no int8 form for it"
    address = reader.metadata_props.get(ADDRESS, "") if reader else ""
    is_matrix = weight.const_value is not None and len(weight.const_value.shape) > 1
    return Left(size, address, str(weight.name), reasons.get(weight, why) if is_matrix else "")


class _Rewriter:
    def __init__(self, model: ir.Model, quantization: Quantization, ranges: Ranges) -> None:
        self._graph, self._edit, self._mode = model.graph, Editor(model, "int8"), quantization.activations
        self._largest = weights.LARGEST_REDUCED if quantization.reduce_range else weights.LARGEST
        named = ir.convenience.create_value_mapping(model.graph) if ranges else {}
        self._ranges = {named[name]: np.array(each, np.float32) for name, each in ranges.items()}
        self._steps: dict[ir.Value, float] = {}  # of each value that is on a static grid
        self._rounded: dict[ir.Value, ir.Value] = {}  # what stands in for an activation that is rounded whole
        self._weights: dict[tuple[Any, ...], Any] = {}  # so that one that is read twice is stored once
        self._sizes: dict[object, ir.Value] = {}
        self._only_zero: set[ir.Value] = set()

    def calibrated(self) -> tuple[int, int]:
        """Counts the values that got a range, and those that calibration gave none."""
        return len(self._steps), len(self._only_zero)

    def rewrite(self, sites: Sequence[Site]) -> None:
        summing = [each for each in sites if each.kind in (MATMUL, CONVOLUTION) and self._mode != "float"]
        integer = set(filter(self._has_integer_form, summing))
        if self._mode == "static":
            self._keep_as_integers(integer)
        products: dict[ir.Value, list[Site]] = defaultdict(list)
        for site in sites:
            if site.kind == EMBEDDING:
                self._lookup(site)
            elif site not in integer:
                self._store(site)
            elif site.kind == MATMUL:
                products[site.operand].append(site)
            elif self._mode == "static":
                self._static_convolution(site)
            else:
                self._dynamic_convolution(site)
        for alike in products.values():
            (self._static_products if self._mode == "static" else self._dynamic_products)(alike)

    def _has_integer_form(self, site: Site) -> bool:
        """A range of nothing but zero would drop the operand for good, so that stays in float."""
        if self._mode == "static" and not self._ranges[site.operand].any():
            self._only_zero.add(site.operand)
            return False
        return site.kind == MATMUL or site.bias is None or constant_of(site.bias) is not None

    def _keep_as_integers(self, sites: Collection[Site]) -> None:
        integer = {site.node for site in sites}
        for value, bounded in integer_results(self._graph, sites).items():
            if (extremes := self._ranges[bounded]).any():
                rounded = self._edit.follow(value, lambda each: self._on_grid(each, extremes))
                self._rounded[rounded], self._ranges[rounded] = rounded, extremes
                for node, index in list(rounded.uses()):
                    if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node not in integer:
                        # Or stock ONNX Runtime would quantise it, for standing between two roundings.
                        node.replace_input_with(index, self._edit.before(node).op("Max", rounded))

    def _store(self, site: Site) -> None:
        """Only the file has integers. ONNX Runtime makes them floats once, and OpenVINO as it reads them."""
        if (key := (site.node.inputs[site.index], site.summed_axes)) not in self._weights:
            integers, scales = weights.for_floats(site.weight, site.summed_axes, self._largest)
            op = self._edit.before(site.node).op
            stored = self._named(site, integers)
            if (
                site.kind == RECURRENT
            ):  # OpenVINO needs floats there, and makes them of wider integers at once.
                stored = op("Cast", stored, to=ir.DataType.INT32)
            self._weights[key] = op("Mul", op("Cast", stored, to=FLOAT), scales)
        site.node.replace_input_with(site.index, self._weights[key])

    def _lookup(self, site: Site) -> None:
        """Only the rows that are read are made float."""
        if (key := (site.node.inputs[0], EMBEDDING)) not in self._weights:
            integers, scales = weights.for_floats(site.weight, site.summed_axes)
            self._weights[key] = self._named(site, integers), self._edit.constant(scales)
        op, (table, scales) = self._edit.before(site.node).op, self._weights[key]
        rows = op("Gather", table, site.operand)
        self._replace(site, rows, op("Mul", op("Cast", rows, to=FLOAT), op("Gather", scales, site.operand)))

    def _dynamic_products(self, sites: Sequence[Site]) -> None:
        """Each row is brought to one fixed grid, so no other row has a say in its result."""
        op, operand = self._edit.before(sites[0].node).op, sites[0].operand
        if (rotation := outliers.rotation(len(sites[0].matrix))) is not None:
            blocks = op("MatMul", op("Reshape", operand, [-1, len(rotation)]), rotation)
            operand = self._in_rows_of(operand, blocks, len(sites[0].matrix))
        peaks = self._peaks(operand, 1)
        grid = 1 / weights.LARGEST, _MIDDLE
        rounded = op("DequantizeLinear", op("QuantizeLinear", op("Div", operand, peaks), *grid), *grid)
        for site in sites:
            self._edit.before(site.node)
            weight = self._matrix(site, None, lambda each: outliers.rotated(each, rotation))
            core = op("MatMul", rounded, self._dequantized(*weight, axis=1))
            self._replace(site, core, self._plus_bias(site, op("Mul", core, peaks)))

    def _peaks(self, value: ir.Value, axes: int) -> ir.Value:
        """Gives the largest magnitude over the last axes, or NaN, which a maximum alone would lose."""
        op, over = self._edit.op, self._edit.over_last_axis
        peaks = op("Max", over("ReduceMax", value, axes), op("Neg", over("ReduceMin", value, axes)), _TINY)
        return op("Add", peaks, op("Mul", over("ReduceSum", value, axes), 0.0))

    def _static_products(self, sites: Sequence[Site]) -> None:
        """Large channels are damped, or else multiplied apart, whichever passes over fewer values.

        Each is a Gemm, whose integer kernel adds the bias too.
        """
        op, operand, width = self._edit.before(sites[0].node).op, sites[0].operand, len(sites[0].matrix)
        extremes, factors, apart = self._ranges[operand], np.ones(width, np.float32), np.array([], np.int64)
        rows = op("Reshape", operand, [-1, width])
        if sum(each.matrix.shape[1] for each in sites) >= width:
            factors = outliers.damping(np.abs(extremes).max(0) * factors)
            rounded = self._on_grid(
                op("Mul", rows, 1 / factors) if factors.max() > 1 else rows, extremes / factors
            )
        else:
            apart = outliers.largest_channels(np.abs(extremes).max(0) * factors)
            factors[apart] = 0  # so it does no harm that the grid clamps them
            rounded = self._on_grid(rows, extremes * factors)
        large = op("Gather", rows, apart, axis=1) if len(apart) else None
        for site in sites:
            self._edit.before(site.node)
            bias, step = _take_bias(site), np.float32(self._steps[rounded])
            integers, scales = self._matrix(
                site, (factors.tobytes(), step), lambda each: each * factors[:, None]
            )
            inputs = [self._dequantized(integers, scales, axis=1)]
            if bias is not None and (np.abs(bias / (step * scales)) < weights.LARGEST_SUM).all():
                inputs.append(self._integer_bias(bias, step * scales))
                bias = None
            result = core = op("Gemm", rounded, *inputs)
            if large is not None:
                result = op("Gemm", large, site.matrix[apart], result)
            result = self._in_rows_of(operand, result, scales.size)
            self._replace(
                site, core, self._plus_bias(site, result if bias is None else op("Add", result, bias))
            )

    def _matrix(self, site: Site, form: object, change: Callable[[Any], Any]) -> tuple[ir.Value, Any]:
        """Gives the integers and the scales of a changed weight. `form` names the change."""
        key = site.node.inputs[1], site.summed_axes, site.node.attributes.get_float("alpha", 1), form
        if key not in self._weights:
            integers, scales = weights.for_matmul(change(site.matrix), self._largest)
            self._weights[key] = self._named(site, integers), scales
        return self._weights[key]  # type: ignore[no-any-return]

    def _in_rows_of(self, operand: ir.Value, rows: ir.Value, width: int) -> ir.Value:
        """Gives `rows` the leading axes of `operand`. Sizes are read once for each shape that is known."""
        op, shape = self._edit.op, operand.shape if operand.producer() else None
        leading = None if shape is None or shape.has_unknown_dim() else tuple(shape[:-1])
        if (
            leading is not None
            and sum(not isinstance(each, int) for each in leading) <= 1
            and 0 not in leading
        ):
            return op("Reshape", rows, [*(each if isinstance(each, int) else -1 for each in leading), width])
        if (key := (leading or operand, width)) not in self._sizes:
            self._sizes[key] = op("Concat", op("Slice", op("Shape", operand), [0], [-1]), [width], axis=0)
        return op("Reshape", rows, self._sizes[key], allowzero=1)

    def _integer_bias(self, bias: Any, steps: Any) -> ir.Value:
        return self._dequantized(
            self._edit.constant(np.rint(bias / steps.ravel()).astype(np.int32)), steps, axis=0
        )

    def _plus_bias(self, site: Site, value: ir.Value) -> ir.Value:
        if (bias := site.bias) is None:
            return value
        factor = site.node.attributes.get_float("beta", 1)
        return self._edit.op("Add", value, bias if factor == 1 else self._edit.op("Mul", bias, float(factor)))

    def _dynamic_convolution(self, site: Site) -> None:
        """Each item of the batch has its own scale."""
        op, get, rank = self._edit.before(site.node).op, site.node.attributes, site.weight.ndim
        steps, zero = (255, _ZERO) if _is_rectified(site.operand) else (weights.LARGEST, _MIDDLE)
        peaks = self._peaks(site.operand, rank - 1)
        operand = op("QuantizeLinear", op("Div", site.operand, peaks), 1 / steps, zero)
        integers, scales = weights.for_convolution(site.weight, get.get_int("group", 1), self._largest)
        core = op("ConvInteger", operand, self._named(site, integers), zero, **get)
        by_channel = (-1, *[1] * (rank - 2))
        result = op("Mul", op("Cast", core, to=FLOAT), op("Mul", peaks, scales.reshape(by_channel) / steps))
        bias = constant_of(site.bias)
        self._replace(site, core, result if bias is None else op("Add", result, bias.reshape(by_channel)))

    def _static_convolution(self, site: Site) -> None:
        op, get, bias = self._edit.before(site.node).op, site.node.attributes, constant_of(site.bias)
        if site.operand not in self._rounded:
            self._rounded[site.operand] = self._on_grid(site.operand, self._ranges[site.operand])
        step = np.float32(self._steps[operand := self._rounded[site.operand]])
        in_steps = None if bias is None else bias / step
        integers, scales = weights.for_convolution(
            site.weight, get.get_int("group", 1), self._largest, in_steps
        )
        inputs = [operand, self._dequantized(self._named(site, integers), scales, axis=0)]
        inputs += [] if bias is None else [self._integer_bias(bias, step * scales)]
        self._replace(site, core := op("Conv", *inputs, **get), core)

    def _on_grid(self, value: ir.Value, extremes: Any) -> ir.Value:
        low, high = float(extremes.min()), float(extremes.max())
        step = max((high - low) / 255, 1e-20)
        op, grid = self._edit.op, (step, np.uint8(round(-low / step)))
        self._steps[rounded := op("DequantizeLinear", op("QuantizeLinear", value, *grid), *grid)] = step
        return rounded

    def _dequantized(self, integers: ir.Value, scales: Any, axis: int) -> ir.Value:
        assert integers.dtype is not None
        zeros = np.zeros(scales.size, integers.dtype.numpy())
        return self._edit.op("DequantizeLinear", integers, scales.ravel(), zeros, axis=axis)

    def _named(self, site: Site, integers: Any) -> ir.Value:
        return self._edit.constant(integers, f"{next(sources(site.node.inputs[site.index])).name}_int8")

    def _replace(self, site: Site, core: ir.Value, result: ir.Value) -> None:
        """`core` is the result of the node that now does the operator's work, which takes its name."""
        old, node, heir = site.node.outputs[0], site.node, core.producer()
        assert heir is not None
        heir.name, node.name = node.name, None
        heir.metadata_props.update(node.metadata_props)
        hand_over(old, result)
        if old in self._ranges:
            self._ranges[result] = self._ranges[old]
        self._graph.remove(node, safe=True)


def _take_bias(site: Site) -> Any:
    """Takes a constant for each output out of the graph: a Gemm's own, or one that is added to a MatMul."""
    node, [result], shape = site.node, site.node.outputs, site.matrix.shape[1:]
    if site.bias is not None:
        if (bias := constant_of(site.bias)) is None or bias.shape != shape:
            return None
        node.resize_inputs(2)
        return bias * np.float32(node.attributes.get_float("beta", 1))
    add, others = next(iter(result.consumers()), None), result.consumers()[1:]
    if (
        add is None
        or others
        or add.op_type != "Add"
        or add.graph is not node.graph
        or result.is_graph_output()
    ):
        return None
    bias = constant_of(add.inputs[add.inputs[0] is result])
    if bias is None or bias.shape != shape:
        return None
    add.op_type = "Identity"
    add.replace_input_with(0, result)
    add.resize_inputs(1)
    return bias.copy()


def _is_rectified(value: ir.Value | None) -> bool:
    pool = made_by(value, "MaxPool")
    return _is_rectified(pool.inputs[0]) if pool else made_by(value, "Relu") is not None
