"""Laying documents and single assignments over each other."""

from collections.abc import Iterable
from typing import Any

from compilespec.core.declare.dynamic import plain
from compilespec.core.declare.fields import REQUIRED, Nesting, Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.keypath import KeyPath, has_step, value_at
from compilespec.core.load.origins import Layer, Source
from compilespec.core.text.parsed import BLANK


class Merger:
    """Mappings merge, and everything else replaces. Nulls stay in the data until it is built."""

    def __init__(self, cls: type[Section]) -> None:
        self._cls = cls
        self._layers: list[Layer] = []
        self._writers: dict[KeyPath, Layer] = {}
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
            self._writers[path] = layer
        if not isinstance(below, list):
            raise SpecError(error("bad-override", "cannot append, as the value so far is no list", path))
        parent[path[-1]] = below + items
        for index in range(len(below), len(below) + len(items)):
            self._writers[*path, index] = layer

    def source(self, warnings: Iterable[Diagnostic] = ()) -> Source:
        return Source(tuple(self._layers), self._writers, self._data, tuple(warnings))

    def _merged(self, below: Any, above: Any, path: KeyPath, layer: Layer) -> Any:
        if isinstance(below, dict) and isinstance(above, dict) and below is not BLANK:
            laid = {
                key: self._merged(below.get(key, BLANK), above[key], (*path, key), layer) for key in above
            }
            return below | laid
        is_old_default = layer.document._origin(path) is None
        if below is not BLANK and (above is BLANK or is_old_default):
            return below
        self._forget(below, path)
        self._writers[path] = layer
        return above

    def _forget(self, value: Any, path: KeyPath) -> None:
        self._writers.pop(path, None)
        if isinstance(value, dict | list):
            for step, entry in value.items() if isinstance(value, dict) else enumerate(value):
                self._forget(entry, (*path, step))

    def _own_parent(self, layer: Layer, path: KeyPath) -> Any:
        """The container of `path`, copied on the way down, as YAML aliases share their values."""
        parent: Any = self._data
        for depth, step in enumerate(path[:-1]):
            here, following = path[: depth + 1], path[depth + 1]
            given = parent[step] if has_step(parent, step) else None
            child = self._default_at(here) if given is None or given is BLANK else given
            if isinstance(following, int) and not has_step(child, following):
                message = f"this has no entry {following}; '+=' adds one"
                raise SpecError(error("bad-override", message, here))
            if isinstance(following, str) and not isinstance(child, dict):
                raise SpecError(
                    error("bad-override", "cannot set a key, as the value so far is no mapping", here)
                )
            if child is not given:
                self._writers[here] = layer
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
