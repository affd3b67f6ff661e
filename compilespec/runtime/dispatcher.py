"""Binds each call to its job, and owns the compiled copies and the state."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from compilespec.accuracy.batches import Batch
from compilespec.accuracy.evaluation import Evaluation
from compilespec.accuracy.samples import Results
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn
from compilespec.core.report import Outcome, Report
from compilespec.model.wording import FALLBACK_NAMES, count_of
from compilespec.runtime import calls, forks
from compilespec.runtime.backends.compiling import CompiledJob
from compilespec.runtime.jobs import SERVE, Job, as_written, job_for
from compilespec.runtime.reference import Reference
from compilespec.runtime.tensors import copied

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec

_MOST_SIGNATURES = 4096  # remembered; a server with dynamic shapes may see many more
# Sees a call's results before they take effect, with the state before it. It may replace them, or raise.
Review = Callable[[Results, Mapping[str, Any]], Results]
_Job = TypeVar("_Job", bound=Job)


class Build(Protocol[_Job]):
    """What is served. Each part is made, or read, when it is first asked for."""

    @property
    def jobs(self) -> Sequence[_Job]:
        """A module that is yet to be traced has none."""

    def trace(self, *batches: Batch) -> Sequence[_Job]:
        """Makes the jobs of such a module, for these calls."""

    def interface_of(self, job: _Job) -> calls.Interface: ...

    def state(self) -> Mapping[str, Any]:
        """The first values of the weights that calls change."""

    def compile(self, job: _Job, devices: Sequence[str]) -> list[CompiledJob]:
        """Makes a copy for each of these."""

    def reference(self, job: _Job) -> Reference: ...

    def check(self, job: _Job, copies: Sequence[CompiledJob]) -> list[Evaluation]:
        """Compares a copy on each device with the reference's samples."""

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """Adds the outcomes of the checks. Gives the warnings that those have not given."""

    def close(self) -> None:
        """Frees its files. The copies that it compiled must have been closed."""


class Dispatcher:
    def __init__(self, spec: CompileSpec, build: Build[Any], strict: bool) -> None:
        self.spec, self.build, self._strict = spec, build, strict
        self.jobs: list[Job] = []
        self.is_lazy = SERVE.of(spec).lazy or not build.jobs
        self.compiling, self._writing = threading.RLock(), threading.Lock()
        self._copies: dict[Job, list[CompiledJob]] = {}
        self._idle: dict[Job, queue.SimpleQueue[CompiledJob]] = {}  # with the replicas
        self._outcomes: dict[Job, list[Outcome]] = {}
        self._job_of: dict[tuple[Any, ...], Job] = {}
        # For a call of arrays alone, by its form: its job, and the argument that each input takes.
        self._routes: dict[object, tuple[Job, list[int]]] = {}
        self._state: dict[str, Any] = {}  # Every job and every copy shares it, as one model's.
        self._said: set[Diagnostic] = set()  # of calls
        self.add(build.jobs)

    def add(self, jobs: Sequence[Job]) -> None:
        """Adds jobs, and forgets where calls went, as a new job may fit them better."""
        self.jobs, self._job_of, self._routes = [*self.jobs, *jobs], {}, {}

    def bind(self, batch: Batch) -> tuple[Job, list[Any]]:
        """Finds the job that a call goes to, and a value for each of the model's inputs."""
        given = (*batch.args, *batch.kwargs.values())
        form = None if batch.is_file else calls.form_of(batch.kwargs, given)
        if known := self._routes.get(form):
            return known[0], [given[index] for index in known[1]]
        job, values = self._bind_anew(batch)
        positions = {id(each): index for index, each in enumerate(given)}
        is_passed_on = len(positions) == len(given) == len(values) and positions.keys() == set(
            map(id, values)
        )
        if form and is_passed_on and len(self._routes) < _MOST_SIGNATURES:
            self._routes[form] = job, [positions[id(each)] for each in values]
        return job, values

    def _bind_anew(self, batch: Batch) -> tuple[Job, list[Any]]:
        if not self.jobs:
            with forks.compiling(), self.compiling:
                self.add(() if self.jobs else self.build.trace(batch))
        values, warnings = self._interface.values_of(self.jobs[0].input_set.model.inputs, batch)
        if warnings:
            self._say_once(warnings, strict=False)
        if (job := self._job_of.get(signature := calls.signature(values))) is None:
            job = job_for(self.jobs, values)
            if len(self._job_of) < _MOST_SIGNATURES:
                self._job_of[signature] = job
        return job, values

    @cached_property
    def _interface(self) -> calls.Interface:
        with self.compiling:
            return self.build.interface_of(self.jobs[0])

    def copies(self, job: Job) -> list[CompiledJob]:
        """Gives one for each device. The first call compiles them, and their replicas."""
        if job not in self._copies:
            with self.compiling:
                if job not in self._copies:
                    self._compile(job)
        return self._copies[job]

    def _compile(self, job: Job) -> None:
        # Devices alternate, so that consecutive calls go to different ones.
        copies = self.build.compile(job, job.devices * SERVE.of(job.spec).replicas)
        profile, count = job.input_set.profile, len(job.devices)
        for index, copy in enumerate(copies):
            if stray := copy.stray_device:
                message = f"{job.spec.backend} put the model on {stray}, not {copy.device}"
                hint = "its libraries for that device may have failed to load"
                path = (*self.spec.path_in_force(profile, "devices"), index % count)
                raise SpecError(error("device-absent", message, path, hint=hint))
        outcomes = [each for copy in copies for each in copy.outcomes(job.devices)]
        outcomes.append(Outcome(("replicas",), len(copies) // count, "read-back"))
        with self._writing:
            self._state |= {
                name: copied(each) for name, each in self.build.state().items() if name not in self._state
            }
        self._outcomes[job] = [*as_written(self.spec, profile, outcomes), job.outcome("measured")]
        self._idle[job] = queue.SimpleQueue()
        for copy in copies:
            self._idle[job].put(copy)
        self._copies[job] = copies[:count]

    def call(
        self,
        job: Job,
        values: Sequence[Any],
        review_for: Callable[[CompiledJob], Review | None] | None = None,
    ) -> list[Any]:
        """Runs a call on the copy that has been idle longest, and applies its writes. Gives the outputs."""
        interface, idle = self.copies(job)[0].interface, self._idle[job]
        with self._writing if self._state or interface.writes else contextlib.nullcontext():
            given = dict(zip(interface.inputs, values, strict=True))
            if interface.writes or interface.merged:
                for name in interface.writes:
                    calls.require_writable(name, given.get(name))
                self._say_once(interface.aliasing_faults(given), self._strict)
            taken: list[CompiledJob] = []
            try:
                taken.extend(map(queue.SimpleQueue.get, [idle]))  # One step, which no Ctrl-C can split.
                review = review_for and review_for(taken[0])
                found = taken[0].call(values, self._state)
            finally:
                if taken:
                    idle.put(taken[0])
            if review:
                found = review(found, self._state)
            # Copied first, because one result may be a view of what another overwrites.
            for name, value in [(name, copied(value)) for name, value in found.written.items()]:
                if name in self._state:
                    self._state[name] = value
                else:
                    calls.write_into(given[name], value)
            return found.outputs

    def state(self) -> dict[str, Any]:
        """Gives the present values of the weights that calls change."""
        with self._writing:
            return dict(self._state)

    def restore(self, state: Mapping[str, Any]) -> None:
        with self._writing:
            self._state |= {name: copied(each) for name, each in state.items()}

    def close(self) -> None:
        """Frees the compiled copies and the build. No call may be in progress."""
        for idle in self._idle.values():
            while not idle.empty():
                idle.get().close()
        self._state = {}
        self.build.close()

    def _say_once(self, diagnostics: Iterable[Diagnostic], strict: bool) -> None:
        found = [each for each in diagnostics if each not in self._said]
        raise_or_warn(found, strict)
        self._said.update(found)

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """Joins the jobs' outcomes to these, which are of the whole launch."""
        of_launch = {each.path: each for each in (*self._of_launch(), *outcomes)} if self.jobs else {}
        of_jobs = (each for job in self.jobs for each in self._outcomes.get(job, job.expected))
        return self.build.report(
            [*of_launch.values(), *(each for each in of_jobs if each.path not in of_launch)]
        )

    def _of_launch(self) -> Iterator[Outcome]:
        (total, compiled, groups), backend = self.jobs[0].share, self.spec.backend
        share = f"{compiled:,} of {count_of(total, 'operator')} in {count_of(groups, 'group')}"
        if total and not groups and backend != "eager":
            model_format = self.jobs[0].input_set.model.format
            rest = "eager" if model_format == "torch" else FALLBACK_NAMES[model_format]
            yield Outcome(("backend",), rest, "read-back", "the plan leaves every operator out")
        elif not self._copies:
            yield Outcome(("backend",), None, "unfinished", share)
        else:
            notes = [share]
            for job, copies in self._copies.copy().items():
                notes += filter(None, (*job.notes, copies[0].placement))
            yield Outcome(("backend",), backend, "changed", "; ".join(dict.fromkeys(notes)))
        note = "with no input set, an nn.Module cannot be traced before its first call"
        yield Outcome(("lazy",), self.is_lazy, "read-back", "" if self.is_lazy == self.spec.lazy else note)
