import pytest

from compilespec.model.masks import Mask, constant_as_mask, stored_as_mask


@pytest.mark.parametrize(
    ("value", "op", "expected"),
    [
        (-3.4e38, "mul", Mask.SURELY),
        (-1e5, "masked_fill", Mask.SURELY),
        (1e6, "clamp", Mask.SURELY),
        (-1e5, "mul", Mask.MAYBE),
        (1e9, "mul", Mask.MAYBE),
        (1e6, "full", Mask.MAYBE),
        (1e6, "div", Mask.NO),
    ],
)
def test_a_constant_is_judged_by_its_value_and_its_op(value, op, expected):
    assert constant_as_mask(value, op) is expected


@pytest.mark.parametrize(
    ("value", "count", "nonzero", "is_applied", "expected"),
    [
        (-1e9, 6, 6, False, Mask.SURELY),
        (-1e5, 6, 6, True, Mask.SURELY),
        (-1e5, 6, 6, False, Mask.MAYBE),
        (-1e4, 2, 9, False, Mask.MAYBE),
        (-1e5, 1, 9, True, Mask.NO),
        (1e9, 6, 6, True, Mask.NO),
        (-50.0, 6, 6, True, Mask.NO),
    ],
)
def test_a_stored_value_is_judged_by_its_neighbours_and_its_use(value, count, nonzero, is_applied, expected):
    assert stored_as_mask(value, count, nonzero=nonzero, zeros=3, is_applied=is_applied) is expected
