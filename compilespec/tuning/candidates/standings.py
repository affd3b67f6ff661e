"""The results of a search so far, ranked by speed and error."""

from collections.abc import Sequence

from compilespec.core.effective import diff
from compilespec.tuning.candidates.trial import Candidate, SearchContext, TrialResult

_FINALISTS = 3


class Standings:
    def __init__(self, context: SearchContext, baseline_may_win: bool) -> None:
        """`--vary` may rule the baseline out."""
        self._context, self._baseline_may_win = context, baseline_may_win
        self._by_name: dict[str, TrialResult] = {}
        self.final: list[TrialResult] = []  # of the last race, in which the best are timed side by side

    @property
    def results(self) -> list[TrialResult]:
        return list(self._by_name.values())

    def add(self, results: Sequence[TrialResult]) -> None:
        """Adds results.

        A trial that fails, as the final may for lack of time, does not undo an earlier one.
        """
        for each in results:
            if not each.measurement.failure or each.candidate.name not in self._by_name:
                self._by_name[each.candidate.name] = each

    def is_eligible(self, result: TrialResult) -> bool:
        """Whether it ran as its spec says, and is allowed to win."""
        is_allowed = self._baseline_may_win or result.candidate != self._context.baseline
        return is_allowed and not result.measurement.failure and not result.measurement.substitutions

    def eligible(self) -> list[TrialResult]:
        """Lists the eligible results, the fastest first."""
        return sorted(filter(self.is_eligible, self.results), key=lambda each: -each.speed.median)

    def accurate(self) -> list[TrialResult]:
        """Lists the eligible results that are within the tolerance, the fastest first."""
        return [each for each in self.eligible() if self._error(each) <= self._context.tolerance]

    def best_speed(self) -> float:
        return max((each.speed.median for each in self.accurate()), default=0)

    def pareto_front(self) -> list[TrialResult]:
        front: list[TrialResult] = []
        for each in self.eligible():
            if not front or self._error(each) < self._error(front[-1]):
                front.append(each)
        return front

    def finalists(self) -> list[Candidate]:
        """Chooses the fastest, and of those that may be as fast, the simplest."""
        chosen = [*self.accurate()[: _FINALISTS - 1], *sorted(self._tied(), key=self._complexity)[:1]]
        return list({each.candidate.name: each.candidate for each in chosen}.values())

    def winner(self) -> TrialResult:
        """Chooses the simplest of the fastest, or the most accurate if none is within the tolerance."""
        if not (accurate := self.accurate()):
            return min(self.eligible(), key=self._error)
        if finalists := [each for each in accurate if each in self.final]:
            ties = (finalists[0].candidate.name, *finalists[0].measurement.ties)
            return min((each for each in finalists if each.candidate.name in ties), key=self._complexity)
        return min(self._tied(), key=self._complexity)

    def validate(self, result: TrialResult) -> bool:
        """Checks a result on the validation samples, which join the search if it fails."""
        context = self._context
        return context.split.validate(lambda each: result.compared[each.digest].error, context.tolerance)

    def _error(self, result: TrialResult) -> float:
        return max(result.compared[each.digest].error for each in self._context.split.searched)

    def _tied(self) -> list[TrialResult]:
        accurate = self.accurate()
        return [each for each in accurate if each.speed.over(accurate[0].speed).is_tie]

    def _complexity(self, result: TrialResult) -> tuple[int, float]:
        return len(diff(self._context.baseline.spec, result.candidate.spec)), -result.speed.median
