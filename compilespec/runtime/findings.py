"""Turns what a launch did into the rows of its report. A new setting gets its row here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compilespec.core.declare.dynamic import plain
from compilespec.core.keypath import KeyPath
from compilespec.model.graph import Model, Node
from compilespec.model.plan import Plan
from compilespec.model.wording import count_of
from compilespec.runtime.replica import Stage
from compilespec.runtime.report import Report, Row, Status, merged_report, setting_row
from compilespec.runtime.variant import Variant
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.sections import OVERRIDABLE
from compilespec.spec.selectors import Selector

_SIXTEEN_BIT = {"float16", "bfloat16"}


def make_report(
    spec: CompileSpec, model: Model, plan: Plan, variants: Sequence[Variant], is_lazy: bool
) -> Report:
    findings = [_Findings(spec, model, variant) for variant in variants]
    rows = [_backend_row(spec, plan, variants)]
    rows += [row for each in findings for row in (*each.options(), *each.placement())]
    rows.append(_lazy_row(spec, is_lazy))
    rows.append(_tolerance_row(spec, variants))
    rows += [row for each in findings for row in each.precision()]
    rows += _fusion_rows(spec, model, plan)
    rows += [row for each in findings for row in (each.input_set(), *each.glow())]
    rows += _overridden_rows(spec)
    return merged_report(rows)


def _overridden_rows(spec: CompileSpec) -> Iterator[Row]:
    """A value at the top that no profile ends up with."""
    defaults, profiles = CompileSpec(backend=spec.backend), range(len(spec.profiles))
    for path in OVERRIDABLE if profiles else ():
        value = spec.value_in_force(None, *path)
        others = [
            defaults.value_in_force(None, *path),
            *(spec.value_in_force(each, *path) for each in profiles),
        ]
        if value not in others:
            yield setting_row(path, value, None, "no-effect", "every profile overrides it")


def _applied(path: KeyPath, value: Any, note: str = "") -> Row:
    return setting_row(path, value, value, "confirmed", note)


def _backend_row(spec: CompileSpec, plan: Plan, variants: Sequence[Variant]) -> Row:
    total = len(plan.graph.operators)
    if total and not plan.groups and spec.backend != "eager":
        return setting_row(
            ("backend",), spec.backend, "eager", "substituted", "the plan leaves every operator out"
        )
    compiled = total - len(plan.left_out)
    note = f"{compiled} of {count_of(total, 'operator')} in {count_of(len(plan.groups), 'group')}"
    if not any(variant.replicas for variant in variants):
        return setting_row(("backend",), spec.backend, None, "pending", note)
    uses = sorted({variant.cache_use for variant in variants} - {""})
    return _applied(("backend",), spec.backend, ", ".join([note, *uses[:1]]))


def _lazy_row(spec: CompileSpec, is_lazy: bool) -> Row:
    if is_lazy == spec.lazy:
        return _applied(("lazy",), spec.lazy)
    note = "with no input set, an nn.Module cannot be traced before its first call"
    return setting_row(("lazy",), spec.lazy, is_lazy, "substituted", note)


def _tolerance_row(spec: CompileSpec, variants: Sequence[Variant]) -> Row:
    if spec.tolerance is None:
        return _applied(("tolerance",), None)
    errors = [variant.error for variant in variants if variant.error is not None]
    if not errors:
        return setting_row(("tolerance",), spec.tolerance, None, "pending", "checked on the first call")
    note = "the error measured" + (
        f", on {len(errors)} of {len(variants)} input sets" if len(variants) > 1 else ""
    )
    return setting_row(("tolerance",), spec.tolerance, float(f"{max(errors):.3g}"), "confirmed", note)


def _fusion_rows(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Row]:
    def left_out(setting: str) -> str:
        count = sum(reason.path[1:2] == (setting,) for reason in plan.left_out.values())
        return f"{count_of(count, 'operator')} left to torch" if count else ""

    fusion = spec.fusion
    yield from _selector_rows(("fusion", "blocklist"), fusion.blocklist, model, left_out("blocklist"))
    for setting in ("min_group_size", "max_group_size", "start_index", "end_index"):
        yield _applied(("fusion", setting), getattr(fusion, setting), left_out(setting))


def _selector_rows(path: KeyPath, selectors: Sequence[Selector], model: Model, note: str) -> Iterator[Row]:
    """One row for the list, and one more for each entry that selects nothing."""
    operators = _operators(model)
    matching = [selector for selector in selectors if any(map(selector.matches, operators))]
    if matching or not selectors:
        yield setting_row(path, selectors, tuple(matching), "confirmed", note)
    for index, selector in enumerate(selectors):
        if selector not in matching:
            yield setting_row(
                (*path, index), selector, None, "no-effect", "it selects no operator of this model"
            )


def _operators(model: Model) -> list[Node]:
    return [node for _, node in model.graph.walk()]


@dataclass
class _Findings:
    """The settings that a profile may override, as they are in force for one input set."""

    spec: CompileSpec
    model: Model
    variant: Variant

    def _path(self, *path: str) -> KeyPath:
        return self.spec.path_in_force(self.variant.input_set.profile, *path)

    @property
    def _stages(self) -> list[Stage]:
        return [stage for replica in self.variant.replicas for stage in replica.stages]

    @property
    def _groups(self) -> list[Stage]:
        return [stage for stage in self._stages if stage.piece.compiled]

    def options(self) -> Iterator[Row]:
        options = self.variant.spec.backend_options
        if not options:
            yield _applied(self._path("backend_options"), options)
        for name, value in options.items():
            path, value = self._path("backend_options", name), plain(value)
            if not self.variant.replicas:
                yield setting_row(path, value, None, "pending")
            elif not self._groups:
                yield setting_row(path, value, None, "no-effect", "the backend compiles nothing")
            for compiled in (stage.compiled for stage in self._groups):
                if name in compiled.idle_options:
                    yield setting_row(path, value, None, "no-effect", compiled.idle_options[name])
                elif name not in compiled.options:
                    yield setting_row(path, value, None, "passed")
                else:
                    actual = plain(compiled.options[name])
                    yield setting_row(path, value, actual, "confirmed" if actual == value else "substituted")

    def placement(self) -> Iterator[Row]:
        variant = self.variant
        status: Status = "confirmed" if variant.replicas else "pending"
        is_readable = all(stage.compiled.device for stage in self._stages)
        note = "the best device present" if variant.devices != variant.spec.devices else ""
        yield setting_row(
            self._path("devices"),
            variant.spec.devices,
            variant.devices,
            status if is_readable else "passed",
            note,
        )
        copies = len(variant.replicas) // len(variant.devices)
        yield setting_row(self._path("replicas"), variant.spec.replicas, copies or None, status)

    def precision(self) -> Iterator[Row]:
        precision = self.variant.spec.precision
        yield self._compute_row()
        is_reduced = precision.compute != "float32"
        idle = f"precision.compute is {precision.compute}"
        for name, is_default, applies in (
            ("keep_io_types", precision.keep_io_types, is_reduced),
            ("clip", not precision.clip, precision.compute == "float16"),
        ):
            path, value = self._path("precision", name), getattr(precision, name)
            yield (
                _applied(path, value)
                if is_default or applies
                else setting_row(path, value, None, "no-effect", idle)
            )
        path, selectors = self._path("precision", "keep_fp32"), precision.keep_fp32
        if selectors and not is_reduced:
            yield setting_row(path, selectors, None, "no-effect", idle)
            return
        kept = sum(any(selector.matches(node) for selector in selectors) for node in _operators(self.model))
        yield from _selector_rows(
            path, selectors, self.model, f"{count_of(kept, 'operator')} kept" if kept else ""
        )

    def _compute_row(self) -> Row:
        path, compute = self._path("precision", "compute"), self.variant.spec.precision.compute
        if not self.variant.replicas:
            return setting_row(path, compute, None, "pending")
        for stage in self._stages:
            if stage.compiled.precision not in (None, stage.target.precision):
                who = self.spec.backend if stage.piece.compiled else "torch"
                note = f"{who} computes in {stage.compiled.precision} on {stage.target.device}"
                return setting_row(path, compute, stage.compiled.precision, "substituted", note)
        used = {name for stage in self._stages for name in stage.piece.float_types}
        if compute == "float32" and compute not in used and (traced := sorted(used & _SIXTEEN_BIT)):
            return setting_row(path, compute, traced[0], "substituted", "the model was traced in that type")
        if compute != "float32" and compute not in used:
            return setting_row(path, compute, None, "no-effect", "no float32 operator is left to convert")
        is_readable = all(stage.compiled.precision for stage in self._stages)
        return _applied(path, compute) if is_readable else setting_row(path, compute, None, "passed")

    def input_set(self) -> Row:
        input_set = self.variant.input_set
        profiles = self.variant.spec.profiles
        requested = str(input_set) if input_set.entries else None
        notes = [f"profile {profiles[0].name}"] if profiles and profiles[0].name else []
        notes += [] if input_set.entries else ["the model's own signature"]
        status: Status = "confirmed" if self.variant.replicas else "pending"
        return setting_row(input_set.path, requested, str(input_set), status, ", ".join(notes))

    def glow(self) -> Iterator[Row]:
        changed = self.variant.spec.glow.changed()
        if not changed:
            yield _applied(("glow",), {})
        for name, value in changed.items():
            yield setting_row(
                self._path("glow", name), value, None, "no-effect", f"it is Glow's, not {self.spec.backend}'s"
            )
