"""Turns a program into an ONNX model with the chosen names, and with its weights as they were traced."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.input_sets import InputSet
from compilespec.runtime.formats.names import Names, make_unique
from compilespec.runtime.formats.onnx.optimising import fold_transposes, tidy
from compilespec.runtime.formats.torch.graph import results, user_inputs, value_of
from compilespec.runtime.formats.torch.saving.metadata import is_users_trace
from compilespec.runtime.formats.torch.shapes import SYMBOLIC
from compilespec.runtime.formats.torch.to_onnx import to_onnx
from compilespec.runtime.noise import reason

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
# Of the rest, `fx_node` spells out devices, and others hold names that are no longer in the graph.
_MODULE_METADATA = ("namespace", "pkg.torch.onnx.class_hierarchy", "pkg.torch.onnx.name_scopes")
_FOLDER = re.compile(r'(?<=File ").*[/\\](?=[^/\\]*", line )')
_CARRIER = "pkg.torch.onnx.original_node_name"
_TRY_PT2 = "dump to .pt2, which can hold whatever torch traces"


def build_onnx(program: ExportedProgram, input_set: InputSet, names: Names, keep_traces: bool) -> ir.Model:
    try:
        model = to_onnx(program, input_set.dimension_names)
    except SpecError as refusal:
        raise SpecError(replace(each, hint=_TRY_PT2) for each in refusal.diagnostics) from refusal.__cause__
    graph = model.graph
    traced_names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    weights = {
        value: traced_names.get(value.metadata_props.get(_CARRIER, "")) or str(value.name)
        for value in graph.initializers.values()
    }
    inputs = _name_inputs(graph, program, input_set, names)
    with _as_inputs(graph, list(weights)):
        tidy(model, for_backend=False)
        _check(model)
    weights = {value: name for value, name in weights.items() if value.is_initializer()}
    fold_transposes(weights)
    _rename(graph, inputs | _name_outputs(graph, program, names), weights)
    _drop_metadata(model, keep_traces)
    return model


@contextlib.contextmanager
def _as_inputs(graph: ir.Graph, weights: list[ir.Value]) -> Iterator[None]:
    """Hide the weights' values. Folding them would lose their names, and store tied ones twice."""
    tensors = [weight.const_value for weight in weights]
    input_count = len(graph.inputs)
    for weight in weights:
        del graph.initializers[str(weight.name)]
        weight.const_value = None
        graph.inputs.append(weight)
    yield
    while len(graph.inputs) > input_count:
        graph.inputs.pop()
    for weight, tensor in zip(weights, tensors, strict=True):
        if weight.uses() or weight.is_graph_output():
            weight.const_value = tensor
            graph.register_initializer(weight)


def _check(model: ir.Model) -> None:
    try:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as fault:
        message = f"torch exports this graph as ONNX that is not valid: {reason(fault)}"
        raise SpecError(error("export-failed", message, hint=_TRY_PT2)) from fault


def _name_inputs(
    graph: ir.Graph, program: ExportedProgram, input_set: InputSet, names: Names
) -> dict[ir.Value, str]:
    """Also names the dimensions that follow from others, such as `2*s0`."""
    # The exporter leaves out an argument that was frozen in tracing.
    ports = zip(input_set.model.inputs, user_inputs(program), names.inputs, strict=True)
    exported = [(port, name) for port, node, name in ports if _is_variable(value_of(node))]
    for value, (port, _) in zip(graph.inputs, exported, strict=True):
        shape = input_set.shapes.get(str(port.name))
        if shape is not None and value.shape is not None:
            value.shape = ir.Shape([*shape, *value.shape[len(shape) :]])  # a complex input has one axis more
    return {value: name for value, (_, name) in zip(graph.inputs, exported, strict=True)}


def _name_outputs(graph: ir.Graph, program: ExportedProgram, names: Names) -> dict[ir.Value, str]:
    pairs = zip(results(program.graph), program.graph_signature.output_specs, strict=True)
    returned = [value_of(result) for result, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
    # The exporter leaves out None and text.
    wanted = [
        name
        for value, name in zip(returned, names.outputs, strict=True)
        if _is_variable(value) or isinstance(value, int | float)
    ]
    if len(wanted) != len(graph.outputs):
        message = "ONNX cannot hold this model's outputs: one consists of several tensors, as a subclass may"
        raise SpecError(error("export-failed", message, hint=_TRY_PT2))
    taken = [*names.inputs, *filter(None, wanted)]
    constants = iter(make_unique(["constant"] * wanted.count(None), taken=taken))
    for index, value in enumerate(graph.outputs):
        if value.producer() is None:  # a constant, which keeps its own name
            copy = ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)])
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]
    return {value: name or next(constants) for value, name in zip(graph.outputs, wanted, strict=True)}


def _is_variable(value: object) -> bool:
    return isinstance(value, (torch.Tensor, *SYMBOLIC))


def _rename(graph: ir.Graph, ports: dict[ir.Value, str], weights: dict[ir.Value, str]) -> None:
    """Inputs and outputs have the first claim to a name, then weights, then all other values."""
    weight_names = make_unique(list(weights.values()), taken=ports.values())
    chosen = ports | dict(zip(weights, weight_names, strict=True))
    others = [value for value in _values(graph) if value.name and value not in chosen]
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


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    for inner in (graph, *graph.subgraphs()):
        yield from (*inner.inputs, *inner.initializers.values())
        yield from (value for node in inner for value in node.outputs)


def _drop_metadata(model: ir.Model, keep_traces: bool) -> None:
    model.producer_version = torch.__version__.partition("+")[0]  # the rest names the build's device
    holders: list[ir.Graph | ir.Node | ir.Value] = [*model.graphs(), *model.graph.all_nodes()]
    for holder in (*holders, *_values(model.graph)):
        holder.doc_string = None
        has_trace = keep_traces and is_users_trace(holder.metadata_props.get(_STACK_TRACE, ""))
        kept = (*_MODULE_METADATA, _STACK_TRACE) if has_trace else _MODULE_METADATA
        for key in holder.metadata_props.keys() - kept:
            del holder.metadata_props[key]
        if has_trace and _STACK_TRACE in holder.metadata_props:
            holder.metadata_props[_STACK_TRACE] = _FOLDER.sub("", holder.metadata_props[_STACK_TRACE])
