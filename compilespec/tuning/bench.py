"""`bench`: measures the speed, error, size and memory of specs side by side."""

import dataclasses
import itertools
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from compilespec.accuracy.batches import Batch, read_batches
from compilespec.accuracy.evaluation import spelt
from compilespec.accuracy.evaluator import Evaluator
from compilespec.core.diagnostics import SpecError, error
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build
from compilespec.tuning.candidates.process import Limits, Process, thread_settings
from compilespec.tuning.candidates.timing import Timing, time_interleaved, unchecked
from compilespec.tuning.candidates.variants import Vary, combinations, label, varied
from compilespec.tuning.candidates.workload import Workload, workload_of

log = logging.getLogger(__name__)

MOST_CANDIDATES = 32  # They are all in memory at once.
FEWEST_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One candidate. Times are seconds, and sizes bytes. One that failed has `failure`, and no figures."""

    name: str
    spec: CompileSpec = field(repr=False)
    failure: str | None = None
    substitutions: tuple[str, ...] = ()
    error: float | None = None  # of the worst batch, by the spec's metric
    median: float | None = None  # of a call
    spread: float | None = None  # half the distance between the quartiles of the rounds, over `median`
    p95: float | None = None
    speedup: float | None = None  # over the first candidate that ran
    ties: tuple[str, ...] = ()  # the candidates whose speed cannot be told from this one's
    throughput: float | None = None  # calls in a second, with every replica busy
    size: int | None = None  # of its build
    peak_memory: int | None = None
    first_result: float | None = None  # from the start of a process that serves its build

    def to_dynamic(self) -> dict[str, Any]:
        data = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.repr}
        return data | {"error": self.error and spelt(self.error)}


def bench(
    named: Sequence[tuple[str, CompileSpec, Any]], batches: Any, vary: Vary, rounds: int, timeout: float
) -> list[Measurement]:
    """Measures every variant of each spec. `named` has each spec with its name and its model."""
    variants = combinations(vary)
    if not 0 < len(named) * len(variants) <= MOST_CANDIDATES or rounds < FEWEST_ROUNDS or not timeout > 0:
        message = f"it takes 1 to {MOST_CANDIDATES} candidates, {FEWEST_ROUNDS} rounds or more, "
        message += "and a timeout above 0"
        raise SpecError(error("bad-value", message, file="bench"))
    candidates = []
    for (name, spec, model), changes in itertools.product(named, variants):
        changed = varied(spec, changes)
        parts = name if named[1:] or not changes else "", label(changes, changed, vary)
        candidates.append((" ".join(filter(None, parts)), changed, model))
    given = [] if batches is None else list(read_batches(batches))
    limits = Limits(timeout, thread_settings())
    with scratch_folder() as scratch:
        timings: list[Timing] = []
        workloads: dict[Any, Workload] = {}
        for number, (name, spec, model) in enumerate(candidates):
            (folder := scratch / str(number)).mkdir()
            if (key := (str(model) if isinstance(model, str | Path) else id(model))) not in workloads:
                log.info("Running the reference")
                workloads[key] = workload_of(spec, model, given, folder)
                given = given or [Batch(each.name, (), each.inputs) for each in workloads[key].samples]
            path, described, samples, has_reference = workloads[key]
            name += f" ({number + 1})" if any(each.name == name for each in timings) else ""
            timings.append(
                Timing(name, spec, path, samples, Evaluator(spec, described) if has_reference else None)
            )
            _build(timings[-1], folder / "build", limits)
        time_interleaved(timings, rounds, limits)
        return [measurement_of(each, [other for other in timings if not other.failure]) for each in timings]


def _build(timing: Timing, folder: Path, limits: Limits) -> None:
    if not is_build(timing.path):
        log.info("Building %s", timing.name)
        with timing.may_fail(), Process(limits) as process:
            process.ask("build", unchecked(timing.spec), timing.path, str(folder))
            timing.path = str(folder)


def measurement_of(timing: Timing, rivals: Sequence[Timing]) -> Measurement:
    """Sums a timing up. `rivals` ran in the same rounds, and the speedup is over the first."""
    if timing.failure:
        return Measurement(name=timing.name, spec=timing.spec, failure=timing.failure)
    low, median, high = statistics.quantiles(timing.rounds, method="inclusive")
    files = Path(timing.path).rglob("*")
    return Measurement(
        name=timing.name,
        spec=timing.spec,
        substitutions=tuple(timing.substitutions.values()),
        error=max((each.error for each in timing.compared.values()), default=None),
        median=median,
        spread=(high - low) / 2 / median,
        p95=float(np.percentile(timing.calls, 95)),
        speedup=timing.speed_over(rivals[0]).median,
        ties=tuple(each.name for each in rivals if each is not timing and timing.speed_over(each).is_tie),
        throughput=timing.throughput,
        size=sum(each.stat().st_size for each in files if each.is_file()) or None,
        peak_memory=timing.peak_memory,
        first_result=timing.first_result if timing.throughput else None,
    )
