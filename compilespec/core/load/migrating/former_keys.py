"""Explains an unknown key that was a setting in an older version of its format."""

import contextlib
from collections.abc import Iterator
from typing import Any

from compilespec.core.declare.forms import Section
from compilespec.core.keypath import KeyPath, entries, format_path
from compilespec.core.load.migrating.document import Document
from compilespec.core.text.parsed import BLANK


def former_key_hint(section: Section, prefix: KeyPath, path: KeyPath) -> str | None:
    """Says what the migrations of `section`, which stands at `prefix`, do with the key at `path` in it."""
    current = section.bc_version or 1
    for version in range(current - 1, 0, -1):
        with contextlib.suppress(Exception):  # A migration may need other keys.
            document = Document(_with_only(path))
            for step in range(version, current):
                document = section.migrations[step](document)
            if moved := [prefix + each for each in _paths(document.data) if _came_from(document, each, path)]:
                return f"this key is from bc_version {version}; write {' and '.join(map(format_path, moved))}"
            if any(each.code == "removed-key" for each in document._warnings):
                return f"this key is from bc_version {version}, and has been removed"
    return None


def _with_only(path: KeyPath) -> Any:
    """Data that has just this key. It is blank, so a migration moves it and converts nothing."""
    if not path:
        return BLANK
    inner = _with_only(path[1:])
    return [*[BLANK] * path[0], inner] if isinstance(path[0], int) else {path[0]: inner}


def _paths(data: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    for step, entry in entries(data):
        yield (*path, step)
        yield from _paths(entry, (*path, step))


def _came_from(document: Document, new: KeyPath, old: KeyPath) -> bool:
    return new != old and document._origin(new) == old
