"""Finds every problem in a spec."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, Unpack

from compilespec.api.sources import spec_file
from compilespec.core.declare.classes import untracked
from compilespec.core.diagnostics import Diagnostic, SpecError
from compilespec.core.files import StrPath
from compilespec.core.limits import until_too_many
from compilespec.core.load.building import own_rules, run_rules
from compilespec.core.load.layers import LoadOptions, Overrides, Variables, read_settings
from compilespec.core.load.provenance import source_of
from compilespec.core.settings import locate
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import is_build

T = TypeVar("T")
_MOST_OPEN = 100  # models; an archive keeps its file open


def validate(
    spec: Any,
    model: Any = None,
    *,
    host: bool = False,
    overrides: Overrides = (),
    cls: type = CompileSpec,
    env_prefix: str | None = None,
    env: Variables | None = None,
    interpolate: bool = False,
) -> list[Diagnostic]:
    """Check a spec, a file or a folder against its backend and `model`, and return the errors and warnings.

    `model` is a .pt2 or ONNX file, an ExportedProgram or a build, and by default the one that the spec names.
    `host` also checks this machine's packages and devices. The other arguments are those of `load`, and apply
    to a file and to each spec in a folder. Bad input raises nothing.
    """
    validator = Validator(
        model, host, cls, overrides=overrides, env_prefix=env_prefix, env=env, interpolate=interpolate
    )
    spec = untracked(spec)
    if spec is not None and not isinstance(spec, str | os.PathLike):
        if overrides or env_prefix is not None or env is not None or interpolate:
            raise TypeError("overrides, variables and interpolation apply to a file; pass them to load()")
        return [*source_of(spec).warnings, *locate(spec, validator.rules(spec))]
    if spec is None or not os.path.isdir(spec):  # noqa: PTH112 (Path's version raises)
        return validator.check_file(spec)[1]
    import logging

    from compilespec.api.repository import Repository

    repository = Repository(cls)
    repository.add([os.fspath(spec)])
    found = [each for verdict in repository.verdicts(validator.check_file) for each in verdict.diagnostics]
    for name, why in repository.skipped.items():
        logging.getLogger(__name__).info("skipped %s: %s", name, why)
    return list(dict.fromkeys(found))


class Validator:
    """Checks any number of specs, and reads each model once."""

    def __init__(
        self, model: Any, host: bool, cls: type, ignored: Collection[str] = (), **options: Unpack[LoadOptions]
    ) -> None:
        self._model, self._host, self._cls, self._ignored = model, host, cls, ignored
        if not isinstance(overrides := options.get("overrides", ()), str | Mapping):
            options["overrides"] = list(overrides)  # An iterator would serve only the first file.
        self._options = options
        self._open: dict[str, Any] = {}  # by real path, the last one used last

    def check_file(self, path: StrPath | None) -> tuple[Any, list[Diagnostic]]:
        """Checks a file. An error that stops it from loading is never ignored, or any file would pass."""
        try:
            settings, found = read_settings(self._cls, spec_file(path), rules=self.rules, **self._options)
        except SpecError as refused:
            return None, refused.diagnostics
        return settings, [
            each for each in found if each.severity == "error" or each.code not in self._ignored
        ]

    def rules(self, settings: Any) -> Iterable[Diagnostic]:
        found = run_rules(settings, self._rules_of)
        return dict.fromkeys(until_too_many(each for each in found if each.code not in self._ignored))

    def _rules_of(self, section: Any) -> Iterable[Diagnostic]:
        if not isinstance(section, CompileSpec):
            return own_rules(section)
        model: Any = section.model if self._model is None else self._model
        if is_build(model):
            from compilespec.runtime.builds.folder import Folder
            from compilespec.runtime.builds.overrides import OverrideCheck

            try:
                return OverrideCheck(section, self._opened(model, Folder), self._host).diagnostics
            except SpecError as refusal:
                return refusal.diagnostics
        from compilespec.compiler.check import SharedModel, check
        from compilespec.model.readers.opening import format_of

        is_file = isinstance(model, str | os.PathLike) and os.path.isfile(model)  # noqa: PTH113
        shared = (
            self._opened(model, SharedModel) if is_file else None if model is None else SharedModel(model)
        )
        return check(section, shared, "validate", format_of(model) if self._host else None).diagnostics

    def _opened(self, path: StrPath, opener: Callable[[StrPath], T]) -> T:
        real = os.path.realpath(path)
        opened: T = self._open.pop(real, None) or opener(path)
        self._open[real] = opened
        if len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]
        return opened
