"""Repairs one `keep_fp32` list, for the batches of every profile that it is in force for."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from compilespec.core.diagnostics import has_errors
from compilespec.core.keypath import KeyPath, format_path
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.runtime.compare import Batch
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.tune.float16.narrowing import Narrowing, prune, selectors_of
from compilespec.runtime.tune.float16.places import Layout, Place
from compilespec.runtime.tune.float16.reasons import explain
from compilespec.runtime.tune.judge import Float16Judge
from compilespec.runtime.tune.repair import Repair
from compilespec.runtime.tune.result import Finding
from compilespec.spec.sections import Precision

log = logging.getLogger(__name__)


class Float16Repair(Repair):
    def __init__(
        self, path: KeyPath, batches: Sequence[Batch], judge: Float16Judge, checker: Fp16Checker
    ) -> None:
        layout = Layout(judge.operators)
        self.kept: list[Place] = []
        self._judge, self._layout, self._survey = judge, layout, judge.survey
        self._given = judge.precision(batches[0]).keep_fp32
        self._places = layout.places(
            operator for operator in judge.operators if not any(map(operator.is_selected_by, self._given))
        )
        self._measured: set[Batch] = set()
        by_precision: dict[Precision, list[Batch]] = defaultdict(list)
        for batch in batches:
            by_precision[judge.precision(batch)].append(batch)
        super().__init__(path, list(by_precision.values()))
        self._refused = self._needed_to_launch(checker)

    def error(self, batches: Sequence[Batch], *, before: bool = False) -> float:
        return self._judge.error([] if before else selectors_of(self.kept), batches)

    def changes(self) -> dict[KeyPath, Any]:
        return {self.path: (*self._given, *selectors_of(self.kept))}

    def shares(self) -> Shares:
        return self._judge.shares(selectors_of(self.kept), self.searched[0])

    def findings(self) -> list[Finding]:
        found = []
        readings = self._survey.readings
        for index, place in enumerate(self.kept, len(self._given)):
            rest = selectors_of([other for other in self.kept if other is not place])
            is_explained = any(readings[operator].symptom for operator in place.operators)
            error_without = 0.0 if is_explained else self._judge.error(rest, self.searched)
            is_refused = any(not set(place.operators).isdisjoint(each.operators) for each in self._refused)
            path = format_path((*self.path, index))
            found.append(explain(place, path, readings, error_without, self._judge.failure(rest), is_refused))
        return found

    def _needed_to_launch(self, checker: Fp16Checker) -> list[Place]:
        """`launch` refuses a weight or a constant that overflows, even one that these batches do not use."""

        def is_accepted(places: Sequence[Place]) -> bool:
            precisions = (self._judge.precision(group[0], selectors_of(places)) for group in self._alike)
            in_float16 = (precision for precision in precisions if precision.compute == "float16")
            return not any(has_errors(checker.check(precision, [{}], ())) for precision in in_float16)

        if is_accepted([]) or not is_accepted(self._places):
            return []
        return prune(self._places, is_accepted)

    def _search(self, tolerance: float) -> None:
        for batch in (each for each in self.searched if each not in self._measured):
            log.info("Measuring ranges on %s", batch.name)
            self._survey.add(batch.inputs, self._judge.precision(batch).compute)
            self._measured.add(batch)
        readings = self._survey.readings
        required = [
            place
            for place in self._places
            if place in self._refused or any(readings[operator].running_sum for operator in place.operators)
        ]
        kept = Narrowing(self._judge, self.searched, readings, required).run(self._places, tolerance)
        simplified = self._layout.simplified(kept, self._given)
        # A wider selector also takes in views and casts, which can move a rounding.
        bound = max(tolerance, self._judge.error(selectors_of(kept), self.searched))
        self.kept = (
            simplified if self._judge.error(selectors_of(simplified), self.searched) <= bound else kept
        )
