"""Warnings for the values that lax types take: coerced scalars, and keys that a pydantic model drops."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from compilespec.core.declare.forms import Form, fields_holding
from compilespec.core.diagnostics import Diagnostic, under, warning
from compilespec.core.keypath import KeyPath, entries, value_at
from compilespec.core.load.origins import Source
from compilespec.core.load.type_faults import explain
from compilespec.core.suggest import did_you_mean


def coercions(root: Form, data: Any, source: Source) -> Iterator[Diagnostic]:
    for path, form, section in root.places(data, "lax"):
        if form.section is None or not isinstance(section, Mapping):
            continue
        for key, field in fields_holding(form.section, "lax").items():
            if field.exact is not None and key in section:
                here = dataclasses.replace(source, prefix=(*source.prefix, *path, key))
                found = _in_field(field.form, field.exact, section[key], here)
                yield from (under((*path, key), each) for each in found)


def _in_field(lax: Form, exact: Form, data: Any, source: Source) -> Iterator[Diagnostic]:
    try:
        [value] = exact.adapter.validate_python([data])
    except pydantic.ValidationError as failure:
        for fault in explain(failure, exact, data, source, skipped_steps=1):
            yield dataclasses.replace(
                fault, severity="warning", message=f"{fault.message}, which was converted"
            )
        [value] = lax.adapter.validate_python([data])
    yield from _dropped_keys(data, value, ())


def _dropped_keys(data: Any, value: Any, path: KeyPath) -> Iterator[Diagnostic]:
    if not isinstance(value, pydantic.BaseModel):
        for (step, entry), (_, typed) in zip(entries(data), entries(value), strict=False):
            yield from _dropped_keys(entry, typed, (*path, step))
        return
    model = type(value)
    validators = model.__pydantic_decorators__.model_validators.values()
    if not isinstance(data, Mapping) or any(each.info.mode != "after" for each in validators):
        return  # It may read keys that are no fields.
    names = {key: name for name, info in model.model_fields.items() for key in _keys(model, name, info)}
    for key, entry in data.items():
        if key in names:
            yield from _dropped_keys(entry, getattr(value, names[key]), (*path, key))
        elif value_at(value.model_extra, (key,), data) is data:
            message = f"{model.__name__} has no such field, and ignores it"
            yield warning("unknown-key", message, (*path, key), hint=did_you_mean(str(key), names))


def _keys(model: type[pydantic.BaseModel], name: str, info: Any) -> Iterator[str]:
    if info.validation_alias is None or model.model_config.get("validate_by_name"):
        yield name
    for alias in filter(None, getattr(info.validation_alias, "choices", [info.validation_alias])):
        yield alias if isinstance(alias, str) else alias.path[0]
