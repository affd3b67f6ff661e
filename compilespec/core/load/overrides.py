"""Single settings from `--set KEY=VALUE` flags, mappings and environment variables."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pydantic

from compilespec.core.declare.dynamic import key_text
from compilespec.core.declare.forms import FREE, Form, Section
from compilespec.core.diagnostics import MASK, Diagnostic, SpecError, error, quoted, under, warning
from compilespec.core.keypath import KeyPath, format_path, parse_path
from compilespec.core.load.checking.type_faults import setting_paths, unknown_key
from compilespec.core.load.defaults import without_versions
from compilespec.core.load.merging import Merger, as_data
from compilespec.core.load.migrating.document import Document
from compilespec.core.load.migrating.migration import deprecation
from compilespec.core.load.migrating.respelling import respellings, respelt
from compilespec.core.load.origins import Assignment, Layer
from compilespec.core.suggest import nearest
from compilespec.core.text.parsed import BLANK
from compilespec.core.text.yaml_reader import parse_yaml, plain_scalar

_ASSIGNMENT = re.compile(r'((?:"(?:[^"\\]|\\.)*"|[^="+])+?)\s*(\+?=)(.*)', re.DOTALL)


def apply_overrides(
    merger: Merger, section: Section, overrides: Iterable[str] | Mapping[str, Any]
) -> Iterator[Diagnostic]:
    if not isinstance(overrides, Mapping):
        for text in overrides:
            yield from _apply_flag(merger, section, text)
        return
    try:
        for key, value in as_data(overrides).items():
            if key != "bc_version" or value != section.bc_version:
                yield from _apply_data(merger, section, _path_or_none(str(key)) or (str(key),), value)
    except SpecError as refused:
        yield from refused.diagnostics


def _apply_flag(merger: Merger, section: Section, text: str) -> list[Diagnostic]:
    match = _ASSIGNMENT.fullmatch(text.strip())
    path = _path_or_none(match[1]) if match else None
    if section.form.holds("secret"):
        form = section.form.along(path, merger.data)[-1] if path else None
        if form is None or form.holds("secret"):
            text = f"{match[1]}{match[2]}{MASK}" if match and path else MASK
    layer = Layer(f"--set {text}")
    if match is None or path is None:
        hint = 'as in section.key=1, list[0].key=text, list+=item or map["dotted.key"]=null'
        return [error("bad-override", "expected KEY=VALUE", hint=hint, file=layer.name)]
    return _apply(merger, section, layer, path, functools.partial(_value, match[3].strip()), match[2] == "+=")


def assign_again(merger: Merger, section: Section, assignment: Assignment) -> list[Diagnostic]:
    """Applies what was aimed into a typed map, now that its class is known."""
    layer, path, read, append, _ = assignment
    if path == ("bc_version",) and read(FREE, path) == section.bc_version:
        return []
    if (layer.name or "").startswith("$"):
        path = _variable_path(section, "__".join(map(str, path)), _variable_names(section)) or path
    return _apply(merger, section, layer, path, read, append)


def _apply_data(merger: Merger, section: Section, path: KeyPath, value: Any) -> Iterator[Diagnostic]:
    form = section.form.along(path, merger.data)[-1]
    if form is not None and form.holds("keyed"):
        value = _with_text_keys(value)
    if form is None or form.kind != "section" or not isinstance(value, dict) or not value:
        yield from _apply(merger, section, Layer(f"overrides[{format_path(path)!r}]"), path, lambda *_: value)
        return
    tag = form.variants and form.variants.tag
    for key in sorted(value, key=lambda key: key != tag):
        if key != "bc_version" or value[key] != (form.section and form.section.bc_version):
            yield from _apply_data(merger, section, (*path, key), value[key])


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key_text(key): _with_text_keys(entry) for key, entry in value.items()}
    return value


def _path_or_none(text: str) -> KeyPath | None:
    try:
        return parse_path(text)
    except ValueError:
        return None


def apply_environment(
    merger: Merger, section: Section, prefix: str, environment: Mapping[str, str]
) -> Iterator[Diagnostic]:
    """Applies variables such as `APP_PRECISION__COMPUTE`. One underscore will do if it is unambiguous."""
    prefix = prefix.removesuffix("_") + "_"
    names = _variable_names(section)
    setters: dict[KeyPath, str] = {}
    for variable, text in sorted(environment.items()):
        if not variable.upper().startswith(prefix.upper()) or not text.strip():
            continue
        layer = Layer(f"${variable}")
        name = variable[len(prefix) :]
        path = _variable_path(section, name, names)
        if path is not None and setters.setdefault(path, variable) != variable:
            yield error("duplicate-key", f"${setters[path]} sets this too", path, file=layer.name)
        elif path is not None:
            yield from _apply(merger, section, layer, path, functools.partial(_variable_value, text.strip()))
        elif meant := nearest(name, names, cutoff=0.8):
            yield error(
                "unknown-key",
                "this variable names no setting",
                hint=f"did you mean {prefix}{meant}?",
                file=layer.name,
            )
        else:
            # Only a warning: platforms define variables such as APP_PORT for their own ends.
            yield warning("unknown-key", "this variable names no setting, and is ignored", file=layer.name)


def _variable_names(section: Section) -> dict[str, KeyPath]:
    return {"__".join(map(str, path)).upper().replace("-", "_"): path for path in setting_paths(section.form)}


def _variable_path(section: Section, name: str, names: Mapping[str, KeyPath]) -> KeyPath | None:
    flat = [path for known, path in names.items() if known.replace("__", "_") == name.upper()]
    if name.upper() not in names and len(flat) == 1:
        return flat[0]
    form: Form | None = section.form
    path: list[str | int] = []
    for part in name.split("__"):
        if form is None:
            return None
        keys = {spelt.upper(): key for each in form.sections_here for spelt, key in each.spellings.items()}
        if form.kind == "section" or part.upper() in keys:
            if part.upper() not in keys:
                return None
            path.append(keys[part.upper()])
        else:
            path.append(int(part) if form.kind == "list" and re.fullmatch("[0-9]{1,9}", part) else part)
        form = form.child(path[-1])
    return tuple(path)


def _apply(
    merger: Merger,
    section: Section,
    layer: Layer,
    path: KeyPath,
    read: Callable[[Form, KeyPath], Any],
    append: bool = False,
) -> list[Diagnostic]:
    found: list[Diagnostic] = []
    try:
        path, form = _resolve(section.form, merger.data, path, found)
        merger.assignments.append(Assignment(layer, path, read, append))
        given = read(form, path)
        merger.assignments[-1] = merger.assignments[-1]._replace(value=given)
        entry = form.item if append and form.item and not isinstance(given, list) else form
        typed = respelt(Document(given), dict(respellings(entry, given)))
        value = without_versions(entry, typed.data)
        found += (under(path, each) for each in typed._warnings)
        if not append:
            merger.assign(layer, path, value)
        elif form.kind in ("list", "free"):
            merger.append(layer, path, value if isinstance(value, list) else [value])
        else:
            found.append(error("bad-override", "'+=' appends to a list, and this setting is not one", path))
    except SpecError as refused:
        found += refused.diagnostics
    return [dataclasses.replace(each, file=layer.name, line=None, column=None) for each in found]


def _resolve(root: Form, data: Any, path: KeyPath, warnings: list[Diagnostic]) -> tuple[KeyPath, Form]:
    """The path with deprecated keys replaced, and the type that it leads to."""
    form, has_reader = root, False
    done: KeyPath = ()
    while path:
        step, path = key_text(path[0]) if form.kind == "map" else form.key_for(path[0]), path[1:]
        chosen = root.along(done, data)[-1] or form
        if replacement := next(
            (each.deprecated[str(step)] for each in chosen.sections if step in each.deprecated), None
        ):
            warnings.append(deprecation((*done, step), replacement))
            path = parse_path(replacement) + path
            continue
        child = chosen.child(step) or form.child(step)  # A later flag may choose another variant.
        has_reader |= any(each.has_reader for each in form.sections)
        child = child or (FREE if has_reader and form.kind == "section" else None)  # Validation decides.
        if child is None and form.kind == "section":
            raise SpecError(unknown_key(root, data, (*done, step)))
        if child is None:
            hint = f"name an entry, as in {format_path((*done, 0))}" if form.kind == "list" else None
            raise SpecError(error("bad-override", f"this has no entry {quoted(step)}", done, hint=hint))
        form, done = child, (*done, step)
    return done, form


def _variable_value(text: str, form: Form, path: KeyPath) -> Any:
    return text == "1" if "boolean" in form.marks and text in ("0", "1") else _value(text, form, path)


def _scalar_or_text(text: str, union: Form) -> Any:
    with contextlib.suppress(pydantic.ValidationError):
        union.adapter.validate_python([scalar := plain_scalar(text)])
        return scalar
    return text


def _value(text: str, form: Form, path: KeyPath) -> Any:
    """The value as YAML, except that text needs no quotes and a list no brackets."""
    if re.search("[\ud800-\udfff]", text):
        raise SpecError(error("bad-override", "the value is not valid text in this locale", path))
    if text in ("null", "~"):
        return None
    if form.kind == "text" and not text.startswith(("'", '"')):
        return text
    is_one = text[:1] not in ("[", "{", "'", '"', "") and not (form.kind == "list" and "," in text)
    if is_one and "text" in form.of(text).marks:
        return _scalar_or_text(text, form)
    if form.kind == "list" and text and not text.startswith("["):
        if form.item is not None and form.item.kind == "text" and not re.search("['\"]", text):
            return [item.strip() for item in text.split(",")]
        text = f"[{text}]"
    try:
        value, duplicates = parse_yaml(text, any_keys=form.holds("keyed"))
    except SpecError:
        if form.holds("secret"):  # The parser's own words would quote it.
            raise SpecError(error("syntax", "the value is not valid YAML", path)) from None
        raise
    if duplicates:
        raise SpecError(error("duplicate-key", "this key is given twice", path + duplicates[0].path))
    if value is BLANK:
        raise SpecError(error("bad-override", "the value is missing", path, hint="null resets a setting"))
    return value
