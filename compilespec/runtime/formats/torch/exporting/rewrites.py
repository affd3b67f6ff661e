"""Applies the table of gaps to a graph that is about to be exported to ONNX."""

import functools
from typing import Any

import torch
from torch import fx

from compilespec.core.diagnostics import SpecError, error
from compilespec.model.graph import TensorType
from compilespec.model.shapes.symbols import parse_size
from compilespec.runtime.formats.torch.exporting import remedies
from compilespec.runtime.formats.torch.graph import graph_modules, value_of
from compilespec.runtime.formats.torch.operators import op_name, replace_with
from compilespec.runtime.formats.torch.private import schema_of
from compilespec.runtime.gaps import EXPORTER, Call, Gap, gaps_at
from compilespec.runtime.gaps.calls import short_name
from compilespec.runtime.gaps.table import BOTH


def mend(module: fx.GraphModule) -> None:
    for inner in graph_modules(module):
        pending: list[tuple[fx.Node, tuple[Gap, ...]]] = [(node, ()) for node in reversed(inner.graph.nodes)]
        while pending:
            node, applied = pending.pop()
            gaps = [gap for gap in _gaps(node) if gap not in applied]
            if refused := next(
                (gap for gap in gaps if gap.remedy == "torch" and EXPORTER in gap.where), None
            ):
                raise SpecError(error("export-failed", f"{op_name(node)}: {EXPORTER} {refused.fault}"))
            if gap := next((each for each in gaps if each.remedy not in ("torch", "note")), None):
                rewrite = functools.partial(getattr(remedies, gap.remedy), node.target)
                pending += ((new, (*applied, gap)) for new in reversed(replace_with(node, rewrite)))


def _gaps(node: fx.Node) -> list[Gap]:
    def described(value: Any) -> Any:
        value = value_of(value)
        if isinstance(value, torch.Tensor):
            return TensorType(described(value.dtype), tuple(map(described, value.shape)))
        if isinstance(value, list | tuple):
            return tuple(map(described, value))
        if isinstance(value, torch.SymInt):
            return parse_size(str(value))
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value

    if not op_name(node) or op_name(node).startswith(("aten::sym_", "aten::_assert")):
        return []
    names = (argument.name for argument in schema_of(node.target).arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    call = Call(
        short_name(op_name(node)), {name: described(each) for name, each in given.items()}, described(node)
    )
    return list(gaps_at(call, EXPORTER, *BOTH))
