"""What `search` does: screens candidates, tunes those that are fast and too far off, and races the best."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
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
from compilespec.runtime.backends import find_backend
from compilespec.runtime.backends.protocol import optional
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.runtime.libraries import reason
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import ANY, split_device
from compilespec.spec.file_names import is_build
from compilespec.tuning.bench import FEWEST_ROUNDS, Measurement
from compilespec.tuning.candidates.masks import has_padding, unnamed_masks
from compilespec.tuning.candidates.process import FailedError, Timeouts
from compilespec.tuning.candidates.trial import Candidate, SearchContext, TrialResult
from compilespec.tuning.candidates.variants import (
    THREAD_OPTIONS,
    Vary,
    describe,
    search_space,
    with_fewer_threads,
)
from compilespec.tuning.candidates.workload import workload_of
from compilespec.tuning.result import EditedSpec
from compilespec.tuning.tolerance import positive, with_built_in_tolerance

log = logging.getLogger(__name__)

_FINALISTS, _FINAL_ROUNDS = 3, 11
_OUT_OF_REACH = 1.5  # times the fastest in float32: no other backend or float type then catches up
_FOR_THE_FINAL = 0.15  # of the budget
_Trial = Callable[[SearchContext, Sequence[Candidate], int], list[TrialResult]]


@dataclass(frozen=True, kw_only=True)
class Search(EditedSpec):
    """Its `spec` is the winner's or, if none is within the tolerance, the most accurate one's.

    Each `speedup` is over the spec that was given, on the host where both were timed.
    """

    met: bool
    tolerance: float
    metric: str  # the spec's, or the name of the function that was given
    winner: Measurement
    error_held_out: float | None  # None if no batch was
    batches_searched: int
    batches_held_out: int
    trials: tuple[Measurement, ...]
    front: tuple[Measurement, ...]  # those that no other beats on both speed and error, the fastest first
    is_complete: bool  # neither the budget nor an interrupt cut it short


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
            raise SpecError(error("not-a-model", "a build has no model left to search with", file=str(model)))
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
        context = SearchContext(baseline, path, evaluator, split, tolerance, Timeouts(budget))
        searcher = _Searcher(context, executor, may_win=not vary or others != space, tries_all=bool(vary))
        searcher.run(others, start + budget * (1 - _FOR_THE_FINAL), start + budget)
        result = searcher.result(given)
        raise_or_warn(split.shortcomings(evaluator, tolerance))
        return result


def _is_promising(spec: CompileSpec) -> bool:
    """These share one export, and are the likeliest to win: integers on a processor, and else 16 bits."""
    if spec.backend not in THREAD_OPTIONS:
        return False
    if any(split_device(each)[0] not in ("cpu", ANY) for each in spec.devices):
        return not spec.quantization.weights
    is_integer = spec.quantization.activations != "float" or not spec.quantization.weights
    takes_onnx = "onnx" in optional(find_backend(spec.backend), "formats")
    return takes_onnx and spec.precision.compute == "float32" and is_integer


def _without_skipping(spec: CompileSpec) -> CompileSpec:
    return dataclasses.replace(spec, padding=dataclasses.replace(spec.padding, skip=False))


class _Searcher:
    def __init__(
        self, context: SearchContext, executor: Executor | None, may_win: bool, tries_all: bool
    ) -> None:
        """`may_win` is of the baseline, which `--vary` may rule out. What that lists is all tried."""
        self._context, self._executor, self._may_win, self._tries_all = context, executor, may_win, tries_all
        self._results: dict[str, TrialResult] = {}
        self._final: list[TrialResult] = []
        self._split, self._tuned, self._is_complete = context.split, set[str](), True

    def run(self, space: Sequence[Candidate], final_starts: float, deadline: float) -> None:
        likely = [each for each in space if _is_promising(each.spec)]
        likely.sort(key=lambda each: (not each.spec.padding.skip, not each.spec.quantization.weights))
        rest = sorted((each for each in space if each not in likely), key=_order_of_the_rest)
        try:
            self._try(SearchContext.time, [[self._context.baseline]], deadline)
            if any(each.measurement.failure for each in self._results.values()):
                return
            self._try(SearchContext.time, self._open(likely), final_starts)
            self._tune(final_starts)
            for best in self._sound()[:1]:
                variants = with_fewer_threads(best.candidate.spec)
                tail = ", tuned" if best.candidate.is_tuned else ""
                renamed = (
                    dataclasses.replace(best.candidate, name=describe(each) + tail, spec=each)
                    for each in variants
                )
                self._try(SearchContext.time, ([each] for each in renamed), final_starts)
            self._try(SearchContext.time, self._open(() if self._is_decided() else rest), final_starts)
            self._tune(final_starts)
            if (finalists := self._finalists())[1:]:
                self._final = self._try(SearchContext.time, [finalists], deadline, _FINAL_ROUNDS)
        except KeyboardInterrupt:
            if not self._results:
                raise
            self._is_complete = False

    def _open(self, candidates: Iterable[Candidate]) -> Iterator[list[Candidate]]:
        """Leaves out those that earlier trials have answered for: skipping is all gain, if it is possible."""
        for candidate in candidates:
            skipping = [each for each in self._results.values() if each.candidate.spec.padding.skip]
            if candidate.spec.padding.skip:
                said = (
                    (each.measurement.failure or "", *each.measurement.substitutions) for each in skipping
                )
                is_answered = any(text.startswith("padding.skip") for each in said for text in each)
            else:
                twins = (
                    each for each in skipping if _without_skipping(each.candidate.spec) == candidate.spec
                )
                is_answered = any(map(self._is_eligible, twins))
            if self._tries_all or not is_answered:
                yield [candidate]

    def _is_decided(self) -> bool:
        ran = (each for each in self._results.values() if not each.measurement.failure)
        in_float = [each.speed.median for each in ran if not each.candidate.spec.quantization.weights]
        best = max((each.speed.median for each in self._sound()), default=0)
        return not self._tries_all and best >= _OUT_OF_REACH * max(in_float, default=math.inf)

    def result(self, given: CompileSpec) -> Search:
        ran = [each for each in self._results.values() if self._is_eligible(each)]
        if not ran:
            first = next((each.measurement for each in self._results.values()), None)
            why = (
                (first.failure or "; ".join(first.substitutions) or "ruled out")
                if first
                else "the budget ended"
            )
            raise SpecError(
                error("search-failed", f"no candidate can win; of the spec as it was given: {why}")
            )
        self._validate([self._winner(self._sound())] if self._sound() else [])
        sound = self._sound()
        winner = self._winner(sound) if sound else min(ran, key=self._error)
        front: list[TrialResult] = []
        for each in sorted(ran, key=lambda each: -each.speed.median):
            front += [each] if not front or self._error(each) < self._error(front[-1]) else []
        unseen, evaluator = self._on_held_out(winner), self._context.evaluator
        held_out, spec, comments = (
            [each.error for each in unseen],
            winner.candidate.spec,
            winner.candidate.comments,
        )
        if evaluator.function:
            found = [*winner.compared.values(), *unseen]
            spec = dataclasses.replace(spec, tolerance=given.tolerance)
            spec, more = with_built_in_tolerance(spec, evaluator.function, self._context.tolerance, found)
            comments = {**comments, **more}
        return Search(
            spec=spec,
            met=bool(sound) and max(held_out, default=0) <= self._context.tolerance,
            tolerance=self._context.tolerance,
            metric=evaluator.name,
            winner=winner.measurement,
            error_held_out=max(held_out, default=None),
            batches_searched=len(self._split.searched),
            batches_held_out=len(held_out),
            trials=tuple(each.measurement for each in self._results.values()),
            front=tuple(each.measurement for each in front),
            is_complete=self._is_complete,
            given=given,
            reasons=_reasons(given, spec, winner, comments),
        )

    def _on_held_out(self, winner: TrialResult) -> list[Comparison]:
        found, spec = [winner.compared[each.digest] for each in self._split.validation], winner.candidate.spec
        if not self._split.test:
            return found
        log.info("Checking %s on the batches that were held out", winner.candidate.name)
        test = self._context.test
        executor = self._executor if self._is_complete else None  # After an interrupt, it may be gone.
        try:
            tested = executor.submit(test, spec).result() if executor else test(spec)
        except FailedError as failure:
            message = f"{winner.candidate.name} fails on the batches that were held out: {failure}"
            raise_or_warn([warning("call-failed", message)])
            tested = {each.digest: Comparison(each.name, math.inf) for each in self._split.test}
        return [*found, *tested.values()]

    def _is_eligible(self, result: TrialResult) -> bool:
        is_allowed = self._may_win or result.candidate != self._context.baseline
        return is_allowed and not result.measurement.failure and not result.measurement.substitutions

    def _sound(self) -> list[TrialResult]:
        """Those that could win, the fastest first."""
        eligible = filter(self._is_eligible, self._results.values())
        within = (each for each in eligible if self._error(each) <= self._context.tolerance)
        return sorted(within, key=lambda each: -each.speed.median)

    def _error(self, result: TrialResult) -> float:
        return max(result.compared[each.digest].error for each in self._split.searched)

    def _validate(self, results: Sequence[TrialResult]) -> bool:
        """Checks the first of these on the validation samples, which join the search if it fails."""
        return not results or self._split.validate(
            lambda each: results[0].compared[each.digest].error, self._context.tolerance
        )

    def _tune(self, deadline: float) -> None:
        """If the best then fails its validation, what was tuned is tuned again, on more samples."""
        self._validate(self._sound())
        self._try(SearchContext.tune, self._worth_tuning(), deadline)
        if not self._validate(self._sound()):
            self._tuned.clear()
            self._try(SearchContext.tune, self._worth_tuning(), deadline)

    def _changes(self, result: TrialResult) -> tuple[int, float]:
        """Fewer is simpler."""
        return len(diff(self._context.baseline.spec, result.candidate.spec)), -result.speed.median

    def _tied(self, sound: Sequence[TrialResult]) -> list[TrialResult]:
        return [each for each in sound if each.speed.over(sound[0].speed).is_tie]

    def _finalists(self) -> list[Candidate]:
        """The fastest, and of those that may be as fast, the simplest."""
        sound = self._sound()
        chosen = [*sound[: _FINALISTS - 1], *sorted(self._tied(sound), key=self._changes)[:1]]
        return list({each.candidate.name: each.candidate for each in chosen}.values())

    def _winner(self, sound: Sequence[TrialResult]) -> TrialResult:
        if finalists := [each for each in sound if each in self._final]:
            ties = (finalists[0].candidate.name, *finalists[0].measurement.ties)
            return min((each for each in finalists if each.candidate.name in ties), key=self._changes)
        return min(self._tied(sound), key=self._changes)

    def _worth_tuning(self) -> Iterator[list[Candidate]]:
        """Tuning only makes a candidate slower, so one that is no faster than the best has lost."""
        for result in sorted(self._results.values(), key=lambda each: -each.speed.median):
            candidate, spec = result.candidate, result.candidate.spec
            is_reduced = spec.quantization.weights or spec.precision.compute != "float32"
            is_new = not candidate.is_tuned and candidate.name not in self._tuned
            best = max((each.speed.median for each in self._sound()), default=0)
            if is_reduced and is_new and self._is_eligible(result) and result.speed.median > best:
                self._tuned.add(candidate.name)
                yield [candidate]

    def _try(
        self,
        trial: _Trial,
        fields: Iterable[Sequence[Candidate]],
        deadline: float,
        rounds: int = FEWEST_ROUNDS,
    ) -> list[TrialResult]:
        """With no executor they run in turn, so each is chosen in the light of those before it."""
        context = dataclasses.replace(
            self._context, timeouts=self._context.timeouts._replace(deadline=deadline)
        )
        futures: dict[Future[list[TrialResult]], Sequence[Candidate]] = {}
        results: list[TrialResult] = []
        try:
            for candidates in fields:
                if time.time() >= deadline:
                    raise TimeoutError
                names = "; ".join(each.name for each in candidates)
                log.info("%s %s", "Tuning" if trial is SearchContext.tune else "Timing", names)
                if self._executor is None:
                    results += self._note(trial(context, candidates, rounds))
                else:
                    futures[self._executor.submit(trial, context, candidates, rounds)] = candidates
            for future in as_completed(futures, max(deadline - time.time(), 0)):
                if (fault := future.exception()) is None:
                    results += self._note(future.result())
                else:
                    why = f"its worker failed: {reason(fault)}"
                    self._note([TrialResult.failed(each, why) for each in futures[future]])
        except (TimeoutError, BrokenExecutor):
            self._is_complete = False
        finally:
            for future in futures:
                future.cancel()
        self._is_complete &= time.time() < deadline
        return results

    def _note(self, results: list[TrialResult]) -> list[TrialResult]:
        """A later trial that fails, as the final may for lack of time, does not undo an earlier one."""
        for each in results:
            if not each.measurement.failure or each.candidate.name not in self._results:
                self._results[each.candidate.name] = each
        return results


def _order_of_the_rest(candidate: Candidate) -> tuple[bool, bool, bool]:
    """The cheapest to try first."""
    spec = candidate.spec
    return spec.backend == "inductor", spec.backend not in THREAD_OPTIONS, spec.precision.compute != "float32"


def _reasons(
    given: CompileSpec, spec: CompileSpec, winner: TrialResult, tuned: Mapping[KeyPath, Sequence[str]]
) -> dict[KeyPath, list[str]]:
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
