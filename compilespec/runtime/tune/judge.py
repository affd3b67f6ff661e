"""The trials of `tune`: how far the model is from its reference, with some operators kept in float32."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from compilespec.core.keypath import KeyPath
from compilespec.model.wording import count_of
from compilespec.runtime import calls
from compilespec.runtime.builds.cached import CachedBuild
from compilespec.runtime.builds.quantized import QuantizedCut
from compilespec.runtime.cache import Cache
from compilespec.runtime.compare import Batch
from compilespec.runtime.formats import Program
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.jobs import Job
from compilespec.runtime.metrics import largest_error
from compilespec.runtime.noise import reason
from compilespec.runtime.runner import call_job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Precision
from compilespec.spec.selectors import Selector

log = logging.getLogger(__name__)


class Float16Judge:
    """Runs the model with no backend, and with its values rounded to 16 bits after every operator.

    `added` is always on top of the `keep_fp32` that the spec has in force for a batch.
    """

    def __init__(self, program: Program, spec: CompileSpec) -> None:
        self._program = program
        self.survey = program.survey(largest_error)
        self.operators = list(self.survey.readings)
        self.trials = 0
        self._spec = spec
        self._errors: dict[tuple[frozenset[Selector], Batch], float] = {}
        self._failures: dict[frozenset[Selector], str] = {}
        self._latest: tuple[Precision, Program] | None = None  # only one, as each has its own weights

    def precision(self, batch: Batch, added: Iterable[Selector] = ()) -> Precision:
        given = self._spec.for_profile(batch.profile).precision
        return dataclasses.replace(given, keep_fp32=(*given.keep_fp32, *added))

    def error(self, added: Sequence[Selector], batches: Sequence[Batch], enough: float = math.inf) -> float:
        """The worst error, or the first one that is beyond `enough`."""
        worst = 0.0
        kept = frozenset(added)
        for batch in sorted(batches, key=lambda each: (kept, each) not in self._errors):
            if (kept, batch) not in self._errors:
                self._errors[kept, batch] = self._run(added, batch)
            worst = max(worst, self._errors[kept, batch])
            if worst > enough or worst == math.inf:
                break
        return worst

    def failure(self, added: Iterable[Selector]) -> str | None:
        """Why an earlier trial could not run at all."""
        return self._failures.get(frozenset(added))

    def shares(self, added: Sequence[Selector], batch: Batch) -> Shares:
        return self.survey.shares(self._lowered(self.precision(batch, added)))

    def _run(self, added: Sequence[Selector], batch: Batch) -> float:
        precision = self.precision(batch, added)
        lowered = self._lowered(precision)
        log.info("Trial %d: %s kept, on %s", self.trials, count_of(len(added), "place"), batch.name)
        try:
            outputs = lowered.run(calls.lowered(batch.input_set, batch.inputs))
        except Exception as exception:  # such as an op with no 16-bit kernel, or an index made from a NaN
            self._failures[frozenset(added)] = reason(exception)
            return math.inf
        return largest_error(outputs, batch.expected.outputs, self._spec.metric)

    def _lowered(self, precision: Precision) -> Program:
        if self._latest is None or self._latest[0] != precision:
            self._latest = None
            self.trials += 1
            self._latest = precision, self._program.lower(precision, {})[0]
        return self._latest[1]


class Int8Trial(NamedTuple):
    """How it differs from the spec."""

    kept: frozenset[str] = frozenset()  # operators, by their addresses
    flipped: frozenset[KeyPath] = frozenset()  # where `reduce_range` has its other value


class Errors(NamedTuple):
    by_metric: float
    relative: float  # which still ranks two trials where `top1` calls them equal


class Int8Judge:
    """Runs the model on its real backend, as the error depends on that and on the processor."""

    def __init__(self, build: CachedBuild, range_paths: Mapping[Batch, KeyPath]) -> None:
        """`range_paths` says which `reduce_range` each batch follows."""
        jobs = {job.input_set: job for job in build.jobs}
        self.jobs = {batch: jobs[calls.choose(list(jobs), batch.inputs)] for batch in range_paths}
        self._build, self._range_paths = build, range_paths
        self._errors: dict[tuple[Int8Trial, Batch], Errors] = {}
        self._latest: dict[Job, tuple[Int8Trial, Any]] = {}
        self._trials = 0

    def worst(self, trial: Int8Trial, batches: Iterable[Batch]) -> Errors:
        return Errors(*map(max, zip(*(self._of(trial, each) for each in batches), strict=True)))

    def _of(self, trial: Int8Trial, batch: Batch) -> Errors:
        trial = trial._replace(flipped=trial.flipped & {self._range_paths[batch]})
        if (trial, batch) not in self._errors:
            build, job = self._build, self.jobs[batch]
            compiled = self._compiled(trial, job)
            found = call_job(job, build.interface_of(job), compiled, batch.inputs, build.state()).outputs
            wanted = batch.expected.outputs
            self._errors[trial, batch] = Errors(
                largest_error(found, wanted, job.spec.metric), largest_error(found, wanted)
            )
        return self._errors[trial, batch]

    def _compiled(self, trial: Int8Trial, job: Job) -> Any:
        if job not in self._latest or self._latest[job][0] != trial:
            self._latest.pop(job, None)  # first, as each has its own weights
            self._trials += 1
            log.info("Trial %d: %s kept", self._trials, count_of(len(trial.kept), "operator"))
            given = job.spec.quantization
            settings = dataclasses.replace(given, reduce_range=given.reduce_range != bool(trial.flipped))
            tried = dataclasses.replace(job.spec, quantization=settings)
            cut = QuantizedCut(self._build.cut(job), tried, Cache(False, False), trial.kept)
            self._latest[job] = trial, cut.compile(job.devices[0])
        return self._latest[job][1]
