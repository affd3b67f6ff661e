"""Rewrites files at the current version, each layer by itself, if the merged meaning is kept."""

import contextlib
import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compilespec.core.declare.dynamic import key_text, revealed, same, unmasked
from compilespec.core.declare.forms import FREE, Form, Section
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import Diagnostic, SpecError, error, has_errors, raise_or_warn, warning
from compilespec.core.files import StrPath, require_one_name, write_atomic
from compilespec.core.keypath import (
    GONE,
    KeyPath,
    edited,
    entries,
    format_path,
    is_within,
    parse_path,
    value_at,
)
from compilespec.core.load.building import build, resolved
from compilespec.core.load.extending import Files, as_written
from compilespec.core.load.interpolation import converted_templates
from compilespec.core.load.merging import Merger
from compilespec.core.load.migrating.migration import migrated, with_children
from compilespec.core.load.migrating.respelling import as_typed, own_path
from compilespec.core.load.origins import Layer, Mount, Source
from compilespec.core.load.typed_maps import with_typed_maps
from compilespec.core.text.parsed import BLANK, is_mapping, is_template
from compilespec.core.text.text_file import STANDARD_INPUT, TextFile


class _Stack(NamedTuple):
    """A file on top of its bases."""

    section: Section
    file: TextFile
    layer: Layer
    source: Source  # with each typed map migrated in its own layer, where it can be edited
    loaded: Source  # as `load` merges it, which decides what it means
    typed_maps: dict[KeyPath, Section]

    def again(self, texts: dict[str, TextFile]) -> "_Stack":
        return _stack(self.section, self.file.name, texts, self.layer.mount)


class _BaseUse(NamedTuple):
    """A file as one of a stack's bases, where it may lie over files that it does not extend."""

    stack: _Stack
    layer: Layer
    below: tuple[Layer, ...]


def upgrade_files(
    cls: type, paths: Iterable[StrPath], check: bool, extenders: Iterable[StrPath] = ()
) -> list[Path]:
    """Rewrites the files, and returns those that changed. `extenders` are only checked for their meaning."""
    section = section_of(cls)
    readable = functools.cache(lambda: _readable(section, extenders))
    stacks, found = _read_all(section, list(paths), readable)
    texts: dict[str, TextFile] = {}
    if not has_errors(found) and any(_versions(stack)[1] for stack in stacks.values()):
        others = [each for each in readable() if os.path.realpath(each.file.name) not in stacks]
        uses = _uses([*stacks.values(), *others])
        # Bases come first, so that a run that is cut short leaves every file with its meaning.
        for real, stack in sorted(stacks.items(), key=lambda each: len(each[1].source.layers)):
            now = stack.again(texts)
            overridden = {
                path: use.stack.file.name for use in uses[real] for path in _overridden_defaults(use)
            }
            withheld = {
                path: name for path, name in overridden.items() if now.source.giver(path) is now.layer
            }
            found += _withholding(stack.file, withheld)
            try:
                if (upgraded := _upgraded(now, withheld, uses[real])) is not None:
                    require_one_name(stack.file.name)
                    texts[real] = upgraded
                found += () if withheld else _changed_meaning(stack, texts)
            except SpecError as refused:
                found += refused.diagnostics
        found += (each for stack in others for each in _changed_meaning(stack, texts))
    raise_or_warn(dict.fromkeys(found))
    for real, file in () if check else texts.items():
        _replace(stacks[real].file, file)
    return [Path(stack.file.name) for real, stack in stacks.items() if real in texts]


def _read_all(
    section: Section, paths: list[StrPath], extenders: Callable[[], list[_Stack]]
) -> tuple[dict[str, _Stack], list[Diagnostic]]:
    whole = {os.path.realpath(stack.file.name): stack for stack in _readable(section, paths)}
    # Looking for extenders is slow, and a file that is current and of this class needs none.
    is_plain = len(whole) == len(paths) and not any(
        _versions(stack)[1] or stack.layer.document.data.keys() - section.fields.keys()
        for stack in whole.values()
    )
    mounted = {
        os.path.realpath(layer.name or ""): (stack, layer.mount)
        for stack in (*whole.values(), *([] if is_plain else extenders()))
        for layer in stack.source.layers
        if layer.mount
    }
    stacks: dict[str, _Stack] = {}
    found: list[Diagnostic] = []
    for path in paths:
        try:
            if path == STANDARD_INPUT:
                raise SpecError(
                    error("cannot-write", "name a file: it is rewritten in place", file="<stdin>")
                )
            real = os.path.realpath(path)
            stack = _of_section(path, *mounted[real]) if real in mounted else whole.get(real)
            stack = stacks[real] = stack or _stack(section, path, {})
        except SpecError as refused:
            found += refused.diagnostics
            continue
        found += (*stack.source.warnings, *converted_templates(stack.source))
        if stack.layer.bc_version == 0:
            message = "this is Glow's document, and is left as it is"
            hint = "`compilespec convert` writes it as a spec"
            found.append(warning("not-upgraded", message, hint=hint, file=stack.file.name))
    outdated = {real for real, stack in stacks.items() if _versions(stack)[1]}
    layers = {
        real: [os.path.realpath(each.name or "") for each in stack.source.layers]
        for real, stack in stacks.items()
    }
    bases = {base for names in layers.values() for base in names[:-1]}
    for real in (each for each in stacks if each not in bases and outdated.intersection(layers[each])):
        # A base is judged through what extends it. A key that is missing may come from a variable.
        source = stacks[real].loaded
        faults = (each for each in build(stacks[real].section, source)[1] if each.code != "missing-key")
        found += (each for each in faults if not is_template(value_at(source.data, parse_path(each.path))))
    return stacks, [each for each in found if each.code not in ("deprecated-key", "assumed-version")]


def _of_section(path: StrPath, extender: _Stack, mount: Mount) -> _Stack:
    """Reads a section's base: by itself if that section has a version, and otherwise in its extender."""
    form = extender.section.form.along(mount.path, extender.source.data)[-1]
    if mount.versioned is None and form and form.section:
        return _stack(form.section, path, {})
    return _stack(extender.section, path, {}, mount)


def _readable(section: Section, paths: Iterable[StrPath]) -> list[_Stack]:
    """Reads those of the files that can be read. The others have no meaning to lose."""
    stacks = []
    for path in (each for each in paths if each != STANDARD_INPUT):
        with contextlib.suppress(SpecError):
            stacks.append(_stack(section, path, {}))
    return stacks


def _stack(section: Section, path: StrPath, texts: dict[str, TextFile], mount: Mount | None = None) -> _Stack:
    files = Files(section, texts)
    file = files.read(path)
    layer = files.add(file, mount)
    loaded = files.merger.source(files.diagnostics)
    if not (maps := dict(typed_maps_in(section.form, loaded.data))):
        return _Stack(section, file, layer, loaded, loaded, maps)
    found = with_typed_maps(section, loaded)[1]
    if has_errors(found):
        raise SpecError(found)
    merger = Merger(section)
    for each in loaded.layers:
        merger.add(layer := _with_maps_migrated(each, maps))
    return _Stack(section, file, layer, merger.source([*loaded.warnings, *found]), loaded, maps)


def _with_maps_migrated(layer: Layer, maps: dict[KeyPath, Section]) -> Layer:
    children = {}
    for path, section in maps.items():
        if isinstance(given := value_at(layer.document.data, path), dict) and given:
            with contextlib.suppress(SpecError):  # A higher layer replaces it, or loading would have failed.
                children[path] = migrated(section, given)
    return dataclasses.replace(layer, document=with_children(layer.document, children))


def _uses(stacks: Iterable[_Stack]) -> defaultdict[str, list[_BaseUse]]:
    """Lists the stacks that use each base, by its real path."""
    found: defaultdict[str, list[_BaseUse]] = defaultdict(list)
    for stack in stacks:
        layers = stack.source.layers
        for level, layer in enumerate(layers[:-1]):
            found[os.path.realpath(layer.name or "")].append(_BaseUse(stack, layer, layers[:level]))
    return found


def _overridden_defaults(use: _BaseUse) -> Iterator[KeyPath]:
    """The old defaults that give way to another file's value here, and would not if they were written."""
    document = use.layer.document
    for path in document._noted("supplied"):
        usual, others = value_at(document.data, path), use.below
        if isinstance(usual, dict) and usual:
            others = use.stack.source.layers  # Written, a map is merged with a higher one that replaced it.
        elif any(is_within(path, reset) for reset in document._noted("cleared")):
            continue
        values = (value_at(each.document.data, path, BLANK) for each in others)
        if any(value is not BLANK and not same(value, usual) for value in values):
            yield path


def _withholding(file: TextFile, withheld: dict[KeyPath, str]) -> Iterator[Diagnostic]:
    for path in sorted(withheld, key=format_path):
        message = f"the old default is left out, as it would change the meaning of {withheld[path]}"
        hint = "by itself, this file now has the new default"
        yield warning("default-withheld", message, path, hint=hint, file=file.name)


def _upgraded(stack: _Stack, withheld: Iterable[KeyPath], uses: list[_BaseUse]) -> TextFile | None:
    versions, is_outdated = _versions(stack)
    if not is_outdated:
        return None
    from compilespec.core.text.editing import with_data

    file, layer, root = stack.file, stack.layer, stack.section.form
    data = _without_unused_defaults(stack, withheld)
    data = edited(
        data, {path: value for path, value in versions.items() if value_at(data, path[:-1]) is not None}
    )
    below = [*stack.source.layers[:-1], *(layer for use in uses for layer in use.below)]
    data = edited(data, dict(_resets(stack.layer, below, data)))
    data = edited(data, {(*path, "extends"): bases for path, bases in layer.bases.items()})
    data = _as_written(data, root)
    for path, section in stack.typed_maps.items():
        if given := value_at(as_written(layer), layer.document._origin(path) or path):
            data = edited(data, {path: as_typed(section.form, value_at(data, path), given)})
    top = layer.mount.path if layer.mount else ()
    own = value_at(data, top) or {}
    if layer.mount and layer.mount.versioned and (*layer.mount.versioned[0], "bc_version") in versions:
        own = {**own, "bc_version": versions[*layer.mount.versioned[0], "bc_version"]}

    def origin(path: KeyPath) -> KeyPath | None:
        written = layer.document._written_at(own_path(root, data, top + path))
        return None if written is None else layer.in_file(written)

    text = with_data(file, as_typed(root.along(top, data)[-1], own, file.parse(any_keys=True)[0]), origin)
    if text is None:
        raise SpecError(
            error("cannot-write", "this file's YAML cannot be edited as it is written", file=file.name)
        )
    return TextFile(file.name, text, file.encoding)


def _replace(old: TextFile, new: TextFile) -> None:
    text = TextFile.read(old.name).text
    if text == old.text:
        write_atomic(new.name, new.text.encode(new.encoding))
    elif text != new.text:  # Another run may have been quicker.
        raise SpecError(error("cannot-write", "this file changed meanwhile; run again", file=old.name))


def _versions(stack: _Stack) -> tuple[dict[KeyPath, Any], bool]:
    """The version to write at each level, and whether any is new. Glow's documents stay as they are."""
    document, written = stack.layer.document, as_written(stack.layer)
    mount = stack.layer.mount
    outermost = mount.versioned[0] if mount and mount.versioned else ()
    changes: dict[KeyPath, Any] = {}
    is_outdated = False
    places = list(stack.section.form.places(document.data, "versioned"))
    for top, section in stack.typed_maps.items():
        if value_at(written, document._origin(top) or top):  # An empty map is of the current version.
            places += section.form.places(value_at(document.data, top), "versioned", top)
    for path, form, value in places:
        if (
            form.section is None
            or form.section.bc_version is None
            or not is_mapping(value)
            or not is_within(path, outermost)
            or (path and path in stack.layer.bases and not value)
        ):
            continue
        origin, current = document._origin(path), form.section.bc_version
        given = {} if origin is None else value_at(written, origin)
        given = given if isinstance(given, dict) else {}
        version = form.section.version_of(given)
        if version == 0 and not path:
            break
        if version == 0:
            changes[path] = given
        elif version != current or "bc_version" in given:
            changes[*path, "bc_version"] = current
            is_outdated |= version != current
    return changes, is_outdated


def _without_unused_defaults(stack: _Stack, withheld: Iterable[KeyPath]) -> Any:
    document = stack.layer.document

    def kept(value: Any, path: KeyPath) -> Any:
        if not path or document._origin(path) is not None:
            return edited(value, {(step,): kept(entry, (*path, step)) for step, entry in entries(value)})
        if isinstance(value, dict) and value and path not in withheld:
            return edited(value, {(key,): kept(entry, (*path, key)) for key, entry in value.items()}) or GONE
        return value if stack.source.giver(path) is stack.layer and path not in withheld else GONE

    return dict(kept(document.data, ()))


def _resets(layer: Layer, below: list[Layer], data: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Yields a null for each value of a lower file that this one reset."""

    def over(lower: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        own = value_at(data, path, BLANK)
        if own is BLANK and lower is not BLANK and lower is not None:
            yield path, None
        elif isinstance(own, dict):
            for key, entry in entries(lower):
                yield from over(entry, (*path, key))

    for path in sorted(layer.document._noted("cleared"), key=format_path):
        if not any(isinstance(step, int) for step in path):
            for each in below:
                yield from over(value_at(each.document.data, path, BLANK), path)


def _as_written(value: Any, form: Form) -> Any:
    """Gives plain data. A migration may return any value that a field takes, such as an enum's member."""
    member = form.of(value)
    if is_mapping(value):
        return {key_text(key): _as_written(entry, member.child(key) or FREE) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(entry, member.child(index) or FREE) for index, entry in enumerate(value)]
    is_plain = value is BLANK or type(value) in (str, int, float, bool)
    return value if is_plain else revealed(unmasked(value, "changed", form))


def _changed_meaning(before: _Stack, texts: dict[str, TextFile]) -> list[Diagnostic]:
    section, after = before.section, before.again(texts)
    if has_errors(after.source.warnings) > has_errors(before.source.warnings):
        return [
            error("cannot-migrate", "this file would not load once it is upgraded", file=before.file.name)
        ]
    old, new = (resolved(section, with_typed_maps(section, each.loaded)[0]) for each in (before, after))
    if same(old, new):
        return []
    was, now = (build(section, each.loaded)[0] for each in (before, after))
    old, new = (_as_written(each, section.form) for each in (old, new))
    # A fragment makes no settings by itself, so its data has to do.
    if (
        same(old, new)
        if was is None
        else same(*(unmasked(each, "state", section.form) for each in (was, now)))
    ):
        return []
    message = "upgrading would change what this file means here, so no file is written"
    hint = "write the value that you mean into this file, and run again"
    return [error("cannot-migrate", message, _first_difference(old, new), hint=hint, file=before.file.name)]


def _first_difference(old: Any, new: Any) -> KeyPath:
    """Gives the path of the first difference, as deep as either side goes."""
    was, now = (each if isinstance(each, dict) else {} for each in (old, new))
    for key in was | now:
        if not same(was.get(key, GONE), now.get(key, GONE)):
            return (key, *_first_difference(was.get(key), now.get(key)))
    return ()
