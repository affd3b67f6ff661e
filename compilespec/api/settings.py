"""Reading, writing and converting settings."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from compilespec.api.sources import spec_file
from compilespec.core.declare.classes import untracked
from compilespec.core.declare.dynamic import masked_settings
from compilespec.core.declare.types import section_of
from compilespec.core.diagnostics import raise_or_warn
from compilespec.core.files import StrPath
from compilespec.core.load.building import build_from_data
from compilespec.core.load.layers import Overrides, Variables, read_settings
from compilespec.core.settings import Settings
from compilespec.core.text.text_file import is_json_name
from compilespec.spec.compile_spec import CompileSpec
from compilespec.spec.file_names import require_format_name

if TYPE_CHECKING:
    import argparse
    from pathlib import Path

    from compilespec.core.compat import Change
    from compilespec.glow import CompilationSpec, LoaderSettings

S = TypeVar("S")
G = TypeVar("G", "LoaderSettings", "CompilationSpec")


@overload
def load(
    path: StrPath | None,
    *,
    overrides: Overrides = (),
    env_prefix: str | None = None,
    env: Variables | None = None,
    interpolate: bool = False,
) -> CompileSpec: ...


@overload
def load(
    path: StrPath | None,
    *,
    cls: type[S],
    overrides: Overrides = (),
    env_prefix: str | None = None,
    env: Variables | None = None,
    interpolate: bool = False,
) -> S: ...


def load(
    path: StrPath | None,
    *,
    cls: type = CompileSpec,
    overrides: Overrides = (),
    env_prefix: str | None = None,
    env: Variables | None = None,
    interpolate: bool = False,
) -> Any:
    """Load a YAML or JSON file, with the files that it extends and any overrides, and check it.

    `-` is standard input, and None is no file. `cls` is any dataclass, pydantic model or `Settings` class.
    `overrides` are `KEY=VALUE` texts, or a mapping of values. Variables that start with `env_prefix` set
    settings; they come from `env`, or else from the process. `interpolate` has OmegaConf resolve `${...}`.
    Raises SpecError on errors, and passes warnings to `warnings.warn`.
    """
    settings, diagnostics = read_settings(
        cls, spec_file(path), overrides=overrides, env_prefix=env_prefix, env=env, interpolate=interpolate
    )
    raise_or_warn(diagnostics)
    return settings


@overload
def from_dynamic(data: Any) -> CompileSpec: ...


@overload
def from_dynamic(data: Any, *, cls: type[S]) -> S: ...


def from_dynamic(data: Any, *, cls: type = CompileSpec) -> Any:
    """Make settings from a mapping, migrating it if it is of an older version.

    It checks types and ranges. `validate` also checks the rules across settings.
    """
    settings, diagnostics = build_from_data(section_of(cls), data)
    raise_or_warn(diagnostics)
    return settings


def to_dynamic(value: Any) -> dict[str, Any]:
    """Return every setting as dicts, lists and scalars. Secrets are masked, and functions are left out."""
    value = untracked(value)
    return value.to_dynamic() if isinstance(value, Settings) else masked_settings(value)


def save(settings: Any, path: StrPath) -> None:
    """Write settings to a YAML or JSON file, atomically. Values at their defaults are left out."""
    from compilespec.core.save.saving import saved_data
    from compilespec.core.text.writing import to_json, to_yaml, write_text

    require_format_name(path)
    data = saved_data(untracked(settings), path)
    write_text(path, to_json(data) if is_json_name(path) else to_yaml(data))


def to_glow(spec: CompileSpec, cls: type[G]) -> G:
    """Convert a spec to one of Glow's documents. Raises SpecError if any setting would be lost."""
    from compilespec.core.tracking.reads import hand_over
    from compilespec.glow import CompilationSpec, LoaderSettings
    from compilespec.spec.to_glow import to_compilation_spec, to_loader_settings

    writers: dict[type, Any] = {LoaderSettings: to_loader_settings, CompilationSpec: to_compilation_spec}
    if cls not in writers:
        raise TypeError("cls must be glow.LoaderSettings or glow.CompilationSpec")
    document: G = writers[cls](untracked(spec))
    hand_over(spec, "to_glow")
    return document


def compat(
    old: type | Mapping[str, Any] | StrPath, new: type | Mapping[str, Any] | StrPath
) -> "list[Change]":
    """List the changes between two versions of a format, each given as a class, a schema or a schema file.

    Where `new` is a class, its migrations are run on files made from `old`, to see which breaks they cover.
    """
    from compilespec.core.compat import compare

    return compare(old, new)


def upgrade(
    path: StrPath | Iterable[StrPath], *, cls: type = CompileSpec, check: bool = False
) -> "list[Path]":
    """Migrate files or folders to the current version, in place, and return the files that were outdated.

    Give a base together with the files that extend it. If any file would lose its meaning, none is written.
    With `check`, nothing is written.
    """
    from compilespec.api.upgrading import upgrade_paths

    return upgrade_paths(cls, [path] if isinstance(path, str | os.PathLike) else path, check)


def add_arguments(parser: "argparse.ArgumentParser", *, cls: type | None = None) -> None:
    """Add `--spec` and `--set` to a parser, for `load(args.spec, overrides=args.overrides)`.

    With `cls`, each of its settings also gets a flag, such as `--pool.size 4`, that adds to `args.overrides`.
    A section's flag takes JSON. Call this on a subcommand's parser too, and they work on both sides of it.
    """
    from compilespec.core.arguments import add_flags

    add_flags(parser, cls)
