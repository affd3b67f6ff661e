"""What differs between two scalar types: their ranges, their listed values, and how they are read."""

import datetime
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import pydantic

from compilespec.core.declare.dynamic import same
from compilespec.core.declare.schema_reading import Schema
from compilespec.core.declare.spellings import boolean_word

_LOWER_BOUNDS = ("minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maxLength", "maxItems", "maxProperties")
_OTHER_RULES = ("pattern", "format", "uniqueItems")
# JSON Schema's words for numbers, and pydantic's for other types. The second of each pair is exclusive.
BOUNDS = {1: ("minimum", "exclusiveMinimum", "ge", "gt"), -1: ("maximum", "exclusiveMaximum", "le", "lt")}


class Verdict(NamedTuple):
    kind: str
    breaking: bool
    message: str


def ranges(old: Schema, new: Schema) -> Iterator[Verdict]:
    for (names, before), after in zip(_tightness(old).items(), _tightness(new).values(), strict=True):
        if before != after:
            was, now = (
                ", ".join(f"{name} {each[name]}" for name in names if name in each) or f"no {names[0]}"
                for each in (old, new)
            )
            yield Verdict(
                "narrowed-range" if after > before else "widened-range",
                after > before,
                f"goes from {was} to {now}",
            )
    steps = [each.get("multipleOf", each.get("multiple_of")) for each in (old, new)]
    if steps[0] != steps[1]:
        step = steps[0] or (old["type"] == "integer")
        if steps[1] is None or (step and Fraction(str(+step)) % Fraction(str(steps[1])) == 0):
            yield Verdict("widened-range", False, f"need no longer be a multiple of {+step}")
        else:
            yield Verdict("narrowed-range", True, f"must now be a multiple of {steps[1]}")
    for name in _OTHER_RULES:
        if name in new and old.get(name) != new[name]:
            yield Verdict("narrowed-range", True, f"must now meet {name} {json.dumps(new[name])}")
        elif name in old and name not in new:
            yield Verdict("widened-range", False, f"need no longer meet {name}")


def listed_values(before: list[Schema], after: list[Schema]) -> Iterator[Verdict]:
    def refused(takers: list[Schema], givers: list[Schema]) -> str:
        values = (value for each in givers for value in each.get("enum", ()) if not isinstance(value, list))
        return ", ".join(
            json.dumps(value) for value in values if not any(takes(each, value) for each in takers)
        )

    if lost := refused(after, before):
        yield Verdict("narrowed-enum", True, f"no longer takes {lost}")
    if gained := refused(before, after):
        yield Verdict("widened-enum", False, f"now also takes {gained}")
    was, now = (
        {k: v for each in side for k, v in each.get("x-members", {}).items()} for side in (before, after)
    )
    for name in was.keys() & now.keys():
        if not same(was[name], now[name]) and any(same(was[name], value) for value in now.values()):
            yield Verdict("changed-meaning", True, f"{json.dumps(was[name])} no longer means {name}")


def readings(before: list[Schema], after: list[Schema], has_extensions: bool) -> Iterator[Verdict]:
    """Reports values that both schemas accept, but read in different ways."""
    for kind, spelt in (("string", "text"), ("number", "a number"), ("array", "a list")):
        old, new = (list(dict.fromkeys(_readers(side, kind, has_extensions))) for side in (before, after))
        # What is gone is reported as narrowed, and a boolean's words come last.
        arrived = [each for each in new if each not in old and each != "a boolean"]
        if not has_extensions or "as it stands" not in old:
            arrived = [each for each in arrived if each != "a listed value" or _shadows(before, after)]
        is_reordered = [each for each in old if each in new] != [each for each in new if each in old]
        if old and (arrived or is_reordered or (kind == "string" and _shadows(before, after))):
            message = f"{spelt} was read {_as(old)}, and is now read {_as(new)}"
            yield Verdict("changed-meaning", True, message)


def takes(alternative: Schema, value: Any) -> bool:
    """Whether this member of a union accepts the scalar. The bounds of durations and sizes count too."""
    from jsonschema import Draft202012Validator

    kind = alternative["type"]
    if kind in ("enum", "value", "object", "array"):
        return kind == "value" or any(same(value, each) for each in alternative.get("enum", ()))
    step = alternative.get("multiple_of")
    if not Draft202012Validator({**alternative, **({"multipleOf": step} if step else {})}).is_valid(value):
        return False
    bounds = [(sign, name) for sign, names in BOUNDS.items() for name in names[2:] if name in alternative]
    if not bounds or kind in ("null", "boolean"):
        return True
    try:
        margins = [(sign * (amount(value) - amount(alternative[name])), name) for sign, name in bounds]
    except ValueError:
        return False
    return all(margin > 0 or (margin == 0 and name.endswith("e")) for margin, name in margins)


def amount(bound: Any) -> float:
    """A number, a duration or a moment, as something to compare."""
    if isinstance(bound, int | float):
        return bound
    value = pydantic.TypeAdapter(float | datetime.timedelta | datetime.datetime).validate_python(bound)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp()
    return value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)


def _readers(side: list[Schema], kind: str, has_extensions: bool) -> Iterator[str]:
    for each in side:
        listed = {"string" if isinstance(value, str) else "number" for value in each.get("enum", ())}
        own = "number" if each["type"] == "integer" else each["type"]
        reads = each.get("x-reads", each.get("format")) if has_extensions else None
        if kind in listed:
            is_member = has_extensions and "x-members" in each
            yield (
                "an enum's member" if is_member else "a listed value" if kind == "string" else "as it stands"
            )
        elif kind == "string" and own == "boolean":
            yield "a boolean"
        elif kind == own == "array":
            yield "a set" if each.get("uniqueItems") else "as it stands"
        elif own in (kind, "value"):
            yield f"a {reads}" if reads and (kind, reads) != ("number", "size") else "as it stands"


def _shadows(before: list[Schema], after: list[Schema]) -> bool:
    """Whether a new listed value takes a spelling that stood for something else."""
    old, new = (
        {v for each in side for v in each.get("enum", ()) if isinstance(v, str)} for side in (before, after)
    )
    has_words = any(each["type"] == "boolean" for each in before)
    folded = {value.lower() for value in old & new}
    is_suggested = {v for each in after if not each.get("doNotSuggest") for v in each.get("enum", ())}
    return any(
        value.lower() in folded or (has_words and isinstance(boolean_word(value), bool))
        for value in (new - old) & is_suggested
    )


def _as(readers: list[str]) -> str:
    return " or ".join(each if each.startswith("as ") else f"as {each}" for each in readers)


def _tightness(schema: Schema) -> dict[tuple[str, ...], tuple[float, bool]]:
    """Each bound, as a value that is greater when the bound admits less."""
    bounds: dict[tuple[str, ...], tuple[float, bool]] = {
        (name,): (schema.get(name, 0), False) for name in _LOWER_BOUNDS
    }
    bounds |= {(name,): (-schema.get(name, math.inf), False) for name in _UPPER_BOUNDS}
    for sign, names in BOUNDS.items():
        found = [(-math.inf, False)]
        for index, name in enumerate(names):
            if name in schema and schema["type"] not in ("null", "boolean"):
                bound, is_exclusive = sign * amount(schema[name]), index % 2 == 1
                is_whole = is_exclusive and schema["type"] == "integer"
                found.append((math.floor(bound) + 1, False) if is_whole else (bound, is_exclusive))
        bounds[names] = max(found)
    return bounds
