"""Where a value is really used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from compilespec.model.effects import is_view
from compilespec.model.graph import GETITEM, Graph, Node, Ref, flatten

_COPIES = ("clone", "_to_copy", "lift_fresh_copy", "detach_")


@dataclass(frozen=True)
class Use:
    node: Node
    enclosing: tuple[Node, ...]  # the calls whose subgraphs hold it


def walk_uses(graph: Graph, enclosing: tuple[Node, ...] = ()) -> Iterator[tuple[Graph, Use]]:
    for node in graph.operators:
        yield graph, Use(node, enclosing)
        for subgraph in node.subgraphs:
            yield from walk_uses(subgraph, (*enclosing, node))


class UseTracer:
    """Finds the operators that compute with a value: past views and copies, and inside subgraphs."""

    def __init__(self, graph: Graph, enclosing: tuple[Node, ...]) -> None:
        self._enclosing = enclosing
        self._returned = {leaf.name for leaf in flatten(graph.outputs) if isinstance(leaf, Ref)}
        self._users: dict[str, list[Node]] = defaultdict(list)
        self._inner: dict[str, list[UseTracer]] = {}
        for node in graph.nodes:
            for name in node.inputs:
                self._users[name].append(node)
            if node.subgraphs:
                self._inner[node.name] = [UseTracer(inner, (*enclosing, node)) for inner in node.subgraphs]

    def uses_of(self, value: str) -> list[Use]:
        uses: list[Use] = []
        pending = [value]
        while pending:
            name = pending.pop()
            for node in self._users[name]:
                only_moves = (
                    node.target == GETITEM or is_view(node) or node.op.removeprefix("aten::") in _COPIES
                )
                if only_moves and node.inputs[0] == name:
                    pending.append(node.name)
                if node.subgraphs:
                    uses += self._uses_inside(node, name)
                elif not node.is_bookkeeping and (not only_moves or node.name in self._returned):
                    uses.append(Use(node, self._enclosing))
        return uses

    def _uses_inside(self, call: Node, name: str) -> Iterator[Use]:
        """A call's last arguments are its subgraphs' inputs."""
        operands = [leaf.name for leaf in call.leaves if isinstance(leaf, Ref)]
        for subgraph, tracer in zip(call.subgraphs, self._inner[call.name], strict=True):
            for operand, inner_name in zip(reversed(operands), reversed(subgraph.inputs), strict=False):
                if operand == name:
                    yield from tracer.uses_of(inner_name)
