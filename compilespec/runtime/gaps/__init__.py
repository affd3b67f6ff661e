"""What a backend cannot take, or gets wrong. It needs no framework, so `validate` and `plan` know it too."""

from collections.abc import Iterator

from compilespec.model.graph import Graph, Node
from compilespec.runtime.gaps.calls import Call, call_of
from compilespec.runtime.gaps.table import EXPORTER, GAPS, Gap

__all__ = ["EXPORTER", "Call", "Gap", "gaps_at", "gaps_of"]

_THROUGH_THE_EXPORTER = ("onnxruntime", "openvino")
_PLACES = {place for gap in GAPS for place in gap.where}
_BY_OP: dict[str, list[Gap]] = {}
for _gap in GAPS:
    for _op in _gap.ops.split() or [""]:
        _BY_OP.setdefault(_op, []).append(_gap)


def gaps_at(call: Call, *places: str) -> Iterator[Gap]:
    for gap in (*_BY_OP.get("", ()), *_BY_OP.get(call.op, ())):
        if any(place in gap.where for place in places) and gap.when(call):
            yield gap


def gaps_of(backend: str, graph: Graph, node: Node) -> Iterator[Gap]:
    places: tuple[str, ...] = (backend, EXPORTER) if backend in _THROUGH_THE_EXPORTER else (backend,)
    if node.is_onnx:  # No exporter is involved, and ONNX Runtime is the reference.
        places = () if backend == "onnxruntime" else (backend,)
    if backend in _PLACES and not node.is_bookkeeping:
        yield from gaps_at(call_of(graph, node), *places)
