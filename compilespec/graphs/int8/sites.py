"""Finds in an ONNX graph what can be quantised, and what is."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from compilespec.graphs.int8 import CONVOLUTION, EMBEDDING, KIND_OF_OP, MATMUL, RECURRENT
from compilespec.graphs.onnx.editing import constant_of, made_by, only_reader
from compilespec.graphs.onnx.graph import ADDRESS

_INTEGER_FORMS = {
    "MatMulInteger": (MATMUL, "dynamic"),
    "ConvInteger": (CONVOLUTION, "dynamic"),
    "QLinearMatMul": (MATMUL, "static"),
    "QLinearConv": (CONVOLUTION, "static"),
}
_MOVING = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Concat", "Split")
_KEEP_SCALE = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Expand", "DepthToSpace", "MaxPool"),
    *("Identity", "Dropout", "Cast"),  # ONNX Runtime may remove these first.
)
_WEIGHTS_AT = {MATMUL: (1,), CONVOLUTION: (1,), EMBEDDING: (0,), RECURRENT: (1, 2)}
_SMALLEST_EMBEDDING = 1024  # values; a smaller one saves nothing
_LARGEST_WEIGHT = 1e4  # beyond it, a constant is a mask, and int8 would leave nothing of its other values
_DEEPEST = 16  # nodes between a stored weight and its use


@dataclass(frozen=True, eq=False)
class Site:
    """One weight of one operator."""

    node: ir.Node
    index: int  # of the input that it is
    weight: Any  # as the node gets it

    @property
    def kind(self) -> str:
        return KIND_OF_OP[self.node.op_type]

    @property
    def address(self) -> str:
        return self.node.metadata_props.get(ADDRESS, "")

    @property
    def operand(self) -> ir.Value:
        """Gives the activations, or an embedding's indices."""
        value = self.node.inputs[self.kind == EMBEDDING]
        assert value is not None
        return value

    @property
    def bias(self) -> ir.Value | None:
        return self.node.inputs[2] if self.node.inputs[2:] else None

    @property
    def matrix(self) -> Any:
        """Gives a MatMul's weight, as [inputs, outputs], with any factor of a Gemm's."""
        get = self.node.attributes
        matrix, factor = self.weight.T if get.get_int("transB") else self.weight, get.get_float("alpha", 1)
        return matrix if factor == 1 else matrix * np.float32(factor)

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """Gives the axes of `weight` that share a scale."""
        if self.kind == MATMUL:
            return (int(bool(self.node.attributes.get_int("transB"))),)
        return tuple(range(2 if self.kind == RECURRENT else 1, self.weight.ndim))

    @functools.cached_property
    def objection(self) -> str | None:
        """Says why it cannot be quantised."""
        weight = self.weight
        if self.kind in (MATMUL, EMBEDDING) and weight.ndim != 2:
            return "it is not a matrix"
        if self.kind == EMBEDDING and self.node.attributes.get_int("axis"):
            return "its columns are looked up"
        if weight.size < (_SMALLEST_EMBEDDING if self.kind == EMBEDDING else 1):
            return "it is small"
        if not -_LARGEST_WEIGHT < weight.min() <= weight.max() < _LARGEST_WEIGHT:
            return "it has values as large as a mask's"
        return None


def find_sites(model: ir.Model) -> Iterator[Site]:
    """Finds the weights that operators read, outside branches and loops."""
    for node in (each for each in model.graph if each.op_type in KIND_OF_OP and not each.domain):
        for index in _WEIGHTS_AT[KIND_OF_OP[node.op_type]]:
            weight = _stored(node.inputs[index], model, _DEEPEST)
            if weight is not None and weight.dtype == np.float32:
                yield Site(node, index, weight)


def _stored(value: ir.Value | None, model: ir.Model, depth: int) -> Any:
    """Gives the array, if it is a constant, or is only rearranged from constants."""
    if (node := made_by(value, *_MOVING)) is None or not depth:
        return constant_of(value)
    inputs = {}
    for each in filter(None, node.inputs):
        if (array := _stored(each, model, depth - 1)) is None:
            return None
        inputs[str(each.name)] = array
    from onnx.reference import ReferenceEvaluator

    results = ReferenceEvaluator(ir.to_proto(node), opsets=dict(model.opset_imports)).run(None, inputs)
    return list(results)[list(node.outputs).index(value)]  # type: ignore[arg-type]


def sources(value: ir.Value | None) -> Iterator[ir.Value]:
    """Gives the stored values that a weight is rearranged from."""
    if node := made_by(value, *_MOVING):
        for each in node.inputs:
            yield from sources(each)
    elif value is not None:
        yield value


def in_int8(graph: ir.Graph) -> Iterator[tuple[str, str]]:
    """Gives the kind and the activations of each operator with an 8-bit weight, whoever made it so."""
    for node in graph:
        if node.op_type in _INTEGER_FORMS:
            yield _INTEGER_FORMS[node.op_type]
        elif (kind := KIND_OF_OP.get(node.op_type)) and _is_8_bit(node.inputs[_WEIGHTS_AT[kind][0]]):
            yield kind, "float" if kind in (EMBEDDING, RECURRENT) else _activations_of(node)


def _is_8_bit(value: ir.Value | None) -> bool:
    while node := made_by(value, "DequantizeLinear", "Mul", "Cast"):
        value = node.inputs[0]
    return bool(value and value.const_value and value.dtype in (ir.DataType.INT8, ir.DataType.UINT8))


def _activations_of(node: ir.Node) -> str:
    """Dynamic ones are divided by their peaks, which the result is multiplied by."""
    if (up := made_by(node.inputs[0], "DequantizeLinear")) is None:
        return "float"
    down = made_by(up.inputs[0], "QuantizeLinear")
    divide = down and made_by(down.inputs[0], "Div")
    is_undone = divide and any(divide.inputs[1] in each.inputs for each in node.outputs[0].consumers())
    return "dynamic" if is_undone else "static"


def integer_results(graph: ir.Graph, sites: Iterable[Site]) -> dict[ir.Value, ir.Value]:
    """Finds the results that every reader takes rounded, under static activations, and whose range each has.

    An integer convolution must have an integer result. Sums and pools between two of them stay integers.
    """
    convolutions = {site.node for site in sites if site.kind == CONVOLUTION}
    held: dict[ir.Value, ir.Value] = {}
    for node in graph:
        is_between = node.op_type in ("Add", "MaxPool") and all(each in held for each in node.inputs)
        if node in convolutions or (is_between and not node.domain):
            result = bounded = node.outputs[0]
            if (clip := only_reader(result)) and clip.op_type in ("Relu", "Clip"):
                bounded = clip.outputs[0]
                result = bounded if _starts_at_zero(clip) else result
            held.update({} if _reaches_branch(result) else {result: bounded})
    return held


def _starts_at_zero(clip: ir.Node) -> bool:
    """ONNX Runtime folds only such bounds into the rounding, as others lie inside its grid."""
    return clip.op_type == "Relu" or bool(clip.inputs[1:] and constant_of(clip.inputs[1]) == 0)


def _reaches_branch(value: ir.Value) -> bool:
    """ONNX Runtime carries a rounding on past these operators, and aborts if a branch reads the result."""
    onward = (node.outputs[0] for node in value.consumers() if node.op_type in _KEEP_SCALE)
    return any(node.graph is not value.graph for node in value.consumers()) or any(
        map(_reaches_branch, onward)
    )
