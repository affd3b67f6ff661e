"""Whether a huge number only means "minus infinity", as an attention mask's fill value does.

The answer has degrees, since its users pay differently for a wrong one. A check that keeps quiet about an
overflow must be sure. To saturate a value, or to leave it out of a range, a chance is enough.
"""

import enum
from collections.abc import Iterable

_HUGE = 1e9  # the smallest magnitude that is commonly written for "infinity"
_MILDEST = -1e4  # of the numbers that models use to mean it
_FILLS = ("masked_fill", "where")
_BOUNDS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "nan_to_num")
# The ops by their bare names. The first apply a mask; the constant of the others is an operand.
APPLYING = (*_FILLS, "add", "baddbmm", "maximum", "scaled_dot_product_attention")
SCALING = ("mul", "multiply", "div", "divide", "true_divide")
ARITHMETIC = (
    *(*SCALING, "add", "sub", "rsub", "subtract", "floor_divide", "pow", "fmod", "remainder"),
    *("addcmul", "addcdiv", "addmm", "baddbmm", "arange", "linspace"),
)


class Mask(enum.IntEnum):
    NO = 0
    MAYBE = 1
    SURELY = 2


def constant_as_mask(value: float, op: str) -> Mask:
    """For a constant of this op that is beyond the 16-bit range."""
    has_the_look = value < 0 or value >= _HUGE  # the second as in `scores - 1e9 * padding`
    if value <= -_HUGE or _is_edge(value) or op in _BOUNDS or (op in _FILLS and has_the_look):
        return Mask.SURELY
    return Mask(has_the_look or op not in ARITHMETIC)


def stored_as_mask(value: float, count: int, *, nonzero: int, zeros: int, is_applied: bool = False) -> Mask:
    """For a tensor's one extreme value, held `count` times. `is_applied`: by every op that reads it."""
    if _is_edge(value):
        return Mask.SURELY
    if value > _MILDEST:
        return Mask.NO
    is_huge, is_alone = value <= -_HUGE, count == nonzero
    if is_huge + (is_alone and (is_huge or zeros > 0)) + is_applied >= 2:
        return Mask.SURELY
    return Mask(is_huge or is_alone or count > 1)  # training does not give the same large number twice


def needs_float32(op: str, scalars: Iterable[float], smallest_normal: float, largest: float) -> bool:
    """Whether rounding one of the op's scalars would change a result that fits, as in `x / 1e6`."""
    smallest = smallest_normal if op in SCALING else 0
    return op in ARITHMETIC and any(value and not smallest <= abs(value) <= largest for value in scalars)


def _is_edge(value: float) -> bool:
    """Whether this is about `finfo.min` or `finfo.max`, of float32, bfloat16 or float64."""
    return 1e38 <= abs(value) < 3.5e38 or abs(value) >= 1e308
