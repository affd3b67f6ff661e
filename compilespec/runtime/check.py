"""The `check` stage, which every command goes through: the rules and the plan, once, and the jobs."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.core.declare.dynamic import plain
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, warning
from compilespec.core.keypath import KeyPath, is_within, parse_path
from compilespec.core.load.building import run_rules
from compilespec.core.settings import Settings
from compilespec.model.checks import check_model
from compilespec.model.graph import Format, Graph, Model, Node
from compilespec.model.guards import fixed_ranks
from compilespec.model.input_sets import InputSet, input_sets_of, unreachable
from compilespec.model.plan import Plan, make_plan
from compilespec.model.reader import format_of
from compilespec.model.wording import (
    RUNS_THE_REST,
    count_of,
    list_nodes,
    list_selectors,
    list_some,
    selectors_for,
)
from compilespec.runtime.backends import find_backend, is_glow_only, is_installed, lacking_packages
from compilespec.runtime.backends.compiling import COMPILE
from compilespec.runtime.backends.devices import resolve_devices
from compilespec.runtime.backends.protocol import Backend, optional
from compilespec.runtime.backends.rules import check_devices, fit, takes
from compilespec.runtime.formats import Program, int8, is_module, open_program
from compilespec.runtime.formats.lowering import LOWER, foresee
from compilespec.runtime.gaps import EXPORTER, gaps_of
from compilespec.runtime.gaps.table import BOTH
from compilespec.runtime.jobs import Job, Reads, as_written
from compilespec.runtime.noise import NEEDS_ONNXRUNTIME, reason
from compilespec.runtime.report import Evidence, Outcome, Report, make_report, ruled_out, untold
from compilespec.runtime.runner import SERVE
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.glow_table import COUNTERPARTS
from compilespec.spec.rules import GUESSES, RULES
from compilespec.spec.rules.purposes import Purpose, findings
from compilespec.spec.rules.scopes import input_set_places, launched_scopes
from compilespec.spec.sections import Fusion, Input
from compilespec.spec.selectors import matcher

PLAN = Reads(
    *(
        f"fusion.{key}"
        for key in ("blocklist", "min_group_size", "max_group_size", "start_index", "end_index")
    )
)
STAGES = (PLAN, LOWER, int8.QUANTIZE, COMPILE, SERVE)
AT_LAUNCH = "a file can only record it, for a later launch"
_DECLINED = "not supported by the backend"
_Call = tuple[Sequence[Any], Mapping[str, Any]]


class _Trace(NamedTuple):
    program: Program
    plan: Plan
    faults: list[Diagnostic]


def check(spec: CompileSpec, model: Any, purpose: Purpose, *, host: bool = False) -> "Checked":
    """Bad input raises nothing. `model` may be None."""
    checked = Checked(spec, purpose, host or purpose == "launch", format_of(model))
    if model is not None:
        checked.add_model(model)
    return checked


class Checked:
    """What the checks found. Its diagnostics have no lines yet."""

    def __init__(self, spec: CompileSpec, purpose: Purpose, host: bool, model_format: Format) -> None:
        self.spec, self.purpose, self._host = spec, purpose, host
        self.program: Program | None = None
        self.plan: Plan | None = None
        self.jobs: list[Job] = []  # none while there is an error
        self.backend: Backend | None = None
        self._present: Sequence[str] = ()
        self._is_own_model = False
        self._outcomes: list[Outcome] = []
        self._of_model: list[Diagnostic] = []
        self._guesses = list(findings(GUESSES, purpose, spec))
        self._of_spec = list(run_rules(spec, self._rules_of))
        self._of_spec += self._calibration(())
        try:
            self.backend = find_backend(spec.backend)
        except SpecError as refusal:
            if host or not is_glow_only(spec.backend):
                self._of_spec += findings([fit], purpose, spec, refusal)
            return
        self._of_spec += findings([fit], purpose, spec, self.backend)
        if host and model_format in optional(self.backend, "formats"):
            if not (lacking := lacking_packages(spec.backend, self.backend, model_format)):
                self._present, lacking = check_devices(spec, self.backend)
            self._of_spec += lacking

    def add_model(self, model: Any, calls: Sequence[_Call] = ()) -> None:
        """`calls` are those that a module is traced for."""
        is_path = isinstance(model, str | os.PathLike)
        self._is_own_model = is_path and self.spec.model == Path(os.path.abspath(model))  # noqa: PTH100
        try:
            if is_module(model) and self.purpose != "validate":
                if has_errors(self._of_spec + self._guesses):
                    return  # before tracing, which is slow
                traces = self._traces(model, calls)
            else:
                traces = {(): self._trace_of(open_program(model, own_copy=self.purpose == "launch"))}
            self.program, self.plan, _ = traces[()]
            self._of_model = _joined(traces)
        except SpecError as refusal:
            self._of_model = [self._placed(each) for each in refusal.diagnostics]
            return
        if self.purpose != "plan" and not has_errors(self.faults):
            self._make_jobs(traces)
            if misfits := self._calibration([job.input_set for job in self.jobs]):
                self._of_model, self.jobs = self._of_model + misfits, []

    def _calibration(self, input_sets: Sequence[InputSet]) -> list[Diagnostic]:
        spec = self.spec
        static = [
            each for each in launched_scopes(spec) if spec.value_in_force(each, *int8.ACTIVATIONS) == "static"
        ]
        if not static or self.purpose == "plan":
            return []
        from compilespec.runtime.formats.int8.calibration import calibration_faults

        found = list(calibration_faults(spec, input_sets))
        if input_sets and (self._host or self.purpose != "validate") and not is_installed("onnxruntime"):
            path = spec.path_in_force(static[0], *int8.ACTIVATIONS)
            found.append(
                error(
                    "missing-package", "calibrating takes onnxruntime", path, hint="pip install onnxruntime"
                )
            )
        return found

    def _placed(self, fault: Diagnostic) -> Diagnostic:
        if self._is_own_model and fault.code == "unreadable-model":
            return error(fault.code, f"{fault.file}: {fault.message}", ("model",))
        return fault if fault.path or fault.file else dataclasses.replace(fault, file="the model")

    def notes(self, job: Job) -> list[str]:
        """What the backend gets wrong only when it is given a NaN or an infinity."""
        graph = job.plan.graph
        by_fault: dict[str, list[str]] = {}
        for node in (each for each in graph.operators if each.name not in job.plan.left_out):
            for gap in (each for each in gaps_of(self.spec.backend, graph, node) if each.remedy == "note"):
                by_fault.setdefault(gap.fault, []).append(node.op)
        return [f"it {fault} in {list_some(ops)}" for fault, ops in by_fault.items()]

    def _trace_of(self, program: Program) -> _Trace:
        plan = make_plan(program.model, PLAN.of(self.spec).fusion, self._refusal)
        faults = [*check_model(self.spec, program.model, self.purpose, plan), *_left_out(plan, program.model)]
        if self.backend is not None:
            faults += findings([takes], self.purpose, self.spec, self.backend, program.model)
        return _Trace(program, plan, faults + list(self._lacking_reference(program.model, plan)))

    def _lacking_reference(self, model: Model, plan: Plan) -> Iterator[Diagnostic]:
        """Another backend's user needs ONNX Runtime only for these."""
        paths = [why.path[:2] or ("backend",) for why in plan.left_out.values()][:1]
        paths += [("tolerance",)] if self.spec.tolerance else []
        is_apart = model.format == "onnx" and self.spec.backend != "onnxruntime"
        if self._host and is_apart and paths and not is_installed("onnxruntime"):
            yield error("missing-package", NEEDS_ONNXRUNTIME, paths[0], hint="pip install onnxruntime")

    def _traces(self, module: Any, calls: Sequence[_Call]) -> dict[KeyPath, _Trace]:
        """One for all input sets, and one for each that it does not fit, as when `forward` branches."""
        from compilespec.runtime.formats.torch.tracing import trace

        def traced(input_sets: list[Sequence[Input]]) -> _Trace:
            exported = trace(module, input_sets, calls)
            return self._trace_of(open_program(exported, own_copy=self.purpose == "launch", module=module))

        given = {path: entries for _, path, entries in input_set_places(self.spec) if entries is not None}
        traces: dict[KeyPath, _Trace] = {(): traced(list(given.values()))}
        for path, entries in given.items() if len(given) > 1 and self.purpose != "tune" else ():
            about_it = (
                parse_path(each.path)[len(path) :]
                for each in traces[()].faults
                if is_within(parse_path(each.path), path)
            )
            if any(rest[1:2] in ((), ("shape",)) for rest in about_it):
                again = traced([entries])
                if again.program.interface.inputs == traces[()].program.interface.inputs:
                    traces[path] = again
        return traces

    @property
    def faults(self) -> list[Diagnostic]:
        """What the rules say, with one fault for each value."""
        explained = set(map(_value_of, self._of_model))
        found = [*(each for each in self._guesses if _value_of(each) not in explained), *self._of_spec]
        faulty = {_value_of(each) for each in found if each.severity == "error" and each.path}
        return found + [each for each in self._of_model if _value_of(each) not in faulty]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The faults, and the settings that no later stage will find anything to do with."""
        if is_glow_only(self.spec.backend):  # Its stages are Glow's, which only the rules know.
            return self.faults
        return self.faults + self.report(each for job in self.jobs for each in job.expected)[1]

    def report(self, outcomes: Iterable[Outcome]) -> tuple[Report, list[Diagnostic]]:
        """From the later stages' outcomes and those of the checks, with the warnings that no rule gave."""
        report, warnings = make_report(self.spec, [*outcomes, *self.outcomes()], self._why_unread)
        return report, untold(warnings, self.faults)

    def outcomes(self) -> Iterator[Outcome]:
        yield from self._outcomes
        yield from ruled_out(self.faults)
        if self._is_own_model:
            yield Outcome(("model",), self.spec.model, "read-back")
        else:
            yield Outcome(("model",), None, "set-aside", "another model was given")
        if not self.jobs:
            yield from _unstarted(self.spec)
        if self.purpose != "dump":
            yield from _unread_defaults(self.spec, None if self.jobs else "unfinished")

    def _rules_of(self, section: Settings) -> Iterable[Diagnostic]:
        if section is not self.spec:
            return section.check()
        found = list(findings(RULES, self.purpose, section))
        if type(section).check is not CompileSpec.check:  # A subclass has rules of its own.
            inherited = set(CompileSpec.check(self.spec))
            found += (each for each in section.check() if each not in inherited)
        return found

    def leave_out(self, job: Job, refused: Mapping[str, str]) -> None:
        """Plan the job again, without the operators that its backend has refused for these reasons."""
        job.plan = self.plan_without(job.input_set.model, refused)
        self._of_model = list(dict.fromkeys([*self._of_model, *_left_out(job.plan, job.input_set.model)]))

    def plan_without(self, model: Model, refused: Mapping[str, str]) -> Plan:
        def refusal(graph: Graph, node: Node) -> str | None:
            return (refused.get(node.name) if graph is model.graph else None) or self._refusal(graph, node)

        return make_plan(model, PLAN.of(self.spec).fusion, refusal)

    def _refusal(self, graph: Graph, operator: Node) -> str | None:
        name = self.spec.backend
        if self.purpose in ("dump", "tune"):  # Neither runs the backend.
            return None
        if gap := next((each for each in gaps_of(name, graph, operator) if each.remedy == "torch"), None):
            return f"{name if name in gap.where else EXPORTER} {gap.fault}"
        try:
            return None if optional(self.backend, "supports")(operator) else _DECLINED
        except Exception as exception:
            message = (
                f"{self.spec.backend} cannot tell whether it supports {operator.target}: {reason(exception)}"
            )
            raise SpecError(error("backend-unavailable", message, ("backend",))) from exception

    def _make_jobs(self, traces: Mapping[KeyPath, _Trace]) -> None:
        spec, is_dump, (main, plan, _) = self.spec, self.purpose == "dump", traces[()]
        input_sets = list(input_sets_of(spec, lambda path: traces.get(path, traces[()]).program.model))
        if spec.backend in BOTH and self.purpose == "launch":
            input_sets = [
                dataclasses.replace(each, assumed=tuple(fixed_ranks(each.model))) for each in input_sets
            ]
        idle = set() if is_dump else set(unreachable(input_sets, main.model))  # a dump names its input set
        forecast = functools.cache(functools.partial(foresee, main.model))

        @functools.cache
        def of_profile(index: int | None) -> tuple[CompileSpec, list[Outcome]]:
            in_force = spec.for_profile(index)
            later = [*COMPILE.unfinished(spec, index), *SERVE.unfinished(spec, index)]
            if not is_dump:
                later += [*forecast(in_force.precision), *int8.foresee(main.model, in_force.quantization)]
            expected = {each.path: each for each in later}
            return in_force, list(as_written(spec, index, expected.values()))

        self.jobs, self._outcomes = (
            [],
            [] if is_dump else list(_planned(PLAN.of(spec).fusion, plan, main.model)),
        )
        for input_set in input_sets:
            in_force, expected = of_profile(input_set.profile)
            devices = resolve_devices(
                in_force.devices, self._present, self.backend.devices if self.backend else ()
            )
            trace = traces.get(input_set.path, traces[()])
            job = Job(in_force, input_set, trace.program, devices, trace.plan, expected)
            if input_set in idle:
                self._outcomes.append(job.outcome(None, "every call that fits it goes to another input set"))
            else:
                self.jobs.append(dataclasses.replace(job, expected=[*expected, job.outcome("unfinished")]))
        self._outcomes += _labels(spec, {job.input_set.profile for job in self.jobs})

    def _why_unread(self, path: KeyPath) -> str:
        setting = tuple(map(str, path[2:] if path[0] == "profiles" else path))
        if setting[:1] == ("glow",):
            counterpart = COUNTERPARTS.get(setting[-1])
            return "it is Glow's, and only Glow applies it" + (f"; {counterpart}" if counterpart else "")
        if not any(setting in stage.paths for stage in STAGES):
            return "nothing applies it"
        if all(self.spec.path_in_force(index, *setting) != path for index in launched_scopes(self.spec)):
            return "every profile overrides it"
        if self.purpose == "dump":
            return AT_LAUNCH
        return "it took effect for no call"


def _joined(traces: Mapping[KeyPath, _Trace]) -> list[Diagnostic]:
    """An input set is judged by its own trace, and a selector is at fault only if it is in every one."""
    everywhere = set.intersection(
        *({(each.code, each.path) for each in trace.faults} for trace in traces.values())
    )
    found = []
    for key, trace in traces.items():
        for each in trace.faults:
            path = parse_path(each.path)
            if path[2:3] == ("input_sets",):
                found += [each] if key == (path[:4] if path[:4] in traces else ()) else []
            elif {"fusion", "keep_fp32", "keep_float"}.isdisjoint(path) or (
                not key and (each.code, each.path) in everywhere
            ):
                found.append(each)
    return list(dict.fromkeys(found))


def _left_out(plan: Plan, model: Model) -> Iterator[Diagnostic]:
    """A backend that declines operators by design is not warned of."""
    by_reason: dict[str, list[str]] = {}
    for name, why in plan.left_out.items():
        if why.code == "unsupported" and not why.message.endswith(_DECLINED):
            by_reason.setdefault(why.message, []).append(name)
    for message, names in by_reason.items():
        nodes = plan.operators_in(names)
        hint = f"to accept that, add {list_selectors(selectors_for(nodes))} to fusion.blocklist"
        message = f"{RUNS_THE_REST[model.format]} will run {list_nodes(nodes)}: {message}"
        yield warning("left-to-torch", message, ("backend",), hint=hint)


def _value_of(diagnostic: Diagnostic) -> str:
    return re.sub(r"\]\.(op|module|module_class|node)$", "]", diagnostic.path)


def _unstarted(spec: CompileSpec) -> Iterator[Outcome]:
    """With no model, all that is known of a setting is whether some stage will read it."""
    for index in launched_scopes(spec):
        stages = (
            each for each in STAGES if each is not int8.QUANTIZE or spec.value_in_force(index, *int8.WEIGHTS)
        )
        yield from as_written(
            spec, index, (each for stage in stages for each in stage.unfinished(spec, index))
        )
    for _, path, entries in input_set_places(spec):
        yield Outcome(path, None, "unfinished", request=(None,) if entries is None else ())
    yield from (
        dataclasses.replace(each, evidence="unfinished") for each in _labels(spec, launched_scopes(spec))
    )


def _labels(spec: CompileSpec, profiles: Iterable[int | None]) -> Iterator[Outcome]:
    for index in profiles:
        if index is not None and (name := spec.profiles[index].name):
            yield Outcome(("profiles", index, "name"), name, "handed-over", "a label")


def _unread_defaults(spec: CompileSpec, evidence: Evidence | None) -> Iterator[Outcome]:
    """A key that no stage reads, and that is left at its default, is one row however many settings it has."""
    read = {"model", "profiles", *(path[0] for stage in STAGES for path in stage.paths)}
    for name, field in spec._fields.items():
        if name not in read and getattr(spec, name) == field.default:
            yield Outcome((name,), None, evidence, request=(plain(field.default, "changed"),))


def _planned(fusion: Fusion, plan: Plan, model: Model) -> Iterator[Outcome]:
    def left_out(key: str) -> str:
        count = sum(reason.path[:2] == ("fusion", key) for reason in plan.left_out.values())
        return f"{count_of(count, 'operator')} left to {RUNS_THE_REST[model.format]}" if count else ""

    matching, idle = matcher(fusion.blocklist), "it selects no operator of this model"
    blocking = (
        {entry for _, node in plan.graph.walk() for entry in matching(node)} if fusion.blocklist else ()
    )
    entries = [fusion.blocklist[entry] for entry in sorted(blocking)]
    note = left_out("blocklist") or idle
    yield Outcome(
        ("fusion", "blocklist"),
        entries,
        "changed" if entries else None,
        note,
        idle if fusion.blocklist else "",
    )

    sizes = [len(plan.operators_in(names)) for names in plan.groups]
    compiled = [index for index, node in enumerate(plan.graph.operators) if node.name not in plan.left_out]
    has_end = (fusion.end_index or 0) <= len(plan.graph.operators)
    for key, measured in (
        ("min_group_size", sizes and f"the smallest group has {count_of(min(sizes), 'operator')}"),
        ("max_group_size", sizes and f"the largest group has {count_of(max(sizes), 'operator')}"),
        ("start_index", compiled and f"the first compiled is operator {compiled[0]}"),
        ("end_index", compiled and has_end and f"the last compiled is operator {compiled[-1]}"),
    ):
        bound = getattr(fusion, key)
        if bound is not None and (left_out(key) or measured):
            yield Outcome(
                ("fusion", key),
                bound,
                "changed" if left_out(key) else "measured",
                left_out(key) or str(measured),
            )
        else:
            yield Outcome(("fusion", key), note="there is no compiled operator for it to bound")
