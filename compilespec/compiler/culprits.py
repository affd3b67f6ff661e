"""Finds the operators that a backend gets wrong, by giving it ever narrower ranges of the graph."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from compilespec.model.graph import Node
from compilespec.model.plan import Plan
from compilespec.model.wording import any_layer

IsWrong = Callable[[Sequence[Node]], bool]  # with only these operators on the backend


class Guilty(NamedTuple):
    node: Node
    among: Sequence[Node]  # the shortest range that is wrong. It ends with the node, and may be that alone.


def compiled_operators(plan: Plan) -> list[Node]:
    return [each for each in plan.graph.operators if not (each.name in plan.left_out or each.is_bookkeeping)]


def find_guilty(operators: Sequence[Node], is_wrong: IsWrong) -> Iterator[Guilty]:
    """Goes on until the rest are right. With none of them on the backend, the result must be."""
    rest, places = list(operators), set[tuple[str, str]]()
    while rest and is_wrong(rest):
        # A backend that gets one operator wrong often gets its twins in the other layers wrong too.
        twins = (each for each in rest if (each.op, any_layer(each.module)) in places)
        twin = next((each for each in twins if is_wrong([each])), None)
        found = Guilty(twin, [twin]) if twin else _in_shortest_range(rest, is_wrong)
        yield found
        rest = [each for each in rest if each is not found.node]
        places.update([(found.node.op, any_layer(found.node.module))] if found.node.module else ())


def _in_shortest_range(operators: Sequence[Node], is_wrong: IsWrong) -> Guilty:
    """Finds the shortest wrong prefix, and then the shortest wrong suffix of that."""
    end = bisect.bisect_left(range(len(operators)), True, 1, key=lambda n: is_wrong(operators[:n]))
    if is_wrong([last := operators[end - 1]]):
        return Guilty(last, [last])
    start = bisect.bisect_left(range(end), True, 1, key=lambda n: not is_wrong(operators[n:end])) - 1
    return Guilty(last, operators[start:end])
