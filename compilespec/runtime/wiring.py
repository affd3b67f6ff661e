"""How values flow between the pieces of a cut-up model. Plain data, so a warm launch needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Piece:
    """A fusion group, or a run of eager operators."""

    compiled: bool
    inputs: list[str]
    outputs: list[str]
    numbers: list[str]  # the outputs that are Python numbers, which a backend may return as arrays
    operators: list[str]  # their names in the plan
    float_types: list[str]  # the floating-point types that its operators compute in


@dataclass(frozen=True)
class Wiring:
    pieces: list[Piece]
    results: list[str]
    literals: dict[str, Any]  # the results that are constants

    def to_dynamic(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dynamic(cls, data: dict[str, Any]) -> Wiring:
        return cls([Piece(**piece) for piece in data["pieces"]], data["results"], data["literals"])

    def last_uses(self) -> Sequence[list[str]]:
        """For each piece, the values that nothing needs after it."""
        last = {name: index for index, piece in enumerate(self.pieces) for name in piece.inputs}
        freed: list[list[str]] = [[] for _ in self.pieces]
        for name in last.keys() - set(self.results):
            freed[last[name]].append(name)
        return freed
