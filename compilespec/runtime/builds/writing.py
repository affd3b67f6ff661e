"""`build`: compiles every job into a folder, serves that once as a host would, and gives it its name."""

import dataclasses
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.files import StrPath, checksum
from compilespec.core.keypath import format_path
from compilespec.core.settings import locate, located
from compilespec.core.text.writing import to_yaml
from compilespec.model.graph import Port
from compilespec.model.wording import list_nodes
from compilespec.runtime.arrays import numeric, write_arrays
from compilespec.runtime.backends import FOR_THE_REST, find_backend, serves_with
from compilespec.runtime.builds import samples
from compilespec.runtime.builds.cached import CachedBuild
from compilespec.runtime.builds.cold_check import sample_file
from compilespec.runtime.builds.cut import tool_versions
from compilespec.runtime.builds.folder import (
    SPEC,
    STATE,
    Folder,
    Manifest,
    Signature,
    StoredJob,
    StoredPort,
    StoredState,
    sample_name,
)
from compilespec.runtime.builds.recording import Recorder
from compilespec.runtime.builds.replacing import replacing
from compilespec.runtime.builds.stored import StoredBuild
from compilespec.runtime.compare import Batch, Call, bind_batches, read_calls
from compilespec.runtime.formats import Program
from compilespec.runtime.jobs import Job
from compilespec.runtime.manifest import JobManifest
from compilespec.runtime.report import Outcome, Report, Row
from compilespec.runtime.runner import Runner
from compilespec.spec.compile_spec import CompileSpec, carried_settings
from compilespec.spec.file_names import MANIFEST

log = logging.getLogger(__name__)


def build(spec: CompileSpec, model: Any, output: StrPath, batches: Any, strict: bool, cache: bool) -> Report:
    with located(spec), replacing(output) as draft:
        given = [] if batches is None else read_calls(batches)
        source = CachedBuild(spec, model, strict, cache)
        source.trace_for(given)
        manifest = _write_parts(spec, source, given, draft)
        raise_or_warn(locate(spec, source.later_faults), strict)
        (draft / MANIFEST).write_text(manifest.to_json())

        log.info("Serving the build, to check it")
        by_path = {job.input_set.path: job for job in source.jobs}

        def remedy(job: Job, values: Sequence[Any], bound: float) -> str:
            return source.remedy(by_path[job.input_set.path], values, bound)

        runner = Runner(spec, StoredBuild(spec, Folder(draft), strict, cache, remedy), strict)
        runner._compile(runner._build.jobs)  # whatever `lazy` says
        rows = [row for row in runner.report if row.path != "model"]
        (draft / MANIFEST).write_text(
            dataclasses.replace(manifest, report=list(map(_pathless, rows))).to_json()
        )
        return Report([*rows, *(row for row in source.report([])[0] if row.path == "model")])


def _write_parts(spec: CompileSpec, source: CachedBuild, given: Sequence[Call], draft: Path) -> Manifest:
    programs = list(dict.fromkeys([source.program, *(job.program for job in source.jobs)]))
    signatures = [_signature(program, source.state_names) for program in programs]
    by_set = {job.input_set: job.program for job in source.jobs}
    batches = bind_batches(given, by_set) if given else []
    recorder, jobs = Recorder(draft), []
    causes: list[str] = []
    for index, job in enumerate(source.jobs):
        count, origin = _write_samples(source, job, index, batches, draft)
        source.compile(job, job.devices[0])  # It finds what the backend refuses, which changes the plan.
        cut = source.final_cut(job)
        for device in job.devices:
            causes += _causes(job, cut.manifest, recorder.compile(cut, index, device))
        steps = dataclasses.replace(cut.manifest, outcomes=_plain(cut.manifest.outcomes))
        path, assumed, signature = (
            job.input_set.path,
            list(job.input_set.assumed),
            programs.index(job.program),
        )
        jobs.append(
            StoredJob(path, signature, assumed, list(job.devices), steps, count, origin, source.notes(job))
        )
        source.finish()
    if source.state_names:
        write_arrays(str(draft / STATE), numeric(source.state()))
    own = {
        key: value
        for key, value in carried_settings(spec).items()
        if key in ("bc_version", *CompileSpec._fields)
    }
    (draft / SPEC).write_text(to_yaml(own | {"model": "."}), "utf-8")
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    model_format = source.program.model.format
    needs: dict[str, list[str]] = {module: [] for module in serves_with(source.backend)}
    [rest] = serves_with(find_backend(FOR_THE_REST[model_format][0]))
    if causes and (rest == "torch" or rest not in needs):
        needs[rest] = list(dict.fromkeys(causes))
    return Manifest(
        tools={**tool_versions(model_format), spec.backend: source.backend.version()},
        needs=needs,
        share=source.share(),
        signatures=signatures,
        jobs=jobs,
        outcomes=_plain(each for each in source.checked.outcomes() if each.path != ("model",)),
        warnings=[
            dataclasses.replace(each, file=None, source_line=None) for each in source.checked.diagnostics
        ],
        report=[],
        files={path.relative_to(draft).as_posix(): checksum(path) for path in files},
    )


def _pathless(row: Row) -> Row:
    return dataclasses.replace(row, requested=[]) if row.path.endswith("quantization.calibration") else row


def _plain(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [dataclasses.replace(each, actual=plain(each.actual)) for each in outcomes]


def _signature(program: Program, state: Sequence[str]) -> Signature:
    model, interface = program.model, program.interface
    if not interface.is_portable:
        message = "the model takes or returns an object whose parts have no names, which a build cannot store"
        raise SpecError(
            error("export-failed", message, hint="use tuples, dicts or dataclasses", file="the model")
        )

    def stored(ports: Sequence[Port]) -> list[StoredPort]:
        return [StoredPort(**vars(port)) for port in ports]

    weights = [StoredState(each.name, each.input, each.type) for each in model.weights if each.input in state]
    return Signature(
        model.format,
        stored(model.inputs),
        stored(model.outputs),
        dict(model.ranges),
        list(model.guards),
        weights,
        interface,
    )


def _write_samples(
    source: CachedBuild, job: Job, index: int, batches: Sequence[Batch], draft: Path
) -> tuple[int, str]:
    """How many there are, and their origin."""
    own = [each for each in batches if each.input_set is job.input_set and not job.program.is_random]
    for number, batch in enumerate(own):
        sample = samples.Sample(batch.inputs, batch.expected)
        samples.write_sample(draft / sample_name(index, number), job.input_set.model.inputs, sample)
    if own:
        return len(own), samples.GIVEN
    file, origin = sample_file(source.cut(job).files, source.has_own_samples)
    if file is not None:
        shutil.copyfile(file, draft / sample_name(index, 0))
    return int(file is not None), origin


def _causes(job: Job, steps: JobManifest, backend_uses_torch: bool) -> Iterator[str]:
    """Why serving needs torch, or for an ONNX model ONNX Runtime."""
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
