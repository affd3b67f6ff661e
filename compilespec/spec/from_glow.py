"""The migration from `bc_version` 0: either of Glow's root documents to a spec."""

from collections.abc import Mapping
from typing import Any

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.keypath import KeyPath, value_at
from compilespec.core.load.migrating.document import Document
from compilespec.glow import CompilationGroupSettings, CompilationSpec, InputSpec, LoaderSettings
from compilespec.glow.envelope import wire_path
from compilespec.spec.dtypes import DTYPES
from compilespec.spec.glow_table import HOMES, Home

_DEFAULT_GROUP = "default_compilation_group_settings"
_SPEC_KEYS = ("compilation_groups", "settings", "fuser_settings", _DEFAULT_GROUP)


def migrate(document: Document) -> Document:
    if not document.data.keys() & {"_bc_version", "_object"}:
        message = (
            "version 0 is Glow's format, which has _bc_version and _object; this file's keys are version 1's"
        )
        raise SpecError(error("unsupported-version", message, ("bc_version",), hint="write `bc_version: 1`"))
    content = document.data.get("_object")
    is_spec = isinstance(content, Mapping) and any(key in content for key in _SPEC_KEYS)
    root, diagnostics = (CompilationSpec if is_spec else LoaderSettings)._decode(document.data)
    if root is None:
        raise SpecError(diagnostics)
    writer = _Writer(document.data)
    if isinstance(root, CompilationSpec):
        writer.compilation_spec(root)
    else:
        writer.loader_settings(root)
    return document.replace(writer.data, writer.origins, diagnostics)


class _Writer:
    """The native data, and where Glow's document had each value."""

    def __init__(self, wire: dict[str, Any]) -> None:
        self._wire = wire
        self.data: dict[str, Any] = {}
        self.origins: dict[KeyPath, KeyPath | None] = {}

    def loader_settings(self, loader: LoaderSettings) -> None:
        for home in HOMES:
            # Glow's defaults are ours, except that we have no default backend.
            if home.loader_key and (self._has((home.loader_key,)) or home.path == "backend"):
                self._put((), home, getattr(loader, home.loader_key), (home.loader_key,))

    def compilation_spec(self, spec: CompilationSpec) -> None:
        base = spec.resolve()
        for home in HOMES:
            if home.part and home.spec_key:
                part = _DEFAULT_GROUP if home.part == "group" else home.part
                if self._has((part, home.spec_key)) or home.part == "settings":
                    self._put((), home, _in_force(home, base, getattr(spec, part)), (part, home.spec_key))
        if spec.fuser_settings.op_blacklist:  # As it was written, where resolving sorts it.
            self.data["fusion"]["blocklist"] = list(spec.fuser_settings.op_blacklist)
        self.data.setdefault("glow", {})["saturate_host"] = base.saturateHost
        self.origins["glow", "saturate_host"] = wire_path((_DEFAULT_GROUP,))

        self.data["profiles"] = []
        self.origins["profiles",] = wire_path(("compilation_groups",))
        for index, group in enumerate(spec.compilation_groups):
            here, there = ("profiles", index), ("compilation_groups", index)
            self.data["profiles"].append({})
            self.origins[*here, "input_sets"] = wire_path((*there, "input_sets"))
            self.data["profiles"][index]["input_sets"] = [
                [self._input(each, (*here, "input_sets", row, column)) for column, each in enumerate(inputs)]
                for row, inputs in enumerate(group.input_sets)
            ]
            self._group(group.settings, spec.resolve(index), here, (*there, "settings"))

    def _group(
        self, settings: CompilationGroupSettings, resolved: LoaderSettings, here: KeyPath, there: KeyPath
    ) -> None:
        for home in HOMES:
            if home.part == "group" and home.spec_key:
                self._put(here, home, _in_force(home, resolved, settings), (*there, home.spec_key))

    def _input(self, spec: InputSpec, path: KeyPath) -> dict[str, Any]:
        there = ("compilation_groups", *path[1:])
        for ours, theirs in (
            ("dtype", "elem_type"),
            ("shape", "dims"),
            ("scale", "scale"),
            ("offset", "offset"),
        ):
            self.origins[*path, ours] = wire_path((*there, theirs))
        return {
            "dtype": DTYPES[spec.elem_type],
            "shape": spec.dims,
            "scale": spec.scale,
            "offset": spec.offset,
        }

    def _put(self, prefix: KeyPath, home: Home, value: Any, origin: KeyPath) -> None:
        section = value_at(self.data, prefix)
        for step in home.steps[:-1]:
            section = section.setdefault(step, {})
        section[home.steps[-1]] = _native(home, value)
        path, written = (*prefix, *home.steps), wire_path(origin)
        self.origins[path] = written if self._has(origin) else None
        if origin == ("opBlocklistStrVec",):  # It has been sorted.
            first_index = {
                op: index for index, op in reversed(list(enumerate(value_at(self._wire, written))))
            }
            self.origins.update(
                {(*path, index): (*written, first_index[op]) for index, op in enumerate(value)}
            )

    def _has(self, path: KeyPath) -> bool:
        return value_at(self._wire, wire_path(path)) is not None


def _in_force(home: Home, resolved: LoaderSettings, part: object) -> Any:
    """Gives the value that Glow resolves a setting to, or the written one if its loader has no such key."""
    return getattr(resolved, home.loader_key) if home.loader_key else getattr(part, str(home.spec_key))


def _native(home: Home, value: Any) -> Any:
    match home.path:
        case "precision.compute":
            return "float16" if value else "float32"
        case "fusion.max_group_size":
            return value or None
        case "fusion.start_index" | "fusion.end_index":
            return None if value < 0 else value
    return dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, tuple) else value
