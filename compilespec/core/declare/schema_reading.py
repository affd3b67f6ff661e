"""What one of our schemas says of a setting, for the gate, the reference and the flags."""

from typing import Any

Schema = dict[str, Any]
EXTENDS = {
    "description": "Files to start from, relative to this one. Later ones win.",
    "type": ["string", "array", "null"],
    "items": {"type": "string"},
}


def properties_of(section: Schema) -> Schema:
    """Its keys, less the `extends` that every section has."""
    found = section.get("properties", {}).items()
    return {key: each for key, each in found if key != "extends" or each.get("type") != EXTENDS["type"]}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """One of our schemas as a union, where each member has one `type`, or an `enum`."""
    if schema is True:
        schema = {}
    if "$ref" in schema:
        target = root["$defs"][schema["$ref"].removeprefix("#/$defs/")]
        merged = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
        if "required" in schema:
            merged["required"] = [*schema["required"], *target.get("required", ())]
        return alternatives(merged, root)
    for union in ("anyOf", "oneOf"):
        if union in schema:
            shared = {key: value for key, value in schema.items() if key != union}
            return [each for member in schema[union] for each in alternatives({**shared, **member}, root)]
    if "const" in schema or "enum" in schema:
        marks = {key: value for key, value in schema.items() if key in ("x-members", "doNotSuggest")}
        return [{"enum": schema["enum"] if "enum" in schema else [schema["const"]], "type": "enum", **marks}]
    kinds = schema.get("type", "value")
    # Among several types, null only resets the setting.
    listed = [kind for kind in kinds if kind != "null"] if isinstance(kinds, list) else [kinds]
    return [{**schema, "type": kind} for kind in listed]


def required_keys(section: Schema) -> set[str]:
    secrets = (key for key, each in section.get("properties", {}).items() if each.get("x-required"))
    return {*section.get("required", ()), *section.get("else", {}).get("required", ()), *secrets}


def tags_of(section: Schema, root: Schema) -> list[Any]:
    """The values that choose this member of a union, if it is one."""
    tag = section.get("properties", {}).get(section.get("x-tag"))
    return [value for each in alternatives(tag, root) for value in each["enum"]] if tag else []


def replacement(setting: Schema) -> str | None:
    is_ours = setting.get("deprecated") and setting.get("description", "").startswith("Use ")
    return setting["description"].removeprefix("Use ").removesuffix(".") if is_ours else None
