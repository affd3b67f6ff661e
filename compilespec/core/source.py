"""Which layer gave each value, so that any later check can point at a line."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import KeyPath, parse_path, value_at
from compilespec.core.migration import Document
from compilespec.core.parsed import BLANK, Position

if TYPE_CHECKING:
    from compilespec.core.text_file import TextFile

_ABOUT_THE_KEY = frozenset({"unknown-key", "deprecated-key", "removed-key"})


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A file, a variable, a flag, or plain data (which has no name)."""

    name: str | None
    document: Document = dataclasses.field(default_factory=lambda: Document({}))
    file: "TextFile | None" = None
    bc_version: int | None = None

    def place(self, diagnostic: Diagnostic, written_path: KeyPath) -> Diagnostic:
        if self.file is None:
            return dataclasses.replace(diagnostic, file=self.name)
        return self.file.place(diagnostic, self.file.find(written_path, diagnostic.code in _ABOUT_THE_KEY))

    def place_all(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Place diagnostics whose paths are those of this layer as it was written."""
        return [self.place(diagnostic, parse_path(diagnostic.path)) for diagnostic in diagnostics]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a value was written. Its text is `spec.yaml:3`, `$APP_REPLICAS` or `--set replicas=2`."""

    _layer: Layer
    _path: KeyPath

    @property
    def name(self) -> str | None:
        """The file, variable or flag."""
        return self._layer.name

    @property
    def line(self) -> int | None:
        position = self._position()
        return position and position.line

    @property
    def bc_version(self) -> int | None:
        """The version that the file was written in."""
        return self._layer.bc_version

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.name or "data", self.line) if part)

    def _position(self) -> Position | None:
        return self._layer.file.find(self._path) if self._layer.file else None


@dataclasses.dataclass(frozen=True)
class Source:
    layers: tuple[Layer, ...]
    # The layer that last wrote at or below a path, and what that layer calls the path.
    writers: Mapping[KeyPath, tuple[Layer, KeyPath]] = dataclasses.field(default_factory=dict)
    data: Mapping[str, object] = dataclasses.field(default_factory=dict)
    warnings: tuple[Diagnostic, ...] = ()
    prefix: KeyPath = ()

    def origin(self, path: KeyPath) -> Origin | None:
        value = value_at(self.data, self.prefix + path, BLANK)
        writer = self._writer(self.prefix + path)
        if value is BLANK or writer is None:
            return None
        layer, layer_path = writer
        written_path = layer.document._origin(layer_path)
        return None if written_path is None else Origin(layer, written_path)

    def locate(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        return [each if each.file is not None else self._locate(each) for each in diagnostics]

    def _locate(self, diagnostic: Diagnostic) -> Diagnostic:
        writer = self._writer(self.prefix + parse_path(diagnostic.path))
        if writer is None:
            return diagnostic
        layer, layer_path = writer
        return layer.place(diagnostic, layer.document._origin(layer_path) or ())

    def _writer(self, path: KeyPath) -> tuple[Layer, KeyPath] | None:
        for length in range(len(path), 0, -1):
            if path[:length] in self.writers:
                layer, layer_path = self.writers[path[:length]]
                return layer, layer_path + path[length:]
        # No layer has it, so it is the main file that lacks it.
        return (self.layers[-1], path) if self.layers else None
