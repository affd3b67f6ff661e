"""Exports a prepared program to ONNX."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.noise import quietly, reason
from compilespec.runtime.operators import loosen_views
from compilespec.runtime.programs import Draft, graph_modules, results, user_inputs, value_of
from compilespec.runtime.shapes import renew_sizes

_OPSET = 20
_BFLOAT16_OPSET = 22  # the first in which convolution, pooling and the like take bfloat16


def to_onnx(
    program: ExportedProgram, dimension_names: Mapping[str, str] | None = None, *, optimize: bool = True
) -> onnx_ir.Model:
    """`dimension_names` renames symbols: `{"s43": "batch"}`. Save the result with `onnx_ir.save`."""
    try:
        with quietly():
            draft = Draft(program)
            renew_sizes(draft, {})
            loosen_views(draft.module)
            _return_numbers_as_tensors(draft)
            _state_missing_bounds(draft)
            exported = torch.onnx.export(
                draft.finish(), opset_version=_opset(program), optimize=optimize, verbose=False
            )
    except Exception as exception:
        raise SpecError(
            error("export-failed", f"torch cannot export this graph to ONNX: {reason(exception)}")
        ) from exception
    model: onnx_ir.Model = exported.model  # type: ignore[union-attr]
    if dimension_names:
        _rename_dimensions(model, dimension_names)
    return model


def _return_numbers_as_tensors(draft: Draft) -> None:
    """The exporter fails on an output that is a literal."""
    graph = draft.module.graph
    returned = results(graph)
    for index, value in enumerate(returned):
        if isinstance(value, int | float):
            dtype = torch.tensor(value).dtype
            with graph.inserting_before(graph.output_node()):
                node = graph.call_function(torch.ops.aten.scalar_tensor.default, (value,), {"dtype": dtype})
            with detect_fake_mode([value_of(other) for other in graph.nodes]) or FakeTensorMode():
                node.meta = {"val": torch.empty((), dtype=dtype), "nn_module_stack": {}}
            returned[index] = node
    graph.output_node().args = (tuple(returned),)


def _state_missing_bounds(draft: Draft) -> None:
    """A missing bound of ONNX's Clip is the largest finite number, which would clip an infinity."""
    for module in graph_modules(draft.module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default):
            if value_of(node.args[0]).is_floating_point():
                given = dict(zip(("self", "min", "max"), node.args, strict=False)) | node.kwargs
                low, high = given.get("min"), given.get("max")
                bounds = (-math.inf if low is None else low, math.inf if high is None else high)
                node.args, node.kwargs = (node.args[0], *bounds), {}


def _opset(program: ExportedProgram) -> int:
    values = (value_of(node) for module in graph_modules(program.graph_module) for node in module.graph.nodes)
    has_bfloat16 = any(isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16 for value in values)
    return _BFLOAT16_OPSET if has_bfloat16 else _OPSET


def _rename_dimensions(model: onnx_ir.Model, names: Mapping[str, str]) -> None:
    def rename(size: int | onnx_ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    for graph in model.graphs():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = onnx_ir.Shape([rename(size) for size in value.shape])


def save_group(program: ExportedProgram, path: Path) -> None:
    """Write a fusion group for a backend, with inputs and outputs that are named by their position."""
    for node in (*user_inputs(program), *results(program.graph)):
        if isinstance(value := value_of(node), torch.Tensor) and value.is_complex():
            # The exporter would silently make it a real tensor with one more axis.
            raise SpecError(
                error("export-failed", f"{node.name} is complex, which ONNX backends cannot take")
            )
    model = to_onnx(program)
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(user_inputs(program)), len(results(program.graph))):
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
