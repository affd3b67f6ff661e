"""Functions for a program that reads a spec, but compiles and runs the model by itself."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from compilespec.api.sources import spec_of, with_model
from compilespec.core.declare.classes import untracked
from compilespec.core.diagnostics import SpecError, raise_or_warn
from compilespec.core.files import StrPath
from compilespec.core.settings import locate, located
from compilespec.core.tracking.reads import hand_over, report_into
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import Fusion
from compilespec.spec.selectors import Selector

if TYPE_CHECKING:
    from compilespec.model.graph import Node
    from compilespec.model.plan import Plan

Selectors = Iterable[Selector | str | Mapping[str, str]]


def select(selectors: Selectors | Selector | str | Mapping[str, str], model: Any) -> "list[Node]":
    """Find the operators that any of the selectors matches. Each has a `name`, a `target` and `modules`.

    `model` is a .pt2 or ONNX file, an ExportedProgram, or an fx.GraphModule from export, Dynamo or
    AOTAutograd. A selector that matches nothing is reported as `validate` reports it.
    """
    from compilespec.graphs import description_of
    from compilespec.model.checks.selectors import selector_faults
    from compilespec.model.graph import callers_of
    from compilespec.spec.rules.selectors import names
    from compilespec.spec.selectors import matcher

    is_one = isinstance(selectors, Selector | str | Mapping)
    listed: Any = [untracked(selectors)] if is_one else list(map(untracked, untracked(selectors)))
    try:
        spec = CompileSpec(backend="eager", fusion=Fusion(blocklist=listed))
    except SpecError as refusal:
        raise SpecError(map(_of_selectors, refusal.diagnostics)) from None
    raise_or_warn(map(_of_selectors, names(spec)))
    described = description_of(model)
    raise_or_warn(selector_faults(spec.fusion.blocklist, described, ("selectors",)))
    hand_over(selectors, "select")
    matching = matcher(spec.fusion.blocklist)
    return callers_of(node for _, node in described.graph.walk() if matching(node))


def _of_selectors(fault: Any) -> Any:
    return dataclasses.replace(fault, path="selectors" + fault.path.partition("blocklist")[2])


def plan(
    spec: CompileSpec | StrPath,
    model: Any = None,
    *,
    profile: str | int | None = None,
    supports: "Callable[[Node], bool] | None" = None,
) -> "Plan":
    """Work out which operators the backend compiles, in `groups`, and why each other is `left_out`.

    `model` is as for `select`, or a module that the spec has input sets for. `supports(operator)` says which
    operators your own compiler takes, and with it the spec may name any backend.
    """
    from compilespec.compiler.check import Checked
    from compilespec.compiler.check.outcomes import planned
    from compilespec.graphs import description_of, is_graph_module
    from compilespec.model.plan import of_callers

    given = spec_of(spec).for_profile(profile)
    spec, model = with_model(given, model)
    with located(spec):
        checked = Checked(spec, "plan", supports=supports)
        checked.read_model(description_of(model) if is_graph_module(model) else model)
    raise_or_warn(locate(spec, checked.diagnostics))
    assert checked.plan is not None and checked.program is not None  # or there was an error
    outcomes = list(planned(spec.fusion, checked.plan, checked.program.model))
    report_into(given, lambda: outcomes)
    return of_callers(checked.plan)


def native_options(
    spec: CompileSpec | StrPath, *, profile: str | int | None = None, device: str | None = None
) -> dict[str, Any]:
    """Give the keyword arguments for `InferenceSession`, `Core.compile_model` or `torch.compile`.

    They are those that `launch` would use. A spec whose profiles differ needs `profile`, a name or a
    position, and one with several devices needs `device`.
    """
    from compilespec.runtime.backends import native

    given = spec_of(spec)
    given = given.for_profile(native.only_profile(untracked(given)) if profile is None else profile)
    with located(untracked(given)):
        keywords, outcomes = native.native_options(untracked(given), device)
    report_into(given, lambda: outcomes)
    return keywords
