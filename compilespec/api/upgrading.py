"""Finds the files that an upgrade rewrites, and those that extend them and must keep their meaning."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from compilespec.api.recognizing import Recognizer
from compilespec.api.walking import is_repository, walk, working_tree
from compilespec.core.diagnostics import SpecError, error, raise_or_warn
from compilespec.core.files import StrPath
from compilespec.core.save.upgrading import upgrade_files
from compilespec.spec.file_names import require_spec_name


def upgrade_paths(cls: type, paths: Iterable[StrPath], check: bool, only_specs: bool = False) -> list[Path]:
    """Upgrades files and folders. `only_specs` skips a named file unless it is a spec, or one extends it."""
    files = Recognizer(cls)
    if only_specs:
        paths = [
            name
            for name in map(os.fsdecode, paths)
            if files.is_spec(name) or any(map(files.is_spec, _extenders([name], files)))
        ]
    named = [name for path in paths for name in _specs_at(path, files)]
    return upgrade_files(cls, named, check, _extenders(named, files))


def _specs_at(path: StrPath, files: Recognizer) -> Sequence[StrPath]:
    if not is_repository(path):
        require_spec_name(path)
        return [path]
    listing = walk(os.fspath(path))
    raise_or_warn(listing.faults)
    specs = dict.fromkeys(filter(files.is_spec, listing.files))
    if not specs:
        raise SpecError(error("cannot-read", "this folder holds no spec", file=os.fspath(path)))
    bases = {base for spec in specs for base in files.bases(spec)}
    return [each for each in listing.files if each in specs or os.path.realpath(each) in bases]


def _extenders(named: Iterable[StrPath], files: Recognizer) -> Iterator[str]:
    """Finds the files that extend any of these, since a commit hook names only those that changed."""
    reals = {os.path.realpath(each) for each in named}
    if any(Path(each).is_relative_to(Path.cwd()) for each in reals):
        yield from (each for each in working_tree().files if not reals.isdisjoint(files.bases(each)))
