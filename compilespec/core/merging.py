"""Laying documents and single assignments over each other."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.dynamic import plain
from compilespec.core.field_types import Nesting
from compilespec.core.fields import REQUIRED
from compilespec.core.keypath import KeyPath, format_path, has_step, value_at
from compilespec.core.parsed import BLANK
from compilespec.core.source import Layer, Source

if TYPE_CHECKING:
    from compilespec.core.settings import Settings


class Merger:
    """Mappings merge, and everything else replaces. Nulls stay in the data until it is built."""

    def __init__(self, cls: "type[Settings]") -> None:
        self._cls = cls
        self._layers: list[Layer] = []
        self._writers: dict[KeyPath, tuple[Layer, KeyPath]] = {}
        self._data: dict[str, Any] = {}

    def add(self, layer: Layer) -> None:
        self._layers.append(layer)
        self._data = self._merged(self._data, layer.document.data, (), layer)

    def assign(self, layer: Layer, path: KeyPath, value: Any) -> None:
        parent = self._own_parent(layer, path)
        if isinstance(value, dict) and isinstance(parent, dict) and path[-1] not in parent:
            parent[path[-1]] = self._default_at(path)
        below = parent[path[-1]] if has_step(parent, path[-1]) else BLANK
        parent[path[-1]] = self._merged(below, value, path, layer)

    def append(self, layer: Layer, path: KeyPath, items: list[Any]) -> None:
        parent = self._own_parent(layer, path)
        below = parent[path[-1]] if has_step(parent, path[-1]) else None
        if below is None or below is BLANK:
            below = self._default_at(path) or []
            self._writers[path] = (layer, path)
        if isinstance(below, list):  # Anything else is a fault, and is reported where it was written.
            parent[path[-1]] = below + items
            for index in range(len(below), len(below) + len(items)):
                self._writers[(*path, index)] = (layer, (*path, index))

    def source(self, warnings: Iterable[Diagnostic] = ()) -> Source:
        return Source(tuple(self._layers), self._writers, self._data, tuple(warnings))

    def _merged(self, below: Any, above: Any, path: KeyPath, layer: Layer) -> Any:
        is_old_default = layer.document._origin(path) is None
        if below is not BLANK and (above is BLANK or is_old_default):
            if not (isinstance(below, dict) and isinstance(above, dict)):
                return below
        elif isinstance(above, dict) and isinstance(below, dict):
            self._writers[path] = (layer, path)
        else:
            self._forget(below, path)
            self._writers[path] = (layer, path)
        if above is BLANK or not isinstance(above, dict):
            return below if above is BLANK else above
        merged = dict(below) if isinstance(below, dict) else {}
        for key, value in above.items():
            merged[key] = self._merged(merged.get(key, BLANK), value, (*path, key), layer)
        return merged

    def _forget(self, value: Any, path: KeyPath) -> None:
        self._writers.pop(path, None)
        if isinstance(value, dict | list):
            for step, entry in value.items() if isinstance(value, dict) else enumerate(value):
                self._forget(entry, (*path, step))

    def _own_parent(self, layer: Layer, path: KeyPath) -> Any:
        """The container of `path`, copied on the way down, as YAML aliases share their values."""
        parent: Any = self._data
        for depth, step in enumerate(path):
            if isinstance(step, int) and not has_step(parent, step):
                length = len(parent) if isinstance(parent, list) else 0
                message = f"there is no such entry: {format_path(path[:depth])} has {length}"
                raise SpecError(error("bad-override", message, path[: depth + 1], file=layer.name))
            if depth == len(path) - 1:
                break
            here = path[: depth + 1]
            child = parent[step] if has_step(parent, step) else None
            if child is None or child is BLANK:
                child = self._default_at(here) or {}
                self._writers[here] = (layer, here)
            elif not isinstance(child, dict | list) or isinstance(child, list) != isinstance(
                path[depth + 1], int
            ):
                message = "cannot set a key here, as the value so far is no mapping"
                raise SpecError(error("bad-override", message, here, file=layer.name))
            parent[step] = child.copy()
            parent = parent[step]
        return parent

    def _default_at(self, path: KeyPath) -> Any:
        """The default list or map that an assignment at or below `path` starts from."""
        nesting: Nesting | None = Nesting("section", section=self._cls)
        default = None
        for step in path:
            field = nesting.section._fields.get(str(step)) if nesting and nesting.section else None
            if hasattr(default, "_fields"):
                default = getattr(default, str(step), None)
            else:
                default = field.default if field else value_at(default, (step,))
            nesting = nesting and nesting.child(step)
        is_collection = nesting is not None and nesting.kind in ("list", "map")
        return plain(default) if is_collection and default not in (None, REQUIRED) else BLANK
