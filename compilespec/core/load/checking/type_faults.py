"""pydantic's errors, as diagnostics in the words of a settings file."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import pydantic
from pydantic_core import ErrorDetails

from compilespec.core import limits
from compilespec.core.declare.forms import FREE, Form, Section, Variants
from compilespec.core.diagnostics import MASK, Diagnostic, SpecError, error, quoted, under
from compilespec.core.files import has_spec_suffix
from compilespec.core.keypath import KeyPath, format_path, has_step, parse_path
from compilespec.core.load.migrating.former_keys import former_key_hint
from compilespec.core.load.origins import Source
from compilespec.core.suggest import did_you_mean, nearest

_EXPECTED_TYPE = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "text",
    # A pydantic class tries to convert first.
    "bool_parsing": "true or false",
    **dict.fromkeys(("int_parsing", "int_from_float"), "an integer"),
    "float_parsing": "a number",
    "model_attributes_type": "a mapping",
    "dataclass_type": "a mapping",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    **dict.fromkeys(("tuple_type", "list_type", "set_type", "frozen_set_type"), "a list"),
}
_EXPECTED_VALUE = {
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "multiple_of": "a multiple of {multiple_of}",
    "finite_number": "a finite number",
    "time_delta_parsing": "a duration, such as 90s or 1h30m",
    "time_delta_type": "a duration, such as 90s or 1h30m",
    "byte_size": "a size, such as 512MiB or 2GB",
    "byte_size_unit": "a size, such as 512MiB or 2GB",
    "string_pattern_mismatch": "text that matches {pattern}",
    "string_too_short": "text of length {min_length} or more",
    "string_too_long": "text of length {max_length} or less",
}
_UNKNOWN_KEY = ("unexpected_keyword_argument", "invalid_key", "extra_forbidden")
_OF_KEYS = ("missing", *_UNKNOWN_KEY)
_OF_OBJECTS = ("python_object", "is_instance_of", "is_subclass_of", "callable_type")
_MOST_CHOICES_LISTED = 8
_MOST_KEYS_LISTED = 24


def explain(
    failure: pydantic.ValidationError, root: Form, data: Any, source: Source, skipped_steps: int = 0
) -> list[Diagnostic]:
    if failure.error_count() > limits.MAX_FAULTS_EXPLAINED:
        return [error("over-limit", f"{failure.error_count():,} values are at fault, too many to list")]
    by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for details in failure.errors(include_url=False):
        details["loc"] = details["loc"][skipped_steps:]
        if (
            details["type"] != "default_factory_not_called"
            and (path := _path_in(root, data, details)) is not None
        ):
            by_path.setdefault(path, []).append(details)
        if len(by_path) > limits.MAX_DIAGNOSTICS:
            break
    parents = {path[:length] for path in by_path for length in range(len(path))}
    meant = {
        meant_key(root, data, path) for path, found in by_path.items() if found[0]["type"] in _UNKNOWN_KEY
    }
    # A list with a bad entry is not also too short, and a misspelt key is not also missing.
    return [
        diagnostic
        for path, found in by_path.items()
        if path not in parents and not (found[0]["type"] == "missing" and path in meant)
        for diagnostic in _diagnostics(_forms(root, data, path), path, found, source)
    ]


def refused_values(
    failure: pydantic.ValidationError, root: Form, data: Any, skipped_steps: int
) -> Iterator[tuple[KeyPath, Literal["key", "value", "by a validator"]]]:
    """Where each fault is, and what is refused there."""
    errors = failure.errors(include_url=False) if failure.error_count() <= limits.MAX_FAULTS_EXPLAINED else []
    for details in errors:
        if not isinstance(details["input"], str | dict | list | tuple) or details["type"] in _OF_KEYS:
            continue
        details["loc"] = details["loc"][skipped_steps:]
        if (path := _path_in(root, data, details)) is None:
            continue
        raised = details.get("ctx", {}).get("error")
        if isinstance(raised, SpecError):
            yield from ((path + parse_path(each.path), "by a validator") for each in raised.diagnostics)
        elif details["type"] == "union_tag_invalid":
            variants = _forms(root, data, path)[-1].variants
            yield (*path, variants.tag) if variants and variants.tag else path, "value"
        elif details["type"] in ("value_error", "assertion_error"):
            yield path, "by a validator"
        else:
            yield path, "key" if details["loc"][-1:] == ("[key]",) else "value"


def meant_key(root: Form, data: Any, path: KeyPath) -> KeyPath:
    """The setting that an unknown key most likely stands for."""
    section = _forms(root, data, path)[-2].section
    return (*path[:-1], (section and nearest(str(path[-1]), section.fields)) or "")


def unknown_key(root: Form, data: Any, path: KeyPath) -> Diagnostic:
    return _unknown_key(_forms(root, data, path), path)


def setting_paths(form: Form, outer: tuple[Section, ...] = ()) -> Iterator[KeyPath]:
    """Every field's path, through sections but not through lists or maps."""
    for section in (each for each in form.sections if each not in outer):
        for key, field in section.fields.items():
            yield (key,)
            yield from ((key, *inner) for inner in setting_paths(field.form, (*outer, section)))


def _unknown_key(forms: list[Form], path: KeyPath) -> Diagnostic:
    return error("unknown-key", "there is no such setting", path, hint=_key_hint(forms[:-1], path))


def _path_in(root: Form, data: Any, details: ErrorDetails) -> KeyPath | None:
    """The error's location, less the names of union branches. None in a branch that was not meant."""
    path: list[str | int] = []
    value = data
    for depth, step in enumerate(details["loc"], start=1):
        if step == "[key]":
            break
        if has_step(value, step):
            value = value[step]
        elif isinstance(value, dict) and _forms(root, data, tuple(path))[-1].field(step):
            value = None  # It is absent, or its default is at fault.
        elif depth < len(details["loc"]) or details["type"] not in _OF_KEYS:
            if isinstance(value, dict) and _is_other_variant(_forms(root, data, tuple(path))[-1], str(step)):
                return None
            continue
        path.append(step)
    return tuple(path)


def _is_other_variant(form: Form, branch: str) -> bool:
    """Whether a fault is from a member of the union that was not meant. pydantic lists every member's."""
    if form.variants is None or form.section is None:
        return False
    words = set(re.findall(r"\w+", branch))
    return form.section.cls.__name__ not in words and any(
        each.cls.__name__ in words for each in form.variants.sections
    )


def _diagnostics(
    forms: list[Form], path: KeyPath, found: list[ErrorDetails], source: Source
) -> list[Diagnostic]:
    form = forms[-1]
    for each in found:
        if each["type"] == "union_tag_not_found" and not isinstance(each["input"], dict):
            each["type"] = "dict_type"
    # A union gives one error for each branch. The one that got past the type says the most.
    of_objects = [each for each in found if each["type"] in _OF_OBJECTS]
    if len(of_objects) == len(found):
        context = found[0].get("ctx", {})
        message = f"expected a Python object ({context.get('name') or context.get('class') or 'Callable'})"
        return [error("wrong-type", message, path, hint="no file can give this: pass it from Python")]
    found = [each for each in found if each["type"] not in _OF_OBJECTS]
    details = next((each for each in found if each["type"] not in _EXPECTED_TYPE), None)
    if details is None:
        return [_wrong_type(forms, path, found, source)]
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    shown = MASK if form.holds("secret") and isinstance(value, str | int | float) else quoted(value)
    if kind in _UNKNOWN_KEY:
        return [_unknown_key(forms, path)]
    if kind == "missing":
        return [error("missing-key", "this required setting is missing", path)]
    if form.variants and form.variants.tag and kind.startswith("union_tag"):
        return [_bad_tag(form.variants, form.variants.tag, value, path)]
    if isinstance(context.get("error"), SpecError):
        return [under(path, inner) for inner in context["error"].diagnostics]
    hint = None
    if kind in ("literal_error", "enum"):
        choices, listed = re.findall(r"'([^']*)'", context["expected"]), context["expected"]
        if names := [name for name in form.names if name.lower() not in map(str.lower, choices)]:
            choices, listed = [*names, *choices], " or ".join(map(quoted, names))
        listed = listed if len(names or choices) <= _MOST_CHOICES_LISTED else "a known name"
        message = f"expected {listed}, got {shown}"
        hint = did_you_mean(value, choices) if isinstance(value, str) else None
    elif kind in _EXPECTED_VALUE:
        message = f"expected {_EXPECTED_VALUE[kind].format_map(context)}, got {shown}"
    elif kind == "too_short" and isinstance(value, list | tuple):
        message = f"expected a list of {context['min_length']} or more, got {context['actual_length']}"
    else:
        message = str(context.get("error", "")) or details["msg"]
    return [error("bad-value", message, path, hint=hint)]


def _bad_tag(variants: Variants, key: str, data: Any, path: KeyPath) -> Diagnostic:
    tag, listed = variants.tag_in(data), " or ".join(map(quoted, variants.by_tag))
    if tag is None or tag == {}:
        return error("missing-key", f"this required setting is missing: expected {listed}", (*path, key))
    hint = did_you_mean(tag, map(str, variants.by_tag)) if isinstance(tag, str) else None
    where = path if isinstance(data, str) else (*path, key)
    return error("bad-value", f"expected {listed}, got {quoted(tag)}", where, hint=hint)


def _wrong_type(forms: list[Form], path: KeyPath, found: list[ErrorDetails], source: Source) -> Diagnostic:
    form, value = forms[-1], found[0]["input"]
    expected = list(dict.fromkeys(_EXPECTED_TYPE[details["type"]] for details in found))
    if form.section is not None and form.section.shorthand and expected == ["a mapping"]:
        expected.insert(0, "text")
    origin = source.origin(path)
    position = origin._position() if origin else None
    typed = position.spelling if position and position.spelling else quoted(value)
    shown = typed if isinstance(value, int | float) else quoted(value)
    if form.holds("secret") and isinstance(value, str | int | float):
        typed = shown = MASK
    message = f"expected {' or '.join(expected)}, got {shown}"
    if path[-1:] == ("extends",) and forms[-2].kind == "map":
        hint: str | None = "only a section can extend a file, and this is a map: write its entries here"
    elif form.sections and isinstance(value, str) and has_spec_suffix(value):
        hint = f"to take it from that file, write {{extends: {shown}}}"
    else:
        hint = _mapping_hint(form) if expected == ["a mapping"] else _type_hint(expected, value, typed)
    return error("wrong-type", message, path, hint=hint)


def _mapping_hint(form: Form) -> str | None:
    """Names the keys of a section, or of the sections in a map."""
    section = form.section or (form.item and form.item.section)
    if not section or not 0 < len(section.fields) <= _MOST_KEYS_LISTED:
        return None
    keys = ", ".join(section.fields)
    return f"its keys are {keys}" if form.section else f"it maps each name to a mapping with the keys {keys}"


def _type_hint(expected: list[str], value: Any, typed: str) -> str | None:
    if value is None or isinstance(value, dict | list | tuple):
        return None
    if "a list" in expected:
        return f"write a list: [{typed}]"
    if "text" in expected and isinstance(value, int | float) and "an integer" not in expected:
        return f'put it in quotes: "{typed}"'
    if "an integer" in expected and isinstance(value, float) and value.is_integer() and typed != MASK:
        return f"write {int(value)}" if abs(value) < 2**53 else None
    if not isinstance(value, str):
        return None
    if "true or false" in expected and value.strip().lower() in ("true", "false"):
        return f"write {value.strip().lower()}, without quotes"
    if expected[0] in ("an integer", "a number") and re.fullmatch(r"\s*[-+]?[0-9.][-+0-9._,eE\s]*", value):
        return "write a number without separators, and with '.' for the decimal point"
    return None


def _forms(root: Form, data: Any, path: KeyPath) -> list[Form]:
    return [form or FREE for form in root.along(path, data)]


def _key_hint(holders: list[Form], path: KeyPath) -> str | None:
    """Suggests what an unknown key should be. `holders` are the forms from the root down to its section."""
    key, holder = str(path[-1]), holders[-1]
    if (section := holder.section) is None:
        return did_you_mean(key, holder.entries or ())
    if key == "extends":
        return "only a file can extend another"
    if key == "bc_version" and section.bc_version:
        return f"flags and variables are always of the current version, {section.bc_version}"
    if key == "bc_version":
        return "this section has no version of its own" if path[1:] else "this class has no version"
    if aliased := [name for name, field in section.fields.items() if field.attribute == key != name]:
        return f"its key is {aliased[0]!r}"
    own = [*section.fields, *(["bc_version"] if section.bc_version else []), "extends"]
    if hint := _spelling_hint(key, own, holder):
        return hint
    if holder.variants and (
        tags := [tag for tag, each in holder.variants.by_tag.items() if key in each.fields]
    ):
        return f"that is a setting for {holder.variants.tag}: {tags[0]}"
    for depth, outer in enumerate(holders):
        if outer.section and (hint := former_key_hint(outer.section, path[:depth], path[depth:])):
            return hint
    if path[-2:-1] == (key,):
        return f"this is already inside {format_path(path[:-1])}: write its keys one level up"
    listed = own[:-1] if path[1:] else own
    listing = f"the keys here are {', '.join(listed)}" if len(listed) <= _MOST_KEYS_LISTED else None
    return _nearest_setting_hint(own, holders, path) or listing


def _spelling_hint(key: str, own: list[str], holder: Form) -> str | None:
    """Explains a key that differs from a setting only in letter case or punctuation."""
    if match := nearest(key, own, cutoff=1):
        return f"did you mean {match!r}?"
    if ":" in key:
        return "a space must follow the colon"
    flattened = {"_".join(map(str, each)): each for each in setting_paths(holder)}
    if match := nearest(key, flattened, cutoff=1):
        return f"did you mean {format_path(flattened[match])!r}?"
    if "." in key and nearest(key.split(".")[0], own, cutoff=1):
        return "in a file, a section's keys are indented under it"
    return None


def _nearest_setting_hint(own: list[str], holders: list[Form], path: KeyPath) -> str | None:
    key, elsewhere = str(path[-1]), dict[str, str]()
    for depth, holder in enumerate(holders):  # The innermost section wins.
        if holder.section is not None:
            prefix = format_path(path[:depth])
            homes = {str(home[-1]): format_path(home) for home in setting_paths(holder)}
            for name, home in {**holder.section.known_as, **homes}.items():
                elsewhere[name] = f"{prefix}.{home}" if prefix else home
    if elsewhere.get(key) == key:
        return f"this is a top-level setting, and does not belong in {format_path(path[:-1])}"
    for cutoff in (1, 0.85, 0.7):
        if match := nearest(key, own, cutoff):
            return f"did you mean {match!r}?"
        if match := nearest(key, elsewhere, cutoff):
            return f"did you mean {elsewhere[match]!r}?"
    return None
