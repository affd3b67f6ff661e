"""ONNX does not define every operator for every 16-bit type, though torch exports them as if it did."""

import onnx
import onnx_ir as ir

_SIXTEEN_BIT = {ir.DataType.FLOAT16: "tensor(float16)", ir.DataType.BFLOAT16: "tensor(bfloat16)"}


def widen_undefined_operators(model: ir.Model) -> None:
    """Such an operator computes in float32 and its result is rounded, as in torch's own kernels."""
    for node in list(model.graph.all_nodes()):
        low = [value.dtype for value in node.inputs if value is not None and value.dtype in _SIXTEEN_BIT]
        if low and not node.domain:
            _widen(node, onnx.defs.get_schema(node.op_type, model.opset_imports[""]))


def _widen(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    widened: dict[str, ir.DataType] = {}  # by the schema's type variable, such as "T"
    for index, value in enumerate(node.inputs):
        if value is None or value.dtype not in _SIXTEEN_BIT:
            continue
        parameter = schema.inputs[min(index, len(schema.inputs) - 1)]  # the last may repeat
        if _SIXTEEN_BIT[value.dtype] not in parameter.types and "tensor(float)" in parameter.types:
            widened[parameter.type_str] = value.dtype
            cast = _cast(value, ir.DataType.FLOAT)
            node.prepend(cast)
            node.replace_input_with(index, cast.outputs[0])
    for index, value in enumerate(node.outputs):
        dtype = widened.get(schema.outputs[min(index, len(schema.outputs) - 1)].type_str)
        if dtype is not None:
            cast = _cast(value, dtype)
            node.append(cast)
            value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
            cast.replace_input_with(0, value)
            value.type = ir.TensorType(ir.DataType.FLOAT)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    result = ir.Value(name=f"{value.name}_{dtype.name.lower()}", type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": dtype}, outputs=[result])
