"""A dump from start to end: every check, then the passes, the report and the file."""

from typing import Any

from compilespec.core.diagnostics import Diagnostic, SpecError, has_errors, raise_or_warn
from compilespec.core.settings import locate
from compilespec.runtime.dump.request import Request, check_request, with_model_checks
from compilespec.runtime.input_sets import input_sets_of
from compilespec.runtime.missing_weights import check_sources
from compilespec.runtime.report import Report
from compilespec.runtime.runner import located
from compilespec.runtime.source import Source, is_module, open_source


def run(request: Request, model: Any, strict: bool) -> Report:
    spec = request.spec
    with located(spec):
        found = check_request(request, model)
        source = _open(request, model, found)
        found = with_model_checks(request, source.model, found)
        found += check_sources(source.model, lambda weight: weight.type.device == "meta")
        if has_errors(found):
            raise_or_warn(found, strict)

        from compilespec.runtime.dump.reporting import file_row, make_report
        from compilespec.runtime.dump.writing import freeze, write

        profile = request.profile_index()
        choices = [each for each in input_sets_of(spec, source.model) if each.profile == profile]
        frozen = freeze(request, choices[request.input_set], source.program)
        report, warnings = make_report(frozen)
        explained = {each.path for each in found if each.path}
        raise_or_warn(locate(spec, found + [each for each in warnings if each.path not in explained]), strict)
        return Report((*report, file_row(request, write(frozen))))


def _open(request: Request, model: Any, found: list[Diagnostic]) -> Source:
    if is_module(model) and has_errors(found):
        raise SpecError(found)  # before tracing, which is slow
    try:
        if is_module(model):
            from compilespec.runtime.tracing import trace_for

            model = trace_for(model, request.spec)
        return open_source(model)
    except SpecError as refusal:
        raise SpecError([*found, *refusal.diagnostics]) from refusal.__cause__
