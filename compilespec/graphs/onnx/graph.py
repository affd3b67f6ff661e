"""Small questions about an ONNX graph in memory, and small changes to it."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

from compilespec.model.graph import Node

FLOAT, SIXTEEN_BIT = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
OPERATOR = "compilespec.operator"  # in a node's `meta`: the Model's node for it
ADDRESS = "compilespec.address"  # in a node's `metadata_props`, which a file keeps: that operator's address
MAP_TYPE = "compilespec.map_type"  # in a port's `meta`: its TypeProto, as onnx-ir has no maps
STACK_TRACE = "pkg.torch.onnx.stack_trace"
FLOAT_NAMES = {
    FLOAT: "float32",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.DOUBLE: "float64",
}
FLOAT_TYPES = {name: dtype for dtype, name in FLOAT_NAMES.items()}
_LARGEST_INLINE_BYTES, _MOST_SIZES = 1024, 2**16


def is_stored_apart(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor goes into external data.

    Shape inference, and some operators, must have sizes and axes in the graph. Text has no raw form.
    """
    may_be_sizes = tensor.dtype is ir.DataType.INT64 and len(tensor.shape) == 1 and tensor.size <= _MOST_SIZES
    return (
        tensor.dtype is not ir.DataType.STRING and tensor.nbytes > _LARGEST_INLINE_BYTES and not may_be_sizes
    )


def operator_of(node: ir.Node) -> Node | None:
    """Gives the Model's node for it, or None for a node that we added."""
    operator: Node | None = node.meta.get(OPERATOR)
    return operator


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type is ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def with_inner(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Gives each node, followed by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_inner(graph)


def values_in(graph: ir.Graph) -> Iterator[ir.Value]:
    for inner in (graph, *graph.subgraphs()):
        yield from (*inner.inputs, *inner.initializers.values())
        yield from (value for node in inner for value in node.outputs)


def read_by(node: ir.Node) -> list[ir.Value]:
    """Lists a node's inputs, and what its subgraphs take from the graph that holds it."""
    taken = (value for inner in with_inner([node]) for value in inner.inputs)
    return [value for value in dict.fromkeys(taken) if value is not None and value.graph is node.graph]


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype is FLOAT


def float_weights(graph: ir.Graph, fewest: int = 0) -> dict[ir.Value, ir.TensorProtocol]:
    """Gives the float32 initializers that have at least `fewest` values."""
    weights = filter(is_float32, graph.initializers.values())
    return {
        each: each.const_value for each in weights if each.const_value and each.const_value.size >= fewest
    }


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    """Changes a value's dtype. The setter would change the graph's clones too, which share their types."""

    def changed(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
        if isinstance(kind, ir.SequenceType | ir.OptionalType):
            return type(kind)(changed(kind.elem_type))
        return ir.TensorType(dtype)

    value.type = changed(value.type)


def result_like(value: ir.Value, suffix: str, dtype: ir.DataType | None = None) -> ir.Value:
    kind = value.type if dtype is None else ir.TensorType(dtype)
    return ir.Value(name=f"{value.name}_{suffix}", type=kind, shape=value.shape)


def cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    """Makes a Cast node, which is in no graph yet."""
    to = ir.AttrInt64("to", dtype)
    return ir.Node("", "Cast", [value], [to], outputs=[result_like(value, dtype.name.lower(), dtype)])


def parameter_at(
    parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int
) -> tuple[str, set[str]]:
    """Gives a parameter's type variable, such as "T", and its types. The last parameter may repeat."""
    parameter = parameters[min(index, len(parameters) - 1)]
    return parameter.type_str, parameter.types


def hollow(model: ir.Model) -> ir.Model:
    """Copies a model with inputs in place of its large weights. ONNX's own tools take no more than 2 GB."""
    copy = model.clone()
    for name, weight in list(copy.graph.initializers.items()):
        if (
            weight.const_value is not None
            and not weight.is_graph_input()
            and weight.const_value.size > 1024
            and is_stored_apart(weight.const_value)
        ):
            del copy.graph.initializers[name]
            weight.const_value = None
            copy.graph.inputs.append(weight)
    return ir.external_data.load_to_model(copy)


def infer_shapes(model: ir.Model) -> None:
    makers = [node for node in model.graph.all_nodes() if node.op_type == "ZipMap"]
    for node in makers:  # or it would get a type that onnx-ir cannot read
        node.op_type = "Unknown"
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in makers:
        node.op_type = "ZipMap"


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Gives each port that is a map its type again."""
    proto, graph = ir.to_proto(model), model.graph
    for port, value in zip(
        (*proto.graph.input, *proto.graph.output), (*graph.inputs, *graph.outputs), strict=True
    ):
        if MAP_TYPE in value.meta:
            port.type.CopyFrom(value.meta[MAP_TYPE])
    return proto


def forget_shapes(model: ir.Model) -> None:
    """Drops the shapes of what nodes give. A file often has stale ones, and runtimes act on them."""
    for value in (each for each in values_in(model.graph) if each.producer()):
        value.shape = None


def fix_names(model: ir.Model) -> None:
    """Makes names unique. onnx-ir's pass also names an omitted optional result, and so has it computed."""
    left_out = [value for value in values_in(model.graph) if value.name == "" and not value.uses()]
    NameFixPass()(model)
    for value in left_out:
        value.name = ""


def remove_unused(graph: ir.Graph) -> None:
    """Removes dead nodes.

    onnx-ir's pass also trims optional results, which ends a batch norm's training mode.
    """
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in subgraphs(node):
                remove_unused(inner)
            continue
        for inner_node in with_inner([node]):
            inner_node.resize_inputs(0)
        graph.remove(node)
    for name, weight in list(graph.initializers.items()):
        if not weight.uses() and not weight.is_graph_output():
            del graph.initializers[name]
