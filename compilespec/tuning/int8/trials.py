"""Runs the model on its real backend, as the error of int8 depends on that and on the processor."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

from compilespec.accuracy.batches import naming
from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Sample
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.quantize import QuantizedCut
from compilespec.core.keypath import KeyPath
from compilespec.model.wording import count_of
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.cache import Cache
from compilespec.runtime.jobs import job_for

log = logging.getLogger(__name__)


class Int8Trial(NamedTuple):
    """How it differs from the spec."""

    kept: frozenset[str] = frozenset()  # operators, by their addresses
    flipped: frozenset[KeyPath] = frozenset()  # where `reduce_range` has its other value


class Int8Trials:
    def __init__(
        self, build: CachedBuild, range_paths: Mapping[Sample, KeyPath], evaluator: Evaluator
    ) -> None:
        """`range_paths` says which `reduce_range` each sample follows."""
        self.jobs = {sample: job_for(build.jobs, sample.values) for sample in range_paths}
        self._build, self._range_paths, self._evaluator = build, range_paths, evaluator
        self._compared: dict[tuple[Int8Trial, Sample], Comparison] = {}
        self._latest: dict[PlannedJob, tuple[Int8Trial, list[CompiledJob]]] = {}
        self._count = 0

    def compare(self, trial: Int8Trial, sample: Sample) -> Comparison:
        trial = trial._replace(flipped=trial.flipped & {self._range_paths[sample]})
        if (trial, sample) not in self._compared:
            run = on_each(self._compiled(trial, self.jobs[sample]))
            with naming(sample.name):
                self._compared[trial, sample] = self._evaluator.compare(sample, run(sample))
        return self._compared[trial, sample]

    def _compiled(self, trial: Int8Trial, job: PlannedJob) -> list[CompiledJob]:
        if job not in self._latest or self._latest[job][0] != trial:
            self._latest.pop(job, None)  # first, as each has its own weights
            self._count += 1
            log.info("Trial %d: %s kept", self._count, count_of(len(trial.kept), "operator"))
            given = job.spec.quantization
            settings = dataclasses.replace(given, reduce_range=given.reduce_range != bool(trial.flipped))
            tried = dataclasses.replace(job.spec, quantization=settings)
            cut = QuantizedCut(self._build.cut(job), tried, Cache(False, False), trial.kept)
            self._latest[job] = trial, list(map(cut.compile, job.devices))
        return self._latest[job][1]
