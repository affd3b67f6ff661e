"""Applies the table of known issues to a graph that is about to be exported to ONNX."""

import functools
from typing import Any

import torch
from torch import fx

from compilespec.core.diagnostics import SpecError, error
from compilespec.graphs.known_issues import EXPORTER, OperatorCall, issues_at
from compilespec.graphs.known_issues.calls import name_in_table
from compilespec.graphs.known_issues.table import BOTH, LOSES_NAN, Issue
from compilespec.graphs.torch.exporting import remedies
from compilespec.graphs.torch.operators import op_name, replace_with
from compilespec.model.graph import TensorType
from compilespec.model.shapes.symbols import parse_size
from compilespec.runtime.torch.graph import graph_modules, value_of
from compilespec.runtime.torch.private import schema_of


def mend(module: fx.GraphModule) -> None:
    for inner in graph_modules(module):
        pending: list[tuple[fx.Node, tuple[Issue, ...]]] = [
            (node, ()) for node in reversed(inner.graph.nodes)
        ]
        while pending:
            node, applied = pending.pop()
            issues = [issue for issue in _issues(node) if issue not in applied]
            if refused := next(
                (issue for issue in issues if issue.remedy == "torch" and EXPORTER in issue.where), None
            ):
                raise SpecError(error("export-failed", f"{op_name(node)}: {EXPORTER} {refused.fault}"))
            if issue := next((each for each in issues if each.remedy not in ("torch", LOSES_NAN)), None):
                rewrite = functools.partial(getattr(remedies, issue.remedy), node.target)
                pending += ((new, (*applied, issue)) for new in reversed(replace_with(node, rewrite)))


def _issues(node: fx.Node) -> list[Issue]:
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
    call = OperatorCall(
        name_in_table(op_name(node)), {name: described(each) for name, each in given.items()}, described(node)
    )
    return list(issues_at(call, EXPORTER, *BOTH))
