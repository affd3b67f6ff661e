"""Tells from a file's metadata that it has not been written to, which spares reading it again."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Two writes within one tick of the file system's clock get the same time. FAT's tick is two seconds.
TICK, _COARSE_TICK = 0.02, 2.0
WORTH_REMEMBERING = 2**20  # bytes; a checksum of fewer takes no longer than looking it up


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # Unlike the other time, no program can set it. A new link or mode changes it too.


def stamp(file: Path | int) -> Stamp:
    status = os.stat(file)  # noqa: PTH116 (it takes a descriptor too)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def settled_stamps(files: Iterable[Path]) -> list[Stamp] | None:
    """Gives stamps that any later write would change, or None if there are none, or the files are small."""
    now = time.time()
    try:
        found = list(map(stamp, files))
    except OSError:
        return None
    is_settled = all(
        now - each.changed / 1e9 > (TICK if each.changed % 10**7 else _COARSE_TICK) for each in found
    )
    return found if is_settled and sum(each.size for each in found) >= WORTH_REMEMBERING else None
