"""Times candidates in interleaved rounds on one host, and says when two are tied."""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compilespec.accuracy.evaluation import Comparison
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import Sample
from compilespec.spec.compile_spec import CompileSpec
from compilespec.tuning.candidates.process import FailedError, Limits, Process

log = logging.getLogger(__name__)

_LUCK = 1.03  # Two processes of one spec differ by this much, however long they are timed.
_RISK = 0.07  # that an interval misses the true median; five rounds can just meet it
_PAUSE = 0.01  # seconds, in which the threads of the last turn stop spinning


class Speed(NamedTuple):
    """How many times as fast as another, with the interval that the rounds leave open."""

    median: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        return self.low <= 1 <= self.high or 1 / _LUCK < self.median < _LUCK

    def over(self, other: "Speed") -> "Speed":
        """Gives the ratio of two speeds that were each timed beside the same baseline."""
        return Speed(self.median / other.median, self.low / other.high, self.high / other.low)


@dataclass
class Timing:
    name: str
    spec: CompileSpec
    path: str  # of its model or its build
    samples: Sequence[Sample]
    evaluator: Evaluator | None = None  # where its error is to be measured
    failure: str | None = None
    failed_setting: str = ""  # its path, if one is to blame
    substitutions: dict[str, str] = field(default_factory=dict)  # by path
    compared: dict[str, Comparison] = field(default_factory=dict)  # by the digest of each sample
    rounds: list[float] = field(default_factory=list)  # the seconds of a call, in each
    calls: list[float] = field(default_factory=list)
    first_result: float | None = None
    throughput: float | None = None
    peak_memory: int | None = None

    def speed_over(self, other: "Timing") -> Speed:
        ratios = sorted(theirs / ours for ours, theirs in zip(self.rounds, other.rounds, strict=True))
        count, skipped = len(ratios), 0
        while 2 * sum(math.comb(count, n) for n in range(skipped + 2)) <= _RISK * 2**count:
            skipped += 1
        return Speed(statistics.median(ratios), ratios[skipped], ratios[-1 - skipped])

    @contextlib.contextmanager
    def may_fail(self) -> Iterator[None]:
        try:
            yield
        except FailedError as failure:
            self.failure, self.failed_setting = str(failure), failure.path


def unchecked(spec: CompileSpec) -> CompileSpec:
    """Drops the spec's tolerance. The error is measured apart, so an inaccurate candidate is still timed."""
    verify = dataclasses.replace(spec.verify, every=None)
    return dataclasses.replace(spec, tolerance=None, metric="relative_l2", verify=verify, model=None)


def time_interleaved(
    timings: Sequence[Timing], rounds: int, limits: Limits, *, timed: int | None = None
) -> None:
    """Fills in the timings. With `timed`, it times only so many batches, and measures no throughput."""
    with contextlib.ExitStack() as stack:
        running: list[tuple[Timing, Process]] = []
        for timing in (each for each in timings if not each.failure):
            log.info("Starting %s", timing.name)
            start = time.perf_counter()
            running.append((timing, process := stack.enter_context(Process(limits))))
            with timing.may_fail():
                _start(timing, process, start, timed)
        for number in range(rounds):
            log.info("Round %d of %d", number + 1, rounds)
            first = number % max(len(running), 1)  # Each takes each place in turn.
            for timing, process in (
                each for each in (*running[first:], *running[:first]) if not each[0].failure
            ):
                time.sleep(_PAUSE)
                with timing.may_fail():
                    _record(timing, process.ask("turn"), len(timing.samples[:timed]))
        for timing, process in (each for each in running if timed is None and not each[0].failure):
            log.info("Measuring the throughput of %s", timing.name)
            with timing.may_fail():
                timing.throughput = process.ask("throughput")
                timing.peak_memory = process.ask("peak_memory")


def _start(timing: Timing, process: Process, start: float, timed: int | None) -> None:
    process.ask("launch", unchecked(timing.spec), timing.path, timing.samples[0].inputs)
    timing.first_result = time.perf_counter() - start
    if timing.evaluator:
        timing.compared = compare_in(process, timing.samples, timing.evaluator)
    process.ask("set_batches", [each.inputs for each in timing.samples[:timed]])
    timing.substitutions = process.ask("substitutions")


def compare_in(process: Process, samples: Sequence[Sample], evaluator: Evaluator) -> dict[str, Comparison]:
    return {each.digest: evaluator.compare(each, process.ask("results", each.inputs)) for each in samples}


def _record(timing: Timing, calls: list[float], batches: int) -> None:
    timing.calls += calls
    timing.rounds.append(statistics.mean(statistics.median(calls[each::batches]) for each in range(batches)))
