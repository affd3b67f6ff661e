"""Loads a map whose settings are of a class that other values choose, as a backend chooses its options.

That class is known only once the layers are merged. So each layer's share is then migrated, and merged again.
The map stays a map, of the current version, from which the class's object is made when it is needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from compilespec.core.declare.dynamic import revealed, unmasked
from compilespec.core.declare.forms import FREE, Section
from compilespec.core.declare.spellings import absolute
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import MASK, Diagnostic, SpecError, under
from compilespec.core.frozen_map import freeze
from compilespec.core.keypath import GONE, KeyPath, edited, entries, is_within, overlaps, parse_path, value_at
from compilespec.core.load.merging import Merger
from compilespec.core.load.migrating.migration import migrated
from compilespec.core.load.origins import Assignment, Layer, Source
from compilespec.core.load.overrides import assign_again
from compilespec.core.load.secrecy import public_words
from compilespec.core.text.masking import with_masks
from compilespec.core.text.parsed import is_mapping


def with_typed_maps(root: Section, source: Source) -> tuple[Source, list[Diagnostic]]:
    """Gives the source with each such map migrated, and with a part that knows its values' origins."""
    maps = dict(typed_maps_in(root.form, source.data))
    # A flag may have chosen another class than that for which a file gives secrets.
    former = {
        path: each for one in source.layers for path, each in typed_maps_in(root.form, one.document.data)
    }
    if hiding := [each for each in (*maps.items(), *former.items()) if each[1].form.holds("secret")]:
        source = _hiding_secrets(root, source, hiding)
    parts, found, data = dict(source.parts), list[Diagnostic](), dict[KeyPath, Any]()
    for path in former.keys() - maps.keys():
        if isinstance(given := value_at(source.data, path), dict):
            data[path] = _with_secrets(former[path], given)
    for path, section in maps.items():
        if (
            isinstance(value_at(source.data, path, {}), dict)
            and (part := _merged_again(section, source, path, found)).data
        ):
            parts[path], data[path] = part, _versioned(section, dict(part.data))
    return dataclasses.replace(source, data=edited(source.data, data), parts=parts), found


def _merged_again(section: Section, source: Source, path: KeyPath, found: list[Diagnostic]) -> Source:
    steps: list[Callable[[Merger], list[Diagnostic]]] = []
    for layer in source.layers:
        steps = [] if _replaces(layer.document.data, path) and not layer.mount else steps
        if isinstance(share := value_at(layer.document.data, path), dict) and share:
            steps.append(functools.partial(_lay, section, layer, path, _resolved(share, path, source, layer)))
    for each in source.assignments:
        if is_within(each.path, path) and each.path != path:
            read = functools.partial(_read_resolved, each, source)
            inner = [each._replace(path=each.path[len(path) :], read=read)]
        elif is_within(path, each.path) and not each.append:
            steps = [] if _replaces(each.value, path[len(each.path) :]) else steps
            given = entries(_resolved(value_at(each.value, path[len(each.path) :]), path, source, each.layer))
            inner = [Assignment(each.layer, (key,), functools.partial(_given, value)) for key, value in given]
        else:
            continue
        steps += (functools.partial(_assign, section, path, one) for one in inner)
    merger = Merger(section)
    found += (fault for step in steps for fault in step(merger))
    if not steps and (giver := source.giver(path)):  # The whole map is a `${...}`.
        for key, value in entries(value_at(source.data, path)):
            found += _assign(
                section, path, Assignment(giver, (key,), functools.partial(_given, value)), merger
            )
    return merger.source()


def _replaces(data: Any, path: KeyPath) -> bool:
    """Whether this data does away with what lower layers gave at the path, by a null or by a new list."""
    above = (value_at(data, path[:depth], GONE) for depth in range(len(path) + 1))
    return any(each is None or isinstance(each, list) for each in above)


def _lay(section: Section, layer: Layer, path: KeyPath, share: Any, merger: Merger) -> list[Diagnostic]:
    written = layer.in_file(layer.document._written_at(path) or path)
    try:
        document = migrated(section, share)
        faults = document._warnings
        document = dataclasses.replace(document, _history=({(): written}, *document._history))
        merger.add(Layer(layer.name, document, layer.file, section.version_of(share)))
    except SpecError as refusal:
        faults = tuple(refusal.diagnostics)
    in_file = Layer(layer.name, file=layer.file)
    return [in_file.place(under(path, each), written + parse_path(each.path)) for each in faults]


def _assign(section: Section, path: KeyPath, assignment: Assignment, merger: Merger) -> list[Diagnostic]:
    return [under(path, each) for each in assign_again(merger, section, assignment)]


def _given(value: Any, *_: object) -> Any:
    return value


def _read_resolved(assignment: Assignment, source: Source, *where: Any) -> Any:
    return _resolved(assignment.read(*where), assignment.path, source, assignment.layer)


def _resolved(own: Any, path: KeyPath, source: Source, layer: Layer) -> Any:
    """Replaces a layer's `${...}` with its value in the merged data, which is already interpolated."""
    if is_mapping(own):
        return {key: _resolved(entry, (*path, key), source, layer) for key, entry in own.items()}
    return value_at(source.data, path, own) if "${" in repr(own) and source.giver(path) is layer else own


def _versioned(section: Section, data: dict[str, Any]) -> dict[str, Any]:
    """Gives plain data with each `bc_version` filled in. A migration may have given objects."""
    plain = unmasked(data, "all", FREE)
    for path, form, value in section.form.places(plain, "versioned"):
        if form.section and form.section.bc_version and isinstance(value, dict):
            value.setdefault("bc_version", form.section.bc_version)
            plain = edited(plain, {path: {"bc_version": value["bc_version"], **value}})
    return dict(plain)


def _hiding_secrets(root: Section, source: Source, maps: Sequence[tuple[KeyPath, Section]]) -> Source:
    for layer in source.layers:
        if layer.file:
            data = layer.document.data
            shares = [
                (section, each) for path, section in maps if isinstance(each := value_at(data, path), dict)
            ]
            rest = edited(data, {path: GONE for path, _ in maps if value_at(data, path)})
            layer.file.public_words = public_words(root, rest, data).union(
                *(public_words(section, share, share) for section, share in shares)
            )
    renamed: dict[Layer, Layer] = {}
    for (path, section), each in itertools.product(maps, source.assignments):
        if overlaps(each.path, [path]):
            form = section.form.along(each.path[len(path) :], None)[-1]
            if form is None or form.holds("secret"):  # A misspelt key may hold one too.
                renamed[each.layer] = Layer(_without_value(each.layer.name))
    return dataclasses.replace(
        source,
        writers={path: renamed.get(each, each) for path, each in source.writers.items()},
        assignments=[each._replace(layer=renamed.get(each.layer, each.layer)) for each in source.assignments],
    )


def _without_value(name: str | None) -> str | None:
    return f"{name.partition('=')[0]}={MASK}" if name and name.startswith("--set ") else name


def _with_secrets(section: Section, data: Any) -> Any:
    return edited(
        data,
        {
            path: pydantic.SecretStr(value) if type(value) is str else pydantic.Secret(value)
            for path, form, value in section.form.places(data, "secret")
            if "secret" in form.marks and type(value) in (str, int, float)
        },
    )


def revised_diagnostics(root: Section, source: Source | None, found: list[Diagnostic]) -> list[Diagnostic]:
    """Revises what was reported before the maps' classes were known. With no source, they never were."""
    if source is not None:
        maps = dict(typed_maps_in(root.form, source.data))
        inner = (each for each in source.assignments for path in maps if is_within(each.path[:-1], path))
        read_again = {each.layer.name for each in inner}
        words = {each.name: each.file.public_words for each in source.layers if each.file}
        found = [each for each in found if each.file not in read_again]
        if any(section.form.holds("secret") for section in maps.values()):
            found = [dataclasses.replace(each, file=_without_value(each.file)) for each in found]
        return [with_masks(each, public) if (public := words.get(each.file)) else each for each in found]
    holders = (section for section in root.form.sections_inside if "typed maps" in section.marks)
    possible = [section_of(cls) for each in holders for cls in each.cls.typed_maps(None).values()]
    if not any(section.form.holds("secret") for section in possible):
        return found
    names = {word for section in (root, *possible) for word in public_words(section)}
    return [with_masks(each, names) for each in found]


def as_held(cls: type, given: Any) -> Any:
    """Gives a map as settings hold it: with its secrets hidden and its paths whole."""
    section = section_of(cls)
    data = _versioned(section, given)
    changes: dict[KeyPath, Any] = {}
    for path, form, value in section.form.places(data, "path"):
        if "path" in form.marks and isinstance(value, str):
            changes[path] = str(absolute(Path(value)))
    return freeze(_with_secrets(section, edited(data, changes)), keeps_nulls=True)


def as_data_for(cls: type, held: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what an object of the class is made from. An empty map has the current version's defaults."""
    return _versioned(section_of(cls), revealed(unmasked(held, "all", FREE)))
