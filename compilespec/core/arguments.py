"""Flags for a launcher's own argparse parser."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from compilespec.core.declare.forms import Form
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.core.keypath import KeyPath, format_path, value_at
from compilespec.core.settings import json_schema


class _SpecFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        _keep_past_subcommands(parser)
        if namespace.spec not in (parser.get_default(self.dest), value):
            _warn_of_replacing(namespace.spec)
        namespace.spec = value


class _OverrideFlag(argparse.Action):
    def __init__(self, *arguments: Any, path: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._prefix = f"{path}=" if path else ""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        _keep_past_subcommands(parser)
        namespace.overrides = [
            *namespace.overrides,
            self._prefix + (self.const if self.nargs == 0 else value),
        ]


class _Subcommands(argparse.Action):
    """Keeps the flags that came before a subcommand, which argparse would replace with those after it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        spec, overrides = namespace.spec, namespace.overrides
        super().__call__(parser, namespace, values, option_string)
        if namespace.overrides is not overrides:
            namespace.overrides = [*overrides, *namespace.overrides]
        if spec == parser.get_default("spec") or namespace.spec == spec:
            return
        if namespace.spec == self.choices[values[0]].get_default("spec"):  # type: ignore[index]
            namespace.spec = spec
        else:
            _warn_of_replacing(spec)


def _keep_past_subcommands(parser: Any) -> None:
    """Patches the parser's subcommands. This waits until a flag is used, as they may be added later."""
    for action in parser._actions:  # noqa: SLF001
        if action.nargs == argparse.PARSER and not isinstance(action, _Subcommands):
            action.__class__ = type(type(action).__name__, (_Subcommands, type(action)), {})


def _warn_of_replacing(earlier: str) -> None:
    hint = "to lay one file over another, name it in `extends`"
    raise_or_warn([warning("no-effect", f"a later --spec replaces {earlier}", hint=hint, file="--spec")])


def add_flags(parser: argparse.ArgumentParser, cls: type | None) -> None:
    parser.add_argument(
        "--spec",
        metavar="FILE",
        action=_SpecFlag,
        help="a YAML or JSON settings file, or - for standard input",
    )
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=VALUE",
        action=_OverrideFlag,
        default=[],
        help="override a setting; KEY+=VALUE appends to a list, and KEY=null resets",
    )
    if cls is not None:
        _add_settings(parser.add_argument_group("settings"), json_schema(cls), section_of(cls).form)


def _add_settings(group: Any, root: dict[str, Any], form: Form) -> None:
    from compilespec.core.declare.schema_reading import alternatives
    from compilespec.core.reference import default_text, type_text

    negations = []
    for steps, setting in dict(_flags(root, root, (), ())).items():
        path, kind = format_path(steps), type_text(setting, root)
        is_section = all(
            "properties" in each or each["type"] == "null" for each in alternatives(setting, root)
        )
        default = "" if is_section else default_text(path, setting)
        words = [setting.get("description", ""), f"({kind}{'; default: ' if default else ''}{default})"]
        shared = {"dest": "overrides", "action": _OverrideFlag, "path": path, "default": argparse.SUPPRESS}
        text = " ".join(words).strip().replace("%", "%%") if _is_listed(form, steps) else argparse.SUPPRESS
        names = list(dict.fromkeys([path, path.replace("_", "-")]))
        try:
            if kind.removesuffix(" or null") == "boolean":
                group.add_argument(
                    *(f"--{n}" for n in names), nargs="?", const="true", metavar="BOOL", help=text, **shared
                )
                negations.append(([f"--no-{n}" for n in names], shared))
            else:
                group.add_argument(
                    *(f"--{n}" for n in names),
                    metavar="JSON" if is_section else str(steps[-1]).upper(),
                    help=text,
                    **shared,
                )
        except argparse.ArgumentError:
            continue  # The parser has such a flag already. `--set` still reaches the setting.
    for names, shared in negations:  # Last, as a setting may be called no_cache.
        with contextlib.suppress(argparse.ArgumentError):
            group.add_argument(*names, nargs=0, const="false", help=argparse.SUPPRESS, **shared)


def _is_listed(form: Form, path: KeyPath) -> bool:
    holders = filter(None, form.along(path, None)[1:-1])
    return not any(section.brief_help for holder in holders for section in holder.sections_here)


def _flags(
    schema: dict[str, Any], root: dict[str, Any], path: KeyPath, outer: tuple[str, ...]
) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    from compilespec.core.declare.schema_reading import alternatives, properties_of, replacement, tags_of

    choices = alternatives(schema, root)
    sections = [each for each in choices if "properties" in each and each["title"] not in outer]
    if path:
        yield path, schema
    for section in sections:
        for key, setting in properties_of(section).items():
            if key == section.get("x-tag"):
                setting = {"enum": [tag for each in sections for tag in tags_of(each, root)]}
            if (own := value_at(schema, ("default", key), schema)) is not schema:
                setting = {**setting, "default": own}
            if key != "bc_version" and not replacement(setting):
                yield from _flags(setting, root, (*path, key), (*outer, section["title"]))
