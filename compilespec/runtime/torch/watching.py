"""Notices a change to a weight that has been frozen into a compiled graph."""

import functools
import math
import mmap
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from compilespec.runtime.torch.graph import is_dense
from compilespec.runtime.torch.page_writes import Pages, can_track_writes
from compilespec.runtime.torch.private import version_of

_SAMPLED = 16


class Watch:
    """Checks torch's count of updates in place, and the memory: that count misses `.data` and NumPy."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = list(weights)  # Holding them keeps any other from getting their addresses.
        self._memory = [(each.data_ptr(), _memory_of(each)) for each in self._weights]
        self._states = self._states_of(self._weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Gives the positions of those that are not as they were."""
        if (states := self._states_of(weights)) == self._states:
            return []
        return [
            index for index, (was, now) in enumerate(zip(self._states, states, strict=True)) if was != now
        ]

    def _states_of(self, weights: Sequence[torch.Tensor]) -> list[object]:
        """Gives None for a weight that has moved, whose old memory may have been freed."""
        return [
            (version_of(weight), fingerprint()) if weight.data_ptr() == address else None
            for weight, (address, fingerprint) in zip(weights, self._memory, strict=True)
        ]


class _LargeWeight:
    """The memory of a weight that is too large to read at each call."""

    def __init__(self, data: NDArray[np.uint8], item_size: int) -> None:
        first = -data.ctypes.data % mmap.PAGESIZE
        last = len(data) - (len(data) - first) % mmap.PAGESIZE
        # Its first and last pages hold other objects too, whose writes must not count.
        self._head, self._body, self._tail = data[:first], data[first:last], data[last:]
        self._sample = _spread_over(data.view(f"V{item_size}"))
        self._pages = Pages(data.ctypes.data + first, data.ctypes.data + last)
        self._checksum: Callable[[], int] = lambda: 0
        self._is_tracked = True
        self._track_anew()

    def __call__(self) -> object:
        """Gives a value that a write changes. Only the sample shows one that this kernel did not track."""
        if self._is_tracked and not self._pages.are_clean():
            self._track_anew()
        return self._head.tobytes(), self._tail.tobytes(), self._sample.tobytes(), self._checksum()

    def _track_anew(self) -> None:
        """Marking pages clean hides their writes from every weight in them, so those are all read again."""
        pages = self._pages
        if not can_track_writes():
            self._is_tracked = False
            return
        for each in (self, *filter(None, (reference() for reference in _large_weights.valuerefs()))):
            each.forget_checksum(pages)
        self._is_tracked = pages.mark_clean()

    def forget_checksum(self, pages: Pages) -> None:
        if pages.start < self._pages.end and self._pages.start < pages.end:
            self._checksum = functools.cache(functools.partial(zlib.crc32, self._body.data))


# By address and length. The graphs of one module share them.
_large_weights = weakref.WeakValueDictionary[tuple[int, int], _LargeWeight]()


def _memory_of(weight: torch.Tensor) -> Callable[[], object]:
    """Gives a function whose result changes when the weight's memory does."""
    if not is_dense(weight) or not weight.is_cpu or not weight.numel():
        return lambda: None
    size, steps = weight.element_size(), zip(weight.shape, weight.stride(), strict=True)
    length = 1 + sum((count - 1) * stride for count, stride in steps)
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(weight.untyped_storage()).numpy()
    data = storage[weight.storage_offset() * size :][: length * size]
    if len(data) < 4 * mmap.PAGESIZE:
        return data.tobytes
    key = weight.data_ptr(), len(data)
    return _large_weights.get(key) or _large_weights.setdefault(key, _LargeWeight(data, size))


def _spread_over(values: NDArray[np.void]) -> NDArray[np.void]:
    """Gives a view of a few values, in different rows and columns."""
    step = max(len(values) // _SAMPLED, 1)
    while math.gcd(step, len(values)) > 1:
        step += 1
    return values[::step]
