"""What a saved file holds."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compilespec.core import limits
from compilespec.core.declare.dynamic import (
    changed_settings,
    differences,
    object_keys,
    same,
    secrets_in,
    unmasked,
    unwrapped,
)
from compilespec.core.declare.forms import Form
from compilespec.core.declare.types import section_of, typed_maps_in
from compilespec.core.diagnostics import Diagnostic, SpecError, error, raise_or_warn, warning
from compilespec.core.files import StrPath
from compilespec.core.keypath import GONE, KeyPath, ancestors, edited, entries, overlaps, value_at
from compilespec.core.load.building import build_from_data, reads_as_path
from compilespec.core.load.defaults import state_from, without_derived
from compilespec.core.load.provenance import assigned, derived, source_of
from compilespec.core.text.parsed import NumberKey
from compilespec.core.text.text_file import is_json_name


def saved_data(settings: Any, path: StrPath) -> dict[str, Any]:
    """The data for a file at `path`. Refuses what would not load back, and warns of each value left out."""
    section, name = section_of(type(settings)), os.fspath(path)
    data, root = given_settings(settings), section.form
    # As with a subclass in a section's place, or a validator that changes its own result.
    if not _loads_back(settings, data):
        faults = build_from_data(section, unwrapped(data))[1]
        raise SpecError(
            [error("cannot-write", "these settings would not load back equal", file=name), *faults]
        )
    if is_json_name(path) and _has_number_key(data):
        raise SpecError(
            error("cannot-write", "JSON cannot have a number for a key", hint="save YAML", file=name)
        )
    secrets, objects = _secrets(root, data), list(dict.fromkeys(object_keys(data)))
    raise_or_warn(_not_saved(secrets, objects, name))
    gone = dict.fromkeys([*secrets, *objects], GONE)
    return dict(edited(data, {**_relative_paths(root, data, path), **gone}))


def _secrets(root: Form, data: Any) -> list[KeyPath]:
    """The settings that are declared as secrets, and then any other place that has one."""
    declared = [
        (*here, key)
        for here, form, values in root.places(data, "secret")
        if form.section and isinstance(values, dict)
        for key, field in form.section.fields.items()
        if field.form.is_or_lists("secret") and secrets_in(values.get(key))
    ]
    others = (key for key, _ in secrets_in(data) if not overlaps(key, declared))
    return list(dict.fromkeys([*declared, *others]))


def _not_saved(secrets: list[KeyPath], objects: list[KeyPath], file: str) -> Iterator[Diagnostic]:
    for path in secrets:
        hint = "give it again when you load the file, as with a variable"
        yield warning("secret-not-saved", "a secret is never written", path, hint=hint, file=file)
    for path in objects:
        hint = "give it again when you load the file, in `overrides`"
        yield warning("object-not-saved", "no file can hold this Python object", path, hint=hint, file=file)


def _loads_back(settings: Any, data: Any) -> bool:
    section = section_of(type(settings))
    if section.form.holds_any("adopted", "derives", "objects"):  # Their `==` may not compare values.
        limits.check_size(data)
        return not _lost(settings, data)
    return bool(build_from_data(section, unwrapped(data))[0] == settings)


def given_settings(settings: Any) -> dict[str, Any]:
    """What differs from the defaults, less what the class derived."""
    root, changed = section_of(type(settings)).form, changed_settings(settings)
    if not root.holds_any("adopted", "derives"):
        return changed
    data, mine, given = changed, assigned(settings), source_of(settings).given
    state = unmasked(settings, "state", root)
    secrets = [str(secret.get_secret_value()) for _, secret in secrets_in(state)]
    for path, value in derived(settings).items():
        if any(_contains(value, secret) for secret in filter(None, secrets)):
            continue  # A validator made a secret of it.
        is_there = value is not GONE or value_at(data, path, GONE) is not GONE
        data = edited(data, {path: value}) if is_there and not overlaps(path, mine) else data
    # A derived value is needed after all, if the program has since changed what it came from.
    for path in _lost(settings, data):
        path = next((each for each in ancestors(path) if value_at(data, each) is None), path)
        data = edited(data, {path: value_at(unmasked(settings, "all", root), path, GONE)}) if path else data

    def is_set(path: KeyPath) -> bool:
        return overlaps(path, mine) or value_at(given, path, GONE) is not GONE

    return dict(_without_empty_sections(root, without_derived(root, data, state, is_set), changed))


def _without_empty_sections(root: Form, data: Any, changed: Any, path: KeyPath = ()) -> Any:
    """Removes each section that held only derived values, unless naming it is what switches it on."""
    for key, entry in list(value_at(data, path).items()):
        if isinstance(entry, dict):
            data = _without_empty_sections(root, data, changed, here := (*path, key))
            if value_at(data, here) == {} != value_at(changed, here):
                fewer = edited(data, {here: GONE})
                is_needless = same(state_from(root, fewer), state_from(root, data))
                data = fewer if is_needless else data
    return data


def _lost(settings: Any, data: Any) -> list[KeyPath]:
    """Lists the paths at which the data would load differently. Values derived anew each time are ignored."""
    root = section_of(type(settings)).form
    twin = state_from(root, data)
    if lost := list(differences(twin, unmasked(settings, "state", root))):
        mine, made = assigned(settings), list(derived(settings))
        new = (each for each in differences(twin, state_from(root, data)) if overlaps(each, made))
        excused = [each for each in new if not overlaps(each, mine)]
        return [each for each in lost if each not in excused]
    return []


def _contains(data: Any, text: str) -> bool:
    if type(data) in (str, int, float):
        return text in str(data)
    return any(_contains(entry, text) for _, entry in entries(data))


def _has_number_key(data: Any) -> bool:
    return any(type(step) is NumberKey or _has_number_key(entry) for step, entry in entries(data))


def _relative_paths(root: Form, data: Any, path: StrPath) -> dict[KeyPath, str]:
    folder = Path(path).parent.resolve()
    holders = [((), root), *((top, section.form) for top, section in typed_maps_in(root, data))]
    return {
        top + here: seen_from(folder, Path(value))
        for top, holder in holders
        for here, form, value in holder.places(value_at(data, top), "path")
        if isinstance(value, str) and reads_as_path(form, value)
    }


def seen_from(folder: Path, target: Path) -> str:
    """Gives `target` relative to `folder`, or absolute if they share only the root and so may move apart."""
    if folder.parts[:2] != target.parts[:2]:
        return target.as_posix()
    relative = Path(os.path.relpath(target, folder)).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
