"""Inputs to run a model on when the user gives none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from compilespec.model.graph import Model, Port, TensorType
from compilespec.model.signature import example_symbols
from compilespec.model.symbols import Size, evaluate

_SIZE_WITHOUT_EXAMPLE = 2


@dataclass(frozen=True)
class Samples:
    values: list[Any]  # one for each of `Model.inputs`
    are_seeded: bool  # if not, they are the ones the model was exported with


def sample_inputs(
    model: Model, program: ExportedProgram, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Samples:
    """The program's own sample inputs if they have these shapes, else seeded ones.

    `shapes` is keyed by traced name. An input that it leaves out has the shape it was traced with.
    """
    stored: list[Any] = [None] * len(model.inputs)
    if program.example_inputs is not None:
        stored = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
    symbols = example_symbols(model)
    generator = torch.Generator().manual_seed(0)

    def resolve(size: Size) -> int:
        value = evaluate(size, symbols)
        return _SIZE_WITHOUT_EXAMPLE if value is None else value

    def choose(port: Port, sample: Any) -> tuple[Any, bool]:
        if port.type is None:
            return port.value, False
        if not isinstance(port.type, TensorType):
            return resolve(port.type), False
        shape = (shapes or {}).get(port.name or "", tuple(map(resolve, port.type.shape)))
        if isinstance(sample, torch.Tensor) and sample.shape == shape:
            return sample.detach().clone(), False
        return _seeded(shape, getattr(torch, port.type.dtype), sample, generator), True

    chosen = [choose(port, sample) for port, sample in zip(model.inputs, stored, strict=True)]
    return Samples([value for value, _ in chosen], any(is_seeded for _, is_seeded in chosen))


def _seeded(
    shape: tuple[int, ...], dtype: torch.dtype, sample: Any, generator: torch.Generator
) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(dtype)
    if isinstance(sample, torch.Tensor) and sample.numel():
        # Integers are often indices or masks, so only values that the model has seen are safe.
        return sample.flatten()[torch.randint(sample.numel(), shape, generator=generator)]
    return torch.randint(2, shape, generator=generator).to(dtype)
