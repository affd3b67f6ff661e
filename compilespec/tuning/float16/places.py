"""Groups operators into places, each the same spot in every layer, and names them with selectors.

The search keeps or drops a place as a whole. Which layer overflows depends on the input, so a list of the
operators that overflowed on a few batches does not hold on the next one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from compilespec.graphs.statistics import Operator
from compilespec.model.graph import Node
from compilespec.spec.selectors import Selector
from compilespec.tuning.selectors import fewest_selectors

_NUMBERED = re.compile(r"(.*?)\d+")
_UNWRITABLE = re.compile(r"[\[\]?/\\*]+")  # in a selector's `module`
_FEWEST_REPEATS = 4  # of a line outside any module, for it to count as a loop over layers


@dataclass(frozen=True, eq=False)
class Place:
    selector: Selector
    operators: tuple[Operator, ...]

    @property
    def weights(self) -> int:
        return sum(operator.weights for operator in self.operators)


class Layout:
    """How a model's modules repeat."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        self._operators = operators
        self._classes = {path: name for operator in operators for path, name in operator.node.modules}
        self._parents: set[str] = set()
        self._siblings: dict[str, set[str]] = defaultdict(set)  # by path without the final number
        for path in self._classes:
            for prefix in _prefixes(path):
                self._parents.add(prefix.rpartition(".")[0])
                if numbered := _NUMBERED.fullmatch(prefix):
                    self._siblings[numbered[1]].add(prefix)
        self._layers = {path for stem in self._siblings for path in self._layers_among(stem)}
        self._lines = Counter(_line_of(each.node) for each in operators if not each.node.module)

    def _layers_among(self, stem: str) -> Iterator[str]:
        """`blocks.0` and `blocks.1` are layers, but not `fc1` and `fc2`, nor the steps of an MLP."""
        siblings = self._siblings[stem]
        counts = Counter(self._classes.get(path) for path in siblings)
        is_uniform_list = len(counts) == 1 and (not stem or stem.endswith("."))
        for path in siblings:
            if counts[self._classes.get(path)] > 1 and (is_uniform_list or path in self._parents):
                yield path

    def layer_of(self, node: Node) -> str:
        """Gives the outermost repeated module that holds the node, or else its own module."""
        return next((prefix for prefix in _prefixes(node.module) if prefix in self._layers), node.module)

    def places(self, operators: Iterable[Operator]) -> list[Place]:
        groups: dict[tuple[tuple[str, str], ...], list[Operator]] = defaultdict(list)
        for operator in operators:
            groups[tuple(self._conditions(operator).items())].append(operator)
        return [Place(Selector(**dict(conditions)), tuple(group)) for conditions, group in groups.items()]

    def _conditions(self, operator: Operator) -> dict[str, str]:
        node = operator.node
        in_class = {"op": node.op, **_class_condition(node)}
        if not node.module:
            is_loop = self._lines[_line_of(node)] >= _FEWEST_REPEATS and not operator.weights
            return in_class if is_loop else {"node": node.name}
        # A class such as Linear serves many purposes, which only the path tells apart.
        is_generic = operator.weights or node.modules[-1][1].startswith("torch.") or len(in_class) == 1
        return {**in_class, "module": self._pattern(node.module)} if is_generic else in_class

    def _pattern(self, path: str) -> str:
        segments = []
        for prefix, segment in zip(_prefixes(path), path.split("."), strict=True):
            stem = segment.rstrip("0123456789") + "*" if prefix in self._layers else segment
            segments.append(_UNWRITABLE.sub("*", stem))
        return ".".join(segments)

    def simplified(self, places: Sequence[Place], given: Sequence[Selector]) -> list[Place]:
        """Finds the fewest and plainest selectors that keep these places.

        A module that is mostly kept, such as a norm, is kept whole if that costs no weights.
        """
        wanted = {operator for place in places for operator in place.operators}
        allowed = self._selected([*given, *(place.selector for place in places)])
        options = {}
        for selector in dict.fromkeys(each for place in places for each in self._spellings(place)):
            selected = self._selected([selector])
            extra = selected - allowed
            is_mostly_kept = selector.op is None and 2 * len(extra) <= len(selected & wanted)
            if not extra or (is_mostly_kept and not any(operator.weights for operator in extra)):
                options[selector] = selected
        covered = fewest_selectors(sorted(wanted, key=lambda operator: operator.position), options)
        return [Place(selector, tuple(operators)) for selector, operators in covered.items()]

    def _spellings(self, place: Place) -> Iterator[Selector]:
        """Selectors that cover the place or more, those that say the most to a reader first."""
        node = place.operators[0].node
        in_class, pattern = _class_condition(node), self._pattern(node.module)
        is_own_class = bool(in_class) and not node.modules[-1][1].startswith("torch.")
        if is_own_class:
            yield Selector(op=node.op, **in_class)
        if is_own_class and node.module:
            yield Selector(**in_class)
        if pattern:
            yield Selector(module=pattern)
            yield Selector(op=node.op, module=pattern)
        if pattern and in_class:
            yield Selector(**in_class)
        yield Selector(op=node.op)
        yield place.selector

    def _selected(self, selectors: Sequence[Selector]) -> set[Operator]:
        return {operator for operator in self._operators if any(map(operator.is_selected_by, selectors))}


def _prefixes(path: str) -> list[str]:
    segments = path.split(".")
    return [".".join(segments[: length + 1]) for length in range(len(segments))]


def _line_of(node: Node) -> tuple[str, str]:
    return node.op, node.stack_trace


def _class_condition(node: Node) -> dict[str, str]:
    name = node.modules[-1][1].rpartition(".")[2] if node.modules else ""
    return {"module_class": name} if name.isidentifier() else {}
