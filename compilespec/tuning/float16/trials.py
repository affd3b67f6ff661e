"""Runs the model with no backend, and with its values rounded to 16 bits after every operator."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Results, Sample
from compilespec.graphs import Program
from compilespec.graphs.statistics import Shares
from compilespec.model.wording import count_of
from compilespec.runtime import calls
from compilespec.runtime.jobs import Job
from compilespec.runtime.libraries import reason
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import Selector

log = logging.getLogger(__name__)


class Float16Trials:
    """Runs and remembers trials. `added` is always on top of the spec's `keep_fp32` for a sample."""

    def __init__(self, program: Program, jobs: Mapping[Sample, Job], evaluator: Evaluator) -> None:
        self._program, self._jobs, self._evaluator = program, jobs, evaluator
        self.statistics = program.statistics()
        self.operators = list(self.statistics.by_operator)
        self.count = 0
        self._compared: dict[tuple[frozenset[Selector], Sample], Comparison] = {}
        self._failures: dict[frozenset[Selector], str] = {}
        self._latest: tuple[Precision, Program] | None = None  # only one, as each has its own weights

    def precision(self, sample: Sample, added: Iterable[Selector] = ()) -> Precision:
        given = self._jobs[sample].spec.precision
        return dataclasses.replace(given, keep_fp32=(*given.keep_fp32, *added))

    def error(self, added: Sequence[Selector], samples: Sequence[Sample], enough: float = math.inf) -> float:
        """Gives the worst error, or the first one that is beyond `enough`."""
        worst, kept = 0.0, frozenset(added)
        for sample in sorted(samples, key=lambda each: (kept, each) not in self._compared):
            worst = max(worst, self.compare(added, sample).error)
            if worst > enough or worst == math.inf:
                break
        return worst

    def compare(self, added: Sequence[Selector], sample: Sample) -> Comparison:
        if (key := (frozenset(added), sample)) not in self._compared:
            lowered = self._lowered(self.precision(sample, added))
            log.info(
                "Trial %d: %s added to keep_fp32, on %s",
                self.count,
                count_of(len(added), "selector"),
                sample.name,
            )
            try:
                found = lowered.run(calls.lowered(self._jobs[sample].input_set, sample.values))
            except Exception as exception:  # such as an op with no 16-bit kernel, or an index made from a NaN
                self._failures[key[0]] = reason(exception)
                found = Results([None] * len(sample.expected.outputs), {})
            self._compared[key] = self._evaluator.compare(sample, [found])
        return self._compared[key]

    def failure(self, added: Iterable[Selector]) -> str | None:
        """Says why an earlier trial could not run at all."""
        return self._failures.get(frozenset(added))

    def shares(self, added: Sequence[Selector], sample: Sample) -> Shares:
        return self.statistics.shares(self._lowered(self.precision(sample, added)))

    def _lowered(self, precision: Precision) -> Program:
        if self._latest is None or self._latest[0] != precision:
            self._latest = None
            self.count += 1
            self._latest = precision, self._program.lower(precision)[0]
        return self._latest[1]
