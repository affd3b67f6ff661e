"""Checks each job against the reference: on samples when it is compiled, and then on calls."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from compilespec.accuracy.arrays import dtype_name, is_array
from compilespec.accuracy.batches import naming
from compilespec.accuracy.evaluation import Evaluation, joined
from compilespec.accuracy.evaluator import Evaluator
from compilespec.accuracy.samples import CALL, NoSamplesError, Results
from compilespec.core.diagnostics import Diagnostic, SpecError, has_errors, raise_or_warn
from compilespec.core.keypath import format_path
from compilespec.core.report import Outcome, Report
from compilespec.model.wording import count_of, list_some
from compilespec.runtime import forks
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.conclusions import conclude, far_outside, fault_of
from compilespec.runtime.dispatcher import Build, Dispatcher, Review
from compilespec.runtime.jobs import Job
from compilespec.runtime.libraries import tracing_lock
from compilespec.runtime.reference import Reference, evaluator_of
from compilespec.runtime.tensors import as_type, copied

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


@dataclass(frozen=True)
class Stats:
    """What a runner has served so far."""

    calls: int = 0
    verified: int = 0  # those that were compared with the reference
    exceeded: int = 0  # those that were beyond the tolerance
    worst: float = 0.0  # the largest error of any that was compared
    out_of_range: int = 0  # those with an input far outside what static int8 was calibrated on


class Verifier:
    def __init__(
        self,
        spec: CompileSpec,
        build: Build[Any],
        strict: bool,
        *,
        checks_samples: bool = True,
        has_batches: bool = False,
    ) -> None:
        """`has_batches` says that its calls are a user's test, and so are compared even with no tolerance."""
        self.dispatcher = Dispatcher(spec, build, strict)
        self._spec, self._build, self._strict, self._checks_samples = spec, build, strict, checks_samples
        self._every, self._has_batches = spec.tolerance and spec.verify.every, has_batches
        self._on_samples: dict[Job, list[Evaluation]] = {}
        self._on_calls: dict[str, Evaluation] = {}  # by origin
        self._judges: dict[Job, tuple[Reference, Evaluator]] = {}  # of those whose calls can be compared
        self._ready: set[Job] = set()  # compiled, and with nothing in the report that `strict` refuses
        self._verified: set[Job] = set()  # a call has met the tolerance
        # By device too, or an even `every` would only ever check the first of two.
        self._calls: Counter[tuple[Job, str]] = Counter()
        self._stats, self._out_of_range = Stats(), 0
        self._told: list[Diagnostic] = []
        self._counting, self._verifying = threading.Lock(), threading.Lock()
        self.is_closed, self._process = False, os.getpid()
        self._last: tuple[Report, Stats] | None = None
        self._announce()
        self.prepare(() if self.dispatcher.is_lazy else build.jobs)

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Compiles and checks those that are new, and gives any warnings."""
        with forks.compiling(), self.dispatcher.compiling:
            for job in (each for each in jobs if each not in self._on_samples):
                copies = self.dispatcher.copies(job)
                found = self._build.check(job, copies) if self._checks_samples else []
                if has_errors(faults := conclude(self._spec, found)[1]):
                    raise SpecError(faults)
                if reference := self._reference_for_calls(job):
                    self._judges[job] = reference, evaluator_of(job, copies[0])
                self._on_samples[job] = found
            if jobs:
                self._announce()
            self._ready.update(jobs)

    def _reference_for_calls(self, job: Job) -> Reference | None:
        """Gives the job's reference, if its calls are to be compared and can be."""
        if not (self._spec.tolerance or self._has_batches):
            return None
        reference = self._build.reference(job)
        if not self._spec.tolerance:
            try:
                reference.require_comparable()
            except NoSamplesError:  # The report's `tolerance` row says why.
                return None
        return reference if reference.has_model else None

    def call(self, job: Job, values: Sequence[Any], name: str = CALL, origin: str = CALL) -> list[Any]:
        """Gives a value for each output. Any batch but a plain call is always checked, if it can be."""
        if job not in self._ready:
            self.prepare([job])
        return self.dispatcher.call(job, values, functools.partial(self._review_for, values, name, origin))

    def _review_for(self, values: Sequence[Any], name: str, origin: str, copy: CompiledJob) -> Review | None:
        """Counts a call, and gives the comparison that is due for it, if any."""
        job = copy.job
        with self._counting:
            earlier = self._calls[key := (job, copy.device)]
            self._calls[key] = earlier + 1
        judge = self._judges.get(job)
        is_due = job not in self._verified or origin != CALL or (self._every and earlier % self._every == 0)
        if is_clamped := bool(copy.manifest.input_ranges) and self._is_out_of_range(copy, values):
            judge = judge or (self._build.reference(job), evaluator_of(job, copy))
        if not (judge and judge[0].has_model and (is_due or is_clamped)):
            return None
        is_mended = bool(self._every or is_clamped)
        return functools.partial(self._verify, copy, judge, is_mended, values, name, origin)

    def close(self) -> tuple[Report, Stats]:
        """Waits for the calls in progress, and frees all. Gives the last report and figures."""
        # A fork frees nothing that it inherited, which others may still use.
        if self._process != os.getpid():
            return self.report(), self.stats()
        self.is_closed = True
        forks.wait_for(self)
        if self._last is None:
            self._last = self.report(), self.stats()
            self._judges = {}
            self.dispatcher.close()
        return self._last

    def _is_out_of_range(self, copy: CompiledJob, values: Sequence[Any]) -> bool:
        """Counts such a call, and warns of the first."""
        if (fault := far_outside(copy.manifest.input_ranges, copy.job.input_set.model, values)) is None:
            return False
        with self._counting:
            self._out_of_range += 1
            is_first = self._out_of_range == 1
        if self._strict or is_first:
            with tracing_lock:
                raise_or_warn(self._spec._source.locate([fault]), self._strict)
        return True

    def _verify(
        self,
        copy: CompiledJob,
        judge: tuple[Reference, Evaluator],
        is_mended: bool,
        values: Sequence[Any],
        name: str,
        origin: str,
        found: Results,
        state: Mapping[str, Any],
    ) -> Results:
        """Compares a call with the reference. If `is_mended`, a bad result is replaced by the reference's."""
        job, (reference, evaluator) = copy.job, judge
        is_routine = job in self._verified and origin == CALL  # Each device has its own turn at those.
        copies = () if is_routine else self.dispatcher.copies(job)
        others = on_each([each for each in copies if each.device != copy.device])
        diagnose = None if is_mended else reference.diagnose  # It compiles, and a caller is waiting.
        with self._verifying:  # The reference runs one call at a time.
            try:
                with naming(name):
                    sample = reference.sample(name, origin, values, state)
            except SpecError:  # The backend has answered a call that the model refuses.
                self._count(math.inf, met=False)
                raise
            evaluation = evaluator.evaluate([sample], lambda _: [found, *others(sample)], diagnose)
            if evaluation.met and (not evaluation.outputs or evaluator.shows_nothing(sample)):
                return found
            self._count(evaluation.worst, evaluation.met)
            if not evaluation.met and not is_mended and fault_of(evaluation).severity == "error":
                raise SpecError(fault_of(evaluation))
            is_first_fault = all(each.met for each in self._on_calls.values())
            self._keep(evaluation)
        if evaluation.met:
            self._verified.add(job)
            return found
        if self._strict or is_first_fault:
            self._warn_of(evaluation, is_mended)
        return _in_types_of(found, sample.expected) if is_mended else found

    def _count(self, error: float, met: bool) -> None:
        before = self._stats
        self._stats = Stats(0, before.verified + 1, before.exceeded + (not met), max(before.worst, error))

    def _keep(self, evaluation: Evaluation) -> None:
        """Keeps an evaluation for the report. Of a server's endless calls, only the worst is kept."""
        earlier = self._on_calls.get(evaluation.origin)
        kept = joined(earlier, [evaluation]) if earlier else evaluation
        if evaluation.origin == CALL:
            kept = replace(kept, batches=(max(kept.batches, key=lambda each: each.error),))
        self._on_calls[evaluation.origin] = kept

    def _warn_of(self, evaluation: Evaluation, is_mended: bool) -> None:
        fault = replace(fault_of(evaluation), severity="warning")
        if is_mended and not self._strict:
            more = ", so the call returned the reference's result; Runner.stats counts further such calls"
            fault = replace(fault, message=fault.message + more)
        with tracing_lock:
            raise_or_warn(self._spec._source.locate([fault]), self._strict)

    def stats(self) -> Stats:
        with self._counting:
            return replace(self._stats, calls=self._calls.total(), out_of_range=self._out_of_range)

    def report(self) -> Report:
        return self._report(list(self._on_calls.copy().values()))[0]

    def _report(self, on_calls: Sequence[Evaluation]) -> tuple[Report, list[Diagnostic]]:
        """Gives each setting's row, and all that is to be said of the launch."""
        on_samples = [each for found in self._on_samples.copy().values() for each in found]
        stats = self.stats()
        kept = stats.verified if self._every else stats.verified - stats.exceeded
        (tolerance, *outcomes), faults = conclude(self._spec, [*on_calls, *on_samples], kept)
        if tolerance.evidence == "measured" and (waiting := list_some(self._unchecked())):
            tolerance = replace(tolerance, note=f"{tolerance.note}; not yet checked for {waiting}")
        report, warnings = self.dispatcher.report([tolerance, *outcomes, self._of_every(stats)])
        return report, [*faults, *warnings]

    def _unchecked(self) -> Iterator[str]:
        """Names the input sets that have yet to meet the tolerance."""
        for job in self.dispatcher.jobs if self._spec.tolerance else ():
            if job not in self._verified and not any(
                each.is_binding for each in self._on_samples.get(job, ())
            ):
                yield format_path(job.input_set.path)

    def _of_every(self, stats: Stats) -> Outcome:
        path = ("verify", "every")
        if not stats.verified or not self._every:
            return Outcome(path, None, "unfinished" if self._every else None)
        note = f"compared {stats.verified:,} of {count_of(stats.calls, 'call')}"
        return Outcome(
            path, self._spec.verify.every, "measured", f"{note}, with {stats.exceeded:,} beyond the tolerance"
        )

    def _announce(self) -> None:
        """Gives each warning once. Under `strict`, it raises for as long as there is one."""
        told = [(each.code, each.path) for each in self._told if each.code in ("no-effect", "substituted")]
        if found := [
            each
            for each in self._report(())[1]
            if each not in self._told and (each.code, each.path) not in told
        ]:
            with tracing_lock:  # a thread that is tracing has warnings switched off
                raise_or_warn(self._spec._source.locate(found), self._strict)
            self._told += found


def _in_types_of(found: Results, expected: Results) -> Results:
    """Gives the reference's results as the caller gets any other's. They may be views of its weights."""

    def like(got: Any, wanted: Any) -> Any:
        return copied(as_type(wanted, dtype_name(got))) if is_array(got) and is_array(wanted) else wanted

    written = {name: like(found.written.get(name), each) for name, each in expected.written.items()}
    return Results(list(map(like, found.outputs, expected.outputs)), written, found.device)
