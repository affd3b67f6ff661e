"""Checks `backend_options` against the backend's JSON Schema."""

from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema

from compilespec.core.diagnostics import Diagnostic, error, quoted
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import did_you_mean, nearest

_MOST_LISTED = 12

# JSON Schema counts 2.0 as an integer. Backends do not.
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator,
    type_checker=jsonschema.Draft202012Validator.TYPE_CHECKER.redefine(
        "integer", lambda checker, value: type(value) is int
    ),
)


def check_options(
    backend: str, schema: Mapping[str, Any], options: Mapping[str, Any], path: KeyPath
) -> Iterator[Diagnostic]:
    reported = set()
    for fault in _Validator(schema).iter_errors(options):
        here = (*path, *fault.absolute_path)
        if fault.validator == "additionalProperties":
            yield from _unknown_options(backend, fault, here)
        elif here not in reported or fault.validator == "required":
            reported.add(here)
            yield _bad_value(fault, here)


def _unknown_options(backend: str, fault: Any, path: KeyPath) -> Iterator[Diagnostic]:
    known = fault.schema.get("properties", {})
    allowed = _Validator(
        {"patternProperties": fault.schema.get("patternProperties", {}), "additionalProperties": False}
    )
    for name, value in fault.instance.items():
        if name in known or allowed.is_valid({name: value}):
            continue
        hint = did_you_mean(name, known)
        if isinstance(value, Mapping) and value:
            inner = next(iter(value))
            if meant := nearest(f"{name}.{inner}", known) or nearest(inner, known):
                hint = f"options are not nested: write {meant!r} as one key"
        if hint is None and len(known) <= _MOST_LISTED:
            hint = f"its options are {', '.join(known)}" if known else "it has no options"
        yield error("unknown-option", f"{backend} has no option {quoted(name)}", (*path, name), hint=hint)


def _bad_value(fault: Any, path: KeyPath) -> Diagnostic:
    if fault.validator == "not" and not fault.validator_value:
        return error(
            "bad-option", "this option cannot be set here", path, hint=fault.schema.get("description")
        )
    if fault.validator not in ("type", "enum", "anyOf"):
        return error("bad-option", fault.message, path)
    choices = [choice for choice in fault.schema.get("enum", ()) if isinstance(choice, str)]
    hint = did_you_mean(fault.instance, choices) if isinstance(fault.instance, str) else None
    return error(
        "bad-option", f"expected {_expected(fault.schema)}, got {quoted(fault.instance)}", path, hint=hint
    )


def _expected(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_expected, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(quoted, schema["enum"]))
    kinds = schema.get("type", "another value")
    names = kinds if isinstance(kinds, str) else " or ".join(kinds)
    return f"{names} from {schema['minimum']}" if "minimum" in schema else names
