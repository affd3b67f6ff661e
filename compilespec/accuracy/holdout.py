"""Keeps some samples out of every choice, so that the final error is that of unseen inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Sample
from compilespec.core.diagnostics import Diagnostic, raise_or_warn, warning
from compilespec.model.wording import count_of


class Split:
    """Holds out the last third. Every other one of those validates the choice, and the rest only test it."""

    def __init__(self, groups: Iterable[Sequence[Sample]], seen: Collection[str] = ()) -> None:
        """Each group has its own third. The samples whose digests are `seen` have been used to calibrate."""
        self.searched: list[Sample] = []
        self.validation: list[Sample] = []
        self.test: list[Sample] = []
        self._groups, self._seen = list(groups), seen
        for group in self._groups:
            unseen = [each for each in group if each.digest not in seen]
            third = unseen[-max(1, len(group) // 3) :] if group[1:] else []
            self.searched += (each for each in group if each not in third)
            self.validation += third[::-2][::-1]
            self.test += third[-2::-2][::-1]

    @property
    def held_out(self) -> list[Sample]:
        return [*self.test, *self.validation]

    def validate(self, error_of: Callable[[Sample], float], tolerance: float) -> bool:
        """Checks a choice. If it fails, the validation samples shape the next, so they join the search."""
        errors = {each: error_of(each) for each in self.validation}
        if max(errors.values(), default=0.0) <= tolerance:
            return True
        worst, *others = sorted(errors, key=errors.__getitem__, reverse=True)
        message = f"this held-out batch had an error of {errors[worst]:.2g}, so it was added to the search"
        message += f", with {len(others)} more from the validation set" if others else ""
        hint = "it is unlike the batches that were searched; give more batches, and more varied ones"
        raise_or_warn([warning("held-out-failed", message, hint=hint, file=worst.name)])
        self.searched, self.validation = [worst, *self.searched, *others], []
        return False

    def shortcomings(self, evaluator: Evaluator, tolerance: float) -> Iterator[Diagnostic]:
        """Says where too little is held out. A share of 1% cannot show in fewer than a hundred rows."""
        for group in (each for each in self._groups if set(each).isdisjoint(self.held_out)):
            why = "only one batch was given" if len(group) == 1 else "the search needed every batch"
            if group[1:] and all(each.digest in self._seen for each in group):
                why = "calibration used every batch"
            why += f" for the profile that {group[0].name} goes to" if self._groups[1:] else ""
            message = f"{why}, so the result was not checked on unseen inputs"
            yield warning("nothing-held-out", message, hint="give more batches of real inputs")
        is_share = evaluator.metric == "top1" and not evaluator.function
        rows = sum(map(evaluator.count_rows, self.held_out)) if is_share else 0
        if 0 < rows * tolerance < 1:
            message = (
                f"only {count_of(rows, 'row')} held out, which cannot show an error as low as {tolerance:g}"
            )
            hint = f"give at least {3 * math.ceil(1 / tolerance):,} rows, of which a third is held out"
            yield warning("little-held-out", message, hint=hint)
