"""`search`: finds the fastest spec that is within the tolerance."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from compilespec.accuracy.batches import read_batches
from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import DEFAULT_TOLERANCE, Evaluator
from compilespec.accuracy.holdout import Split
from compilespec.accuracy.own_metric import MetricFunction, metric_faults
from compilespec.compiler.calibration import calibration_digests
from compilespec.compiler.check import check
from compilespec.compiler.reference import random_model
from compilespec.core.diagnostics import SpecError, error, raise_or_warn, warning
from compilespec.core.effective import diff
from compilespec.core.keypath import KeyPath, parse_path
from compilespec.core.report import show
from compilespec.core.settings import locate, located
from compilespec.graphs import is_module
from compilespec.model.readers.opening import format_of
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build
from compilespec.tuning.bench import Measurement
from compilespec.tuning.candidates.masks import has_padding, unnamed_masks
from compilespec.tuning.candidates.process import FailedError, Limits, thread_settings
from compilespec.tuning.candidates.scheduler import Scheduler
from compilespec.tuning.candidates.standings import Standings
from compilespec.tuning.candidates.trial import Candidate, SearchContext, TrialResult
from compilespec.tuning.candidates.variants import Vary, describe, search_space
from compilespec.tuning.candidates.workload import workload_of
from compilespec.tuning.result import EditedSpec
from compilespec.tuning.tolerance import positive, with_built_in_tolerance

log = logging.getLogger(__name__)

_FOR_THE_FINAL = 0.15  # of the budget


@dataclass(frozen=True, kw_only=True)
class Search(EditedSpec):
    """The result of `search`. `spec` is the winner's or, if none meets the tolerance, the most accurate.

    Each `speedup` is over the spec that was given, on the host where both were timed.
    """

    met: bool
    tolerance: float
    metric: str  # the spec's, or the name of the function that was given
    winner: Measurement
    error_held_out: float | None  # None if no batch was held out
    batches_searched: int
    batches_held_out: int
    trials: tuple[Measurement, ...]
    front: tuple[Measurement, ...]  # the Pareto front of speed and error, the fastest first
    is_complete: bool  # False if the budget, an interrupt or a lost executor cut it short


def search(
    given: CompileSpec,
    model: Any,
    batches: Any,
    tolerance: float | None,
    function: MetricFunction | None,
    budget: float,
    vary: Vary,
    executor: Executor | None,
) -> Search:
    start, tolerance = time.time(), (given.tolerance or DEFAULT_TOLERANCE) if tolerance is None else tolerance
    with located(given), scratch_folder() as scratch:
        faults = [*positive("tolerance", tolerance, "search"), *positive("budget", budget, "search")]
        raise_or_warn([*faults, *metric_faults(function)])
        if is_build(model):
            raise SpecError(
                error("not-a-model", "search needs the source model, and this is a build", file=str(model))
            )
        spec, batches = dataclasses.replace(given, tolerance=tolerance), list(read_batches(batches))
        checked = check(spec, None if is_module(model) else model, "validate", format_of(model))
        # A mask that no output has is still of use, for skipping.
        faults = [each for each in checked.faults if (each.code, each.path) != ("no-effect", "padding.mask")]
        raise_or_warn(locate(given, faults))
        log.info("Running the reference")
        path, described, samples, has_reference = workload_of(spec, model, batches, scratch)
        if not has_reference:
            raise random_model()
        split = Split([samples], calibration_digests(spec, described))
        is_file = {each.name: each.is_file for each in batches}
        files = [os.path.abspath(each.name) for each in split.searched if is_file[each.name]]  # noqa: PTH100
        raise_or_warn(locate(given, unnamed_masks(spec, samples)))
        found = search_space(spec, format_of(model), files, vary, has_padding(spec, samples))
        space = [Candidate(*each) for each in found]
        others = [each for each in space if each.spec != spec]
        baseline = Candidate(f"{describe(spec)}, as given", spec)
        evaluator = Evaluator(spec, described, function)
        context = SearchContext(
            baseline, path, evaluator, split, tolerance, Limits(budget, thread_settings())
        )
        standings = Standings(context, baseline_may_win=not vary or others != space)
        scheduler = Scheduler(context, standings, executor, tries_all=bool(vary))
        scheduler.run(others, start + budget * (1 - _FOR_THE_FINAL), start + budget)
        result = _result_of(given, context, standings, scheduler)
        raise_or_warn(split.shortcomings(evaluator, tolerance))
        return result


def _result_of(
    given: CompileSpec, context: SearchContext, standings: Standings, scheduler: Scheduler
) -> Search:
    if not standings.eligible():
        raise _no_winner(standings.results)
    if standings.accurate():
        standings.validate(standings.winner())
    winner, evaluator = standings.winner(), context.evaluator
    held_out = _on_held_out(winner, context.split, scheduler)
    errors = [each.error for each in held_out]
    spec, comments = winner.candidate.spec, winner.candidate.comments
    if evaluator.function:
        found = [*winner.compared.values(), *held_out]
        spec = dataclasses.replace(spec, tolerance=given.tolerance)
        spec, more = with_built_in_tolerance(spec, evaluator.function, context.tolerance, found)
        comments = {**comments, **more}
    return Search(
        spec=spec,
        met=bool(standings.accurate()) and max(errors, default=0) <= context.tolerance,
        tolerance=context.tolerance,
        metric=evaluator.name,
        winner=winner.measurement,
        error_held_out=max(errors, default=None),
        batches_searched=len(context.split.searched),
        batches_held_out=len(held_out),
        trials=tuple(each.measurement for each in standings.results),
        front=tuple(each.measurement for each in standings.pareto_front()),
        is_complete=scheduler.is_complete,
        given=given,
        reasons=_reasons(given, spec, winner, comments),
    )


def _no_winner(results: Sequence[TrialResult]) -> SpecError:
    why = "the budget ended"
    for baseline in (each.measurement for each in results[:1]):
        why = baseline.failure or "; ".join(baseline.substitutions) or "ruled out"
    return SpecError(error("search-failed", f"no candidate ran as its spec says; for the given spec: {why}"))


def _on_held_out(winner: TrialResult, split: Split, scheduler: Scheduler) -> list[Comparison]:
    found, name = [winner.compared[each.digest] for each in split.validation], winner.candidate.name
    if not split.test:
        return found
    log.info("Checking %s on the batches that were held out", name)
    try:
        return [*found, *scheduler.test(winner.candidate.spec).values()]
    except FailedError as failure:
        raise_or_warn([warning("call-failed", f"{name} fails on the batches that were held out: {failure}")])
        return [*found, *(Comparison(each.name, math.inf) for each in split.test)]


def _reasons(
    given: CompileSpec, spec: CompileSpec, winner: TrialResult, tuned: Mapping[KeyPath, Sequence[str]]
) -> dict[KeyPath, list[str]]:
    """Words the comment above each setting that has changed."""
    gain = f"{winner.speed.median:.2f} times as fast, at an error of {winner.measurement.error:.2g}"
    known = {
        "tolerance": "what the search checked it against",
        "calibration": "the inputs that were not held out",
    }
    reasons: dict[KeyPath, list[str]] = {}
    for change in diff(given, spec):
        path = parse_path(change.path)
        key, whole = str(path[-1]), [] if reasons else [f"search: {gain}"]
        was = f"{key} was {'not set' if change.old is None else show(change.old)}"
        reasons[path] = [*whole, f"{key}: {known[key]}" if key in known else was]
    # A list's entries have comments of their own.
    explained = {each[:-1] if isinstance(each[-1], int) else each for each in tuned}
    return {path: lines[:-1] if path in explained else lines for path, lines in reasons.items()} | {
        path: [*reasons.get(path, [""])[:-1], *lines] for path, lines in tuned.items()
    }
