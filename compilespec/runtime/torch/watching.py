"""Notices when a weight that has been frozen into a compiled graph is changed."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from compilespec.runtime.torch.graph import as_bytes, is_dense
from compilespec.runtime.torch.private import version_of

_SAMPLED = 16


class Watch:
    """torch counts updates in place, but none through `.data` or NumPy. So some values are compared too."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = list(weights)  # Holding them keeps any other from getting their addresses.
        self._views = list(map(_sample_of, self._weights))
        self._states = self._states_of(self._weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Gives the positions of those that are not as they were."""
        if (states := self._states_of(weights)) == self._states:
            return []
        return [
            index for index, (was, now) in enumerate(zip(self._states, states, strict=True)) if was != now
        ]

    def _states_of(self, weights: Sequence[torch.Tensor]) -> list[tuple[int, int, bytes]]:
        pairs = zip(weights, self._views, strict=True)
        return [(weight.data_ptr(), version_of(weight), view.tobytes()) for weight, view in pairs]


def _sample_of(weight: torch.Tensor) -> Any:
    """Gives a view of the lowest bytes of values that are spread over the weight's rows and columns."""
    if not is_dense(weight) or not weight.is_cpu or not weight.numel():
        return memoryview(b"")
    order = sorted(range(weight.dim()), key=lambda axis: -weight.stride()[axis])
    values = as_bytes(weight.permute(order)).view(f"V{weight.element_size()}")
    step = max(len(values) // _SAMPLED, 1)
    while math.gcd(step, len(values)) > 1:
        step += 1
    return values[::step]
