import pytest

from compilespec.model.shapes.signature import example_symbols, match_shapes
from compilespec.model.shapes.symbols import as_linear, evaluate, parse_size
from support.models import model


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2*s0 + 1", 15),
        ("Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Integer(-1))", 13),
        ("((s0 - 1)//2) + 1", 4),
        ("Max(10, s0) - Mod(s0, 3)", 9),
        ("s0**2", 49),
        ("-s0 + 10", 3),
        ("12", 12),
    ],
)
def test_a_size_is_evaluated_and_keeps_its_value_when_printed(text, value):
    size = parse_size(text)
    assert evaluate(size, {"s0": 7}) == evaluate(parse_size(str(size)), {"s0": 7}) == value


@pytest.mark.parametrize(
    "text",
    ["s1", "Novel(s0)", "s0//0", "s0**s0**s0**s0", "open('f', 'w')", "s0.real", "(" * 9999, "Mod(s0)", "\0"],
)
def test_any_other_text_has_no_value(text):
    assert evaluate(parse_size(text), {"s0": 7}) is None


def test_only_a_factor_and_an_offset_make_a_size_linear():
    assert as_linear(parse_size("3*(s0 + 1) - 1")) == ("s0", 3, 2)
    assert [as_linear(parse_size(text)) for text in ("s0*s0", "s0//2", "s0 + s1", "4")] == [None] * 4


def test_shapes_give_the_symbols_from_which_output_sizes_follow():
    dynamic = model("dynamic")
    match = match_shapes(dynamic, {"a": (10, 4), "b": (11, 4), "c": (8,)})
    assert match.mismatches == []
    assert [evaluate(port.type.shape[0], match.symbols) for port in dynamic.outputs] == [20, 21, 8]
    assert sorted(example_symbols(dynamic).values()) == [4, 6]
