"""Decides which trials of a search run and in what order, here or on an executor."""

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, as_completed

from compilespec.accuracy.evaluation import Comparison
from compilespec.runtime.backends import find_backend
from compilespec.runtime.backends.devices import check_devices, resolve_devices
from compilespec.runtime.backends.protocol import optional
from compilespec.runtime.libraries import reason
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.devices import split_device
from compilespec.tuning.bench import FEWEST_ROUNDS
from compilespec.tuning.candidates.process import FailedError
from compilespec.tuning.candidates.standings import Standings
from compilespec.tuning.candidates.trial import Candidate, SearchContext, TrialResult
from compilespec.tuning.candidates.variants import THREAD_OPTIONS, describe, with_fewer_threads

log = logging.getLogger(__name__)

_FINAL_ROUNDS = 11
_OUT_OF_REACH = 1.5  # times the fastest in float32: no other backend or float type then catches up

_Trial = Callable[[SearchContext, Sequence[Candidate], int], list[TrialResult]]


class Scheduler:
    def __init__(
        self, context: SearchContext, standings: Standings, executor: Executor | None, tries_all: bool
    ) -> None:
        """With `tries_all`, as for `--vary`, no candidate is left out for what others have shown."""
        self._context, self._standings = context, standings
        self._executor, self._tries_all = executor, tries_all
        self._tuned: set[str] = set()
        self.is_complete = True

    def run(self, space: Sequence[Candidate], final_starts: float, deadline: float) -> None:
        """Times the likely winners, tunes them, times the rest if they may matter, and races the best."""
        likely, rest = in_order_of_promise(space)
        standings = self._standings
        try:
            self._run(SearchContext.time, [[self._context.baseline]], deadline)
            if any(each.measurement.failure for each in standings.results):
                return
            self._run(SearchContext.time, self._worth_timing(likely), final_starts)
            self._tune(final_starts)
            self._run(SearchContext.time, self._best_with_other_threads(), final_starts)
            self._run(
                SearchContext.time, self._worth_timing(() if self._is_decided() else rest), final_starts
            )
            self._tune(final_starts)
            if (finalists := standings.finalists())[1:]:
                standings.final = self._run(SearchContext.time, [finalists], deadline, _FINAL_ROUNDS)
        except KeyboardInterrupt:
            if not standings.results:
                raise
            self.is_complete = False

    def test(self, spec: CompileSpec) -> dict[str, Comparison]:
        """Runs a spec on the test samples. This process does it if the executor may be gone, or fails."""
        if self._executor and self.is_complete:
            try:
                return self._executor.submit(self._context.test, spec).result()
            except FailedError:
                raise
            except Exception as fault:
                log.info("Checking here, as the executor failed: %s", reason(fault))
        return self._context.test(spec)

    def _worth_timing(self, candidates: Iterable[Candidate]) -> Iterator[list[Candidate]]:
        """Skipping padding is all gain where it is possible, so one trial answers for others."""
        for candidate in candidates:
            skipping = [each for each in self._standings.results if each.candidate.spec.padding.skip]
            if candidate.spec.padding.skip:
                is_answered = any("padding.skip" in each.unmet_settings for each in skipping)
            else:
                twins = (
                    each for each in skipping if _without_skipping(each.candidate.spec) == candidate.spec
                )
                is_answered = any(map(self._standings.is_eligible, twins))
            if self._tries_all or not is_answered:
                yield [candidate]

    def _best_with_other_threads(self) -> Iterator[list[Candidate]]:
        for best in (each.candidate for each in self._standings.accurate()[:1]):
            for spec in with_fewer_threads(best.spec):
                yield [dataclasses.replace(best, name=describe(spec) + ", tuned" * best.is_tuned, spec=spec)]

    def _is_decided(self) -> bool:
        ran = (each for each in self._standings.results if not each.measurement.failure)
        in_float = [each.speed.median for each in ran if not each.candidate.spec.quantization.weights]
        needed = _OUT_OF_REACH * max(in_float, default=math.inf)
        return not self._tries_all and self._standings.best_speed() >= needed

    def _tune(self, deadline: float) -> None:
        """If the best then fails its validation, what was tuned is tuned again, on more samples."""
        self._validate_best()
        self._run(SearchContext.tune, self._worth_tuning(), deadline)
        if not self._validate_best():
            self._tuned.clear()
            self._run(SearchContext.tune, self._worth_tuning(), deadline)

    def _validate_best(self) -> bool:
        return all(map(self._standings.validate, self._standings.accurate()[:1]))

    def _worth_tuning(self) -> Iterator[list[Candidate]]:
        """Tuning only makes a candidate slower, so one that is no faster than the best has lost."""
        for result in self._standings.eligible():
            candidate, spec = result.candidate, result.candidate.spec
            is_reduced = spec.quantization.weights or spec.precision.compute != "float32"
            is_new = not candidate.is_tuned and candidate.name not in self._tuned
            if is_reduced and is_new and result.speed.median > self._standings.best_speed():
                self._tuned.add(candidate.name)
                yield [candidate]

    def _run(
        self,
        trial: _Trial,
        groups: Iterable[Sequence[Candidate]],
        deadline: float,
        rounds: int = FEWEST_ROUNDS,
    ) -> list[TrialResult]:
        """Runs a trial of each group. With no executor, each is chosen once those before it have run."""
        limits = self._context.limits._replace(deadline=deadline)
        context = dataclasses.replace(self._context, limits=limits)
        futures: dict[Future[list[TrialResult]], Sequence[Candidate]] = {}
        results: list[TrialResult] = []
        try:
            for candidates in itertools.takewhile(lambda _: time.time() < deadline, groups):
                names = "; ".join(each.name for each in candidates)
                log.info("%s %s", "Tuning" if trial is SearchContext.tune else "Timing", names)
                if self._executor is None:
                    results += trial(context, candidates, rounds)
                    self._standings.add(results)
                    continue
                try:
                    futures[self._executor.submit(trial, context, candidates, rounds)] = candidates
                except Exception as fault:  # Each executor has its own for having been shut down.
                    self._lose(candidates, f"the executor refused it: {reason(fault)}")
            with contextlib.suppress(TimeoutError):
                for future in as_completed(futures, max(deadline - time.time(), 0)):
                    results += self._results_of(future, futures[future])
                    self._standings.add(results)
        finally:
            self.is_complete &= time.time() < deadline and all(each.done() for each in futures)
            for future in futures:
                future.cancel()
        return results

    def _results_of(
        self, future: Future[list[TrialResult]], candidates: Sequence[Candidate]
    ) -> list[TrialResult]:
        if future.cancelled():  # as Dask does when its scheduler goes
            self._lose(candidates, "the executor cancelled it")
            return []
        if (fault := future.exception()) is None:
            return future.result()
        return [TrialResult.failed(each, f"its worker failed: {reason(fault)}") for each in candidates]

    def _lose(self, candidates: Sequence[Candidate], why: str) -> None:
        self._standings.add([TrialResult.failed(each, why) for each in candidates])
        self.is_complete = False


def in_order_of_promise(space: Sequence[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
    """Gives the likely winners, the likeliest first, and the rest, the cheapest to try first."""

    def cost(candidate: Candidate) -> tuple[bool, ...]:
        backend, compute = candidate.spec.backend, candidate.spec.precision.compute
        return backend == "inductor", backend not in THREAD_OPTIONS, compute != "float32"

    likely = [each for each in space if _is_promising(each.spec)]
    likely.sort(key=lambda each: (not each.spec.padding.skip, not each.spec.quantization.weights))
    return likely, sorted((each for each in space if each not in likely), key=cost)


def _is_promising(spec: CompileSpec) -> bool:
    """Integers are the likeliest to win on a CPU, and 16 bits on any other device. These share one export."""
    if spec.backend not in THREAD_OPTIONS:
        return False
    backend = find_backend(spec.backend)
    devices = resolve_devices(spec.devices, check_devices(spec, backend)[0], backend.devices)
    if any(split_device(each)[0] != "cpu" for each in devices):
        return not spec.quantization.weights
    is_integer = spec.quantization.activations != "float" or not spec.quantization.weights
    return "onnx" in optional(backend, "formats") and spec.precision.compute == "float32" and is_integer


def _without_skipping(spec: CompileSpec) -> CompileSpec:
    return dataclasses.replace(spec, padding=dataclasses.replace(spec.padding, skip=False))
