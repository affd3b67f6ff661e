"""Writes settings as an edit of their author's own file, so that comments and `extends` survive."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compilespec.core.declare.dynamic import same
from compilespec.core.declare.forms import Form
from compilespec.core.diagnostics import SpecError, error, raise_or_warn, warning
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath, edited, value_at
from compilespec.core.load.extending import base_entries, base_path, section_bases
from compilespec.core.load.layers import read_settings
from compilespec.core.load.migrating.document import Document
from compilespec.core.load.migrating.respelling import as_typed, respellings, respelt, typed_path
from compilespec.core.save.saving import saved_data, seen_from
from compilespec.core.settings import Settings
from compilespec.core.text.text_file import TextFile, is_json_name
from compilespec.core.text.writing import to_json, to_yaml, write_text


def write_edited(
    changed: Settings, given: Any, comments: Mapping[KeyPath, Sequence[str]], path: StrPath
) -> None:
    """Saves `changed` as an edit of the file that `given` came from. `comments` go above new entries."""
    from compilespec.core.text.editing import with_data

    whole, name = saved_data(changed, path), os.fspath(path)
    layer = _own_layer(given)
    file = layer and layer.file
    is_editable = layer and not given._source.prefix and layer.bc_version == given.bc_version
    if (
        file
        and is_editable
        and file.is_json == is_json_name(path)
        and (written := _read(type(changed), file))
    ):
        root, typed = changed._section.form, file.parse()[0]
        own = respelt(Document(typed), dict(respellings(root, typed))).data
        data = as_typed(root, _rebased(root, _with_changes(own, written, changed, whole), file, path), typed)
        text = with_data(
            file, data, comments={typed_path(root, data, each): comments[each] for each in comments}
        )
        if text is not None and _read(type(changed), TextFile(name, text)) == changed:
            write_text(path, text)
            return
    if file and os.path.realpath(file.name) == os.path.realpath(name) and layer.bases:
        message = "this file cannot be edited as it is written, and would lose its `extends`"
        raise SpecError(error("cannot-write", message, hint="upgrade it, or choose another name", file=name))
    if is_json_name(path):
        write_text(path, to_json(whole))
        return
    if file and is_editable and not file.is_json:
        message = f"{file.name} cannot be edited as it is written, so this has its settings alone"
        raise_or_warn(
            [warning("layout-lost", message, hint="copy over any comments that you need", file=name)]
        )
    write_text(path, with_data(TextFile(name, to_yaml(whole)), whole, comments=comments) or to_yaml(whole))


def _own_layer(spec: Any) -> Any:
    return next((layer for layer in reversed(spec._source.layers) if layer.file), None)


def _read(cls: type[Settings], file: TextFile) -> Settings | None:
    """Loads the file alone, without what flags and variables added."""
    return read_settings(cls, file, defer_rules=True)[0]


def _with_changes(data: Any, written: Settings, changed: Settings, whole: Any) -> Any:
    old, new, changes = written.to_dynamic(), changed.to_dynamic(), {}
    for path in _differences(old, new, ()):
        # A list replaces a base's, so one that the file does not have is written whole.
        lists = (path[:n] for n, step in enumerate(path) if isinstance(step, int))
        here = next((each for each in lists if not isinstance(value_at(data, each), list)), path)
        own, before, value = value_at(data, here), value_at(old, here), value_at(new, here)
        value = value_at(whole, here, value) if here != path or isinstance(value, list) else value
        if isinstance(own, list) and before and same(value_at(new, here)[: len(own)], before):
            value = own + value[len(own) :]  # The entries that were there keep their spelling.
        if isinstance(own, dict) and isinstance(before, dict) and isinstance(value, dict):
            value = dict.fromkeys(before.keys() - value.keys() - own.keys()) | value
        changes[here] = value
    return edited(data, changes)


def _rebased(root: Form, data: Any, file: TextFile, path: StrPath) -> Any:
    """Rewrites each relative `extends` for the folder that the file is saved to."""
    folder = Path(path).parent.resolve()
    if folder == Path(file.name).parent.resolve():
        return data
    moved = {}
    for section, _, bases in section_bases(root, data):
        for steps, base in (each for each in base_entries(bases) if not Path(each[1]).is_absolute()):
            target = base_path(file.name, base)
            moved[section + steps] = seen_from(folder, target.parent.resolve() / target.name)
    return edited(data, moved)


def _differences(old: Any, new: Any, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in new:
            yield from _differences(old[key], new[key], (*path, key))
    elif (
        isinstance(new, list)
        and isinstance(old, list)
        and len(old) == len(new)
        and len(path) == 1
        and all(isinstance(each, dict) for each in new)
    ):
        for index in range(len(new)):
            yield from _differences(old[index], new[index], (*path, index))
    elif not same(old, new):
        yield path
