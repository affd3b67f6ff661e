"""A program with its plan and its faults, and the jobs that it serves. A module may need several."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compilespec.accuracy.batches import Batch
from compilespec.core.diagnostics import Diagnostic, warning
from compilespec.core.keypath import KeyPath, is_within, parse_path
from compilespec.graphs import Program, open_program
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.wording import FALLBACK_NAMES, list_nodes, list_selectors, selectors_for
from compilespec.runtime.jobs import Job
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.scopes import input_set_places
from compilespec.spec.sections import Input


@dataclass(eq=False, kw_only=True)
class PlannedJob(Job):
    program: Program  # A module may have been traced again, for this input set alone.
    plan: Plan  # It is made again if the backend turns out to refuse an operator.


class Trace(NamedTuple):
    program: Program
    plan: Plan
    faults: list[Diagnostic]


def traces_of(
    spec: CompileSpec,
    module: Any,
    batches: Sequence[Batch],
    own_copy: bool,
    judge: Callable[[Program], Trace],
) -> dict[KeyPath, Trace]:
    """Traces a module once for all input sets, and again for each that takes another branch of `forward`."""
    from compilespec.graphs.torch.tracing import trace

    def traced(input_sets: Mapping[KeyPath, Sequence[Input]]) -> Trace:
        exported = trace(module, input_sets, batches, axes, ties_shapes=spec.padding.skip)
        return judge(open_program(exported, own_copy=own_copy, module=module))

    axes = {path: spec.value_in_force(index, "axes") for index, path, _ in input_set_places(spec)}
    given = {path: entries for _, path, entries in input_set_places(spec) if entries is not None}
    traces: dict[KeyPath, Trace] = {(): traced(given)}
    for path, entries in given.items() if len(given) > 1 else ():
        about_it = (
            parse_path(each.path)[len(path) :]
            for each in traces[()].faults
            if is_within(parse_path(each.path), path)
        )
        if any(rest[1:2] in ((), ("shape",)) for rest in about_it):
            again = traced({path: entries})
            if again.program.interface.inputs == traces[()].program.interface.inputs:
                traces[path] = again
    return traces


def joined(traces: Mapping[KeyPath, Trace]) -> list[Diagnostic]:
    """Merges the faults of several traces.

    An input set is judged by its own trace, and a selector is at fault only if it is in every one.
    """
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


def fallback_warnings(plan: Plan, model: Model) -> Iterator[Diagnostic]:
    """Warns of operators that fall back, but not of those that a backend declines by design."""
    by_reason: dict[str, list[str]] = {}
    for name, why in plan.left_out.items():
        if why.code == "unsupported" and not why.is_declined:
            by_reason.setdefault(why.message, []).append(name)
    for message, names in by_reason.items():
        nodes = plan.operators_in(names)
        hint = f"to accept that, add {list_selectors(selectors_for(nodes))} to fusion.blocklist"
        message = f"{FALLBACK_NAMES[model.format]} will run {list_nodes(nodes)}: {message}"
        yield warning("left-to-torch", message, ("backend",), hint=hint)
