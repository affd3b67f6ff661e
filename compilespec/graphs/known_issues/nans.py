"""Finds the inputs whose NaN a backend could turn into a number."""

from collections.abc import Container

from compilespec.graphs.known_issues import issues_of
from compilespec.graphs.known_issues.table import LOSES_NAN
from compilespec.model.graph import Graph, Model, Node, TensorType
from compilespec.model.wording import describe_node

_TESTS = ("isnan", "isfinite", "nan_to_num", "imputer")
_FILLS = ("where", "masked_fill", "nan_to_num", "imputer")


def inputs_that_lose_nan(backend: str, model: Model, left_out: Container[str]) -> dict[str, str]:
    """Gives the first operator that would lose it, for each such input.

    A model that tests for NaN takes missing values, so a NaN is followed only until it may be filled in.
    """
    graph, found = model.graph, dict[str, str]()
    reached = {str(port.name): {str(port.name)} for port in model.inputs if _may_hold_nan(port.type)}
    fills = _FILLS if reached and any(map(_tests_for_nan, graph.operators)) else ()
    for node in graph.nodes:
        if not (sources := set().union(*(reached.get(name, ()) for name in node.inputs)) - found.keys()):
            continue
        if node.name not in left_out and (losing := _losing(backend, graph, node)):
            found |= dict.fromkeys(sorted(sources), describe_node(losing))
        elif _bare(node) not in fills and not node.is_bookkeeping:
            kind = graph.types.get(node.name)
            reached[node.name] = sources if kind is None or _may_hold_nan(kind) else set()
    return found


def _losing(backend: str, graph: Graph, node: Node) -> Node | None:
    inside = [(graph, node), *(each for inner in node.subgraphs for each in inner.walk())]
    return next(
        (pair[1] for pair in inside if any(each.remedy == LOSES_NAN for each in issues_of(backend, *pair))),
        None,
    )


def _may_hold_nan(kind: object) -> bool:
    return isinstance(kind, TensorType) and "float" in kind.dtype


def _tests_for_nan(node: Node) -> bool:
    is_with_itself = _bare(node) in ("ne", "eq", "equal") and node.leaves[:1] == node.leaves[1:]
    return is_with_itself or _bare(node) in _TESTS


def _bare(node: Node) -> str:
    return node.op.rpartition("::")[2].lower().removesuffix("_")
