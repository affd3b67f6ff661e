"""What replaces an operator with a known issue. Each takes the operator, and then its arguments."""

import math
from typing import Any

import torch

from compilespec.runtime.torch.private import decomposition_table

aten = torch.ops.aten
_PAST_ANY_END = 2**31 - 1


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return decomposition_table[op](*args, **kwargs)


def attention(
    op: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **named: Any
) -> Any:
    result = op(query, key, value, attn_mask, *rest, **named)
    # The exporter's two traces can disagree on the result's layout, and then a view fails.
    result = result.clone(memory_format=torch.contiguous_format)
    if attn_mask is None:
        return result
    is_seen = attn_mask if attn_mask.dtype is torch.bool else attn_mask != -math.inf
    return result.masked_fill(is_seen.any(-1, True).logical_not(), 0)


def refuse_negative(op: Any, self: Any, *rest: Any, **named: Any) -> Any:
    """Moves a negative index past the end, which the runtimes do refuse."""
    at = 0 if "embedding" in str(op) else 1
    index = rest[at].masked_fill(rest[at] < 0, _PAST_ANY_END)
    return op(self, *rest[:at], index, *rest[at + 1 :], **named)


def clamp(op: Any, self: Any, min: Any = None, max: Any = None) -> Any:
    low, high = (float(each) if isinstance(each, int) else each for each in (min, max))
    return self.clamp(-math.inf if low is None else low, math.inf if high is None else high)


def copy(op: Any, self: Any) -> Any:
    return self.clone()


def bounds(op: Any, self: Any, low: Any = None, high: Any = None, **named: Any) -> Any:
    high = named.get("max", named.get("max_val", high))
    low = named.get("min", named.get("min_val", low))
    floored = self if low is None else self.masked_fill(self < low, low)
    return floored.masked_fill(floored > high, high)


def divide_integers(op: Any, self: Any, other: Any, *, rounding_mode: str) -> Any:
    floored = torch.floor_divide(self, other)
    if rounding_mode == "floor":
        return floored
    return floored + ((floored < 0) & (floored * other != self)).to(floored.dtype)


def logaddexp(op: Any, self: Any, other: Any) -> Any:
    scale = math.log(2) if "2" in str(op) else 1
    larger = torch.maximum(self, other)
    rest = (torch.exp(-(self - other).abs() * scale) + 1).log() / scale
    return torch.where(larger.isinf(), larger, larger + rest)


def log_sigmoid(op: Any, self: Any) -> Any:
    small = torch.exp(-self.abs())
    return self.clamp(max=0) - torch.where(small < 1e-3, small - small * small / 2, (small + 1).log())


def atan2(op: Any, self: Any, other: Any) -> Any:
    y, x = (each if each.is_floating_point() else each.float() for each in (self, other))
    angle = torch.where((y == 0) & (x == 0), 0.0, y / x).atan()
    half_turn = torch.where(_is_negative(y), -math.pi, math.pi).to(angle.dtype)
    return torch.where(_is_negative(x), angle + half_turn, angle)


def copysign(op: Any, self: Any, other: Any) -> Any:
    dtype = op(self, other).dtype
    size = self.to(dtype).abs()
    if not isinstance(other, torch.Tensor):
        return size * math.copysign(1, other)
    return torch.where(_is_negative(other.to(dtype)), -size, size)


def _is_negative(value: Any) -> Any:
    return (value < 0) | (value.reciprocal() < 0)  # -0.0 too


def arg_of_all(op: Any, self: Any, dim: None = None, keepdim: bool = True) -> Any:
    return op(self).reshape([1] * self.dim())


def norm_of_all(
    op: Any, self: Any, ord: Any = None, dim: None = None, keepdim: bool = True, **named: Any
) -> Any:
    return op(self, ord, **named).reshape([1] * self.dim())


def extremes(op: Any, self: Any, dim: Any = None, keepdim: bool = False) -> Any:
    ops = (torch.amin, torch.amax) if "aminmax" in str(op) else (op,)
    return [each(self.reshape(-1), [0]).reshape([1] * self.dim() * keepdim) for each in ops]


def extreme_of_numbers(op: Any, self: Any, other: Any) -> Any:
    is_chosen = (self >= other) if "fmax" in str(op) else (self <= other)
    return torch.where(is_chosen | (other != other), self, other)


def median(op: Any, self: Any) -> Any:
    values = self.reshape(-1)
    is_nan = values != values
    filled = values.masked_fill(is_nan, math.inf) if values.is_floating_point() else values
    middle = (((~is_nan).sum() - 1) // 2).clamp(min=0).reshape(1)
    found = filled.sort().values.index_select(0, middle).reshape(())
    is_lost = is_nan.all() if "nanmedian" in str(op) else is_nan.any()
    return found.masked_fill(is_lost, math.nan) if values.is_floating_point() else found


def softmax(op: Any, self: Any, dim: int, dtype: Any = None) -> Any:
    return op(self.to(dtype), dim)


def scatter_mean(
    op: Any, self: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    count = torch.full_like(self, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    total = (self if include_self else torch.zeros_like(self)).scatter_add(dim, index, src)
    divisor = count.masked_fill(count == 0, 1)
    return torch.where(count == 0, self, total / divisor if self.is_floating_point() else total // divisor)


def index_reduce(
    op: Any, self: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    target, values = (each.reshape(each.shape or [1]) for each in (self, source))
    shape = [-1 if axis == dim % target.dim() else 1 for axis in range(target.dim())]
    spread = index.reshape(shape).expand(values.shape).long()
    return target.scatter_reduce(dim, spread, values, reduce, include_self=include_self).reshape(self.shape)


def diagonal_scatter(op: Any, self: Any, src: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    places = torch.arange(self.numel()).reshape(self.shape).diagonal(offset, dim1, dim2)
    return self.reshape(-1).scatter(0, places.reshape(-1), src.reshape(-1).to(self.dtype)).reshape(self.shape)


def modulus(op: Any, self: Any) -> Any:
    parts = torch.view_as_real(self)
    return (parts * parts).sum(-1).sqrt()
