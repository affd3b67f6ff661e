"""Temporary folders. Each is locked while it is in use, so one that a kill left behind can be told apart."""

import contextlib
import glob
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from compilespec.runtime.cache.locks import CAN_LOCK, alone_in

_PREFIX = "compilespec-scratch-"
_RANDOM_BYTES = 12
_IN_USE = ".in-use"  # On Windows a file that is held open, and so cannot be deleted, stands for the lock.


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = _PREFIX) -> Iterator[Path]:
    """Makes a temporary folder: in `parent`, where it may be renamed, or else a private one."""
    remove_abandoned(parent, prefix)
    owner = os.getpid()
    with contextlib.ExitStack() as held:
        while True:
            folder = _home(parent) / f"{prefix}{_host()}{os.urandom(_RANDOM_BYTES).hex()}"
            folder.mkdir(0o777 if parent else 0o700, parents=True)
            with contextlib.suppress(OSError):  # Where nobody can lock it, nobody takes it for abandoned.
                held.enter_context(alone_in(folder))
            if folder.exists():  # or another process saw it before it was locked
                break
        try:
            with contextlib.nullcontext() if CAN_LOCK or parent else (folder / _IN_USE).open("x"):
                yield folder
        finally:
            if os.getpid() == owner:  # A forked child must leave it to its parent.
                shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path | None = None, prefix: str = _PREFIX) -> None:
    pattern = glob.escape(prefix) + _host() + "[0-9a-f]" * 2 * _RANDOM_BYTES
    for folder in _home(parent).glob(pattern):
        with contextlib.suppress(OSError), alone_in(folder, wait=False):
            if not CAN_LOCK:
                (folder / _IN_USE).unlink()
            shutil.rmtree(folder)


def _home(parent: Path | None) -> Path:
    return parent or Path(tempfile.gettempdir())


def _host() -> str:
    """Gives this host's part of a folder's name, as a lock on a shared disk may not show elsewhere."""
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"
