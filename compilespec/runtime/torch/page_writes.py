"""Asks Linux whether pages of this process have been written to, which is far cheaper than reading them.

This is userfaultfd's asynchronous write protection, in Linux 6.7 and later. It blocks no write and sends no
signal: the kernel only clears a bit in the page table.
"""

import ctypes
import functools
import os
import platform
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 1, 0xAA, 1 << 13, 1 << 15, 2
_UFFDIO_API, _UFFDIO_REGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_WP_MATCHING, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 1, 2, 2


class _Kernel(NamedTuple):
    ioctl: Callable[[int, int, Any], int]
    userfaultfd: int
    pagemap: int


class Pages:
    """A range of whole pages, by address."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._first_written = (ctypes.c_uint64 * 3)()  # A scan counts only what it has room to list.
        self._query = self._scan(0, ctypes.addressof(self._first_written), 1)

    def mark_clean(self) -> bool:
        """Starts to track writes afresh. Gives False where the system cannot."""
        kernel, region = _kernel(), _words(self.start, self.end - self.start, _MODE_WP, 0)
        return (
            kernel is not None
            and kernel.ioctl(kernel.userfaultfd, _UFFDIO_REGISTER, region) == 0
            and kernel.ioctl(kernel.pagemap, _PAGEMAP_SCAN, self._scan(_WP_MATCHING, 0, 0)) == 0
        )

    def are_clean(self) -> bool:
        """Whether nothing has written to them since `mark_clean`. In a forked child, that is unknown."""
        kernel = _kernel()
        return kernel is not None and kernel.ioctl(kernel.pagemap, _PAGEMAP_SCAN, self._query) == 0

    def _scan(self, flags: int, results: int, room: int) -> Any:
        """Makes a `struct pm_scan_arg` that asks for the written pages."""
        header = 12 * 8, flags | _CHECK_WPASYNC, self.start, self.end, 0
        return _words(*header, results, room, room, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)


def can_track_writes() -> bool:
    return _kernel() is not None


def _words(*values: int) -> Any:
    return ctypes.create_string_buffer(struct.pack(f"{len(values)}Q", *values))


@functools.cache
def _kernel() -> _Kernel | None:
    number = _USERFAULTFD.get(platform.machine())
    if sys.platform != "linux" or number is None or sys.maxsize < 2**32:
        return None
    libc = ctypes.PyDLL(None)  # It keeps the GIL, which takes far longer to get back than these calls do.
    libc.ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p
    if (userfaultfd := libc.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        return None
    if libc.ioctl(userfaultfd, _UFFDIO_API, _words(_API, _WP_ASYNC | _WP_UNPOPULATED, 0)) == 0 and (
        (pagemap := libc.open(b"/proc/self/pagemap", os.O_RDONLY | os.O_CLOEXEC)) >= 0
    ):
        return _Kernel(libc.ioctl, userfaultfd, pagemap)
    os.close(userfaultfd)
    return None


if hasattr(os, "register_at_fork"):  # The descriptors that a child inherits describe its parent's memory.
    os.register_at_fork(after_in_child=_kernel.cache_clear)
