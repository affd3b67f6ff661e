"""`tune`: checks its arguments, repairs each list of selectors, and makes the result."""

import dataclasses
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from compilespec.accuracy.batches import Batch, read_batches
from compilespec.accuracy.evaluator import DEFAULT_TOLERANCE, Evaluator
from compilespec.accuracy.own_metric import MetricFunction, metric_faults
from compilespec.accuracy.samples import Sample
from compilespec.compiler.cached import CachedBuild
from compilespec.compiler.calibration import calibration_digests
from compilespec.compiler.check import Checked
from compilespec.compiler.reference import ProgramReference, require_reference_packages, samples_of
from compilespec.core.diagnostics import Diagnostic, SpecError, SpecWarning, error, raise_or_warn, warning
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.settings import locate, located
from compilespec.graphs import Program, is_module
from compilespec.graphs.int8 import KEEP_FLOAT, WEIGHTS
from compilespec.graphs.statistics import Shares
from compilespec.model.checks import check_model
from compilespec.model.checks.fp16 import Fp16Checker
from compilespec.model.graph import Model
from compilespec.runtime.jobs import Job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.scopes import launched_scopes
from compilespec.tuning.float16 import Float16Repair
from compilespec.tuning.float16.places import Layout
from compilespec.tuning.float16.trials import Float16Trials
from compilespec.tuning.int8 import Int8Repair
from compilespec.tuning.repair import Repair
from compilespec.tuning.result import Peak, Tuning
from compilespec.tuning.tolerance import positive, with_built_in_tolerance

_COMPUTE, _KEEP = ("precision", "compute"), ("precision", "keep_fp32")


def tune(
    given: CompileSpec,
    model: Any,
    batches: Any,
    tolerance: float | None,
    function: MetricFunction | None = None,
    deadline: float = math.inf,
    hold_out: bool = True,
) -> Tuning:
    """Repairs a spec. `search` holds its own batches out, sets the tolerance itself, and has a `deadline`."""
    require_reference_packages("tune", model)
    with located(given):
        if tolerance is None:
            tolerance = given.tolerance or DEFAULT_TOLERANCE
        checked, program, batches = _checked(given, model, batches, tolerance, function)
        spec, evaluator = checked.spec, Evaluator(checked.spec, program.model, function)
        jobs = _in_fewer_bits(samples_of(batches, list(map(ProgramReference, checked.jobs))), spec, given)
        _require_repeatable(next(iter(jobs)), program, evaluator, tolerance)
        seen = calibration_digests(spec, program.model) if hold_out else {each.digest for each in jobs}

        by_list: dict[KeyPath, dict[Sample, Job]] = defaultdict(dict)
        for sample, job in jobs.items():
            setting = KEEP_FLOAT if job.spec.quantization.weights else _KEEP
            by_list[spec.path_in_force(job.input_set.profile, *setting)][sample] = job
        trials = (
            Float16Trials(program, jobs, evaluator) if any(path[-2:] == _KEEP for path in by_list) else None
        )
        checker = Fp16Checker(program.model)
        build = functools.cache(lambda: _on_its_backend(spec, model, batches))
        repairs: list[Repair] = [
            Float16Repair(path, group, seen, trials, checker)
            if trials and path[-2:] == _KEEP
            else Int8Repair(path, group, seen, build(), evaluator, deadline)
            for path, group in by_list.items()
        ]
        for repair in repairs:
            repair.run(tolerance)
            raise_or_warn(repair.split.shortcomings(evaluator, tolerance))
        result = _result_of(repairs, trials, given, spec, tolerance, evaluator.name)
        final = [repair.compare(each) for repair in repairs for each in repair.jobs]
        if function and hold_out:
            spec, why = with_built_in_tolerance(result.spec, function, tolerance, final)
            result = dataclasses.replace(result, spec=spec, reasons={**result.reasons, **why})
        raise_or_warn(locate(given, _caveats(result, program.model, max(each.built_in for each in final))))
        return result


def _result_of(
    repairs: Sequence[Repair],
    trials: Float16Trials | None,
    given: CompileSpec,
    spec: CompileSpec,
    tolerance: float,
    metric: str,
) -> Tuning:
    for path, value in (change for repair in repairs for change in repair.changes().items()):
        spec = _with(spec, path, value)

    def errors(before: bool) -> tuple[list[float], list[float]]:
        return (
            [one.compare(each, before=before).error for one in repairs for each in one.split.searched],
            [one.compare(each, before=before).error for one in repairs for each in one.split.held_out],
        )

    (searched, held_out), (searched_before, held_out_before) = errors(before=False), errors(before=True)
    shares = [repair.shares() for repair in repairs]
    findings = tuple(finding for repair in repairs for finding in repair.findings())
    reasons = {parse_path(each.path): [f"{each.kind}: {each.reason}", each.source] for each in findings}
    return Tuning(
        spec=spec,
        met=max(searched + held_out) <= tolerance,
        tolerance=float(tolerance),
        metric=metric,
        error_before=max(searched_before + held_out_before),
        error_before_searched=max(searched_before),
        error_before_held_out=max(held_out_before, default=None),
        error_after=max(searched),
        error_held_out=max(held_out, default=None),
        batches_searched=len(searched),
        batches_held_out=len(held_out),
        weight_share=min((each.weights for each in shares if each.weights is not None), default=None),
        operator_share=min(each.operators for each in shares),
        findings=findings,
        peaks=tuple(_peaks(trials, shares)) if trials else (),
        given=given,
        reasons=reasons,
    )


def _on_its_backend(spec: CompileSpec, model: Any, batches: Sequence[Batch]) -> CachedBuild:
    """The quantised profiles alone: another may be refused until it is tuned."""
    profiles = (each for index, each in enumerate(spec.profiles) if spec.value_in_force(index, *WEIGHTS))
    with warnings.catch_warnings(action="ignore", category=SpecWarning):  # They have been given.
        build = CachedBuild(dataclasses.replace(spec, profiles=tuple(profiles)), model, False, use_cache=True)
        build.trace(*batches)
    return build


def _peaks(trials: Float16Trials, shares: Sequence[Shares]) -> Iterator[Peak]:
    layout = Layout(trials.operators)
    for operator, stats in trials.statistics.by_operator.items():
        node, is_kept = operator.node, not any(operator in each.reduced for each in shares)
        yield Peak(layer=layout.layer_of(node), node=node.name, magnitude=stats.gives, kept=is_kept)


def reduced_types(spec: CompileSpec) -> dict[int | None, str]:
    """Gives the type of each profile that is in 16 bits, or in int8."""
    get = spec.value_in_force
    types = {index: get(index, *WEIGHTS) or get(index, *_COMPUTE) for index in launched_scopes(spec)}
    return {index: dtype for index, dtype in types.items() if dtype != "float32"}


def _checked(
    given: CompileSpec, model: Any, given_batches: Any, tolerance: Any, function: Any
) -> tuple[Checked, Program, list[Batch]]:
    """The spec to tune, the model and the batches. Their faults are reported together."""
    spec, found = given, []
    if not reduced_types(given):
        spec = dataclasses.replace(given, precision=dataclasses.replace(given.precision, compute="float16"))
        message = "the spec computes in float32, so tune takes float16, and the tuned spec says so"
        hint = "set precision.compute to float16 or bfloat16"
        found.append(warning("float16-assumed", message, _COMPUTE, hint=hint))
    found += [*positive("tolerance", tolerance, "tune"), *metric_faults(function)]

    checked, batches = Checked(spec, "tune", asks_backend=False), []
    try:
        batches = list(read_batches(given_batches))
    except SpecError as refusal:
        found += refusal.diagnostics
    if batches or not is_module(model):
        checked.add_model(model, batches)
    raise_or_warn(locate(given, found + checked.diagnostics))
    program = checked.jobs[0].program  # A module that branches has others, which one list cannot serve.
    checked.jobs = [job for job in checked.jobs if job.program is program]
    return checked, program, batches


def _in_fewer_bits(jobs: Mapping[Sample, Job], spec: CompileSpec, given: CompileSpec) -> dict[Sample, Job]:
    """Gives the samples that there is something to tune for."""
    reduced, profiles = reduced_types(spec), {sample: job.input_set.profile for sample, job in jobs.items()}
    usable = {sample: job for sample, job in jobs.items() if profiles[sample] in reduced}
    if not usable:
        message = "every batch goes to a profile that computes in float32, so there is nothing to tune"
        hint = "give batches for a 16-bit profile, or remove this override"
        path = spec.path_in_force(next(iter(profiles.values())), *_COMPUTE)
        raise SpecError(error("not-tuned", message, path, hint=hint))
    found = [
        warning("not-tuned", f"profiles[{index}] takes this batch, in float32", file=sample.name)
        for sample, index in profiles.items()
        if index not in reduced
    ]
    found += [
        warning("not-tuned", "no batch goes to this profile, so it was not checked", ("profiles", index))
        for index in reduced
        if index is not None and index not in profiles.values()
    ]
    raise_or_warn(locate(given, found))
    return usable


def _require_repeatable(sample: Sample, program: Program, evaluator: Evaluator, tolerance: float) -> None:
    first = dataclasses.replace(sample, expected=program.run(sample.values))
    spread = evaluator.compare(first, [program.run(sample.values)]).error
    if spread > tolerance:
        message = f"two float32 runs on this batch differ by {spread:.2g}, which is beyond the tolerance"
        hint = "export the model in eval mode, and pass any random numbers as inputs"
        raise SpecError(error("bad-reference", message, hint=hint, file=sample.name))


def _with(holder: Any, path: KeyPath, value: Any) -> Any:
    if not path:
        return value
    if isinstance(step := path[0], int):
        return (*holder[:step], _with(holder[step], path[1:], value), *holder[step + 1 :])
    return dataclasses.replace(holder, **{step: _with(getattr(holder, step), path[1:], value)})


def _caveats(result: Tuning, model: Model, worst: float) -> Iterator[Diagnostic]:
    """What would surprise someone who launches the tuned spec."""
    if result.operator_share == 0:
        is_int8 = not result.peaks and "int8" in reduced_types(result.spec).values()
        message = (
            f"no operator is left in {'int8' if is_int8 else '16 bits'}, so this gains nothing over float32"
        )
        yield warning("no-effect", message, WEIGHTS if is_int8 else _COMPUTE)
    own = result.spec.tolerance
    if result.met and own is not None and worst > own:
        message = f"the tuned error of {worst:.2g} is beyond this, so a launch would be refused"
        yield warning("tolerance-exceeded", message, ("tolerance",))
    for refusal in check_model(result.spec, model):
        if refusal.severity == "error":  # in a profile that got no batch
            yield dataclasses.replace(refusal, severity="warning")
