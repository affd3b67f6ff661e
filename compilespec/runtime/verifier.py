"""Checks each job against the reference: on samples when it is compiled, and on its first call."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from compilespec.accuracy.batches import naming
from compilespec.accuracy.evaluator import Evaluation
from compilespec.accuracy.samples import CALL, Results
from compilespec.core.diagnostics import Diagnostic, SpecError, has_errors, raise_or_warn
from compilespec.core.settings import locate
from compilespec.runtime.backends.compiling import CompiledJob, on_each
from compilespec.runtime.conclusions import conclude
from compilespec.runtime.dispatcher import Build, Dispatcher
from compilespec.runtime.jobs import Job
from compilespec.runtime.libraries import tracing_lock
from compilespec.runtime.reference import evaluator_of
from compilespec.runtime.report import Report
from compilespec.spec.compile_spec import CompileSpec


class Verifier:
    def __init__(
        self, spec: CompileSpec, build: Build[Any], strict: bool, *, checks_samples: bool = True
    ) -> None:
        self.dispatcher = Dispatcher(spec, build, strict)
        self._spec, self._build, self._strict, self._checks_samples = spec, build, strict, checks_samples
        self._on_samples: dict[Job, list[Evaluation]] = {}
        self._on_calls: list[Evaluation] = []
        self._ready: set[Job] = set()  # compiled, and with nothing in the report that `strict` refuses
        self._unverified: set[Job] = set()  # no call has met the tolerance yet
        self._told: list[Diagnostic] = []
        self._verifying = threading.Lock()  # The reference runs one call at a time.
        self._announce()
        self.prepare(() if self.dispatcher.is_lazy else build.jobs)

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Compiles and checks those that are new, and gives any warnings."""
        with self.dispatcher.compiling:
            for job in (each for each in jobs if each not in self._on_samples):
                copies = self.dispatcher.copies(job)
                found = self._build.check(job, copies) if self._checks_samples else []
                if has_errors(faults := conclude(self._spec, found)[1]):
                    raise SpecError(faults)
                self._on_samples[job] = found
                if self._spec.tolerance and self._build.reference(job).has_model:
                    self._unverified.add(job)
            if jobs:
                self._announce()
            self._ready.update(jobs)

    def call(self, job: Job, values: Sequence[Any], name: str = CALL, origin: str = CALL) -> list[Any]:
        """Gives a value for each output. Any batch but a plain call is always checked, if it can be."""
        if job not in self._ready:
            self.prepare([job])
        copy = self.dispatcher.next_copy(job)
        is_due = job in self._unverified or (
            origin != CALL and self._spec.tolerance and self._build.reference(job).has_model
        )
        review = functools.partial(self._verify, job, copy, values, name, origin) if is_due else None
        return self.dispatcher.call(copy, values, review)

    def _verify(
        self,
        job: Job,
        copy: CompiledJob,
        values: Sequence[Any],
        name: str,
        origin: str,
        found: Results,
        state: Mapping[str, Any],
    ) -> Results:
        others = on_each([each for each in self.dispatcher.copies(job) if each.device != copy.device])
        with self._verifying:
            reference = self._build.reference(job)
            with naming(name):
                sample = reference.sample(name, origin, values, state)
            evaluation = evaluator_of(job, copy).evaluate(
                [sample], lambda _: [found, *others(sample)], reference.diagnose
            )
        raise_or_warn(conclude(self._spec, [evaluation])[1])
        self._on_calls.append(evaluation)
        self._unverified.discard(job)
        return found

    def report(self) -> tuple[Report, list[Diagnostic]]:
        """Gives each setting's row, and all that is to be said of the launch."""
        on_samples = [each for found in self._on_samples.copy().values() for each in found]
        outcomes, faults = conclude(self._spec, [*self._on_calls, *on_samples])
        report, warnings = self.dispatcher.report(outcomes)
        return report, [*faults, *warnings]

    def _announce(self) -> None:
        """Gives each warning once. Under `strict`, it raises for as long as there is one."""
        told = [(each.code, each.path) for each in self._told if each.code in ("no-effect", "substituted")]
        if found := [
            each for each in self.report()[1] if each not in self._told and (each.code, each.path) not in told
        ]:
            with tracing_lock:  # a thread that is tracing has warnings switched off
                raise_or_warn(locate(self._spec, found), self._strict)
            self._told += found
