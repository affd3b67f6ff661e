"""One trial of `search`. It may run on another host, so it times the baseline there too."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.holdout import Split
from compilespec.core.keypath import KeyPath
from compilespec.runtime.bench.comparing import Measurement, measurement_of
from compilespec.runtime.bench.process import FailedError, Patience, Process
from compilespec.runtime.bench.race import Entrant, Speed, errors_in, race, unchecked
from compilespec.spec.compile_spec import CompileSpec

_TIMED_BATCHES = 2


@dataclass(frozen=True)
class Candidate:
    name: str
    spec: CompileSpec
    comments: Mapping[KeyPath, Sequence[str]] = field(default_factory=dict)  # `tune`'s
    is_tuned: bool = False


@dataclass(frozen=True)
class Verdict:
    candidate: Candidate
    measurement: Measurement
    errors: Mapping[str, float] = field(default_factory=dict)  # by the digest of each sample
    speed: Speed = Speed(0, 0, 0)  # noqa: RUF009 (a tuple)

    @classmethod
    def failed(cls, candidate: Candidate, why: str) -> "Verdict":
        return cls(candidate, Measurement(name=candidate.name, spec=candidate.spec, failure=why))


@dataclass(frozen=True)
class Arena:
    """What every trial shares."""

    baseline: Candidate
    path: str  # of the model
    evaluator: Evaluator
    split: Split
    tolerance: float
    patience: Patience

    def time(self, candidates: Sequence[Candidate], rounds: int) -> list[Verdict]:
        samples = [*self.split.searched, *self.split.validation]
        others = [each for each in candidates if each.spec != self.baseline.spec]
        first, *rest = entrants = [
            Entrant(each.name, each.spec, self.path, samples, self.evaluator)
            for each in (self.baseline, *others)
        ]
        if len(others) == len(candidates):
            first.evaluator = None
        race(entrants, rounds, self.patience, timed=_TIMED_BATCHES)
        verdicts = []
        for candidate in candidates:
            entrant = rest[others.index(candidate)] if candidate in others else first
            if why := entrant.failure or first.failure:
                verdicts.append(Verdict.failed(candidate, why))
            else:
                rivals = [each for each in entrants if not each.failure]
                verdicts.append(
                    Verdict(
                        candidate, measurement_of(entrant, rivals), entrant.errors, entrant.speed_over(first)
                    )
                )
        return verdicts

    def tune(self, candidates: Sequence[Candidate], rounds: int) -> list[Verdict]:
        [given] = candidates
        given = dataclasses.replace(given, name=f"{given.name}, tuned", is_tuned=True)
        batches = [each.inputs for each in self.split.searched]
        hurry = (time.time() + self.patience.deadline) / 2  # A coarse answer is better than one too late.
        try:
            with Process(self.patience) as process:
                spec, comments = process.ask("tune", given.spec, self.path, batches, self.tolerance, hurry)
        except FailedError as failure:
            return [Verdict.failed(given, str(failure))]
        return self.time([dataclasses.replace(given, spec=spec, comments=comments)], rounds)

    def test(self, spec: CompileSpec) -> dict[str, float]:
        """Measures the winner on the samples that no trial has run."""
        with Process(self.patience) as process:
            process.ask("launch", unchecked(spec), self.path, self.split.searched[0].inputs)
            return errors_in(process, self.split.test, self.evaluator)
