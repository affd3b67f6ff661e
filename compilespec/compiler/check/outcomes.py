"""What the checks themselves can say of each setting, and why no stage read one."""

import dataclasses
from collections.abc import Iterable, Iterator

from compilespec.core.declare.dynamic import plain
from compilespec.core.keypath import KeyPath
from compilespec.core.report import Evidence, Outcome
from compilespec.graphs import int8, padding
from compilespec.graphs.lowering import LOWER
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.shapes.input_sets import InputSet
from compilespec.model.wording import FALLBACK_NAMES, count_of
from compilespec.runtime.backends.compiling import COMPILE
from compilespec.runtime.jobs import SERVE, Reads, as_written
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.glow_table import COUNTERPARTS
from compilespec.spec.scopes import input_set_places, launched_scopes
from compilespec.spec.sections import Fusion
from compilespec.spec.selectors import matcher

PLAN = Reads(*(f"fusion.{key}" for key in Fusion._section.fields))
STAGES = (PLAN, Reads("axes"), LOWER, padding.SKIP, int8.QUANTIZE, COMPILE, SERVE)


def unstarted(spec: CompileSpec) -> Iterator[Outcome]:
    """Gives the outcomes without a model, which say only whether a stage will read each setting."""
    for index in launched_scopes(spec):
        is_on = {int8.QUANTIZE: spec.value_in_force(index, *int8.WEIGHTS), padding.SKIP: spec.padding.skip}
        stages = (each for each in STAGES if is_on.get(each, True))
        yield from as_written(
            spec, index, (each for stage in stages for each in stage.unfinished(spec, index))
        )
    for _, path, entries in input_set_places(spec):
        yield Outcome(path, None, "unfinished", request=(None,) if entries is None else ())
    yield from (
        dataclasses.replace(each, evidence="unfinished") for each in labels(spec, launched_scopes(spec))
    )


def labels(spec: CompileSpec, profiles: Iterable[int | None]) -> Iterator[Outcome]:
    for index in profiles:
        if index is not None and (name := spec.profiles[index].name):
            yield Outcome(("profiles", index, "name"), name, "handed-over", "a label")


def bounded(spec: CompileSpec, input_set: InputSet) -> Iterator[Outcome]:
    names = dict.fromkeys(name for _, _, name, _ in input_set.bounded)
    found = (
        Outcome(("axes", name), input_set.axes[name], "changed", "checked at each call") for name in names
    )
    return as_written(spec, input_set.profile, found if spec.axes or names else [Outcome(("axes",))])


def unread_defaults(spec: CompileSpec, evidence: Evidence | None) -> Iterator[Outcome]:
    """Gives one outcome for each section that no stage reads and that is left at its default."""
    read = {"model", "profiles", *(path[0] for stage in STAGES for path in stage.paths)}
    for name, field in spec._section.fields.items():
        if name not in read and getattr(spec, name) == field.default:
            yield Outcome((name,), None, evidence, request=(plain(field.default, "changed"),))


def planned(fusion: Fusion, plan: Plan, model: Model) -> Iterator[Outcome]:
    def left_out(key: str) -> str:
        count = sum(reason.path[:2] == ("fusion", key) for reason in plan.left_out.values())
        return f"{count_of(count, 'operator')} left to {FALLBACK_NAMES[model.format]}" if count else ""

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

    sizes = list(map(len, plan.groups))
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
            yield Outcome(("fusion", key), note="it applies to no compiled operator")


def why_unread(spec: CompileSpec, path: KeyPath) -> str | None:
    setting = tuple(map(str, path[2:] if path[0] == "profiles" else path))
    if setting[:1] == ("glow",):
        counterpart = COUNTERPARTS.get(setting[-1])
        return "it is Glow's, and only Glow applies it" + (f"; {counterpart}" if counterpart else "")
    if not any(setting in stage.paths or setting[:1] in stage.paths for stage in STAGES):
        return "nothing applies it"
    if all(spec.path_in_force(index, *setting) != path for index in launched_scopes(spec)):
        return "every profile overrides it"
    return None
