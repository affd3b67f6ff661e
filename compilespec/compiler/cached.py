"""A build whose files are in the cache, and are made from the model when they are not.

A stage's key is its input's key, its tools' versions and the settings that it reads. When the cache has all
that a backend asks for, the model is never loaded.
"""

import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from compilespec.accuracy.batches import Batch, read_batches
from compilespec.accuracy.evaluation import Diagnosis, Evaluation, evaluation_from
from compilespec.accuracy.samples import NoSamplesError, Sample, write_sample
from compilespec.compiler.calibration import calibration_files
from compilespec.compiler.check import check
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.cut import Cut, JobFiles, key_of
from compilespec.compiler.diagnosis import diagnose
from compilespec.compiler.fallback import find_refusals, known_refusals
from compilespec.compiler.fidelity import FidelityCheck, UnfaithfulError, unfaithful
from compilespec.compiler.quantize import QuantizedCut
from compilespec.compiler.reference import ProgramReference
from compilespec.compiler.skipping import SkippingCut
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.report import Outcome, Report, untold
from compilespec.core.settings import locate
from compilespec.graphs import Program, is_module
from compilespec.graphs.known_issues.nans import inputs_that_lose_nan
from compilespec.model.plan import Plan
from compilespec.model.readers.opening import format_of
from compilespec.model.wording import list_some
from compilespec.runtime import calls
from compilespec.runtime.backends import is_installed, own_name
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.backends.protocol import Backend
from compilespec.runtime.cache import Cache, make_key
from compilespec.runtime.jobs import COMPARED_BY, Reads
from compilespec.spec.compile_spec import CompileSpec

log = logging.getLogger(__name__)

_CHECKED_BY = Reads(*COMPARED_BY)
_COMPILED_BY = Reads("backend_options", *COMPARED_BY)


class CachedBuild:
    backend: Backend
    program: Program
    is_measured = False  # Its caller compares real batches itself, and wants the figures of a bad result too.

    def __init__(
        self, spec: CompileSpec, model: Any, strict: bool, use_cache: bool, told: Collection[Diagnostic] = ()
    ) -> None:
        """The warnings that have been `told` are not given."""
        is_waiting = is_module(model) and not any(profile.input_sets for profile in spec.profiles)
        self._module, self._strict = model if is_waiting else None, strict
        self._is_live = not isinstance(model, str | os.PathLike)  # its classes are the caller's own
        self.has_own_samples = is_waiting or not is_module(model)  # An input set is traced with zeros.
        self.checked = check(spec, None if is_waiting else model, "launch", format_of(model))
        self.told = list(told)
        self._refused: dict[PlannedJob, dict[str, str]] = {}
        self._files: dict[PlannedJob, JobFiles] = {}
        self._keys: dict[PlannedJob, list[object]] = {}  # of what each was compiled from
        self._cut: Cut | None = None
        self.jobs: Sequence[PlannedJob] = []
        self.cache = Cache(use_cache, is_shared=False)
        self._accept()

    def trace(self, *batches: Batch) -> Sequence[PlannedJob]:
        if self.jobs:
            return []
        if files := calibration_files(self.checked.spec):  # They must fit too.
            batches = (*batches, *read_batches(files))
        if not batches:
            raise SpecError(
                error("bad-batch", "an nn.Module with no input set needs a batch to be traced with")
            )
        self.checked.add_model(self._module, batches)
        self._accept()
        return self.jobs

    def _accept(self) -> None:
        checked = self.checked
        found = checked.diagnostics
        raise_or_warn(locate(checked.spec, [each for each in found if each not in self.told]), self._strict)
        self.told = found
        if checked.backend is not None and checked.program is not None:
            self.backend, self.program, self._module = checked.backend, checked.program, None
            is_shared = self.cache.is_enabled and all(job.program.digest for job in checked.jobs)
            self.cache = Cache(self.cache.is_enabled, is_shared)
            self.jobs = checked.jobs

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """Makes the report, and the warnings about what only compiling could show."""
        report, warnings = self.checked.report(outcomes)
        later = [each for each in self.checked.faults if each not in self.told] if self._refused else []
        return report, later + untold(warnings, self.told)

    @functools.cached_property
    def _interface(self) -> calls.Interface:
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

    def interface_of(self, job: PlannedJob) -> calls.Interface:
        return self._interface if job.program is self.program else job.program.interface

    def state(self) -> dict[str, Any]:
        """Gives the weights that any job writes, as another branch of the module may read them."""
        return {
            name: job.program.weights()[name] for job in self.jobs for name in self.interface_of(job).state
        }

    def compile(
        self,
        job: PlannedJob,
        devices: Sequence[str],
        compile_cut: Callable[[Cut, Sequence[str]], list[CompiledJob]] | None = None,
    ) -> list[CompiledJob]:
        """Compiles a job, with a fallback for refused or wrong operators. `compile_cut` makes each try."""
        # Checks that were skipped for lack of a reference must run once it is installed.
        has_reference = job.input_set.model.format != "onnx" or is_installed("onnxruntime")
        while True:
            cut = self.cut(job)
            final = self._rewritten(cut)
            compared = [final.key, cut.files.backend_key, job.devices, has_reference]
            key = make_key(*compared, _COMPILED_BY.key(job.spec))
            refused = known_refusals(cut) or (self.cache.has(key) and self._verdict(job, key)["wrong"])
            if not refused:
                try:
                    copies = compile_cut(final, devices) if compile_cut else list(map(final.compile, devices))
                except SpecError as failure:
                    if not (refused := find_refusals(cut, failure)):
                        raise
                else:
                    if not (refused := (verdict := self._verdict(job, key, copies))["wrong"]):
                        break
            self._refused[job] = self._refused.get(job, {}) | refused
            self.checked.leave_out(job, self._refused[job])
        if verdict["beyond repair"] and not job.spec.tolerance and not self.is_measured:
            raise unfaithful(job.spec.backend, verdict["beyond repair"])
        self._keys[job] = [*compared, _CHECKED_BY.key(job.spec)]
        job.loses_nan = inputs_that_lose_nan(own_name(self.backend), job.input_set.model, job.plan.left_out)
        job.notes = [
            self.cache.use,
            *([f"it refuses a NaN in {list_some(job.loses_nan)}"] if job.loses_nan else []),
        ]
        self.finish()
        return copies

    def _verdict(self, job: PlannedJob, key: str, copies: Sequence[CompiledJob] = ()) -> dict[str, Any]:
        """Says which operators the backend gets wrong, or why leaving some out is no help. It is cached."""

        def judge() -> dict[str, Any]:
            verdict: dict[str, Any] = {"wrong": {}, "beyond repair": ""}
            on_devices = copies[: len(job.devices)] or self.compile_without(job, (), quantized=True)
            use, without = self.cache.use, functools.partial(self.compile_without, job)
            try:
                if job.spec.backend != "eager" and job.plan.groups:  # or it is its own fallback
                    verdict["wrong"] = self.fidelity(job).operators_to_leave_out(on_devices, without)
            except UnfaithfulError as why:
                verdict["beyond repair"] = str(why)
            self.cache.use = use
            return verdict

        found: dict[str, Any] = self.cache.value(key, "fidelity.json", judge)
        return found

    def fidelity(self, job: PlannedJob) -> FidelityCheck:
        return FidelityCheck(self.reference(job), lambda: self._rewritten(self.cut(job)))

    def compile_without(
        self, job: PlannedJob, left_out: Iterable[str], quantized: bool = False
    ) -> list[CompiledJob]:
        """Compiles a trial in which these operators fall back, and leaves the job as it is."""
        refused = self._refused.get(job, {}) | dict.fromkeys(left_out, "left out for a trial")
        cut = self.cut(job, self.checked.plan_without(job.input_set.model, refused))
        return list(map(self._rewritten(cut, quantized).compile, job.devices))

    def _rewritten(self, cut: Cut, quantized: bool = True) -> Cut:
        spec = cut.files.job.spec
        cut = SkippingCut(cut) if spec.padding.skip else cut
        return QuantizedCut(cut, spec, self.cache) if quantized and spec.quantization.weights else cut

    def unquantized(self, job: PlannedJob) -> Cut:
        return self._rewritten(self.cut(job), quantized=False)

    def cut(self, job: PlannedJob, plan: Plan | None = None) -> Cut:
        """Cuts a job by this plan, or else by its present one, which compiling may change."""
        plan, files = plan or job.plan, self.files(job)
        if self._cut is None or self._cut.plan is not plan or self._cut.files is not files:
            self._cut = Cut(files, plan)
        return self._cut

    def files(self, job: PlannedJob) -> JobFiles:
        if job not in self._files:
            self._files[job] = JobFiles(
                job, self.backend, self.cache, self.interface_of(job), sorted(self.state())
            )
        return self._files[job]

    def finish(self) -> None:
        """Lets go of what a job's copies shared while they were compiled."""
        self._files, self._cut = {}, None
        self.cache.finish()

    def close(self) -> None:
        self._files, self._cut = {}, None
        self.cache.close()

    def reference(self, job: PlannedJob) -> ProgramReference:
        return _CachedReference(self, job)

    def check(self, job: PlannedJob, copies: Sequence[CompiledJob]) -> list[Evaluation]:
        """Compares with the reference, and caches the result. That on calibration holds for any options."""

        def cached(samples: Iterable[Sample], *key: object) -> Evaluation:
            def compare() -> dict[str, Any]:
                log.info("Comparing with the reference")
                return vars(reference.check(copies, samples, is_binding=False))

            entry = make_key(self._keys[job], "evaluation", *key)
            return evaluation_from(self.cache.value(entry, "evaluation.json", compare))

        reference = self.reference(job)
        found = [cached(reference.samples(), COMPILE.key(job.spec), self.has_own_samples)]
        if names := [file.name for file in calibration_files(job.spec)]:
            found.append(cached(reference.calibration_samples(), names))
        self.finish()
        return found


class _CachedReference(ProgramReference):
    def __init__(self, build: CachedBuild, job: PlannedJob) -> None:
        super().__init__(job, build.state(), build.has_own_samples)
        self._build = build

    def samples(self) -> Iterator[Sample]:
        return self._cached("sample", super().samples())

    def other_samples(self) -> Iterator[Sample]:
        return self._cached("other sample", super().other_samples())

    def _cached(self, kind: str, made: Iterator[Sample]) -> Iterator[Sample]:
        """Caches a sample, so that a compile with other options need not load the model."""

        def write(path: Path) -> None:
            try:
                write_sample(path.with_name("sample.npz"), sample := next(made))
                path.write_text(sample.origin, "utf-8")
            except (NoSamplesError, TypeError) as why:  # TypeError: a result has no NumPy form
                path.write_text(str(why), "utf-8")

        self.require_comparable()
        key = make_key(self._build.files(self.job).key, kind, self._own, self.job.spec.padding.mask)
        origin = (path := self._build.cache.file(key, "origin.txt", write)).read_text("utf-8")
        if not (file := path.with_name("sample.npz")).exists():
            raise NoSamplesError(origin)
        yield self.read_sample(file, origin, origin)

    def diagnose(self, sample: Sample, bound: float) -> Diagnosis:
        try:
            return diagnose(self, functools.partial(self._build.compile_without, self.job), sample, bound)
        finally:
            self._build.finish()
