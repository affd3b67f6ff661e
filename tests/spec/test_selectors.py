import pytest
from hypothesis import given, settings, strategies as st

from compilespec import Selector
from compilespec.model.graph import Argument, Named, Node
from compilespec.spec.selectors import matcher

OPERATOR = Node(
    name="add_12",
    target="aten::add.Tensor",
    modules=(
        ("", "app.Net"),
        ("encoder.block.10", "app.Block"),
        ("encoder.block.10.wo", "torch.nn.modules.linear.Linear"),
    ),
)


@pytest.mark.parametrize(
    ("key", "matching", "others"),
    [
        (
            "op",
            ["aten::add", "aten.add", "torch.ops.aten.add.Tensor", "ATen::add"],
            ["aten::add_", "aten::add.Scalar"],
        ),
        (
            "module",
            ["encoder", "encoder.block", "encoder.block.10.wo"],
            ["encoder.block.1", "block", "encode"],
        ),
        ("module", ["*", "encoder.*.*.wo", "encoder.block.1*"], ["*.wo", "encoder.*.wo", "*.10"]),
        ("module", ["**", "**.wo", "encoder.**.block", "enc**wo", "**.block"], ["**.w", "**.lock"]),
        (
            "module_class",
            ["Linear", "torch.nn.Linear", "torch.nn.modules.linear.Linear"],
            ["Block", "inear", "app.Linear"],
        ),
        ("node", ["add_12", "add_*", "*"], ["add", "add_1", "add_1?"]),
    ],
)
def test_each_condition_matches_what_it_says(key, matching, others):
    assert [text for text in matching + others if Selector(**{key: text}).matches(OPERATOR)] == matching


def test_all_conditions_must_hold():
    assert Selector(op="aten::add", module="encoder").matches(OPERATOR)
    assert not Selector(op="aten::add", module="decoder").matches(OPERATOR)


def test_default_is_an_overload_like_any_other():
    relu = Node(name="relu", target="aten::relu", modules=())
    assert Selector(op="torch.ops.aten.relu.default").matches(relu)
    assert not Selector(op="aten::add.default").matches(OPERATOR)


def test_an_op_is_selected_inside_the_wrapper_that_makes_it_functional():
    wrapper = Node(
        "n", "higher_order::auto_functionalized_v2", (Argument("", Named("operator", "demo::bump_")),)
    )
    assert Selector(op="demo::bump_").matches(wrapper)
    assert not Selector(op="demo::bump").matches(wrapper)


def test_a_glob_of_many_stars_does_not_backtrack():
    deep = Node(name="x", target="aten::relu", modules=(("a" * 200, "A"),))
    assert not Selector(module="**a" * 100 + "b").matches(deep)


_PATHS = st.lists(st.sampled_from(["a", "ab", "10", "1"]), max_size=3).map(".".join)
_GLOBS = st.lists(st.sampled_from(["a", "ab", "1", "*", "**", "a*", "*0", "1*"]), min_size=1, max_size=3).map(
    ".".join
)
_SELECTORS = st.fixed_dictionaries(
    {},
    optional={
        "op": st.sampled_from(["aten::add", "aten::add.Tensor", "aten::mul"]),
        "module": _GLOBS,
        "module_class": st.sampled_from(["Linear", "nn.Linear", "app.Net"]),
        "node": st.sampled_from(["add_1", "add*", "*_12", "*"]),
    },
).filter(bool)


@settings(max_examples=300)
@given(st.lists(_SELECTORS, max_size=8), _PATHS, st.sampled_from(["add_1", "add_12", "mul"]))
def test_a_list_selects_what_its_entries_do(conditions, path, name):
    selectors = [Selector(**each) for each in conditions]
    modules = (("", "app.Net"), (path, "torch.nn.modules.linear.Linear")) if path else ()
    operator = Node(name, "aten::add.Tensor", modules=modules)
    assert matcher(selectors)(operator) == [i for i, each in enumerate(selectors) if each.matches(operator)]
