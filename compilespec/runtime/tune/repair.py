"""Repairs one `keep_fp32` list, for the batches of every profile that it is in force for."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from compilespec.core.diagnostics import has_errors, raise_or_warn, warning
from compilespec.core.keypath import KeyPath, format_path
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.model.wording import list_some
from compilespec.runtime.compare import Batch
from compilespec.runtime.tune.judge import Judge
from compilespec.runtime.tune.places import Layout, Place
from compilespec.runtime.tune.reasons import explain
from compilespec.runtime.tune.result import Finding
from compilespec.runtime.tune.search import Search, prune, selectors_of
from compilespec.spec.sections import Precision

log = logging.getLogger(__name__)


class Repair:
    def __init__(self, path: KeyPath, batches: Sequence[Batch], judge: Judge, layout: Layout) -> None:
        self.path = path
        self.kept: list[Place] = []
        self._judge, self._layout, self._survey = judge, layout, judge.survey
        self._given = judge.precision(batches[0]).keep_fp32
        self._places = layout.places(
            operator for operator in judge.operators if not any(map(operator.is_selected_by, self._given))
        )
        self._refused: list[Place] = []
        by_precision: dict[Precision, list[Batch]] = defaultdict(list)
        for batch in batches:
            by_precision[judge.precision(batch)].append(batch)
        self._alike = list(by_precision.values())
        self.held_out = [batch for group in self._alike for batch in _last_third(group)]
        self.searched = [batch for batch in batches if batch not in self.held_out]

    def run(self, tolerance: float, checker: Fp16Checker) -> None:
        self._refused = self._needed_to_launch(checker)
        self._measure(self.searched)
        while True:
            self.kept = self._search(tolerance)
            added = selectors_of(self.kept)
            if self.held_out:
                log.info("Checking on %s, held out", list_some(batch.name for batch in self.held_out))
            errors = {batch: self._judge.error(added, [batch]) for batch in self.held_out}
            if max(errors.values(), default=0.0) <= tolerance:
                break
            if self._judge.error(added, self.searched) > tolerance:
                break
            worst = max(errors, key=errors.__getitem__)
            message = (
                f"this batch was held out, but had an error of {errors[worst]:.2g}, so it joined the search"
            )
            hint = "the other batches were not typical of it; give more, and more varied ones"
            raise_or_warn([warning("held-out-failed", message, hint=hint, file=worst.name)])
            self.held_out.remove(worst)
            self.searched.insert(0, worst)
            self._measure([worst])
        self._warn_if_unchecked()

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

    def _measure(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            log.info("Measuring ranges on %s", batch.name)
            self._survey.add(batch.inputs, self._judge.precision(batch).compute)

    def _needed_to_launch(self, checker: Fp16Checker) -> list[Place]:
        """`launch` refuses a weight or a constant that overflows, even one that these batches do not use."""

        def is_accepted(places: Sequence[Place]) -> bool:
            precisions = (self._judge.precision(group[0], selectors_of(places)) for group in self._alike)
            in_float16 = (precision for precision in precisions if precision.compute == "float16")
            return not any(has_errors(checker.check(precision, [{}], ())) for precision in in_float16)

        if is_accepted([]) or not is_accepted(self._places):
            return []
        return prune(self._places, is_accepted)

    def _search(self, tolerance: float) -> list[Place]:
        readings = self._survey.readings
        required = [
            place
            for place in self._places
            if place in self._refused or any(readings[operator].running_sum for operator in place.operators)
        ]
        kept = Search(self._judge, self.searched, readings, required).run(self._places, tolerance)
        simplified = self._layout.simplified(kept, self._given)
        # A wider selector also takes in views and casts, which can move a rounding.
        bound = max(tolerance, self._judge.error(selectors_of(kept), self.searched))
        return simplified if self._judge.error(selectors_of(simplified), self.searched) <= bound else kept

    def _warn_if_unchecked(self) -> None:
        for group in self._alike:
            if any(batch in self.held_out for batch in group):
                continue
            why = "only one batch was given" if len(group) == 1 else "the search needed every batch"
            if group[0].profile is not None:
                why += f" for profiles[{group[0].profile}]"
            message = f"{why}, so the result was not checked on unseen inputs"
            raise_or_warn([warning("nothing-held-out", message, hint="give more batches of real inputs")])


def _last_third(batches: list[Batch]) -> list[Batch]:
    return batches[-max(1, len(batches) // 3) :] if len(batches) > 1 else []
