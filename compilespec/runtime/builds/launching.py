"""What `launch` and `run` do."""

from collections.abc import Mapping
from typing import Any

from compilespec.core.diagnostics import raise_or_warn
from compilespec.core.settings import located
from compilespec.runtime import calls
from compilespec.runtime.arrays import numeric
from compilespec.runtime.builds.cached import CachedBuild
from compilespec.runtime.compare import sample_inputs
from compilespec.runtime.report import Report
from compilespec.runtime.runner import Runner
from compilespec.spec.compile_spec import CompileSpec


def launch(spec: CompileSpec, model: Any, *, strict: bool, cache: bool) -> Runner:
    with located(spec):
        return Runner(spec, CachedBuild(spec, model, strict, cache), strict)


def run_once(
    spec: CompileSpec, model: Any, arrays: Mapping[str, Any] | None, *, strict: bool, cache: bool
) -> tuple[Report, dict[str, Any], list[str]]:
    """The report, the first call's outputs by name, and the origin of any inputs made up.

    Without `arrays`, every job is called once, so that each is compiled and checked.
    """
    with located(spec):
        build = CachedBuild(spec, model, strict, cache)
        runner, ports = Runner(spec, build, strict), build.program.model.inputs
        results, origins = [], []
        if arrays is not None:
            values = build.interface.flatten(ports, (), calls.by_input(arrays, ports))
            raise_or_warn(build.interface.guessed_order(calls.by_position(arrays)))
            results.append(runner._serve(values, runner._choose(values)))
        for job in build.jobs if arrays is None else ():
            values, is_seeded = sample_inputs(job.program, job.input_set)
            results.append(runner._serve(values, job))
            origin = "seeded random inputs" if is_seeded else "the archive's sample inputs"
            origins.append(f"{origin} for {job.input_set}" if build.jobs[1:] else origin)
    return runner.report, numeric(dict(zip(build.interface.output_names, results[0], strict=True))), origins
