"""True 16-bit rounding on a runtime that would compute such a graph in float32, and hide its overflows."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from compilespec.runtime.manifest import WEIGHTS_FILE

_FLOAT, _SIXTEEN_BIT = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def write_with_cast_pairs(source: Path, target: Path) -> None:
    """The same graph in float32, with each value that was of 16 bits cast to that type and back."""
    model = ShapeInferencePass(check_type=False, strict_mode=False)(ir.load(source)).model
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype in _SIXTEEN_BIT:
                value.dtype = _FLOAT
                value.const_value = value.const_value and _widened(value.const_value)
    for node in list(model.graph.all_nodes()):
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value in _SIXTEEN_BIT:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype in _SIXTEEN_BIT:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        for value in (each for each in node.outputs if each.dtype in _SIXTEEN_BIT):
            _round(node, value)
    ir.save(model, target, external_data=WEIGHTS_FILE)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype("float32"), name=tensor.name)


def _round(node: ir.Node, value: ir.Value) -> None:
    narrow, value.dtype = value.dtype, _FLOAT
    if isinstance(value.type, ir.TensorType):  # A sequence's items were rounded when they were made.
        down = ir.node("Cast", [value], {"to": narrow}, outputs=[ir.Value(name=f"{value.name}:narrow")])
        rounded = ir.Value(name=f"{value.name}:rounded", type=value.type, shape=value.shape)
        node.append([down, ir.node("Cast", down.outputs, {"to": _FLOAT}, outputs=[rounded])])
        value.replace_all_uses_with(rounded, replace_graph_outputs=True)
        down.replace_input_with(0, value)
