"""Repairs one list of selectors, and checks the result on batches that the search has not seen."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.holdout import Split
from compilespec.accuracy.samples import Sample
from compilespec.core.keypath import KeyPath
from compilespec.graphs.statistics import Shares
from compilespec.model.wording import list_some
from compilespec.runtime.jobs import Job
from compilespec.tuning.result import Finding

log = logging.getLogger(__name__)
AIM = 0.8  # of the tolerance, which leaves room for inputs that the search does not see


class Repair(ABC):
    def __init__(self, path: KeyPath, jobs: Mapping[Sample, Job], seen: Collection[str]) -> None:
        """`jobs` has the samples that the list is in force for. Those that are `seen` cannot be held out."""
        alike: dict[object, list[Sample]] = defaultdict(list)
        for sample, job in jobs.items():
            alike[job.spec.precision, job.spec.quantization].append(sample)
        self.path, self.jobs, self.split = path, jobs, Split(alike.values(), seen)

    @abstractmethod
    def compare(self, sample: Sample, *, before: bool = False) -> Comparison:
        """Runs the repaired spec, or the one that was given."""

    @abstractmethod
    def changes(self) -> dict[KeyPath, Any]:
        """Gives the new value of each setting."""

    @abstractmethod
    def findings(self) -> Iterator[Finding]: ...

    @abstractmethod
    def shares(self) -> Shares: ...

    @abstractmethod
    def _search(self, tolerance: float) -> None:
        """Works on the searched samples, which may have grown since the last time."""

    def is_within(self, tolerance: float) -> bool:
        return all(self.compare(each).error <= tolerance for each in self.split.searched)

    def run(self, tolerance: float) -> None:
        self._search(tolerance)
        if self.split.held_out:
            log.info("Checking on %s, held out", list_some(each.name for each in self.split.held_out))
        if self.is_within(tolerance) and not self.split.validate(
            lambda each: self.compare(each).error, tolerance
        ):
            self._search(tolerance)
