"""An ONNX file as a graph that can be edited, whose nodes are paired with those of its Model.

Functions are inlined, every constant is a weight of the main graph, and each output has a node of its own.
"""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compilespec.graphs.onnx.graph import (
    ADDRESS,
    MAP_TYPE,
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
from compilespec.model.shapes.signature import own_symbol, tensor_inputs

_WEIGHTS_APART_FROM_INPUTS = 4  # the first IR version that allows it
_NUMBERS = {name: number for number, name in DTYPES.items() if number}


def read_graph(path: Path) -> ir.Model:
    """Reads what ONNX Runtime does, which is more than onnx-ir does."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    _agree_on_opsets(proto)
    _densify(proto)
    maps = _take_map_types(proto.graph)
    model = ir.from_proto(proto)
    for port in (each for each in (*model.graph.inputs, *model.graph.outputs) if each.name in maps):
        port.meta[MAP_TYPE] = maps[str(port.name)]
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def load_graph(path: Path, described: Model) -> ir.Model:
    model = read_graph(path)
    model.ir_version = max(model.ir_version, _WEIGHTS_APART_FROM_INPUTS)
    passes.InlinePass()(model)
    _pair(model.graph, described.graph)
    model.graph.sort()
    _order_inputs(model.graph, described)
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


def _agree_on_opsets(model: onnx.ModelProto) -> None:
    """A function may import another opset in which its ops are the same, and ONNX's own has two names."""
    versions: dict[str, int] = {}
    for entry in (each for holder in (model, *model.functions) for each in holder.opset_import):
        entry.domain = "" if entry.domain in OWN_DOMAIN else entry.domain
        entry.version = versions.setdefault(entry.domain, entry.version)


def _densify(model: onnx.ModelProto) -> None:
    """onnx-ir has no sparse tensors, and the runtimes make them dense anyway."""
    holders: list[Any] = [model.graph, *model.functions]
    while holders:
        holder = holders.pop()
        if sparse := getattr(holder, "sparse_initializer", None):
            holder.initializer.extend(map(_dense, sparse))
            del sparse[:]
        for attribute in (each for node in holder.node for each in node.attribute):
            holders += [attribute.g] if attribute.HasField("g") else attribute.graphs
            if attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    if math.prod(sparse.dims) * values.itemsize >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"the sparse tensor {sparse.values.name} would take more than 2 GB")
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim > 1 else places] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _take_map_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    taken = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            taken[info.name] = copy.deepcopy(info.type)
            info.ClearField("type")
    return taken


def _order_inputs(graph: ir.Graph, described: Model) -> None:
    """An initializer that is also an input is either a weight, or an input that each call has a value for."""
    optional = [
        graph.initializers.pop(str(port.name)) for port in described.inputs if port.default is not None
    ]
    required = [each for each in graph.inputs if not each.is_initializer() and each not in optional]
    for value in optional:
        value.const_value = None
    graph.inputs.clear()
    graph.inputs.extend([*required, *optional])


def fix_sizes(model: ir.Model, described: Model, sizes: Mapping[str, int]) -> None:
    """Fixes the sizes of the inputs alone. A file's inner shapes may be stale, and a runtime acts on them."""
    for value, (name, kind) in zip(model.graph.inputs, tensor_inputs(described).items(), strict=False):
        if kind.shape != ANY_SHAPE:
            value.shape = ir.Shape(
                size
                if isinstance(size, int)
                else sizes.get(own_symbol(name, axis), sizes.get(str(size), str(size)))
                for axis, size in enumerate(kind.shape)
            )


def _pair(graph: ir.Graph, described: Graph) -> None:
    """Pairs each node with the Model's, by place in the file, and adds types that only the Model knows."""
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
            graph.outputs[index] = twin = result_like(value, "copy")
            graph.append(ir.node("Identity", [value], outputs=[twin]))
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
