"""Gives a finished build its name, in place of nothing, of an empty folder, or of another build."""

import contextlib
import glob
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from compilespec.compiler.read_files import is_among
from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.runtime.builds.manifest import FORMAT, SPEC
from compilespec.runtime.cache.locks import alone_in
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.spec.file_names import MANIFEST, PARTS

# Of a build whose manifest is too damaged to list them.
_OUR_PARTS = re.compile(rf"{PARTS}/(weights\.bin|state\.npz|(reference-)?\d+-(\d+|sample-\d+)[.-].*)")
_RANDOM_BYTES = 6


@contextlib.contextmanager
def replacing(output: StrPath, read: Iterable[StrPath]) -> Iterator[Path]:
    """An empty draft, which takes the output's place if the block ends well, and is removed if not.

    None of the files that have been `read` may go with the old build.
    """
    try:
        target = Path(os.path.realpath(output))
        if target.parent.is_dir():
            with _alone_beside(target):
                _finish_interrupted_swap(target)
        _require_replaceable(target)
        read = list(read)
        if lost := next((each for each in _own_files(target) if is_among(target / each, read)), None):
            raise OSError(f"it would replace {lost}, which this command reads")
        with scratch_folder(target.parent, f"{_hidden(target)}tmp-") as draft:
            (draft / PARTS).mkdir()
            yield draft
            for path in (each for each in draft.rglob("*") if each.is_file()):
                with path.open("rb+") as written:
                    os.fsync(written.fileno())
            with _alone_beside(target):
                _swap(draft, target)
    except OSError as fault:
        message = f"cannot write this build: {fault.strerror or fault}"
        raise SpecError(error("cannot-write", message, file=os.fspath(output))) from fault


def _hidden(target: Path) -> str:
    return f".{target.name[:100]}."


@contextlib.contextmanager
def _alone_beside(target: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            held.enter_context(alone_in(target.parent))
        yield


def _finish_interrupted_swap(target: Path) -> None:
    """Restores or deletes an old build that a kill left aside, as the new one is absent or not."""
    pattern = glob.escape(_hidden(target)) + "[0-9a-f]" * 2 * _RANDOM_BYTES + ".old"
    for old in filter(_has_our_manifest, sorted(target.parent.glob(pattern))):
        if not target.exists():
            old.rename(target)
        elif all(os.path.lexists(target / each) for each in _added(old)):
            shutil.rmtree(old, ignore_errors=True)


def _require_replaceable(target: Path) -> None:
    if not target.parent.is_dir():
        raise OSError("the folder that is to hold it does not exist")
    if target.exists() and not target.is_dir():
        raise OSError("there is a file of that name")
    if target.exists() and any(target.iterdir()) and not _has_our_manifest(target):
        raise OSError("this folder has something else in it, and only a build is ever replaced")
    with contextlib.suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(target):
            raise OSError("it would replace the working folder; run this from outside it")


def _has_our_manifest(folder: Path) -> bool:
    """Recognises a build without parsing its manifest, as a damaged one may be replaced too."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as stream:
        return f'"{FORMAT}"'.encode() in stream.read(1 << 20)


def _entries(folder: Path) -> Iterator[str]:
    """Lists its files, links and empty folders."""
    for parent, folders, files in os.walk(folder):
        inner = (Path(parent, each) for each in folders)
        leaves = [each for each in inner if each.is_symlink() or not any(each.iterdir())]
        yield from (
            Path(parent, each).relative_to(folder).as_posix()
            for each in (*files, *(one.name for one in leaves))
        )


def _own_files(folder: Path) -> list[str]:
    """Lists those that its manifest does, which are all that a new build may delete."""
    found = list(_entries(folder))
    try:
        listed = set(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        listed = {SPEC, *filter(_OUR_PARTS.fullmatch, found)}
    return [each for each in found if each in listed or each in (MANIFEST, PARTS)]


def _added(folder: Path) -> list[str]:
    """Lists what its owner has put into it, such as a tokenizer."""
    own = set(_own_files(folder))
    return [each for each in _entries(folder) if each not in own]


def _swap(draft: Path, target: Path) -> None:
    _require_replaceable(target)
    if not target.exists():
        draft.rename(target)
        return
    for name in _added(target):
        _carry_over(target / name, draft / name)
    shutil.copymode(target, draft)
    old = target.rename(target.with_name(f"{_hidden(target)}{os.urandom(_RANDOM_BYTES).hex()}.old"))
    try:
        draft.rename(target)
    except BaseException:
        if not target.exists():  # If it does, another writer got there first.
            old.rename(target)
        raise
    finally:
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    """Moves a user's file to the new build, as a hard link so that it keeps its owner and other names."""
    if os.path.lexists(new):
        raise OSError(f"it needs the name {new.name}, which the old build does not list as its own")
    new.parent.mkdir(parents=True, exist_ok=True)
    if old.is_dir() and not old.is_symlink():
        new.mkdir()
        return
    try:
        os.link(old, new, follow_symlinks=False)
    except (OSError, NotImplementedError):  # The file system has no hard links.
        shutil.copy2(old, new, follow_symlinks=False)
