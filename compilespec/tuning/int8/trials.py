"""Runs the model on its real backend, as the error of int8 depends on that."""

import logging
from collections.abc import Iterable

from compilespec.accuracy.batches import naming
from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Sample
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.quantize import QuantizedCut
from compilespec.model.wording import count_of
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.cache import Cache
from compilespec.runtime.jobs import job_for

log = logging.getLogger(__name__)
Kept = frozenset[str]  # the addresses of the operators that a trial keeps in float, beside the spec's


class Int8Trials:
    def __init__(self, build: CachedBuild, samples: Iterable[Sample], evaluator: Evaluator) -> None:
        self.jobs = {sample: job_for(build.jobs, sample.values) for sample in samples}
        self._build, self._evaluator = build, evaluator
        self._compared: dict[tuple[Kept, Sample], Comparison] = {}
        self._latest: dict[PlannedJob, tuple[Kept, list[CompiledJob]]] = {}
        self._count = 0

    def compare(self, kept: Kept, sample: Sample) -> Comparison:
        if (kept, sample) not in self._compared:
            run = on_each(self._compiled(kept, self.jobs[sample]))
            with naming(sample.name):
                self._compared[kept, sample] = self._evaluator.compare(sample, run(sample))
        return self._compared[kept, sample]

    def _compiled(self, kept: Kept, job: PlannedJob) -> list[CompiledJob]:
        if job not in self._latest or self._latest[job][0] != kept:
            self._latest.pop(job, None)  # first, as each has its own weights
            self._count += 1
            log.info("Trial %d: %s kept in float32", self._count, count_of(len(kept), "operator"))
            cut = QuantizedCut(self._build.unquantized(job), job.spec, Cache(False, False), kept)
            self._latest[job] = kept, list(map(cut.compile, job.devices))
        return self._latest[job][1]
