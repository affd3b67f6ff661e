"""What tracing assumed is checked at each call, and the user's own program is the reference."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.export import Dim

import compilespec
from compilespec import SpecWarning
from compilespec.model.readers.opening import read_model
from support.faults import brief, refusal
from support.launching import Function, assert_close, cloned, export, inputs, launch, spec
from support.onnx_cases import stock
from support.sweeps import given_samples


def padded_mean(self, x):
    return (F.pad(x, (0, 4 - x.shape[1] % 4)) if x.shape[1] % 4 else x).mean(1)


@pytest.fixture
def guarded(tmp_path):
    torch.export.save(export(padded_mean, torch.ones(2, 8), dynamic=({1: Dim.AUTO},)), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_a_guard_is_checked_on_a_warm_launch_with_no_torch(guarded):
    launch(guarded, "onnxruntime", strict=True)
    script = f"""
import sys, numpy as np, compilespec
runner = compilespec.launch(compilespec.CompileSpec(backend="onnxruntime"), {str(guarded)!r})
print(runner(np.ones((2, 12), np.float32)))
try:
    runner(np.ones((2, 10), np.float32))
except compilespec.SpecError as error:
    print(error.diagnostics[0].message, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "[1. 1.]",
        "the call does not fit: the model was traced assuming (inputs[0].shape[1] % 4) == 0 False",
    ]


def test_a_guard_is_held_against_input_sets_and_a_dump_checks_it(guarded, tmp_path):
    def fixed(length):
        return spec(profiles=[{"input_sets": [inputs((2, length))]}])

    assert brief(compilespec.validate(fixed(10), guarded)) == [("input-shape", "profiles[0].input_sets[0]")]
    compilespec.dump(spec(), guarded, tmp_path / "a.onnx", strict=True)
    assert stock(tmp_path / "a.onnx", [np.ones((2, 12), np.float32)])[0].max() == 1
    with pytest.raises(Exception, match="assertion failed"):
        stock(tmp_path / "a.onnx", [np.ones((2, 10), np.float32)])
    compilespec.dump(fixed(12), guarded, tmp_path / "a.onnx", strict=True)


def test_guards_reach_into_containers_and_integers_and_are_never_run(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, *, rest, count):
            return x * 2 if x.shape[0] / 2 < rest["a"][0].shape[0] and count % 3 == 1 else x

    shapes = {"x": {0: Dim.AUTO}, "rest": {"a": [{0: Dim.AUTO}]}, "count": Dim.DYNAMIC}
    program = torch.export.export(
        Model(), (torch.ones(4),), {"rest": {"a": [torch.ones(3)]}, "count": 4}, dynamic_shapes=shapes
    )
    runner, rest = launch(program), {"a": [torch.ones(3)]}
    assert runner(torch.ones(5), rest=rest, count=7).tolist() == [2] * 5
    assert refusal(runner, torch.ones(6), rest=rest, count=7) and refusal(
        runner, torch.ones(5), rest=rest, count=6
    )
    program._guards_code.append(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.export.save(program, tmp_path / "model.pt2")
    assert read_model(tmp_path / "model.pt2").guards[-1].condition is None
    assert brief(compilespec.validate(spec(), tmp_path / "model.pt2")) == [("guard-unchecked", "backend")]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_a_module_is_traced_again_for_another_branch_and_for_batch_one(backend):
    module, shapes = Function(padded_mean), [(8, 8), (8, 10), (1, 8)]
    runner = launch(
        module, backend, strict=True, profiles=[{"input_sets": [inputs(each) for each in shapes]}]
    )
    for x in map(torch.rand, shapes):
        assert_close(runner(x), module(x))


def test_a_buffer_that_one_branch_writes_is_read_by_the_other():
    def forward(self, x):
        return x * self.count.add_(1) if x.shape[0] % 2 else x * self.count

    module = Function(forward, buffers={"count": torch.ones(1)})
    runner = launch(module, profiles=[{"input_sets": [inputs((3,)), inputs((4,))]}])
    assert [runner(torch.ones(size))[0].item() for size in (4, 3, 4)] == [1, 2, 2]


def test_squeeze_on_a_batch_of_one_is_refused_where_ranks_are_fixed_and_right_with_an_input_set():
    program = export(
        lambda self, x: x.squeeze() * 2, torch.ones(3, 4), dynamic=({0: Dim("n", min=1, max=8)},)
    )
    x = torch.ones(1, 4)
    assert "squeeze" in refusal(launch(program, "onnxruntime"), x)[0].message
    assert launch(program)(x).shape == (4,)
    assert launch(program, "onnxruntime", profiles=[{"input_sets": [inputs((1, 4))]}])(x).shape == (4,)


@pytest.mark.parametrize("make", [torch.zeros, lambda size: np.zeros(size, np.float32)])
def test_an_input_that_is_written_to_may_not_share_memory_with_another(make):
    runner, x = launch(export(lambda self, a, b: a.add_(1) + b, torch.zeros(2), torch.zeros(2))), make(4)
    assert brief(refusal(runner, x[:2], x[1:3])) == [("call-mismatch", "")]
    assert runner(x[::2], x[1::2]).tolist() == [1, 1]


def test_two_inputs_that_were_one_tensor_in_tracing_must_stay_equal():
    x = torch.ones(2)
    runner = launch(export(lambda self, a, b: a - 2 * b, x, x), strict=True)
    assert runner(x, x.clone()).tolist() == [-1, -1]
    assert brief(refusal(runner, x, x * 2)) == [("merged-inputs", "")]


class Masked(torch.nn.Module):
    def forward(self, ids, mask=None, types=None):
        return ids * (1 if mask is None else mask) + 10 * types


def test_positional_arguments_follow_forward_or_are_warned_of_once():
    ids, mask, types = torch.tensor([5]), torch.tensor([2]), torch.tensor([3])
    by_name = {"types": types, "ids": ids, "mask": mask}
    runner = launch(Masked(), lazy=True, strict=True)
    assert runner(**by_name) == runner(ids, mask, types) == 40
    gapped = launch(Masked(), lazy=True)
    assert gapped(ids, types=types) == gapped(ids, None, types) == 35 and refusal(gapped, ids, types)
    runner = launch(torch.export.export(Masked(), (), by_name), strict=True)
    with pytest.warns(SpecWarning, match="types, ids, mask") as caught:
        assert runner(types, ids, mask) == runner(types, ids, mask) == 40
    assert len(caught) == 1


def test_the_cache_tells_a_weight_from_its_conjugate():
    x = torch.ones(1)
    for weight in (k := torch.tensor([1 + 2j]), k.conj()):
        program = export(lambda self, x: x * self.k.imag, x, buffers={"k": weight})
        assert_close(launch(program, "onnxruntime")(x), weight.imag.resolve_neg())


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda self, x: (x + 1, x * x), "the output output_1"),
        (lambda self, x: x.mul_(x).sign(), "what is written to inputs_0"),
        (lambda self, x: self.total.add_(x * x).sign(), "what is written to total"),
    ],
)
def test_tolerance_covers_every_output_and_write_and_names_the_worst(function, name):
    program = export(function, torch.ones(1), buffers={"total": torch.zeros(1)})
    runner, x = launch(program, tolerance=0.01, precision={"compute": "float16"}), torch.tensor([300.0])
    [fault] = refusal(runner, x)
    assert fault.code == "tolerance-exceeded" and "tune" in fault.hint and x == 300
    assert name in fault.message


def test_a_module_is_its_own_reference_even_where_its_export_differs():
    module = Function(lambda self, x: x + torch.compiler.is_exporting())
    runner = launch(module, lazy=True, tolerance=1e-3)
    assert brief(refusal(runner, torch.ones(2))) == [("tolerance-exceeded", "tolerance")]


VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[:],
    lambda x: x.unsqueeze(0)[0],
    lambda x: x.type_as(x),
    lambda x: x.contiguous(),
    lambda x: x.reshape(16).reshape(4, 4),
    lambda x: F.dropout(x, 0.5, False),
    lambda x: torch.einsum("ij->ji", x),
    lambda x: torch.broadcast_tensors(x, x)[1],
    lambda x: torch.atleast_2d(x),
    lambda x: x.to(torch.float32),
]
PURE = [
    lambda x, y: x * 2,
    lambda x, y: x + y,
    lambda x, y: (x @ y).tanh(),
    lambda x, y: torch.cat([x[:2], y[2:]]),
]
WRITES = [
    lambda x, y: x.add_(1),
    lambda x, y: x.mul_(y.clone()),
    lambda x, y: x[0].zero_(),
    lambda x, y: x.relu_(),
    lambda x, y: torch.einsum("ii->i", x).add_(10),
    lambda x, y: x.unsafe_split(2)[1].neg_(),
    lambda x, y: x.chunk(2, 1)[0].copy_(y[:, 2:] + 1),
]
steps = st.tuples(st.sampled_from(["view", "view", "pure", "write", "write"]), *[st.integers(0, 99)] * 3)


def program_of(recipe):
    def forward(self, x, y):
        values = [x, y, self.total, x * 3]
        for kind, choice, first, second in recipe:
            one, other = values[first % len(values)], values[second % len(values)]
            if kind == "view":
                values.append(VIEWS[choice % len(VIEWS)](one))
            elif kind == "pure":
                values.append(PURE[choice % len(PURE)](one, other))
            else:
                WRITES[choice % len(WRITES)](one, other)
        return [each + 0 for each in values[2:]]

    return Function(forward, buffers={"total": torch.eye(4)})


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@given_samples(
    st.lists(steps, min_size=3, max_size=9),
    st.sampled_from(["eager", "eager", "onnxruntime"]),
    st.fixed_dictionaries(
        {},
        optional={
            "max_group_size": st.integers(1, 5),
            "blocklist": st.just(["aten::mul"]),
            "start_index": st.integers(0, 2),
        },
    ),
    quick=20,
    swept=100,
)
def test_any_graph_of_views_and_writes_runs_as_its_module_does(recipe, backend, fusion):
    torch.manual_seed(0)
    ours, module = [torch.randn(4, 4), torch.randn(4, 4)], program_of(recipe)
    theirs = cloned(ours)
    runner = launch(
        torch.export.export(program_of(recipe), tuple(cloned(ours))), backend, cache=False, fusion=fusion
    )
    for _ in range(2):
        assert_close([runner(*ours), ours], [module(*theirs), theirs], 1e-3)
