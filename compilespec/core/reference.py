"""Describes a class's settings from its schema, for the Markdown reference and the help of flags."""

import re
from collections.abc import Callable, Iterator

from compilespec.core.declare.schema_reading import (
    Schema,
    alternatives,
    properties_of,
    replacement,
    required_keys,
    tags_of,
)
from compilespec.core.diagnostics import printable
from compilespec.core.keypath import format_path
from compilespec.core.text.writing import flow_yaml

_TYPE_NAMES = {"string": "text", "value": "anything", "password": "secret"}
_SIGNS = {"minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">"}
_SIGNS |= {"maximum": "≤", "le": "≤", "exclusiveMaximum": "<", "lt": "<"}
_NO_REAL_BOUND = 2**31 - 1
_MOST_LISTED = 12


def markdown(root: Schema) -> str:
    """Gives a table for each section, under the path where it first appears."""
    parts, seen = [], set()
    tabled: dict[str, str] = {}
    pending = [("", root)]
    for path, section in pending:
        if section.get("title") in seen:
            continue
        seen.add(section.get("title"))
        tag = "".join(" with " + _code(f"{section['x-tag']}: {each}") for each in tags_of(section, root)[:1])
        parts.append(f"{'##' if path else '#'} {_cell(section['title'])}")
        where = f"At {_code(path)}{tag}." if path else ""
        parts += filter(None, [" ".join(filter(None, [where, _cell(section.get("description", ""))]))])
        settings = properties_of(section)
        meanings = [(key, each.get("description")) for key, each in settings.items()]
        twin = tabled.setdefault(repr(meanings), section["title"])
        if twin != section["title"] and all(each.get("default", 0) is None for each in settings.values()):
            parts.append(f"It has the keys of {_code(twin)}, and each is `null` by default.")
            continue
        rows = [["Key", "Type", "Default", "Meaning"], ["---"] * 4]
        for key, setting in section["properties"].items():
            if key in settings or not path:
                default = "required" if key in required_keys(section) else default_text(key, setting, _code)
                rows.append(
                    [
                        _code(key),
                        type_text(setting, root, _code),
                        default,
                        _cell(setting.get("description", "")),
                    ]
                )
            if not replacement(setting):
                pending += _sections_in(setting, root, f"{path}.{format_path((key,))}".removeprefix("."))
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts) + "\n"


def type_text(schema: Schema | bool, root: Schema, quote: Callable[[str], str] = str) -> str:
    names = []
    for each in alternatives(schema, root):
        kind: str = each.get("x-reads") or each.get("format") or each["type"]
        if each["type"] == "enum":
            listed = [quote(flow_yaml(value)) for value in each["enum"] if not each.get("doNotSuggest")]
            names += (
                [", ".join(listed[:_MOST_LISTED]) + ", ..." * (len(listed) > _MOST_LISTED)] if listed else []
            )
        elif "properties" in each:
            names.append(quote(each["title"]))
        elif kind == "array" and "prefixItems" in each:
            names.append(
                f"list of {' and '.join(type_text(item, root, quote) for item in each['prefixItems'])}"
            )
        elif kind in ("array", "object"):
            inner = type_text(each.get("items") or each.get("additionalProperties") or True, root, quote)
            names.append(f"{'list' if kind == 'array' else 'map'} of {inner}")
        else:
            name = "text" if kind.startswith("short for") else _TYPE_NAMES.get(kind, kind)
            bounds = [f"{sign} {each[key]}" for key, sign in _SIGNS.items() if _is_worth_saying(each, key)]
            names.append(" ".join([name, *bounds]))
    return " or ".join(dict.fromkeys(names))


def default_text(key: str, setting: Schema, quote: Callable[[str], str] = str) -> str:
    if "default" in setting or key == "bc_version":
        return quote(flow_yaml(setting.get("default", 1)))
    return "varies" if setting.get("x-varies") else ""


def _is_worth_saying(schema: Schema, bound: str) -> bool:
    if (
        bound not in schema
        or schema["type"] == "null"
        or (bound, schema.get("x-reads")) == ("minimum", "size")
    ):
        return False
    return isinstance(schema[bound], str) or abs(schema[bound]) < _NO_REAL_BOUND


def _sections_in(schema: Schema | bool, root: Schema, path: str) -> Iterator[tuple[str, Schema]]:
    for each in alternatives(schema, root):
        if "properties" in each:
            yield path, each
        for item in (*each.get("prefixItems", ()), *filter(None, [each.get("items")])):
            yield from _sections_in(item, root, f"{path}[]")
        if isinstance(each.get("additionalProperties"), dict):
            yield from _sections_in(each["additionalProperties"], root, f"{path}.*")


def _cell(text: str) -> str:
    """A description may have code in backticks. The rest stays text."""
    pieces = re.split("(`[^`]*`)", " ".join(text.split()))
    pieces[::2] = (re.sub(r"[<*\\]|\](?=\()", r"\\\g<0>", piece) for piece in pieces[::2])
    return printable("".join(pieces).replace("|", "\\|"))


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{printable(text)}{padding}{fence}".replace("|", "\\|")
