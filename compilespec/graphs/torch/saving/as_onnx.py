"""Turns a program into an ONNX model with the chosen names, and with its weights as they were traced."""

from dataclasses import replace

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.names import DumpFile, Names, make_unique
from compilespec.graphs.onnx.dumping import drop_metadata, rename, require_valid
from compilespec.graphs.onnx.graph import fix_names
from compilespec.graphs.onnx.guards import enforce
from compilespec.graphs.onnx.pipeline import apply_passes
from compilespec.graphs.torch.exporting.to_onnx import to_onnx
from compilespec.graphs.torch.shapes import SYMBOLIC
from compilespec.model.shapes.input_sets import InputSet
from compilespec.runtime.libraries import reason
from compilespec.runtime.torch.graph import results, user_inputs, value_of

_CARRIER = "pkg.torch.onnx.original_node_name"
_TRY_PT2 = "dump to .pt2, which can hold whatever torch traces"


def build_onnx(program: ExportedProgram, file: DumpFile) -> ir.Model:
    input_set, names = file.input_set, file.names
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
    apply_passes(model, "exported", "dump", quantize=file.quantize)
    if file.guards:
        enforce(graph, list(inputs), input_set, file.guards)
        fix_names(model)
    _check(model)
    weights = {value: name for value, name in weights.items() if value.is_initializer()}
    rename(graph, inputs | _name_outputs(graph, program, names), weights)
    drop_metadata(model, keep_traces=file.samples is not None)
    model.producer_version = torch.__version__.partition("+")[0]  # the rest names the build's device
    return model


def _check(model: ir.Model) -> None:
    try:
        require_valid(model)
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
