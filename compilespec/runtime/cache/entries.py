"""One entry of the cache: a folder of files with their checksums.

It is written under another name and then renamed, so it is either whole or absent.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from compilespec.core.files import checksum
from compilespec.runtime.cache.scratch import scratch_folder

# The user may point the cache at a folder with other things in it. Only these names are ever deleted.
ENTRY = re.compile(r"compilespec-[0-9a-f]{64}")
_DRAFT = "compilespec-unfinished-"
UNFINISHED = re.compile(_DRAFT + "[0-9a-f]{32}")
_CHECKSUMS = "checksums.json"
_ABANDONED_AFTER = 24 * 60 * 60  # seconds, for a draft of another host


def cache_folder() -> Path:
    if chosen := os.environ.get("COMPILESPEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (Path's version raises)
    import platformdirs

    return platformdirs.user_cache_path("compilespec", appauthor=False)


def _checksums(entry: Path, name: str) -> dict[str, str]:
    found = {"": name}  # so that one entry cannot pass for another
    for path in entry.rglob("*"):
        if path.is_file() and path != entry / _CHECKSUMS:
            found[path.relative_to(entry).as_posix()] = checksum(path)
    return found


def is_intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry, entry.name))
    except (OSError, ValueError, RecursionError):
        return False


def publish(entry: Path, name: str, write: Callable[[Path], object]) -> None:
    with scratch_folder(entry.parent, _DRAFT) as draft:
        write(draft / name)
        (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft, entry.name)))
        if os.path.lexists(entry) and not is_intact(entry):
            remove(entry)
        try:
            draft.rename(entry)
        except OSError:
            if not is_intact(entry):  # if it is, another launch got there first
                raise
    for path in listed(entry.parent, UNFINISHED):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                remove(path)


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process is removing it too
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            shutil.rmtree(path.rename(path.with_name(_DRAFT + os.urandom(16).hex())))


def listed(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("compilespec-*") if pattern.fullmatch(path.name)]
