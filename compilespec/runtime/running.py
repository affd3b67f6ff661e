"""The `run` command: launches, and makes a call for each file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from compilespec.accuracy.batches import Batch, gathering_faults, naming, read_batches
from compilespec.accuracy.samples import GIVEN, MADE_UP
from compilespec.core.diagnostics import SpecError
from compilespec.core.report import Report
from compilespec.runtime.dispatcher import Build
from compilespec.runtime.jobs import Job
from compilespec.runtime.verifier import Verifier
from compilespec.spec.compile_spec import CompileSpec


def run(
    spec: CompileSpec,
    build: Build[Any],
    files: Sequence[str],
    strict: bool,
    receive: Callable[[str, dict[str, Any]], None],
) -> Report:
    """Makes a call for each file, or with none for each job. `receive` gets its name and its outputs."""
    verifier = Verifier(spec, build, strict, has_batches=bool(files))

    def bound(batch: Batch) -> tuple[str, str, Job, list[Any]]:
        with naming(batch.name):
            return batch.name, GIVEN, *verifier.dispatcher.bind(batch)

    def example(job: Job) -> tuple[str, str, Job, list[Any]]:
        values, origin = build.reference(job).example()
        return f"{origin} for {job.input_set}" if build.jobs[1:] else origin, origin, job, values

    for name, origin, job, values in (
        gathering_faults(bound, read_batches(files)) if files else map(example, build.jobs)
    ):
        verifier.prepare([job])
        try:
            with naming(name):
                outputs = verifier.call(job, values, name, origin)
        except SpecError as refusal:
            hint = "the model may not take such inputs: give real ones with --inputs"
            is_blamed = origin == MADE_UP and refusal.diagnostics[0].code == "call-failed"
            raise SpecError(
                replace(each, hint=hint) if is_blamed else each for each in refusal.diagnostics
            ) from None
        receive(name, dict(zip(job.input_set.model.output_names, outputs, strict=True)))
    return verifier.report()
