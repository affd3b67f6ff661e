"""What a backend cannot take, or gets wrong. It needs no framework, so `validate` and `plan` know it too."""

from collections.abc import Iterator

from compilespec.graphs.known_issues.calls import OperatorCall, call_of
from compilespec.graphs.known_issues.table import EXPORTER, KNOWN_ISSUES, Issue
from compilespec.model.graph import Graph, Node

__all__ = ["EXPORTER", "Issue", "OperatorCall", "issues_at", "issues_of"]

_THROUGH_THE_EXPORTER = ("onnxruntime", "openvino")
_PLACES = {place for issue in KNOWN_ISSUES for place in issue.where}
_BY_OP: dict[str, list[Issue]] = {}
for _issue in KNOWN_ISSUES:
    for _op in _issue.ops.split() or [""]:
        _BY_OP.setdefault(_op, []).append(_issue)


def issues_at(call: OperatorCall, *places: str) -> Iterator[Issue]:
    for issue in (*_BY_OP.get("", ()), *_BY_OP.get(call.op, ())):
        if any(place in issue.where for place in places) and issue.when(call):
            yield issue


def issues_of(backend: str, graph: Graph, node: Node) -> Iterator[Issue]:
    places: tuple[str, ...] = (backend, EXPORTER) if backend in _THROUGH_THE_EXPORTER else (backend,)
    if node.is_onnx:  # No exporter is involved, and ONNX Runtime is the reference.
        places = () if backend == "onnxruntime" else (backend,)
    if backend in _PLACES and not node.is_bookkeeping:
        yield from issues_at(call_of(graph, node), *places)
    elif node.op.startswith("aten::_assert"):  # The rows that are about every op are about computing.
        yield from (each for each in issues_at(call_of(graph, node), *places) if each.ops)
