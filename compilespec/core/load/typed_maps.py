"""Loads a map whose settings are of a class that other values choose, as a backend chooses its options.

That class is known only once the layers are merged. So each layer's share is then migrated, and merged again.
The map stays a map, of the current version, from which the class's object is made when it is needed.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from compilespec.core.declare.dynamic import revealed, unmasked
from compilespec.core.declare.forms import FREE, Section
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import MASK, Diagnostic, SpecError, under
from compilespec.core.keypath import GONE, KeyPath, edited, entries, value_at
from compilespec.core.load.merging import Merger
from compilespec.core.load.migrating.migration import migrated
from compilespec.core.load.origins import Layer, Source
from compilespec.core.load.overrides import apply_value
from compilespec.core.load.secrecy import public_words
from compilespec.core.text.masking import with_masks


def with_typed_maps(root: Section, source: Source) -> tuple[Source, list[Diagnostic]]:
    """Gives the source with each such map migrated, and with a part that knows its values' origins."""
    maps = {path: each for path, each in typed_maps_in(root.form, source.data) if value_at(source.data, path)}
    if any(section.form.holds("secret") for section in maps.values()):
        source = _hiding_secrets(root, source, maps)
    parts, found = dict(source.parts), list[Diagnostic]()
    for path, section in maps.items():
        if isinstance(value_at(source.data, path), dict):
            parts[path] = _merged_again(section, source, path, found)
    data = {path: _versioned(maps[path], dict(parts[path].data)) for path in maps if path in parts}
    return dataclasses.replace(source, data=edited(source.data, data), parts=parts), found


def _merged_again(section: Section, source: Source, path: KeyPath, found: list[Diagnostic]) -> Source:
    merger, merged = Merger(section), value_at(source.data, path)
    for layer in source.layers:
        if share := _share_of(layer, value_at(layer.document.data, path), merged, path, source):
            written = layer.in_file(layer.document._written_at(path) or path)
            try:
                document = migrated(section, share)
                faults = document._warnings
                document = dataclasses.replace(document, _history=({(): written}, *document._history))
                merger.add(Layer(layer.name, document, layer.file, section.version_of(share)))
            except SpecError as refusal:
                faults = tuple(refusal.diagnostics)
            in_file = Layer(layer.name, file=layer.file)
            placed = in_file.place_all(under(written, each) for each in faults)
            found += (
                dataclasses.replace(each, path=under(path, fault).path)
                for each, fault in zip(placed, faults, strict=True)
            )
    for steps, value, layer in _assignments(source, path, merged):
        if steps != ("bc_version",) or value != section.bc_version:
            found += (under(path, each) for each in apply_value(merger, section, layer, steps, value))
    return merger.source()


def _share_of(layer: Layer, own: Any, merged: Any, path: KeyPath, source: Source) -> Any:
    """What a file gives of the map, less what a higher layer has removed, and with `${...}` resolved."""
    if not isinstance(own, dict) or not isinstance(merged, dict):
        return (
            merged if source.giver(path) is layer else own if isinstance(own, type(merged) | None) else None
        )
    return {
        key: entry
        if key == "bc_version"
        else _share_of(layer, entry, merged[key], (*path, key), source) or entry
        for key, entry in own.items()
        if key in merged or key == "bc_version"
    }


def _assignments(source: Source, path: KeyPath, data: Any) -> Iterator[tuple[KeyPath, Any, Layer]]:
    """Those of flags and variables, which are of the current version."""
    for key, value in entries(data):
        if isinstance(value, dict) and value:
            yield from (((key, *steps), *rest) for steps, *rest in _assignments(source, (*path, key), value))  # type: ignore[misc]
        elif (layer := source._writer((*path, key))) and layer not in source.layers:
            yield (key,), value, layer


def _versioned(section: Section, data: dict[str, Any]) -> dict[str, Any]:
    """A migration or an override may have given objects, such as a path or an enum."""
    plain = unmasked(data, "all", FREE)
    for path, form, value in section.form.places(plain, "versioned"):
        if form.section and form.section.bc_version and isinstance(value, dict):
            value.setdefault("bc_version", form.section.bc_version)
            plain = edited(plain, {path: {"bc_version": value["bc_version"], **value}})
    return dict(plain)


def _hiding_secrets(root: Section, source: Source, maps: Mapping[KeyPath, Section]) -> Source:
    for layer in (each for each in source.layers if each.file):
        data = layer.document.data
        words = public_words(root, edited(data, {each: GONE for each in maps if value_at(data, each)}), data)
        for path, section in maps.items():
            words |= public_words(
                section, share := value_at(data, path), share if isinstance(share, dict) else None
            )
        layer.file.public_words = words  # type: ignore[union-attr]
    renamed: dict[Layer, Layer] = {}
    for path, section in maps.items():
        for steps, _, layer in _assignments(source, path, value_at(source.data, path)):
            flag, is_flag, _ = (layer.name or "").partition("=")
            form = section.form.along(steps, None)[-1]
            if is_flag and (form is None or form.holds("secret")):  # A misspelt key may hold one too.
                renamed[layer] = Layer(f"{flag}={MASK}")
    return dataclasses.replace(
        source, writers={path: renamed.get(each, each) for path, each in source.writers.items()}
    )


def masked_again(root: Section, source: Source | None, found: list[Diagnostic]) -> list[Diagnostic]:
    """Hides secrets in what was reported before the maps' classes were known. With no source, none is."""
    if source is not None:
        words = {each.name: each.file.public_words for each in source.layers if each.file}
        return [with_masks(each, public) if (public := words.get(each.file)) else each for each in found]
    holders = (section for section in root.form.sections_inside if "typed maps" in section.marks)
    possible = [section_of(cls) for each in holders for cls in each.cls.typed_maps(None).values()]
    if not any(section.form.holds("secret") for section in possible):
        return found
    names = {word for section in (root, *possible) for word in public_words(section)}
    return [with_masks(each, names) for each in found]


def as_held(cls: type, given: Any) -> dict[str, Any]:
    """Gives a map as settings hold it: with its secrets hidden and its paths whole."""
    section = section_of(cls)
    data = _versioned(section, given)
    changes: dict[KeyPath, Any] = {}
    for path, form, value in section.form.places(data, "path"):
        if "path" in form.marks and isinstance(value, str):
            changes[path] = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
    for path, form, value in section.form.places(data, "secret"):
        if "secret" in form.marks and type(value) in (str, int, float):
            changes[path] = pydantic.SecretStr(value) if type(value) is str else pydantic.Secret(value)
    return dict(edited(data, changes))


def as_data_for(cls: type, held: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what an object of the class is made from. An empty map has the current version's defaults."""
    return _versioned(section_of(cls), revealed(unmasked(held, "all", FREE)))
