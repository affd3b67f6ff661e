"""An ONNX file as a graph that can be edited, whose nodes are paired with those of its Model.

Functions are inlined, every constant is a weight of the main graph, and each output has a node of its own.
"""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from compilespec.graphs.onnx.graph import (
    ADDRESS,
    OPERATOR,
    fix_names,
    operator_of,
    remove_unused,
    result_like,
    retype,
    subgraphs,
    with_inner,
)
from compilespec.model.graph import ANY_SHAPE, GETITEM, Graph, Model, TensorType
from compilespec.model.readers.onnx.calls import OWN_DOMAIN
from compilespec.model.readers.onnx.tensors import DTYPES
from compilespec.model.shapes.signature import tensor_inputs

_WEIGHTS_APART_FROM_INPUTS = 4  # the first IR version that allows it
_NUMBERS = {name: number for number, name in DTYPES.items() if number}


def load_graph(path: Path, described: Model) -> ir.Model:
    model = ir.load(path, format="protobuf")
    model.ir_version = max(model.ir_version, _WEIGHTS_APART_FROM_INPUTS)
    passes.InlinePass()(model)
    _pair(model.graph, described.graph)
    model.graph.sort()
    passes.RemoveInitializersFromInputsPass()(model)
    for value, port in zip(model.graph.inputs, described.inputs, strict=True):
        value.name = port.name  # A function that returns its argument has renamed it.
    for graph in list(model.graphs()):
        _give_outputs_a_node(graph)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    remove_unused(model.graph)
    _find_external_data(model.graph, described)
    fix_names(model)
    return model


def fix_sizes(model: ir.Model, described: Model, sizes: Mapping[str, int]) -> None:
    """Of the inputs alone. Elsewhere a name is only its producer's word, which a runtime would act on."""
    for value, kind in zip(model.graph.inputs, tensor_inputs(described).values(), strict=True):
        if kind.shape != ANY_SHAPE:
            value.shape = ir.Shape(
                size if isinstance(size, int) else sizes.get(str(size), str(size)) for size in kind.shape
            )


def _pair(graph: ir.Graph, described: Graph) -> None:
    """By their places in the file. The Model also knows types that the file does not record."""
    nodes = list(with_inner(graph))
    for node in nodes:
        node.domain = "" if node.domain in OWN_DOMAIN else node.domain
    calls = [node for node in nodes if node.op_identifier()[:2] != ("", "Constant")]
    operators = sorted(described.walk(), key=lambda pair: pair[1].place or 0)
    items = {
        (node.inputs[0], node.arguments[1].value): node.name
        for holder in {id(holder): holder for holder, _ in operators}.values()
        for node in holder.nodes
        if node.target == GETITEM
    }
    for node, (holder, operator) in zip(calls, operators, strict=True):
        if node.op_type != operator.target.partition("::")[2]:
            raise ValueError(f"{operator.name} is not where it was read")
        node.name, node.meta[OPERATOR] = operator.name, operator
        node.metadata_props[ADDRESS] = operator.name
        for index, value in enumerate(node.outputs):
            _complete(value, holder.types.get(items.get((operator.name, index), operator.name)))
        for inner, body in zip(subgraphs(node), operator.subgraphs, strict=True):
            for value, name in zip(inner.inputs, body.inputs, strict=False):
                _complete(value, body.types.get(name))


def _complete(value: ir.Value, known: object) -> None:
    if value.type is None and isinstance(known, TensorType) and known.dtype in _NUMBERS:
        retype(value, ir.DataType(_NUMBERS[known.dtype]))


def _give_outputs_a_node(graph: ir.Graph) -> None:
    seen = set()
    for index, value in enumerate(graph.outputs):
        producer = value.producer()
        if producer is None or producer.graph is not graph or not operator_of(producer) or value in seen:
            graph.outputs[index] = copy = result_like(value, "copy")
            graph.append(ir.node("Identity", [value], outputs=[copy]))
        seen.add(value)


def _find_external_data(graph: ir.Graph, described: Model) -> None:
    """The reader has checked each place. The library's own check refuses the links in a model hub's cache."""

    def found(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        path = described.data_files[str(tensor.location)]
        return ir.ExternalTensor(
            path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(tensor.name)
        )

    for weight in graph.initializers.values():
        if isinstance(weight.const_value, ir.ExternalTensor):
            weight.const_value = found(weight.const_value)
    for node in with_inner(graph):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                [inline] = ir.external_data.convert_tensors_from_external([found(attribute.value)])
                node.attributes[name] = ir.AttrTensor(name, inline)
