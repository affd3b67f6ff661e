"""Numbers that a 16-bit float cannot hold: in weights, and written into the graph."""

import math
from typing import Any

import torch
from torch import fx

from compilespec.graphs.torch.operators import aten_name, op_name
from compilespec.model.masks import constant_as_mask, needs_float32
from compilespec.runtime.torch.private import schema_of

_NUMBER_TYPES = {"number", "Optional[number]", "Tensor", "Optional[Tensor]"}


def exceeds(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a finite value would become infinite."""
    if weight.numel() == 0:
        return False
    limit = torch.finfo(dtype).max
    if -limit <= weight.min() and weight.max() <= limit:
        return False
    return bool(((weight.abs() > limit) & weight.isfinite()).any())


def holds_a_mask(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    extremes = weight.nan_to_num(0, 0, 0).aminmax() if exceeds(weight, dtype) else ()
    return any(
        abs(each) > torch.finfo(dtype).max and constant_as_mask(float(each), "add") for each in extremes
    )


def has_infinite_scalar(node: fx.Node) -> bool:
    is_a_bound = aten_name(node).startswith(("clamp", "clip", "hardtanh")) or "norm" in aten_name(node)
    return not is_a_bound and any(
        type(each) is float and math.isinf(each) for each in (*node.args, *node.kwargs.values())
    )


def saturate(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts a weight. Finite values stay finite, so a mask of -3.4e38 still gives no NaN."""
    weight = weight.detach()
    if exceeds(weight, dtype):
        limit = torch.finfo(dtype).max
        weight = torch.where(weight.isinf(), weight, weight.clamp(-limit, limit))
    return weight.to(dtype)


def _scalars(node: fx.Node) -> dict[int | str, int | float]:
    """The finite literals that stand for tensor elements, by position or keyword. Sizes and `eps` do not."""
    if not op_name(node):
        return {}
    found: dict[int | str, int | float] = {}
    for index, parameter in enumerate(schema_of(node.target).arguments):
        value: Any = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
        if type(value) in (int, float) and math.isfinite(value) and str(parameter.type) in _NUMBER_TYPES:
            found[index if index < len(node.args) else parameter.name] = value
    return found


def has_mask_scalar(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether the op brings in a huge number that only means "minus infinity"."""
    limit = torch.finfo(dtype).max
    return any(
        abs(value) > limit and constant_as_mask(value, aten_name(node)) for value in _scalars(node).values()
    )


def needs_wide_scalar(node: fx.Node, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    return needs_float32(aten_name(node), _scalars(node).values(), limits.smallest_normal, limits.max)


def saturate_scalars(node: fx.Node, dtype: torch.dtype) -> None:
    limit = torch.finfo(dtype).max
    for where, value in _scalars(node).items():
        if abs(value) <= limit:
            continue
        if isinstance(where, int):
            node.update_arg(where, math.copysign(limit, value))
        else:
            node.update_kwarg(where, math.copysign(limit, value))
