"""Generates values and files that are valid under an old schema."""

import math
import re
from collections.abc import Iterator
from typing import Any

from compilespec.core.compat.changes import Location
from compilespec.core.compat.values import BOUNDS, amount, takes
from compilespec.core.declare.schema_reading import (
    Schema,
    alternatives,
    properties_of,
    replacement,
    required_keys,
)
from compilespec.core.keypath import GONE, edited, format_path

_NUMBERS = (1, 2, 3, 7, 0, -1, 64, 10**6, 10**12, -(10**6), 0.5, 1.25, -0.5)
_TEXTS = ("a", "b1", "1", "Two words", "", "x" * 300, "a/b.c")
_BY_FORMAT = {
    "uri": "https://example.com/",
    "uuid": "12345678-1234-4234-8234-123456789012",
    "email": "a@example.com",
    "ipv4": "192.0.2.1",
    "date": "2000-01-01",
    "time": "10:00:00",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "PT1S",
}
_MOST_SIZE = 300
_DEEPEST = 3


class Examples:
    """Makes values for the settings of one schema, and small files that hold them."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self.lacking: set[str] = set()  # required keys for which no value could be made

    def of(self, schema: Any, depth: int = 0) -> Iterator[Any]:
        """Yields values that the schema accepts, the simplest first."""
        if isinstance(schema, dict):
            yield from schema.get("examples", ())
        for each in alternatives(schema, self._root):
            if each["type"] == "object":
                yield from self._mappings(each, depth)
            elif each["type"] == "array":
                yield from self._lists(each, depth)
            else:
                yield from (value for value in _scalars(each) if takes(each, value))

    def places(self, place: Location, outer: tuple[int, ...] = ()) -> Iterator[Location]:
        """Yields the location of every setting below this one."""
        for each in alternatives(place.old, self._root):
            inner: list[tuple[Any, str, Any]] = [
                (key, format_path((key,)), setting) for key, setting in properties_of(each).items()
            ]
            inner += [(0, "[]", each["items"])] if "items" in each else []
            inner += [("*", "*", each["additionalProperties"])] if each.get("additionalProperties") else []
            for step, spelt, setting in inner:
                if step != "bc_version" and id(setting) not in outer:
                    yield (below := place.inside(each, step, spelt, setting, {}))
                    yield from self.places(below, (*outer, id(setting)))

    def file_with(self, place: Location, value: Any) -> dict[str, Any]:
        """Makes the smallest file that has the value at this location, or lacks it if the value is GONE."""
        for holder, step in reversed(place.route):
            if holder["type"] == "array":
                least: Any = next(self._lists(holder, _DEEPEST), [])
                value = [value] * max(len(least), 1) if "items" in holder else edited(least, {(step,): value})
            else:
                key = self._keys(holder)[0] if step == "*" and "properties" not in holder else step
                least = self._least(holder, _DEEPEST)
                least.pop(replacement(holder.get("properties", {}).get(step, {})) or "", None)
                value = edited(least, {(key,): value})
        return dict(value) if value is not GONE else {}

    def _first(self, schema: Any, depth: int) -> Any:
        found = (value for value in self.of(schema, depth) if value is not None)
        return next(found, None) if depth < 4 * _DEEPEST else None

    def _least(self, section: Schema, depth: int) -> dict[str, Any]:
        needed = required_keys(section) | {"bc_version", section.get("x-tag")}
        settings = section.get("properties", {})
        if section.get("minProperties") and not needed & settings.keys():
            needed.update(list(settings)[:1])
        least = {key: self._first(each, depth + 1) for key, each in settings.items() if key in needed}
        self.lacking.update(key for key, value in least.items() if value is None)
        return least

    def _mappings(self, schema: Schema, depth: int) -> Iterator[dict[str, Any]]:
        if "properties" not in schema:
            entries = schema.get("additionalProperties", True)
            yield from (
                {key: self._first(entries, depth + 1)} for key in self._keys(schema) if depth < _DEEPEST
            )
            yield {}
            return
        least = self._least(schema, depth)
        yield least
        for key, setting in properties_of(schema).items() if depth < _DEEPEST else ():
            if key not in ("bc_version", schema.get("x-tag")) and not replacement(setting):
                others = (each for each in self.of(setting, depth + 1) if each != setting.get("default"))
                yield from ({**least, key: value} for value, _ in zip(others, range(2), strict=False))

    def _keys(self, mapping: Schema) -> list[str]:
        keys = mapping.get("x-keys") or {"type": "string", **mapping.get("propertyNames", {})}
        return [str(key) for key in self.of(keys) if key != ""][:8] or ["a"]

    def _lists(self, schema: Schema, depth: int) -> Iterator[list[Any]]:
        if "prefixItems" in schema:
            yield [self._first(each, depth + 1) for each in schema["prefixItems"]]
            return
        least, most = schema.get("minItems", 0), min(schema.get("maxItems", _MOST_SIZE), _MOST_SIZE)
        if depth >= _DEEPEST and not least:
            yield []
            return
        items = [
            each for each, _ in zip(self.of(schema.get("items", {}), depth + 1), range(20), strict=False)
        ]
        if not schema.get("uniqueItems"):
            yield from ([item] * max(least, 1) for item in items if most)
            yield from (items[:1] * size for size in (least, 2, most) if least <= size <= most)
        yield from (items[:size] for size in (least, 1, 2, len(items)) if least <= size <= most)


def _scalars(schema: Schema) -> Iterator[Any]:
    kind = schema["type"]
    if schema.get("default") is not None and not isinstance(schema["default"], dict | list):
        yield schema["default"]
    yield from () if schema.get("doNotSuggest") else schema.get("enum", ())
    yield from {"boolean": (True, False), "null": (None,), "value": (1, "a")}.get(kind, ())
    bounds = [schema[name] for names in BOUNDS.values() for name in names if name in schema]
    if kind in ("integer", "number"):
        step = schema.get("multipleOf") or schema.get("multiple_of") or 1
        edges = [amount(bound) for bound in bounds]
        near = [(math.floor(edge / step) + offset) * step for edge in edges for offset in (0, 1, -1)]
        middle = [sum(edges) / len(edges)] if edges else []
        numbers = (*(each * step for each in _NUMBERS), *edges, *near, *middle)
        yield from (int(each) if each == int(each) else each for each in numbers)
    if kind == "string" and schema.get("x-reads") not in ("duration", "size", "import"):
        sizes = (min(schema[name], _MOST_SIZE) for name in ("minLength", "maxLength") if name in schema)
        if text := _BY_FORMAT.get(re.sub("(?<=uuid).", "", schema.get("format", ""))):
            yield from (text, *bounds)
            return
        yield from _matching(schema.get("pattern", "a"))
        yield from (*_TEXTS, *("a" * size for size in sizes), *bounds)
    if kind == "string" and schema.get("x-reads") == "import":
        yield from ("math.cos", "math.sin")


def _matching(pattern: str) -> Iterator[str]:
    """Guesses a text that matches the regular expression. This works for the usual patterns."""
    steps = {
        r"^\^|\$$|\(\?:": lambda found: "(" * found[0].startswith("("),
        r"\[(\\?.)[^\]]*\]": lambda found: "a" if found[1] == "^" else found[1],
        r"\\[dwS]|(?<!\\)\.": lambda found: "1" if found[0] == r"\d" else "a",
        r"\(([^|()]*)[^()]*\)|\|.*": lambda found: found[1] or "",
        r"(.)\{(\d{1,2})[^}]*\}": lambda found: found[1] * int(found[2]),
        r"(?<!\\)[+*?]|\\": lambda found: "",
    }
    for search, replacement_of in steps.items():
        pattern = re.sub(search, replacement_of, pattern)
    yield pattern
