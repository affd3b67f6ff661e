"""A build whose files are in the cache, and are made from the model when they are not."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.settings import locate
from compilespec.model.plan import Plan
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, next_float32
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.backends.protocol import Backend
from compilespec.runtime.builds.cold_check import check_once
from compilespec.runtime.builds.cut import Cut, JobFiles, key_of
from compilespec.runtime.builds.quantized import QuantizedCut
from compilespec.runtime.builds.refusals import find_refusals, known_refusals
from compilespec.runtime.builds.samples import Sample, distance_of, metric_of
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.check import Checked, check
from compilespec.runtime.compare import Call, sample_inputs
from compilespec.runtime.formats import Program, is_module
from compilespec.runtime.jobs import Job
from compilespec.runtime.manifest import Share
from compilespec.runtime.metrics import TUNE, Distance
from compilespec.runtime.noise import reason
from compilespec.runtime.report import Outcome, Report, untold
from compilespec.runtime.runner import SampleCheck, call_job
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_BISECT = "`compilespec bisect` finds the operators that the backend gets wrong"
_EXPORT = "the backend is not at fault: the model's export computes something else than the model"


class CachedBuild:
    backend: Backend
    program: Program

    def __init__(self, spec: CompileSpec, model: Any, strict: bool, use_cache: bool) -> None:
        is_waiting = is_module(model) and not any(profile.input_sets for profile in spec.profiles)
        self._module, self._strict = model if is_waiting else None, strict
        self._is_live = not isinstance(model, str | os.PathLike)  # its classes are the caller's own
        self.has_own_samples = is_waiting or not is_module(model)  # An input set is traced with zeros.
        self.checked = check(spec, None if is_waiting else model, "launch")
        self._told: list[Diagnostic] = []
        self._refused: dict[Job, dict[str, str]] = {}
        self._files: dict[Job, JobFiles] = {}
        self._cut: Cut | None = None
        self._quantized: QuantizedCut | None = None
        self.jobs: Sequence[Job] = []
        self.cache = Cache(use_cache, is_shared=False)
        self._accept(self.checked)

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.jobs:
            self.checked.add_model(self._module, [(args, kwargs)])
            self._accept(self.checked)

    def trace_for(self, given: Sequence[Call]) -> None:
        if not self.jobs and not given:
            raise SpecError(
                error("bad-batch", "an nn.Module with no input set needs a batch to be traced with")
            )
        if given:
            self.trace(given[0].args, given[0].kwargs)

    def _accept(self, checked: Checked) -> None:
        found = checked.diagnostics
        raise_or_warn(locate(checked.spec, [each for each in found if each not in self._told]), self._strict)
        self._told = found
        if checked.backend is not None and checked.program is not None:
            self.backend, self.program, self._module = checked.backend, checked.program, None
            is_shared = self.cache.is_enabled and all(job.program.digest for job in checked.jobs)
            self.cache = Cache(self.cache.is_enabled, is_shared)
            self.jobs = checked.jobs

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        report, warnings = self.checked.report(outcomes)
        return report, untold(warnings, self._told)

    @property
    def later_faults(self) -> list[Diagnostic]:
        return [each for each in self.checked.faults if each not in self._told] if self._refused else []

    def share(self) -> Share:
        plan = self.jobs[0].plan
        return Share(
            len(plan.graph.operators), len(plan.graph.operators) - len(plan.left_out), len(plan.groups)
        )

    def notes(self, job: Job) -> list[str]:
        return self.checked.notes(job)

    @functools.cached_property
    def interface(self) -> calls.Interface:
        """It takes the model's framework to work out, so it is cached."""
        program = self.program
        if self._is_live or self.cache.folder is None:
            return program.interface

        def write(path: Path) -> None:
            interface = program.interface
            path.write_bytes(adapter.dump_json(interface if interface.is_portable else None))

        adapter: TypeAdapter[calls.Interface | None] = TypeAdapter(calls.Interface | None)
        key = make_key(key_of(program, self.cache), "interface")
        stored = adapter.validate_json(self.cache.file(key, "interface.json", write).read_bytes())
        return program.interface if stored is None or program.is_loaded else stored

    def interface_of(self, job: Job) -> calls.Interface:
        return self.interface if job.program is self.program else job.program.interface

    @functools.cached_property
    def state_names(self) -> list[str]:
        """What one branch of a module writes, another may read."""
        return sorted({name for job in self.jobs for name in self.interface_of(job).state})

    def state(self) -> dict[str, Any]:
        held = ((job.program, name) for job in self.jobs for name in self.interface_of(job).state)
        return {name: program.weights()[name].detach().clone() for program, name in held}

    def compile(self, job: Job, device: str) -> CompiledJob:
        while True:
            cut = self.cut(job)
            if not (refused := known_refusals(cut)):
                try:
                    return self.final_cut(job).compile(device)
                except SpecError as failure:
                    if not (refused := find_refusals(cut, failure)):
                        raise
            self._refused[job] = self._refused.get(job, {}) | refused
            self.checked.leave_out(job, self._refused[job])

    def compile_without(self, job: Job, left_out: Iterable[str]) -> CompiledJob:
        """For an experiment, which leaves the job as it is, and quantises nothing."""
        refused = self._refused.get(job, {}) | dict.fromkeys(left_out, "left out for a trial")
        return self._cut_of(job, self.checked.plan_without(job.input_set.model, refused)).compile(
            job.devices[0]
        )

    def cut(self, job: Job) -> Cut:
        """By its plan as it is now, which compiling may change."""
        return self._cut_of(job, job.plan)

    def final_cut(self, job: Job) -> Cut:
        """The one that the backend gets."""
        cut = self.cut(job)
        if not job.spec.quantization.weights:
            return cut
        if self._quantized is None or self._quantized.source is not cut:
            self._quantized = QuantizedCut(cut, job.spec, self.cache)
        return self._quantized

    def _cut_of(self, job: Job, plan: Plan) -> Cut:
        if job not in self._files:
            self._files[job] = JobFiles(
                job, self.backend, self.cache, self.interface_of(job), self.state_names
            )
        if self._cut is None or self._cut.plan is not plan or self._cut.files is not self._files[job]:
            self._cut = Cut(self._files[job], plan)
        return self._cut

    def finish(self) -> None:
        self._files, self._cut, self._quantized = {}, None, None
        self.cache.trim()

    def inputs_for(self, job: Job) -> tuple[list[Any], str]:
        values, is_seeded = sample_inputs(job.program, job.input_set)
        return values, "seeded random inputs" if is_seeded else "the archive's sample inputs"

    def check_on_samples(self, job: Job, copies: Sequence[CompiledJob]) -> SampleCheck:
        return check_once(self.final_cut(job), copies[0], self.state, self.has_own_samples, self.remedy)

    def hold(self, job: Job, values: Sequence[Any], state: Mapping[str, Any], found: Results) -> float:
        distance, tolerance = self._distance(job, values, state, found, job.spec.metric), job.spec.tolerance
        if tolerance and distance.error > tolerance:
            hint = self.remedy(job, values, tolerance)
            self.finish()
            raise distance.beyond(tolerance, hint)
        return distance.error

    def _distance(
        self, job: Job, values: Sequence[Any], state: Mapping[str, Any], found: Results, metric: str
    ) -> Distance:
        program, interface = job.program, self.interface_of(job)
        try:
            expected = program.reference(program.as_traced(values), state)
        except SpecError:
            raise
        except Exception as exception:
            message = f"cannot compare with the reference, which fails on this call: {reason(exception)}"
            raise SpecError(error("call-failed", message, ("tolerance",))) from exception
        return distance_of(job, interface, Sample(list(values), expected), state, found, metric)

    def error_of(self, job: Job, compiled: CompiledJob, values: Sequence[Any]) -> float:
        """Of a first call."""
        state = self.state()
        found = call_job(job, self.interface_of(job), compiled, values, state)
        return self._distance(job, values, state, found, metric_of(job)).error

    def remedy(self, job: Job, values: Sequence[Any], tolerance: float) -> str:
        """If it is as far off with the same precision and no backend, the backend is not to blame."""
        is_lowered = job.spec.precision.compute != "float32"
        log.info("Finding what is to blame")
        try:
            if (
                job.spec.quantization.weights
                and self.error_of(job, self.compile_without(job, ()), values) <= tolerance
            ):
                return TUNE
            left_out = self.compile_without(job, (each.name for each in job.plan.graph.operators))
            is_backends = self.error_of(job, left_out, values) <= tolerance
        except SpecError:
            is_backends = not is_lowered
        if is_backends:
            return self.magnifies_rounding(job, values, tolerance) or _BISECT
        return TUNE if is_lowered else _EXPORT

    def magnifies_rounding(self, job: Job, values: Sequence[Any], tolerance: float) -> str | None:
        """Says so, if the reference itself leaves the tolerance when its inputs change in their last bit."""
        nudged, state = list(map(next_float32, values)), self.state()
        if all(one is other for one, other in zip(nudged, values, strict=True)):
            return None
        try:
            found = job.program.reference(job.program.as_traced(nudged), state)
        except Exception:  # The model may raise anything on inputs that it was not given.
            return None
        if (moved := self._distance(job, values, state, found, metric_of(job)).error) <= tolerance:
            return None
        return (
            "the model magnifies any rounding: the last bit of its inputs moves the reference by "
            f"{moved:.3g}, so no backend can be held closer than that"
        )
