"""Tells from a file's metadata that it has not been written to, which spares reading it again."""

import time
from collections.abc import Iterable
from pathlib import Path

from compilespec.core.files import Stamp, stamp

# Two writes within one tick of the file system's clock get the same time. FAT's tick is two seconds.
TICK, _COARSE_TICK = 0.02, 2.0
WORTH_REMEMBERING = 2**20  # bytes; a checksum of fewer takes no longer than looking it up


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
