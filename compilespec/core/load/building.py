"""From merged plain data to a checked settings object."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import pydantic

from compilespec.core import limits
from compilespec.core.declare.fields import REQUIRED, Field, Nesting, Section, per_class
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under
from compilespec.core.keypath import KeyPath, value_at
from compilespec.core.load.merging import Merger
from compilespec.core.load.migration import upgrade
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
    layer, warnings = upgraded_layer(cls, dict(data), None)
    merger = Merger(cls)
    merger.add(layer)
    settings, faults = build(cls, merger.source(warnings))
    return settings, warnings + faults


def upgraded_layer(
    cls: type[Section], data: dict[str, Any], file: "TextFile | None"
) -> tuple[Layer, list[Diagnostic]]:
    as_written = Layer(file.name if file else None, file=file)
    try:
        document = upgrade(cls, data)
    except SpecError as refused:
        raise SpecError(as_written.place_all(refused.diagnostics)) from refused.__cause__
    version = None if cls.bc_version is None else cls.version_of(data)
    layer = dataclasses.replace(as_written, document=document, bc_version=version)
    return layer, as_written.place_all(document._warnings)


def build(
    cls: type[S], source: Source, rules: Rules[S] | None = None, defer_rules: bool = False
) -> tuple[S | None, list[Diagnostic]]:
    """The settings, unless a type or range is at fault, and everything that there is to report.

    With `defer_rules` the caller runs them, unless there are no settings to run them on.
    """
    data = _with_defaults(source.data, Nesting("section", section=cls), REQUIRED)
    settings, faults = validate_types(cls, data, source)
    if settings is not None:
        _remember(settings, source)
        faults = list(rules(settings)) if rules and not defer_rules else []
    elif rules is not None and faults[0].code != "over-limit":
        faults += independent_faults(data, faults, functools.partial(_rules_on_data, cls, rules))
    if len(faults) > limits.MAX_DIAGNOSTICS:
        worst_first = sorted(faults, key=lambda fault: fault.severity)
        more = dataclasses.replace(limits.MORE_FAULTS, severity=worst_first[limits.MAX_DIAGNOSTICS].severity)
        faults = [*worst_first[: limits.MAX_DIAGNOSTICS], more]
    return settings, source.locate(faults)


def validate_types(cls: type[S], data: Any, source: Source) -> tuple[S | None, list[Diagnostic]]:
    try:
        return _typed(cls, data), []
    except pydantic.ValidationError as failure:
        from compilespec.core.load.type_faults import explain

        return None, explain(failure, cls, data, source)


def run_rules(
    settings: Section, rules_of: Callable[[Any], Iterable[Diagnostic]] = operator.methodcaller("check")
) -> Iterator[Diagnostic]:
    for path, section in sections(settings, _has_rules):
        yield from (under(path, diagnostic) for diagnostic in rules_of(section))


def _rules_on_data(cls: type[S], rules: Rules[S], data: Any) -> Iterable[Diagnostic]:
    try:
        return rules(_typed(cls, data))
    except pydantic.ValidationError:
        return ()


def _typed(cls: type[S], data: Any) -> S:
    settings: S = vars(cls)["__pydantic_validator__"].validate_python(data)
    return settings


def _with_defaults(value: Any, nesting: Nesting, default: Any) -> Any:
    """Drop the keys that are blank or reset, so that their defaults apply."""
    section, item = nesting.section, nesting.item
    if section is not None and isinstance(value, dict):
        # A section's default may be an instance with values of its own, which the absent keys keep.
        baseline = default.__getstate__() if default is not REQUIRED and isinstance(default, section) else {}
        result = baseline | value
        for key, entry in value.items():
            if entry is None or entry is BLANK:
                field = section._fields.get(key)
                if field is not None and (entry is BLANK or not field.nesting.nullable):
                    del result[key]
                    result.update({key: baseline[key]} if baseline else {})
        for key, field in _containers(section):
            if value.get(key) is not None and value[key] is not BLANK:
                result[key] = _with_defaults(value[key], field.nesting, baseline.get(key, field.default))
        return result
    if nesting.kind == "map" and item is not None and isinstance(value, dict):
        given = ((key, entry) for key, entry in value.items() if entry is not None and entry is not BLANK)
        return {key: _with_defaults(entry, item, REQUIRED) for key, entry in given}
    if item is not None and isinstance(value, list | tuple):
        return [_with_defaults(entry, item, REQUIRED) for entry in value]
    return value


@per_class
def _containers(cls: type[Section]) -> list[tuple[str, Field]]:
    """The fields whose values can have keys somewhere inside."""

    def has_keys(nesting: Nesting) -> bool:
        return nesting.kind in ("section", "map") or (nesting.item is not None and has_keys(nesting.item))

    return [(name, field) for name, field in cls._fields.items() if has_keys(field.nesting)]


def _remember(settings: Section, source: Source) -> None:
    """Give the source to the root, and to each versioned object in it, which may be checked alone."""
    for path, section in sections(settings, _is_versioned):
        if not path:
            object.__setattr__(section, "_source", source)
        elif value_at(source.data, path):  # Otherwise it is a default, which others share.
            object.__setattr__(section, "_source", dataclasses.replace(source, prefix=path, warnings=()))


def _has_rules(cls: type) -> bool:
    return sum("check" in vars(base) for base in cls.__mro__) > 1


def _is_versioned(cls: type[Section]) -> bool:
    return cls.bc_version is not None


def sections(
    value: Any, wanted: Callable[[type[Section]], bool], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Section]]:
    """The root and the sections in it, skipping the fields that cannot hold a wanted one."""
    if isinstance(value, Mapping | tuple | list):
        for step, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from sections(entry, wanted, (*path, step))
    elif isinstance(value, Section):
        if not path or wanted(type(value)):
            yield path, value
        for name in _fields_holding(type(value), wanted):
            yield from sections(getattr(value, name), wanted, (*path, name))


@per_class
def _fields_holding(cls: type[Section], wanted: Callable[[type[Section]], bool]) -> tuple[str, ...]:
    inner = {name: field.nesting.innermost_section for name, field in cls._fields.items()}
    return tuple(
        name for name, each in inner.items() if each and (wanted(each) or _fields_holding(each, wanted))
    )
