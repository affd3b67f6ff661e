"""Repairs one `keep_fp32` list, for the batches of every profile that it is in force for."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.samples import Sample
from compilespec.core.diagnostics import has_errors
from compilespec.core.keypath import KeyPath, format_path
from compilespec.graphs.statistics import Shares
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.runtime.jobs import Job
from compilespec.tuning.float16.narrowing import Narrowing, prune, selectors_of
from compilespec.tuning.float16.places import Layout, Place
from compilespec.tuning.float16.reasons import explain
from compilespec.tuning.float16.trials import Float16Trials
from compilespec.tuning.repair import Repair
from compilespec.tuning.result import Finding

log = logging.getLogger(__name__)


class Float16Repair(Repair):
    def __init__(
        self,
        path: KeyPath,
        jobs: Mapping[Sample, Job],
        seen: Collection[str],
        trials: Float16Trials,
        checker: Fp16Checker,
    ) -> None:
        super().__init__(path, jobs, seen)
        layout = Layout(trials.operators)
        self.kept: list[Place] = []
        self._trials, self._layout, self._statistics = trials, layout, trials.statistics
        self._given = trials.precision(next(iter(jobs))).keep_fp32
        self._places = layout.places(
            operator for operator in trials.operators if not any(map(operator.is_selected_by, self._given))
        )
        self._measured: set[Sample] = set()
        self._refused = self._needed_to_launch(checker)

    def compare(self, sample: Sample, *, before: bool = False) -> Comparison:
        return self._trials.compare([] if before else selectors_of(self.kept), sample)

    def changes(self) -> dict[KeyPath, Any]:
        return {self.path: (*self._given, *selectors_of(self.kept))}

    def shares(self) -> Shares:
        return self._trials.shares(selectors_of(self.kept), self.split.searched[0])

    def findings(self) -> Iterator[Finding]:
        statistics = self._statistics.by_operator
        for index, place in enumerate(self.kept, len(self._given)):
            rest = selectors_of([other for other in self.kept if other is not place])
            is_explained = any(statistics[operator].symptom for operator in place.operators)
            error_without = 0.0 if is_explained else self._trials.error(rest, self.split.searched)
            is_refused = any(not set(place.operators).isdisjoint(each.operators) for each in self._refused)
            path = format_path((*self.path, index))
            yield explain(place, path, statistics, error_without, self._trials.failure(rest), is_refused)

    def _needed_to_launch(self, checker: Fp16Checker) -> list[Place]:
        """`launch` refuses a weight or a constant that overflows, even one that these batches do not use."""

        def is_accepted(places: Sequence[Place]) -> bool:
            precisions = {self._trials.precision(each, selectors_of(places)) for each in self.split.searched}
            in_float16 = (precision for precision in precisions if precision.compute == "float16")
            return not any(has_errors(checker.check(precision, [{}], ())) for precision in in_float16)

        if is_accepted([]) or not is_accepted(self._places):
            return []
        return prune(self._places, is_accepted)

    def _search(self, tolerance: float) -> None:
        for sample in (each for each in self.split.searched if each not in self._measured):
            log.info("Collecting activation statistics on %s", sample.name)
            self._statistics.add(sample.values, self._trials.precision(sample).compute)
            self._measured.add(sample)
        statistics = self._statistics.by_operator
        required = [
            place
            for place in self._places
            if place in self._refused or any(statistics[operator].running_sum for operator in place.operators)
        ]
        kept = Narrowing(self._trials, self.split.searched, statistics, required).run(self._places, tolerance)
        simplified = self._layout.simplified(kept, self._given)
        # A wider selector also takes in views and casts, which can move a rounding.
        bound = max(tolerance, self._trials.error(selectors_of(kept), self.split.searched))
        self.kept = (
            simplified if self._trials.error(selectors_of(simplified), self.split.searched) <= bound else kept
        )
