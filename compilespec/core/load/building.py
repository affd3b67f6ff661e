"""From merged plain data to a checked settings object."""

import dataclasses
import functools
import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, TypeVar

import pydantic

from compilespec.core import limits
from compilespec.core.declare.dynamic import key_text
from compilespec.core.declare.forms import (
    REQUIRED,
    Field,
    Form,
    Mark,
    Section,
    fields_holding,
    marks_of,
    per_class,
)
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under
from compilespec.core.keypath import KeyPath, edited, parse_path, value_at
from compilespec.core.load.merging import Merger
from compilespec.core.load.migration import migrated
from compilespec.core.load.origins import Layer, Source
from compilespec.core.load.salvage import independent_faults
from compilespec.core.text.parsed import BLANK

if TYPE_CHECKING:
    from compilespec.core.text.text_file import TextFile

S = TypeVar("S", bound=Section)
Rules = Callable[[S], Iterable[Diagnostic]]


def build_from_data(cls: type[S], data: Any) -> tuple[S | None, list[Diagnostic]]:
    limits.check_size(data)
    if cls.bc_version == 0:
        return cls._decode(data)
    if not isinstance(data, Mapping):
        return None, [error("wrong-type", f"expected a mapping of settings, got {quoted(data)}")]
    layer, warnings = migrated_layer(cls, as_data(data), None)
    merger = Merger(cls)
    merger.add(layer)
    settings, faults = build(cls, merger.source(warnings))
    return settings, warnings + faults


def as_data(value: Any, depth: int = 0) -> Any:
    """Any mapping as a dict, and another library's sequence as a list."""
    if depth > limits.MAX_DEPTH:
        raise SpecError(limits.TOO_DEEP)
    if isinstance(value, Mapping) and value is not BLANK:
        return {key: as_data(item, depth + 1) for key, item in value.items()}
    if type(value) is tuple or (isinstance(value, Sequence) and not isinstance(value, tuple | str | bytes)):
        items = [as_data(item, depth + 1) for item in value]
        return tuple(items) if type(value) is tuple else items
    return value


def migrated_layer(
    cls: type[Section], data: dict[str, Any], file: "TextFile | None"
) -> tuple[Layer, list[Diagnostic]]:
    as_written = Layer(file.name if file else None, file=file)
    try:
        document = migrated(cls, data)
    except SpecError as refused:
        raise SpecError(as_written.place_all(refused.diagnostics)) from refused.__cause__
    if file is not None and file.public_words is not None:
        from compilespec.core.load.secrecy import public_words

        file.public_words = public_words(cls, document.data, data)
    version = None if cls.bc_version is None else cls.version_of(data)
    layer = dataclasses.replace(as_written, document=document, bc_version=version)
    return layer, as_written.place_all(document._warnings)


def build(
    cls: type[S], source: Source, rules: Rules[S] | None = None, defer_rules: bool = False
) -> tuple[S | None, list[Diagnostic]]:
    """The settings, unless a type or range is at fault, and everything that there is to report.

    With `defer_rules` the caller runs them, unless there are no settings to run them on.
    """
    settings, faults = None, _mass_faults(cls, source)
    if not faults:
        data = resolved(cls, source)
        settings, faults = validate_types(cls, data, source)
    if settings is not None:
        faults = source.locate(
            itertools.islice(lenient_readings(cls, data, source), limits.MAX_DIAGNOSTICS + 1)
        )
        _remember(settings, dataclasses.replace(source, warnings=(*source.warnings, *faults)))
        faults += limits.until_too_many(rules(settings)) if rules and not defer_rules else ()
    elif rules is not None and faults[-1].code != "over-limit" and len(faults) <= limits.MAX_DIAGNOSTICS:
        faults += independent_faults(data, faults, functools.partial(_rules_on_data, cls, rules))
    if len(faults) > limits.MAX_DIAGNOSTICS:
        worst_first = sorted(faults, key=lambda fault: fault.severity)
        more = dataclasses.replace(limits.MORE_FAULTS, severity=worst_first[limits.MAX_DIAGNOSTICS].severity)
        faults = [*worst_first[: limits.MAX_DIAGNOSTICS], more]
    return settings, source.locate(faults)


def resolved(cls: type[Section], source: Source) -> Any:
    """The merged data, with no key that is blank or reset, and with each relative path made whole."""
    data = _with_defaults(source.data, cls._form, REQUIRED)
    whole = {}
    for path, form, value in cls._form.places(data, "path"):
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


def validate_types(cls: type[S], data: Any, source: Source) -> tuple[S | None, list[Diagnostic]]:
    try:
        return _typed(cls, data), []
    except pydantic.ValidationError as failure:
        from compilespec.core.load.type_faults import explain

        return None, explain(failure, cls._form, data, source)


def lenient_readings(cls: type[Section], data: Any, source: Source) -> Iterator[Diagnostic]:
    """A warning for each value in valid data that a lax type took, and that an exact one would refuse."""
    if cls._form.holds("lax"):
        from compilespec.core.load.leniency import coercions

        yield from coercions(cls._form, data, source)


def run_rules(
    settings: Section, rules_of: Callable[[Any], Iterable[Diagnostic]] = operator.methodcaller("check")
) -> Iterator[Diagnostic]:
    for path, section in sections(settings, "rules"):
        yield from (under(path, diagnostic) for diagnostic in rules_of(section))


def _mass_faults(cls: type[Section], source: Source) -> list[Diagnostic]:
    """pydantic cannot stop at the thousandth fault, so windows of a huge document are tried first."""
    texts = [layer.file.text for layer in source.layers if layer.file]
    size = sum(map(len, texts)) // 5 if texts else limits.size_of(source.data)  # roughly, in values
    windows = size // limits.MAX_FAULTS_EXPLAINED
    for index in range(windows):
        window = limits.window_of(source.data, index / windows, 2 * limits.MAX_DIAGNOSTICS + limits.MAX_DEPTH)
        window = resolved(cls, dataclasses.replace(source, data=window))
        faults = validate_types(cls, window, Source(()) if index else source)[1]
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


def _rules_on_data(cls: type[S], rules: Rules[S], data: Any) -> Iterable[Diagnostic]:
    try:
        return list(limits.until_too_many(rules(_typed(cls, data))))
    except pydantic.ValidationError:
        return ()


def _typed(cls: type[S], data: Any) -> S:
    settings: S = vars(cls)["__pydantic_validator__"].validate_python(data)
    return settings


def _with_defaults(value: Any, form: Form, default: Any) -> Any:
    """Drop the keys that are blank or reset, so that their defaults apply."""
    if form.members or form.variants:
        form = form.of(value, default)
    section, item = form.section, form.item
    if section is not None and isinstance(value, dict):
        # A section's default may be an instance with values of its own, which the absent keys keep.
        baseline = _by_key(default) if default is not REQUIRED and isinstance(default, section) else {}
        result = baseline | value
        for key, entry in value.items():
            if entry is None or entry is BLANK:
                field = section._fields.get(key)
                if field is not None and (entry is BLANK or not field.form.nullable):
                    del result[key]
                    result.update({key: baseline[key]} if baseline else {})
        for key, field in _containers(section):
            if value.get(key) is not None and value[key] is not BLANK:
                result[key] = _with_defaults(value[key], field.form, baseline.get(key, field.default))
        return result
    if form.kind == "map" and item is not None and isinstance(value, dict):
        keeps_nulls = "nulls" in form.marks
        given = (
            (k, entry)
            for k, entry in value.items()
            if entry is not BLANK and (entry is not None or keeps_nulls)
        )
        return {key: _with_defaults(entry, item, REQUIRED) for key, entry in given}
    if form.kind == "list" and isinstance(value, list | tuple):
        if item is not None:
            return [_with_defaults(entry, item, REQUIRED) for entry in value]
        return [_with_defaults(*pair, REQUIRED) for pair in zip(value, form.items, strict=False)] + [
            *value[len(form.items) :]
        ]
    return value


def _by_key(settings: Section) -> dict[str, Any]:
    return {key: getattr(settings, field.attribute) for key, field in settings._fields.items()}


@per_class
def _containers(cls: type[Section]) -> list[tuple[str, Field]]:
    """The fields whose values can have keys somewhere inside."""
    fields = cls._fields.items()
    return [
        (key, field)
        for key, field in fields
        if any(part.kind in ("section", "map") for part in field.form.parts())
    ]


def _remember(settings: Section, source: Source) -> None:
    """Give the source to the root, and to each versioned object in it, which may be checked alone."""
    for path, section in sections(settings, "versioned"):
        if not path:
            object.__setattr__(section, "_source", source)
        elif value_at(source.data, path):  # Otherwise it is a default, which others share.
            object.__setattr__(section, "_source", dataclasses.replace(source, prefix=path, warnings=()))


def sections(value: Any, mark: Mark, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Section]]:
    """The root, and the sections in it that have the mark."""
    if isinstance(value, Section):
        if not path or mark in marks_of(type(value)):
            yield path, value
        for key, field in fields_holding(type(value), mark).items():
            yield from sections(getattr(value, field.attribute), mark, (*path, key))
    elif isinstance(value, tuple | list | deque):
        for index, entry in enumerate(value):
            yield from sections(entry, mark, (*path, index))
    elif isinstance(value, Mapping):
        for key, entry in value.items():
            yield from sections(entry, mark, (*path, key_text(key)))
    elif isinstance(value, set | frozenset):  # The file's order is lost, so a fault is the whole set's.
        yield from (found for entry in value for found in sections(entry, mark, path))
