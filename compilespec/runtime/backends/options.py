"""Checks `backend_options` against the backend's JSON Schema.

The keyword `catalogue` lists the known values of a string, or under `propertyNames` the known options, where
a newer library may have more. A near miss is then an error, and any other name is passed on with a warning.
Beside it, `separators` lets one string hold several names.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jsonschema

from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import KeyPath
from compilespec.core.suggest import did_you_mean, is_near_miss, nearest

_MOST_LISTED = 12
_LIKENESS = 0.85  # of a long name that has lost a word, such as `intra_op_threads`


def _catalogue(validator: Any, names: Collection[str], value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str):
        separators = schema.get("separators")
        for name in re.findall(rf"[^\s{re.escape(separators)}]+", value) if separators else [value]:
            if name not in names:
                yield jsonschema.ValidationError(f"{name!r} is not in the catalogue", instance=name)


# JSON Schema counts 2.0 as an integer. Backends do not.
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator,
    validators={"catalogue": _catalogue},
    type_checker=jsonschema.Draft202012Validator.TYPE_CHECKER.redefine(
        "integer", lambda checker, value: type(value) is int
    ),
)


def check_options(
    backend: str,
    schema: Mapping[str, Any],
    options: Mapping[str, Any],
    path: KeyPath,
    listed: Callable[[], Collection[str]] = tuple,
) -> Iterator[Diagnostic]:
    """Checks options against a schema. `listed` gives further names that the installed library has."""
    reported = set()
    for fault in _Validator(schema).iter_errors(options):
        here = (*path, *fault.absolute_path)
        if fault.validator == "additionalProperties":
            yield from _unknown_options(backend, fault, here, listed())
        elif fault.validator == "catalogue":
            if fault.instance not in listed():
                is_key = "propertyNames" in fault.schema_path
                yield _uncatalogued(backend, fault, (*here, fault.instance) if is_key else here)
        elif here not in reported or fault.validator == "required":
            reported.add(here)
            yield _bad_value(fault, here)


def _uncatalogued(backend: str, fault: Any, path: KeyPath) -> Diagnostic:
    name, known, noun = fault.instance, fault.validator_value, fault.schema.get("title", "option")
    meant = nearest(name, known)
    if not meant or not (is_near_miss(name, meant) or nearest(name, [meant], _LIKENESS)):
        meant = next((each for each in known if each.lower().startswith(name.lower())), None)
    if meant:
        message = f"{backend} has no {noun} {quoted(name)}"
        return error("unknown-option", message, path, hint=f"did you mean {meant!r}?")
    message = f"the {noun} {quoted(name)} is not in the catalogue, and is passed on: {backend} may ignore it"
    return warning("uncatalogued-option", message, path, hint=did_you_mean(name, known))


def _unknown_options(
    backend: str, fault: Any, path: KeyPath, listed: Collection[str]
) -> Iterator[Diagnostic]:
    known = fault.schema.get("properties", {})
    allowed = _Validator(
        {"patternProperties": fault.schema.get("patternProperties", {}), "additionalProperties": False}
    )
    for name, value in fault.instance.items():
        if name in known or name in listed or allowed.is_valid({name: value}):
            continue
        hint = did_you_mean(name, known)
        if isinstance(value, Mapping) and value:
            inner = next(iter(value))
            if meant := nearest(f"{name}.{inner}", known) or nearest(inner, known):
                hint = f'options are not nested: write {meant!r} as one key; with --set, in ["..."]'
        if hint is None and len(known) <= _MOST_LISTED:
            hint = f"its options are {', '.join(known)}" if known else "it has no options"
        yield error("unknown-option", f"{backend} has no option {quoted(name)}", (*path, name), hint=hint)


def _bad_value(fault: Any, path: KeyPath) -> Diagnostic:
    if fault.validator == "not" and not fault.validator_value:
        return error(
            "bad-option", "this option cannot be set here", path, hint=fault.schema.get("description")
        )
    if fault.validator not in ("type", "enum", "anyOf"):
        return error("bad-option", fault.message, path, hint=fault.schema.get("description"))
    choices = [choice for choice in fault.schema.get("enum", ()) if isinstance(choice, str)]
    hint = did_you_mean(fault.instance, choices) if isinstance(fault.instance, str) else None
    return error(
        "bad-option", f"expected {expected(fault.schema)}, got {quoted(fault.instance)}", path, hint=hint
    )


def expected(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(expected, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(quoted, schema["enum"]))
    kinds = schema.get("type", "any value")
    names = kinds if isinstance(kinds, str) else " or ".join(kinds)
    return f"{names} from {schema['minimum']}" if "minimum" in schema else names
