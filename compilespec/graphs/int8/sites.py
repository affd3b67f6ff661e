"""Finds in an ONNX graph what can be quantised, and what is."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from compilespec.graphs.int8 import CONVOLUTION, EMBEDDING, KIND_OF_OP, MATMUL
from compilespec.graphs.onnx.graph import ADDRESS, is_float32

_INTEGER_FORMS = {
    "MatMulInteger": (MATMUL, "dynamic"),
    "ConvInteger": (CONVOLUTION, "dynamic"),
    "QLinearMatMul": (MATMUL, "static"),
    "QLinearConv": (CONVOLUTION, "static"),
}
_KEEP_SCALE = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Expand", "DepthToSpace", "MaxPool"),
    *("Identity", "Dropout", "Cast"),  # ONNX Runtime may remove these first.
)
_SMALLEST_TABLE = 1024  # values; a smaller one saves nothing
_LARGEST_WEIGHT = 1e4  # beyond it, a constant is a mask, and int8 would leave nothing of its other values


class Site(NamedTuple):
    node: ir.Node
    kind: str
    stored: ir.Value  # the weight
    is_transposed: bool  # from how it is stored, to [inputs, outputs]

    @property
    def address(self) -> str:
        return self.node.metadata_props.get(ADDRESS, "")

    @property
    def operand(self) -> ir.Value:
        """The activations, or a table's indices."""
        value = self.node.inputs[self.kind == EMBEDDING]
        assert value is not None
        return value

    @property
    def bias(self) -> ir.Value | None:
        return self.node.inputs[2] if self.node.inputs[2:] else None

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self.node.attributes)

    @property
    def values(self) -> Any:
        assert self.stored.const_value is not None
        array = self.stored.const_value.numpy()
        return array.T if self.is_transposed else array


def find_sites(graph: ir.Graph) -> Iterator[Site]:
    """Those in a branch or a loop are left as they are."""
    for node in (each for each in graph if each.op_type in KIND_OF_OP and not each.domain):
        kind = KIND_OF_OP[node.op_type]
        stored, is_transposed = _stored(node.inputs[kind != EMBEDDING])
        if stored is not None and stored.const_value is not None and is_float32(stored):
            site = Site(node, kind, stored, is_transposed != bool(node.attributes.get_int("transB")))
            if _has_integer_form(site) and _is_in_range(site.values):
                yield site


def _has_integer_form(site: Site) -> bool:
    get, values = site.node.attributes, site.values
    if site.kind == CONVOLUTION:
        return site.bias is None or site.bias.const_value is not None
    if site.kind == EMBEDDING:
        return bool(values.ndim == 2 and not get.get_int("axis") and values.size >= _SMALLEST_TABLE)
    is_scaled = get.get_float("alpha", 1) != 1 or get.get_float("beta", 1) != 1
    return values.ndim == 2 and not get.get_int("transA") and not is_scaled


def _is_in_range(values: Any) -> bool:
    return bool(values.size and values.min() > -_LARGEST_WEIGHT and values.max() < _LARGEST_WEIGHT)


def _stored(value: ir.Value | None) -> tuple[ir.Value | None, bool]:
    """What a value is a copy of, and whether a transposed one."""
    is_transposed = False
    while value is not None and (node := value.producer()) and not node.domain:
        flips = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm") or ()) == (1, 0)
        if not flips and node.op_type != "Identity":
            break
        value, is_transposed = node.inputs[0], is_transposed != flips
    return value, is_transposed


def in_int8(graph: ir.Graph) -> Iterator[tuple[str, str]]:
    """The kind and the activations of each operator with an 8-bit weight, whoever made it so."""

    def dequantized(value: ir.Value | None) -> ir.Value | None:
        node = value.producer() if value else None
        return node.inputs[0] if node and node.op_type == "DequantizeLinear" else None

    def is_8_bit_weight(value: ir.Value | None) -> bool:
        return bool(value and value.const_value and value.dtype in (ir.DataType.INT8, ir.DataType.UINT8))

    for node in graph:
        if node.op_type in _INTEGER_FORMS:
            yield _INTEGER_FORMS[node.op_type]
        elif node.op_type == "Gather":
            yield from [(EMBEDDING, "float")] if is_8_bit_weight(node.inputs[0]) else ()
        elif node.op_type in KIND_OF_OP and is_8_bit_weight(dequantized(node.inputs[1])):
            yield KIND_OF_OP[node.op_type], "static" if dequantized(node.inputs[0]) else "float"


def integer_results(graph: ir.Graph, sites: Iterable[Site]) -> list[ir.Value]:
    """With static activations, the results that every reader takes rounded.

    An integer convolution must have an integer result. Sums and pools between two of them stay integers.
    """
    convolutions = {site.node for site in sites if site.kind == CONVOLUTION}
    held: dict[ir.Value | None, None] = {}
    for node in graph:
        is_between = node.op_type in ("Add", "MaxPool") and all(each in held for each in node.inputs)
        if node in convolutions or (is_between and not node.domain):
            result = node.outputs[0]
            readers = result.consumers()
            if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and not result.is_graph_output():
                result = readers[0].outputs[0]
            held.update({} if _reaches_branch(result) else {result: None})
    return list(filter(None, held))


def _reaches_branch(value: ir.Value) -> bool:
    """ONNX Runtime carries a rounding on past these operators, and aborts if a branch reads the result."""
    onward = (node.outputs[0] for node in value.consumers() if node.op_type in _KEEP_SCALE)
    return any(node.graph is not value.graph for node in value.consumers()) or any(
        map(_reaches_branch, onward)
    )
