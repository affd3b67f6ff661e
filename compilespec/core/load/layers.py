"""Reading the layers of a settings object: files, environment variables and overrides."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, TypeVar

from compilespec.core.declare.forms import Section
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import Diagnostic, SpecError, has_errors
from compilespec.core.files import StrPath
from compilespec.core.load.building import Rules, build, run_rules
from compilespec.core.load.extending import Files
from compilespec.core.load.origins import Layer, Source
from compilespec.core.text.parsed import MISSING
from compilespec.core.text.text_file import TextFile

S = TypeVar("S")
Overrides = Iterable[str] | Mapping[str, Any]
Variables = Mapping[str, str | None]


class LoadOptions(TypedDict, total=False):
    """What `load` takes beside a file and its class."""

    overrides: Overrides
    env_prefix: str | None
    env: Variables | None
    interpolate: bool


def read_settings(
    cls: type[S],
    file: StrPath | TextFile | None,
    *,
    overrides: Overrides = (),
    env_prefix: str | None = None,
    env: Variables | None = None,
    interpolate: bool = False,
    rules: Rules = run_rules,
    defer_rules: bool = False,
) -> tuple[S | None, list[Diagnostic]]:
    """Loads every layer. Returns the settings or None, and the diagnostics. Bad input raises nothing."""
    if env is not None and env_prefix is None and not interpolate:
        raise TypeError("nothing would read env: give env_prefix too, or interpolate=True")
    if not isinstance(overrides, Mapping):
        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    variables = None if env is None else {name: str(text) for name, text in env.items() if text is not None}
    section = section_of(cls)
    files = Files(section, interpolate=interpolate)
    try:
        if file is not None:
            file = file if isinstance(file, TextFile) else files.read(file)
        if section.is_foreign:
            return _read_foreign(section, file, is_layered=bool(overrides or env_prefix or interpolate))
        if file is not None:
            files.add(file)
    except SpecError as refused:
        return None, _revised(section, None, files.diagnostics + refused.diagnostics)

    merger, found = files.merger, files.diagnostics
    if overrides or env_prefix is not None:
        from compilespec.core.load.overrides import apply_environment, apply_overrides

        if env_prefix is not None:
            found += apply_environment(
                merger, section, env_prefix, os.environ if variables is None else variables
            )
        found += apply_overrides(merger, section, overrides)
    source, resolving = merger.source(), None
    texts = (layer.file.text for layer in source.layers if layer.file)
    if (
        interpolate
        or section.form.holds("templates")
        or any("${" in text or MISSING in text for text in texts)
    ):
        from compilespec.core.load.interpolation import interpolated, left_as_text

        resolving = interpolated(section.form, source, variables) if interpolate else None
        found += resolving.faults if resolving else left_as_text(section.form, source)
    source = resolving.source if resolving else source
    found = _revised(section, source, found)
    source = dataclasses.replace(source, warnings=tuple(found)) if found else source
    settings, faults = build(section, source, rules, defer_rules and not has_errors(found))
    found = _revised(section, source, found)  # whose files now know their secrets
    found += resolving.outdated(section.form, settings) if resolving and settings is not None else ()
    if has_errors(found):
        told = {each.path for each in resolving.faults} if resolving else set()
        return None, found + [each for each in faults if each.severity == "error" and each.path not in told]
    return settings, found + faults


def _revised(section: Section, source: Source | None, found: list[Diagnostic]) -> list[Diagnostic]:
    if not found or not section.form.holds("typed maps"):
        return found
    from compilespec.core.load.typed_maps import revised_diagnostics

    return revised_diagnostics(section, source, found)


def _read_foreign(section: Section, file: TextFile | None, is_layered: bool) -> tuple[Any, list[Diagnostic]]:
    if file is None or is_layered:
        raise TypeError(f"{section.cls.__name__} is read from one file, with no overrides or variables")
    data, duplicates = file.parse()
    settings, found = section.cls._decode(data)
    return None if duplicates else settings, duplicates + Layer(file.name, file=file).place_all(found)
