"""Joins the reports of a module's graphs."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from compilespec.compiler.check import Checked
from compilespec.compiler.check.outcomes import unread_defaults, why_unread
from compilespec.compiler.in_place.counts import CallCounts
from compilespec.compiler.in_place.sites import SELECTOR_LISTS, Launch, Site
from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import parse_path
from compilespec.core.report import Outcome, Report, make_report, ruled_out, with_rows
from compilespec.core.tracking.reads import outcomes_of
from compilespec.graphs.int8 import ACTIVATIONS, CALIBRATION
from compilespec.model.outputs import MASK, OUTPUTS, SKIP
from compilespec.model.wording import count_of
from compilespec.runtime.jobs import as_written
from compilespec.runtime.requests import requests_of
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.rules.selectors import selector_lists


def joined_report(
    checked: Checked, sites: Sequence[Site], of_profiles: Iterable[Outcome], counts: CallCounts
) -> tuple[Report, list[Diagnostic]]:
    """Merges the reports of all graphs. A setting is without effect only if it is so in every one."""
    spec, launches = checked.spec, [(site, each) for site in sites for each in site.launches]
    if not launches:
        report = checked.report([])[0]
        return with_rows(report, [*report, counts.row(0)]), []
    outcomes = [
        *_of_backend(spec, [each for _, each in launches]),
        *(
            found
            for site, each in launches
            for found in as_written(spec, site.profile, _of_graph(spec, site, each))
        ),
        *(
            Outcome(path, [], None, _NO_MATCH, _NO_MATCH)
            for path, selectors in selector_lists(spec)
            if selectors
        ),
        Outcome(("lazy",), spec.lazy, "read-back", "each graph is compiled when a call first reaches it"),
        Outcome(("model",), None, "set-aside", "a module was given"),
        *of_profiles,
        *ruled_out(checked.faults),
        *unread_defaults(spec, None),
    ]
    reached = {each.path[:2] for each in outcomes if each.evidence}
    outcomes += (
        Outcome(path, None, "set-aside", "no call has reached it", request=(each.name or "this profile",))
        for index, each in enumerate(spec.profiles)
        if (path := ("profiles", index)) not in reached
    )
    outcomes.sort(
        key=lambda each: -each.actual if each.path == ("tolerance",) and isinstance(each.actual, float) else 0
    )
    report, warnings = make_report(
        requests_of(spec, outcomes), lambda path: why_unread(spec, path) or "it took effect in no graph"
    )
    return with_rows(report, [*report, counts.row(len(launches))]), [
        each for each in warnings if not _may_come(spec, each)
    ]


_NO_MATCH = "it has selected nothing in any graph so far"


def _may_come(spec: CompileSpec, fault: Diagnostic) -> bool:
    """A submodule or an input set that no call has reached yet is no fault."""
    path = parse_path(fault.path)
    selectors = dict(selector_lists(spec)).get(path[:-1])
    if selectors and isinstance(path[-1], int):
        return selectors[path[-1]].op is None
    return "input_sets" in path or (bool(spec.profiles[1:]) and fault.code == "no-effect")


def _of_backend(spec: CompileSpec, launches: Sequence[Launch]) -> Iterator[Outcome]:
    total, compiled, groups = map(sum, zip(*(each.share for each in launches), strict=True))
    notes = [f"{compiled:,} of {count_of(total, 'operator')} in {count_of(groups, 'group')}"]
    notes += (note for each in launches for note in each.runner.report["backend"].note.split("; ")[1:])
    if groups or spec.backend == "eager":
        yield Outcome(("backend",), spec.backend, "changed", "; ".join(dict.fromkeys(notes)))
    else:
        yield Outcome(("backend",), "eager", "read-back", "the plan leaves every operator out")


def _of_graph(spec: CompileSpec, site: Site, launch: Launch) -> Iterator[Outcome]:
    """Gives the outcomes of the settings that its launch was given, in the terms of the user's spec."""
    given, own = spec.for_profile(site.profile), launch.spec
    for each in outcomes_of(launch.runner.report):
        path, each = each.path, dataclasses.replace(each, request=())
        if path[0] in ("backend", "lazy", "model", "profiles", "axes", "glow") or isinstance(path[-1], int):
            continue
        if path in SELECTOR_LISTS and given.value_in_force(None, *map(str, path)):
            if own.value_in_force(None, *map(str, path)):
                yield dataclasses.replace(each, actual=each.actual or [], idle=_NO_MATCH)
        elif path == OUTPUTS and given.verify.outputs:
            if named := [pattern for pattern, found in (site.outputs or {}).items() if found]:
                yield dataclasses.replace(each, actual=named, idle="it has named no output so far")
        elif path == ACTIVATIONS and own.quantization.activations != given.quantization.activations:
            if each.evidence:
                yield Outcome(
                    path,
                    own.quantization.activations,
                    "read-back",
                    "no batch of calibration reached one graph",
                )
        elif path == CALIBRATION and given.quantization.calibration:
            if own.quantization.calibration:
                yield dataclasses.replace(each, actual=given.quantization.calibration)
        elif path not in (MASK, SKIP) or own.value_in_force(None, *path) == given.value_in_force(None, *path):
            yield each
