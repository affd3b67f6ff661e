"""The `check` stage, which every command goes through: the rules and the plan, once, and the jobs."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.accuracy.batches import Batch
from compilespec.compiler.calibration import calibration_faults
from compilespec.compiler.check.outcomes import (
    PLAN,
    bounded,
    labels,
    planned,
    unread_defaults,
    unstarted,
    why_unread,
)
from compilespec.compiler.check.sharing import SharedModel
from compilespec.compiler.check.traces import PlannedJob, Trace, fallback_warnings, joined, traces_of
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors
from compilespec.core.keypath import KeyPath
from compilespec.core.load.building import run_rules
from compilespec.core.report import Outcome, Report, make_report, ruled_out, untold
from compilespec.core.settings import Settings
from compilespec.graphs import Program, int8, is_module, open_program, padding
from compilespec.graphs.known_issues import EXPORTER, issues_of
from compilespec.graphs.known_issues.table import BOTH
from compilespec.graphs.lowering import foresee
from compilespec.model.checks import check_model
from compilespec.model.graph import Format, Graph, Model, Node
from compilespec.model.plan import Plan, Reason, make_plan, unsupported
from compilespec.model.shapes.guards import fixed_ranks
from compilespec.model.shapes.input_sets import InputSet, input_sets_of, unreachable
from compilespec.runtime.backends import (
    find_backend,
    is_glow_only,
    is_installed,
    lacking_packages,
    name_clashes,
    own_name,
)
from compilespec.runtime.backends.compiling import COMPILE
from compilespec.runtime.backends.demands import place_jobs
from compilespec.runtime.backends.devices import check_devices
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.backends.rules import fit, own_rules, takes
from compilespec.runtime.jobs import SERVE, as_written
from compilespec.runtime.libraries import NEEDS_ONNXRUNTIME, failing_as
from compilespec.runtime.requests import requests_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules import GUESSES, RULES
from compilespec.spec.rules.purposes import Purpose, findings
from compilespec.spec.scopes import written

__all__ = ["Checked", "SharedModel", "check"]

_DECLINED = unsupported("not supported by the backend", is_declined=True)


def check(spec: CompileSpec, model: Any, purpose: Purpose, host: Format | None = None) -> "Checked":
    checked = Checked(spec, purpose, host)
    if model is not None:
        checked.add_model(model)
    return checked


class Checked:
    """What the checks found. Bad input raises nothing, and its diagnostics have no lines yet."""

    def __init__(
        self,
        spec: CompileSpec,
        purpose: Purpose,
        host: Format | None = None,
        *,
        asks_backend: bool = True,
        supports: Callable[[Node], bool] | None = None,
    ) -> None:
        """`purpose` says how each rule holds. With `host`, a model of that format is to run here.

        `supports` stands in for the backend's own, which then need not exist.
        """
        self._supports = supports
        self.spec, self._purpose, self._host, self._asks_backend = spec, purpose, host, asks_backend
        self.program: Program | None = None
        self.plan: Plan | None = None
        self.jobs: list[PlannedJob] = []  # none while there is an error
        self.backend: Backend | None = None
        self._present: Sequence[str] = ()
        self._is_own_model = False
        self._outcomes: list[Outcome] = []
        self._of_model: list[Diagnostic] = []
        # The files are read late, with the input sets if there are any.
        self._of_calibration: list[Diagnostic] | None = None
        self._guesses = list(findings(GUESSES, purpose, spec))
        self._of_spec = list(run_rules(spec, self._rules_of))
        try:
            self.backend = find_backend(spec.backend)
        except SpecError as refusal:
            if host or not (supports or is_glow_only(spec.backend)):
                self._of_spec += findings([fit], purpose, spec, refusal)
            return
        lacking: list[Diagnostic] = []
        if host and host in optional(self.backend, "formats"):
            lacking = lacking_packages(spec.backend, self.backend, host)
            self._present, lacking = ((), lacking) if lacking else check_devices(spec, self.backend)
            lacking += name_clashes(spec.backend)
        self._of_spec += [*findings([fit], purpose, spec, self.backend, self._present), *lacking]

    def read_model(self, model: Any, batches: Sequence[Batch] = ()) -> dict[KeyPath, Trace]:
        """Checks a model, and makes its plan. A module is traced for `batches`, if it has no input set."""
        given = model.given if isinstance(model, SharedModel) else model
        is_path = isinstance(given, str | os.PathLike)
        self._is_own_model = is_path and self.spec.model == Path(os.path.abspath(given))  # noqa: PTH100
        try:
            if isinstance(model, SharedModel):
                plan = model.plan(self.spec.backend, self.spec.fusion, self._refusal)
                traces: dict[KeyPath, Trace] = {(): self._trace_of(model.program, plan)}
            elif not is_module(model):
                traces = {(): self._trace_of(open_program(model, own_copy=bool(self._host)))}
            elif has_errors(self._of_spec + self._guesses):
                return {}  # before tracing, which is slow
            else:
                traces = traces_of(self.spec, model, batches, bool(self._host), self._trace_of)
            self.program, self.plan, _ = traces[()]
            self._of_model = joined(traces)
        except SpecError as refusal:
            self._of_model = [self._placed(each) for each in refusal.diagnostics]
            return {}
        return traces

    def add_model(self, model: Any, batches: Sequence[Batch] = ()) -> None:
        """Reads a model and, if nothing is wrong, makes the jobs."""
        if (traces := self.read_model(model, batches)) and not has_errors(self._faults_with([])):
            self._make_jobs(traces)
            self._of_calibration = self._calibration([job.input_set for job in self.jobs])
            if self.backend is not None:
                self._of_model += findings(
                    [place_jobs], self._purpose, self.spec, self.backend, self.jobs, self._present
                )
            if self._of_calibration or has_errors(self._of_model):
                self.jobs, self._outcomes = [], []

    def _calibration(self, input_sets: Sequence[InputSet]) -> list[Diagnostic]:
        return list(findings([calibration_faults], self._purpose, self.spec, input_sets))

    def _placed(self, fault: Diagnostic) -> Diagnostic:
        if self._is_own_model and fault.code == "unreadable-model":
            return error(fault.code, f"{fault.file}: {fault.message}", ("model",))
        return fault if fault.path or fault.file else dataclasses.replace(fault, file="the model")

    def _trace_of(self, program: Program, plan: Plan | None = None) -> Trace:
        plan = plan or make_plan(program.model, PLAN.of(self.spec).fusion, self._refusal)
        faults = [
            *check_model(self.spec, program.model, self._purpose, plan),
            *fallback_warnings(plan, program.model),
        ]
        if self.backend is not None:
            faults += findings([takes, own_rules], self._purpose, self.spec, self.backend, program.model)
        return Trace(program, plan, faults + list(self._lacking_reference(program.model, plan)))

    def _lacking_reference(self, model: Model, plan: Plan) -> Iterator[Diagnostic]:
        """Another backend's user needs ONNX Runtime only to fall back, to compare, and to probe a graph."""
        paths = [why.path[:2] or ("backend",) for why in plan.left_out.values()][:1]
        paths = [*paths, *[("tolerance",)] * bool(self.spec.tolerance)] if model.format == "onnx" else []
        paths += (path for path, mode in written(self.spec, *int8.ACTIVATIONS) if mode == "static")
        paths += [("padding", "skip")] if self.spec.padding.skip else []
        if self._host and self.spec.backend != "onnxruntime" and paths and not is_installed("onnxruntime"):
            yield error("missing-package", NEEDS_ONNXRUNTIME, paths[0], hint="pip install onnxruntime")

    @property
    def faults(self) -> list[Diagnostic]:
        """Lists what the rules found, with one fault for each value."""
        if self._of_calibration is None:
            self._of_calibration = self._calibration(())
        return self._faults_with(self._of_calibration + (self._without_model if self.program is None else []))

    @functools.cached_property
    def _without_model(self) -> list[Diagnostic]:
        return own_rules(self.spec, self.backend, None) if self.backend else []

    def _faults_with(self, of_calibration: list[Diagnostic]) -> list[Diagnostic]:
        explained = set(map(_value_of, self._of_model))
        found = [each for each in self._guesses if _value_of(each) not in explained]
        found += [*self._of_spec, *of_calibration]
        faulty = {_value_of(each) for each in found if each.severity == "error" and each.path}
        return found + [each for each in self._of_model if _value_of(each) not in faulty]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Lists the faults, and a warning for each setting that no later stage will apply."""
        if is_glow_only(self.spec.backend):  # Its stages are Glow's, which only the rules know.
            return self.faults
        return self.faults + self.report(each for job in self.jobs for each in job.expected)[1]

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """Makes the report from these outcomes and the checks' own.

        Also gives the warnings that no rule gave.
        """
        report, warnings = make_report(
            requests_of(self.spec, [*outcomes, *self.outcomes()]), self._why_unread
        )
        return report, untold(warnings, self.faults)

    def _why_unread(self, path: KeyPath) -> str:
        return why_unread(self.spec, path) or "it took effect for no call"

    def _unreachable(self, input_sets: Sequence[InputSet], model: Model) -> set[InputSet]:
        return set(unreachable(input_sets, model))

    def outcomes(self) -> Iterator[Outcome]:
        yield from self._outcomes
        yield from ruled_out(self.faults)
        if self._is_own_model:
            yield Outcome(("model",), self.spec.model, "read-back")
        else:
            yield Outcome(("model",), None, "set-aside", "another model was given")
        if not self.jobs:
            yield from unstarted(self.spec)
        yield from unread_defaults(self.spec, None if self.jobs else "unfinished")

    def _rules_of(self, section: Settings) -> Iterable[Diagnostic]:
        if section is not self.spec:
            return section.check()
        found = list(findings(RULES, self._purpose, section))
        if type(section).check is not CompileSpec.check:  # A subclass has rules of its own.
            inherited = set(CompileSpec.check(self.spec))
            found += (each for each in section.check() if each not in inherited)
        return found

    def leave_out(self, job: PlannedJob, refused: Mapping[str, str]) -> None:
        """Plans the job again, without the operators that its backend has refused for these reasons."""
        job.plan = self.plan_without(job.input_set.model, refused)
        job.share = job.plan.share
        self._of_model = list(
            dict.fromkeys([*self._of_model, *fallback_warnings(job.plan, job.input_set.model)])
        )

    def plan_without(self, model: Model, refused: Mapping[str, str]) -> Plan:
        def refusal(graph: Graph, node: Node) -> Reason | None:
            why = refused.get(node.name) if graph is model.graph else None
            return unsupported(why) if why else self._refusal(graph, node)

        return make_plan(model, PLAN.of(self.spec).fusion, refusal)

    def _refusal(self, graph: Graph, operator: Node) -> Reason | None:
        name = own_name(self.backend)
        if not self._asks_backend:
            return None
        if issue := next((each for each in issues_of(name, graph, operator) if each.remedy == "torch"), None):
            return unsupported(f"{name if name in issue.where else EXPORTER} {issue.fault}")
        if self._supports:
            return None if self._supports(operator) else _DECLINED
        question = f"{self.spec.backend} cannot tell whether it supports {operator.target}"
        with failing_as("backend-unavailable", question, ("backend",)):
            return None if optional(self.backend, "supports")(operator) else _DECLINED

    def _make_jobs(self, traces: Mapping[KeyPath, Trace]) -> None:
        spec, (main, plan, _) = self.spec, traces[()]
        input_sets = list(input_sets_of(spec, lambda path: traces.get(path, traces[()]).program.model))
        if spec.backend in BOTH and self._host:
            input_sets = [
                dataclasses.replace(each, assumed=tuple(fixed_ranks(each.model))) for each in input_sets
            ]
        idle = self._unreachable(input_sets, main.model)
        forecast = functools.cache(functools.partial(foresee, main.model))

        @functools.cache
        def of_profile(index: int | None) -> tuple[CompileSpec, list[Outcome]]:
            in_force = spec.for_profile(index)
            later = [*COMPILE.unfinished(spec, index), *SERVE.unfinished(spec, index)]
            later += padding.SKIP.unfinished(spec, index) if spec.padding.skip else ()
            later += [*forecast(in_force.precision), *int8.foresee(main.model, in_force.quantization)]
            expected = {each.path: each for each in later}
            return in_force, list(as_written(spec, index, expected.values()))

        self.jobs, self._outcomes = [], list(planned(PLAN.of(spec).fusion, plan, main.model))
        for input_set in input_sets:
            in_force, expected = of_profile(input_set.profile)
            program, own, _ = traces.get(input_set.path, traces[()])
            job = PlannedJob(
                in_force, input_set, in_force.devices, expected, own.share, program=program, plan=own
            )
            if input_set in idle:
                self._outcomes.append(job.outcome(None, "every call that fits it goes to another input set"))
            else:
                self.jobs.append(dataclasses.replace(job, expected=[*expected, job.outcome("unfinished")]))
                self._outcomes += bounded(spec, input_set)
        self._outcomes += labels(spec, {job.input_set.profile for job in self.jobs})


def _value_of(diagnostic: Diagnostic) -> str:
    return re.sub(r"\]\.(op|module|module_class|node)$", "]", diagnostic.path)
