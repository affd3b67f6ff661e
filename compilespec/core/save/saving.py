"""What a saved file holds."""

import os
from pathlib import Path
from typing import Any

from compilespec.core.declare.dynamic import changed_settings
from compilespec.core.declare.forms import Section
from compilespec.core.diagnostics import SpecError, error, raise_or_warn, warning
from compilespec.core.files import StrPath
from compilespec.core.keypath import GONE, KeyPath, edited
from compilespec.core.load.building import build_from_data, reads_as_path


def saved_data(settings: Section, path: StrPath) -> dict[str, Any]:
    """The data for a file at `path`. Refuses what would not load back, and warns of each secret left out."""
    data, root, name = changed_settings(settings), settings._form, os.fspath(path)
    twin, faults = build_from_data(type(settings), data)
    if (
        twin != settings
    ):  # As with a subclass in a section's place, or a validator that changes its own result.
        raise SpecError(
            [error("cannot-write", "these settings would not load back equal", file=name), *faults]
        )
    secrets = [
        (*here, key)
        for here, form, section in root.places(data, "secret")
        if form.section and isinstance(section, dict)
        for key, field in form.section._fields.items()
        if section.get(key) not in (None, [], {}) and field.form.is_or_lists("secret")
    ]
    hint = "give it again when you load the file, as with a variable"
    raise_or_warn(
        warning("secret-not-saved", "a secret is never written", each, hint=hint, file=name)
        for each in secrets
    )
    return dict(edited(data, {**_relative_paths(settings, data, path), **dict.fromkeys(secrets, GONE)}))


def _relative_paths(settings: Section, data: Any, path: StrPath) -> dict[KeyPath, str]:
    folder = Path(path).parent.resolve()
    return {
        here: seen_from(folder, Path(value))
        for here, form, value in settings._form.places(data, "path")
        if isinstance(value, str) and reads_as_path(form, value)
    }


def seen_from(folder: Path, target: Path) -> str:
    """Relative, unless the two have only the root in common and so are unlikely to move together."""
    if folder.parts[:2] != target.parts[:2]:
        return target.as_posix()
    relative = Path(os.path.relpath(target, folder)).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
