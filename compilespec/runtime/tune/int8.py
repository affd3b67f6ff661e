"""Repairs one `keep_float` list, and decides `reduce_range`, with trials on the real backend."""

import bisect as halving
import dataclasses
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from compilespec.core.keypath import KeyPath, format_path
from compilespec.model.checks.uses import Use, kept_by, walk_uses
from compilespec.model.graph import Graph, TensorType
from compilespec.model.signature import example_symbols
from compilespec.model.symbols import evaluate
from compilespec.model.wording import any_layer, count_of, describe_node, is_writable
from compilespec.runtime import calls
from compilespec.runtime.builds.cached import CachedBuild
from compilespec.runtime.builds.quantized import QuantizedCut
from compilespec.runtime.cache import Cache
from compilespec.runtime.compare import Batch
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.jobs import Job
from compilespec.runtime.metrics import largest_error
from compilespec.runtime.runner import call_job
from compilespec.runtime.tune import judge
from compilespec.runtime.tune.narrowing import AIM
from compilespec.runtime.tune.reasons import source_line
from compilespec.runtime.tune.repair import Repair
from compilespec.runtime.tune.result import Finding
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.selectors import Selector

log = logging.getLogger(__name__)

_MOST_PARTS = 24  # Each takes a trial, which compiles the whole model.
_WORTH_SPLITTING = 0.04  # of the squared errors of all parts
_WORTH_CHANGING = 0.95  # the error with the other range, over that with the spec's own
_PRICE_OF_SIZE = 0.25  # a share of the weights, against the same share of the arithmetic
_Part = tuple[str, ...]  # the addresses of operators that are kept or quantised together


class _Trial(NamedTuple):
    kept: frozenset[str]  # beside what the spec keeps
    reduce_range: bool


class _Errors(NamedTuple):
    by_metric: float
    relative: float  # which still ranks two trials where `top1` calls them equal


class Int8Repair(Repair):
    def __init__(
        self, path: KeyPath, batches: list[Batch], spec: CompileSpec, build: CachedBuild, hurry: float
    ) -> None:
        """From the time `hurry` on, it settles for a coarser answer."""
        super().__init__(path, [batches])
        self._spec, self._build, self._profile = spec, build, batches[0].profile
        self._given = spec.for_profile(self._profile).quantization
        jobs = {job.input_set: job for job in build.jobs}
        self._jobs = {batch: jobs[calls.choose(list(jobs), batch.inputs)] for batch in batches}
        self._before = self._result = _Trial(frozenset(), self._given.reduce_range)
        self._errors: dict[tuple[_Trial, Batch], _Errors] = {}
        self._latest: dict[tuple[_Trial, Job], Any] = {}
        self._alone: dict[_Part, float] = {}
        self._trials, self._hurry = 0, hurry
        self._sizes: dict[str, int] = {}
        self._already_kept: dict[str, int] = {}
        self._uses = {use.address: (graph, use) for graph, use in walk_uses(build.program.model.graph)}
        for job in dict.fromkeys(self._jobs.values()):
            build.compile(job, job.devices[0])  # It finds what the backend refuses.
            for tally in QuantizedCut(build.cut(job), job.spec, build.cache).tallies.values():
                self._sizes |= {name: size for name, size in tally.changed.items() if name in self._uses}
                self._already_kept |= tally.kept
        self._costs = self._costs_of_keeping()

    def error(self, batches: Sequence[Batch], *, before: bool = False) -> float:
        return self._worst(self._before if before else self._result, batches).by_metric

    def changes(self) -> dict[KeyPath, Any]:
        changes: dict[KeyPath, Any] = {self.path: (*self._given.keep_float, *self._selectors())}
        return changes | dict.fromkeys(self.decisions, self._result.reduce_range)

    def findings(self) -> list[Finding]:
        found = []
        for index, (selector, names) in enumerate(self._selectors().items(), len(self._given.keep_float)):
            part = max(
                (each for each in self._alone if set(each) <= set(names)),
                key=self._alone.__getitem__,
                default=None,
            )
            node = self._uses[(part or names)[0]][1].node
            others = f", with {len(part) - 1} like it," if part and part[1:] else ""
            error = f" gives an error of {self._alone[part]:.2g} by itself" if part else " adds to the error"
            found.append(
                Finding(
                    selector=selector,
                    path=format_path((*self.path, index)),
                    kind="rounding",
                    reason=f"in int8, {describe_node(node)}{others}{error}",
                    node=node.name,
                    module=node.module,
                    source=source_line(node),
                    peak=math.nan,
                )
            )
        return found

    def shares(self) -> Shares:
        left = [size for name, size in self._sizes.items() if name not in self._result.kept]
        sizes = [*self._sizes.values(), *self._already_kept.values()]
        return Shares(sum(left) / sum(sizes) if sizes else None, len(left) / max(len(sizes), 1), frozenset())

    def _search(self, tolerance: float) -> None:
        log.info("Trying weights of 8 bits and of 7")
        self._result = self._result._replace(kept=frozenset())
        self._take_better_range()
        if self.error(self.searched) <= tolerance:
            return
        if not self._passes(self._sizes, tolerance):  # The backend is that far off by itself.
            return
        aim = tolerance * AIM if self._passes(self._sizes, tolerance * AIM) else tolerance
        parts = sorted(self._parts(), key=lambda part: -(self._alone[part] ** 2) / self._cost(part))

        def passes(kept: Sequence[_Part]) -> bool:
            return self._passes([name for part in kept for name in part], aim)

        log.info("Keeping those with the most error for their cost")
        enough = halving.bisect_left(range(len(parts)), True, 1, key=lambda count: passes(parts[:count]))
        self._keep_needed(parts[:enough], aim)
        if self._take_better_range(aim):  # What is now kept may have hidden the difference.
            self._keep_needed([part for part in parts if part[0] in self._result.kept], aim)

    def _keep_needed(self, parts: Sequence[_Part], aim: float) -> None:
        """The dearest is the first to be tried without."""
        kept = frozenset(name for part in parts for name in part)
        for part in sorted(parts, key=self._cost, reverse=True):
            if time.time() < self._hurry and self._passes(rest := kept.difference(part), aim):
                kept = rest
        self._result = self._result._replace(kept=kept)

    def _take_better_range(self, bound: float = math.inf) -> bool:
        """Fewer bits are less exact, unless this processor's 8-bit products saturate."""
        other = self._result._replace(reduce_range=not self._result.reduce_range)
        own, changed = (self._worst(each, self.searched) for each in (self._result, other))
        if changed.relative >= own.relative * _WORTH_CHANGING or changed.by_metric > bound:
            return False
        path = self._spec.path_in_force(self._profile, "quantization", "reduce_range")
        here = (*self.path[:-1], "reduce_range") if len(self.path) > len(path) else path
        why = (
            f"on this processor it takes the relative error from {own.relative:.2g} to {changed.relative:.2g}"
        )
        self._result = other
        self.decisions = {} if other.reduce_range == self._before.reduce_range else {here: why}
        return True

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
        while len(parts) <= _MOST_PARTS - 4 and time.time() < self._hurry:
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
            worst = max(self.searched, key=lambda each: self._worst(self._result, [each]).relative)
            trial = self._result._replace(kept=frozenset(self._sizes).difference(part))
            self._alone[part] = min(self._worst(trial, [worst]).relative, 1e9)
        return self._alone[part]

    def _cost(self, part: _Part) -> float:
        return sum(self._costs[name] for name in part)

    def _costs_of_keeping(self) -> dict[str, float]:
        """Each operator's share of the multiplications, and a little for its share of the file."""
        symbols = example_symbols(self._build.program.model)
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
        trial = self._result._replace(kept=frozenset(kept))
        worst_first = sorted(self.searched, key=lambda each: -self._worst(self._result, [each]).relative)
        return all(self._worst(trial, [batch]).by_metric <= bound for batch in worst_first)

    def _worst(self, trial: _Trial, batches: Sequence[Batch]) -> _Errors:
        for batch in (each for each in batches if (trial, each) not in self._errors):
            job = self._jobs[batch]
            found = call_job(
                job,
                self._build.interface_of(job),
                self._compiled(trial, job),
                batch.inputs,
                self._build.state(),
            )
            self._errors[trial, batch] = _Errors(
                *(
                    largest_error(found.outputs, batch.expected.outputs, each)
                    for each in (self._spec.metric, "relative_l2")
                )
            )
        return _Errors(*map(max, zip(*(self._errors[trial, each] for each in batches), strict=True)))

    def _compiled(self, trial: _Trial, job: Job) -> Any:
        if (trial, job) not in self._latest:
            self._latest = {key: each for key, each in self._latest.items() if key[0] == trial}
            self._trials += 1
            judge.log.info("Trial %d: %s kept", self._trials, count_of(len(trial.kept), "operator"))
            settings = dataclasses.replace(job.spec.quantization, reduce_range=trial.reduce_range)
            tried = dataclasses.replace(job.spec, quantization=settings)
            cut = QuantizedCut(self._build.cut(job), tried, Cache(False, False), trial.kept)
            self._latest[trial, job] = cut.compile(job.devices[0])
        return self._latest[trial, job]

    def _selectors(self) -> dict[Selector, list[str]]:
        """The fewest that keep what is to be kept, and no more."""
        wanted = [name for name in self._sizes if name in self._result.kept]
        uses, options = [self._uses[name][1] for name in self._sizes], {}
        for selector in dict.fromkeys(each for name in wanted for each in _spellings(self._uses[name][1])):
            matched = kept_by([selector], uses)
            selected = [use.address for use in uses if id(use.node) in matched]
            if selector.node or self._result.kept.issuperset(selected):
                options[selector] = selected
        chosen = {}
        while wanted:
            selector = max(options, key=lambda each: len(set(options[each]).intersection(wanted)))
            chosen[selector] = [name for name in wanted if name in options[selector]]
            wanted = [name for name in wanted if name not in options[selector]]
        return chosen


def _split(part: _Part, pieces: int) -> Iterator[_Part]:
    length = math.ceil(len(part) / pieces)
    return (part[start : start + length] for start in range(0, len(part), length))


def _rows(graph: Graph, use: Use, symbols: dict[str, int]) -> int | None:
    """How often a call multiplies by each weight, if the model records the shape of its result."""
    op, result = use.node.op.lower(), graph.types.get(use.node.name)
    if "embedding" in op or "gather" in op:
        return 0
    sizes = [evaluate(size, symbols) for size in result.shape] if isinstance(result, TensorType) else [None]
    if None in sizes or not sizes:
        return None
    del sizes[1 if "conv" in op else -1]  # the channels
    return math.prod(size or 1 for size in sizes)


def _spellings(use: Use) -> Iterator[Selector]:
    """Those that say the most to a reader first."""
    node = use.node
    modules = [path for path, _ in reversed(node.modules) if path and is_writable(path)]
    for path in modules:
        yield from (Selector(module=path), Selector(module=any_layer(path)))
    yield Selector(op=node.op)
    yield Selector(node=node.name)
