"""Which layer gave each value, so that any later check can point at a line."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from compilespec.core.diagnostics import Diagnostic
from compilespec.core.keypath import KeyPath, is_within, parse_path, value_at
from compilespec.core.load.migrating.document import Document
from compilespec.core.text.parsed import BLANK, Position

if TYPE_CHECKING:
    from compilespec.core.text.text_file import TextFile

_ABOUT_THE_KEY = frozenset({"unknown-key", "deprecated-key", "removed-key", "duplicate-key"})


class Mount(NamedTuple):
    """The section in which a file is laid, when it is a section that extends it."""

    path: KeyPath
    written: KeyPath  # that path in `around`
    around: Any  # the extender's data, as it was written
    # For a section with no version of its own, the path to the nearest that has one: now, and as written.
    versioned: tuple[KeyPath, KeyPath] | None
    supplied: Mapping[KeyPath, Any]  # the old defaults that the extender has


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A file, a variable, a flag, or plain data (which has no name)."""

    name: str | None
    document: Document = dataclasses.field(default_factory=lambda: Document({}))
    file: "TextFile | None" = None
    bc_version: int | None = None
    mount: Mount | None = None
    bases: Mapping[KeyPath, Any] = dataclasses.field(default_factory=dict)  # each `extends`, by its section

    def in_file(self, written_path: KeyPath) -> KeyPath:
        """Gives the path in this layer's file. A section's base lacks the keys that lead to the section."""
        prefix = self.mount.written if self.mount else ()
        return written_path[len(prefix) :] if is_within(written_path, prefix) else written_path[-1:]

    def place(self, diagnostic: Diagnostic, written_path: KeyPath) -> Diagnostic:
        if self.file is None:
            return dataclasses.replace(diagnostic, file=self.name)
        position = self.file.find(self.in_file(written_path), diagnostic.code in _ABOUT_THE_KEY)
        return self.file.place(diagnostic, position)

    def place_all(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Place diagnostics whose paths are those of this layer as it was written."""
        return [self.place(diagnostic, parse_path(diagnostic.path)) for diagnostic in diagnostics]


class Assignment(NamedTuple):
    """What one flag, variable or override sets."""

    layer: Layer
    path: KeyPath
    read: Callable[..., Any]  # from the setting's form and path to the value
    append: bool = False
    value: Any = BLANK  # as it was read


# The writer of a default's own entries, in a map that a flag added to.
DEFAULTS = Layer(None, Document({}, ({(): None},)))


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a value was written. Its text is `spec.yaml:3`, `$APP_REPLICAS` or `--set replicas=2`."""

    _layer: Layer
    _path: KeyPath
    level: int
    """The layer's precedence: a greater level overrides a lesser. Variables and flags have the greatest."""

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
        return self._layer.file.find(self._layer.in_file(self._path)) if self._layer.file else None


@dataclasses.dataclass(frozen=True)
class Source:
    """The merged data of a settings object, and the layer that gave each value."""

    layers: tuple[Layer, ...]
    # The layer that gave the value at a path, and below it where no longer path says otherwise.
    writers: Mapping[KeyPath, Layer] = dataclasses.field(default_factory=dict)
    data: Mapping[str, object] = dataclasses.field(default_factory=dict)
    warnings: tuple[Diagnostic, ...] = ()
    prefix: KeyPath = ()
    given: Any = None  # what the object was made from
    state: Any = None  # of an object that can change, as it was made
    assignments: Sequence[Assignment] = ()
    # For the values at and below each of these paths, the source that knows them, as its own top.
    parts: "Mapping[KeyPath, Source]" = dataclasses.field(default_factory=dict)

    def origin(self, path: KeyPath) -> Origin | None:
        if self.parts and (part := self._part(path)):
            found = part[0].origin(part[1])
            return found and dataclasses.replace(found, level=self._level(found._layer))
        layer, path = self.giver(path), self.prefix + path
        written_path = layer.document._written_at(path) if layer else None
        if layer is None or written_path is None:
            return None
        return Origin(layer, written_path, self._level(layer))

    def giver(self, path: KeyPath) -> Layer | None:
        """The layer that has a value at `path`, whether its author wrote it or a migration did."""
        if self.parts and (part := self._part(path)):
            return part[0].giver(part[1])
        path = self.prefix + path
        return None if value_at(self.data, path, BLANK) is BLANK else self._writer(path)

    def locate(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        return [
            each if each.file is not None else self._locate(each, parse_path(each.path))
            for each in diagnostics
        ]

    def _level(self, layer: Layer) -> int:
        """Ranks a layer by its file, since a part has layers of its own for the same files."""
        files = [(each.name, each.file) for each in self.layers]
        return files.index((layer.name, layer.file)) if (layer.name, layer.file) in files else len(files)

    def _locate(self, diagnostic: Diagnostic, path: KeyPath) -> Diagnostic:
        if part := self._part(path):
            return part[0]._locate(diagnostic, part[1])
        layer = self._writer(path := self.prefix + path)
        return layer.place(diagnostic, layer.document._written_at(path) or ()) if layer else diagnostic

    def _part(self, path: KeyPath) -> "tuple[Source, KeyPath] | None":
        path = self.prefix + path
        depths = (depth for depth in range(len(path), -1, -1) if path[:depth] in self.parts)
        return next(((self.parts[path[:depth]], path[depth:]) for depth in depths), None)

    def _writer(self, path: KeyPath) -> Layer | None:
        # Where no layer has it, it is the main file that lacks it.
        return writer_of(path, self.writers) or (self.layers[-1] if self.layers else None)


def writer_of(path: KeyPath, writers: Mapping[KeyPath, Layer]) -> Layer | None:
    for length in range(len(path), 0, -1):
        if path[:length] in writers:
            return writers[path[:length]]
    return None
