"""Repairs one `keep_float` list, with trials on the real backend."""

import bisect
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Sample
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.quantize import QuantizedCut
from compilespec.core.keypath import KeyPath, format_path
from compilespec.graphs.int8 import is_lookup
from compilespec.graphs.statistics import Shares
from compilespec.model.graph import Graph, TensorType
from compilespec.model.shapes.signature import example_symbols
from compilespec.model.shapes.symbols import evaluate
from compilespec.model.uses import Use, kept_by, walk_uses
from compilespec.model.wording import any_layer, count_of, describe_node, is_writable
from compilespec.runtime.jobs import Job
from compilespec.spec.selectors import Selector
from compilespec.tuning.int8.trials import Int8Trials, Kept
from compilespec.tuning.repair import AIM, Repair
from compilespec.tuning.result import Finding
from compilespec.tuning.selectors import fewest_selectors
from compilespec.tuning.source import origin_of

log = logging.getLogger(__name__)

_MOST_PARTS = 24  # Each takes a trial, which compiles the whole model.
_WORTH_SPLITTING = 0.04  # of the squared errors of all parts
_PRICE_OF_SIZE = 0.25  # a share of the weights, against the same share of the arithmetic
_Part = tuple[str, ...]  # the addresses of operators that are kept or quantised together


class Int8Repair(Repair):
    def __init__(
        self,
        path: KeyPath,
        jobs: Mapping[Sample, Job],
        seen: Collection[str],
        build: CachedBuild,
        evaluator: Evaluator,
        deadline: float,
    ) -> None:
        """After the `deadline`, it settles for a coarser answer."""
        super().__init__(path, jobs, seen)
        self._trials = Int8Trials(build, jobs, evaluator)
        self._given = next(iter(jobs.values())).spec.quantization.keep_float
        self._kept, self._deadline = Kept(), deadline
        self._alone: dict[_Part, float] = {}
        self._sizes: dict[str, int] = {}
        self._already_kept: dict[str, int] = {}
        self._uses = {use.address: (graph, use) for graph, use in walk_uses(build.program.model.graph)}
        for job in dict.fromkeys(self._trials.jobs.values()):
            build.compile(job, job.devices[:1])  # It finds what the backend refuses.
            for tally in QuantizedCut(build.unquantized(job), job.spec, build.cache).tallies.values():
                self._sizes |= {name: size for name, size in tally.changed.items() if name in self._uses}
                self._already_kept |= tally.kept
        self._costs = self._costs_of_keeping(example_symbols(build.program.model))

    def compare(self, sample: Sample, *, before: bool = False) -> Comparison:
        return self._trials.compare(Kept() if before else self._kept, sample)

    def changes(self) -> dict[KeyPath, Any]:
        return {self.path: (*self._given, *self._selectors())}

    def findings(self) -> Iterator[Finding]:
        for index, (selector, names) in enumerate(self._selectors().items(), len(self._given)):
            parts = (each for each in self._alone if set(each) <= set(names))
            part = max(parts, key=self._alone.__getitem__, default=None)
            node = self._uses[(part or names)[0]][1].node
            others = f", with {len(part) - 1} like it," if part and part[1:] else ""
            error = f" gives an error of {self._alone[part]:.2g} by itself" if part else " adds to the error"
            path, reason = format_path((*self.path, index)), f"in int8, {describe_node(node)}{others}{error}"
            yield Finding(
                selector=selector, path=path, kind="rounding", reason=reason, peak=math.nan, **origin_of(node)
            )

    def shares(self) -> Shares:
        left = [size for name, size in self._sizes.items() if name not in self._kept]
        sizes = [*self._sizes.values(), *self._already_kept.values()]
        return Shares(sum(left) / sum(sizes) if sizes else None, len(left) / max(len(sizes), 1), frozenset())

    def _search(self, tolerance: float) -> None:
        self._kept = Kept()
        if self.is_within(tolerance):
            return
        if not self._passes(self._sizes, tolerance):  # The backend is that far off by itself.
            return
        aim = tolerance * AIM if self._passes(self._sizes, tolerance * AIM) else tolerance
        parts = sorted(self._parts(), key=lambda part: -(self._alone[part] ** 2) / self._cost(part))

        def passes(kept: Sequence[_Part]) -> bool:
            return self._passes([name for part in kept for name in part], aim)

        log.info("Keeping in float the operators with the most error for their cost")
        enough = bisect.bisect_left(range(len(parts)), True, 1, key=lambda count: passes(parts[:count]))
        self._keep_needed(parts[:enough], aim)

    def _keep_needed(self, parts: Sequence[_Part], aim: float) -> None:
        """The dearest is the first to be tried without."""
        kept = frozenset(name for part in parts for name in part)
        for part in sorted(parts, key=self._cost, reverse=True):
            if time.time() < self._deadline and self._passes(rest := kept.difference(part), aim):
                kept = rest
        self._kept = kept

    def _parts(self) -> list[_Part]:
        """The same place in every layer is one part, until its error makes it worth splitting."""
        log.info("Measuring what each of %s adds to the error", count_of(len(self._sizes), "operator"))
        places: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in self._sizes:
            node = self._uses[name][1].node
            places[node.op, any_layer(node.module)].append(name)
        parts = list(map(tuple, places.values()))
        if len(parts) > _MOST_PARTS // 2:
            parts = list(_split(tuple(self._sizes), 8))
        while len(parts) <= _MOST_PARTS - 4 and time.time() < self._deadline:
            squares = {part: self._error_alone(part) ** 2 for part in parts}
            worst = max((part for part in parts if part[1:]), key=squares.__getitem__, default=None)
            if worst is None or squares[worst] < _WORTH_SPLITTING * sum(squares.values()):
                break
            parts = [*(part for part in parts if part != worst), *_split(worst, 8 if len(worst) <= 8 else 4)]
        for part in parts:
            self._error_alone(part)
        return parts

    def _error_alone(self, part: _Part) -> float:
        if part not in self._alone:
            found = self._trials.compare(Kept(self._sizes).difference(part), self._worst_first()[0])
            self._alone[part] = min(found.relative, 1e9)
        return self._alone[part]

    def _cost(self, part: _Part) -> float:
        return sum(self._costs[name] for name in part)

    def _costs_of_keeping(self, symbols: dict[str, int]) -> dict[str, float]:
        """Gives each operator's share of the multiplications, and a little for its share of the file."""
        rows = {name: _rows(*self._uses[name], symbols) for name in self._sizes}
        is_known = None not in rows.values()
        work = {
            name: size * (rows[name] or 0 if is_known else rows[name] != 0)
            for name, size in self._sizes.items()
        }
        total_work, total_size = sum(work.values()) or 1, sum(self._sizes.values())
        return {
            name: work[name] / total_work + _PRICE_OF_SIZE * size / total_size
            for name, size in self._sizes.items()
        }

    def _passes(self, kept: Collection[str], bound: float) -> bool:
        return all(self._trials.compare(Kept(kept), sample).error <= bound for sample in self._worst_first())

    def _worst_first(self) -> list[Sample]:
        return sorted(self.split.searched, key=lambda each: -self.compare(each).relative)

    def _selectors(self) -> dict[Selector, list[str]]:
        """The fewest that keep what is to be kept, and no more."""
        wanted = [name for name in self._sizes if name in self._kept]
        uses, options = [self._uses[name][1] for name in self._sizes], {}
        for selector in dict.fromkeys(each for name in wanted for each in _spellings(self._uses[name][1])):
            matched = kept_by([selector], uses)
            selected = [use.address for use in uses if id(use.node) in matched]
            if selector.node or self._kept.issuperset(selected):
                options[selector] = selected
        return fewest_selectors(wanted, options)


def _split(part: _Part, pieces: int) -> Iterator[_Part]:
    length = math.ceil(len(part) / pieces)
    return (part[start : start + length] for start in range(0, len(part), length))


def _rows(graph: Graph, use: Use, symbols: dict[str, int]) -> int | None:
    """How often a call multiplies by each weight, if the model records the shape of its result."""
    op, result = use.node.op.lower(), graph.types.get(use.node.name)
    if is_lookup(use):
        return 0
    sizes = [evaluate(size, symbols) for size in result.shape] if isinstance(result, TensorType) else [None]
    if None in sizes or not sizes:
        return None
    del sizes[1 if "conv" in op else -1]  # the channels
    return math.prod(size or 1 for size in sizes)


def _spellings(use: Use) -> Iterator[Selector]:
    """Gives selectors that cover an operator, the most readable first."""
    node = use.node
    modules = [path for path, _ in reversed(node.modules) if path and is_writable(path)]
    for path in modules:
        yield from (Selector(module=path), Selector(module=any_layer(path)))
    yield Selector(op=node.op)
    yield Selector(node=node.name)
