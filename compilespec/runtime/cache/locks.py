"""Locks that end with their process, however that ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CAN_LOCK = sys.platform != "win32"  # There, to have a file open is enough to keep it from being deleted.


def lock(descriptor: int, wait: bool) -> None:
    """Locks a file. Without `wait`, it raises OSError if another process holds the lock."""
    if CAN_LOCK:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _unlock(descriptor: int, owner: int) -> None:
    """Unlocks explicitly, as a child that was forked meanwhile would keep the descriptor open."""
    import fcntl

    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def alone_in(folder: Path, wait: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if CAN_LOCK:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            lock(descriptor, wait)
            held.callback(_unlock, descriptor, os.getpid())
        yield
