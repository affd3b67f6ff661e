"""Finds what is to blame for a wrong result: the precision, the backend, the export or the model itself."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from compilespec.accuracy.arrays import dtype_name, is_array, to_numpy
from compilespec.accuracy.evaluation import Comparison, Diagnosis
from compilespec.accuracy.evaluator import BISECT, TUNE
from compilespec.accuracy.samples import Sample
from compilespec.compiler.reference import ProgramReference
from compilespec.core.diagnostics import SpecError
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.reference import evaluator_of

log = logging.getLogger(__name__)

_EXPORT = "the backend is not at fault: the model's export computes something else than the model"


def diagnose(
    reference: ProgramReference,
    compile_without: Callable[[Iterable[str]], list[CompiledJob]],
    sample: Sample,
    bound: float,
) -> Diagnosis:
    """Finds the cause of an error. If it is as large with no backend, the backend is not to blame."""

    def passes_without(left_out: Iterable[str]) -> bool:
        return evaluator_of(job).compare(sample, on_each(compile_without(left_out))(sample)).error <= bound

    job = reference.job
    is_lowered = job.spec.precision.compute != "float32"
    log.info("Finding the cause of the error")
    try:
        if job.spec.quantization.weights and passes_without(()):
            return Diagnosis(TUNE)
        is_backends = passes_without(each.name for each in job.plan.graph.operators)
    except SpecError:
        is_backends = not is_lowered
    if is_backends:
        magnifies = magnifies_rounding(reference, sample, bound)
        return Diagnosis(magnifies or BISECT, is_excused=bool(magnifies))
    return Diagnosis(TUNE if is_lowered else _EXPORT)


def magnifies_rounding(reference: ProgramReference, sample: Sample, bound: float) -> str | None:
    """Says so, if the reference itself leaves the bound when its inputs change in their last bit."""
    if (moved := (sensitivity(reference, sample) or Comparison("")).error) <= bound:
        return None
    return (
        "the model magnifies any rounding: the last bit of its inputs moves the reference by "
        f"{moved:.3g}, so no backend can come closer than that"
    )


def sensitivity(reference: ProgramReference, sample: Sample) -> Comparison | None:
    """Measures how far the reference moves when its inputs change in their last bit."""
    nudged = list(map(_next_float32, sample.values))
    if all(one is other for one, other in zip(nudged, sample.values, strict=True)):
        return None
    try:
        return evaluator_of(reference.job).compare(sample, [reference.run(nudged, sample.state)])
    except Exception:  # The model may raise anything on inputs that it was not given.
        return None


def _next_float32(value: Any) -> Any:
    """Moves each fraction one step from zero. Whole numbers stay, as they may be masks or counts."""
    if not is_array(value) or dtype_name(value) != "float32":
        return value
    array = to_numpy(value)
    return np.where(array == np.trunc(array), array, np.nextafter(array, np.copysign(np.inf, array)))
