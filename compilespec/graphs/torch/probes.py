"""Tiny models, each of which shows one thing that a backend must get right."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from compilespec.runtime.libraries import quietly

WIDTH, ROWS, MOST_ROWS = 8, 3, 16


class Probe(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        weight = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
        self.weight, self.function = torch.nn.Parameter(weight, requires_grad=False), function

    def forward(self, x: torch.Tensor, *others: torch.Tensor) -> Any:
        return self.function(torch.relu(x @ self.weight), x, *others)

    def exported(self, *inputs: Any, is_dynamic: bool = False) -> ExportedProgram:
        shapes = ({0: Dim("rows", min=1, max=MOST_ROWS)},) if is_dynamic else None
        with quietly():
            return torch.export.export(self, tuple(map(torch.tensor, inputs)), dynamic_shapes=shapes)

    def expected(self, *inputs: Any) -> list[Any]:
        """Gives eager torch's own results, as NumPy arrays."""
        return [each.numpy() for each in self(*map(torch.tensor, inputs))]


def one_output() -> Probe:
    return Probe(lambda hidden, x: (hidden + x,))


def several_outputs() -> Probe:
    """Makes a probe with four outputs. Two have one shape, so that only their order tells them apart."""
    return Probe(lambda hidden, x: (hidden - x, hidden * x, (hidden * hidden).sum(), x.t() + 1))


def other_types() -> Probe:
    return Probe(lambda hidden, x, counts, mask: (torch.where(mask, hidden, x), counts + counts, x > 0))
