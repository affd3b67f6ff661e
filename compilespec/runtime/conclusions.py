"""Turns evaluations into the report's `tolerance` row, and into diagnostics."""

from collections.abc import Iterator, Sequence

from compilespec.accuracy.evaluator import Evaluation
from compilespec.accuracy.samples import CALIBRATION, CALL
from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.runtime.report import Outcome
from compilespec.spec.compile_spec import CompileSpec

_PATH = ("tolerance",)


def conclude(spec: CompileSpec, evaluations: Sequence[Evaluation]) -> tuple[list[Outcome], list[Diagnostic]]:
    """Beyond a binding tolerance is an error. Without one, a result that is far off is a warning."""
    binding = [each for each in evaluations if each.is_binding and each.batches and spec.tolerance]
    shown = [each for each in evaluations if each.is_binding or each.origin == CALIBRATION or not binding]
    note = "; ".join(_claims(shown))
    if binding:
        outcome = Outcome(_PATH, float(f"{max(each.worst for each in binding):.3g}"), "measured", note)
    elif spec.tolerance:
        outcome = Outcome(
            _PATH, None, "unfinished", "; ".join(filter(None, ("checked on the first call", note)))
        )
    else:
        outcome = Outcome(_PATH, None, "measured" if evaluations else None, note)
    is_used = spec.tolerance or spec.metric == "relative_l2"
    faults = dict.fromkeys(_fault(each) for each in evaluations if not each.met)
    return [outcome, Outcome(("metric",), spec.metric, outcome.evidence if is_used else None)], list(faults)


def _claims(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Each says what it rests on."""
    for origin in dict.fromkeys(each.origin for each in evaluations if each.batches):
        batches = [batch for each in evaluations if each.origin == origin for batch in each.batches]
        yield f"{max(each.error for each in batches):.3g} from the reference, on {origin}"
    yield from dict.fromkeys(f"not compared, as {each.skipped}" for each in evaluations if each.skipped)


def _fault(evaluation: Evaluation) -> Diagnostic:
    if not evaluation.batches:
        return warning("call-failed", evaluation.skipped, ("backend",))
    worst = max(evaluation.batches, key=lambda each: each.error)
    what = "the output" if worst.output == "output_0" else f"the output {worst.output}"
    what = f"what is written to {worst.output}" if worst.is_write else what
    message = f"the error of {what} against the reference is {worst.error:.3g}"
    message = message if worst.name == CALL else f"on {worst.name}, {message}"
    if evaluation.tolerance and evaluation.is_binding:
        message += f", beyond the tolerance of {evaluation.tolerance:g}"
        return error("tolerance-exceeded", message, _PATH, hint=evaluation.hint)
    return warning("wrong-result", message, ("backend",), hint=evaluation.hint)
