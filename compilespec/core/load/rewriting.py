"""Writes settings as an edit of their author's own file, so that comments and `extends` survive."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from compilespec.core.declare.dynamic import canonical, changed_settings
from compilespec.core.declare.fields import Section
from compilespec.core.diagnostics import raise_or_warn, warning
from compilespec.core.files import StrPath
from compilespec.core.keypath import KeyPath, value_at
from compilespec.core.load.layers import read_settings
from compilespec.core.text.editing import assigned, commented, rebased
from compilespec.core.text.text_file import TextFile, is_json_name
from compilespec.core.text.writing import to_json, to_yaml, write_text


def write_edited(
    changed: Section, given: Section, comments: Mapping[KeyPath, Sequence[str]], path: StrPath
) -> None:
    """`comments` has the lines to put above each new entry."""
    if is_json_name(path):
        write_text(path, to_json(changed_settings(changed)))
        return
    text = to_yaml(changed_settings(changed))
    if file := _yaml_file(given):
        edited = _edited(file, changed, path)
        # Anchors and merge keys can make an edit reach further than it seems to, so it is read back.
        if edited is not None and _read(type(changed), TextFile(os.fspath(path), edited)) == changed:
            text = edited
        else:
            message = f"{file.name} cannot be edited as it is written, so this has its settings alone"
            hint = "copy over any comments that you need"
            raise_or_warn([warning("layout-lost", message, hint=hint, file=os.fspath(path))])
    write_text(path, commented(text, comments))


def _yaml_file(spec: Any) -> TextFile | None:
    """The file that the spec was loaded from, unless that is JSON or of an older version."""
    layer = next((layer for layer in reversed(spec._source.layers) if layer.file), None)
    if layer is None or layer.file is None or spec._source.prefix or layer.bc_version != spec.bc_version:
        return None
    return None if layer.file.is_json else layer.file


def _read(cls: type[Section], file: TextFile) -> Section | None:
    return read_settings(cls, file, defer_rules=True)[0]


def _edited(file: TextFile, changed: Section, path: StrPath) -> str | None:
    written = _read(type(changed), file)  # without what --set and the environment added
    if written is None:
        return None
    is_windows = "\r\n" in file.text
    text = file.text.replace("\r\n", "\n").removeprefix("\ufeff").removesuffix("\n") + "\n"
    old, new = written.to_dynamic(), changed.to_dynamic()
    try:
        text = rebased(text, Path(file.name).parent, Path(path).parent)
        for here in _differences(old, new, ()):
            text = assigned(text, here, value_at(old, here), new, changed_settings(changed))
    except (yaml.YAMLError, LookupError):
        return None
    return text.replace("\n", "\r\n") if is_windows else text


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
    elif canonical(old) != canonical(new):
        yield path
