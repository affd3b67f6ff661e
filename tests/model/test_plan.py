import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from compilespec.model.effects import is_view
from compilespec.model.graph import Node, Ref
from compilespec.model.plan import make_plan
from compilespec.model.readers.opening import read_model
from compilespec.spec.sections import Fusion
from support.models import ARCHIVES, EXAMPLE, Builder, model


def plan_of(graph, **fusion):
    return make_plan(graph, Fusion.from_dynamic(fusion))


def ops(plan):
    return [[node.op.removeprefix("aten::") for node in plan.operators_in(names)] for names in plan.groups]


def reasons(plan):
    return {name: reason.code for name, reason in plan.left_out.items()}


def test_a_blocklisted_op_stays_out_and_its_neighbours_fuse():
    net = Builder("a", "b")
    total = net.call("aten::add.Tensor", "a", "b")
    product = net.call("aten::mul.Tensor", total, net.call("aten::sub.Tensor", "a", "b"))
    plan = plan_of(net.graph(product), blocklist=["aten::relu", "aten::add"])
    assert ops(plan) == [["sub", "mul"]]
    assert plan.left_out[total].path == ("fusion", "blocklist", 1)


def test_the_index_range_includes_its_start_and_not_its_end():
    net = Builder("x")
    result = net.chain("aten::mul", net.chain("aten::div", net.chain("aten::mul", "x", 3), 3), 2)
    plan = plan_of(net.graph(result), start_index=3, end_index=6)
    assert ops(plan) == [["div"] * 3]
    assert [reason.path[1] for reason in plan.left_out.values()] == ["start_index"] * 3 + ["end_index"] * 2


@pytest.mark.parametrize(("minimum", "sizes"), [(3, [5, 4]), (5, [5]), (6, [])])
def test_groups_below_the_minimum_are_dissolved(minimum, sizes):
    net = Builder("a", "b", "c")
    a, b, c = (net.chain("aten::mul", start, length) for start, length in [("a", 3), ("b", 2), ("c", 4)])
    result = net.call("aten::div", net.call("aten::div", a, b), c)
    plan = plan_of(net.graph(result), blocklist=["aten::div"], min_group_size=minimum)
    assert list(map(len, plan.groups)) == sizes


@pytest.mark.parametrize(
    ("limits", "sizes"),
    [({}, [5]), ({"max_group_size": 3}, [2, 3]), ({"max_group_size": 4, "min_group_size": 3}, [4])],
)
def test_groups_above_the_maximum_are_cut(limits, sizes):
    net = Builder("x")
    assert list(map(len, plan_of(net.graph(net.chain("aten::mul", "x", 5)), **limits).groups)) == sizes


def test_parallel_and_independent_branches_share_a_group():
    forked = Builder("x")
    stem = forked.call("aten::add", "x", "x")
    assert ops(plan_of(forked.graph(*(forked.call("aten::add", stem, n) for n in (1, 2))))) == [["add"] * 3]
    apart = Builder("a", "b")
    assert ops(plan_of(apart.graph(apart.chain("aten::add", "a", 2), apart.chain("aten::add", "b", 2)))) == [
        ["add"] * 4
    ]


def test_a_side_branch_does_not_become_a_group_of_its_own():
    net = Builder("x")
    stem = net.call("aten::sin", "x")
    result = net.call("aten::div", net.call("aten::div", stem, 2), net.call("aten::cos", stem))
    assert ops(plan_of(net.graph(result), blocklist=["aten::div"])) == [["sin", "cos"]]


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.stem)
def test_with_no_settings_a_whole_model_is_one_group(path):
    graph = read_model(path).graph
    assert plan_of(graph).groups == (tuple(node.name for node in graph.operators),)


def test_getitems_follow_their_producer_and_do_not_count():
    assert len(plan_of(model("multi"), max_group_size=7).groups) == 1
    plan = plan_of(model("multi"), blocklist=["aten::topk"])
    assert [step.nodes for step in plan.steps if not step.compiled] == [("topk", "getitem_3", "getitem_4")]
    assert list(plan.left_out) == ["topk"]


def test_a_blocklisted_op_in_a_subgraph_keeps_the_whole_call_out():
    assert reasons(plan_of(model("cond"), blocklist=["aten::cos"])) == {"cond": "blocklist"}


def test_size_arithmetic_alone_is_no_group():
    plan = plan_of(model("intinput"), blocklist=["aten::mul"])
    assert reasons(plan) == {"mul": "blocklist", "add": "no-tensor-work"}


def test_each_blocked_layer_adds_one_group():
    assert len(plan_of(read_model(EXAMPLE), blocklist=["aten::gelu"]).groups) == 3


def test_a_write_through_a_view_is_never_split_from_the_view():
    net = Builder("x")
    base = net.call("aten::sin", "x")
    view = net.call("aten::slice", base)
    write = net.call("aten::add_", view, 1)
    graph = net.graph(net.call("aten::cos", base))
    assert reasons(plan_of(graph, blocklist=["aten::add_"])) == {view: "shared-memory", write: "blocklist"}
    assert ops(plan_of(graph, blocklist=["aten::cos"])) == [["sin", "slice", "add_"]]


def test_an_in_place_op_whose_old_value_is_dead_fuses_like_any_other():
    net = Builder("x")
    total = net.call("aten::add_", net.call("aten::sin", "x"), "x")
    plan = plan_of(net.graph(net.call("aten::relu_", total)), blocklist=["aten::relu_"])
    assert ops(plan) == [["sin", "add_"]]


def test_a_custom_op_that_returns_nothing_keeps_its_place():
    plan = plan_of(model("inplaceop"), blocklist=["demo::bump_"])
    assert [step.nodes for step in plan.steps] == [("sin",), ("bump_",), ("mul",)]


def test_every_view_that_torch_declares_is_known():
    torch = pytest.importorskip("torch")
    declared = {
        schema.name
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and torch._C._dispatch_has_kernel(
            schema.name + (f".{schema.overload_name}" if schema.overload_name else "")
        )
        and any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    }
    assert len(declared) > 50
    assert [op for op in declared if not is_view(Node("n", op)) and "::_test" not in op] == []


KERNELS = {
    "aten::add": lambda a, b: a + 2 * b + 1,
    "aten::sub": lambda a, b: a - 3 * b,
    "aten::slice": lambda a, _: a[::-1],
    "aten::view": lambda a, _: a[:],
    "aten::add_": lambda a, b: np.add(a, b + 1, out=a),
    "aten::mul_": lambda a, _: np.multiply(a, 3, out=a),
    "aten::unbind": lambda a, _: [a[:], a[::-1]],
    "getitem": lambda parts, index: parts[index],
}


@st.composite
def random_graphs(draw):
    net, values = Builder("x", "y"), ["x", "y"]
    for _ in range(draw(st.integers(1, 20))):
        target = draw(st.sampled_from([target for target in KERNELS if target != "getitem"]))
        first, second = (draw(st.sampled_from(values[::-1])) for _ in range(2))
        name = net.call(target, first, second if target.startswith(("aten::add", "aten::sub")) else 0)
        values += (
            [net.call("getitem", name, index) for index in (0, 1)] if target == "aten::unbind" else [name]
        )
    return net.graph(*draw(st.lists(st.sampled_from(values[::-1]), min_size=1, max_size=3)))


def execute(graph, steps):
    """Run steps as a backend would: a group sees copies, and its writes to its inputs are copied back."""
    nodes = {node.name: node for node in graph.nodes}
    values = {"x": np.array([1, 2, 5]), "y": np.array([7, 11, 17])}
    for names, compiled in steps:
        needed = {used for name in names for used in nodes[name].inputs} - set(names)
        before = {name: values[name].copy() for name in needed}
        scope = {name: value.copy() for name, value in before.items()} if compiled else values
        for name in names:
            operands = (argument.value for argument in nodes[name].arguments)
            scope[name] = KERNELS[nodes[name].target](
                *(scope[v.name] if isinstance(v, Ref) else v for v in operands)
            )
        if compiled:
            for name in needed:
                if not np.array_equal(scope[name], before[name]):
                    values[name][...] = scope[name]
            values.update({name: np.array(scope[name]) for name in names})
    return [values[name].tolist() for name in ["x", "y", *(output.name for output in graph.outputs)]]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(random_graphs(), st.data())
def test_running_any_plan_is_running_the_graph(graph, data):
    names = [node.name for node in graph.operators]
    blocked = data.draw(st.sets(st.sampled_from(names), max_size=4))
    minimum = data.draw(st.integers(1, 3))
    maximum = data.draw(st.none() | st.integers(minimum, 6))
    blocklist = [{"node": name} for name in sorted(blocked)]
    plan = plan_of(graph, blocklist=blocklist, min_group_size=minimum, max_group_size=maximum)

    grouped = [node.name for group in plan.groups for node in plan.operators_in(group)]
    assert sorted([*grouped, *plan.left_out]) == sorted(names)
    assert blocked <= set(plan.left_out)
    assert all(minimum <= len(plan.operators_in(group)) <= (maximum or len(names)) for group in plan.groups)
    # A cycle, or any other wrong order, would use a value before it exists.
    planned = execute(graph, [(step.nodes, step.compiled) for step in plan.steps])
    assert planned == execute(graph, [([node.name for node in graph.nodes], False)])
