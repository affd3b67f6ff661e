"""Whether files written for one schema keep working, and keep their meaning, under another."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.core.keypath import format_path
from compilespec.core.settings import Settings
from compilespec.core.text.text_file import TextFile

Schema = Mapping[str, Any]

_LOWER_BOUNDS = ("minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maxLength", "maxItems", "maxProperties")
_OTHER_RULES = ("pattern", "format", "multipleOf", "uniqueItems", "propertyNames", "patternProperties")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between two schemas. In `path`, `[]` is any entry of a list and `*` any of a map."""

    path: str
    kind: str
    breaking: bool
    message: str


def read_schema(source: type[Settings] | Schema | StrPath) -> Schema:
    if isinstance(source, type):
        return source.json_schema()
    schema, name = (
        (source, None) if isinstance(source, Mapping) else (TextFile.read(source).parse()[0], str(source))
    )
    if "properties" not in schema or schema.get("type") != "object":
        hint = "`compilespec schema` and `json_schema()` make one; `compilespec diff` compares specs"
        raise SpecError(error("bad-schema", "this is no schema of a settings class", hint=hint, file=name))
    return schema


def compare_schemas(old: Schema, new: Schema) -> list[Change]:
    try:
        return list(dict.fromkeys(_Comparison(old, new).values(old, new, "")))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as fault:
        message = f"these are not two schemas as compilespec generates them ({fault!r})"
        raise SpecError(error("bad-schema", message)) from None


def _broken(path: str, kind: str, message: str) -> Change:
    return Change(path=path, kind=kind, breaking=True, message=message)


def _safe(path: str, kind: str, message: str) -> Change:
    return Change(path=path, kind=kind, breaking=False, message=message)


class _Comparison:
    def __init__(self, old_root: Schema, new_root: Schema) -> None:
        self._old_root, self._new_root = old_root, new_root

    def values(self, old: Any, new: Any, path: str) -> Iterator[Change]:
        before, after = _alternatives(old, self._old_root), _alternatives(new, self._new_root)
        yield from _listed_values(before, after, path)
        for was in (each for each in before if "enum" not in each):
            candidates = [each for each in after if "enum" not in each and _holds(each["type"], was["type"])]
            if not candidates:
                yield _broken(path, "narrowed-type", f"no longer takes any {was['type']}")
                continue
            outcomes = [list(self._same_type(was, each, path)) for each in candidates]
            yield from min(outcomes, key=lambda changes: (sum(c.breaking for c in changes), len(changes)))
        for now in (each for each in after if "enum" not in each):
            if not any("enum" not in each and _holds(each["type"], now["type"]) for each in before):
                yield _safe(path, "widened-type", f"now also takes any {now['type']}")

    def _same_type(self, old: Schema, new: Schema, path: str) -> Iterator[Change]:
        yield from _ranges(old, new, path)
        if old["type"] == new["type"] == "object":
            yield from self._keys(old, new, path)
        if old["type"] == new["type"] == "array":
            fixed = old.get("prefixItems", []), new.get("prefixItems", [])
            for index in range(max(map(len, fixed))):
                entries = [
                    (each[index:] or [whole.get("items", {})])[0]
                    for each, whole in zip(fixed, (old, new), strict=True)
                ]
                yield from self.values(entries[0], entries[1], f"{path}[{index}]")
            if "items" in old or "items" in new:
                yield from self.values(old.get("items", {}), new.get("items", {}), f"{path}[]")

    def _keys(self, old: Schema, new: Schema, path: str) -> Iterator[Change]:
        def inside(key: str) -> str:
            step = format_path((key,))
            return f"{path}.{step}" if path and not step.startswith("[") else path + step

        before, after = old.get("properties", {}), new.get("properties", {})
        added = [key for key in after if key not in before]
        for key in (key for key in before if key not in after):
            twins = [other for other in added if _rules(after[other]) == _rules(before[key])]
            if len(twins) == 1:
                yield _broken(inside(key), "renamed-key", f"is gone, and seems to be {twins[0]} now")
            else:
                yield _broken(inside(key), "removed-key", "is gone")
        was_required, is_required = _required(old), _required(new)
        for key, now in after.items():
            if key in is_required - was_required:
                yield _broken(inside(key), "new-required-key", "is now required")
            elif key in added:
                yield _safe(inside(key), "added-key", "is new, and optional")
            elif key in was_required - is_required:
                yield _safe(inside(key), "now-optional", "is no longer required")
            if key in before:
                yield from self._setting(key, before[key], now, inside(key))
        extra = old.get("additionalProperties", True), new.get("additionalProperties", True)
        if extra[0] is not False and extra[1] is False:
            yield _broken(path, "narrowed-type", "no longer takes any key")
        elif False not in extra and extra != (True, True):
            yield from self.values(extra[0], extra[1], f"{path}.*")

    def _setting(self, key: str, old: Schema, new: Schema, path: str) -> Iterator[Change]:
        if key == "bc_version" and old["const"] != new["const"]:
            message = f"goes from {old['const']} to {new['const']}"
            yield Change(path=path, kind="new-version", breaking=new["const"] < old["const"], message=message)
            return
        if new.get("deprecated") and not old.get("deprecated"):
            yield _safe(path, "deprecated-key", "is now deprecated")
        if "default" in old and "default" in new and not _same(old["default"], new["default"]):
            message = f"its default goes from {json.dumps(old['default'])} to {json.dumps(new['default'])}"
            yield _broken(path, "changed-default", message)
        yield from self.values(old, new, path)


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schema as a union, where each member has one `type`, or an `enum`."""
    if schema is True:
        schema = {}
    if "$ref" in schema:
        siblings = {key: value for key, value in schema.items() if key != "$ref"}
        return _alternatives({**root["$defs"][schema["$ref"].removeprefix("#/$defs/")], **siblings}, root)
    for union in ("anyOf", "oneOf"):
        if union in schema:
            shared = {key: value for key, value in schema.items() if key != union}
            return [each for member in schema[union] for each in _alternatives({**shared, **member}, root)]
    if "const" in schema or "enum" in schema:
        return [{"enum": schema["enum"] if "enum" in schema else [schema["const"]]}]
    kinds = schema.get("type", "value")
    # Among several types, null only resets the setting.
    listed = [kind for kind in kinds if kind != "null"] if isinstance(kinds, list) else [kinds]
    return [{**schema, "type": kind} for kind in listed]


def _listed_values(before: list[Schema], after: list[Schema], path: str) -> Iterator[Change]:
    def refused(takers: list[Schema], givers: list[Schema]) -> str:
        from jsonschema import Draft202012Validator

        scalars = [each for each in takers if each.get("type") not in ("object", "array")]
        checks = [Draft202012Validator({} if each.get("type") == "value" else each) for each in scalars]
        values = (value for each in givers for value in each.get("enum", ()))
        return ", ".join(json.dumps(value) for value in values if not any(c.is_valid(value) for c in checks))

    if lost := refused(after, before):
        yield _broken(path, "narrowed-enum", f"no longer takes {lost}")
    if gained := refused(before, after):
        yield _safe(path, "widened-enum", f"now also takes {gained}")


def _ranges(old: Schema, new: Schema, path: str) -> Iterator[Change]:
    for (name, before), after in zip(_tightness(old).items(), _tightness(new).values(), strict=True):
        if before != after:
            keys = (name, f"exclusive{name.capitalize()}")
            shown = [
                ", ".join(f"{k} {each[k]}" for k in keys if k in each) or f"no {name}" for each in (old, new)
            ]
            change, kind = (_broken, "narrowed-range") if after > before else (_safe, "widened-range")
            yield change(path, kind, f"goes from {shown[0]} to {shown[1]}")
    for name in _OTHER_RULES:
        if name in new and old.get(name) != new[name]:
            yield _broken(path, "narrowed-range", f"must now meet {name} {json.dumps(new[name])}")
        elif name in old and name not in new:
            yield _safe(path, "widened-range", f"need no longer meet {name}")


def _tightness(schema: Schema) -> dict[str, tuple[float, bool]]:
    """Each bound, as a value that is greater when the bound admits less."""
    bounds = {name: (schema.get(name, 0), False) for name in _LOWER_BOUNDS}
    bounds |= {name: (-schema.get(name, math.inf), False) for name in _UPPER_BOUNDS}
    for name, sign in (("minimum", 1), ("maximum", -1)):
        bounds[name] = (sign * schema.get(name, -sign * math.inf), False)
        if (beyond := schema.get(f"exclusive{name.capitalize()}")) is not None:
            is_whole = schema["type"] == "integer"
            bound = (math.floor(sign * beyond) + 1, False) if is_whole else (sign * beyond, True)
            bounds[name] = max(bounds[name], bound)
    return bounds


def _holds(new_type: str, old_type: str) -> bool:
    return new_type in (old_type, "value") or (old_type, new_type) == ("integer", "number")


def _required(schema: Schema) -> set[str]:
    return {*schema.get("required", ()), *schema.get("else", {}).get("required", ())}


def _rules(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key != "description"}


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = (old.keys() | new.keys()) - {"bc_version"}
        return all(key in old and key in new and _same(old[key], new[key]) for key in keys)
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)
