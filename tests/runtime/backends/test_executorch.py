"""ExecuTorch. Each lowering takes seconds, so the tests share one model."""

import ast
import importlib.util
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim

import compilespec
from compilespec.runtime.backends import executorch
from support.faults import brief, refusal
from support.launching import assert_close, export, launch, spec

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("executorch"), reason="needs ExecuTorch")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(3, 4), torch.nn.LayerNorm(2)

    def forward(self, x):
        return self.norm(self.linear(x).chunk(2, -1)[1])


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return torch.export.export(
        Model(), (torch.randn(2, 3),), dynamic_shapes=({0: Dim("rows", min=1, max=9)},)
    )


def in_stock_runtime(file, x):
    return executorch._runtime().load_program(file).load_method("forward").execute([x])[0]


def test_a_build_serves_every_size_says_what_was_delegated_and_holds_the_pte(model, tmp_path):
    report = compilespec.build(spec("executorch", tolerance=1e-5), model, tmp_path / "built", strict=True)
    assert "XNNPACK took 1 node (1 linear); the portable kernels took" in report["backend"].note
    assert "1 native_layer_norm" in report["backend"].note
    runner = compilespec.launch(tmp_path / "built", strict=True)
    batches = [torch.randn(1, 3), torch.randn(9, 3), torch.randn(3, 5).t()]
    assert_close([runner(each) for each in batches], [model.module()(each) for each in batches], 1e-4)
    [file] = (tmp_path / "built").rglob("*.pte")
    assert_close(in_stock_runtime(file, batches[1]), model.module()(batches[1]), 1e-4)


def test_a_dump_is_a_pte_that_was_held_to_the_tolerance(model, tmp_path):
    x = torch.randn(7, 3)
    settings = spec("executorch", tolerance=1e-4, backend_options={"per_op_mode": True})
    report = compilespec.dump(settings, model, tmp_path / "model.pte", batches=[(x,)], strict=True)
    assert (report["tolerance"].status, report["backend"].status) == ("confirmed", "confirmed")
    assert [each.name for each in tmp_path.iterdir()] == ["model.pte"]
    assert_close(in_stock_runtime(tmp_path / "model.pte", x), model.module()(x), 1e-4)
    (fault,) = refusal(compilespec.dump, spec("eager"), model, tmp_path / "other.pte")
    assert "executorch" in fault.hint


def test_an_operator_without_a_kernel_is_left_to_torch_and_may_hand_over_any_layout():
    program = export(lambda self, x: torch.special.i1(x.t()) + 1, torch.ones(2, 3))
    with pytest.warns(compilespec.SpecWarning, match="no kernel for aten::special_i1"):
        runner = launch(program, "executorch")
    x = np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3)
    assert_close(runner(x), launch(program)(x))


@pytest.mark.filterwarnings("ignore::compilespec.SpecWarning")
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: torch.nn.functional.gelu(x, approximate="tanh"), torch.linspace(-3, 3, 9)),
        (lambda x: x.sum(-1), torch.tensor([[20_000_003, 7]])),
        pytest.param(lambda x: x % 3, torch.tensor([-7, 7]), marks=pytest.mark.sweep),
        pytest.param(lambda x: x.unfold(0, 1, 1), torch.tensor(2.0), marks=pytest.mark.sweep),
        pytest.param(lambda x: x.narrow_copy(-1, 0, 1), torch.ones(2, 2), marks=pytest.mark.sweep),
        pytest.param(lambda x: x @ x.t(), torch.ones(2, 0), marks=pytest.mark.sweep),
    ],
)
def test_what_its_kernels_get_wrong_comes_out_right(function, x):
    assert_close(launch(export(lambda self, x: function(x), x), "executorch")(x), function(x))


def test_lowering_in_one_thread_hides_no_warning_of_another():
    program = export(lambda self, x: x + 1, torch.ones(2))
    with ThreadPoolExecutor(1) as pool, pytest.warns(compilespec.SpecWarning, match="only applies to CUDA"):
        with executorch._hushed():
            other = pool.submit(launch, program, "onnxruntime", backend_options={"prefer_nhwc": True})
            assert not wait([other], 0.5).done
        other.result()


def test_a_size_without_a_bound_is_refused():
    program = export(lambda self, x: x + 1, torch.ones(2, 3), dynamic=({0: Dim("rows")},))
    assert brief(compilespec.validate(spec("executorch"), program)) == [("unsupported", "backend")]


def test_it_uses_only_the_protocol():
    nodes = ast.walk(ast.parse(Path(executorch.__file__).read_text()))
    ours = {
        each.module for each in nodes if isinstance(each, ast.ImportFrom) and "compilespec" in each.module
    }
    assert ours == {"compilespec.runtime.backends.protocol"}
