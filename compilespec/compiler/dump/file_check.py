"""Runs the file that a dump wrote, with true 16-bit rounding, for the evaluator to compare."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compilespec.accuracy.arrays import is_array
from compilespec.accuracy.batches import Batch
from compilespec.accuracy.evaluation import Evaluation
from compilespec.accuracy.samples import Results, Sample
from compilespec.compiler.calibration import calibration_files
from compilespec.compiler.check.traces import PlannedJob
from compilespec.compiler.reference import ProgramReference, random_model, samples_of
from compilespec.core.diagnostics import Diagnostic, at
from compilespec.core.report import Outcome
from compilespec.graphs import open_program
from compilespec.graphs.int8 import WEIGHTS
from compilespec.graphs.names import Names
from compilespec.model.effects import draws_random_numbers
from compilespec.model.graph import Model
from compilespec.runtime import calls
from compilespec.runtime.backends.protocol import Compiled
from compilespec.runtime.conclusions import conclude
from compilespec.runtime.libraries import failing_as
from compilespec.runtime.reference import evaluator_of
from compilespec.runtime.tensors import to_torch

log = logging.getLogger(__name__)

_Call = Callable[[Sequence[Any], Results], Results]  # of the values, and what is expected of them


class FileCheck:
    """Checks a dumped file on the batches that were given, or else on those of calibration, if any."""

    def __init__(self, job: PlannedJob, batches: Sequence[Batch], is_redrawn: bool) -> None:
        if batches and draws_random_numbers(job.program.model):
            raise random_model("leave the inputs out", "--inputs")
        self._job, self._reference = job, ProgramReference(job)
        self._given = list(samples_of(batches, [self._reference]))
        self._is_calibrated = bool(calibration_files(job.spec)) and not is_redrawn
        self._evaluations: list[Evaluation] = []

    def outcomes(self) -> list[Outcome]:
        spec = self._job.spec
        if spec.tolerance and not self._given:
            note = "a dump only stores it; give --inputs to have it checked now"
            return [Outcome(("tolerance",), note=note)]
        return conclude(spec, self._evaluations)[0] if self._given or self._evaluations else []

    def run(self, file: Path | Compiled, names: Names) -> list[Diagnostic]:
        """Compares the file with the reference. `file` may have been loaded by a backend."""
        if not self._given and not self._is_calibrated:
            return []
        log.info("Running the file, to check it")
        opened = functools.cache(lambda: _open(file, self._job, names))

        def run(sample: Sample) -> list[Results]:
            with failing_as("call-failed", "the file cannot be run, so it was not written", passing=()):
                return [opened()(calls.lowered(self._job.input_set, sample.values), sample.expected)]

        samples = self._given or self._reference.calibration_samples()
        self._evaluations = [evaluator_of(self._job).evaluate(samples, run, is_binding=bool(self._given))]
        path = WEIGHTS if self._job.spec.quantization.weights else ("precision", "compute")
        faults = conclude(self._job.spec, self._evaluations)[1]
        return [at(path, each) if each.code == "wrong-result" else each for each in faults]


def _open(file: Path | Compiled, job: PlannedJob, names: Names) -> _Call:
    if not isinstance(file, Path):
        return lambda values, _: Results(list(file.run(list(map(to_torch, values)))), {})
    if file.suffix.lower() != ".onnx":
        return _open_archive(file, job.input_set.model)
    return _open_onnx(file, names, is_int8=bool(job.spec.quantization.weights))


def _open_archive(file: Path, source: Model) -> _Call:
    """What it writes to goes by the source's names."""
    program, carriers = open_program(file), {weight.name: weight.input for weight in source.weights}
    renamed = {each.input: carriers.get(each.name, each.input) for each in program.model.weights}
    renamed |= {
        str(one.name): str(other.name) for one, other in zip(program.model.inputs, source.inputs, strict=True)
    }

    def call(values: Sequence[Any], _: Results) -> Results:
        outputs, written, _device = program.reference(values)
        return Results(outputs, {renamed[name]: each for name, each in written.items()})

    return call


def _open_onnx(file: Path, names: Names, is_int8: bool) -> _Call:
    """Opens an ONNX dump, which has no output for None or text, and drops the model's writes."""
    from compilespec.graphs.onnx.running import Session

    session = Session.stock(file) if is_int8 else Session.rounding(file)

    def call(values: Sequence[Any], expected: Results) -> Results:
        given = dict(zip(names.inputs, values, strict=True))
        outputs = iter(session([given[name] for name in session.input_names]))
        found = [
            next(outputs) if is_array(each) or isinstance(each, int | float | list | dict) else each
            for each in expected.outputs
        ]
        return Results(found, expected.written)

    return call
