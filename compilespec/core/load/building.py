"""From merged plain data to a checked settings object."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import pydantic

from compilespec.core import limits
from compilespec.core.declare.dynamic import parts_of, section_for, unrooted
from compilespec.core.declare.forms import Form, Mark, Section, fields_holding
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, quoted, under
from compilespec.core.frozen_map import freeze
from compilespec.core.keypath import KeyPath, edited, parse_path, value_at
from compilespec.core.load.checking.salvage import independent_faults
from compilespec.core.load.checking.validation import validated
from compilespec.core.load.defaults import with_defaults
from compilespec.core.load.merging import Merger, as_data
from compilespec.core.load.migrating.migration import migrated
from compilespec.core.load.origins import Layer, Mount, Source
from compilespec.core.load.provenance import remember

if TYPE_CHECKING:
    from compilespec.core.text.text_file import TextFile

Rules = Callable[[Any], Iterable[Diagnostic]]


def build_from_data(section: Section, data: Any, rules: Rules | None = None) -> tuple[Any, list[Diagnostic]]:
    limits.check_size(data)
    if section.is_foreign:
        return section.cls._decode(data)  # type: ignore[no-any-return]
    if not isinstance(data, Mapping):
        return None, [error("wrong-type", f"expected a mapping of settings, got {quoted(data)}")]
    layer, warnings = migrated_layer(section, as_data(data), None)
    merger = Merger(section)
    merger.add(layer)
    settings, faults = build(section, merger.source(warnings), rules)
    return settings, warnings + faults


def migrated_layer(
    section: Section, data: dict[str, Any], file: "TextFile | None", mount: Mount | None = None
) -> tuple[Layer, list[Diagnostic]]:
    as_written = Layer(file.name if file else None, file=file, mount=mount)
    try:
        document = migrated(
            section, data, not file or file.has_hyphenated_key or section.form.holds("aliased")
        )
    except SpecError as refused:
        raise SpecError(as_written.place_all(refused.diagnostics)) from refused.__cause__
    if file is not None and file.public_words is not None:
        from compilespec.core.load.secrecy import public_words

        file.public_words = public_words(section, document.data, data)
    version = None if section.bc_version is None else section.version_of(data)
    layer = dataclasses.replace(as_written, document=document, bc_version=version)
    return layer, as_written.place_all(document._warnings)


def build(
    section: Section, source: Source, rules: Rules | None = None, defer_rules: bool = False
) -> tuple[Any, list[Diagnostic]]:
    """Builds the settings, or None if a type or range is wrong, and lists every diagnostic.

    With `defer_rules` the caller runs them, unless there are no settings to run them on.
    """
    settings, faults, of_maps = None, _faults_of_huge_document(section, source), list[Diagnostic]()
    documents = (
        source.data,
        *(each.document.data for each in source.layers[: None if source.assignments else -1]),
    )
    if not faults and any(any(typed_maps_in(section.form, each)) for each in documents):
        from compilespec.core.load.typed_maps import with_typed_maps

        source, of_maps = with_typed_maps(section, source)
    if not faults:
        settings, faults, data = validated(section.form, resolved(section, source), source)
        settings, faults = None if has_errors(of_maps) else settings, of_maps + faults
    if settings is not None:
        faults = source.locate(faults[: limits.MAX_DIAGNOSTICS + 1])
        source = dataclasses.replace(source, warnings=(*source.warnings, *faults)) if faults else source
        _remember(settings, source, data)
        faults += limits.until_too_many(rules(settings)) if rules and not defer_rules else ()
    elif rules is not None and faults[-1].code != "over-limit" and len(faults) <= limits.MAX_DIAGNOSTICS:
        faults += independent_faults(data, _errors(faults), functools.partial(_rules_on_data, section, rules))
    if len(faults) > limits.MAX_DIAGNOSTICS:
        worst_first = sorted(faults, key=lambda fault: fault.severity)
        more = dataclasses.replace(limits.MORE_FAULTS, severity=worst_first[limits.MAX_DIAGNOSTICS].severity)
        faults = [*worst_first[: limits.MAX_DIAGNOSTICS], more]
    if faults and section.form.holds("secret"):
        from compilespec.core.load.secrecy import without_secrets

        faults = without_secrets(faults, section.form, source.data)
    return settings, source.locate(faults)


def resolved(section: Section, source: Source) -> Any:
    """The merged data, with no key that is blank or reset, and with each relative path made whole."""
    data = with_defaults(source.data, section.form)
    whole = {}
    for path, inner in typed_maps_in(section.form, source.data) if source.parts else ():
        if path in source.parts:
            own = resolved(inner, dataclasses.replace(source.parts[path], data=value_at(source.data, path)))
            with contextlib.suppress(ValueError):  # Validation says what no map can hold.
                own = freeze(own, keeps_nulls=True)
            whole[path] = own
    for path, form, value in section.form.places(data, "path"):
        layer = source.giver(path) if source.origin(path) else None  # An old default is still a default.
        text = str(value) if isinstance(value, PurePath) else value  # A migration may have made a path of it.
        if layer and layer.file and isinstance(text, str) and reads_as_path(form, text):
            # A file written on Windows must still find its neighbours elsewhere.
            given = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111
            whole[path] = os.path.normpath(Path(layer.file.name).parent.resolve() / given)
    return edited(data, whole)


def reads_as_path(form: Form, text: str) -> bool:
    try:
        return "path" in form.marks and isinstance(form.adapter.validate_python([text])[0], Path)
    except pydantic.ValidationError:  # A validator may want the file to exist.
        return True


def own_rules(settings: Any) -> Iterable[Diagnostic]:
    """Runs the object's `check`. That of a user's class may raise, or return anything."""
    section = section_of(type(settings))
    if section.is_own:
        return settings.check()  # type: ignore[no-any-return]
    try:
        found = settings.check() if section.has_rules else ()
        return [each for each in found if isinstance(each, Diagnostic)] if isinstance(found, Iterable) else ()
    except SpecError as refusal:
        return refusal.diagnostics
    except Exception as fault:  # As its constructor may.
        return [error("bad-value", str(fault) or type(fault).__name__)]


def run_rules(settings: Any, rules_of: Rules = own_rules) -> Iterator[Diagnostic]:
    for path, section in sections(settings, section_of(type(settings)).form, "rules"):
        yield from (under(path, diagnostic) for diagnostic in rules_of(section))


def _errors(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return [each for each in diagnostics if each.severity == "error"]


def _faults_of_huge_document(section: Section, source: Source) -> list[Diagnostic]:
    """Checks slices of a huge document first, as pydantic cannot stop at the thousandth fault."""
    texts = [layer.file.text for layer in source.layers if layer.file]
    size = sum(map(len, texts)) // 5 if texts else limits.size_of(source.data)  # roughly, in values
    windows = size // limits.MAX_FAULTS_EXPLAINED
    for index in range(windows):
        window = limits.window_of(source.data, index / windows, 2 * limits.MAX_DIAGNOSTICS + limits.MAX_DEPTH)
        window = resolved(section, dataclasses.replace(source, data=window))
        faults = _errors(validated(section.form, window, Source(()) if index else source).diagnostics)
        faults = [each for each in faults if each.code != "missing-key" or _is_absent(source.data, each)]
        if len(faults) > limits.MAX_DIAGNOSTICS // 2:
            if not index:
                return [*faults, limits.MORE_FAULTS]
            where = faults[0].path.partition("[")[0]  # A later window has its own numbering.
            return [
                error(
                    "over-limit", f"too many values are at fault to list, as in: {faults[0].message}", where
                )
            ]
    return []


def _is_absent(data: Any, fault: Diagnostic) -> bool:
    return value_at(data, parse_path(fault.path)) is None


def _rules_on_data(section: Section, rules: Rules, data: Any) -> Iterable[Diagnostic]:
    settings = validated(section.form, data, Source(())).value
    return () if settings is None else list(limits.until_too_many(rules(settings)))


def _remember(settings: Any, source: Source, data: Any) -> None:
    """Give the source to the root, and to each versioned object in it, which may be checked alone."""
    for path, each in sections(settings, section_of(type(settings)).form, "versioned"):
        if not path:
            remember(each, source, data)
        elif (written := value_at(source.data, path)) and isinstance(written, dict):  # Others may be shared.
            remember(each, dataclasses.replace(source, prefix=path, warnings=()), value_at(data, path))


def sections(value: Any, form: Form, mark: Mark, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The root, and the sections in it that have the mark."""
    value = unrooted(value)
    if section := section_for(value, form.of(value)):
        if mark in section.marks or not path:
            yield path, value
        for key, field in fields_holding(section, mark).items():
            yield from sections(getattr(value, field.attribute, None), field.form, mark, (*path, key))
    elif isinstance(value, set | frozenset):  # The file's order is lost, so a fault is the whole set's.
        yield from (found for entry in value for found in sections(entry, form.item or form, mark, path))
    else:
        for step, (entry, child) in parts_of(value, form).items():
            yield from sections(entry, child, mark, (*path, step))
