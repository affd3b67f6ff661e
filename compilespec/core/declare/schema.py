"""The JSON Schema of a settings file.

Keywords that start with `x-` say how a value is read, where JSON Schema can only say that it is taken.
They are for the compatibility gate.
"""

import copy
import inspect
import math
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from compilespec.core.declare.classes import kind_of
from compilespec.core.declare.dynamic import key_text, masked, object_keys, plain, unmasked
from compilespec.core.declare.fields import attribute_docstrings
from compilespec.core.declare.forms import REQUIRED, Field, Section, describing
from compilespec.core.declare.schema_reading import EXTENDS, Schema
from compilespec.core.declare.spellings import written
from compilespec.core.declare.types import section_of
from compilespec.core.keypath import GONE, edited, entries, parse_path

# `null` in a list of types stands for a reset. A value that really is None has an alternative of its own.
_RESET = {"type": ["null"]}
_OF_THE_FIELD = ("description", "default", "x-varies", "x-unordered", "x-names")


def schema_of(section: Section) -> Schema:
    adapter = describing(pydantic.TypeAdapter, section.form.annotation)
    # A copy, as pydantic hands out the very schemas that annotations hold.
    schema = copy.deepcopy(adapter.json_schema(schema_generator=_Generator))
    if "$ref" in schema:  # The class contains itself.
        schema.update(copy.deepcopy(schema["$defs"][schema.pop("$ref").rpartition("/")[2]]))
    if section.bc_version != 0 and "properties" in schema:
        schema["x-compilespec"] = 1
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, **definitions}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def encode_default(self, dft: Any) -> Any:
        return plain(dft, "declared")

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}  # A validator decides.

    def generate_inner(self, schema: Any) -> Schema:
        result = super().generate_inner(schema)
        if schema["type"] not in ("int", "float"):  # JSON Schema has no words for other types' bounds.
            result.update({key: plain(schema[key]) for key in ("ge", "gt", "le", "lt") if key in schema})
        return result

    def timedelta_schema(self, schema: Any) -> Schema:
        return {"anyOf": [{"type": "string"}, {"type": "number"}]}

    def literal_schema(self, schema: Any) -> Schema:
        spelt: Any = {**schema, "expected": list(map(written, schema["expected"]))}
        return super().literal_schema(spelt)

    def enum_schema(self, schema: Any) -> Schema:
        cls = schema["cls"]
        members = {name: written(member) for name, member in cls.__members__.items()}
        values = list(dict.fromkeys(members.values()))
        names = [name for name in members if name.lower() not in (str(value).lower() for value in values)]
        doc = {"description": inspect.cleandoc(cls.__doc__)} if vars(cls).get("__doc__") else {}
        return {"title": cls.__name__, **doc, "enum": values + names, "x-members": members}

    def dict_schema(self, schema: Any) -> Schema:
        result = super().dict_schema(schema)
        keys = self.resolve_ref_schema(self.generate_inner(schema.get("keys_schema", {"type": "any"})))
        if "enum" in keys or "const" in keys:
            spelt = [key_text(each) for each in keys.get("enum", [keys.get("const")])]
            result["propertyNames"] = {"enum": spelt}
        elif keys.get("type") == "integer":
            result["propertyNames"] = {"type": "string", "pattern": "^-?[0-9]+$"}
        return (
            {**result, "x-keys": keys} if keys.get("type", "string") != "string" or "enum" in keys else result
        )

    def dataclass_schema(self, schema: Any) -> Schema:
        result, cls = super().dataclass_schema(schema), schema["cls"]
        return self._section(result, section_of(cls)) if kind_of(cls) == "settings" else result

    def typed_dict_schema(self, schema: Any) -> Schema:
        result, section = super().typed_dict_schema(schema), getattr(schema.get("cls"), "section", None)
        return self._section(result, section) if isinstance(section, Section) else result

    def _section(self, result: Schema, section: Section) -> Schema:
        cls = section.cls
        result.pop("description", None)
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # Dataclasses make one up.
            result["description"] = inspect.cleandoc(cls.__doc__)
        properties, docstrings = result["properties"], attribute_docstrings(cls)
        for key, field in section.fields.items():
            if "object" in field.form.marks:
                properties.pop(key, None)
            if key in properties:
                # pydantic drops a description that repeats the section's own.
                given = field.metadata.get("description") or field.metadata.get("help")
                if doc := given or docstrings.get(field.attribute):
                    properties[key]["description"] = doc
                _describe(properties[key], field, section)
            if field.form.is_or_lists("secret") and key in result.get("required", ()):
                result["required"].remove(key)  # It is never saved, and may come from a variable.
                properties[key]["x-required"] = True
        for old, new in section.deprecated.items():
            properties[old] = {
                **self._property(result, new),
                "deprecated": True,
                "description": f"Use {new}.",
            }
        if section.bc_version:
            description = "The version of the format. Absent means 1."
            result["properties"] = {
                "bc_version": {"description": description, "const": section.bc_version},
                **properties,
            }
        if section.bc_version != 0 and "extends" not in section.fields:
            result["properties"]["extends"] = dict(EXTENDS)
            if "required" in result:  # A base may supply them.
                result.update({"if": {"required": ["extends"]}, "else": {"required": result.pop("required")}})
        if section.shorthand:
            return {
                "anyOf": [
                    {"type": "string", "x-reads": f"short for {section.shorthand}"},
                    {**result, "minProperties": 1},
                ]
            }
        return result

    def _property(self, schema: Schema, path: str) -> Schema:
        for step in parse_path(path):
            schema = self.resolve_ref_schema(next(filter(_has_keys, schema.get("anyOf", ())), schema))
            schema = schema["properties"][step] if "properties" in schema else {}
        return {key: copy.deepcopy(value) for key, value in schema.items() if key != "default"}


def _has_keys(schema: Schema) -> bool:
    return "$ref" in schema or "properties" in schema


def _describe(schema: Schema, field: Field, holder: Section) -> None:
    form, can_reset = field.form, holder.bc_version != 0
    if field.varies:
        schema.pop("default", None)
        schema["x-varies"] = True
    elif field.default is not REQUIRED and (default := _default(field)) is not GONE:
        schema["default"] = default
    usual = form.variants.named_by(field.default) if form.variants and not holder.is_lax else None
    if form.variants and usual:
        tagged = [each for each in schema.get("anyOf", ()) if "x-tag" in each]
        for each in tagged[form.variants.sections.index(usual) :][:1]:
            del each["required"]  # The default supplies its own tag.
    if field.keys[1:]:
        schema["x-names"] = list(field.keys[1:])
    if not field.ordered:
        schema["x-unordered"] = True
    if not field.is_required and can_reset and not form.nullable:
        _allow_reset(schema)
    if (
        form.kind == "map"
        and isinstance(schema.get("additionalProperties"), dict)
        and "nulls" not in form.marks
    ):
        _allow_reset(schema["additionalProperties"])


def _default(field: Field) -> Any:
    section = field.form.section
    if section and not section.is_own and section.is_blank(field.default):
        return {}  # What it derives from nothing may depend on the machine.
    data = {"default": unmasked(field.default, "declared", field.form)}
    return _finite(masked(edited(data, dict.fromkeys(object_keys(data), GONE)))).get("default", GONE)


def _finite(data: Any) -> Any:
    """JSON has no infinity, so it goes as the text that a file may give for it."""
    if isinstance(data, float) and not math.isfinite(data):
        return str(data).replace("inf", ".inf").replace("nan", ".nan")
    return edited(data, {(step,): _finite(entry) for step, entry in entries(data)})


def _allow_reset(schema: Schema) -> None:
    rules = {key: schema.pop(key) for key in list(schema) if key not in _OF_THE_FIELD}
    if isinstance(rules.get("type"), str) and not rules.keys() & {"enum", "const"}:
        schema.update(rules, type=[rules["type"], "null"])
    elif rules:
        schema["anyOf"] = [*(rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]), dict(_RESET)]
