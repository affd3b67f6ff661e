"""A build whose files are in the cache, and are made from the model when they are not."""

import functools
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.settings import locate
from compilespec.model.plan import Plan
from compilespec.runtime import calls
from compilespec.runtime.arrays import Distance, Results
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.backends.protocol import Backend
from compilespec.runtime.builds.cut import Cut, JobFiles, key_of
from compilespec.runtime.builds.refusals import find_refusals, known_refusals
from compilespec.runtime.builds.samples import check_on_samples
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.check import Checked, check
from compilespec.runtime.compare import worst_result
from compilespec.runtime.formats import Program, is_module
from compilespec.runtime.jobs import Job
from compilespec.runtime.noise import reason
from compilespec.runtime.report import Outcome, Report, untold
from compilespec.runtime.runner import SampleCheck, call_job
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_TUNE = "`compilespec tune` finds the operators to keep in float32"
_BISECT = "`compilespec bisect` finds the operators that the backend gets wrong"
_EXPORT = "the backend is not at fault: the model's export computes something else than the model"


class CachedBuild:
    backend: Backend
    program: Program

    def __init__(self, spec: CompileSpec, model: Any, strict: bool, use_cache: bool) -> None:
        is_waiting = is_module(model) and not any(profile.input_sets for profile in spec.profiles)
        self._module, self._strict = model if is_waiting else None, strict
        self._is_live = not isinstance(model, str | os.PathLike)  # its classes are the caller's own
        self._has_own_samples = is_waiting or not is_module(model)  # An input set is traced with zeros.
        self._checked = check(spec, None if is_waiting else model, "launch")
        self._told: list[Diagnostic] = []
        self._refused: dict[Job, dict[str, str]] = {}
        self._files: dict[Job, JobFiles] = {}
        self._cut: Cut | None = None
        self.jobs: Sequence[Job] = []
        self.cache = Cache(use_cache, is_shared=False)
        self._accept(self._checked)

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self.jobs:
            self._checked.add_model(self._module, [(args, kwargs)])
            self._accept(self._checked)

    def _accept(self, checked: Checked) -> None:
        found = checked.diagnostics
        raise_or_warn(locate(checked.spec, [each for each in found if each not in self._told]), self._strict)
        self._told = found
        if checked.backend is not None and checked.program is not None:
            self.backend, self.program, self._module = checked.backend, checked.program, None
            is_shared = self.cache.is_enabled and all(job.program.digest for job in checked.jobs)
            self.cache = Cache(self.cache.is_enabled, is_shared)
            self.jobs = checked.jobs
        elif self._module is None:
            raise SpecError(error("not-a-model", "a launch needs a model, and None is not one"))

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        report, warnings = self._checked.report(outcomes)
        return report, untold(warnings, self._told)

    @property
    def later_faults(self) -> list[Diagnostic]:
        return [each for each in self._checked.faults if each not in self._told] if self._refused else []

    def notes(self, job: Job) -> list[str]:
        return self._checked.notes(job)

    @functools.cached_property
    def interface(self) -> calls.Interface:
        """It takes the model's framework to work out, so it is cached."""
        program = self.program
        if self._is_live or self.cache.folder is None:
            return program.interface

        def write(path: Path) -> None:
            interface = program.interface
            path.write_text(json.dumps(interface.to_dynamic() if interface.is_portable else None))

        key = make_key(key_of(program, self.cache), "interface")
        stored = json.loads(self.cache.file(key, "interface.json", write).read_text())
        if stored is None or program.is_loaded:
            return program.interface
        return calls.Interface.from_dynamic(stored)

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
            cut = self._cut_of(job, job.plan)
            if not (refused := known_refusals(cut)):
                try:
                    return cut.compile(device)
                except SpecError as failure:
                    if not (refused := find_refusals(cut, failure)):
                        raise
            self._refused[job] = self._refused.get(job, {}) | refused
            self._checked.leave_out(job, self._refused[job])

    def compile_without(self, job: Job, left_out: Iterable[str]) -> CompiledJob:
        """For an experiment, which leaves the job as it is."""
        refused = self._refused.get(job, {}) | dict.fromkeys(left_out, "left out for a trial")
        return self._cut_of(job, self._checked.plan_without(job.input_set.model, refused)).compile(
            job.devices[0]
        )

    def _cut_of(self, job: Job, plan: Plan) -> Cut:
        if job not in self._files:
            self._files[job] = JobFiles(
                job, self.backend, self.cache, self.interface_of(job), self.state_names
            )
        if self._cut is None or self._cut.plan is not plan or self._cut.files is not self._files[job]:
            self._cut = Cut(self._files[job], plan)
        return self._cut

    def finish(self) -> None:
        self._files, self._cut = {}, None

    def check_on_samples(self, job: Job, compiled: CompiledJob) -> SampleCheck:
        remedy = functools.partial(self.remedy, job)
        return check_on_samples(
            self._cut_of(job, job.plan), compiled, self.state, self._has_own_samples, remedy
        )

    def distance(self, job: Job, values: Sequence[Any], state: Mapping[str, Any], found: Results) -> Distance:
        program, interface = job.program, self.interface_of(job)
        try:
            expected = program.reference(program.as_traced(values), state)
        except SpecError:
            raise
        except Exception as exception:
            message = f"cannot compare with eager float32, which fails on this call: {reason(exception)}"
            raise SpecError(error("call-failed", message, ("tolerance",))) from exception
        return worst_result(program, interface, found, expected, values, state)

    def error_of(self, job: Job, compiled: CompiledJob, values: Sequence[Any]) -> float:
        """Of a first call."""
        state = self.state()
        found = call_job(job, self.interface_of(job), compiled, values, state)
        return self.distance(job, values, state, found).error

    def remedy(self, job: Job, values: Sequence[Any], tolerance: float) -> str:
        """If torch is as far off with the same precision, the backend is not to blame."""
        is_lowered = job.spec.precision.compute != "float32"
        log.info("Finding what is to blame")
        try:
            in_torch = self.compile_without(job, (each.name for each in job.plan.graph.operators))
            is_backends = self.error_of(job, in_torch, values) <= tolerance
        except SpecError:
            is_backends = not is_lowered
        return _BISECT if is_backends else _TUNE if is_lowered else _EXPORT
