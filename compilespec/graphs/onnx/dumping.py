"""Names, cleans and validates a dumped ONNX graph, whichever format it came from."""

import re

import onnx
import onnx_ir as ir

from compilespec.graphs.names import DumpFile, is_users_trace, make_unique
from compilespec.graphs.onnx.graph import STACK_TRACE, hollow, to_proto, values_in
from compilespec.graphs.onnx.pipeline import apply_passes
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime.calls import default_of

# Of the rest, `fx_node` spells out devices, and others hold names that are no longer in the graph.
_MODULE_METADATA = ("namespace", "pkg.torch.onnx.class_hierarchy", "pkg.torch.onnx.name_scopes")
_FOLDER = re.compile(r'(?<=File ").*[/\\](?=[^/\\]*", line )')


def build_dump(model: ir.Model, file: DumpFile) -> ir.Model:
    """Makes the dump of a model that was ONNX already, which it uses up."""
    input_set, names, keep_traces = file.input_set, file.names, file.samples is not None
    for value, port in zip(model.graph.inputs, input_set.model.inputs, strict=True):
        if port.name in input_set.shapes:
            value.shape = ir.Shape(input_set.shapes[port.name])
    recorded = [value.shape for value in model.graph.outputs]
    graph = (model := apply_passes(model, "file", "dump", quantize=file.quantize)).graph
    for value, shape in zip(graph.outputs, recorded, strict=True):
        if shape is not None and (value.shape is None or len(value.shape) == len(shape)):
            sizes = zip(value.shape or [None] * len(shape), shape, strict=True)
            value.shape = ir.Shape(
                found if _is_known(found) else size if isinstance(size, int) else _renamed(size, input_set)
                for found, size in sizes
            )
    for value, port in zip(graph.inputs, input_set.model.inputs, strict=True):
        if port.default is not None and value.dtype:
            value.const_value = ir.tensor(default_of(port).astype(value.dtype.numpy()), name=value.name)
            graph.register_initializer(value)
    ports = zip((*graph.inputs, *graph.outputs), map(str, (*names.inputs, *names.outputs)), strict=True)
    weights = {each: name for name, each in graph.initializers.items() if not each.is_graph_input()}
    rename(graph, dict(ports), weights)
    drop_metadata(model, keep_traces)
    if not keep_traces:
        model.doc_string = None
        model.metadata_props.clear()
    require_valid(ir.external_data.load_to_model(model))
    return model


def _is_known(size: int | ir.SymbolicDim | None) -> bool:
    """Shape inference makes up a name for a size that it cannot tell."""
    return isinstance(size, int) or not (size is None or (size.value or "unk__").startswith("unk__"))


def _renamed(size: ir.SymbolicDim, input_set: InputSet) -> int | str | None:
    name = size.value or ""
    return input_set.sizes.get(name, input_set.dimension_names.get(name, size.value))


def require_valid(model: ir.Model) -> None:
    """Runs ONNX's checker, but allows ONNX Runtime's own ops and ports of unknown rank, as runtimes do."""
    copy, opset = hollow(model), model.opset_imports.get("", 1)
    for node in (each for each in copy.graph.all_nodes() if not each.domain):
        if not onnx.defs.has(node.op_type, opset):
            node.domain, copy.opset_imports["com.microsoft"] = "com.microsoft", 1
    onnx.shape_inference.infer_shapes(to_proto(copy), check_type=True, strict_mode=True)
    for port in (*copy.graph.inputs, *copy.graph.outputs):
        if port.shape is None and port.type is not None:
            port.shape = ir.Shape([])
    onnx.checker.check_model(to_proto(copy))


def rename(graph: ir.Graph, ports: dict[ir.Value, str], weights: dict[ir.Value, str]) -> None:
    """Inputs and outputs have the first claim to a name, then weights, then all other values."""
    weight_names = make_unique(list(weights.values()), taken=ports.values())
    chosen = ports | dict(zip(weights, weight_names, strict=True))
    others = [value for value in values_in(graph) if value.name and value not in chosen]
    other_names = make_unique([str(value.name) for value in others], taken=chosen.values())
    chosen.update(zip(others, other_names, strict=True))

    initializers = list(graph.initializers.values())
    graph.initializers.clear()  # it is keyed by name
    for value, name in chosen.items():
        value.name = name
    for value in initializers:
        graph.register_initializer(value)
    nodes = list(graph.all_nodes())
    for node, name in zip(nodes, make_unique([node.name or node.op_type for node in nodes]), strict=True):
        node.name = name


def drop_metadata(model: ir.Model, keep_traces: bool) -> None:
    holders: list[ir.Graph | ir.Node | ir.Value] = [*model.graphs(), *model.graph.all_nodes()]
    for holder in (*holders, *values_in(model.graph)):
        holder.doc_string = None
        has_trace = keep_traces and is_users_trace(holder.metadata_props.get(STACK_TRACE, ""))
        kept = (*_MODULE_METADATA, STACK_TRACE) if has_trace else _MODULE_METADATA
        for key in holder.metadata_props.keys() - kept:
            del holder.metadata_props[key]
        if has_trace and STACK_TRACE in holder.metadata_props:
            holder.metadata_props[STACK_TRACE] = _FOLDER.sub("", holder.metadata_props[STACK_TRACE])
