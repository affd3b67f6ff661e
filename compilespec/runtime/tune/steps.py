"""One call of `tune`, from the checks of what it was given to the verdict."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from compilespec.core.diagnostics import (
    Diagnostic,
    SpecError,
    SpecWarning,
    error,
    quoted,
    raise_or_warn,
    warning,
)
from compilespec.core.keypath import KeyPath
from compilespec.core.settings import locate, located
from compilespec.model.checks import check_model
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.model.graph import Model
from compilespec.model.readers.opening import format_of
from compilespec.runtime.backends import is_installed
from compilespec.runtime.builds.cached import CachedBuild
from compilespec.runtime.check import Checked, check
from compilespec.runtime.compare import Batch, Call, bind_batches, read_calls
from compilespec.runtime.formats import Program, is_module
from compilespec.runtime.formats.int8 import KEEP_FLOAT, WEIGHTS
from compilespec.runtime.formats.readings import Shares
from compilespec.runtime.metrics import largest_error
from compilespec.runtime.tune.float16 import Float16Repair
from compilespec.runtime.tune.float16.places import Layout
from compilespec.runtime.tune.int8 import Int8Repair
from compilespec.runtime.tune.judge import Float16Judge
from compilespec.runtime.tune.repair import Repair, too_few_rows
from compilespec.runtime.tune.result import Peak, Tuning
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.scopes import launched_scopes

DEFAULT_TOLERANCE = 0.01
_COMPUTE, _KEEP = ("precision", "compute"), ("precision", "keep_fp32")
_NEEDS = {
    "torch": (("torch",), "'compilespec[torch]'"),
    "onnx": (("onnx", "onnx_ir", "onnxruntime"), "'compilespec[onnx]' onnxruntime"),
}


def tune(
    given: CompileSpec, model: Any, samples: Any, tolerance: float | None, hurry: float = math.inf
) -> Tuning:
    modules, packages = _NEEDS[format_of(model)]
    if missing := [each for each in modules if not is_installed(each)]:
        message = f"tune cannot run here, for lack of {', '.join(missing)}"
        raise SpecError(error("missing-package", message, hint=f"pip install {packages}"))
    with located(given):
        if tolerance is None:
            tolerance = given.tolerance or DEFAULT_TOLERANCE
        checked, program, calls = _checked(given, model, samples, tolerance)
        spec, input_sets = checked.spec, [job.input_set for job in checked.jobs]
        batches = _in_fewer_bits(bind_batches(calls, dict.fromkeys(input_sets, program)), spec, given)
        _require_repeatable(batches[0], program, tolerance, spec.metric)

        by_list: dict[KeyPath, list[Batch]] = defaultdict(list)
        for batch in batches:
            setting = KEEP_FLOAT if spec.value_in_force(batch.profile, *WEIGHTS) else _KEEP
            by_list[spec.path_in_force(batch.profile, *setting)].append(batch)
        judge = Float16Judge(program, spec) if any(path[-2:] == _KEEP for path in by_list) else None
        checker = Fp16Checker(program.model)
        build = functools.cache(lambda: _on_its_backend(spec, model, calls))
        repairs: list[Repair] = [
            Float16Repair(path, group, judge, checker)
            if judge and path[-2:] == _KEEP
            else Int8Repair(path, group, spec, build(), hurry)
            for path, group in by_list.items()
        ]
        for repair in repairs:
            repair.run(tolerance)
        result = _result_of(repairs, judge, given, spec, tolerance)
        raise_or_warn(locate(given, _caveats(result, program.model)))
        held_out = [batch.expected.outputs for repair in repairs for batch in repair.held_out]
        raise_or_warn(too_few_rows(spec.metric, tolerance, held_out))
        return result


def _result_of(
    repairs: Sequence[Repair],
    judge: Float16Judge | None,
    given: CompileSpec,
    spec: CompileSpec,
    tolerance: float,
) -> Tuning:
    for path, value in (change for repair in repairs for change in repair.changes().items()):
        spec = _with(spec, path, value)
    searched = [repair.error([batch]) for repair in repairs for batch in repair.searched]
    held_out = [repair.error([batch]) for repair in repairs for batch in repair.held_out]
    shares = [repair.shares() for repair in repairs]
    return Tuning(
        spec=spec,
        met=max(searched + held_out) <= tolerance,
        tolerance=float(tolerance),
        error_before=max(repair.error(repair.searched + repair.held_out, before=True) for repair in repairs),
        error_after=max(searched),
        error_held_out=max(held_out, default=None),
        batches_searched=len(searched),
        batches_held_out=len(held_out),
        weight_share=min((each.weights for each in shares if each.weights is not None), default=None),
        operator_share=min(each.operators for each in shares),
        findings=tuple(finding for repair in repairs for finding in repair.findings()),
        peaks=tuple(_peaks(judge, shares)) if judge else (),
        _given=given,
        _decisions={path: why for repair in repairs for path, why in repair.decisions.items()},
    )


def _on_its_backend(spec: CompileSpec, model: Any, calls: Sequence[Call]) -> CachedBuild:
    """The quantised profiles alone: another may be refused until it is tuned."""
    profiles = (each for index, each in enumerate(spec.profiles) if spec.value_in_force(index, *WEIGHTS))
    with warnings.catch_warnings(action="ignore", category=SpecWarning):  # They have been given.
        build = CachedBuild(dataclasses.replace(spec, profiles=tuple(profiles)), model, False, use_cache=True)
        build.trace_for(calls)
    return build


def _peaks(judge: Float16Judge, shares: Sequence[Shares]) -> Iterator[Peak]:
    layout = Layout(judge.operators)
    for operator, reading in judge.survey.readings.items():
        node, is_kept = operator.node, not any(operator in each.reduced for each in shares)
        yield Peak(layer=layout.layer_of(node), node=node.name, magnitude=reading.gives, kept=is_kept)


def _reduced(spec: CompileSpec) -> list[int | None]:
    """The profiles that are in 16 bits, or in int8."""
    return [
        index
        for index in launched_scopes(spec)
        if spec.value_in_force(index, *_COMPUTE) != "float32" or spec.value_in_force(index, *WEIGHTS)
    ]


def positive(name: str, value: Any, command: str) -> Iterator[Diagnostic]:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        yield error(
            "bad-value", f"the {name} must be a finite number above 0, not {quoted(value)}", file=command
        )


def _checked(
    given: CompileSpec, model: Any, samples: Any, tolerance: Any
) -> tuple[Checked, Program, list[Call]]:
    """The spec to tune, the model and the batches. Their faults are reported together."""
    spec, found = given, []
    if not _reduced(given):
        spec = dataclasses.replace(given, precision=dataclasses.replace(given.precision, compute="float16"))
        message = "the spec computes in float32, so tune takes float16, and the tuned spec says so"
        hint = "set precision.compute to float16 or bfloat16"
        found.append(warning("float16-assumed", message, _COMPUTE, hint=hint))
    found += positive("tolerance", tolerance, "tune")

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


def _in_fewer_bits(batches: list[Batch], spec: CompileSpec, given: CompileSpec) -> list[Batch]:
    """The batches that there is something to tune for."""
    reduced = _reduced(spec)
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


def _with(holder: Any, path: KeyPath, value: Any) -> Any:
    if not path:
        return value
    if isinstance(step := path[0], int):
        return (*holder[:step], _with(holder[step], path[1:], value), *holder[step + 1 :])
    return dataclasses.replace(holder, **{step: _with(getattr(holder, step), path[1:], value)})


def _caveats(result: Tuning, model: Model) -> Iterator[Diagnostic]:
    """What would surprise someone who launches the tuned spec."""
    if result.operator_share == 0:
        is_int8 = not result.peaks and any(
            result.spec.value_in_force(each, *WEIGHTS) for each in _reduced(result.spec)
        )
        message = (
            f"no operator is left in {'int8' if is_int8 else '16 bits'}, so this gains nothing over float32"
        )
        yield warning("no-effect", message, WEIGHTS if is_int8 else _COMPUTE)
    own, worst = result.spec.tolerance, max(result.error_after, result.error_held_out or 0.0)
    if result.met and own is not None and worst > own:
        message = f"the tuned error of {worst:.2g} is beyond this, so a launch would be refused"
        yield warning("tolerance-exceeded", message, ("tolerance",))
    for refusal in check_model(result.spec, model):
        if refusal.severity == "error":  # in a profile that got no batch
            yield dataclasses.replace(refusal, severity="warning")
