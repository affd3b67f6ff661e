"""One trial of `search`. It may run on another host, so it times the baseline there too."""

import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.holdout import Split
from compilespec.accuracy.own_metric import call_metric
from compilespec.core.keypath import KeyPath
from compilespec.spec.compile_spec import CompileSpec
from compilespec.tuning.bench import Measurement, measurement_of
from compilespec.tuning.candidates.process import FailedError, Limits, Process
from compilespec.tuning.candidates.timing import Speed, Timing, compare_in, time_interleaved, unchecked

_TIMED_BATCHES = 2


@dataclass(frozen=True)
class Candidate:
    name: str
    spec: CompileSpec
    comments: Mapping[KeyPath, Sequence[str]] = field(default_factory=dict)  # `tune`'s
    is_tuned: bool = False


@dataclass(frozen=True)
class TrialResult:
    candidate: Candidate
    measurement: Measurement
    compared: Mapping[str, Comparison] = field(default_factory=dict)  # by the digest of each sample
    speed: Speed = Speed(0, 0, 0)  # noqa: RUF009 (a tuple)
    unmet_settings: Collection[str] = ()  # the paths of those that made it fail, or were substituted

    @classmethod
    def failed(cls, candidate: Candidate, why: str) -> "TrialResult":
        return cls(candidate, Measurement(name=candidate.name, spec=candidate.spec, failure=why))


@dataclass(frozen=True)
class SearchContext:
    """What every trial shares."""

    baseline: Candidate
    path: str  # of the model
    evaluator: Evaluator
    split: Split
    tolerance: float
    limits: Limits

    def time(self, candidates: Sequence[Candidate], rounds: int) -> list[TrialResult]:
        samples = [*self.split.searched, *self.split.validation]
        others = [each for each in candidates if each.spec != self.baseline.spec]
        first, *rest = timings = [
            Timing(each.name, each.spec, self.path, samples, self.evaluator)
            for each in (self.baseline, *others)
        ]
        if len(others) == len(candidates):
            first.evaluator = None
        time_interleaved(timings, rounds, self.limits, timed=_TIMED_BATCHES)
        results = []
        for candidate in candidates:
            timing = rest[others.index(candidate)] if candidate in others else first
            if why := timing.failure or first.failure:
                result = TrialResult.failed(candidate, why)
            else:
                measured = measurement_of(timing, [each for each in timings if not each.failure])
                result = TrialResult(candidate, measured, timing.compared, timing.speed_over(first))
            unmet = tuple(filter(None, (timing.failed_setting, *timing.substitutions)))
            results.append(dataclasses.replace(result, unmet_settings=unmet))
        return results

    def tune(self, candidates: Sequence[Candidate], rounds: int) -> list[TrialResult]:
        [given] = candidates
        given = dataclasses.replace(given, name=f"{given.name}, tuned", is_tuned=True)
        batches = [each.inputs for each in self.split.searched]
        deadline = (time.time() + self.limits.deadline) / 2  # A coarse answer is better than one too late.
        function = self.evaluator.function
        try:
            with Process(self.limits) as process:
                request = given.spec, self.path, batches, self.tolerance, deadline, bool(function)
                spec, comments = process.ask(
                    "tune", *request, answer=function and partial(call_metric, function)
                )
        except FailedError as failure:
            return [TrialResult.failed(given, str(failure))]
        return self.time([dataclasses.replace(given, spec=spec, comments=comments)], rounds)

    def test(self, spec: CompileSpec) -> dict[str, Comparison]:
        """Measures the winner on the samples that no trial has run."""
        with Process(self.limits) as process:
            process.ask("launch", unchecked(spec), self.path, self.split.searched[0].inputs)
            return compare_in(process, self.split.test, self.evaluator)
