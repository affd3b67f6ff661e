"""Repairs one list of selectors, and checks the result on batches that the search has not seen."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from compilespec.core.diagnostics import Diagnostic, raise_or_warn, warning
from compilespec.core.keypath import KeyPath
from compilespec.model.wording import count_of, list_some
from compilespec.runtime.compare import Batch
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.metrics import count_rows
from compilespec.runtime.tune.result import Finding

log = logging.getLogger(__name__)
T = TypeVar("T")
AIM = 0.8  # of the tolerance, which leaves room for inputs that the search does not see


class Repair(ABC):
    def __init__(self, path: KeyPath, alike: Sequence[list[Batch]], seen: Collection[Batch] = ()) -> None:
        """`alike` has the batches that the list is in force for, grouped by their settings.

        Those that are `seen` have shaped the settings already, so they cannot be held out.
        """
        self.path, self._alike, self._seen = path, alike, seen
        self.held_out = [batch for group in alike for batch in last_third(group) if batch not in seen]
        self.searched = [batch for group in alike for batch in group if batch not in self.held_out]
        self.decisions: dict[KeyPath, str] = {}  # the reason for each change that is no entry of the list

    @abstractmethod
    def error(self, batches: Sequence[Batch], *, before: bool = False) -> float: ...

    @abstractmethod
    def changes(self) -> dict[KeyPath, Any]:
        """The new value of each setting."""

    @abstractmethod
    def findings(self) -> list[Finding]: ...

    @abstractmethod
    def shares(self) -> Shares: ...

    @abstractmethod
    def _search(self, tolerance: float) -> None:
        """On `searched`, which may have grown since the last time."""

    def run(self, tolerance: float) -> None:
        while True:
            self._search(tolerance)
            if self.held_out:
                log.info("Checking on %s, held out", list_some(batch.name for batch in self.held_out))
            errors = {batch: self.error([batch]) for batch in self.held_out}
            if max(errors.values(), default=0.0) <= tolerance or self.error(self.searched) > tolerance:
                break
            worst = max(errors, key=errors.__getitem__)
            message = (
                f"this batch was held out, but had an error of {errors[worst]:.2g}, so it joined the search"
            )
            hint = "the other batches were not typical of it; give more, and more varied ones"
            raise_or_warn([warning("held-out-failed", message, hint=hint, file=worst.name)])
            self.held_out.remove(worst)
            self.searched.insert(0, worst)
        self._warn_if_unchecked()

    def _warn_if_unchecked(self) -> None:
        for group in self._alike:
            if any(batch in self.held_out for batch in group):
                continue
            why = "only one batch was given" if len(group) == 1 else "the search needed every batch"
            if group[1:] and group[-1] in self._seen:
                why = "calibration used the last batch"
            if group[0].profile is not None:
                why += f" for profiles[{group[0].profile}]"
            message = f"{why}, so the result was not checked on unseen inputs"
            raise_or_warn([warning("nothing-held-out", message, hint="give more batches of real inputs")])


def too_few_rows(metric: str, tolerance: float, held_out: Sequence[Sequence[Any]]) -> Iterator[Diagnostic]:
    """`held_out` has each batch's outputs. A share of 1% cannot show in fewer than a hundred rows."""
    if metric == "top1" and 0 < (rows := sum(map(count_rows, held_out))) * tolerance < 1:
        message = f"only {count_of(rows, 'row')} held out, which cannot show an error as low as {tolerance:g}"
        hint = f"give at least {3 * math.ceil(1 / tolerance):,} rows, of which a third is held out"
        yield warning("little-held-out", message, hint=hint)


def last_third(batches: Sequence[T]) -> Sequence[T]:
    return batches[-max(1, len(batches) // 3) :] if len(batches) > 1 else []
