"""One entry of the cache: a folder of files with their checksums.

It is written under another name and then renamed, so it is either whole or absent.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from compilespec.core.files import checksum
from compilespec.runtime.cache.locks import CAN_LOCK
from compilespec.runtime.cache.scratch import scratch_folder
from compilespec.runtime.cache.stamps import TICK, WORTH_REMEMBERING, settled_stamps

# The user may point the cache at a folder with other things in it. Only these names are ever deleted.
ENTRY = re.compile(r"compilespec-[0-9a-f]{64}")
_DRAFT = "compilespec-unfinished-"
UNFINISHED = re.compile(_DRAFT + "[0-9a-f]{32}")
_CHECKSUMS, _STAMPS = "checksums.json", "stamps.json"
_SHARES = ".shares"
_PAGES = 2**16  # bytes; a smaller file is not worth sharing
_ABANDONED_AFTER = 24 * 60 * 60  # seconds, for a draft of another host


def cache_folder() -> Path:
    if chosen := os.environ.get("COMPILESPEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (Path's version raises)
    import platformdirs

    return platformdirs.user_cache_path("compilespec", appauthor=False)


def _files(entry: Path) -> list[Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(entry) for name in sorted(names))
    return [path for path in found if path.name not in (_CHECKSUMS, _STAMPS) or path.parent != entry]


def _checksums(entry: Path, name: str) -> dict[str, str]:
    """Gives each file's checksum, and the entry's `name`, so that one entry cannot pass for another."""
    return {"": name} | {path.relative_to(entry).as_posix(): checksum(path) for path in _files(entry)}


def _receipt(entry: Path, name: str) -> bytes | None:
    """Gives what its file of stamps holds, for as long as nothing has touched it since it was verified."""
    stamps = settled_stamps(files := [*_files(entry), entry / _CHECKSUMS])
    return json.dumps([name, [path.name for path in files], stamps]).encode() if stamps else None


def is_intact(entry: Path) -> bool:
    receipt = _receipt(entry, entry.name)
    with contextlib.suppress(OSError):
        if receipt and (entry / _STAMPS).read_bytes() == receipt:
            return True
    try:
        if json.loads((entry / _CHECKSUMS).read_bytes()) != _checksums(entry, entry.name):
            return False
    except (OSError, ValueError, RecursionError):
        return False
    if receipt:
        with contextlib.suppress(OSError):
            (entry / _STAMPS).write_bytes(receipt)
    return True


def sharing(write: Callable[[Path], object]) -> Callable[[Path], object]:
    """Lets an entry share equal files with other such entries. Not all may: onnx reads no hard link."""

    def marked(path: Path) -> None:
        write(path)
        path.with_name(_SHARES).touch()

    return marked


def _link_twins(draft: Path, checksums: Mapping[str, str]) -> None:
    """Makes each large file a hard link to an equal one, in this entry or another that shares its files."""
    large = {
        name: each for name, each in checksums.items() if name and (draft / name).stat().st_size >= _PAGES
    }
    twins = {each: draft / name for name, each in large.items()}
    others = (each for each in listed(draft.parent, ENTRY) if large and (each / _SHARES).exists())
    for entry in others:
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
            theirs = json.loads((entry / _CHECKSUMS).read_bytes())
            twins |= {each: entry / name for name, each in theirs.items() if each in twins}
    for name, each in large.items():
        with contextlib.suppress(OSError):  # The file system may have no hard links.
            if twins[each] != draft / name and filecmp.cmp(twins[each], draft / name, shallow=False):
                os.link(twins[each], link := draft / _STAMPS)
                link.replace(draft / name)


def _seal(draft: Path, name: str, checksums: Mapping[str, str]) -> None:
    """Makes the files read-only, and stamps them, so that the next launch need not read them."""
    files = _files(draft)
    for path in files if CAN_LOCK else ():  # Windows cannot delete a read-only file.
        path.chmod(path.stat().st_mode & ~0o222)
    if (draft / _SHARES).exists():
        _link_twins(draft, checksums)
    if sum(each.stat().st_size for each in files) >= WORTH_REMEMBERING:
        time.sleep(2 * TICK)  # Only a stamp that is older than the clock's tick can be trusted.
    (draft / _STAMPS).write_bytes(_receipt(draft, name) or b"")


def publish(entry: Path, name: str, write: Callable[[Path], object], is_mapped: bool = False) -> None:
    """Writes an entry. If it `is_mapped` by servers, its files are read-only."""
    with scratch_folder(entry.parent, _DRAFT) as draft:
        write(draft / name)
        (draft / _CHECKSUMS).write_text(json.dumps(checksums := _checksums(draft, entry.name)))
        if is_mapped:
            _seal(draft, entry.name, checksums)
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
