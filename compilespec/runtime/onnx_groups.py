"""Writes a fusion group as the ONNX file that a backend is given."""

from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules.common import _no_op
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.noise import quietly
from compilespec.runtime.onnx_export import to_onnx
from compilespec.runtime.programs import results, user_inputs, value_of


def save_group(program: ExportedProgram, path: Path) -> None:
    """Inputs and outputs are named by their position."""
    inputs, outputs = user_inputs(program), results(program.graph)
    for node in (*inputs, *outputs):
        if isinstance(value := value_of(node), torch.Tensor) and value.is_complex():
            # The exporter would silently make it a real tensor with one more axis.
            raise SpecError(
                error("export-failed", f"{node.name} is complex, which ONNX backends cannot take")
            )
    model = to_onnx(program)
    with quietly():
        _optimise(model)
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        message = "a value that enters or leaves this group, such as a tensor subclass, is no ONNX tensor"
        raise SpecError(error("export-failed", message))
    for index, value in enumerate(graph.inputs):
        value.name = f"input:{index}"
    for index, value in enumerate(graph.outputs):
        # An output may be an input, a weight or another output, and one value has only one name.
        copy = onnx_ir.val(f"output:{index}", type=value.type, shape=value.shape)
        graph.append(onnx_ir.node("Identity", [value], outputs=[copy], name=f"output:{index}"))
        graph.outputs[index] = copy
    _generate_empty_weights(graph)
    onnx_ir.save(model, path, external_data="weights.bin")


def _optimise(model: onnx_ir.Model) -> None:
    """As the exporter would, less the rules that take the epsilon of `x + 1e-9` for zero and delete it."""
    rules = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _no_op.rules]
    passes.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.RewritePass(rules)(model)
        passes.RemoveUnusedNodesPass()(model)
    onnx_ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _generate_empty_weights(graph: onnx_ir.Graph) -> None:
    """OpenVINO reads a stored tensor of a shape like [0, 3] as a scalar."""
    for weight in list(graph.initializers.values()):
        tensor = weight.const_value
        if tensor is None or tensor.size or len(tensor.shape) < 2:
            continue
        shape = onnx_ir.node("Constant", [], {"value_ints": list(tensor.shape.numpy())})
        zero = onnx_ir.tensor([0], dtype=tensor.dtype)
        empty = onnx_ir.node("ConstantOfShape", shape.outputs, {"value": zero})
        graph.insert_before(graph[0], [shape, empty])
        weight.replace_all_uses_with(empty.outputs[0])
        del graph.initializers[str(weight.name)]
