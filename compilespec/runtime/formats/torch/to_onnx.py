"""Exports a prepared program to ONNX."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from torch import fx
from torch.export import ExportedProgram

from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.formats.onnx.optimising import tidy
from compilespec.runtime.formats.onnx.saving import write_group
from compilespec.runtime.formats.torch.graph import (
    Draft,
    all_nodes,
    graph_modules,
    results,
    user_inputs,
    value_of,
)
from compilespec.runtime.formats.torch.operators import loosen_views
from compilespec.runtime.formats.torch.private import FakeTensorMode, detect_fake_mode
from compilespec.runtime.formats.torch.shapes import renew_sizes
from compilespec.runtime.noise import quietly, reason

_OPSET = 20
_BFLOAT16_OPSET = 22  # the first in which convolution, pooling and the like take bfloat16


def to_onnx(program: ExportedProgram, dimension_names: Mapping[str, str] | None = None) -> onnx_ir.Model:
    """`dimension_names` renames symbols: `{"s43": "batch"}`. The result is not tidied yet."""
    try:
        with quietly():
            draft = Draft(program)
            renew_sizes(draft, {})
            loosen_views(draft.module)
            _return_numbers_as_tensors(draft)
            _state_missing_bounds(draft)
            _settle_attention_layout(draft)
            _zero_masked_attention_rows(draft)
            _copy_transposed_vectors(draft)
            exported = torch.onnx.export(
                draft.finish(), opset_version=_opset(program), optimize=False, verbose=False
            )
    except Exception as exception:
        raise SpecError(
            error("export-failed", f"torch cannot export this graph to ONNX: {reason(exception)}")
        ) from exception
    model: onnx_ir.Model = exported.model  # type: ignore[union-attr]
    if dimension_names:
        _rename_dimensions(model, dimension_names)
    return model


def save_group(program: ExportedProgram, path: Path) -> None:
    """As the file that a backend is given."""
    inputs, outputs = user_inputs(program), results(program.graph)
    for node in (*inputs, *outputs):
        if isinstance(value := value_of(node), torch.Tensor) and value.is_complex():
            # The exporter would silently make it a real tensor with one more axis.
            raise SpecError(
                error("export-failed", f"{node.name} is complex, which ONNX backends cannot take")
            )
    model = to_onnx(program)
    with quietly():
        tidy(model, for_backend=True)
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        message = "a value that enters or leaves this group, such as a tensor subclass, is no ONNX tensor"
        raise SpecError(error("export-failed", message))
    write_group(model, path)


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


def _settle_attention_layout(draft: Draft) -> None:
    """The exporter's two traces can disagree on the layout of attention's result, and then a view fails."""
    aten = torch.ops.aten
    for module in graph_modules(draft.module):
        for node in module.graph.find_nodes(
            op="call_function", target=aten.scaled_dot_product_attention.default
        ):
            with module.graph.inserting_after(node):
                copy = module.graph.call_function(
                    aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
                )
            copy.meta = dict(node.meta)
            node.replace_all_uses_with(copy, delete_user_cb=lambda user, copy=copy: user is not copy)


def _zero_masked_attention_rows(draft: Draft) -> None:
    """torch gives zeros for a query that may see no key, as under left padding. The exporter does not."""
    aten = torch.ops.aten
    for module in graph_modules(draft.module):
        graph = module.graph
        for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
            mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            if mask is None:
                continue
            users = list(node.users)
            with graph.inserting_before(node.next):
                if value_of(mask).dtype is not torch.bool:
                    mask = _call_beside(node, aten.ne.Scalar, mask, -math.inf)
                sees_a_key = _call_beside(node, aten.any.dim, mask, -1, True)
                is_blind = _call_beside(node, aten.logical_not.default, sees_a_key)
                result = _call_beside(node, aten.masked_fill.Scalar, node, is_blind, 0)
            for user in users:
                user.replace_input_with(node, result)


def _call_beside(neighbour: fx.Node, op: Any, *args: Any) -> fx.Node:
    node = neighbour.graph.call_function(op, args)
    node.meta = {**neighbour.meta, "val": op(*map(value_of, args))}
    return node


def _copy_transposed_vectors(draft: Draft) -> None:
    """The exporter's `t` of a vector is the vector itself, which it then renames, even if it is a weight."""
    for module in graph_modules(draft.module):
        for node in list(module.graph.nodes):
            if node.target is torch.ops.aten.t.default and value_of(node).dim() < 2:
                node.target = torch.ops.aten.clone.default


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
