"""Walks two schemas side by side, and lists what differs."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from compilespec.core.compat.values import Verdict, listed_values, ranges, readings
from compilespec.core.declare.dynamic import same, unordered
from compilespec.core.declare.schema_reading import (
    Schema,
    alternatives,
    properties_of,
    replacement,
    required_keys,
    tags_of,
)
from compilespec.core.keypath import GONE, format_path, parse_path, value_at


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between two schemas. In `path`, `[]` is any entry of a list and `*` any of a map.

    `covered` is true if the migrations handle this breaking change. `example` is an old file that it affects.
    """

    path: str
    kind: str
    breaking: bool
    message: str
    covered: bool = dataclasses.field(default=False, compare=False)
    example: dict[str, Any] | None = dataclasses.field(default=None, compare=False)


class Location(NamedTuple):
    """A position in a file of the old format, with the old and the new schema for it."""

    path: str
    route: tuple[tuple[Schema, str | int], ...]  # each old container on the way, and the step taken in it
    old: Schema
    new: Schema
    is_migrated: bool  # A version has gone up, here or further out.

    def inside(self, holder: Schema, step: str | int, spelt: str, old: Any, new: Any) -> "Location":
        path = f"{self.path}.{spelt}" if self.path and not spelt.startswith("[") else self.path + spelt
        return Location(path, (*self.route, (holder, step)), _schema(old), _schema(new), self.is_migrated)


Found = tuple[Change, Location]


class SchemaDiff:
    """Lists the changes from an old schema to a new one, each with its location."""

    def __init__(self, old_root: Schema, new_root: Schema) -> None:
        self._old_root, self._new_root = old_root, new_root
        self._has_extensions = "x-compilespec" in old_root and "x-compilespec" in new_root
        self._open: list[tuple[int, int]] = []  # containers being compared, which may contain themselves

    def of_roots(self) -> Iterator[Found]:
        return self._values(Location("", (), self._old_root, self._new_root, False))

    def _values(self, place: Location) -> Iterator[Found]:
        before, after = alternatives(place.old, self._old_root), alternatives(place.new, self._new_root)
        found = [*_at(place, listed_values(before, after)), *self._types(before, after, place)]
        if not any(change.kind == "narrowed-type" and change.path == place.path for change, _ in found):
            yield from _at(place, readings(before, after, self._has_extensions))
        yield from found

    def _types(self, before: list[Schema], after: list[Schema], place: Location) -> Iterator[Found]:
        for was in (each for each in before if each["type"] != "enum"):
            tags = tags_of(was, self._old_root)
            fitting = [each for each in after if _holds(each["type"], was["type"])]
            candidates = [each for each in fitting if self._is_same_variant(was, each)]
            if candidates:
                outcomes = [list(self._same_type(was, each, place)) for each in candidates]
                yield from min(outcomes, key=lambda found: (sum(c.breaking for c, _ in found), len(found)))
            elif fitting:
                tag = place.inside(was, was["x-tag"], was["x-tag"], was["properties"][was["x-tag"]], False)
                yield from _at(
                    tag, [Verdict("narrowed-enum", True, f"no longer takes {json.dumps(tags[0])}")]
                )
            else:
                yield from _at(place, [Verdict("narrowed-type", True, f"no longer takes any {was['type']}")])
        for now in (each for each in after if each["type"] != "enum"):
            fitting = [each for each in before if _holds(each["type"], now["type"])]
            if not fitting:
                yield from _at(place, [Verdict("widened-type", False, f"now also takes any {now['type']}")])
            elif not any(self._is_same_variant(each, now) for each in fitting):
                message = f"now also takes {now['x-tag']}: {tags_of(now, self._new_root)[0]}"
                yield from _at(place, [Verdict("widened-enum", False, message)])

    def _is_same_variant(self, old: Schema, new: Schema) -> bool:
        was, now = tags_of(old, self._old_root), tags_of(new, self._new_root)
        return not was or not now or any(tag in now for tag in was)

    def _same_type(self, old: Schema, new: Schema, place: Location) -> Iterator[Found]:
        if not self._has_extensions and old["type"] == "string":  # Released schemas left these bounds out.
            new = {
                key: value for key, value in new.items() if key in old or key not in ("ge", "gt", "le", "lt")
            }
        yield from _at(place, ranges(old, new))
        if old["type"] == "object":
            yield from self._object(old, new, place)
        if old["type"] == "array":
            fixed = old.get("prefixItems", []), new.get("prefixItems", [])
            for index in range(max(map(len, fixed))):
                was, now = (
                    value_at(each, ("prefixItems", index), each.get("items", {})) for each in (old, new)
                )
                yield from self._values(place.inside(old, index, f"[{index}]", was, now))
            pair = id(old.get("items")), id(new.get("items"))
            if ("items" in old or ("items" in new and not fixed[0])) and pair not in self._open:
                self._open.append(pair)
                yield from self._values(
                    place.inside(old, 0, "[]", old.get("items", {}), new.get("items", {}))
                )
                self._open.pop()

    def _object(self, old: Schema, new: Schema, place: Location) -> Iterator[Found]:
        pair = id(old.get("properties", _entry_schema(old))), id(new.get("properties", _entry_schema(new)))
        if pair in self._open:
            return
        versions = [value_at(each, ("properties", "bc_version", "const"), 1) for each in (old, new)]
        place = place._replace(is_migrated=place.is_migrated or versions[1] > versions[0])
        self._open.append(pair)
        if "properties" in old and "properties" not in new:
            yield from _at(place, [Verdict("changed-meaning", True, "is no longer a section, with defaults")])
        else:
            yield from self._keys(old, new, place)
            yield from self._entries(old, new, place)
        self._open.pop()

    def _keys(self, old: Schema, new: Schema, section: Location) -> Iterator[Found]:
        before, after = properties_of(old), properties_of(new)
        of_variant = "".join(f" ({old['x-tag']}: {tag})" for tag in tags_of(old, self._old_root)[:1])
        was_required, is_required = required_keys(old), required_keys(new)
        added = [key for key in after if key not in before]
        # The key that each old one now stands for.
        successors = {key: replacement(after[key]) or key for key in before if key in after}
        supplied = {parse_path(successors[key]) for key in was_required & successors.keys()}
        for key in [*(key for key in before if key not in after), *after]:
            verdicts = []
            place = section.inside(
                old, key, format_path((key,)), before.get(key, False), after.get(key, False)
            )
            if key not in after:
                twins = [other for other in added if _rules(after[other]) == _rules(before[key])]
                message = f"is gone, and seems to be {twins[0]} now" if len(twins) == 1 else "is gone"
                verdicts.append(Verdict("renamed-key" if len(twins) == 1 else "removed-key", True, message))
            elif key in is_required and not self._is_supplied(after[key], (key,), supplied):
                verdicts.append(Verdict("new-required-key", True, "is now required"))
            elif key in added:
                verdicts.append(
                    Verdict("added-key", False, "is new" if key in is_required else "is new, and optional")
                )
            elif key in was_required - is_required and successors[key] == key:
                verdicts.append(Verdict("now-optional", False, "is no longer required"))
            found = [
                *_at(place, verdicts),
                *(self._setting(key, old, new, place, successors) if key in successors else ()),
            ]
            for change, where in found:
                yield dataclasses.replace(change, message=change.message + of_variant), where

    def _is_supplied(self, setting: Schema, path: tuple[str, ...], supplied: set[Any]) -> bool:
        """Whether every old file gives this required setting, or all that is required in it."""
        if path in supplied or not any(each[: len(path)] == path for each in supplied):
            return path in supplied
        [section, *_] = alternatives(setting, self._new_root)
        return all(
            self._is_supplied(section["properties"][key], (*path, key), supplied)
            for key in required_keys(section)
        )

    def _setting(
        self, key: str, old: Schema, new: Schema, place: Location, successors: dict[str, str]
    ) -> Iterator[Found]:
        if key == "bc_version":
            was, now = place.old["const"], place.new["const"]
            yield from _at(
                place, [Verdict("new-version", now < was, f"goes from {was} to {now}")] * (was != now)
            )
            return
        stood_for, verdicts = replacement(place.old), []
        if stood_for is not None:
            head, dot, rest = stood_for.partition(".")
            if successors.get(head, head) + dot + rest != successors[key]:
                verdicts.append(
                    Verdict("changed-meaning", True, f"stood for {stood_for}, and now for {successors[key]}")
                )
        elif successors[key] != key:
            verdicts.append(Verdict("deprecated-key", False, "is now deprecated"))
            rivals = [
                other
                for other in successors
                if other != key
                and successors[other] == successors[key]
                and not replacement(old["properties"][other])
            ]
            if rivals or (
                "." in successors[key] and _follow(old, successors[key], self._old_root) is not None
            ):
                verdicts.append(
                    Verdict("changed-meaning", True, f"was a setting apart from {successors[key]}")
                )
            place = place._replace(new=_follow(new, successors[key], self._new_root) or {})
        if lost := [
            each for each in place.old.get("x-names", ()) if each not in place.new.get("x-names", ())
        ]:
            verdicts.append(Verdict("changed-meaning", True, f"can no longer be written as {lost[0]}"))
        yield from _at(place, [*verdicts, *self._default(place)])
        yield from self._values(place)

    def _default(self, place: Location) -> Iterator[Verdict]:
        was, now = (each.get("default", GONE) for each in (place.old, place.new))
        if (
            self._has_extensions
            and place.old.get("x-varies") != place.new.get("x-varies")
            and (was, now) != (GONE,) * 2
        ):
            message = "no longer varies" if "x-varies" in place.old else "now varies"
            yield Verdict("changed-default", True, f"its default {message} between processes")
        if was is GONE or now is GONE:
            return
        is_set = place.new.get("x-unordered") and isinstance(was, list) and isinstance(now, list)
        if not same(*(unordered(each) if is_set else _without_versions(each) for each in (was, now))):
            yield Verdict(
                "changed-default", True, f"its default goes from {json.dumps(was)} to {json.dumps(now)}"
            )
        elif now is not None and is_nullable(place.new, self._new_root) > is_nullable(
            place.old, self._old_root
        ):
            yield Verdict("changed-meaning", True, f"null stood for {json.dumps(was)}, and is now a value")

    def _entries(self, old: Schema, new: Schema, place: Location) -> Iterator[Found]:
        was, now = (_entry_schema(each) for each in (old, new))
        if was is not False and now is False:
            yield from _at(place, [Verdict("narrowed-type", True, "no longer takes any key")])
        elif was is not False:
            if (was, now) != (True, True):
                yield from self._values(place.inside(old, "*", "*", was, now))
            keys = place._replace(old=_key_schema(old), new=_key_schema(new))
            if keys.old != keys.new and (self._has_extensions or "propertyNames" in old):
                for change, _ in self._values(keys):
                    yield dataclasses.replace(change, message=f"its keys: {change.message}"), place


def is_nullable(setting: Schema, root: Schema) -> bool:
    return any(each["type"] == "null" for each in alternatives(setting, root))


def _at(place: Location, verdicts: Iterable[Verdict]) -> Iterator[Found]:
    return ((Change(path=place.path, **verdict._asdict()), place) for verdict in verdicts)


def _schema(schema: Schema | bool) -> Schema:
    return schema if isinstance(schema, dict) else {} if schema else {"enum": []}


def _entry_schema(mapping: Schema) -> Any:
    return next(
        iter(mapping.get("patternProperties", {}).values()), mapping.get("additionalProperties", True)
    )


def _key_schema(mapping: Schema) -> Schema:
    if "x-keys" in mapping:
        return dict(mapping["x-keys"])
    names = mapping.get("propertyNames", {})
    patterns = {"pattern": min(mapping["patternProperties"])} if "patternProperties" in mapping else {}
    return (
        dict(names) if names.keys() & {"$ref", "enum", "const"} else {"type": "string", **names, **patterns}
    )


def _follow(section: Schema, path: str, root: Schema) -> Schema | None:
    """The setting at `path`, with the default that it has there."""
    setting: Schema = section
    for depth, step in enumerate(parse_path(path)):
        holders = [each for each in alternatives(setting, root) if step in each.get("properties", ())]
        if not holders:
            return None
        outer = setting.get("default", {}) if depth else {}
        own = {} if isinstance(outer, dict) and step not in outer else {"default": value_at(outer, (step,))}
        setting = {**holders[0]["properties"][step], **own}
    return setting


def _holds(new_type: str, old_type: str) -> bool:
    if old_type == "null":
        return new_type == "null"
    return new_type in (old_type, "value") or (old_type, new_type) == ("integer", "number")


def _rules(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key != "description"}


def _without_versions(data: Any) -> Any:
    if isinstance(data, list):
        return [_without_versions(item) for item in data]
    if not isinstance(data, dict):
        return data
    return {key: _without_versions(value) for key, value in data.items() if key != "bc_version"}
