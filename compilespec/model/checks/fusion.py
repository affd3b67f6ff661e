"""The fusion settings against the model's operators."""

from __future__ import annotations

from collections.abc import Iterator

from compilespec.core.diagnostics import Diagnostic, error, warning
from compilespec.model.graph import Model
from compilespec.model.plan import Plan
from compilespec.model.wording import FALLBACK_NAMES, count_of
from compilespec.spec.compile_spec import CompileSpec


def indices(spec: CompileSpec, model: Model, plan: Plan) -> Iterator[Diagnostic]:
    fusion, count = spec.fusion, len(model.graph.operators)
    has = f"the model has {count_of(count, 'operator')}, numbered from 0"
    if fusion.start_index and fusion.start_index >= count:
        message = f"start_index {fusion.start_index} is past the end, so nothing would be compiled: {has}"
        yield error(
            "index-past-end", message, ("fusion", "start_index"), hint=f"write a number below {count}"
        )
        return
    if fusion.end_index is not None and fusion.end_index > count:
        message = f"end_index {fusion.end_index} is past the end, so it has no effect: {has}"
        yield warning("index-past-end", message, ("fusion", "end_index"), hint="lower it, or remove it")

    causes = [reason for reason in plan.left_out.values() if reason.path[:1] == ("fusion",)]
    if causes and not plan.groups:
        cause = next((reason for reason in causes if reason.code == "min-group-size"), causes[0])
        rest = FALLBACK_NAMES[model.format]
        message = f"these settings leave nothing to compile, so {rest} would run the whole model"
        yield warning(
            "nothing-compiled", message, cause.path, hint="`compilespec plan` gives each operator's reason"
        )
