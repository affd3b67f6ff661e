"""Laying documents and single assignments over each other."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.dynamic import unmasked, unwrapped
from compilespec.core.declare.forms import REQUIRED, Form, Section
from compilespec.core.diagnostics import Diagnostic, SpecError, error
from compilespec.core.keypath import (
    GONE,
    KeyPath,
    ancestors,
    edited,
    entries,
    format_path,
    has_step,
    value_at,
)
from compilespec.core.load.defaults import own_values, without_versions
from compilespec.core.load.origins import DEFAULTS, Assignment, Layer, Source, writer_of
from compilespec.core.text.parsed import BLANK, MISSING, is_mapping


class Merger:
    """Merges layers: mappings key by key, and other values by replacing. Nulls stay until it is built."""

    def __init__(self, section: Section, interpolate: bool = False) -> None:
        self._root, self._interpolate = section.form, interpolate
        self._layers: list[Layer] = []
        self._writers: dict[KeyPath, Layer] = {}
        self._open_lists: set[KeyPath] = set()  # These hold only the bases of some entries, as yet.
        self.data: dict[str, Any] = {}
        self.assignments: list[Assignment] = []  # for a typed map, which reads them again

    def add(self, layer: Layer) -> None:
        mount = layer.mount.path if layer.mount else ()
        lists = [mount[:depth] for depth, step in enumerate(mount) if isinstance(step, int)]
        replaced = next((each for each in lists if each not in self._open_lists), None)
        if replaced and (below := value_at(self.data, replaced)) is not None:
            self._forget(below, replaced)
            self.data = edited(self.data, {replaced: GONE})
        self._lay(layer)
        self._open_lists.update(lists)

    def _lay(self, layer: Layer) -> None:
        if not self._layers:
            self._layers.append(layer)
            self.data = dict(layer.document.data)
            self._writers = {(key,): layer for key in self.data}
            return
        document, so_far = layer.document, Source(tuple(self._layers), self._writers, self.data)
        for path in document._noted("partial"):
            if (below := so_far.origin(path)) is not None:
                message = f"this becomes a part of {format_path(path)}, whose other parts are in {below}"
                fault = error("cannot-migrate", message, path, hint="give every part in this file")
                raise SpecError(layer.place(fault, document._written_at(path) or ()))
        cleared = [path for path in document._noted("cleared") if so_far.giver(path)]
        for path in cleared:
            self._forget(value_at(self.data, path), path)
        self._layers.append(layer)
        self.data = self._merged(
            edited(self.data, dict.fromkeys(cleared, GONE)), document.data, (), layer, self._root
        )

    def assign(self, layer: Layer, path: KeyPath, value: Any) -> None:
        *_, holder, form = self._root.along(path, self.data)
        if holder and holder.variants and path[-1] == holder.variants.tag:
            self.assign(layer, path[:-1], {path[-1]: value})
            return
        parent = self._own_parent(layer, path)
        if isinstance(value, dict) and isinstance(parent, dict) and path[-1] not in parent:
            parent[path[-1]] = self._default_at(path)
        below = parent[path[-1]] if has_step(parent, path[-1]) else BLANK
        parent[path[-1]] = self._merged(below, value, path, layer, form)

    def append(self, layer: Layer, path: KeyPath, items: list[Any]) -> None:
        parent = self._own_parent(layer, path)
        below = parent[path[-1]] if has_step(parent, path[-1]) else None
        if below is None or below is BLANK:
            below = self._default_at(path) or []
            self._writers[path] = layer
        if not isinstance(below, list):
            raise SpecError(error("bad-override", "cannot append, as the value so far is not a list", path))
        parent[path[-1]] = below + items
        for index in range(len(below), len(below) + len(items)):
            self._writers[*path, index] = layer

    def source(self, warnings: Iterable[Diagnostic] = ()) -> Source:
        source = Source(
            tuple(self._layers), self._writers, self.data, tuple(warnings), assignments=self.assignments
        )
        supplied = {path for layer in self._layers for path in layer.document._noted("supplied")}
        if not supplied:
            return source
        # An old default does not switch on an optional section that no layer gives.
        holders = {above for path in supplied for above in ancestors(path)} - supplied
        off = [
            p for p in holders if source.giver(p) and not source.origin(p) and self._default_object(p) is None
        ]
        for path in (each for each in supplied if source.giver(each) and not source.origin(each)):
            *_, holder, form = self._root.along(path, self.data)
            if holder and holder.variants and form is None:  # It was meant for another variant.
                off.append(path)
        data = edited(self.data, dict.fromkeys(off, GONE))
        return dataclasses.replace(source, data=data)

    def _merged(self, below: Any, above: Any, path: KeyPath, layer: Layer, form: Form | None) -> Any:
        is_given = layer.document._written_at(path) is not None
        if form and form.kind == "map" and is_mapping(below) and layer in self._layers:
            # As a map in a file replaces the default, so it does an old default.
            if _is_old_default(layer, path):
                return below
            if is_mapping(above) and _is_old_default(writer_of(path, self._writers), path):
                self._forget(below, path)
                below = BLANK
        if is_mapping(below) and is_mapping(above):
            if form and form.variants and is_given:
                below = self._kept_for_variant(form, below, above, path)
            if path and is_given:
                self._claim(below, path, layer)
            form = form and form.of(below | above)
            laid = {
                key: self._merged(below.get(key, BLANK), entry, (*path, key), layer, form and form.child(key))
                for key, entry in above.items()
            }
            return below | laid
        if path in self._open_lists and isinstance(below, list) and isinstance(above, list):
            self._open_lists.remove(path)
            self._claim(below, path, layer)
            form, pairs = form and form.of(above), enumerate(zip_longest(below, above, fillvalue=BLANK))
            return [
                self._merged(*pair, (*path, index), layer, form and form.child(index))
                for index, pair in pairs
            ]
        if self._interpolate and isinstance(above, str) and above == MISSING and below is not BLANK:
            return below
        is_reset_section = (
            below is None and isinstance(above, dict) and form and form.section and not form.nullable
        )
        if below is not BLANK and (above is BLANK or not (is_given or is_reset_section)):
            return below
        self._forget(below, path)
        self._writers[path] = layer
        return above

    def _kept_for_variant(
        self, form: Form, below: dict[str, Any], above: Any, path: KeyPath
    ) -> dict[str, Any]:
        """Drops what lower files gave for another member of the union, when a layer changes the tag."""
        was, now = (form.variants and form.variants.named_by(each) for each in (below, above))
        if not was or not now or was is now:
            return below
        writers = Source(tuple(self._layers), self._writers)
        lower = (*self._layers, DEFAULTS)
        kept = {key: entry for key, entry in below.items() if writers._writer((*path, key)) not in lower}
        for key in below.keys() - kept.keys():
            self._forget(below[key], (*path, key))
        return kept

    def _claim(self, mapping: Any, path: KeyPath, layer: Layer) -> None:
        """Records this layer as the origin of a mapping. Its entries keep the origins that they had."""
        if (earlier := writer_of(path, self._writers)) is not None:
            for key, _ in entries(mapping):
                self._writers.setdefault((*path, key), earlier)
        self._writers[path] = layer

    def _forget(self, value: Any, path: KeyPath) -> None:
        self._writers.pop(path, None)
        for step, entry in entries(value):
            self._forget(entry, (*path, step))

    def _own_parent(self, layer: Layer, path: KeyPath) -> Any:
        """Gives the container of `path`, copied on the way down, as YAML aliases share their values."""
        parent: Any = self.data
        for depth, step in enumerate(path[:-1]):
            here, following = path[: depth + 1], path[depth + 1]
            given = parent[step] if has_step(parent, step) else None
            child = self._default_at(here) if given is None or given is BLANK else given
            if isinstance(following, int) and not has_step(child, following):
                message = f"this has no entry {following}; '+=' adds one"
                raise SpecError(error("bad-override", message, here))
            if isinstance(following, str) and not isinstance(child, dict):
                raise SpecError(
                    error("bad-override", "cannot set a key, as the value so far is not a mapping", here)
                )
            if isinstance(child, dict) and isinstance(step, str):
                self._claim(child, here, layer)
            elif child is not given:
                self._writers[here] = layer
            parent[step] = dict(child) if isinstance(child, dict) else list(child)
            parent = parent[step]
        return parent

    def _default_object(self, path: KeyPath) -> Any:
        default = None
        for form, step in zip(self._root.along(path, self.data), path, strict=False):
            default = (
                form.default_at(step, default)
                if form and form.field(step)
                else value_at(default, (step,), REQUIRED)
            )
        return default

    def _default_at(self, path: KeyPath) -> Any:
        """The default that an assignment at or below `path` starts from."""
        (*_, holder, form), default = self._root.along(path, self.data), self._default_object(path)
        if form is None or default is None or default is REQUIRED:
            return BLANK
        if form.kind in ("list", "map"):
            data = without_versions(form, unwrapped(unmasked(default, "all", form)))
        elif (
            form.kind == "section" and holder and any(each.is_lax for each in holder.sections + form.sections)
        ):
            # No default lends its values later, by pydantic's rules.
            data = own_values(holder.child(path[-1]) or form, default)
        else:
            return BLANK
        if isinstance(data, dict):
            self._writers.update({(*path, key): DEFAULTS for key in data})
        return data


def _is_old_default(layer: Layer | None, path: KeyPath) -> bool:
    if layer is None:
        return False
    return layer.document._origin(path) is None and path in layer.document._noted("supplied")


def as_data(value: Any, depth: int = 0) -> Any:
    """Any mapping as a dict, and another library's sequence as a list."""
    if depth > limits.MAX_DEPTH:
        raise SpecError(limits.TOO_DEEP)
    if isinstance(value, Mapping) and value is not BLANK:
        return {key: as_data(item, depth + 1) for key, item in value.items()}
    if type(value) is tuple or (isinstance(value, Sequence) and not isinstance(value, tuple | str | bytes)):
        items = [as_data(item, depth + 1) for item in value]
        return tuple(items) if type(value) is tuple else items
    return value
