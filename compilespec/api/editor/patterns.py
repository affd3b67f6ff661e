"""Pieces of a schema that offer names, in patterns that JavaScript and Python read alike."""

import re
from collections.abc import Callable, Iterable, Mapping

from compilespec.core.declare.schema_reading import Schema

NULL = {"type": "null"}
ANY_TEXT, GLOB = ".*", r".*\*.*"


def escaped(text: str) -> str:
    """`re.escape` escapes more than JavaScript allows."""
    return re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", text)


def any_case(text: str, between: str = "") -> str:
    """Matches the text in any letter case, with `between` its characters. JSON Schema has no flags."""
    return between.join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else escaped(c) for c in text)


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns)) or '(?!)'})"


def choices(offered: Mapping[str, str], accepted: str = ANY_TEXT, message: str = "") -> list[Schema]:
    """Gives the members of an `anyOf`, which completes the `offered` names and shows their descriptions.

    Any other text must match `accepted` as a whole, or is flagged with `message`.
    """
    flagged = {"errorMessage": message} if message else {}
    documented = {"enumDescriptions": list(offered.values())} if any(offered.values()) else {}
    names = [{"enum": list(offered), **documented, **flagged}] if offered else []
    pattern = {} if accepted == ANY_TEXT else {"pattern": f"^(?:{accepted})$"}
    return [*names, {"type": "string", **pattern, **flagged}]


def offer(section: Schema, key: str, members: list[Schema]) -> None:
    """Replaces what a setting takes, and keeps its description."""
    description = section["properties"][key]["description"]
    section["properties"][key] = {"description": description, "anyOf": [*members, NULL]}


def rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Gives a copy with `change` applied to each schema in it, from the inside out."""

    def inner(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        return rewritten(dict(value), change) if isinstance(value, Mapping) else value

    copy = dict(schema)
    for keyword in copy.keys() & {"properties", "patternProperties", "$defs", "definitions"}:
        copy[keyword] = {name: inner(each) for name, each in copy[keyword].items()}
    for keyword in copy.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        copy[keyword] = inner(copy[keyword])
    return change(copy)
