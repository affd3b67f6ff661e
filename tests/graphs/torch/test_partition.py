"""The launcher runs the plan, and cutting a graph never changes its result."""

import pytest
import torch
from hypothesis import given, settings, strategies as st

from compilespec.model.plan import make_plan
from compilespec.model.readers.opening import read_model
from support.launching import assert_close, export, launch, spec
from support.models import EXAMPLE


@pytest.mark.parametrize(
    "fusion",
    [
        {},
        {"blocklist": ["aten::gelu", {"module": "layers.0.attention"}]},
        {"blocklist": ["aten::matmul"], "min_group_size": 4},
        {"start_index": 3, "end_index": 20, "max_group_size": 6},
    ],
)
def test_the_backend_gets_exactly_the_groups_of_the_plan(recorder, fusion):
    x = torch.randint(64, (3, 8))
    assert_close(launch(EXAMPLE, "recorder", fusion=fusion)(x), launch(EXAMPLE)(x))
    given_to_backend = [
        tuple(node.name for node in program.graph.nodes if node.op == "call_function")
        for program, _ in recorder.groups
    ]
    assert given_to_backend == [
        step.nodes
        for step in make_plan(read_model(EXAMPLE), spec(fusion=fusion).fusion).steps
        if step.compiled
    ]


_STEPS = {
    "add": lambda a, b: a + b,
    "negate": lambda a, b: -a,
    "transpose": lambda a, b: a.t(),
    "reshape": lambda a, b: a.reshape(4).view(2, 2),
    "double in place": lambda a, b: a.mul_(2),
    "add in place": lambda a, b: a.add_(b.clone()),
    "write a row": lambda a, b: (a[0].add_(1), a)[1],
}


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@settings(max_examples=12)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(_STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=8
    ),
    blocked=st.sets(st.integers(0, 15)),
    compute=st.sampled_from(["float32", "float16"]),
)
def test_views_and_writes_give_the_same_result_however_the_graph_is_cut(recorder, steps, blocked, compute):
    def function(self, x):
        values = [x, x + 1]
        for name, first, second in steps:
            values.append(_STEPS[name](values[first % len(values)], values[second % len(values)]))
        return [value + 0 for value in values[1::2]]

    ours, theirs = torch.arange(4.0).view(2, 2), torch.arange(4.0).view(2, 2)
    program = export(function, ours.clone())
    names = [node.name for node in program.graph.nodes if node.op == "call_function"]
    blocklist = [{"node": name} for index, name in enumerate(names) if index in blocked]
    runner = launch(program, "recorder", fusion={"blocklist": blocklist}, precision={"compute": compute})
    assert_close((runner(ours), ours), (function(None, theirs), theirs))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_a_view_that_is_read_again_after_a_write_runs_however_the_plan_cuts_it(size):
    def function(self, y):
        doubled, view = y * 2, y[:]
        view[0] = 0
        return doubled, view * 3, (doubled + 1).sin().cos()

    ours, theirs = torch.arange(4.0).view(2, 2), torch.arange(4.0).view(2, 2)
    runner = launch(export(function, ours.clone()), fusion={"max_group_size": size})
    assert_close((runner(ours), ours), (function(None, theirs), theirs))
