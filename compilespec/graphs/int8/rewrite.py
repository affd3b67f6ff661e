"""Rewrites an ONNX graph for int8, in the forms that runtimes fuse into integer kernels."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from compilespec.graphs.int8 import CONVOLUTION, EMBEDDING, MATMUL, Ranges, Tally
from compilespec.graphs.int8.sites import Site, find_sites, in_int8, integer_results
from compilespec.graphs.onnx.graph import FLOAT, hollow, remove_unused, values_in
from compilespec.graphs.onnx.running import Session
from compilespec.spec.sections import Quantization

_PER_CHANNEL_OPSET, _DYNAMIC_OPSET = 13, 11
_LARGEST_BIAS = 2**30  # in int32, with room for the sum of the products


def quantize(
    model: ir.Model, quantization: Quantization, kept: Collection[str], ranges: Callable[[ir.Model], Ranges]
) -> tuple[ir.Model, Tally]:
    """Uses the model up. `kept` has operators' addresses. `ranges` is called only if it is needed."""
    mode, tally = quantization.activations, Tally()
    model, sites = _with_integer_operators(model, mode), []
    for site in find_sites(model.graph):
        sizes = tally.kept if site.address in kept else tally.changed
        sizes[site.address] = sizes.get(site.address, 0) + site.values.size
        sites += [] if site.address in kept else [site]
    tally.summing = sum(site.kind != EMBEDDING for site in sites)
    is_static = mode == "static" and tally.summing > 0
    rewriter = _Rewriter(model, 63 if quantization.reduce_range else 127, ranges(model) if is_static else {})
    if is_static:
        rewriter.keep_as_integers(integer_results(model.graph, sites))
    for site in sites:
        rewriter.rewrite(site, mode)
    remove_unused(model.graph)
    tally.int8, tally.calibrated = list(in_int8(model.graph)), len(rewriter.scales)
    return model, tally


def _with_integer_operators(model: ir.Model, activations: str) -> ir.Model:
    """The model, or a copy at an opset that has them."""
    needed = _DYNAMIC_OPSET if activations == "dynamic" else _PER_CHANNEL_OPSET
    if model.opset_imports.get("", needed) >= needed:
        return model
    converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(hollow(model)), needed))
    converted.ir_version = max(converted.ir_version, 7)  # the first with that opset
    graph, metadata = converted.graph, {node.name: node.metadata_props for node in model.graph}
    for value in [each for each in graph.inputs if each.name in model.graph.initializers]:
        graph.inputs.remove(value)
        value.const_value = model.graph.initializers[str(value.name)].const_value
        graph.register_initializer(value)
    for node in graph:
        node.metadata_props.update(metadata.get(node.name, {}))
    return converted


def measure_ranges(model: ir.Model, batches: Iterable[Sequence[Any]]) -> Ranges:
    """Of every activation that may be rounded, whatever is kept. Infinities are left out."""
    model = model.clone()
    graph, sites = model.graph, [each for each in find_sites(model.graph) if each.kind != EMBEDDING]
    watched = list(dict.fromkeys([*(site.operand for site in sites), *integer_results(graph, sites)]))
    names, tape = [str(value.name) for value in watched], ir.tape.Tape(graph)
    graph.outputs[:] = [tape.op("Identity", [value]) for value in watched]
    session, ranges = Session.of(model, rounds=False), dict.fromkeys(names, (0.0, 0.0))
    for batch in batches:
        for name, seen in zip(names, session(batch), strict=True):
            (low, high), is_finite = ranges[name], np.isfinite(seen)
            ranges[name] = (
                float(seen.min(initial=low, where=is_finite)),
                float(seen.max(initial=high, where=is_finite)),
            )
    return ranges


class _Rewriter:
    def __init__(self, model: ir.Model, largest: int, ranges: Ranges) -> None:
        self._graph, self._largest, self._ranges = model.graph, largest, ranges
        self._taken = {each.name for each in values_in(model.graph)} | {each.name for each in model.graph}
        self._numbers = itertools.count()
        self._weights: dict[tuple[Any, ...], tuple[ir.Value, Any]] = {}
        self._rounded: dict[ir.Value, Any] = {}  # what stands in for an activation, however often it is read
        self.scales: dict[ir.Value, float] = {}  # of those that are static

    def keep_as_integers(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            readers, producer = list(value.uses()), value.producer()
            assert producer is not None
            rounded = self._static(value, producer.append)
            self._rounded[rounded] = rounded
            for node, index in readers:
                node.replace_input_with(index, rounded)

    def rewrite(self, site: Site, mode: str) -> None:
        node, [old] = site.node, site.node.outputs
        name, node.name = node.name, None
        if site.kind == EMBEDDING:
            core, new = self._lookup(site)
        elif mode == "dynamic":
            core, new = self._dynamic(site)
        else:
            core, new = self._dequantized(site, is_static=mode == "static")
        core.name = name
        core.metadata_props.update(node.metadata_props)
        new.type, new.shape, new.name = old.type, old.shape, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._graph.remove(node, safe=True)

    def _lookup(self, site: Site) -> tuple[ir.Node, ir.Value]:
        """Only the rows that are read are made float."""
        table, scales = self._weight(site)
        rows = self._op(site, "Gather", [table, site.operand])
        steps = self._op(site, "Gather", [self._constant(scales[:, None]), site.operand])
        floats = self._op(site, "Cast", rows.outputs, to=FLOAT)
        return rows, self._op(site, "Mul", [*floats.outputs, *steps.outputs]).outputs[0]

    def _dynamic(self, site: Site) -> tuple[ir.Node, ir.Value]:
        if site.operand not in self._rounded:
            self._rounded[site.operand] = self._op(site, "DynamicQuantizeLinear", [site.operand], 3).outputs
        (integers, step, zero), (weight, scales) = self._rounded[site.operand], self._weight(site)
        bias, spatial = site.bias, [1] * (site.values.ndim - 2)
        if site.kind == MATMUL:
            core = self._op(site, "MatMulInteger", [integers, weight, zero])
        else:
            core = self._op(site, "ConvInteger", [integers, weight, zero], **site.attributes)
            if bias and bias.const_value:
                bias = self._constant(bias.const_value.numpy().reshape(-1, *spatial))
        steps = self._op(site, "Mul", [step, self._constant(scales.reshape(-1, *spatial))])
        floats = self._op(site, "Cast", core.outputs, to=FLOAT)
        return core, self._plus(site, self._op(site, "Mul", [*floats.outputs, *steps.outputs]), bias)

    def _dequantized(self, site: Site, is_static: bool) -> tuple[ir.Node, ir.Value]:
        operand, bias = site.operand, site.bias
        if is_static:
            operand = self._rounded.get(operand) or self._static(operand, site.node.prepend)
        floats = bias.const_value.numpy() if bias and bias.const_value and site.kind == CONVOLUTION else None
        step = self.scales.get(operand)
        # A channel of tiny weights would otherwise put its bias beyond int32.
        least = np.abs(floats) / (step * _LARGEST_BIAS) if step and floats is not None else None
        weight, scales = self._weight(site, least)
        weight = self._dequantize(site, weight, scales, axis=int(site.kind == MATMUL))
        if site.kind == MATMUL:  # Runtimes fuse fewer forms of Gemm.
            core = self._op(site, "MatMul", [operand, weight])
            return core, self._plus(site, core, bias)
        if step and floats is not None:
            steps = scales * np.float32(step)
            bias = self._dequantize(
                site, self._constant(np.rint(floats / steps).astype(np.int32)), steps, axis=0
            )
        core = self._op(site, "Conv", [operand, weight, *filter(None, [bias])], **site.attributes)
        return core, core.outputs[0]

    def _static(self, value: ir.Value, insert: Callable[[Sequence[ir.Node]], None]) -> ir.Value:
        low, high = self._ranges[str(value.name)]
        step = max((high - low) / 255, 1e-20)
        grid = [
            self._constant(np.array(step, np.float32)),
            self._constant(np.array(round(-low / step), np.uint8)),
        ]
        down = self._node("QuantizeLinear", [value, *grid])
        up = self._node("DequantizeLinear", [*down.outputs, *grid])
        insert([down, up])
        self._rounded[value], self.scales[up.outputs[0]] = up.outputs[0], step
        return up.outputs[0]

    def _weight(self, site: Site, least: Any = None) -> tuple[ir.Value, Any]:
        """Symmetric, with a scale for each output channel or row."""
        key = (site.stored, site.is_transposed, site.kind, None if least is None else site.node)
        if key not in self._weights:
            values, largest = (
                site.values,
                127 if site.kind == EMBEDDING else self._largest,
            )  # No sum to saturate.
            others = (0,) if site.kind == MATMUL else tuple(range(1, values.ndim))
            scales = np.maximum(values.max(others), -values.min(others)) / np.float32(largest)
            scales = np.maximum(scales, 1e-12 if least is None else np.maximum(least, 1e-12)).astype(
                np.float32
            )
            integers = np.rint(values / np.expand_dims(scales, others)).astype(np.int8, order="C")
            self._weights[key] = self._constant(integers, f"{site.stored.name}_int8"), scales
        return self._weights[key]

    def _dequantize(self, site: Site, integers: ir.Value, scales: Any, axis: int) -> ir.Value:
        assert integers.dtype is not None
        grid = map(self._constant, (scales, np.zeros(scales.shape, integers.dtype.numpy())))
        return self._op(site, "DequantizeLinear", [integers, *grid], axis=axis).outputs[0]

    def _plus(self, site: Site, node: ir.Node, bias: ir.Value | None) -> ir.Value:
        return (self._op(site, "Add", [*node.outputs, bias]) if bias else node).outputs[0]

    def _op(
        self, site: Site, op: str, inputs: Sequence[ir.Value], results: int = 1, **attributes: Any
    ) -> ir.Node:
        site.node.prepend(node := self._node(op, inputs, results, **attributes))
        return node

    def _node(self, op: str, inputs: Sequence[ir.Value], results: int = 1, **attributes: Any) -> ir.Node:
        outputs = [ir.Value(name=self._name("int8")) for _ in range(results)]
        return ir.node(op, inputs, attributes, outputs=outputs, name=self._name(op))

    def _constant(self, array: Any, stem: str = "int8") -> ir.Value:
        tensor = ir.tensor(array, name=self._name(stem))
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name
