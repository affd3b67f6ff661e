"""Turns evaluations into rows of the report, and into diagnostics."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from compilespec.accuracy.evaluation import Evaluation, spelt
from compilespec.accuracy.samples import CALIBRATION, CALL, GIVEN
from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.core.report import Evidence, Outcome
from compilespec.model.graph import Model
from compilespec.model.outputs import MASK, OUTPUTS
from compilespec.model.wording import count_of, list_some

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

STORED = "the build's stored inputs"
_PATH = ("tolerance",)


def conclude(
    spec: CompileSpec, evaluations: Sequence[Evaluation], calls: int = 0
) -> tuple[list[Outcome], list[Diagnostic]]:
    """Gives the outcomes of the checks, and errors for results beyond the tolerance or far off.

    Of a server's calls, only the worst is kept, so `calls` says how many it stands for.
    """
    binding = [each for each in evaluations if each.is_binding and each.outputs and spec.tolerance]
    shown = [each for each in evaluations if each.is_binding or each.origin == CALIBRATION or not binding]
    note = "; ".join(_claims(shown, calls))
    if binding:
        worst = spelt(float(f"{max(each.worst for each in binding):.3g}"))
        outcome = Outcome(
            _PATH, worst, "measured" if all(each.met for each in binding) else "read-back", note
        )
    elif spec.tolerance:
        outcome = Outcome(
            _PATH, None, "unfinished", "; ".join(filter(None, ("checked on the first call", note)))
        )
    else:
        outcome = Outcome(_PATH, None, "measured" if evaluations else None, note)
    is_used = spec.tolerance or spec.metric == "relative_l2"
    metric = Outcome(("metric",), spec.metric, outcome.evidence if is_used else None)
    faults = dict.fromkeys(fault_of(each) for each in evaluations if not each.met)
    return [outcome, metric, *_of_what_counts(spec, evaluations)], list(faults)


def _claims(evaluations: Sequence[Evaluation], calls: int) -> Iterator[str]:
    """Words each error, with the inputs that it was measured on and their number."""
    for inputs in dict.fromkeys(map(_inputs_of, evaluations)):
        alike = [each for each in evaluations if _inputs_of(each) == inputs]
        if not (batches := [batch for each in alike for batch in each.batches if batch.output]):
            yield from (f"not compared, as {inputs} are all padding" for each in alike[:1] if each.batches)
            continue
        origin, count = alike[0].origin, count_of(len(batches), "batch")
        names = list_some(
            each.name for each in batches if origin in (GIVEN, CALIBRATION) and each.name != origin
        )
        rests_on = f"{inputs} ({count}: {names})" if names else f"{inputs} ({count})"
        rests_on = count_of(calls or len(batches), "call") if origin == CALL else rests_on
        yield f"{max(each.error for each in batches):.3g} from the reference, on {rests_on}"
    yield from dict.fromkeys(f"not compared, as {each.skipped}" for each in evaluations if each.skipped)


def _inputs_of(evaluation: Evaluation) -> str:
    if not evaluation.is_stored:
        return evaluation.origin
    return STORED if evaluation.origin == GIVEN else f"{evaluation.origin}, stored in the build"


def _of_what_counts(spec: CompileSpec, evaluations: Sequence[Evaluation]) -> Iterator[Outcome]:
    compared = [output for each in evaluations for output in each.outputs.values() if not output.is_write]
    evidence: Evidence = "measured" if compared else "unfinished"
    note = compared and f"compared {list_some(each.output for each in compared)}"
    yield (
        Outcome(OUTPUTS, spec.verify.outputs, evidence, note or "")
        if spec.verify.outputs
        else Outcome(OUTPUTS)
    )
    if masked := list_some(each.output for each in compared if each.is_masked):
        yield Outcome(MASK, spec.padding.mask, evidence, f"padded positions of {masked} were not compared")
    elif spec.padding.skip:  # That stage answers for the mask.
        return
    elif spec.padding.mask and not compared:
        yield Outcome(MASK, None, evidence)
    else:
        yield Outcome(MASK, note="no compared output has the mask's axes, or the mask has negative values")


def far_outside(
    ranges: Mapping[str, Sequence[float]], model: Model, values: Sequence[Any]
) -> Diagnostic | None:
    """Finds an input that has a NaN, or lies beyond its calibrated range by more than half that range."""
    for port, value in zip(model.inputs, values, strict=True):
        if port.name in ranges and math.prod(value.shape):
            (low, high), least, most = ranges[str(port.name)], float(value.min()), float(value.max())
            if not low - (high - low) / 2 <= least <= most <= high + (high - low) / 2:
                message = (
                    f"{port.name} ranges from {least:.3g} to {most:.3g}, but static int8 clamps it to the "
                    f"calibrated range, {low:.3g} to {high:.3g}; Runner.stats counts such calls"
                )
                hint = "calibrate on inputs like this one too, or use dynamic activations"
                return warning("out-of-range", message, ("quantization", "activations"), hint=hint)
    return None


def fault_of(evaluation: Evaluation) -> Diagnostic:
    """Says why it was not met."""
    if not evaluation.batches:
        return warning("call-failed", evaluation.skipped, ("backend",))
    worst = max(evaluation.batches, key=lambda each: each.error)
    what = "the output" if worst.output == "output_0" else f"the output {worst.output}"
    what = f"what is written to {worst.output}" if worst.is_write else what
    message = f"the error of {what} against the reference is {worst.error:.3g}"
    where = STORED if evaluation.is_stored else worst.name
    where += f" ({worst.name})" if evaluation.is_stored and worst.name != evaluation.origin else ""
    message = message if where == CALL else f"on {where}, {message}"
    if evaluation.tolerance and evaluation.is_binding:
        message += f", beyond the tolerance of {evaluation.tolerance:g}"
        return error("tolerance-exceeded", message, _PATH, hint=evaluation.hint)
    if evaluation.is_excused:
        return warning("wrong-result", message, ("backend",), hint=evaluation.hint)
    hint = "; ".join(filter(None, (evaluation.hint, "to accept this error, set a tolerance above it")))
    return error("wrong-result", message, ("backend",), hint=hint)
