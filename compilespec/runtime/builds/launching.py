"""What `launch` and `run` do."""

from collections.abc import Mapping
from typing import Any, Protocol

from compilespec.core.diagnostics import raise_or_warn
from compilespec.core.settings import located
from compilespec.runtime import calls
from compilespec.runtime.arrays import numeric
from compilespec.runtime.jobs import Job
from compilespec.runtime.report import Report
from compilespec.runtime.runner import Build, Runner
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build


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


def run_once(
    spec: CompileSpec, model: Any, arrays: Mapping[str, Any] | None, *, strict: bool, cache: bool
) -> tuple[Report, dict[str, Any], list[str]]:
    """The report, the first call's outputs by name, and the origin of any inputs made up.

    Without `arrays`, every job is called once, so that each is compiled and checked.
    """
    with located(spec):
        build = _open(spec, model, strict, cache)
        runner, ports = Runner(spec, build, strict), build.jobs[0].input_set.model.inputs
        results, origins = [], []
        if arrays is not None:
            values = build.interface.flatten(ports, (), calls.by_input(arrays, ports))
            raise_or_warn(build.interface.guessed_order(calls.by_position(arrays)))
            results.append(runner._serve(values, runner._choose(values)))
        for job in build.jobs if arrays is None else ():
            values, origin = build.inputs_for(job)
            results.append(runner._serve(values, job))
            origins.append(f"{origin} for {job.input_set}" if build.jobs[1:] else origin)
    return runner.report, numeric(dict(zip(build.interface.output_names, results[0], strict=True))), origins
