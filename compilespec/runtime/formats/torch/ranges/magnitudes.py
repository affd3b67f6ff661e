"""How large a value is, leaving out what is meant to be huge: infinities, and masks such as -3.4e38."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from compilespec.model.masks import stored_as_mask
from compilespec.runtime.formats.torch import rounding
from compilespec.runtime.formats.torch.graph import is_float32
from compilespec.runtime.formats.torch.private import pytree

_MASK_SCALING = 64  # a mask is still known for one after a division by this much, as by sqrt(head size)


@dataclass(frozen=True)
class Magnitude:
    peak: float = 0.0
    mask_floor: float = math.inf  # elements at least this large belong to a mask


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(value)
    return [each for each in leaves if is_float32(each) and each.numel() and each.layout is torch.strided]


def measure(call: fx.Node, result: Any, inputs: Sequence[Magnitude], low: torch.dtype) -> Magnitude:
    tensors, limit = tensors_in(result), torch.finfo(low).max
    peak = max((_peak(tensor, math.inf) for tensor in tensors), default=0.0)
    if peak <= limit:
        return Magnitude(peak)
    floor = min((each.mask_floor for each in inputs), default=math.inf)
    own_floor = max(min(limit, peak / 2), peak / _MASK_SCALING)
    if all(_starts_mask(call, tensor, own_floor, low) for tensor in tensors):
        floor = min(floor, own_floor)
    if peak < floor:
        return Magnitude(peak)
    return Magnitude(max(_peak(tensor, floor) for tensor in tensors), floor)


def has_masked_row(result: Any, magnitude: Magnitude) -> bool:
    if magnitude.mask_floor == math.inf or not is_float32(result) or result.ndim < 2 or result.shape[-1] < 2:
        return False
    return bool((result.abs() >= magnitude.mask_floor).all(dim=-1).any())


def _peak(tensor: torch.Tensor, below: float) -> float:
    largest = max(abs(float(tensor.min())), abs(float(tensor.max())))
    if largest < below:  # false for NaN
        return largest
    sizes = tensor.abs()
    return float(torch.where(sizes < below, sizes, 0.0).max())


def _starts_mask(call: fx.Node, tensor: torch.Tensor, floor: float, low: torch.dtype) -> bool:
    """A mask is one huge value, repeated, that comes from the model's code, a weight or an input."""
    is_stored = call.op == "placeholder"
    if not is_stored and not rounding.has_mask_scalar(call, low):
        return False
    is_huge = (tensor.abs() >= floor) & tensor.isfinite()
    huge = tensor[is_huge]
    if not huge.numel() or huge.min() != huge.max():
        return False
    nonzero = int(tensor.count_nonzero())
    return not is_stored or bool(
        stored_as_mask(float(huge[0]), huge.numel(), nonzero=nonzero, zeros=tensor.numel() - nonzero)
    )
