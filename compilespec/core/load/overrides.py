"""Single settings from `--set KEY=VALUE` flags and environment variables."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from compilespec.core.declare.fields import Nesting, Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error, quoted, warning
from compilespec.core.keypath import KeyPath, format_path, parse_path
from compilespec.core.load.merging import Merger
from compilespec.core.load.migration import deprecation
from compilespec.core.load.origins import Layer
from compilespec.core.load.type_faults import setting_paths, unknown_key
from compilespec.core.suggest import nearest
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.yaml_reader import parse_yaml

_ASSIGNMENT = re.compile(r'((?:"(?:[^"\\]|\\.)*"|[^="+])+?)\s*(\+?=)(.*)', re.DOTALL)


def apply_flag(merger: Merger, cls: type[Section], text: str) -> list[Diagnostic]:
    layer = Layer(f"--set {text}")
    match = _ASSIGNMENT.fullmatch(text.strip())
    try:
        path = parse_path(match[1] if match else "?")
    except ValueError:
        hint = 'as in section.key=1, list[0].key=text, list+=item or map["dotted.key"]=null'
        return [error("bad-override", "expected KEY=VALUE", hint=hint, file=layer.name)]
    return _apply(merger, cls, layer, path, match[3].strip(), append=match[2] == "+=") if match else []


def apply_environment(
    merger: Merger, cls: type[Section], prefix: str, environment: Mapping[str, str]
) -> Iterator[Diagnostic]:
    """`APP_PRECISION__COMPUTE` sets `precision.compute`; one underscore will do where it is unambiguous."""
    prefix = prefix.removesuffix("_") + "_"
    names = {"__".join(map(str, path)).upper(): path for path in setting_paths(cls)}
    setters: dict[KeyPath, str] = {}
    for variable, text in sorted(environment.items()):
        if not variable.upper().startswith(prefix.upper()) or not text.strip():
            continue
        layer = Layer(f"${variable}")
        name = variable[len(prefix) :]
        path = _variable_path(cls, name, names)
        if path is not None and setters.setdefault(path, variable) != variable:
            yield error("duplicate-key", f"${setters[path]} sets this too", path, file=layer.name)
        elif path is not None:
            yield from _apply(merger, cls, layer, path, text.strip(), append=False)
        elif meant := nearest(name, names, cutoff=0.8):
            yield error(
                "unknown-key", "this is no setting", hint=f"did you mean {prefix}{meant}?", file=layer.name
            )
        else:
            # Only a warning: platforms define variables such as APP_PORT for their own ends.
            yield warning("unknown-key", "this variable names no setting, and is ignored", file=layer.name)


def _variable_path(cls: type[Section], name: str, names: Mapping[str, KeyPath]) -> KeyPath | None:
    flat = [path for known, path in names.items() if known.replace("__", "_") == name.upper()]
    if name.upper() not in names and len(flat) == 1:
        return flat[0]
    nesting: Nesting | None = Nesting("section", section=cls)
    path: list[str | int] = []
    for part in name.split("__"):
        if nesting is None:
            return None
        if nesting.section is not None:
            keys = {key.upper(): key for key in (*nesting.section._fields, *nesting.section.deprecated)}
            if part.upper() not in keys:
                return None
            path.append(keys[part.upper()])
        else:
            path.append(int(part) if nesting.kind == "list" and re.fullmatch("[0-9]{1,9}", part) else part)
        nesting = nesting.child(path[-1])
    return tuple(path)


def _apply(
    merger: Merger, cls: type[Section], layer: Layer, path: KeyPath, text: str, append: bool
) -> list[Diagnostic]:
    found: list[Diagnostic] = []
    try:
        path, nesting = _resolve(cls, path, found)
        value = _value(text, nesting, path)
        if not append:
            merger.assign(layer, path, value)
        elif nesting.kind in ("list", "free"):
            merger.append(layer, path, value if isinstance(value, list) else [value])
        else:
            found.append(error("bad-override", "'+=' appends to a list, and this is none", path))
    except SpecError as refused:
        found += refused.diagnostics
    return [dataclasses.replace(each, file=layer.name, line=None, column=None) for each in found]


def _resolve(cls: type[Section], path: KeyPath, warnings: list[Diagnostic]) -> tuple[KeyPath, Nesting]:
    """The path with deprecated keys replaced, and the type that it leads to."""
    nesting = Nesting("section", section=cls)
    done: KeyPath = ()
    while path:
        step, path = path[0], path[1:]
        if nesting.section is not None and step in nesting.section.deprecated:
            replacement = nesting.section.deprecated[str(step)]
            warnings.append(deprecation((*done, step), replacement))
            path = parse_path(replacement) + path
            continue
        child = nesting.child(step)
        if child is None and nesting.section is not None:
            raise SpecError(unknown_key(cls, (*done, step)))
        if child is None:
            hint = f"name an entry, as in {format_path((*done, 0))}" if nesting.kind == "list" else None
            raise SpecError(error("bad-override", f"this has no entry {quoted(step)}", done, hint=hint))
        nesting, done = child, (*done, step)
    return done, nesting


def _value(text: str, nesting: Nesting, path: KeyPath) -> Any:
    """The value as YAML, except that text needs no quotes and a list no brackets."""
    if re.search("[\ud800-\udfff]", text):
        raise SpecError(error("bad-override", "the value is not valid text in this locale", path))
    if text in ("null", "~"):
        return None
    if nesting.kind == "text" and not text.startswith(("'", '"')):
        return text
    if nesting.kind == "list" and text and not text.startswith("["):
        if nesting.item is not None and nesting.item.kind == "text" and not re.search("['\"]", text):
            return [item.strip() for item in text.split(",")]
        text = f"[{text}]"
    value, duplicates = parse_yaml(text)
    if duplicates:
        raise SpecError(error("duplicate-key", "this key is given twice", path + duplicates[0].path))
    if value is BLANK:
        raise SpecError(error("bad-override", "the value is missing", path, hint="null resets a setting"))
    return value
