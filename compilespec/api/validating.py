"""Every fault of a spec."""

from collections.abc import Collection, Iterable
from typing import Any

from compilespec.api.sources import spec_file
from compilespec.core.diagnostics import Diagnostic, SpecError
from compilespec.core.files import StrPath
from compilespec.core.limits import until_too_many
from compilespec.core.load.building import run_rules
from compilespec.core.load.layers import Overrides, read_settings
from compilespec.core.settings import Settings, locate
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build


def validate(
    spec: Settings | StrPath,
    model: Any = None,
    *,
    host: bool = False,
    overrides: Overrides = (),
    cls: type[Settings] = CompileSpec,
) -> list[Diagnostic]:
    """Everything that is wrong with a spec, or a spec file: alone, for its backend, and for `model`.

    `model` is a .pt2 or ONNX file, an ExportedProgram or a build, and by default the one that the spec names.
    `host` also checks this machine's packages and devices. `overrides` and `cls` apply to a file. Bad input
    raises nothing.
    """
    return validate_ignoring((), spec, model, host, overrides, cls)


def validate_ignoring(
    codes: Collection[str],
    spec: Settings | StrPath,
    model: Any,
    host: bool,
    overrides: Overrides,
    cls: type[Settings],
) -> list[Diagnostic]:
    """Not public. An error that leaves no settings to check is never ignored, or any file would pass."""

    def rules(settings: Settings) -> Iterable[Diagnostic]:
        return dict.fromkeys(
            until_too_many(each for each in run_rules(settings, rules_of) if each.code not in codes)
        )

    def rules_of(section: Settings) -> Iterable[Diagnostic]:
        if not isinstance(section, CompileSpec):
            return section.check()
        named: Any = section.model if model is None else model
        if is_build(named):
            from compilespec.runtime.builds.overriding import check_build

            return check_build(section, named, host)
        from compilespec.runtime.check import check

        return check(section, named, "validate", host=host).diagnostics

    if isinstance(spec, Settings):
        if overrides:
            raise TypeError("overrides apply to a file; pass them to load()")
        return [*spec._source.warnings, *locate(spec, rules(spec))]
    try:
        found = read_settings(cls, spec_file(spec), overrides=overrides, rules=rules)[1]
    except SpecError as refused:
        return refused.diagnostics
    return [each for each in found if each.severity == "error" or each.code not in codes]
