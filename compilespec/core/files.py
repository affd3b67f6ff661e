"""Atomic writes, and checksums."""

import contextlib
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compilespec.core.diagnostics import SpecError, error

StrPath = str | os.PathLike[str]
SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_BLOCK_SIZE = 1 << 18


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block ends well, and is removed if not."""
    try:
        target = Path(os.path.realpath(path))  # Write through a symbolic link, not over it.
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        temporary = target.with_name(f".{os.urandom(6).hex()}.tmp{target.suffix}")
        # Until it has the old file's mode it is private, as that file may be, and a kill leaves it behind.
        temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                _take_owner(target, temporary)
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as fault:
        message = f"cannot write this file: {fault.strerror or fault}"
        raise SpecError(error("cannot-write", message, file=os.fspath(path))) from fault


def has_spec_suffix(name: str) -> bool:
    return name.lower().endswith(SPEC_SUFFIXES)


def _take_owner(old: Path, new: Path) -> None:
    wanted, found = ((status.st_uid, status.st_gid) for status in (old.stat(), new.stat()))
    if wanted != found:
        try:
            os.chown(new, *wanted)
        except PermissionError:
            raise OSError("it would get another owner or group") from None


def require_one_name(path: StrPath) -> None:
    """Refuses a file with hard links: an atomic write would leave them with the old text."""
    if os.path.isfile(path) and Path(path).stat().st_nlink > 1:  # noqa: PTH113 (Path's version raises)
        message = "cannot write this file: it has a hard link, which would keep the old text"
        raise SpecError(error("cannot-write", message, hint="use a symbolic link", file=os.fspath(path)))


def checksum(file: Path | int) -> str:
    """Gives a file's size and CRC, which is enough against accidents and three times as fast as SHA-256."""
    crc = size = 0
    for block in _blocks(file):
        crc, size = zlib.crc32(block, crc), size + len(block)
    return f"{size} bytes, crc32 {crc:08x}"


def has_checksum(file: Path | int, expected: str) -> bool:
    """Verifies a file. One of another size is not read."""
    return expected.startswith(f"{os.stat(file).st_size} ") and checksum(file) == expected  # noqa: PTH116


def _blocks(file: Path | int) -> Iterator[bytes]:
    if isinstance(file, int):  # Threads and forked processes share a descriptor's position.
        yield from (os.pread(file, _BLOCK_SIZE, at) for at in range(0, os.fstat(file).st_size, _BLOCK_SIZE))
    else:
        with file.open("rb") as stream:
            yield from iter(lambda: stream.read(_BLOCK_SIZE), b"")


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # Unlike the other time, no program can set it. A new link or mode changes it too.


def stamp(file: Path | int) -> Stamp:
    status = os.stat(file)  # noqa: PTH116 (it takes a descriptor too)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Gives a value that changes when the file is written to, replaced or removed, but not with its mode."""
    try:
        found = stamp(path)
    except OSError:
        return None
    return found.inode, found.size, found.modified


def write_atomic(path: StrPath, data: bytes) -> None:
    require_one_name(path)
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)
