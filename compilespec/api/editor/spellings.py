"""Widens the plain schema to the other spellings that `load` takes, and offers only the usual ones."""

from collections.abc import Iterator

from compilespec.api.editor.patterns import NULL, any_case, choices, either, rewritten
from compilespec.core.declare.schema_reading import Schema, alternatives
from compilespec.core.declare.spellings import BOOLEAN_WORDS

_ABOUT_THE_SETTING = ("description", "default")
_QUOTED_NUMBER = r"^\s*[-+]?(?:\.?[0-9][-+.0-9eE]*|0[ox][0-9a-fA-F]+)\s*$"  # It loads, with a warning.
_MOST_LISTED = 8


def with_spellings(plain: Schema) -> Schema:
    schema = rewritten(plain, _widened)
    for pointer, section in _sections(schema, "#"):
        # Each points at its setting, and so follows what is done to that later.
        hyphenated = (key for key in section["properties"] if "_" in key and key != "bc_version")
        section["patternProperties"] = {
            _with_hyphens(key): {"$ref": f"{pointer}/properties/{key}"} for key in hyphenated
        }
    return schema


def _sections(schema: Schema, pointer: str) -> Iterator[tuple[str, Schema]]:
    if "properties" in schema:
        yield pointer, schema
    for name, definition in schema.get("$defs", {}).items():
        yield from _sections(definition, f"{pointer}/$defs/{name}")
    for index, member in enumerate(schema.get("anyOf", ())):
        yield from _sections(member, f"{pointer}/anyOf/{index}")


def _with_hyphens(key: str) -> str:
    return f"^(?!{key}$){key.replace('_', '[-_]')}$"


def _widened(schema: Schema) -> Schema:
    if "properties" not in schema:
        return schema
    return schema | {"properties": {key: _setting(each) for key, each in schema["properties"].items()}}


def _setting(setting: Schema) -> Schema:
    about = {key: setting[key] for key in _ABOUT_THE_SETTING if setting.get(key) not in (None, {}, [])}
    # A blank value leaves the setting to a base, even one that is required.
    return about | {"anyOf": [*_members(setting), NULL]}


def _members(schema: Schema) -> list[Schema]:
    rules = {key: value for key, value in schema.items() if key not in _ABOUT_THE_SETTING}
    if "$ref" in rules:
        return [rules]
    members = rules.get("anyOf", [rules])
    if any(isinstance(each.get("enum", [each.get("const")])[0], str) for each in members):
        return _names([each for each in alternatives(rules, {}) if "enum" in each])
    if "anyOf" in rules:
        return [each for member in members for each in _members(member)]
    kinds = rules.get("type", ["integer"])  # Only `bc_version` has none.
    return [
        each
        for kind in ([kinds] if isinstance(kinds, str) else kinds)
        if kind != "null"
        for each in _of_kind(rules | {"type": kind})
    ]


def _of_kind(schema: Schema) -> list[Schema]:
    if schema["type"] == "boolean":
        words = choices({}, either(map(any_case, BOOLEAN_WORDS)), "Write true or false.")
        return [schema | {"errorMessage": "Write true or false."}, *words]
    if schema["type"] in ("integer", "number"):
        message = "Write a whole number." if schema["type"] == "integer" else "Write a number."
        return [schema, {"type": "string", "pattern": _QUOTED_NUMBER, "errorMessage": message}]
    if schema["type"] == "array" and "$ref" not in schema["items"]:
        return [schema | {"items": {"anyOf": _members(schema["items"])}}]
    return [schema]


def _names(enums: list[Schema]) -> list[Schema]:
    usual, *aliases = (each["enum"] for each in enums)
    others = (name.lower() for listed in aliases for name in listed if "." not in name)
    names = either(map(any_case, (*usual, *others)))
    accepted = rf"\s*(?:[A-Za-z]+\.)?{names}\s*" if aliases else names  # as in torch.half
    listed = ", ".join(usual[:_MOST_LISTED]) + ", ..." * (len(usual) > _MOST_LISTED)
    return choices(dict.fromkeys(usual, ""), accepted, f"Write one of: {listed}.")
