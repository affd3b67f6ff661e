"""The cache's size: what it holds, what is in use, and what goes when it is over its limit."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from compilespec.core.diagnostics import SpecError, error, quoted
from compilespec.runtime.cache.entries import ENTRY, UNFINISHED, cache_folder, listed, remove
from compilespec.runtime.cache.locks import alone_in, lock

_LIMIT, _DEFAULT_LIMIT = "COMPILESPEC_CACHE_LIMIT", 10 * 10**9
_LEASE = re.compile(r"compilespec-lease-[0-9a-f]{32}")


def cache_limit() -> int:
    if not (given := os.environ.get(_LIMIT)):
        return _DEFAULT_LIMIT
    if not (size := re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(?:([kmgtpe])(i?))?b?", given.strip().lower())):
        raise SpecError(
            error("bad-value", f"expected a size such as 20GB, got {quoted(given)}", file=f"${_LIMIT}")
        )
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgtpe".index(size[2] or " "))


class Lease:
    """Names the entries that one launch uses, in a file that it holds locked. A kill ends the lock too."""

    def __init__(self, folder: Path, held: contextlib.ExitStack) -> None:
        """The lease ends when `held` is closed."""
        self._folder, self._held = folder, held
        self._stream: IO[str] | None = None

    def add(self, entry: Path) -> None:
        with contextlib.suppress(OSError):  # A folder that cannot be written is still read.
            self._folder.mkdir(parents=True, exist_ok=True)
            with alone_in(self._folder):
                if self._stream is None:
                    path = self._folder / f"compilespec-lease-{os.urandom(16).hex()}"
                    self._stream = path.open("x", buffering=1)
                    self._held.callback(_end_lease, self._stream, os.getpid())
                    lock(self._stream.fileno(), wait=True)
                self._stream.write(f"{entry.name}\n")
            os.utime(entry)


def _end_lease(stream: IO[str], owner: int) -> None:
    with contextlib.suppress(OSError):  # On a full disk, it tries once more to write what it could not.
        stream.close()
    if os.getpid() == owner:
        _names_if_held(Path(stream.name))  # A forked child may hold it still.


def _in_use(folder: Path) -> set[str]:
    return {name for lease in listed(folder, _LEASE) for name in _names_if_held(lease)}


def _names_if_held(lease: Path) -> list[str]:
    """Gives the entries that a lease names, or deletes the lease if nobody holds it."""
    names = []
    with contextlib.suppress(OSError):
        with lease.open("r+" if os.access(lease, os.W_OK) else "r") as stream:  # NFS locks only for a writer.
            names = stream.read().split()
            lock(stream.fileno(), wait=False)
        lease.unlink()
        return []
    return names


class _Measured(NamedTuple):
    last_used: int
    size: int
    entry: Path


def _files(entry: Path) -> Iterator[os.stat_result]:
    return (path.stat() for path in entry.rglob("*") if path.is_file())


def _measured(entries: Iterable[Path]) -> Iterator[_Measured]:
    """Gives each entry's size and last use. A file that several share is divided among them."""
    for entry in entries:
        with contextlib.suppress(OSError):
            size = sum(each.st_size // max(each.st_nlink, 1) for each in _files(entry))
            yield _Measured(entry.stat().st_mtime_ns, size, entry)


def evict(folder: Path, limit: int) -> None:
    """Delete what was used longest ago, and is not in use, until the rest is within the limit."""
    with contextlib.suppress(OSError):
        entries = sorted(_measured(listed(folder, ENTRY)))
        excess = sum(each.size for each in entries) - limit
        with alone_in(folder):  # so that no entry is leased between this reading and its eviction
            in_use = _in_use(folder)
            for each in entries:
                if excess > 0 and each.entry.name not in in_use:
                    with contextlib.suppress(OSError):  # On Windows, another process may have it open.
                        freed = sum(one.st_size for one in _files(each.entry) if one.st_nlink <= 1)
                        remove(each.entry)
                        excess -= freed


@dataclass(frozen=True)
class Usage:
    folder: Path
    entries: int
    size: int  # in bytes, with what killed launches left behind


def cache_usage() -> Usage:
    folder = cache_folder()
    entries = listed(folder, ENTRY)
    return Usage(
        folder, len(entries), sum(each.size for each in _measured([*entries, *listed(folder, UNFINISHED)]))
    )


def clear_cache() -> Usage:
    """Delete every entry, and return what there was."""
    usage = cache_usage()
    try:
        for path in (*listed(usage.folder, UNFINISHED), *listed(usage.folder, ENTRY)):
            remove(path)
        _in_use(usage.folder)  # which deletes the leases of launches that were killed
    except OSError as fault:
        message = f"cannot clear the cache: {fault.strerror or fault}"
        raise SpecError(error("cannot-write", message, file=str(usage.folder))) from fault
    return usage
