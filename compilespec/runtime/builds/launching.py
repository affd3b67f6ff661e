"""What `launch` and `run` do."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from compilespec.core.diagnostics import Diagnostic, SpecError, raise_or_warn
from compilespec.core.settings import located
from compilespec.runtime import calls
from compilespec.runtime.arrays import numeric, read_arrays
from compilespec.runtime.jobs import Job
from compilespec.runtime.report import Report
from compilespec.runtime.runner import Build, Runner
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build

T = TypeVar("T")
Arrays = dict[str, Any]


class _Runnable(Build, Protocol):
    def inputs_for(self, job: Job) -> tuple[list[Any], str]:
        """Values to call it with, and what they are."""


def _open(spec: CompileSpec, model: Any, strict: bool, cache: bool) -> _Runnable:
    """Each is imported only if it is used, as a server's start is timed."""
    if is_build(model):
        from compilespec.runtime.builds.folder import Folder
        from compilespec.runtime.builds.stored import StoredBuild

        return StoredBuild(spec, Folder(model), strict, cache)
    from compilespec.runtime.builds.cached import CachedBuild

    return CachedBuild(spec, model, strict, cache)


def launch(spec: CompileSpec, model: Any, *, strict: bool, cache: bool) -> Runner:
    with located(spec):
        return Runner(spec, _open(spec, model, strict, cache), strict)


def run(
    spec: CompileSpec, model: Any, files: Sequence[str], *, strict: bool, cache: bool
) -> tuple[Report, list[tuple[str, Arrays]]]:
    """The report, and for each call where its inputs are from and its outputs by name.

    Without `files`, every job is called once, so that each is compiled and checked.
    """
    given = _for_each(files, lambda index: read_arrays(files[index]))
    with located(spec):
        build = _open(spec, model, strict, cache)
        runner, ports = Runner(spec, build, strict), build.jobs[0].input_set.model.inputs

        def bound(index: int) -> tuple[list[Any], Job]:
            values = build.interface.flatten(ports, (), calls.by_input(given[index], ports))
            raise_or_warn(build.interface.guessed_order(calls.by_position(given[index])))
            return values, runner._choose(values)

        def call(values: list[Any], job: Job) -> Arrays:
            # A runner holds only a job's first call to the tolerance, and every file is to be held.
            worst = runner._errors.pop(job, 0) if build.hold else 0
            results = runner._serve(values, job)
            if worst:
                runner._errors[job] = max(worst, runner._errors[job])
            return numeric(dict(zip(build.interface.output_names, results, strict=True)))

        batches, made = _for_each(files, bound), []
        for file, batch in zip(files, batches, strict=True):
            try:
                made.append((file, call(*batch)))
            except SpecError as refusal:
                raise SpecError(_naming(file, files, refusal)) from refusal.__cause__
        for job in () if files else build.jobs:
            values, origin = build.inputs_for(job)
            made.append((f"{origin} for {job.input_set}" if build.jobs[1:] else origin, call(values, job)))
    return runner.report, made


def _for_each(files: Sequence[str], step: Callable[[int], T]) -> list[T]:
    """The faults of all the files come together."""
    results: list[T] = []
    faults: list[Diagnostic] = []
    for index, file in enumerate(files):
        try:
            results.append(step(index))
        except SpecError as refusal:
            faults += _naming(file, files, refusal)
    if faults:
        raise SpecError(faults)
    return results


def _naming(file: str, files: Sequence[str], refusal: SpecError) -> Iterator[Diagnostic]:
    """Among several, each fault says which file it came with."""
    for fault in refusal.diagnostics:
        if not files[1:] or fault.file == file:
            yield fault
        elif fault.path or fault.file:
            yield dataclasses.replace(fault, message=f"on {file}, {fault.message}")
        else:
            yield dataclasses.replace(fault, file=file)
