"""Chooses the places to keep: widen from what the statistics suspect until a trial passes, then prune."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from compilespec.accuracy.samples import Sample
from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.graphs.statistics import Operator, OperatorStats
from compilespec.model.wording import count_of
from compilespec.spec.selectors import Selector
from compilespec.tuning.float16.places import Place
from compilespec.tuning.float16.trials import Float16Trials
from compilespec.tuning.repair import AIM

log = logging.getLogger(__name__)

MOST_TRIALS = 400
_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_SLACK = 1.1  # what pruning may add to an error that is beyond the aim already
_LEAST_SHARE = 0.1  # with less of both the weights and the operators in 16 bits, it is a float32 model


def selectors_of(places: Sequence[Place]) -> list[Selector]:
    return [place.selector for place in places]


def _count(places: Sequence[Place]) -> str:
    return count_of(sum(len(place.operators) for place in places), "operator")


def prune(places: Sequence[Place], passes: Callable[[list[Place]], bool]) -> list[Place]:
    """Drops what `passes` can do without, the earliest first, until no single place can go."""
    kept = list(places)

    def drop(chunk: list[Place]) -> None:
        rest = [place for place in kept if place not in chunk]
        if passes(rest):
            kept[:] = rest
        elif len(chunk) > 1:
            drop(chunk[: len(chunk) // 2])
            drop(chunk[len(chunk) // 2 :])

    size = len(kept)
    if kept:
        drop(list(kept))
    while len(kept) < size:  # A place may have been needed only beside one that went later.
        size = len(kept)
        for place in list(kept):
            drop([place])
    return kept


class Narrowing:
    def __init__(
        self,
        trials: Float16Trials,
        samples: Sequence[Sample],
        statistics: Mapping[Operator, OperatorStats],
        required: Sequence[Place],
    ) -> None:
        """`required` is kept whatever the trials say."""
        self._trials, self._statistics, self._required = trials, statistics, list(required)
        self._samples = list(samples)
        self._last_trial = trials.count + MOST_TRIALS

    def run(self, places: Sequence[Place], tolerance: float) -> list[Place]:
        if self._error([], tolerance) <= tolerance:
            return self._required
        places = sorted((each for each in places if each not in self._required), key=self._cost, reverse=True)
        suspects = [place for place in places if self._is_suspect(place)]
        if suspects:
            log.info("Trying float32 for %s, suspected from activation statistics", _count(suspects))
        stages = [suspects]
        if self._error(suspects, tolerance) > tolerance:
            log.info("The error is still too large, so searching all %s", _count(places))
            stages += [[place for place in places if place in suspects or not place.weights], places]
        passing = next((stage for stage in stages if self._error(stage, tolerance) <= tolerance), None)
        if passing is None:
            return self._best_of(stages)
        kept = self._pruned(passing, min(tolerance, max(tolerance * AIM, self._error(passing) * _SLACK)))
        # Keeping everything always passes. That is no answer to a tolerance finer than the type itself.
        if passing is not suspects and tolerance < self._epsilon and self._leaves_little(kept):
            return self._best_of([each for each in ([], *stages) if not self._leaves_little(each)] or [[]])
        return kept

    def _best_of(self, stages: Sequence[list[Place]]) -> list[Place]:
        best = min(stages, key=self._error)
        if self._error(best) == math.inf:
            return self._required + best
        return self._pruned(best, self._error(best) * _SLACK)

    def _pruned(self, places: list[Place], aim: float) -> list[Place]:
        log.info("Finding which of %s must stay in float32", _count(places))
        kept = prune(places, lambda rest: self._has_trials_left and self._error(rest, aim) <= aim)
        if not self._has_trials_left:
            message = f"the search stopped after {MOST_TRIALS} trials, so some entries may not be needed"
            raise_or_warn([warning("search-cut-short", message)])
        return self._required + kept

    def _error(self, places: Sequence[Place], enough: float = math.inf) -> float:
        added = selectors_of([*self._required, *places])
        worst = self._trials.error(added, self._samples, enough)
        if worst > enough:  # The sample that failed is the likeliest to end the next trial early.
            failed = next(each for each in self._samples if self._trials.error(added, [each]) > enough)
            self._samples.sort(key=lambda each: each is not failed)
        return worst

    def _cost(self, place: Place) -> tuple[int, bool, float]:
        """The dearest places are the first to be dropped, and among equals the least suspect."""
        loss = max(self._statistics[operator].loss for operator in place.operators)
        return place.weights, not self._is_suspect(place), -loss

    def _is_suspect(self, place: Place) -> bool:
        return any(self._statistics[operator].symptom for operator in place.operators)

    def _leaves_little(self, places: Sequence[Place]) -> bool:
        shares = self._trials.shares(selectors_of([*self._required, *places]), self._samples[0])
        return max(shares.weights or 0.0, shares.operators) < _LEAST_SHARE

    @property
    def _has_trials_left(self) -> bool:
        return self._trials.count < self._last_trial

    @property
    def _epsilon(self) -> float:
        return max(_EPSILON[self._trials.precision(sample).compute] for sample in self._samples)
