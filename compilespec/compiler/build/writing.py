"""`build`: compiles every job into a folder, serves that once as a host would, and gives it its name."""

import contextlib
import dataclasses
import functools
import gc
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec import __version__
from compilespec.accuracy.arrays import numeric, write_arrays
from compilespec.accuracy.batches import Batch, read_batches
from compilespec.accuracy.evaluation import Evaluation
from compilespec.accuracy.samples import CALIBRATION, NoSamplesError, Sample, write_sample
from compilespec.compiler.build.recording import Recorder
from compilespec.compiler.build.reference import unrewritten_cut
from compilespec.compiler.build.replacing import replacing
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.cut import tool_versions
from compilespec.compiler.fidelity import unfaithful
from compilespec.compiler.read_files import files_read
from compilespec.compiler.reference import ProgramReference, samples_of
from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.files import StrPath, checksum
from compilespec.core.keypath import format_path
from compilespec.core.report import Outcome, Report, Row, with_rows
from compilespec.core.settings import locate, located
from compilespec.core.text.writing import to_yaml
from compilespec.graphs import Program
from compilespec.model.wording import list_nodes
from compilespec.runtime.backends import FALLBACK_BACKENDS, find_backend, serves_with
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.builds.folder import Folder
from compilespec.runtime.builds.manifest import (
    SPEC,
    STATE,
    Manifest,
    Signature,
    StoredJob,
    StoredPort,
    StoredState,
    reference_of,
    sample_name,
)
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.conclusions import conclude
from compilespec.runtime.jobs import Job
from compilespec.runtime.plain_spec import stored_spec
from compilespec.runtime.steps import JobSteps
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec, carried_settings
from compilespec.spec.file_names import MANIFEST, is_build
from compilespec.spec.plug_ins import class_of_options

log = logging.getLogger(__name__)


def build(spec: CompileSpec, model: Any, output: StrPath, batches: Any, strict: bool, cache: bool) -> Report:
    given = [] if batches is None else list(read_batches(batches))
    with located(spec), replacing(output, _needed_files(spec, model, given)) as draft:
        try:
            return _write(spec, CachedBuild(spec, model, strict, cache), given, draft, strict)
        finally:
            gc.collect()  # Windows renames and deletes no folder whose files a runtime still maps.


def _write(
    spec: CompileSpec, source: CachedBuild, given: Sequence[Batch], draft: Path, strict: bool
) -> Report:
    with contextlib.ExitStack() as opened:
        source.trace(*given)
        manifest = _write_parts(spec, source, given, draft)
        raise_or_warn(locate(spec, [each for each in manifest.warnings if each not in source.told]), strict)
        (draft / MANIFEST).write_text(manifest.to_json())

        log.info("Serving the build, to check it")
        served = _Draft(spec, Folder(draft), strict, source)
        opened.callback(served.close)
        verifier = Verifier(spec, served, strict)
        opened.callback(verifier.dispatcher.close)
        verifier.prepare(served.jobs)  # whatever `lazy` says
        report = verifier.report()
        rows = [row for row in report if row.path != "model"]
        warnings = [*manifest.warnings, *conclude(spec, served.on_calibration)[1]]
        jobs = [
            dataclasses.replace(stored, error=served.errors[job])
            for stored, job in zip(manifest.jobs, served.jobs, strict=True)
        ]
        final = dataclasses.replace(manifest, jobs=jobs, report=list(map(_pathless, rows)), warnings=warnings)
        (draft / MANIFEST).write_text(final.to_json())
        return with_rows(report, [*rows, *(row for row in source.report([])[0] if row.path == "model")])


def _needed_files(spec: CompileSpec, model: Any, given: Sequence[Batch]) -> Iterator[str]:
    """Lists the files that must not be replaced. A build's own spec may be, when it is built again."""
    settings = dataclasses.replace(spec, model=None) if is_build(spec.model) else spec
    yield from files_read(settings, None if is_build(model) else model)
    yield from (each.name for each in given if each.is_file)


class _Draft(StoredBuild):
    """A build beside its model, which can say what is to blame, and has the batches of calibration."""

    def __init__(self, spec: CompileSpec, folder: Folder, strict: bool, source: CachedBuild) -> None:
        super().__init__(
            spec, folder, strict, source.cache.is_enabled, folder.manifest.warnings, is_served=False
        )
        self._sources = {
            job: source.reference(made) for job, made in zip(self.jobs, source.jobs, strict=True)
        }
        self._fidelity = source.fidelity
        self.on_calibration: list[Evaluation] = []
        self.errors: dict[Job, float] = {}

    def check(self, job: Job, copies: Sequence[CompiledJob]) -> list[Evaluation]:
        source = self._sources[job]
        if (
            job.spec.backend != "eager"
            and not job.spec.tolerance
            and not self._fidelity(source.job).is_faithful(copies)
        ):
            raise unfaithful(job.spec.backend, "as it is served from the build")
        found = source.check(copies, self.reference(job).samples(), is_binding=True)
        worst = max((each.relative for each in found.batches), default=0.0)
        self.errors[job] = min(worst, sys.float_info.max)  # JSON has no infinity.
        # A build names no file of calibration.
        unnamed = (dataclasses.replace(each, name=CALIBRATION) for each in source.calibration_samples())
        self.on_calibration.append(source.check(copies, unnamed, is_binding=False))
        return [found, self.on_calibration[-1]]


def _write_parts(spec: CompileSpec, source: CachedBuild, given: Sequence[Batch], draft: Path) -> Manifest:
    programs = list(dict.fromkeys([source.program, *(job.program for job in source.jobs)]))
    signatures = [_signature(program, source.state()) for program in programs]
    samples = samples_of(given, list(map(source.reference, source.jobs)))
    recorder, jobs = Recorder(draft), []
    causes: list[str] = []
    checked_on: dict[PlannedJob, list[Sample]] = {}
    for index, job in enumerate(source.jobs):
        steps = source.compile(job, job.devices, functools.partial(recorder.compile, index))[0].manifest
        steps = dataclasses.replace(steps, outcomes=_plain(steps.outcomes))
        causes += _causes(job, steps, recorder.backend_uses_torch)
        checked_on[job], origin = _write_samples(source.reference(job), index, samples, draft)
        names = [Path(each.name).name for each in checked_on[job]]
        stored = (
            job.input_set.path,
            programs.index(job.program),
            list(job.input_set.assumed),
            list(job.devices),
        )
        jobs.append(StoredJob(*stored, steps, names, origin, job.notes[1:], dict(job.loses_nan)))
    if state := source.state():
        write_arrays(str(draft / STATE), numeric(state))
    keys = ("bc_version", *CompileSpec._section.fields)
    own = {key: value for key, value in carried_settings(spec).items() if key in keys}
    (draft / SPEC).write_text(to_yaml(own | {"model": "."}), "utf-8")
    model_format = source.program.model.format
    needs: dict[str, list[str]] = {module: [] for module in serves_with(source.backend)}
    [rest] = serves_with(find_backend(FALLBACK_BACKENDS[model_format][0]))
    if causes and (rest == "torch" or rest not in needs):
        needs[rest] = list(dict.fromkeys(causes))
    for index, job in enumerate(source.jobs if spec.verify.every else ()):
        if checked_on[job]:
            cut = unrewritten_cut(source, job, checked_on[job], "torch" in needs)
            steps = recorder.compile(reference_of(index), cut, ["cpu"])[0].manifest
            jobs[index] = dataclasses.replace(jobs[index], reference=steps)
            [runs_it] = serves_with(find_backend(FALLBACK_BACKENDS[steps.format][0]))
            needs.setdefault(runs_it, ["it runs the reference, for verify.every"])
            source.finish()
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    return Manifest(
        tools=tool_versions(model_format)
        | {"compilespec": __version__, spec.backend: source.backend.version()},
        needs=needs,
        share=source.jobs[0].share,
        signatures=signatures,
        jobs=jobs,
        outcomes=_plain(each for each in source.checked.outcomes() if each.path != ("model",)),
        warnings=[
            dataclasses.replace(each, file=None, source_line=None) for each in source.checked.diagnostics
        ],
        report=[],
        spec=None if class_of_options(source.backend) else stored_spec(CompileSpec.from_dynamic(own)),
        files={path.relative_to(draft).as_posix(): checksum(path) for path in files},
    )


def _pathless(row: Row) -> Row:
    return dataclasses.replace(row, requested=[]) if row.path.endswith("quantization.calibration") else row


def _plain(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [dataclasses.replace(each, actual=plain(each.actual)) for each in outcomes]


def _signature(program: Program, state: Collection[str]) -> Signature:
    model, interface = program.model, program.interface
    if not interface.is_portable:
        message = "the model takes or returns an object whose parts have no names, which a build cannot store"
        raise SpecError(
            error("export-failed", message, hint="use tuples, dicts or dataclasses", file="the model")
        )

    inputs, outputs = ([StoredPort(**vars(each)) for each in side] for side in (model.inputs, model.outputs))
    weights = [StoredState(each.name, each.input, each.type) for each in model.weights if each.input in state]
    return Signature(
        model.format, inputs, outputs, dict(model.ranges), list(model.guards), weights, interface
    )


def _write_samples(
    reference: ProgramReference, index: int, given: Mapping[Sample, PlannedJob], draft: Path
) -> tuple[list[Sample], str]:
    """Writes those that were given for this job, or else the model's. Gives them, and their origin."""
    try:
        reference.require_comparable()
        samples = [each for each, job in given.items() if job is reference.job] or list(reference.samples())
    except NoSamplesError as why:
        return [], str(why)
    for number, sample in enumerate(samples):
        write_sample(draft / sample_name(index, number), sample)
    return samples, samples[0].origin


def _causes(job: PlannedJob, steps: JobSteps, backend_uses_torch: bool) -> Iterator[str]:
    """Says why serving needs torch or, for an ONNX model, ONNX Runtime."""
    if backend_uses_torch:
        yield f"the backend is {job.spec.backend}"
    by_cause: dict[str, list[str]] = {}
    for name in (name for step in steps.groups if not step.compiled for name in step.operators):
        why = job.plan.left_out.get(name)
        setting = format_path(why.path[:2]) if why and why.path[:1] == ("fusion",) else None
        cause = setting or (why.message if why else "an assertion, with nothing for the backend to compute")
        by_cause.setdefault(cause, []).append(name)
    for cause, names in by_cause.items():
        yield f"it runs {list_nodes(job.plan.operators_in(names))}: {cause}"
