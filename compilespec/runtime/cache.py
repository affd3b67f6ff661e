"""The compile cache: a folder of entries, each a folder of files with their checksums.

An entry is written under another name and then renamed, so it is either whole or absent. It is checked
whenever it is read, and a damaged one is made again.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from compilespec.core.diagnostics import Diagnostic, SpecError, error, warning

# The user may point the cache at a folder with other things in it. Only these names are ever deleted.
_ENTRY = re.compile(r"compilespec-[0-9a-f]{64}")
_UNFINISHED = re.compile(r"compilespec-unfinished-[0-9a-f]{32}")
_CHECKSUMS = "checksums.json"
_BLOCK_SIZE = 1 << 18
_ABANDONED_AFTER = 24 * 60 * 60  # seconds


def cache_folder() -> Path:
    if chosen := os.environ.get("COMPILESPEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (Path's version raises)
    import platformdirs

    return platformdirs.user_cache_path("compilespec", appauthor=False)


def make_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class Cache:
    """One launch's use of the cache. Switched off, it keeps its files in a temporary folder."""

    def __init__(self, is_enabled: bool, is_shared: bool) -> None:
        self.is_enabled = is_enabled
        self.folder = cache_folder() if is_shared else None
        self.warnings: list[Diagnostic] = []
        self.use = ""  # for the report: "from the cache", or "compiled anew"
        self._is_writable = True
        self._found: dict[str, Path] = {}
        self._scratch: Path | None = None

    def file(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        """The file `name` of the entry with this key. `write` makes it, and any others, if it is missing."""
        if key not in self._found or not (self._found[key] / name).exists():
            self._found[key] = self._shared(key, name, write) or self._private(key, name, write)
        return self._found[key] / name

    def has(self, key: str) -> bool:
        return key in self._found or (
            self.folder is not None and (self.folder / f"compilespec-{key}").exists()
        )

    def _shared(self, key: str, name: str, write: Callable[[Path], object]) -> Path | None:
        if self.folder is None:
            return None
        entry = self.folder / f"compilespec-{key}"
        if _is_intact(entry):
            return entry
        if not self._is_writable:
            return None
        try:
            _publish(entry, name, write)
        except OSError as fault:
            self._is_writable = False
            message = f"cannot write to the cache in {self.folder}: {fault.strerror or fault}"
            hint = "set COMPILESPEC_CACHE_DIR to another folder, or switch the cache off"
            self.warnings.append(warning("cache-not-writable", message, hint=hint))
            return None
        return entry

    def _private(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        try:
            if self._scratch is None:
                self._scratch = Path(tempfile.mkdtemp(prefix="compilespec-"))
                weakref.finalize(self, _remove_scratch, self._scratch, os.getpid())
            entry = self._scratch / key
            entry.mkdir(parents=True, exist_ok=True)
            write(entry / name)
        except OSError as fault:
            message = f"cannot write a temporary file: {fault.strerror or fault}"
            raise SpecError(error("cannot-write", message, hint="set TMPDIR to another folder")) from fault
        return entry


def _remove_scratch(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave it to its parent
        shutil.rmtree(folder, ignore_errors=True)


def _checksums(entry: Path, name: str) -> dict[str, str]:
    found = {"": name}  # so that one entry cannot pass for another
    for path in entry.rglob("*"):
        if path.is_file() and path != entry / _CHECKSUMS:
            found[path.relative_to(entry).as_posix()] = _checksum(path)
    return found


def _checksum(path: Path) -> str:
    """Against accidents a CRC is enough, and it is three times as fast as SHA-256."""
    crc = 0
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK_SIZE):
            crc = zlib.crc32(block, crc)
        return f"{stream.tell()} bytes, crc32 {crc:08x}"


def _is_intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry, entry.name))
    except (OSError, ValueError, RecursionError):
        return False


def _unfinished(folder: Path) -> Path:
    return folder / f"compilespec-unfinished-{os.urandom(16).hex()}"


def _publish(entry: Path, name: str, write: Callable[[Path], object]) -> None:
    draft = _unfinished(entry.parent)
    draft.mkdir(parents=True)
    try:
        write(draft / name)
        (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft, entry.name)))
        if os.path.lexists(entry) and not _is_intact(entry):
            _remove(entry)
        try:
            draft.rename(entry)
        except OSError:
            if not _is_intact(entry):  # if it is, another launch got there first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for path in _listed(entry.parent, _UNFINISHED):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process is removing it too
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            shutil.rmtree(path.rename(_unfinished(path.parent)))


def _listed(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.glob("compilespec-*") if pattern.fullmatch(path.name)]


@dataclass(frozen=True)
class Usage:
    folder: Path
    entries: int
    size: int  # in bytes, with what killed launches left behind


def cache_usage() -> Usage:
    folder = cache_folder()
    entries, size = _listed(folder, _ENTRY), 0
    for entry in (*entries, *_listed(folder, _UNFINISHED)):
        with contextlib.suppress(OSError):
            size += sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
    return Usage(folder, len(entries), size)


def clear_cache() -> Usage:
    """Delete every entry, and return what there was."""
    usage = cache_usage()
    try:
        for path in (*_listed(usage.folder, _UNFINISHED), *_listed(usage.folder, _ENTRY)):
            _remove(path)
    except OSError as fault:
        message = f"cannot clear the cache: {fault.strerror or fault}"
        raise SpecError(error("cannot-write", message, file=str(usage.folder))) from fault
    return usage
