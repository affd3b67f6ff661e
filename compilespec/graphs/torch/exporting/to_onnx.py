"""Exports a prepared program to ONNX."""

import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir
import torch
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.onnx.graph import ADDRESS, STACK_TRACE
from compilespec.graphs.onnx.pipeline import write_group
from compilespec.graphs.torch.exporting.assertions import keep_assertions
from compilespec.graphs.torch.exporting.rewrites import mend
from compilespec.graphs.torch.operators import loosen_views, origin_of
from compilespec.graphs.torch.shapes import renew_sizes
from compilespec.model.uses import Use
from compilespec.runtime.libraries import failing_as, quietly
from compilespec.runtime.torch.graph import Draft, all_nodes, results, user_inputs, value_of
from compilespec.runtime.torch.private import FakeTensorMode, detect_fake_mode, export_to_onnx

_OPSET = 20
_BFLOAT16_OPSET = 22  # the first in which convolution, pooling and the like take bfloat16


def to_onnx(program: ExportedProgram, dimension_names: Mapping[str, str] | None = None) -> onnx_ir.Model:
    """Exports a program, and applies no pass. `dimension_names` renames symbols: `{"s43": "batch"}`."""
    with failing_as("export-failed", "torch cannot export this graph to ONNX"), quietly():
        draft = Draft(program)
        renew_sizes(draft, {})
        loosen_views(draft.module)
        mend(draft.module)
        assertions = keep_assertions(draft.module.graph)
        _write_addresses(draft)
        _return_numbers_as_tensors(draft)
        model: onnx_ir.Model = export_to_onnx(draft.finish(), _opset(program))
    _read_addresses(model)
    for node in model.graph if assertions else ():
        if node.op_type == "Gather" and (message := assertions.get(node.metadata_props.get(ADDRESS, ""))):
            node.name = f"assertion failed: {message}"  # A runtime's error gives the name.
    if dimension_names:
        _rename_dimensions(model, dimension_names)
    return model


def save_group(program: ExportedProgram, path: Path) -> None:
    """Writes a group as the ONNX file that a backend is given."""
    inputs, outputs = user_inputs(program), results(program.graph)
    for node in (*inputs, *outputs):
        if isinstance(value := value_of(node), torch.Tensor) and value.is_complex():
            # The exporter would silently make it a real tensor with one more axis.
            raise SpecError(
                error("export-failed", f"{node.name} is complex, which ONNX backends cannot take")
            )
    model = to_onnx(program)
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        message = "a value that enters or leaves this group, such as a tensor subclass, is no ONNX tensor"
        raise SpecError(error("export-failed", message))
    with quietly():
        write_group(model, path, "exported")


def _write_addresses(draft: Draft) -> None:
    """A stack trace is all of ours that the exporter hands on to each node that it makes of an operator."""
    for node in all_nodes(draft.module):
        if origin := origin_of(node):
            address = Use(origin.operator, origin.enclosing).address
            node.meta = node.meta | {"stack_trace": f"{node.meta.get('stack_trace') or ''}{ADDRESS}{address}"}


def _read_addresses(model: onnx_ir.Model) -> None:
    for properties in (node.metadata_props for node in model.graph.all_nodes()):
        if ADDRESS in properties.get(STACK_TRACE, ""):
            properties[STACK_TRACE], _, properties[ADDRESS] = properties[STACK_TRACE].rpartition(ADDRESS)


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


def _opset(program: ExportedProgram) -> int:
    values = map(value_of, all_nodes(program.graph_module))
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
