"""The JSON Schema of a settings file."""

import copy
import inspect
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from compilespec.core.declare.dynamic import plain
from compilespec.core.declare.fields import REQUIRED, Section
from compilespec.core.keypath import parse_path

Schema = dict[str, Any]

# `null` in a list of types stands for a reset. A value that really is None has an alternative of its own.
_RESET = {"type": ["null"]}


def schema_of(cls: type[Section]) -> Schema:
    # A copy, as pydantic hands out the very schemas that annotations hold.
    schema = copy.deepcopy(pydantic.TypeAdapter(cls).json_schema(schema_generator=_Generator))
    if cls.bc_version != 0:
        schema["properties"]["extends"] = {
            "description": "Files to start from, relative to this one. Later ones win.",
            "type": ["string", "array", "null"],
            "items": {"type": "string"},
        }
        if "required" in schema:  # A base may supply them.
            schema.update({"if": {"required": ["extends"]}, "else": {"required": schema.pop("required")}})
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, **definitions}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def encode_default(self, dft: Any) -> Any:
        return plain(dft, "changed")

    def dataclass_schema(self, schema: Any) -> Schema:
        result, cls = super().dataclass_schema(schema), schema["cls"]
        if not issubclass(cls, Section):
            return result
        result.pop("description", None)
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # Dataclasses make one up.
            result["description"] = inspect.cleandoc(cls.__doc__)
        properties = result["properties"]
        for name, field in cls._fields.items():
            if doc := cls.__dataclass_fields__[name].metadata.get("description"):
                properties[name]["description"] = doc  # pydantic drops one that repeats the section's own.
            if field.default is not REQUIRED:
                properties[name]["default"] = self.encode_default(field.default)
                if cls.bc_version != 0 and not field.nesting.nullable:
                    _allow_reset(properties[name])
            if field.nesting.kind == "map" and isinstance(properties[name].get("additionalProperties"), dict):
                _allow_reset(properties[name]["additionalProperties"])
        for old, new in cls.deprecated.items():
            properties[old] = {
                **self._property(result, new),
                "deprecated": True,
                "description": f"Use {new}.",
            }
        if cls.bc_version:
            version = {"description": "The version of the format. Absent means 1.", "const": cls.bc_version}
            result["properties"] = {"bc_version": version, **properties}
        if cls.shorthand:
            return {"anyOf": [{"type": "string"}, {**result, "minProperties": 1}]}
        return result

    def _property(self, schema: Schema, path: str) -> Schema:
        for step in parse_path(path):
            schema = self.resolve_ref_schema(schema.get("anyOf", [schema])[0])
            schema = schema["properties"][step] if "properties" in schema else {}
        return {key: copy.deepcopy(value) for key, value in schema.items() if key != "default"}


def _allow_reset(schema: Schema) -> None:
    rules = {key: schema.pop(key) for key in list(schema) if key not in ("description", "default")}
    if isinstance(rules.get("type"), str) and not rules.keys() & {"enum", "const"}:
        schema.update(rules, type=[rules["type"], "null"])
    elif rules:
        schema["anyOf"] = [*(rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]), dict(_RESET)]
