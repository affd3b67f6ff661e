"""A spec as plain data, which a build stores so that serving it needs neither pydantic nor a YAML parser."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import KeyPath, parse_path, value_at
from compilespec.core.report import plain
from compilespec.runtime.records import Record

if TYPE_CHECKING:
    from compilespec.spec.compile_spec import CompileSpec


class Setting(NamedTuple):
    path: KeyPath
    value: Any
    is_default: bool


@dataclass(frozen=True)
class StoredProfile:
    values: dict[str, Any]  # every setting, with this profile's overrides applied
    overrides: list[KeyPath]


@dataclass(frozen=True)
class StoredSpec:
    values: dict[str, Any]
    profiles: list[StoredProfile]
    defaults: dict[str, Any]
    settings: list[Setting]  # one for each row of a report


def stored_spec(spec: CompileSpec) -> StoredSpec:
    """Works out all that serving asks of a spec. It must name no model, as a build can be moved."""

    profiles = [
        StoredProfile(plain(spec.for_profile(index)), list(profile._overrides))
        for index, profile in enumerate(spec.profiles)
    ]
    return StoredSpec(plain(spec), profiles, plain(at_defaults(spec)), settings_of(spec))


def _frozen(data: Any) -> Any:
    if isinstance(data, dict):
        return Record((key, _frozen(each)) for key, each in data.items())
    return tuple(map(_frozen, data)) if isinstance(data, list) else data


class _SpecFile(NamedTuple):
    """Stands in for a loaded spec's `Source`. The text is parsed only if there is something to report."""

    name: str
    text: str

    def locate(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        found = list(diagnostics)
        if all(each.file for each in found):
            return found
        from compilespec.core.text.text_file import TextFile

        file = TextFile(*self)
        return [each if each.file else file.place(each, file.find(parse_path(each.path))) for each in found]


class PlainSpec:
    """Stands in for the CompileSpec that was stored, in all that `runtime/` asks of one."""

    def __init__(self, values: dict[str, Any], stored: StoredSpec, source: _SpecFile, model: str) -> None:
        self.stored, self._source, self._values = stored, source, _frozen(values | {"model": model})

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_values"), name)

    def with_values(self, values: dict[str, Any]) -> CompileSpec:
        return cast("CompileSpec", PlainSpec(values, self.stored, self._source, self.model))

    def for_profile(self, index: int | None) -> Any:
        return self if index is None else self.with_values(self.stored.profiles[index].values)

    def path_in_force(self, index: int | None, *path: str) -> KeyPath:
        overrides = () if index is None else self.stored.profiles[index].overrides
        return ("profiles", index or 0, *path) if path[:1] in overrides or path[:2] in overrides else path

    def value_in_force(self, index: int | None, *path: str) -> Any:
        if index is None:
            return value_at(self._values, path)
        return _frozen(value_at(self.stored.profiles[index].values, path))


def plain_spec(stored: StoredSpec, model: str, file: str, text: str) -> CompileSpec:
    """Makes the stand-in. `file` and `text` are of the YAML file that has the same settings."""
    return cast("CompileSpec", PlainSpec(stored.values, stored, _SpecFile(file, text), model))


def at_defaults(spec: CompileSpec) -> CompileSpec:
    """Gives the spec that names the same backend, and sets nothing else."""
    if isinstance(spec, PlainSpec):
        return spec.with_values(spec.stored.defaults)
    from compilespec.spec.compile_spec import CompileSpec

    return CompileSpec(backend=spec.backend)


def settings_of(spec: CompileSpec) -> list[Setting]:
    """Lists each setting at the path where it is written, or would be. A map is one setting."""
    if isinstance(spec, PlainSpec):
        model = Setting(("model",), spec.model, False)
        return [model if each.path == model.path else each for each in spec.stored.settings]
    from compilespec.core.declare import dynamic
    from compilespec.core.declare.forms import REQUIRED
    from compilespec.core.effective import leaves

    written = {path: leaf for path, leaf in leaves(spec, whole_maps=True) if leaf.written_at == path}
    found = []
    for path, leaf in written.items():
        # A profile's override is a default if it would be one at the top.
        default = (written.get(path[2:], leaf) if path[0] == "profiles" else leaf).default
        is_default = default is not REQUIRED and leaf.value == dynamic.plain(default, "changed")
        found.append(Setting(path, leaf.value, bool(is_default)))
    return found
