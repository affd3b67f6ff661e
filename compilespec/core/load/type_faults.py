"""pydantic's errors, as diagnostics in the words of a settings file."""

import re
from collections.abc import Iterator
from typing import Any

import pydantic
from pydantic_core import ErrorDetails

from compilespec.core import limits
from compilespec.core.declare.fields import Nesting, Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, under
from compilespec.core.keypath import KeyPath, format_path, has_step
from compilespec.core.load.origins import Source
from compilespec.core.suggest import did_you_mean, nearest

_EXPECTED_TYPE = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "text",
    "dataclass_type": "a mapping",
    "dict_type": "a mapping",
    **dict.fromkeys(("tuple_type", "list_type", "set_type", "frozen_set_type"), "a list"),
}
_EXPECTED_VALUE = {
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "multiple_of": "a multiple of {multiple_of}",
    "finite_number": "a finite number",
    "string_pattern_mismatch": "text that matches {pattern}",
    "string_too_short": "text of length {min_length} or more",
    "string_too_long": "text of length {max_length} or less",
}
_UNKNOWN_KEY = ("unexpected_keyword_argument", "invalid_key", "extra_forbidden")
_MOST_CHOICES_LISTED = 8


def explain(
    failure: pydantic.ValidationError, cls: type[Section], data: Any, source: Source
) -> list[Diagnostic]:
    if failure.error_count() > limits.MAX_FAULTS_EXPLAINED:
        return [error("over-limit", f"{failure.error_count():,} values are at fault, too many to list")]
    by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for details in failure.errors(include_url=False):
        by_path.setdefault(_path_in(cls, data, details), []).append(details)
        if len(by_path) > limits.MAX_DIAGNOSTICS:
            break
    parents = {path[:length] for path in by_path for length in range(len(path))}
    meant = {
        (*path[:-1], _nearest_key(cls, path))
        for path, found in by_path.items()
        if found[0]["type"] in _UNKNOWN_KEY
    }
    # A list with a bad entry is not also too short, and a misspelt key is not also missing.
    return [
        diagnostic
        for path, found in by_path.items()
        if path not in parents and not (found[0]["type"] == "missing" and path in meant)
        for diagnostic in _diagnostics(cls, path, found, source)
    ]


def unknown_key(cls: type[Section], path: KeyPath) -> Diagnostic:
    return error("unknown-key", "there is no such setting", path, hint=_key_hint(cls, path))


def setting_paths(cls: type[Section]) -> Iterator[KeyPath]:
    """Every field's path, through sections but not through lists or maps."""
    for name, field in cls._fields.items():
        yield (name,)
        if field.nesting.section is not None:
            yield from ((name, *inner) for inner in setting_paths(field.nesting.section))


def _path_in(cls: type[Section], data: Any, details: ErrorDetails) -> KeyPath:
    """The error's location, less the names of union branches that pydantic puts in it."""
    path: list[str | int] = []
    for depth, step in enumerate(details["loc"], start=1):
        if has_step(data, step):
            data = data[step]
        elif (
            isinstance(data, dict)
            and (section := _nestings(cls, tuple(path))[-1].section)
            and step in section._fields
        ):
            data = None  # It is absent, or its default is at fault.
        elif depth < len(details["loc"]) or details["type"] not in ("missing", *_UNKNOWN_KEY):
            continue
        path.append(step)
    return tuple(path)


def _diagnostics(
    cls: type[Section], path: KeyPath, found: list[ErrorDetails], source: Source
) -> list[Diagnostic]:
    # A union gives one error for each branch. The one that got past the type says the most.
    details = next((each for each in found if each["type"] not in _EXPECTED_TYPE), None)
    if details is None:
        return [_wrong_type(cls, path, found, source)]
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if kind in _UNKNOWN_KEY:
        return [unknown_key(cls, path)]
    if kind == "missing":
        return [error("missing-key", "this required setting is missing", path)]
    if isinstance(context.get("error"), SpecError):
        return [under(path, inner) for inner in context["error"].diagnostics]
    hint = None
    if kind in ("literal_error", "enum"):
        choices = re.findall(r"'([^']*)'", context["expected"])
        listed = context["expected"] if len(choices) <= _MOST_CHOICES_LISTED else "a known name"
        message = f"expected {listed}, got {quoted(value)}"
        hint = did_you_mean(value, choices) if isinstance(value, str) else None
    elif kind in _EXPECTED_VALUE:
        message = f"expected {_EXPECTED_VALUE[kind].format_map(context)}, got {quoted(value)}"
    elif kind == "too_short":
        message = f"expected a list of {context['min_length']} or more, got {context['actual_length']}"
    else:
        message = str(context.get("error", details["msg"]))
    return [error("bad-value", message, path, hint=hint)]


def _wrong_type(cls: type[Section], path: KeyPath, found: list[ErrorDetails], source: Source) -> Diagnostic:
    value = found[0]["input"]
    expected = list(dict.fromkeys(_EXPECTED_TYPE[details["type"]] for details in found))
    section = _nestings(cls, path)[-1].section
    if section is not None and section.shorthand and expected == ["a mapping"]:
        expected.insert(0, "text")
    origin = source.origin(path)
    position = origin._position() if origin else None
    typed = position.spelling if position and position.spelling else quoted(value)
    shown = typed if isinstance(value, int | float) else quoted(value)
    message = f"expected {' or '.join(expected)}, got {shown}"
    return error("wrong-type", message, path, hint=_type_hint(expected, value, typed))


def _type_hint(expected: list[str], value: Any, typed: str) -> str | None:
    if value is None or isinstance(value, dict | list | tuple):
        return None
    if "a list" in expected:
        return f"write a list: [{typed}]"
    if "text" in expected and isinstance(value, int | float) and "an integer" not in expected:
        return f'put it in quotes: "{typed}"'
    if not isinstance(value, str):
        return None
    if "true or false" in expected and value.strip().lower() in ("true", "false"):
        return f"write {value.strip().lower()}, without quotes"
    if expected[0] in ("an integer", "a number") and re.fullmatch(r"\s*[-+]?[0-9.][-+0-9._,eE\s]*", value):
        return "write a number without quotes or separators, and with '.' for the decimal point"
    return None


def _nestings(cls: type[Section], path: KeyPath) -> list[Nesting]:
    """The type at the root and after each step of `path`."""
    nestings = [Nesting("section", section=cls)]
    for step in path:
        nestings.append(nestings[-1].child(step) or Nesting("free"))
    return nestings


def _nearest_key(cls: type[Section], path: KeyPath) -> str:
    section = _nestings(cls, path)[-2].section
    return (section and nearest(str(path[-1]), section._fields)) or ""


def _key_hint(cls: type[Section], path: KeyPath) -> str | None:
    key = str(path[-1])
    nestings = _nestings(cls, path)[:-1]
    section = nestings[-1].section
    if section is None:
        return None
    own = [
        *section._fields,
        *(["bc_version"] if section.bc_version else []),
        *([] if path[1:] else ["extends"]),
    ]
    if key in ("bc_version", "extends"):
        return f"{key} is read only at the top of a file"
    if match := nearest(key, own, cutoff=1):
        return f"did you mean {match!r}?"

    elsewhere: dict[str, KeyPath | str] = {}
    for depth, nesting in enumerate(nestings):  # The innermost section has the last word.
        if nesting.section is not None:
            prefix = format_path(path[:depth])
            homes = {str(home[-1]): format_path(home) for home in setting_paths(nesting.section)}
            for name, home in {**nesting.section.known_as, **homes}.items():
                elsewhere[name] = f"{prefix}.{home}" if prefix else home
    for cutoff in (1, 0.85, 0.7):
        if match := nearest(key, own, cutoff):
            return f"did you mean {match!r}?"
        if match := nearest(key, elsewhere, cutoff):
            return f"did you mean {elsewhere[match]!r}?"
    if ":" in key:
        return "a space must follow the colon"
    if "." in key and nearest(key.split(".")[0], own, cutoff=1):
        return "in a file, a section's keys are indented under it"
    return f"the keys here are {', '.join(own)}" if len(own) <= 2 * _MOST_CHOICES_LISTED else None
