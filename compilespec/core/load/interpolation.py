"""`${...}` and `???`, which OmegaConf resolves in the merged data when it is asked to."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import pydantic

from compilespec.core import limits
from compilespec.core.declare.dynamic import plain, same
from compilespec.core.declare.forms import FREE, REQUIRED, Form
from compilespec.core.declare.spellings import scalar_in
from compilespec.core.diagnostics import Diagnostic, error, quoted, warning
from compilespec.core.keypath import GONE, KeyPath, edited, entries, format_path, is_within, value_at
from compilespec.core.load.origins import Source
from compilespec.core.text.parsed import BLANK, MISSING, is_template

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_ENV_RESOLVER = "compilespec.env"
_variables: ContextVar[Mapping[str, str]] = ContextVar("variables")


class Interpolation(NamedTuple):
    source: Source
    faults: Sequence[Diagnostic] = ()
    defaults: Sequence[tuple[KeyPath, KeyPath, Any]] = ()  # where one is referred to, its path, and its value

    def outdated(self, root: Form, settings: Any) -> list[Diagnostic]:
        """Reports each reference to a default that the class replaced with a derived value."""
        in_force = plain(settings, "all", root) if self.defaults else None
        hint = "give that setting a value"
        return self.source.locate(
            error(
                "bad-interpolation",
                f"{format_path(target)} is derived later by the class, so it cannot be referred to",
                path,
                hint=hint,
            )
            for path, target, value in self.defaults
            if not same(value_at(in_force, target, value), value)
        )


def left_as_text(root: Form, source: Source) -> list[Diagnostic]:
    hint = "to resolve it as OmegaConf does, pass interpolate=True to load, or --interpolate to the command"
    data = _with_every_default(root, source.data, REQUIRED) if root.holds("templates") else source.data
    found = (
        warning(
            "not-interpolated", f"{'???' if text == MISSING else '${...}'} is read as text", path, hint=hint
        )
        for path, text in _texts(data)
        if is_template(text) and ((layer := source.giver(path)) is None or layer.file)
    )
    return source.locate(itertools.islice(found, limits.MAX_DIAGNOSTICS))


def converted_templates(source: Source) -> list[Diagnostic]:
    """Reports each `${...}` that a migration converted, as it got the template and not its value."""
    message, hint = (
        "a migration converts this value, so it cannot be interpolated",
        "write it for the current version",
    )
    paths = (
        path
        for layer in source.layers
        for path in layer.document._noted("template")
        if source.giver(path) is layer
    )
    return source.locate(error("cannot-migrate", message, path, hint=hint) for path in paths)


def interpolated(root: Form, source: Source, variables: Mapping[str, str] | None) -> Interpolation:
    """Resolves every template. A reference sees defaults, and in a section's base that section first."""
    try:
        from omegaconf.errors import OmegaConfBaseException
    except ImportError:
        hint = "pip install 'compilespec[omegaconf]'"
        return Interpolation(source, [error("missing-package", "interpolation needs omegaconf", hint=hint)])
    if refused := converted_templates(source):
        return Interpolation(source, refused)

    whole = _with_every_default(root, source.data, REQUIRED)
    texts = {path: text for path, text in _texts(whole) if text == MISSING or "${" in text}
    if not texts:
        return Interpolation(source)
    templates = {
        path: _for_omegaconf(root, whole, source, path, text, variables) for path, text in texts.items()
    }
    if (path := _too_long(whole, templates)) is not None:
        message = (
            f"with its references resolved, this is over {limits.MAX_INTERPOLATED:,} characters or values"
        )
        return Interpolation(source, source.locate([error("over-limit", message, path)]))
    config, values, faults = _config(whole, templates), {}, {}
    token = _variables.set(variables or {})
    for step in ("parse", "resolve"):
        for path in (each for each in templates if each not in faults):
            holder = functools.reduce(lambda node, key: node[key], path[:-1], config)
            try:
                if step == "parse":
                    holder[path[-1]] = templates[path]
                else:
                    values[path] = _as_its_type(
                        root.along(path, whole)[-1] or FREE, _as_data(holder[path[-1]])
                    )
            except (OmegaConfBaseException, RecursionError) as fault:
                faults[path] = _fault(path, texts[path], fault)
    _variables.reset(token)
    told = [
        each
        for path, each in faults.items()
        if not faults.keys() & set(_references(templates[path])) - {path}
    ]
    defaults = [
        (path, target, value_at(whole, target))
        for path in values
        for target in _references(templates[path])
        if source.giver(target) is None and not any(is_within(each, target) for each in templates)
    ]
    source = dataclasses.replace(source, data=edited(source.data, values))
    return Interpolation(
        source, source.locate((told or [*faults.values()])[: limits.MAX_DIAGNOSTICS]), defaults
    )


def _fault(path: KeyPath, text: str, fault: Exception) -> Diagnostic:
    if text == MISSING:
        return error("missing-key", "this is marked ??? and nothing gives it", path)
    return error("bad-interpolation", str(fault).partition("\n")[0], path)


def _texts(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    for step, entry in entries(data):
        yield from [((*path, step), entry)] if type(entry) is str else _texts(entry, (*path, step))


def _with_every_default(form: Form, data: Any, default: Any) -> Any:
    form = form.of(data, default)
    if data is BLANK or (data is None and not form.nullable and default is not REQUIRED):
        return GONE if default is REQUIRED else plain(default, "all", form)
    steps = dict(entries(data))
    if form.section and isinstance(data, dict):
        steps = dict.fromkeys(form.section.fields, BLANK) | steps
        default = REQUIRED if form.section.is_lax or form.section.is_blank(default) else default
    usual = {step: form.default_at(step, default) if form.field(step) else REQUIRED for step in steps}
    inner: dict[KeyPath, Any] = {
        (step,): _with_every_default(form.child(step) or FREE, steps[step], usual[step]) for step in steps
    }
    return edited(data, inner)


def _for_omegaconf(
    root: Form, whole: Any, source: Source, path: KeyPath, text: str, variables: Mapping[str, str] | None
) -> str:
    """Rewrites each plain reference as a path from the root, with the keys spelt as declared."""
    layer = source.giver(path)
    homes = [layer.mount.path, ()] if layer and layer.mount else [()]

    def from_the_top(found: re.Match[str]) -> str:
        for home in [path[: -len(found[1])]] if found[1] else homes:
            target = home
            for step in _steps(found[2]):
                form = root.along(target, whole)[-1]
                step = str(step) if isinstance(value_at(whole, target), dict) else step
                target += (form.key_for(step) if form else step,)
            is_plain = all(re.fullmatch(r"[\w-]+", str(each)) for each in target)
            if is_plain and target != path and value_at(whole, target, GONE) is not GONE:
                return f"${{{'.'.join(map(str, target))}}}"
        return found[0]

    text = re.sub(rf"(?<!\\){_REFERENCE.pattern}", from_the_top, text)
    return text if variables is None else re.sub(r"(?<!\\)\$\{\s*oc\.env\s*:", f"${{{_ENV_RESOLVER}:", text)


def _steps(reference: str) -> KeyPath:
    return tuple(int(each) if each.isdecimal() else each for each in re.findall(r"[\w-]+", reference))


def _references(template: str) -> list[KeyPath]:
    return [_steps(found[2]) for found in _REFERENCE.finditer(template)]


def _too_long(whole: Any, templates: Mapping[KeyPath, str]) -> KeyPath | None:
    """Finds a template that expands past the limit. A few nested ones could keep OmegaConf busy for ever."""
    sizes: dict[KeyPath, int] = {}

    def size(path: KeyPath, depth: int = 0) -> int:
        if path not in sizes and depth < 4 * limits.MAX_DEPTH:
            sizes[path] = 0  # OmegaConf reports a circle.
            value = templates.get(path, value_at(whole, path))
            inner = _references(value) if path in templates else [(*path, step) for step, _ in entries(value)]
            sizes[path] = (len(value) if type(value) is str else 1) + sum(
                size(each, depth + 1) for each in inner
            )
        return sizes.get(path, 0)

    return next((path for path in templates if size(path) > limits.MAX_INTERPOLATED), None)


def _config(whole: Any, templates: Mapping[KeyPath, str]) -> Any:
    """Makes the OmegaConf config without the templates, as one that does not parse would fail it all."""
    from omegaconf import OmegaConf, __version__

    if not OmegaConf.has_resolver(_ENV_RESOLVER):
        name = "register_new_resolver" if __version__.startswith("2.3") else "register_resolver"
        getattr(OmegaConf, name)(_ENV_RESOLVER, _variable, replace=True)
    return OmegaConf.create(edited(whole, dict.fromkeys(templates, MISSING)), flags={"allow_objects": True})


def _variable(name: str, *default: Any) -> str | None:
    """Resolves `oc.env` from the mapping that was passed as `env`."""
    if name not in _variables.get() and not default:
        raise KeyError(f"there is no variable {quoted(name)}")
    found = _variables.get().get(name, *default)
    return None if found is None else str(found)


def _as_data(value: Any) -> Any:
    from omegaconf import OmegaConf

    is_container = OmegaConf.is_config(value)
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_container else value


def _as_its_type(form: Form, value: Any) -> Any:
    """Converts a resolved value to the setting's type, as an environment variable is always text."""
    if form.kind == "text" and type(value) in (bool, int, float):
        return str(value)
    if type(value) is str and form.of(value).marks & {"number", "spelt"}:
        try:
            form.adapter.validate_python([value])
        except pydantic.ValidationError:
            read = scalar_in(value.strip())
            is_bit = "boolean" in form.marks and type(read) is int and read in (0, 1)
            return bool(read) if is_bit else read if type(read) in (bool, int, float) else value
    return value
