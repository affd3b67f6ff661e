"""Gives a finished build its name, in place of nothing, of an empty folder, or of another build."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from compilespec.core.diagnostics import SpecError, error
from compilespec.core.files import StrPath
from compilespec.runtime.builds.manifest import FORMAT, SPEC
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.spec.file_names import MANIFEST, PARTS

_OURS = (MANIFEST, SPEC, PARTS)


@contextlib.contextmanager
def replacing(output: StrPath) -> Iterator[Path]:
    """An empty draft, which takes the output's place if the block ends well, and is removed if not."""
    try:
        target = Path(os.path.realpath(output))
        _require_replaceable(target)
        with scratch_folder(target.parent, f".{target.name[:100]}.tmp-") as draft:
            (draft / PARTS).mkdir()
            yield draft
            for path in (each for each in draft.rglob("*") if each.is_file()):
                with path.open("rb+") as written:
                    os.fsync(written.fileno())
            _swap(draft, target)
    except OSError as fault:
        message = f"cannot write this build: {fault.strerror or fault}"
        raise SpecError(error("cannot-write", message, file=os.fspath(output))) from fault


def _require_replaceable(target: Path) -> None:
    if not target.parent.is_dir():
        raise OSError("the folder that is to hold it does not exist")
    if target.exists() and not target.is_dir():
        raise OSError("there is a file of that name")
    if target.exists() and any(target.iterdir()) and not _has_our_manifest(target):
        raise OSError("this folder has something else in it, and only a build is ever replaced")


def _has_our_manifest(folder: Path) -> bool:
    """A damaged build may be replaced too, so the text is not parsed."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as stream:
        return f'"{FORMAT}"'.encode() in stream.read(1 << 20)


def _swap(draft: Path, target: Path) -> None:
    _require_replaceable(target)
    if not target.exists():
        draft.rename(target)
        return
    for added in (each for each in target.iterdir() if each.name not in _OURS):  # such as a tokenizer
        if added.is_dir() and not added.is_symlink():
            shutil.copytree(added, draft / added.name, symlinks=True)
        else:
            shutil.copy2(added, draft / added.name, follow_symlinks=False)
    shutil.copymode(target, draft)
    old = target.rename(target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.old"))
    try:
        draft.rename(target)
    except BaseException:
        if not target.exists():  # If it does, another writer got there first.
            old.rename(target)
        raise
    finally:
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
