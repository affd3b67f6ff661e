"""Weights, in any format: those that have no values, and drawing new ones to hide the true ones."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from compilespec.core.diagnostics import Diagnostic, error
from compilespec.model.effects import find_effects
from compilespec.model.graph import Model, Ref, Weight, flatten
from compilespec.model.masks import stored_as_mask
from compilespec.model.wording import list_some

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_UNTRAINED = (0, 1, -1)


def without_values(model: Model, is_empty: Callable[[Weight], bool]) -> Iterator[Diagnostic]:
    """Reports the weights that the outputs need, and that have no values.

    A meta tensor shows in the archive, and a fake one only once it is loaded: hence `is_empty`.
    """
    empty = [weight for weight in model.weights if is_empty(weight)]
    if not empty:
        return
    needed = {leaf.name for leaf in flatten(model.graph.outputs) if isinstance(leaf, Ref)}
    needed |= find_effects(model.graph).writers
    for node in reversed(model.graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    if lacking := [weight.name for weight in empty if weight.input in needed]:
        message = f"the model has no values for {list_some(lacking)}, which its outputs need"
        hint = "it was exported with meta or fake tensors; load the real weights, and export it again"
        yield error("no-source", message, hint=hint)


@dataclass
class Redrawn:
    """The traced names of the weights, by what became of them."""

    changed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # indices, sizes, masks, and zeros or ones
    exposed: list[str] = field(default_factory=list)  # kept as well, though training may have made them


def secret_generator(weights: Iterable[Any]) -> np.random.Generator:
    """Seeds a generator by the weights: its draws repeat, yet only the model's owner can undo them."""
    import numpy as np

    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight)
    return np.random.default_rng(int.from_bytes(digest.digest()))


def redraw(values: NDArray[np.float64], generator: np.random.Generator) -> bool:
    """Redraws values in place. Says whether there was anything to hide."""
    import numpy as np

    free = np.isfinite(values)
    lowest = values.min(initial=0, where=free)
    count, nonzero = int(np.count_nonzero(values == lowest)), int(np.count_nonzero(values))
    if stored_as_mask(float(lowest), count, nonzero=nonzero, zeros=values.size - nonzero):
        free &= values != lowest
    old = values[free]
    if old.size == 0 or (old.min() == old.max() and old[0] in _UNTRAINED):
        return False
    if old.min() == old.max():
        # The range is one point, so staying in it would give the value away.
        values[free] = old[0] * generator.uniform(0.5, 0.95)
    else:
        values[free] = _draw_like(old, generator)
    return True


def _draw_like(old: NDArray[np.float64], generator: np.random.Generator) -> NDArray[np.float64]:
    """A normal distribution cut to the range. A uniform one is so much wider that deep models overflow."""
    scale = abs(old).max()  # the squares of large values would overflow
    old = old / scale
    low, high, mean, deviation = old.min(), old.max(), old.mean(), old.std()
    drawn: NDArray[np.float64] = generator.normal(mean, deviation, old.size)
    outside = ((drawn < low) | (drawn > high)).nonzero()[0]
    while outside.size:
        drawn[outside] = generator.normal(mean, deviation, outside.size)
        outside = outside[(drawn[outside] < low) | (drawn[outside] > high)]
    drawn *= scale
    return drawn
