"""Tensors that share memory in torch do so in a module that is compiled in place."""

import copy

import pytest
import torch

import compilespec
from compilespec import SpecError, SpecWarning
from support.launching import spec

pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")


class Runs(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, torch.nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(8, 4))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def pair(function, backend="onnxruntime", strict=True):
    eager = Runs(function).eval().requires_grad_(False)
    return compilespec.compile(copy.deepcopy(eager), spec(backend), strict=strict), eager


def of_an_output(self, x):
    y = self.linear(x)
    view = y[1:, 1:3]
    torch._dynamo.graph_break()
    view.zero_()
    torch._dynamo.graph_break()
    return y + 1


def of_a_buffer(self, x):
    view = self.cache[2 : 2 + len(x)]
    torch._dynamo.graph_break()
    view.add_(x)
    torch._dynamo.graph_break()
    return self.cache.sum(0)


def of_nothing(self, x):
    y = self.linear(x).t()
    torch._dynamo.graph_break()
    copied = y.contiguous()
    torch._dynamo.graph_break()
    copied.zero_()
    torch._dynamo.graph_break()
    return y + 1


@pytest.mark.parametrize("function", [of_an_output, of_a_buffer, of_nothing])
def test_a_write_to_a_view_after_a_break_reaches_its_base(function):
    module, eager = pair(function)
    for rows in (3, 5, 3):
        torch.testing.assert_close(module(x := torch.randn(rows, 4)), eager(x))


def test_results_share_memory_with_each_other_and_with_the_inputs():
    def views(self, x):
        y = self.linear(x)
        return y[:, 1:], y[1:, :2].t(), y[-1].expand(2, 4), x[1:].view(-1)

    modules = pair(views)
    for rows in (3, 6):
        found, given = [], torch.randn(rows + 1, 4)
        for module in modules:
            results = module((x := given.clone())[1:])
            results[0].mul_(2), results[3].zero_()
            found.append((*results, x))
        torch.testing.assert_close(*found)


def test_torch_runs_a_graph_that_writes_to_one_of_two_views():
    def writes(self, one, other):
        one.add_(1)
        return other * 2

    module, _ = pair(writes, "eager", strict=False)
    x = torch.zeros(6)
    assert module(x[:3], x[3:]).tolist() == [0, 0, 0]
    with pytest.warns(SpecWarning, match="shares memory"):
        assert module(x[:3], x[2:5]).tolist() == [4, 0, 0]


def test_a_view_of_another_type_is_left_to_torch():
    module, _ = pair(lambda self, x: x.view(torch.int32), "eager")
    with pytest.raises(SpecError, match="cannot be rebuilt"):
        module(torch.zeros(3))
