"""One call of `tune`, from the checks of what it was given to the verdict."""

import dataclasses
import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, raise_or_warn, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.settings import locate, located
from compilespec.model.checks import check_model
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.model.graph import Model
from compilespec.model.reader import format_of
from compilespec.runtime.backends import is_installed
from compilespec.runtime.check import Checked, check
from compilespec.runtime.compare import Batch, Call, bind_batches, read_calls
from compilespec.runtime.formats import Program, is_module
from compilespec.runtime.metrics import largest_error
from compilespec.runtime.tune.judge import Judge
from compilespec.runtime.tune.places import Layout
from compilespec.runtime.tune.repair import Repair
from compilespec.runtime.tune.result import Peak, Tuning
from compilespec.runtime.tune.search import selectors_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.scopes import launched_scopes

DEFAULT_TOLERANCE = 0.01
_COMPUTE, _KEEP = ("precision", "compute"), ("precision", "keep_fp32")
_NEEDS = {
    "torch": (("torch",), "'compilespec[torch]'"),
    "onnx": (("onnx", "onnx_ir", "onnxruntime"), "'compilespec[onnx]' onnxruntime"),
}


def tune(given: CompileSpec, model: Any, samples: Any, tolerance: float | None) -> Tuning:
    modules, packages = _NEEDS[format_of(model)]
    if missing := [each for each in modules if not is_installed(each)]:
        message = f"tune cannot run here, for lack of {', '.join(missing)}"
        raise SpecError(error("missing-package", message, hint=f"pip install {packages}"))
    with located(given):
        if tolerance is None:
            tolerance = given.tolerance or DEFAULT_TOLERANCE
        checked, program, calls = _checked(given, model, samples, tolerance)
        spec, input_sets = checked.spec, [job.input_set for job in checked.jobs]
        batches = _in_16_bits(bind_batches(calls, dict.fromkeys(input_sets, program)), spec, given)
        _require_repeatable(batches[0], program, tolerance, spec.metric)

        judge = Judge(program, spec)
        layout = Layout(judge.operators)
        by_list: dict[KeyPath, list[Batch]] = defaultdict(list)
        for batch in batches:
            by_list[spec.path_in_force(batch.profile, *_KEEP)].append(batch)
        repairs = [Repair(path, group, judge, layout) for path, group in by_list.items()]
        checker = Fp16Checker(program.model)
        for repair in repairs:
            repair.run(tolerance, checker)
            spec = _extended(spec, repair)

        def worst(chosen: Sequence[Batch]) -> float | None:
            pairs = [(each, batch) for each in repairs for batch in by_list[each.path] if batch in chosen]
            return max((judge.error(selectors_of(each.kept), [batch]) for each, batch in pairs), default=None)

        held_out = [batch for repair in repairs for batch in repair.held_out]
        searched = [batch for repair in repairs for batch in repair.searched]
        shares = [judge.shares(selectors_of(repair.kept), repair.searched[0]) for repair in repairs]
        result = Tuning(
            spec=spec,
            met=(worst(batches) or 0.0) <= tolerance,
            tolerance=float(tolerance),
            error_before=judge.error([], batches),
            error_after=worst(searched) or 0.0,
            error_held_out=worst(held_out),
            batches_searched=len(searched),
            batches_held_out=len(held_out),
            weight_share=min((each.weights for each in shares if each.weights is not None), default=None),
            operator_share=min(each.operators for each in shares),
            findings=tuple(finding for repair in repairs for finding in repair.findings()),
            peaks=tuple(
                Peak(
                    layer=layout.layer_of(operator.node),
                    node=operator.node.name,
                    magnitude=reading.gives,
                    kept=not any(operator in each.reduced for each in shares),
                )
                for operator, reading in judge.survey.readings.items()
            ),
            _given=given,
        )
        raise_or_warn(locate(given, _caveats(result, program.model)))
        return result


def _checked(
    given: CompileSpec, model: Any, samples: Any, tolerance: Any
) -> tuple[Checked, Program, list[Call]]:
    """The spec to tune, the model and the batches. Their faults are reported together."""
    spec, found = given, []
    if all(given.value_in_force(profile, *_COMPUTE) == "float32" for profile in launched_scopes(given)):
        spec = dataclasses.replace(given, precision=dataclasses.replace(given.precision, compute="float16"))
        message = "the spec computes in float32, so tune takes float16, and the tuned spec says so"
        hint = "set precision.compute to float16 or bfloat16"
        found.append(warning("float16-assumed", message, _COMPUTE, hint=hint))
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not is_number or not 0 < tolerance < math.inf:
        message = f"the tolerance must be a finite number above 0, not {quoted(tolerance)}"
        found.append(error("bad-value", message, file="tune"))

    checked, calls = check(spec, None, "tune"), []
    try:
        calls = read_calls(samples)
    except SpecError as refusal:
        found += refusal.diagnostics
    if calls or not is_module(model):
        checked.add_model(model, [(call.args, call.kwargs) for call in calls])
    raise_or_warn(locate(given, found + checked.diagnostics))
    assert checked.program is not None  # or there was an error
    return checked, checked.program, calls


def _in_16_bits(batches: list[Batch], spec: CompileSpec, given: CompileSpec) -> list[Batch]:
    """The batches that there is something to tune for."""
    reduced = [index for index in launched_scopes(spec) if spec.value_in_force(index, *_COMPUTE) != "float32"]
    usable = [batch for batch in batches if batch.profile in reduced]
    if not usable:
        message = "every batch goes to a profile that computes in float32, so there is nothing to tune"
        hint = "give batches for a 16-bit profile, or remove this override"
        raise SpecError(
            error("not-tuned", message, spec.path_in_force(batches[0].profile, *_COMPUTE), hint=hint)
        )
    found = [
        warning("not-tuned", f"profiles[{batch.profile}] takes this batch, in float32", file=batch.name)
        for batch in batches
        if batch not in usable
    ]
    found += [
        warning("not-tuned", "no batch goes to this profile, so it was not checked", ("profiles", index))
        for index in reduced
        if index is not None and all(batch.profile != index for batch in usable)
    ]
    raise_or_warn(locate(given, found))
    return usable


def _require_repeatable(batch: Batch, program: Program, tolerance: float, metric: str) -> None:
    spread = largest_error(program.run(batch.inputs), program.run(batch.inputs), metric)
    if spread > tolerance:
        message = f"two float32 runs on this batch differ by {spread:.2g}, which is beyond the tolerance"
        hint = "export the model in eval mode, and pass any random numbers as inputs"
        raise SpecError(error("bad-reference", message, hint=hint, file=batch.name))


def _extended(spec: CompileSpec, repair: Repair) -> CompileSpec:
    def with_entries(holder: Any) -> Any:
        entries = (*holder.precision.keep_fp32, *selectors_of(repair.kept))
        return dataclasses.replace(holder, precision=dataclasses.replace(holder.precision, keep_fp32=entries))

    if repair.path == _KEEP:
        extended: CompileSpec = with_entries(spec)
        return extended
    profiles = (
        with_entries(profile) if index == repair.path[1] else profile
        for index, profile in enumerate(spec.profiles)
    )
    return dataclasses.replace(spec, profiles=tuple(profiles))


def _caveats(result: Tuning, model: Model) -> Iterator[Diagnostic]:
    """What would surprise someone who launches the tuned spec."""
    if result.operator_share == 0:
        message = "no operator is left in 16 bits, so this gains nothing over float32"
        yield warning("no-effect", message, _COMPUTE)
    own, worst = result.spec.tolerance, max(result.error_after, result.error_held_out or 0.0)
    if result.met and own is not None and worst > own:
        message = f"the tuned error of {worst:.2g} is beyond this, so a launch would be refused"
        yield warning("tolerance-exceeded", message, ("tolerance",))
    for refusal in check_model(result.spec, model):
        if refusal.severity == "error":  # in a profile that got no batch
            yield dataclasses.replace(refusal, severity="warning")
