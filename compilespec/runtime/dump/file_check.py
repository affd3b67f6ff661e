"""Runs the file that a dump wrote, with true 16-bit rounding, and holds it to the tolerance."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, warning
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, is_array
from compilespec.runtime.backends import is_installed
from compilespec.runtime.compare import Batch, Call, bind_batches, read_calls
from compilespec.runtime.dump.by_backend import Run
from compilespec.runtime.formats import open_program
from compilespec.runtime.formats.names import Names
from compilespec.runtime.jobs import Job
from compilespec.runtime.metrics import EXPLAINED, FAR_BEYOND, TUNE, Distance, worst_result
from compilespec.runtime.noise import reason
from compilespec.runtime.report import Outcome

log = logging.getLogger(__name__)

_Run = Callable[[Batch], list[Any]]


class FileCheck:
    """With no batches it does nothing."""

    def __init__(self, batches: Any, extension: str, is_redrawn: bool) -> None:
        self.faults: list[Diagnostic] = []
        self._is_onnx = extension == ".onnx"
        self._given: list[Call] = []
        self._batches: list[Batch] = []
        self._worst: Distance | None = None
        if batches is not None and is_redrawn:
            message = "this has no effect: a file with redrawn weights cannot be compared with its source"
            self.faults.append(warning("no-effect", message, file="--inputs"))
        elif batches is not None:
            try:
                self._given = read_calls(batches)
            except SpecError as refusal:
                self.faults += refusal.diagnostics
            if self._is_onnx and not is_installed("onnxruntime"):
                message = "checking an ONNX file takes onnxruntime"
                self.faults.append(
                    error("missing-package", message, hint="pip install onnxruntime", file="--inputs")
                )

    def bind(self, job: Job) -> None:
        self._job = job
        if self._given and job.program.is_random:
            message = "the model is random, so no result can be called wrong"
            raise SpecError(error("bad-reference", message, hint="leave the inputs out", file="--inputs"))
        self._batches = bind_batches(self._given, {job.input_set: job.program})

    def outcomes(self) -> Iterator[Outcome]:
        tolerance, metric, worst = self._job.spec.tolerance, self._job.spec.metric, self._worst
        if not self._batches:
            if tolerance:
                yield Outcome(
                    ("tolerance",), note="a file can only record it; give --inputs to have it checked now"
                )
            return
        note = f"{worst.error:.3g} from the reference, on the inputs that were given" if worst else ""
        measured = float(f"{worst.error:.3g}") if worst and tolerance else None
        yield Outcome(("tolerance",), measured, "measured" if worst else "unfinished", note)
        if tolerance:
            yield Outcome(("metric",), metric, "measured")

    def _runner(self, file: Path | Run, names: Names) -> _Run:
        if not isinstance(file, Path):  # A backend has loaded it.
            return lambda batch: list(file(calls.lowered(batch.input_set, batch.inputs)))
        return _as_onnx(file, names) if self._is_onnx else _as_archive(file)

    def run(self, file: Path | Run, names: Names) -> list[Diagnostic]:
        """Raises beyond the tolerance. With none, a result that is far off is warned of."""
        if not self._batches:
            return []
        log.info("Running the file, to check it")
        job, spec = self._job, self._job.spec
        try:
            found = list(map(self._runner(file, names), self._batches))
        except Exception as exception:  # Each runtime has types of its own.
            message = f"the file cannot be run, so it was not written: {reason(exception)}"
            raise SpecError(error("call-failed", message, file="--inputs")) from exception
        metric, interface = spec.metric if spec.tolerance else "relative_l2", job.program.interface
        distances = (
            (
                worst_result(
                    job.input_set.model,
                    interface,
                    Results(outputs, {}),
                    Results(batch.expected.outputs, {}),
                    {},
                    metric,
                ),
                batch.name,
            )
            for outputs, batch in zip(found, self._batches, strict=True)
        )
        worst, name = max(distances)
        self._worst, compute = worst, spec.quantization.weights or spec.precision.compute
        hint = (
            TUNE if compute != "float32" else "`compilespec bisect` finds the operators that come out wrong"
        )
        if spec.tolerance and worst.error > spec.tolerance:
            raise worst.beyond(spec.tolerance, hint, f"on {name}, ")
        if spec.tolerance or worst.error <= FAR_BEYOND * EXPLAINED[compute]:
            return []
        message = f"on {name}, the error of {worst.where} is {worst.error:.3g}"
        path = ("quantization", "weights") if spec.quantization.weights else ("precision", "compute")
        return [warning("wrong-result", message, path, hint=hint)]


def _as_archive(file: Path) -> _Run:
    program = open_program(file)
    return lambda batch: program.reference(calls.lowered(batch.input_set, batch.inputs)).outputs


def _as_onnx(file: Path, names: Names) -> _Run:
    from compilespec.runtime.formats.onnx.running import Session

    def run(batch: Batch) -> list[Any]:
        given = dict(zip(names.inputs, calls.lowered(batch.input_set, batch.inputs), strict=True))
        outputs = iter(session([given[name] for name in session.input_names]))
        # The file has no output for None or text, and gives a number as an array.
        return [
            next(outputs)
            if is_array(each)
            else next(outputs).item()
            if isinstance(each, int | float)
            else each
            for each in batch.expected.outputs
        ]

    session = Session.rounding(file)
    return run
