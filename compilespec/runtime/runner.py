"""The `serve` stage: takes each call to its job, and holds the first to the tolerance."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn, warning
from compilespec.core.settings import locate, located
from compilespec.model.wording import RUNS_THE_REST, count_of
from compilespec.runtime import calls
from compilespec.runtime.arrays import Results, copied
from compilespec.runtime.backends.compiling import COMPILE, CompiledJob
from compilespec.runtime.jobs import Job, Reads, as_written
from compilespec.runtime.manifest import Share
from compilespec.runtime.noise import tracing_lock
from compilespec.runtime.report import Outcome, Report, untold
from compilespec.spec.compile_spec import CompileSpec

if TYPE_CHECKING:  # Checking a spec has no need of these.
    from compilespec.runtime.cache import Cache

SERVE = Reads("replicas", "lazy", "tolerance", "metric")
_MOST_SIGNATURES = 4096  # remembered; a server with dynamic shapes may see many more


class SampleCheck(NamedTuple):
    """A job's comparison with the reference, on sample inputs."""

    error: float | None
    note: str
    warning: str | None = None
    hint: str | None = None


# The error of a call, from its values, the state before it and its results. Raises beyond the tolerance.
Hold = Callable[[Job, Sequence[Any], Mapping[str, Any], Results], float]


class Build(Protocol):
    """What a Runner serves. Each part is made, or read, when it is first asked for."""

    cache: Cache
    jobs: Sequence[Job]  # none for a module that is yet to be traced

    @property
    def interface(self) -> calls.Interface: ...

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Make the jobs of such a module, for this call."""

    def compile(self, job: Job, device: str) -> CompiledJob:
        """One copy."""

    def finish(self) -> None:
        """Let go of what a job's copies shared while they were compiled."""

    def state(self) -> dict[str, Any]:
        """A copy of the weights that calls change."""

    def interface_of(self, job: Job) -> calls.Interface: ...

    @property
    def state_names(self) -> list[str]: ...

    @property
    def later_faults(self) -> list[Diagnostic]:
        """What the checks could not know, and compiling has shown."""

    def notes(self, job: Job) -> list[str]: ...

    def share(self) -> Share: ...

    def check_on_samples(self, job: Job, copies: Sequence[CompiledJob]) -> SampleCheck:
        """It is given one copy for each device."""

    @property
    def hold(self) -> Hold | None:
        """None where there is no model to ask: `check_on_samples` then holds the tolerance."""

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """With the outcomes of the checks, and without the warnings that they gave."""


class Runner:
    """What `launch` returns. Call it as you would the model, from any thread."""

    def __init__(self, spec: CompileSpec, build: Build, strict: bool) -> None:
        self._spec, self._settings, self._build, self._strict = spec, SERVE.of(spec), build, strict
        self._is_lazy = self._settings.lazy or not build.jobs
        self._outcomes: dict[Job, list[Outcome]] = {}
        self._turns: dict[Job, Iterator[CompiledJob]] = {}
        self._ready: set[Job] = set()  # compiled, and with nothing in the report that `strict` refuses
        self._errors: dict[Job, float] = {}
        self._sample_checks: dict[Job, SampleCheck] = {}
        self._notes: dict[str, None] = {}
        self._said: set[Diagnostic] = set()  # of calls
        self._job_of: dict[tuple[Any, ...], Job] = {}
        self._told: list[Diagnostic] = []
        self._compiling, self._writing = threading.RLock(), threading.Lock()
        self._announce()
        if not self._is_lazy:
            self._compile(build.jobs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy arrays in, NumPy arrays out; torch tensors in, torch tensors out."""
        with located(self._spec):
            if not self._build.jobs:
                with self._compiling:
                    self._build.trace(args, kwargs)
            values = self._interface.flatten(self._build.jobs[0].input_set.model.inputs, args, kwargs)
            if len(args) > len(self._interface.positional):
                self._say_once(self._interface.guessed_order(len(args)), strict=False)
            job = self._choose(values)
            result = self._build.interface_of(job).result
            return result.build(map(calls.converter(values), self._serve(values, job)))

    @property
    def report(self) -> Report:
        """Each setting, with what is in force now."""
        return self._build.report(self._all_outcomes())[0]

    def _serve(self, values: Sequence[Any], job: Job) -> list[Any]:
        """From a value for each of the model's inputs to one for each output."""
        if job not in self._ready:
            self._compile([job])
        writes = self._build.state_names or self._build.interface_of(job).writes
        with self._writing if writes else contextlib.nullcontext():
            return self._run(job, values)

    @cached_property
    def _interface(self) -> calls.Interface:
        with self._compiling:
            return self._build.interface

    @cached_property
    def _state(self) -> dict[str, Any]:
        """Every job and every copy shares these, as one model's."""
        return self._build.state()

    def _choose(self, values: Sequence[Any]) -> Job:
        signature = calls.signature(values)
        if job := self._job_of.get(signature):
            return job
        jobs = {job.input_set: job for job in self._build.jobs}
        job = jobs[calls.choose(list(jobs), values)]
        if len(self._job_of) < _MOST_SIGNATURES:
            self._job_of[signature] = job
        return job

    def _run(self, job: Job, values: Sequence[Any]) -> list[Any]:
        interface = self._build.interface_of(job)
        given = dict(zip(interface.inputs, values, strict=True))
        if interface.writes or interface.merged:
            for name in interface.writes:
                calls.require_writable(name, given.get(name))
            self._say_once(interface.aliasing_faults(given), self._strict)
        state = self._state if self._build.state_names else {}
        found = call_job(job, interface, next(self._turns[job]), values, state)
        if self._settings.tolerance is not None and job not in self._errors and self._build.hold:
            self._errors[job] = self._build.hold(job, values, state, found)
        # Copied first, because one result may be a view of what another overwrites.
        for name, value in [(name, copied(value)) for name, value in found.written.items()]:
            if name in state:
                state[name] = value
            else:
                calls.write_into(given[name], value)
        return found.outputs

    def _say_once(self, diagnostics: Iterable[Diagnostic], strict: bool) -> None:
        found = [each for each in diagnostics if each not in self._said]
        raise_or_warn(found, strict)
        self._said.update(found)

    def _compile(self, jobs: Sequence[Job]) -> None:
        with self._compiling:
            for job in jobs:
                if job not in self._outcomes:
                    self._compile_job(job)
            self._announce()
            self._ready.update(jobs)

    def _compile_job(self, job: Job) -> None:
        build, settings, profile = self._build, COMPILE.of(job.spec), job.input_set.profile
        copies = []
        # Devices alternate, so that consecutive calls go to different ones.
        for index, device in [*enumerate(job.devices)] * SERVE.of(job.spec).replicas:
            copies.append(build.compile(job, device))
            if stray := copies[-1].stray_device:
                message = f"{settings.backend} put the model on {stray}, not {device}"
                hint = "its libraries for that device may have failed to load"
                path = (*self._spec.path_in_force(profile, "devices"), index)
                raise SpecError(error("device-absent", message, path, hint=hint))
        outcomes = [each for copy in copies for each in copy.outcomes(job.devices)]
        outcomes.append(Outcome(("replicas",), len(copies) // len(job.devices), "read-back"))
        found = self._sample_checks[job] = build.check_on_samples(job, copies[: len(job.devices)])
        if self._settings.tolerance and found.error is not None and not build.hold:
            self._errors[job] = found.error
        self._notes.update(dict.fromkeys(filter(None, [copies[0].placement, *build.notes(job)])))
        build.finish()
        self._turns[job] = itertools.cycle(copies)
        self._outcomes[job] = [*as_written(self._spec, profile, outcomes), job.outcome("measured")]

    def _all_outcomes(self) -> list[Outcome]:
        of_launch = {each.path: each for each in self._of_launch()} if self._build.jobs else {}
        of_jobs = (each for job in self._build.jobs for each in self._outcomes.get(job, job.expected))
        return [*of_launch.values(), *(each for each in of_jobs if each.path not in of_launch)]

    def _of_launch(self) -> Iterator[Outcome]:
        (total, compiled, groups), backend = self._build.share(), self._spec.backend
        share = f"{compiled:,} of {count_of(total, 'operator')} in {count_of(groups, 'group')}"
        note = ", ".join(filter(None, (share, self._build.cache.use)))
        if total and not groups and backend != "eager":
            model_format = self._build.jobs[0].input_set.model.format
            rest = "eager" if model_format == "torch" else RUNS_THE_REST[model_format]
            yield Outcome(("backend",), rest, "read-back", "the plan leaves every operator out")
        elif not self._outcomes:
            yield Outcome(("backend",), None, "unfinished", note)
        else:
            yield Outcome(("backend",), backend, "changed", "; ".join([note, *self._notes]))

        note = "with no input set, an nn.Module cannot be traced before its first call"
        yield Outcome(
            ("lazy",), self._is_lazy, "read-back", "" if self._is_lazy == self._settings.lazy else note
        )

        yield (tolerance := self._of_tolerance())
        metric = self._settings.metric
        is_used = self._settings.tolerance or metric == "relative_l2"  # A cold compile is compared by that.
        yield Outcome(("metric",), metric, tolerance.evidence if is_used else None)

    def _of_tolerance(self) -> Outcome:
        path, jobs, errors = ("tolerance",), self._build.jobs, list(self._errors.values())
        worst = max(
            self._sample_checks.values(),
            key=lambda each: math.inf if each.error is None else each.error,
            default=None,
        )
        if errors:
            note = worst.note if worst and not self._build.hold else "the error measured"
            note += f", on {len(errors)} of {len(jobs)} input sets" if jobs[1:] else ""
            return Outcome(path, float(f"{max(errors):.3g}"), "measured", note)
        if self._settings.tolerance:
            note = "; ".join(["checked on the first call", *([worst.note] if worst else [])])
            return Outcome(path, None, "unfinished", note)
        return Outcome(path, None, worst and "measured", worst.note if worst else "")

    def _announce(self) -> None:
        """Tell the user of each warning once. Under `strict`, raise for as long as there is one."""
        faults, warnings = self._build.later_faults, self._build.report(self._all_outcomes())[1]
        found = [each for each in faults if each not in self._told] + untold(warnings, self._told)
        wrong = (
            warning("wrong-result", each.warning, ("backend",), hint=each.hint)
            for each in self._sample_checks.values()
            if each.warning
        )
        # With a tolerance, its author has said what counts as wrong, and the first call is held to that.
        found += (
            each for each in dict.fromkeys(wrong) if each not in self._told and not self._settings.tolerance
        )
        faults, self._build.cache.warnings = self._build.cache.warnings, []
        if found or faults:
            with tracing_lock:  # a thread that is tracing has warnings switched off
                raise_or_warn(faults)  # no setting is at fault, so `strict` does not apply
                raise_or_warn(locate(self._spec, found), self._strict)
        self._told += found


def call_job(
    job: Job,
    interface: calls.Interface,
    compiled: CompiledJob,
    values: Sequence[Any],
    state: Mapping[str, Any],
) -> Results:
    """It changes nothing: the writes are for the caller to apply."""
    inputs = dict(zip(interface.inputs, calls.lowered(job.input_set, values), strict=True))
    results, count = compiled.run({**state, **inputs}), len(interface.writes)
    return Results(results[count:], dict(zip(interface.writes, results[:count], strict=True)))
