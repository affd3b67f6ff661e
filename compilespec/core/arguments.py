"""Flags for a launcher's own argparse parser."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.core.keypath import KeyPath, format_path, value_at
from compilespec.core.settings import Settings


class _LastWins(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest)) not in (parser.get_default(self.dest), value):
            hint = "to lay one file over another, name it in `extends`"
            raise_or_warn(
                [warning("no-effect", f"a later --spec replaces {earlier}", hint=hint, file="--spec")]
            )
        setattr(namespace, self.dest, value)


class _Override(argparse.Action):
    def __init__(self, *arguments: Any, path: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._path = path

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        text = self.const if self.nargs == 0 else value
        namespace.overrides = [*namespace.overrides, f"{self._path}={text}"]


def add_flags(parser: argparse.ArgumentParser, cls: type[Settings] | None) -> None:
    parser.add_argument(
        "--spec",
        metavar="FILE",
        action=_LastWins,
        help="a YAML or JSON settings file, or - for standard input",
    )
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override a setting; KEY+=VALUE appends to a list, and KEY=null resets",
    )
    if cls is not None:
        _add_settings(parser.add_argument_group("settings"), cls.json_schema())


def _add_settings(group: Any, root: dict[str, Any]) -> None:
    from compilespec.core.reference import default_text, type_text

    negations = []
    for steps, setting in dict(_leaves(root, root, (), ())).items():
        path, kind = format_path(steps), type_text(setting, root)
        default = default_text(path, setting)
        words = [setting.get("description", ""), f"({kind}{'; default: ' if default else ''}{default})"]
        shared = {"dest": "overrides", "action": _Override, "path": path, "default": argparse.SUPPRESS}
        text = " ".join(words).strip().replace("%", "%%")
        names = list(dict.fromkeys([path, path.replace("_", "-")]))
        try:
            if kind.removesuffix(" or null") == "boolean":
                group.add_argument(
                    *(f"--{n}" for n in names), nargs="?", const="true", metavar="BOOL", help=text, **shared
                )
                negations.append(([f"--no-{n}" for n in names], shared))
            else:
                group.add_argument(
                    *(f"--{n}" for n in names), metavar=str(steps[-1]).upper(), help=text, **shared
                )
        except (
            argparse.ArgumentError
        ):  # The parser has such a flag already. `--set` still reaches the setting.
            continue
    for names, shared in negations:  # Last, as a setting may be called no_cache.
        with contextlib.suppress(argparse.ArgumentError):
            group.add_argument(*names, nargs=0, const="false", help=argparse.SUPPRESS, **shared)


def _leaves(
    schema: dict[str, Any], root: dict[str, Any], path: KeyPath, outer: tuple[str, ...]
) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    from compilespec.core.declare.schema_reading import alternatives, replacement, tags_of

    choices = alternatives(schema, root)
    sections = [each for each in choices if "properties" in each and each["title"] not in outer]
    if not sections or any(each["type"] not in ("object", "null") for each in choices):
        yield path, schema
    for section in sections:
        for key, setting in section["properties"].items():
            if key == section.get("x-tag"):
                setting = {"enum": [tag for each in sections for tag in tags_of(each, root)]}
            if (own := value_at(schema, ("default", key), schema)) is not schema:
                setting = {**setting, "default": own}
            if key not in ("bc_version", "extends") and not replacement(setting):
                yield from _leaves(setting, root, (*path, key), (*outer, section["title"]))
